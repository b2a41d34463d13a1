# GLM-5.2 with MTP on three nodes of H200, over our connector.
# kvferry has not run it on this hardware.
model: zai-org/GLM-5.2-FP8
hardware: h200
image: vllm/vllm-openai:v0.36.0
connector: kvferry
engine:
  trust-remote-code: true
  max-model-len: auto
  moe-backend: deep_gemm
  data-parallel-multi-port-external-lb: true
  speculative-config: {method: mtp, num_speculative_tokens: 3}
prefill:
  dp: 8
  ep: true
  engine:
    all2all-backend: deepep_high_throughput
    gpu-memory-utilization: 0.935
    max-num-batched-tokens: 2048
decode:
  dp: 16
  ep: true
  engine:
    all2all-backend: deepep_low_latency
    gpu-memory-utilization: 0.80  # Leaves room for NVSHMEM's heap.
    max-num-batched-tokens: 64
    max-num-seqs: 64
  env: {NVSHMEM_QP_DEPTH: 130}  # 2 x (batch tokens + 1)
