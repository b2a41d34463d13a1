# Slurm with pyxis. Slurm chooses the nodes.
target: slurm
container: pyxis
partition: batch
time_limit: 8h
models: /shared/models
cache: /var/tmp/kvferry
interface: eth0
rdma_devices: [mlx5_0, mlx5_1]
