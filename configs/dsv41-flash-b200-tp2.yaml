# DeepSeek-V4.1-Flash with DSpark on two B200. kvferry has not run it on this hardware.
model: deepseek-ai/DeepSeek-V4.1-Flash
hardware: b200
image: vllm/vllm-openai:nightly-0961bbae2894d574be790d219651824eb199318e
ready_timeout: 2h
env: {VLLM_USE_RUST_FRONTEND: 1}
engine:
  language-model-only: true
  max-model-len: 1048576
  disable-uvicorn-access-log: true
  engram-config: {cpu_offload: true}
  attention-config:
    backend: FLASHINFER_MLA_SPARSE_DSV41
    indexer_kv_dtype: mxfp4
    indexer_sparse_logits: true
  speculative-config:
    method: dspark
    num_speculative_tokens: 5
    draft_sample_method: probabilistic
    rejection_sample_method: block
    enable_adaptive_verification: false
  max-num-batched-tokens: 4096
  max-num-seqs: 32
  max-cudagraph-capture-size: 256
aggregated: {tp: 2}
