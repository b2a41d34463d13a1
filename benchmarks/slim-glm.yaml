# GLM-5.2's attention and cache geometry with random weights, small enough to share one GPU:
#   kvferry up benchmarks/slim-glm.yaml --site configs/sites/one-gpu.yaml
model: ./models/slim-glm
hardware: h100
engine:
  served-model-name: slim-glm
  load-format: dummy
  skip-tokenizer-init: true
  enforce-eager: true
  max-model-len: 33024
  max-num-seqs: 64
  kv-cache-memory-bytes: 4g
  gpu-memory-utilization: 0.12
env:  # Skip compiling kernels that random weights have no use for.
  VLLM_USE_FLASHINFER_SAMPLER: 0
  VLLM_DEEP_GEMM_WARMUP: skip
prefill: {replicas: 1}
decode: {replicas: 1}
