# TP against DP for DeepSeek-V4-Flash on one Ascend A3 node. `kvferry sweep` measures each cell,
# and with --simulate needs no hardware. kvferry has not run it on this hardware.
model: Eco-Tech/DeepSeek-V4-Flash-w8a8-mtp
hardware: ascend-910c
image: ascend/vllm-ascend:v0.23.0rc1-a3-openeuler
engine:
  served-model-name: dsv4
  max-model-len: 1048576
  max-num-seqs: 64
  max-num-batched-tokens: 10240
  gpu-memory-utilization: 0.9
aggregated: {tp: 4, dp: 4, ep: true}
sweep:
  cells:
    - aggregated: {tp: 4, dp: 4}
    - aggregated: {tp: 8, dp: 2}
    - aggregated: {tp: 16, dp: 1}
