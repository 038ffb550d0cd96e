{{/*
What the pods of both modes have in common. Each template takes `root`, the chart's context; `role`, which is
server, head, gateway or engine; and `pod`, that role's section of the values.
*/}}

{{- define "loramux.podLabels" -}}
{{ include "loramux.selector" .root }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "loramux.podSpec" -}}
{{- $values := .root.Values }}
{{- $name := include "loramux.name" .root -}}
{{- /* KubeRay gives the head an account of its own, with which the autoscaler adds pods. */}}
{{- if ne .role "head" -}}
serviceAccountName: {{ $name }}
automountServiceAccountToken: false
{{- end }}
{{- /* A Service named loramux-grpc would set LORAMUX_GRPC_PORT. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $.pod $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  - name: shm
    emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory }}}
  {{- if eq .role "server" }}
  - {name: settings, configMap: {name: {{ $name }}}}
  - name: data
    persistentVolumeClaim: {claimName: {{ $values.single.data.existingClaim | default (print $name "-data") | quote }}}
  {{- else }}
  - {name: data, emptyDir: {}}
  {{- end }}
  - name: models
    {{- if or (eq .role "server") (and (eq .role "engine") $values.modelCache.existingClaim) }}
    persistentVolumeClaim: {claimName: {{ $values.modelCache.existingClaim | default (print $name "-models") | quote }}}
    {{- else }}
    emptyDir: {sizeLimit: {{ $values.modelCache.size }}}
    {{- end }}
  {{- if and $values.tls.secretName (has .role (list "server" "gateway")) }}
  - {name: tls, secret: {secretName: {{ $values.tls.secretName | quote }}}}
  {{- end }}
  {{- if and (include "loramux.metricsSecret" .root) (has .role (list "server" "gateway")) }}
  - name: metrics-key
    secret:
      secretName: {{ include "loramux.metricsSecret" .root | quote }}
      items: [{key: {{ $values.secrets.metricsKey.key | quote }}, path: key}]
  {{- end }}
{{- end }}

{{- define "loramux.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Ends inside the list of variables, so that the caller can add to it. */}}
{{- define "loramux.container" -}}
{{- $values := .root.Values -}}
name: loramux
image: {{ include "loramux.image" .root | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{- toYaml .pod.resources | nindent 2 }}
securityContext: {{- include "loramux.containerSecurity" . | nindent 2 }}
lifecycle:
  preStop:
    exec: {command: [sleep, {{ include "loramux.lameSeconds" . | quote }}]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: data, mountPath: /var/lib/loramux}
  - {name: models, mountPath: /var/cache/loramux}
  {{- if eq .role "server" }}
  - {name: settings, mountPath: /etc/loramux, readOnly: true}
  {{- end }}
  {{- if and $values.tls.secretName (has .role (list "server" "gateway")) }}
  - {name: tls, mountPath: /etc/loramux-tls, readOnly: true}
  {{- end }}
  {{- if and (include "loramux.metricsSecret" .root) (has .role (list "server" "gateway")) }}
  - {name: metrics-key, mountPath: /etc/loramux-metrics, readOnly: true}
  {{- end }}
env:
  {{- /* The image's own home is read-only here. */}}
  - {name: HOME, value: /tmp}
  {{- $variables := dict
    "adminKey" "LORAMUX_ADMIN_KEY"
    "database" "LORAMUX_STORE__DATABASE"
    "s3AccessKeyId" "AWS_ACCESS_KEY_ID"
    "s3SecretAccessKey" "AWS_SECRET_ACCESS_KEY"
    "hfToken" "HF_TOKEN" }}
  {{- range $secret, $variable := $variables }}
  {{- $source := get $values.secrets $secret }}
  {{- $required := or
    (and (eq $secret "adminKey") (not $values.settings.allow_anonymous))
    (and (eq $secret "database") (eq $values.mode "cluster")) }}
  {{- if $source.name }}
  - name: {{ $variable }}
    valueFrom:
      secretKeyRef: {name: {{ $source.name | quote }}, key: {{ $source.key | quote }}, optional: {{ not $required }}}
  {{- else if $required }}
    {{- fail (printf "Set secrets.%s.name to the Secret that holds %s." $secret $variable) }}
  {{- end }}
  {{- end }}
  {{- range $variable, $value := $values.env }}
  - {name: {{ $variable | quote }}, value: {{ $value | quote }}}
  {{- end }}
{{- end }}
