# One NVIDIA GPU to a pod, in either mode, with host memory and disk for a base of about 7B parameters.
image:
  device: cuda

modelCache:
  size: 60Gi

single:
  resources: &resources
    requests: {cpu: 4, memory: 24Gi}
    limits: {memory: 24Gi, nvidia.com/gpu: 1}  # At least the largest `tensor_parallel`.
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cluster:
  baseDefaults:
    device: cuda
    gpus: 1  # Give small bases a fraction, and they share a card.
    cpus: 1
    replicas: {min: 1, max: 4}
  engines:
    resources: *resources
    tolerations: *tolerations
