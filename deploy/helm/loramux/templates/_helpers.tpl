{{/* KubeRay allows a RayService 47 characters. */}}
{{- define "loramux.name" -}}
{{- ternary .Release.Name (printf "%s-loramux" .Release.Name) (contains "loramux" .Release.Name) | trunc 47 | trimSuffix "-" -}}
{{- end }}

{{/* Not app.kubernetes.io/name: KubeRay's head Service selects on its own value of that. */}}
{{- define "loramux.selector" -}}
app.kubernetes.io/part-of: loramux
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "loramux.labels" -}}
{{ include "loramux.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "loramux.image" -}}
{{- with .Values.image -}}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default (printf "%s-%s" $.Chart.AppVersion .device) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The Secret that holds the metrics key, if there is one. */}}
{{- define "loramux.metricsSecret" -}}
{{- .Values.secrets.metricsKey.name | default (ternary (print (include "loramux.name" .) "-metrics") "" .Values.monitoring.podMonitor) -}}
{{- end }}

{{/* The settings file. In the cluster mode it also says which pods each replica may land on. */}}
{{- define "loramux.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- if .Values.tls.secretName }}
  {{- $_ := set $settings "tls" (dict "certificate" "/etc/loramux-tls/tls.crt" "key" "/etc/loramux-tls/tls.key") }}
{{- end }}
{{- if include "loramux.metricsSecret" . }}
  {{- $_ := set $settings "metrics_key_file" "/etc/loramux-metrics/key" }}
{{- end }}
{{- $oneGpuPod := and (eq .Values.mode "single") (dig "limits" "nvidia.com/gpu" 0 .Values.single.resources) }}
{{- if or $oneGpuPod (eq .Values.mode "cluster") }}
  {{- if not $settings.bases }}
    {{- $bert := dict "model" "google-bert/bert-base-uncased" }}
    {{- $smollm := dict "model" "HuggingFaceTB/SmolLM2-135M-Instruct" }}
    {{- $_ := set $settings "bases" (dict "bert" $bert "smollm" $smollm) }}
    {{- $_ := set $settings "examples" (dig "examples" true $settings) }}
  {{- end }}
{{- end }}
{{- if $oneGpuPod }}
  {{- /* If the card does not reach the container, the pod then fails instead of serving from the CPU. */}}
  {{- range $base := $settings.bases }}
    {{- $_ := set $base "device" (get $base "device" | default "cuda") }}
  {{- end }}
{{- end }}
{{- if eq .Values.mode "cluster" }}
  {{- if not (hasPrefix "s3://" (dig "store" "blobs" "" $settings)) }}
    {{- fail "The cluster mode needs a bucket that every pod shares: set settings.store.blobs=s3://BUCKET/PREFIX." }}
  {{- end }}
  {{- range $base := $settings.bases }}
    {{- range $key, $value := $.Values.cluster.baseDefaults }}
      {{- if not (hasKey $base $key) }}{{ $_ := set $base $key $value }}{{ end }}
    {{- end }}
    {{- $_ := set $base "resources" (dict "engine" 1) }}
  {{- end }}
  {{- $_ := set $settings "gateways" .Values.cluster.gateways.pods }}
  {{- $_ := set $settings "gateway_resources" (dict "gateway" 1) }}
{{- end }}
{{- $pod := ternary .Values.cluster.engines .Values.single (eq .Values.mode "cluster") }}
{{- $cards := dig "limits" "nvidia.com/gpu" 0 $pod.resources | int }}
{{- range $name, $base := $settings.bases }}
  {{- if and $cards (ne (get $base "device") "cpu") (gt (int $base.tensor_parallel) $cards) }}
    {{- fail (printf "settings.bases.%s.tensor_parallel needs its cards in one pod, which has %d. Raise its nvidia.com/gpu." $name $cards) }}
  {{- end }}
{{- end }}
{{- /* By way of JSON, which keeps a large integer from being written as a float. */}}
{{- toPrettyJson $settings }}
{{- end }}

{{/* Seconds from a pod's deletion to its SIGTERM, in which Services stop sending to it. */}}
{{- define "loramux.lameSeconds" }}5{{ end }}

{{- define "loramux.ports" -}}
- {name: http, containerPort: 8000}
- {name: grpc, containerPort: 8001}
- {name: loramux-metrics, containerPort: 8002}
{{- end }}

{{- define "loramux.scheme" }}{{ ternary "HTTPS" "HTTP" (not (empty .Values.tls.secretName)) }}{{ end }}

{{/*
KubeRay keeps only ports named `serve` or `serve-*`. Its Service also selects engine pods, and
naming the target ports keeps traffic from them, since they have no ports of those names.
*/}}
{{- define "loramux.serviceSpec" -}}
type: {{ .Values.service.type }}
ports:
  - name: serve
    port: 8000
    targetPort: http
    appProtocol: {{ include "loramux.scheme" . | lower }}
  - name: serve-grpc
    port: 8001
    targetPort: grpc
    appProtocol: {{ ternary "https" "kubernetes.io/h2c" (not (empty .Values.tls.secretName)) }}
{{- end }}
