{{- $monitoring := .Values.monitoring }}
{{- $name := include "loramux.name" . }}
{{- $labels := merge (include "loramux.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor }}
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
