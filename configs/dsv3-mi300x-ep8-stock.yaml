# DeepSeek-V3 on 2 nodes of MI300X, with MoRIIO and MoRI-EP, on stock vLLM. kvferry has not run it
# on this hardware.
model: deepseek-ai/DeepSeek-V3
hardware: mi300x
build: vllm-0.36.0
connector: moriio
engine:
  trust-remote-code: true
  enable-prefix-caching: false
  gpu-memory-utilization: 0.80
  api-server-count: 8
  kv-cache-memory-bytes: 20000000000
prefill: {dp: 8, ep: true}
decode: {dp: 8, ep: true}
