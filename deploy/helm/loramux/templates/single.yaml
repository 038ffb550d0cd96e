{{- if eq .Values.mode "single" }}
{{- $name := include "loramux.name" . }}
{{- $server := dict "root" . "role" "server" "pod" .Values.single }}
{{- $settings := include "loramux.settings" . }}
{{- $scheme := include "loramux.scheme" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "loramux.labels" . | nindent 4 }}
data:
  loramux.yaml: | {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "loramux.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # The volumes, and perhaps the GPU, serve one pod at a time.
  progressDeadlineSeconds: {{ add .Values.single.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "loramux.podLabels" $server | nindent 6 }}
  template:
    metadata:
      labels: {{- include "loramux.podLabels" $server | nindent 8 }}
      annotations: {{- merge (dict "checksum/settings" (sha256sum $settings)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "loramux.podSpec" $server | nindent 6 }}
      # The server allows itself 30 seconds beyond the drain.
      terminationGracePeriodSeconds: {{ add (include "loramux.lameSeconds" .) .Values.settings.drain_seconds 35 }}
      containers:
        - {{- include "loramux.container" $server | nindent 10 }}
            - {name: LORAMUX_CONFIG, value: /etc/loramux/loramux.yaml}
          ports: {{- include "loramux.ports" . | nindent 12 }}
          startupProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.single.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since Serve replaces a dead gateway without loading the bases again.
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "loramux.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  selector: {{- include "loramux.podLabels" $server | nindent 4 }}
  {{- include "loramux.serviceSpec" . | nindent 2 }}
{{- range $use, $volume := dict "data" .Values.single.data "models" .Values.modelCache }}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-{{ $use }}
  labels: {{- include "loramux.labels" $ | nindent 4 }}
  {{- if eq $use "data" }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
{{- end }}
{{- end }}
