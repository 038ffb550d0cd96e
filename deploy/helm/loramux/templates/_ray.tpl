{{/* Ray's pods. These take the same arguments as the templates in _pod.tpl. */}}

{{- define "loramux.rayStartParams" -}}
{{- /* Not told its address, Ray takes the one on the route to a public DNS server. */ -}}
node-ip-address: $POD_IP
disable-usage-stats: "true"
{{- /* Only large envelopes pass through it. Ray would take 30% of the pod's memory. */}}
object-store-memory: "268435456"
{{- if eq .role "head" }}
num-cpus: "0"
{{- else }}
{{- /* Replicas ask for one of these, which places them. CPUs and GPUs decide how many engines fit a pod. */}}
resources: '"{\"{{ .role }}\": {{ ternary 1 100 (eq .role "gateway") }}}"'
{{- end }}
{{- end }}

{{- define "loramux.podAddress" -}}
name: POD_IP
valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- end }}

{{- define "loramux.rayPod" -}}
{{- $values := .root.Values }}
{{- $annotations := deepCopy $values.podAnnotations }}
{{- if eq $values.cluster.settingsChange "NewCluster" }}
  {{- /* KubeRay ignores a change to these three, unless a new cluster comes with it. */}}
  {{- $engines := $values.cluster.engines }}
  {{- $watched := list $engines.minPods $engines.maxPods $values.service.type }}
  {{- range include "loramux.applications" .root | fromJsonArray }}
    {{- $watched = append $watched .args }}
  {{- end }}
  {{- $_ := set $annotations "checksum/settings" (toJson $watched | sha256sum) }}
{{- end }}
{{- /*
On SIGTERM, Ray marks its node as draining and Serve starts replacements elsewhere. A replica is stopped once
its replacement runs, or when only its own time to stop is left: the drain and 15 seconds.
*/}}
{{- $stopSeconds := add (.pod.handoverSeconds | default 5) $values.settings.drain_seconds 15 -}}
metadata:
  labels: {{- include "loramux.podLabels" . | nindent 4 }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  {{- include "loramux.podSpec" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add (include "loramux.lameSeconds" .) $stopSeconds 10 }}
  {{- if eq .role "gateway" }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "loramux.podLabels" . | nindent 10 }}
  {{- end }}
  containers:
    - {{- include "loramux.container" . | nindent 6 }}
        - {{- include "loramux.podAddress" . | nindent 10 }}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        {{- /* The head would still report that reports are off. This is no URL, so it cannot. */}}
        - {name: RAY_USAGE_STATS_REPORT_URL, value: "off"}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ $stopSeconds | quote }}}
        - {name: LORAMUX_LOG_PIPE, value: /tmp/loramux.log}
      # KubeRay runs this before `ray start`. Without the file, Ray's head asks cloud metadata addresses
      # which cloud it is on. The pipe brings replicas' logs, which Ray keeps in files, to the pod's own.
      args:
        - >-
          echo {} > $HOME/ray_bootstrap_config.yaml && mkfifo -m 600 $LORAMUX_LOG_PIPE || exit 1;
          (cat 0<> $LORAMUX_LOG_PIPE >&2 &)
      {{- if eq .role "head" }}
      # With no port named `serve` here, KubeRay takes the Service's ports as the chart gives them.
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
      {{- else if eq .role "gateway" }}
      ports: {{- include "loramux.ports" . | nindent 8 }}
      # Not /readyz. KubeRay turns the Service to a new cluster the moment that its bases have loaded,
      # and by then these pods must already be ready.
      readinessProbe:
        httpGet: {path: /healthz, port: http, scheme: {{ include "loramux.scheme" .root }}}
        periodSeconds: 1
        timeoutSeconds: 5
      {{- else }}
      # KubeRay's own probe would wait for Serve's proxy, which is off.
      readinessProbe:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 10
      {{- end }}
{{- end }}
