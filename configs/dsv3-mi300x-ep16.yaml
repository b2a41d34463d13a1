# DeepSeek-V3 on 4 nodes of MI300X, with MoRIIO and MoRI-EP, on AMD's pinned sources. Build the
# image with `kvferry render --to image`. kvferry has not run it on this hardware.
model: deepseek-ai/DeepSeek-V3
hardware: mi300x
build: mad-094820b5d
connector: moriio
engine:
  trust-remote-code: true
  enable-prefix-caching: false
  gpu-memory-utilization: 0.80
  api-server-count: 8
  kv-cache-memory-bytes: 20000000000
prefill: {dp: 16, ep: true}
decode: {dp: 16, ep: true}
