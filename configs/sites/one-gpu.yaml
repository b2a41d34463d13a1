# This machine, with a prefill and a decode engine on one GPU. For small models.
target: local
devices: 1
engines_per_device: 2
