{{- if eq .Values.mode "cluster" }}
{{- $name := include "loramux.name" . }}
{{- $cluster := .Values.cluster }}
{{- $head := dict "root" . "role" "head" "pod" $cluster.head }}
{{- $gateway := dict "root" . "role" "gateway" "pod" $cluster.gateways }}
{{- $engine := dict "root" . "role" "engine" "pod" $cluster.engines }}
{{- if gt (int $cluster.engines.minPods) (int $cluster.engines.maxPods) }}
  {{- fail "cluster.engines.minPods is above maxPods." }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ $name }}
  labels: {{- include "loramux.labels" . | nindent 4 }}
spec:
  upgradeStrategy: {type: NewCluster}
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      name: {{ $name }}
      labels: {{- include "loramux.selector" . | nindent 8 }}
      annotations: {{- toYaml .Values.service.annotations | nindent 8 }}
    spec: {{- include "loramux.serviceSpec" . | nindent 6 }}
  serveConfigV2: |
    proxy_location: Disabled
    applications: {{- include "loramux.applications" . | nindent 6 }}
  rayClusterConfig:
    rayVersion: {{ $cluster.rayVersion | quote }}
    authOptions: {mode: token}  # KubeRay makes a token for each cluster.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ int $cluster.engines.idleSeconds }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{- include "loramux.containerSecurity" . | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
      env:
        - {{- include "loramux.podAddress" . | nindent 10 }}
        # With this and --gcs-address, it does not ask for a route to a public DNS server.
        - {name: RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, value: "0"}
      args:
        - >-
          ray kuberay-autoscaler --cluster-name $(RAY_CLUSTER_NAME) --cluster-namespace $(RAY_CLUSTER_NAMESPACE)
          --gcs-address $(POD_IP):6379
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {{- include "loramux.rayStartParams" $head | nindent 8 }}
      template: {{- include "loramux.rayPod" $head | nindent 8 }}
    workerGroupSpecs:
      - groupName: gateway
        replicas: {{ $cluster.gateways.pods }}
        minReplicas: {{ $cluster.gateways.pods }}
        maxReplicas: {{ mul 2 $cluster.gateways.pods }}  # Room for the replacements of pods that are draining.
        rayStartParams: {{- include "loramux.rayStartParams" $gateway | nindent 10 }}
        template: {{- include "loramux.rayPod" $gateway | nindent 10 }}
      - groupName: engine
        replicas: {{ $cluster.engines.minPods }}
        minReplicas: {{ $cluster.engines.minPods }}
        maxReplicas: {{ $cluster.engines.maxPods }}
        rayStartParams: {{- include "loramux.rayStartParams" $engine | nindent 10 }}
        template: {{- include "loramux.rayPod" $engine | nindent 10 }}
{{- range $group := list $head $gateway $engine }}
{{- if $group.pod.minAvailable }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $group.role }}
  labels: {{- include "loramux.labels" $ | nindent 4 }}
spec:
  # A RayCluster has no scale subresource, which maxUnavailable and percentages need.
  minAvailable: {{ $group.pod.minAvailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "loramux.podLabels" $group | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
