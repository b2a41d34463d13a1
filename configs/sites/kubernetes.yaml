# Kubernetes with InfiniBand, and the weights on a volume claim.
target: kubernetes
namespace: serving
models: /models
mounts: ["pvc/models:/models:ro"]
interface: eth0
secrets: [HF_TOKEN]
resources: {cpu: "32", memory: 512Gi, rdma/ib: "8"}
pod:
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
prometheus_namespace: monitoring
