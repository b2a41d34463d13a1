# The Ray cluster that this machine belongs to. Its nodes have vLLM installed.
target: ray
models: /shared/models
interface: eth0
