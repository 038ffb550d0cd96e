{{- $monitoring := .Values.monitoring }}
{{- $name := include "loramux.name" . }}
{{- $labels := merge (include "loramux.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor }}
{{- $secret := include "loramux.metricsSecret" . }}
{{- $key := .Values.secrets.metricsKey.key }}
{{- if not .Values.secrets.metricsKey.name }}
{{- /* An upgrade keeps the key. `helm template` cannot, and then pods and Prometheus both follow the new one. */}}
{{- $kept := dig "data" $key "" (lookup "v1" "Secret" .Release.Namespace $secret) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  labels: {{- include "loramux.labels" . | nindent 4 }}
data:
  {{ $key | quote }}: {{ $kept | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "loramux.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: loramux-metrics
      interval: {{ $monitoring.interval }}
      authorization:
        credentials: {name: {{ $secret | quote }}, key: {{ $key | quote }}}
      relabelings:  # The alerts and the dashboard look for this job.
        - {action: replace, targetLabel: job, replacement: loramux}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
{{- $ours := printf "job=\"loramux\", namespace=%q" .Release.Namespace }}
spec: {{- .Files.Get "files/alerts.yml" | replace "job=\"loramux\"" $ours | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  loramux.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
