{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- $name := include "loramux.name" . }}
{{- $host := required "Set ingress.host." $ingress.host }}
{{- $http := dict "name" $name "host" $host "port" "serve" "annotations" $ingress.annotations }}
{{- $grpc := dict "name" (print $name "-grpc") "host" $ingress.grpcHost "port" "serve-grpc" "annotations" $ingress.grpcAnnotations }}
{{- range list $http $grpc }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .name }}
  labels: {{- include "loramux.labels" $ | nindent 4 }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- if $ingress.tlsSecretName }}
  tls:
    - hosts: [{{ .host | quote }}]
      secretName: {{ $ingress.tlsSecretName | quote }}
  {{- end }}
  rules:
    - host: {{ .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: {{ .port }}}}
{{- end }}
{{- end }}
{{- end }}
