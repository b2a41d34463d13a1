# DeepSeek-V4-Flash on one Ascend A3 node: 8 cards, 16 dies. For MTP, uncomment its line. kvferry
# has not run it on this hardware.
model: Eco-Tech/DeepSeek-V4-Flash-w8a8-mtp
hardware: ascend-910c
image: ascend/vllm-ascend:v0.23.0rc1-a3-openeuler
engine:
  served-model-name: dsv4
  max-model-len: 1048576
  max-num-seqs: 64
  max-num-batched-tokens: 10240
  gpu-memory-utilization: 0.9
  # speculative-config: {method: mtp, num_speculative_tokens: 1, enforce_eager: true}
aggregated: {tp: 16, dp: 1, ep: true}
