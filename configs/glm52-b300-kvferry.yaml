# GLM-5.2 with MTP on three nodes of B300, over our connector.
# kvferry has not run it on this hardware.
model: nvidia/GLM-5.2-NVFP4
hardware: b300
image: vllm/vllm-openai:v0.36.0
connector: kvferry
env: {VLLM_USE_V2_MODEL_RUNNER: 1}
engine:
  trust-remote-code: true
  shutdown-timeout: 300
  fingerprint-mode: none
prefill:
  replicas: 4
  dp: 4
  ep: true
  engine:
    gpu-memory-utilization: 0.92
    speculative-config: {method: mtp, num_speculative_tokens: 1}
decode:
  dp: 8
  ep: true
  engine:
    gpu-memory-utilization: 0.90
    speculative-config: {method: mtp, num_speculative_tokens: 3}
    max-num-batched-tokens: 1024
    all2all-backend: flashinfer_nvlink_two_sided
    compilation-config: {cudagraph_mode: FULL_DECODE_ONLY}
