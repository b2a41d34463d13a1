platforms:
  cuda:
    build: vllm-0.36.0
    ready_timeout: 1h
    device_variable: CUDA_VISIBLE_DEVICES
    interface_variables: [GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME, NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME]
    rdma_variables: [NCCL_IB_HCA]
    resource: nvidia.com/gpu
  cpu:
    build: vllm-0.36.0
    ready_timeout: 15m
    interface_variables: [GLOO_SOCKET_IFNAME, UCX_NET_DEVICES]
  sim:
    build: vllm-0.36.0
    ready_timeout: 2m
    module: kvferry_engines.sim

presets:
  - env:
      PYTHONUNBUFFERED: 1
      KVFERRY_CPU: null
      # vLLM closes an idle connection after 5 s, and could do so just as the router reuses it.
      VLLM_HTTP_TIMEOUT_KEEP_ALIVE: 120
    engine: {enable-prompt-tokens-details: true}  # The router reads cache hits from the usage.
  - since_vllm: 0.36.0
    engine: {disable-access-log-for-endpoints: "/health,/metrics"}

  - when: {platform: cpu}
    env: {KVFERRY_CPU: 1}

  # Without this, UCX serves a read between two GPUs of one host over TCP, and does not say so.
  - when: {platform: cuda, connector: [kvferry, nixl, nixl-push]}
    env: {UCX_CUDA_IPC_ENABLE_GET_ZCOPY: "on"}

  - when: {connector: nixl}
    engine: {kv-transfer-config: {kv_connector: NixlConnector}}
  - when: {connector: nixl-push}
    engine: {kv-transfer-config: {kv_connector: NixlPushConnector}}
