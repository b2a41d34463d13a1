platforms:
  cuda:
    build: vllm-0.36.0
    ready_timeout: 1h
    device_variable: CUDA_VISIBLE_DEVICES
    interface_variables: [GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME, NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME]
    rdma_variables: [NCCL_IB_HCA]
    resource: nvidia.com/gpu
  rocm:
    build: vllm-0.36.0
    ready_timeout: 3h
    device_variable: HIP_VISIBLE_DEVICES
    interface_variables: [GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME, MORI_SOCKET_IFNAME]
    rdma_variables: [NCCL_IB_HCA, MORI_RDMA_DEVICES]
    resource: amd.com/gpu
    device_files: [/dev/kfd, /dev/dri, /dev/infiniband]
    privileged: true
  ascend:
    build: ascend-0.23.0rc1
    ready_timeout: 2h
    device_variable: ASCEND_RT_VISIBLE_DEVICES
    interface_variables: [GLOO_SOCKET_IFNAME, TP_SOCKET_IFNAME, HCCL_SOCKET_IFNAME]
    address_variables: [HCCL_IF_IP]
    resource: huawei.com/Ascend910
    device_files: ["/dev/davinci{device}", /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
    driver_mounts:
      - /usr/local/Ascend/driver/lib64
      - /usr/local/Ascend/driver/version.info
      - /usr/local/Ascend/driver/tools/hccn_tool
      - /usr/local/dcmi
      - /usr/local/bin/npu-smi
      - /etc/ascend_install.info
      - /etc/hccn.conf
    privileged: true
  cpu:
    build: vllm-0.36.0
    ready_timeout: 15m
    interface_variables: [GLOO_SOCKET_IFNAME, UCX_NET_DEVICES]
  sim:
    build: vllm-0.36.0
    ready_timeout: 2m
    module: kvferry_engines.sim

# Memory is what the driver reports where that is published, and else the vendor's figure.
hardware:
  cpu: {platform: cpu}
  sim: {platform: sim}
  h100: {platform: cuda, arch: sm90, devices: 8, memory_gib: 79.6}
  h200: {platform: cuda, arch: sm90, devices: 8, memory_gib: 140.4}
  h20: {platform: cuda, arch: sm90, devices: 8, memory_gib: 96}
  h20-141g: {platform: cuda, arch: sm90, devices: 8, memory_gib: 141}
  b200: {platform: cuda, arch: sm100, devices: 8, memory_gib: 180}
  b300: {platform: cuda, arch: sm103, devices: 8, memory_gib: 268.6}
  gb200: {platform: cuda, arch: sm100, devices: 4, memory_gib: 185, aliases: [gb200-nvl72]}
  rtx-pro-6000: {platform: cuda, arch: sm120, devices: 4, memory_gib: 95.6, aliases: [rtx6000]}
  mi300x: {platform: rocm, arch: gfx942, devices: 8, memory_gib: 192}
  mi325x: {platform: rocm, arch: gfx942, devices: 8, memory_gib: 256}
  mi355x: {platform: rocm, arch: gfx950, devices: 8, memory_gib: 288}
  ascend-910c:
    {platform: ascend, arch: a3, devices: 16, dies_per_card: 2, memory_gib: 64, aliases: [910c]}
