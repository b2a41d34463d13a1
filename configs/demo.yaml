# A small real model on one prefill and one decode engine. Needs no GPU.
name: demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
hardware: cpu
engine:
  max-model-len: 2048
prefill: {replicas: 1}
decode: {replicas: 1}
router: {local_prefill: never}  # Or else a prompt this short would need no handoff.
