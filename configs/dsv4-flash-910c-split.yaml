# DeepSeek-V4-Flash on two Ascend A3 nodes, with Mooncake. For MTP, uncomment its line. kvferry
# has not run it on this hardware.
model: Eco-Tech/DeepSeek-V4-Flash-w8a8-mtp
hardware: ascend-910c
image: ascend/vllm-ascend:v0.23.0rc1-a3-openeuler
connector: mooncake
engine:
  served-model-name: dsv4
  trust-remote-code: true
  seed: 1024
  max-model-len: 1048576
  gpu-memory-utilization: 0.9
  # speculative-config: {method: mtp, num_speculative_tokens: 1, enforce_eager: true}
prefill:
  tp: 4
  dp: 4
  ep: true
  engine: {max-num-batched-tokens: 8192, max-num-seqs: 16}
decode:
  dp: 16
  ep: true
  engine: {max-num-batched-tokens: 120, max-num-seqs: 60, enable-prefix-caching: false}
