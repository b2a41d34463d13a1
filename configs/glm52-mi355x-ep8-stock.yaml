# GLM-5.2 on 2 nodes of MI355X, with MoRIIO and MoRI-EP, on stock vLLM. kvferry has not run it on
# this hardware.
model: zai-org/GLM-5.2-FP8
hardware: mi355x
build: vllm-0.36.0
connector: moriio
engine:
  trust-remote-code: true
  enable-prefix-caching: false
  gpu-memory-utilization: 0.80
  api-server-count: 8
  max-model-len: 270336
prefill:
  dp: 8
  ep: true
  engine: {gpu-memory-utilization: 0.72}
decode: {dp: 8, ep: true}
