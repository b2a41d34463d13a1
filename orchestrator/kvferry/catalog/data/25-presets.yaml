# Settings by platform, build and connector. The models' own follow in later files, and win.
presets:
  - env:
      PYTHONUNBUFFERED: 1
      KVFERRY_CPU: null
      # vLLM closes an idle connection after 5 s, and could do so just as the router reuses it.
      VLLM_HTTP_TIMEOUT_KEEP_ALIVE: 120
    engine: {enable-prompt-tokens-details: true}  # The router reads cache hits from the usage.
  - when: {build: vllm-0.36.0}
    engine: {disable-access-log-for-endpoints: "/health,/metrics"}
  - when: {platform: cpu}
    env: {KVFERRY_CPU: 1}

  - when: {connector: kvferry}
    engine:
      kv-transfer-config:
        {kv_connector: KvferryConnector, kv_connector_module_path: kvferry_connectors.connector}
  - when: {connector: kvferry, platform: rocm}
    engine: {kv-transfer-config: {kv_connector_extra_config: {transport: mori}}}
  - when: {connector: nixl}
    engine: {kv-transfer-config: {kv_connector: NixlConnector}}
  - when: {connector: nixl-push}
    engine: {kv-transfer-config: {kv_connector: NixlPushConnector}}
  - when: {connector: [moriio, moriio-read]}
    engine:
      kv-transfer-config:
        kv_connector: MoRIIOConnector
        # The launcher registers the engine, so MoRIIO's own pings are off.
        kv_connector_extra_config: {proxy_ip: "", proxy_ping_port: 0}
  - when: {connector: moriio-read}
    engine: {kv-transfer-config: {kv_connector_extra_config: {read_mode: true}}}
  - when: {connector: mooncake}
    engine: {kv-transfer-config: {kv_connector: MooncakeConnectorV1}}

  # NVIDIA
  - when: {platform: cuda, connector: [kvferry, nixl, nixl-push]}
    # Without this, UCX serves a read between two GPUs of one host over TCP, and does not say so.
    env: {UCX_CUDA_IPC_ENABLE_GET_ZCOPY: "on"}
  - when: {hardware: gb200}
    env:
      NCCL_P2P_LEVEL: NVL
      NCCL_CUMEM_ENABLE: 1
      NCCL_MNNVL_ENABLE: 1
      NCCL_NVLS_ENABLE: 1
      TORCH_SYMMMEM: NVSHMEM
      VLLM_USE_NCCL_SYMM_MEM: 1
      TILELANG_CLEANUP_TEMP_FILES: 1
  - when: {hardware: gb200, connector: [kvferry, nixl, nixl-push]}
    env:  # Caches cross the rack's NVLink.
      UCX_TLS: cuda_copy,cuda_ipc,tcp
      UCX_CUDA_IPC_ENABLE_MNNVL: "y"
      UCX_MEMTYPE_CACHE: "n"
      UCX_MEMTYPE_REG_WHOLE: "n"
  - when: {platform: cuda, trait: deepep}
    env:
      NVIDIA_GDRCOPY: enabled
      NVSHMEM_REMOTE_TRANSPORT: ibgda
      NVSHMEM_IB_ENABLE_IBGDA: "true"
      VLLM_USE_DEEP_GEMM: 1
      VLLM_SKIP_P2P_CHECK: 1
      VLLM_RANDOMIZE_DP_DUMMY_INPUTS: 1
      VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS: 1

  # The b12x fork
  - when: {build: "b12x-*"}
    cold_start: 6m
    engine: {moe-backend: b12x}
    env:
      USES_B12X: "True"
      VLLM_USE_B12X_MOE: 1
      VLLM_USE_B12X_FP8_GEMM: 1
      VLLM_USE_B12X_SPARSE_INDEXER: 1
      B12X_DENSE_SPLITK_TURBO: 1
      B12X_W4A16_TC_DECODE: 1
      B12X_MOE_FORCE_A16: 1
      VLLM_USE_V2_MODEL_RUNNER: 1
      VLLM_USE_AOT_COMPILE: 1
      VLLM_USE_MEGA_AOT_ARTIFACT: 1
      VLLM_USE_FLASHINFER_SAMPLER: 1
      VLLM_USE_BREAKABLE_CUDAGRAPH: 0
      VLLM_WORKER_MULTIPROC_METHOD: spawn
      SAFETENSORS_FAST_GPU: 1
      OMP_NUM_THREADS: 16
      VLLM_ENABLE_PCIE_ALLREDUCE: 1
      VLLM_PCIE_ALLREDUCE_BACKEND: b12x
      VLLM_PCIE_ONESHOT_ALLREDUCE_MAX_SIZE: 64KB
      NCCL_IB_DISABLE: 1
      NCCL_P2P_LEVEL: SYS
      NCCL_PROTO: LL,LL128,Simple
      NCCL_GRAPH_FILE: null  # The image sets these, and an empty value is not enough.
      NCCL_GRAPH_DUMP_FILE: null
      CUDA_DEVICE_ORDER: PCI_BUS_ID
      CUDA_DEVICE_MAX_CONNECTIONS: 32
      CUTE_DSL_ARCH: sm_120a
      PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
  - when: {build: "b12x-*", connector: "*"}
    env: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:False"}
  - when: {build: "b12x-*", trait: dcp}
    engine: {dcp-comm-backend: ag_rs, dcp-kv-cache-interleave-size: 1}
    env: {VLLM_DCP_GLOBAL_TOPK: 1, VLLM_DCP_SHARD_DRAFT: 1}

  # AMD
  - when: {platform: rocm}
    cold_start: 15m
    engine: {distributed-timeout-seconds: 7200}
    env:
      PYTORCH_ALLOC_CONF: expandable_segments:False
      PYTORCH_HIP_ALLOC_CONF: expandable_segments:False
      HSA_ENABLE_IPC_MODE_LEGACY: 0
      HSA_NO_SCRATCH_RECLAIM: 1
      HSA_FORCE_FINE_GRAIN_PCIE: 1
      HSA_ENABLE_SDMA: 1
      GPU_MAX_HW_QUEUES: 2
      HIP_FORCE_DEV_KERNARG: 1
      VLLM_ROCM_USE_AITER: 1
      VLLM_ROCM_USE_AITER_MOE: 1
      VLLM_ROCM_USE_AITER_RMSNORM: 1
      VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: 0
      VLLM_ROCM_USE_AITER_PAGED_ATTN: 0
      VLLM_USE_AITER_TRITON_SILU_MUL: 0
      VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: 3600
      VLLM_RPC_TIMEOUT: 300000
      VLLM_RINGBUFFER_WARNING_INTERVAL: 3600
      MORI_SHMEM_HEAP_SIZE: 17179869184
      ROCSHMEM_HEAP_SIZE: 8589934592
      ROCSHMEM_MAX_NUM_CONTEXTS: 256
      NCCL_IB_TIMEOUT: 22
  - when: {arch: gfx942}
    env: {MORI_GPU_ARCHS: gfx942}
  - when: {arch: gfx950}
    env: {MORI_GPU_ARCHS: gfx950, FLYDSL_GPU_ARCH: gfx000, RDMAV_FORK_SAFE: 1, IBV_FORK_SAFE: 1}
  - when: {build: "mad-*"}
    env: {VLLM_USE_V1: 1, VLLM_USE_LAYERNAME: 0, VLLM_HANDSHAKE_TIMEOUT_MINS: 30}
  - when: {build: "mad-*", trait: ep}
    env: {VLLM_ALL2ALL_BACKEND: mori}
  - when: {platform: rocm, role: prefill}  # Graph capture deadlocks on prefill.
    engine: {compilation-config: {cudagraph_mode: NONE, custom_ops: [+quant_fp8]}}
  - when: {platform: rocm, role: decode}
    engine:
      compilation-config: {cudagraph_mode: PIECEWISE, custom_ops: [+quant_fp8]}
      cudagraph-capture-sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256]
  - when: {platform: rocm, role: prefill, trait: wide-ep}
    engine: {all2all-backend: mori_high_throughput}
  - when: {platform: rocm, role: decode, trait: wide-ep}
    engine: {all2all-backend: mori_low_latency, max-num-batched-tokens: 2048}
  - when: {platform: rocm, connector: [moriio, moriio-read]}
    engine:
      kv-transfer-config:
        kv_connector_extra_config:
          {qp_per_transfer: 2, num_workers: 4, recv_abort_timeout: 600, defer_timeout: 1800}
  - when: {arch: gfx950, connector: [moriio, moriio-read]}
    engine:
      kv-transfer-config:
        kv_connector_extra_config: {qp_per_transfer: 8, num_workers: 8, post_batch_size: -1}

  # Ascend
  - when: {platform: ascend}
    engine: {api-server-count: 1, max-num-batched-tokens: 8192}
    env:
      OMP_PROC_BIND: "false"
      PYTORCH_NPU_ALLOC_CONF: expandable_segments:True
      HCCL_OP_EXPANSION_MODE: AIV
      LD_PRELOAD: /usr/lib/aarch64-linux-gnu/libjemalloc.so.2
  - when: {platform: ascend, image: "*openeuler*"}
    env: {LD_PRELOAD: /usr/lib64/libjemalloc.so.2}
  - when: {platform: ascend, connector: mooncake, trait: dp}
    engine: {data-parallel-external-lb: true}
