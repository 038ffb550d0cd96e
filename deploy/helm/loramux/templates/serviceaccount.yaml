apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "loramux.name" . }}
  labels: {{- include "loramux.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
