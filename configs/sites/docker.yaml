# Three hosts with Docker, each reached at ssh://NAME.
target: docker
hosts:
  - {name: gpu-1, address: 192.0.2.11}
  - {name: gpu-2, address: 192.0.2.12}
  - {name: gpu-3, address: 192.0.2.13}
models: /data/models
cache: /data/kvferry-cache
interface: eth0
rdma_devices: [mlx5_0, mlx5_1]
