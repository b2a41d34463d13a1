# DeepSeek-V4-Pro on four GB200 trays, over our connector.
# kvferry has not run it on this hardware.
model: deepseek-ai/DeepSeek-V4-Pro
hardware: gb200
image: vllm/vllm-openai:v0.36.0
connector: kvferry
ready_timeout: 4h
engine:
  trust-remote-code: true
  max-model-len: 9280
  moe-backend: deep_gemm_mega_moe
  enable-ep-weight-filter: true
  enable-prefix-caching: false
  enable-flashinfer-autotune: false
  data-parallel-hybrid-lb: true
prefill:
  dp: 8
  ep: true
  engine: {max-num-seqs: 16, max-num-batched-tokens: 32768, gpu-memory-utilization: 0.95}
  args: [--enforce-eager, --no-async-scheduling, --numa-bind]
  env: {VLLM_SPARSE_INDEXER_MAX_LOGITS_MB: 1024, VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE: 2048}
decode:
  dp: 8
  ep: true
  engine:
    max-num-seqs: 512
    max-num-batched-tokens: 512
    gpu-memory-utilization: 0.9
    max-cudagraph-capture-size: 512
    stream-interval: 50
    compilation-config: {cudagraph_mode: FULL_DECODE_ONLY, mode: 0}
