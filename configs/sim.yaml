# Simulated engines: no model, no GPU, ready in seconds. For trying the gateway and the commands.
name: sim
model: zai-org/GLM-5.2-FP8
hardware: sim
prefill: {replicas: 2}
decode: {replicas: 2}
