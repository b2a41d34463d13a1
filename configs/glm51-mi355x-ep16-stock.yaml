# GLM-5.1 on 4 nodes of MI355X, with MoRIIO and MoRI-EP, on stock vLLM. kvferry has not run it on
# this hardware.
model: zai-org/GLM-5.1-FP8
hardware: mi355x
build: vllm-0.36.0
connector: moriio
engine:
  trust-remote-code: true
  enable-prefix-caching: false
  gpu-memory-utilization: 0.80
  api-server-count: 8
prefill: {dp: 16, ep: true}
decode: {dp: 16, ep: true}
