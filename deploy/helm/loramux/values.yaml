# `single` is one pod with a volume, and needs no operator.
# `cluster` is a RayService, and needs KubeRay, PostgreSQL and an S3 bucket.
mode: single

image:
  repository: loramux  # Build it from the Dockerfile, and push it to your registry.
  device: cpu  # The Dockerfile's DEVICE.
  tag: ""  # Empty is VERSION-DEVICE, as in 0.1.0-cpu.
  digest: ""  # Beats the tag.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The server's settings file, less what the chart sets itself: addresses, folders, TLS and secrets.
# With no bases, it serves bert and smollm with two example adapters.
settings:
  bases: {}
  store: {}  # The cluster mode needs `blobs: s3://BUCKET/PREFIX`.
  drain_seconds: 30

# Where each secret is. An empty name leaves one out.
secrets:
  adminKey: {name: loramux, key: admin-key}
  database: {name: loramux, key: database-url}  # Optional in the single mode.
  s3AccessKeyId: {name: loramux, key: s3-access-key-id}  # This and the rest are optional.
  s3SecretAccessKey: {name: loramux, key: s3-secret-access-key}
  hfToken: {name: loramux, key: hf-token}
  # What Prometheus sends, to be told tenants' names. With no name, `monitoring.podMonitor` makes a random one.
  metricsKey: {name: "", key: metrics-key}

tls:
  secretName: ""  # A kubernetes.io/tls Secret turns TLS on for HTTP and gRPC.

env: {}  # More variables for every pod, as in `AWS_DEFAULT_REGION: eu-west-1`.
podAnnotations: {}
serviceAccount:
  annotations: {}  # For a cloud's workload identity.
sharedMemory: 1Gi  # /dev/shm, which counts against a pod's memory

# Downloaded bases. By default the single mode gets a volume, and each engine pod a folder that goes with it.
modelCache:
  size: 20Gi
  storageClass: ""
  existingClaim: ""  # ReadWriteMany, in the cluster mode.

single:
  startupSeconds: 1800  # For downloading and loading every base.
  data:  # The catalog and the adapters. Uninstalling keeps it.
    size: 20Gi
    storageClass: ""
    existingClaim: ""
  resources:
    requests: {cpu: 2, memory: 6Gi}
    limits: {cpu: 4, memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

cluster:
  rayVersion: 2.61.0  # As in the image.
  # NewCluster: a change to `settings` starts a second cluster, and traffic moves once its bases have loaded.
  # InPlace: only the bases that changed restart, on the pods they have. One with one replica is down while it loads.
  # Either way, new numbers in a base's `replicas` restart nothing.
  settingsChange: NewCluster
  baseDefaults:  # For what a base in `settings.bases` leaves out.
    cpus: 2
    replicas: {min: 1, max: 2}
  head:
    # Losing the head restarts every replica. To move it off a node, change one of `podAnnotations`.
    minAvailable: 1
    resources:
      requests: {cpu: 1, memory: 4Gi}
      limits: {memory: 4Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
  gateways:
    pods: 2
    minAvailable: 1
    resources:
      requests: {cpu: 1, memory: 3Gi}
      limits: {memory: 3Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
  engines:
    minPods: 1  # May be 0, with bases whose `replicas.min` is.
    maxPods: 4
    idleSeconds: 300  # A pod with no replica for so long is removed.
    handoverSeconds: 300  # A pod that is told to stop serves for up to so long, until its replacement has loaded.
    minAvailable: 0
    resources:
      requests: {cpu: 4, memory: 8Gi}
      limits: {cpu: 4, memory: 8Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}

service:
  type: ClusterIP
  annotations: {}

# Each list holds NetworkPolicy peers. Outgoing traffic is not limited.
networkPolicy:
  enabled: true
  clients: []  # Who may reach HTTP and gRPC. Empty is anyone.
  monitoring:  # Who may read metrics. Empty is nobody.
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  operatorNamespace: ray-system  # KubeRay's. It deploys through the head's dashboard port.

ingress:
  enabled: false
  className: ""
  host: ""
  annotations: {}
  grpcHost: ""  # gRPC gets an Ingress of its own, since controllers choose the protocol by annotation.
  grpcAnnotations: {}
  tlsSecretName: ""

monitoring:
  podMonitor: false  # This and `alerts` need the Prometheus Operator.
  alerts: false
  dashboard: false  # A ConfigMap that Grafana's sidecar picks up.
  labels: {}  # What your Prometheus selects them by.
  interval: 15s
