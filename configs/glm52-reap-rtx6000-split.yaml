# Pruned GLM-5.2 on two hosts of four RTX PRO 6000, on the b12x fork with NIXL added: see `kvferry
# render --to image`. kvferry has not run it on this hardware.
model: madeby561/GLM-5.2-NVFP4-REAP-504B
hardware: rtx-pro-6000
image:
  base: voipmonitor/vllm:dark-devotion-df8ad3b-b12x5af873a-dcpglobaltopk-cu132-20260621
  pip: [nixl==1.3.2]
connector: nixl
env: {DCP_INDEXER_SHARDS: 4, UCX_TLS: "rc,cuda_copy"}
engine:
  served-model-name: GLM-5.2
  trust-remote-code: true
  gpu-memory-utilization: 0.95
  max-model-len: 300000
  max-num-seqs: 8
  max-num-batched-tokens: 8192
  max-cudagraph-capture-size: 48
  enable-chunked-prefill: true
  enable-prefix-caching: true
  async-scheduling: true
  speculative-config:
    method: mtp
    num_speculative_tokens: 5
    moe_backend: b12x
    draft_sample_method: probabilistic
    use_local_argmax_reduction: true
prefill: {tp: 4, dcp: 4, engine: {enforce-eager: true}}
decode: {tp: 4, dcp: 4}
