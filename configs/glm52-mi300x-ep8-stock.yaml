# GLM-5.2 on 2 nodes of MI300X, with MoRIIO and MoRI-EP, on stock vLLM. kvferry has not run it on
# this hardware.
model: zai-org/GLM-5.2-FP8
hardware: mi300x
build: vllm-0.36.0
connector: moriio
engine:
  trust-remote-code: true
  enable-prefix-caching: false
  gpu-memory-utilization: 0.80
  api-server-count: 8
  max-model-len: 65536
  max-num-seqs: 64
prefill:
  dp: 8
  ep: true
  engine: {max-num-batched-tokens: 40960}
decode: {dp: 8, ep: true}
