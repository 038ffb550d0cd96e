{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "loramux.name" . }}
  labels: {{- include "loramux.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "loramux.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
      {{- with $policy.clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with $policy.monitoring }}
    - ports: [{port: 8002}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if eq .Values.mode "cluster" }}
    # Ray's processes choose their ports as they start.
    - from:
        - podSelector:
            matchLabels: {{- include "loramux.selector" . | nindent 14 }}
    - ports: [{port: 8265}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $policy.operatorNamespace | quote }}}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
    {{- end }}
{{- end }}
