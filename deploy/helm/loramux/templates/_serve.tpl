{{/*
Serve's applications: the gateways, and one for each base. Serve restarts an application whose `args` change, so each
has only the settings that it reads, and a base's count of replicas stands apart.
*/}}
{{- define "loramux.applications" -}}
{{- $settings := include "loramux.settings" . | fromJson }}
{{- $applications := list (dict "name" "loramux" "import_path" "loramux.app:build_gateways" "args" (omit $settings "bases" "quantization")) }}
{{- range $name, $base := $settings.bases }}
  {{- $count := dict "name" (print "engine-" $name) }}
  {{- $replicas := dig "replicas" 1 $base }}
  {{- if kindIs "map" $replicas }}
    {{- $_ := set $count "autoscaling_config" (include "loramux.autoscaling" $replicas | fromYaml) }}
    {{- /* Engines need to know only whether the base may scale to zero. */}}
    {{- $_ := set $base "replicas" (dict "min" (min 1 $count.autoscaling_config.min_replicas) "max" 1) }}
  {{- else }}
    {{- $_ := set $count "num_replicas" $replicas }}
    {{- $_ := unset $base "replicas" }}
  {{- end }}
  {{- $args := pick $settings "quantization" "store" "limits" "allow_anonymous" "drain_seconds" "log_level" }}
  {{- $_ := set $args "bases" (dict $name $base) }}
  {{- $own := dict "name" (print "loramux." $name) "import_path" "loramux.app:build_base" "args" $args "deployments" (list $count) }}
  {{- $applications = append $applications $own }}
{{- end }}
{{- range $applications }}{{ $_ := set . "route_prefix" nil }}{{ end }}
{{- toPrettyJson $applications }}
{{- end }}

{{/* A base's `replicas` in Serve's words, as `replica_options` in serving/scaling.py gives them. */}}
{{- define "loramux.autoscaling" -}}
{{- $upscale := dig "upscale_seconds" 10 . }}
{{- $window := minf (maxf $upscale 2) 30 }}
{{- if gt (int (dig "min" 1 .)) (int .max) }}{{ fail "A base's replicas.min is above its max." }}{{ end -}}
min_replicas: {{ dig "min" 1 . }}
max_replicas: {{ .max }}
target_ongoing_requests: {{ dig "target_requests" 64 . }}
upscale_delay_s: {{ $upscale }}
downscale_delay_s: {{ dig "downscale_seconds" 300 . }}
metrics_interval_s: {{ divf $window 2 }}
look_back_period_s: {{ $window }}
policy: {policy_function: "loramux.serving.scaling:scale_on_requests"}
{{- end }}
