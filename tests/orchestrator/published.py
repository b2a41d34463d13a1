"""The published settings of each shipped topology, and why ours differ where they do.

docs/recipes.md names the sources. `*` stands for an address, a port or an id.
"""

from dataclasses import dataclass, field


@dataclass
class Published:
    flags: str  # A later flag replaces an earlier one.
    env: str = ""
    differences: dict = field(default_factory=dict)  # Reasons, by flag or variable.

    def plus(self, flags="", env="", differences=None):
        reasons = self.differences | (differences or {})
        return Published(f"{self.flags} {flags}", f"{self.env} {env}", reasons)


def because(reason, names):
    return dict.fromkeys(names.split(), reason)


# What every plan sets in its own way, whatever a recipe says.
PLANNED = {
    **because("the plan gives out addresses, ports and devices", """
        host port data-parallel-address data-parallel-rpc-port data-parallel-supervisor-port
        VLLM_HOST_IP HCCL_IF_IP VLLM_NIXL_SIDE_CHANNEL_HOST VLLM_NIXL_SIDE_CHANNEL_PORT
        CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ASCEND_RT_VISIBLE_DEVICES"""),
    "kv-transfer-config.engine_id": "each start has a new id, so that no peer confuses two",
    "enable-prompt-tokens-details": "the router reads cache hits from the usage",
    "disable-access-log-for-endpoints": "the router's probes would fill the log",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "it must exceed the router's idle limit",
    "VLLM_ENGINE_READY_TIMEOUT_S": "it follows from `ready_timeout`",
    "PYTHONUNBUFFERED": "`up` shows progress from the log",
    "KVFERRY_CPU": "an inherited value must not turn the CPU platform on",
}  # fmt: skip
NAMED = {"served-model-name": "clients use the topology's model name, wherever the weights are"}
NIXL = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "or else reads within a host fall back to TCP"}
BOTH = {"kv-transfer-config.kv_role": "vLLM deprecates kv_both"}
ONE = "1 is vLLM's default"
ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
GLM_PARSERS = "--tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice"
STRING_CONTENT = {"chat-template-content-format": "the catalog's setting for every GLM-5"}


def transfer(connector, role):
    return f"--kv-transfer-config.kv_connector {connector} --kv-transfer-config.kv_role {role}"


def parsers(name):
    flags = (
        f"--{flag} {name}" for flag in ("tokenizer-mode", "tool-call-parser", "reasoning-parser")
    )
    return " ".join(flags) + " --enable-auto-tool-choice"


def mad(model, hardware, ep, role, is_stock):
    extra = "kv-transfer-config.kv_connector_extra_config"
    mode = "NONE" if role == "prefill" else "PIECEWISE" if model == "dsv3" else "FULL_AND_PIECEWISE"
    recipe = Published(
        f"""-tp 1 --enable-expert-parallel --data-parallel-size {ep} --data-parallel-size-local 8
        --api-server-count=8 --kv-cache-dtype fp8 --no-enable-prefix-caching
        --gpu-memory-utilization 0.80 --trust-remote-code --distributed-timeout-seconds 7200
        --all2all-backend mori_{"high_throughput" if role == "prefill" else "low_latency"}
        --compilation-config '{{"cudagraph_mode":"{mode}","custom_ops":["+quant_fp8"]}}'
        {transfer("MoRIIOConnector", ROLES[role])} --kv-transfer-config.kv_port 9711
        --{extra}.proxy_ip node-0 --{extra}.proxy_port 10001 --{extra}.proxy_ping_port 36367
        --{extra}.local_ping_port 61555 --{extra}.http_port * --{extra}.handshake_port *
        --{extra}.notify_port *""",
        """PYTORCH_ALLOC_CONF=expandable_segments:False
        PYTORCH_HIP_ALLOC_CONF=expandable_segments:False HSA_ENABLE_IPC_MODE_LEGACY=0
        HSA_NO_SCRATCH_RECLAIM=1 MORI_GPU_ARCHS=gfx942 VLLM_ROCM_USE_AITER=1
        VLLM_ROCM_USE_AITER_MOE=1 VLLM_ROCM_USE_AITER_RMSNORM=1
        VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0 VLLM_ROCM_USE_AITER_PAGED_ATTN=0
        VLLM_USE_AITER_TRITON_SILU_MUL=0 VLLM_USE_V1=1 VLLM_LOGGING_LEVEL=INFO
        VLLM_ALL2ALL_BACKEND=mori VLLM_USE_LAYERNAME=0 GPU_MAX_HW_QUEUES=2 HIP_FORCE_DEV_KERNARG=1
        HSA_FORCE_FINE_GRAIN_PCIE=1 HSA_ENABLE_SDMA=1 MORI_SHMEM_HEAP_SIZE=17179869184
        ROCSHMEM_HEAP_SIZE=8589934592 ROCSHMEM_MAX_NUM_CONTEXTS=256 NCCL_IB_TIMEOUT=22
        MORI_RDMA_DEVICES=* MORI_IB_GID_INDEX=1 MORI_RDMA_TC=41 MORI_RDMA_SL=0 MORI_IO_SL=1
        MORI_IB_ENABLE_RELAXED_ORDERING=1 MORI_NUM_QP_PER_PE=8 NCCL_IB_HCA=* NCCL_IB_GID_INDEX=3
        NCCL_NET_GDR_LEVEL=3 NCCL_CROSS_NIC=1 MORI_SOCKET_IFNAME=* NCCL_SOCKET_IFNAME=*
        GLOO_SOCKET_IFNAME=* VLLM_MORIIO_QP_PER_TRANSFER=2 VLLM_MORIIO_NUM_WORKERS=4
        VLLM_MORIIO_TRANSFER_TIMEOUT_S=600 VLLM_MORIIO_DEFERRED_TIMEOUT_S=1800
        VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=3600 VLLM_RPC_TIMEOUT=300000
        VLLM_HANDSHAKE_TIMEOUT_MINS=30 VLLM_RINGBUFFER_WARNING_INTERVAL=3600
        TRITON_CACHE_DIR=* VLLM_CACHE_ROOT=* COMGR_CACHE_DIR=* AITER_JIT_DIR=*""",
        NAMED
        | {"tensor-parallel-size": ONE, "VLLM_LOGGING_LEVEL": "INFO is vLLM's default"}
        | {"kv-transfer-config.kv_port": "MoRIIO does not read it"}
        | {f"{extra}.host_ip": "the plan gives out addresses"}
        | because(
            "the launcher registers the engine",
            f"{extra}.proxy_ip {extra}.proxy_port {extra}.proxy_ping_port {extra}.local_ping_port",
        )
        | because(
            "vLLM reads these from the transfer configuration, not from variables (R9)",
            f"""VLLM_MORIIO_QP_PER_TRANSFER VLLM_MORIIO_NUM_WORKERS VLLM_MORIIO_TRANSFER_TIMEOUT_S
            VLLM_MORIIO_DEFERRED_TIMEOUT_S {extra}.qp_per_transfer {extra}.num_workers
            {extra}.recv_abort_timeout {extra}.defer_timeout""",
        )
        | because(
            "it describes the site's fabric or disks, and belongs in the site file",
            """MORI_RDMA_DEVICES MORI_IB_GID_INDEX MORI_RDMA_TC MORI_RDMA_SL MORI_IO_SL
            MORI_IB_ENABLE_RELAXED_ORDERING MORI_NUM_QP_PER_PE NCCL_IB_HCA NCCL_IB_GID_INDEX
            NCCL_NET_GDR_LEVEL NCCL_CROSS_NIC MORI_SOCKET_IFNAME NCCL_SOCKET_IFNAME
            GLOO_SOCKET_IFNAME TRITON_CACHE_DIR VLLM_CACHE_ROOT COMGR_CACHE_DIR AITER_JIT_DIR""",
        ),
    )
    if is_stock:
        names = "VLLM_USE_V1 VLLM_ALL2ALL_BACKEND VLLM_USE_LAYERNAME VLLM_HANDSHAKE_TIMEOUT_MINS"
        recipe = recipe.plus(differences=because("it is for AMD's pinned sources", names))
    if role == "decode":
        recipe = recipe.plus("--cudagraph-capture-sizes 1 2 4 8 16 32 64 128 256")
    if hardware == "mi355x":
        recipe = recipe.plus(
            f"--{extra}.post_batch_size=-1",
            """MORI_GPU_ARCHS=gfx950 MORI_DEVICE_NIC=ionic RDMAV_FORK_SAFE=1 IBV_FORK_SAFE=1
            FLYDSL_GPU_ARCH=gfx000""",
            {"MORI_DEVICE_NIC": "it describes the site's NICs"},
        )
    return (
        _mad_deepseek(recipe, role)
        if model == "dsv3"
        else _mad_glm(recipe, model, hardware, ep, role)
    )


def _mad_deepseek(recipe, role):
    reasons = because(
        "the catalog's parsers", "tool-call-parser reasoning-parser enable-auto-tool-choice"
    )
    if role == "decode":
        reasons["max-num-batched-tokens"] = "it sizes MoRI's dispatch buffer (R8)"
    flags = "--block-size 16 --kv-cache-memory-bytes 20000000000"
    return recipe.plus(flags, "VLLM_ROCM_USE_AITER_MLA=0 TORCHINDUCTOR_BENCHMARK_KERNEL=0", reasons)


def _mad_glm(recipe, model, hardware, ep, role):
    recipe = recipe.plus(
        f"--block-size 1 {GLM_PARSERS} --chat-template-content-format string",
        """VLLM_ROCM_USE_AITER_MLA=1 VLLM_SPARSE_INDEXER_MAX_LOGITS_MB=64
        TORCH_NCCL_ENABLE_MONITORING=0 TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=1800
        TORCH_NCCL_DUMP_ON_TIMEOUT=0 TORCH_NCCL_BLOCKING_WAIT=0
        TORCH_NCCL_ASYNC_ERROR_HANDLING=1""",
    )
    if role == "decode":
        partition = "false" if (model, hardware) == ("glm52", "mi300x") else "true"
        recipe = recipe.plus(
            f"--max-num-batched-tokens 2048 -cc.use_inductor_graph_partition {partition}"
        )
    if model == "glm51":
        return recipe
    recipe = recipe.plus(env="VLLM_ROCM_USE_AITER_FP8BMM=0")
    if hardware == "mi355x":
        return recipe.plus(
            "--max-model-len 270336" + " --gpu-memory-utilization 0.72" * (role == "prefill")
        )
    flags = "--max-model-len 65536 --max-num-seqs 64" + " --gpu-memory-utilization 0.72" * (
        ep == 16
    )
    flags += " --max-num-batched-tokens 40960" * (role == "prefill")
    return recipe.plus(flags, "MORI_SHMEM_HEAP_SIZE=34359738368")


RTX = Published(
    f"""--tensor-parallel-size 4 --decode-context-parallel-size 4 --gpu-memory-utilization 0.95
    --max-model-len 300000 --max-num-seqs 8 --max-num-batched-tokens 8192
    --speculative-config '{{"model":"/model","method":"mtp","num_speculative_tokens":5,
    "moe_backend":"b12x","draft_sample_method":"probabilistic","use_local_argmax_reduction":true}}'
    --pipeline-parallel-size 1 --dcp-comm-backend ag_rs --dcp-kv-cache-interleave-size 1
    --quantization modelopt_fp4 --attention-backend B12X_MLA_SPARSE --moe-backend b12x
    --kv-cache-dtype fp8 -cc.pass_config.fuse_allreduce_rms=true --enable-chunked-prefill
    --enable-prefix-caching --async-scheduling --max-cudagraph-capture-size 48 --trust-remote-code
    --load-format safetensors --hf-overrides.use_index_cache true
    --hf-overrides.index_topk_pattern FFF{"SSSF" * 18}SSS --served-model-name GLM-5.2
    {GLM_PARSERS}""",
    """VLLM_DCP_GLOBAL_TOPK=1 VLLM_DCP_SHARD_DRAFT=1 USES_B12X=True VLLM_USE_B12X_MOE=1
    VLLM_USE_B12X_FP8_GEMM=1 VLLM_USE_B12X_SPARSE_INDEXER=1 B12X_DENSE_SPLITK_TURBO=1
    B12X_W4A16_TC_DECODE=1 B12X_MOE_FORCE_A16=1 VLLM_USE_V2_MODEL_RUNNER=1 VLLM_USE_AOT_COMPILE=1
    VLLM_USE_MEGA_AOT_ARTIFACT=1 VLLM_USE_FLASHINFER_SAMPLER=1 SAFETENSORS_FAST_GPU=1
    VLLM_USE_BREAKABLE_CUDAGRAPH=0 VLLM_WORKER_MULTIPROC_METHOD=spawn OMP_NUM_THREADS=16
    VLLM_ENABLE_PCIE_ALLREDUCE=1 VLLM_PCIE_ALLREDUCE_BACKEND=b12x
    VLLM_PCIE_ONESHOT_ALLREDUCE_MAX_SIZE=64KB NCCL_IB_DISABLE=1 NCCL_P2P_LEVEL=SYS
    NCCL_PROTO=LL,LL128,Simple CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_DEVICE_MAX_CONNECTIONS=32
    CUTE_DSL_ARCH=sm_120a PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
    NCCL_GRAPH_FILE=unset NCCL_GRAPH_DUMP_FILE=unset""",
    STRING_CONTENT
    | {"pipeline-parallel-size": ONE, "speculative-config.model": "MTP's default is the model"},
)


def rtx_split(role):
    return RTX.plus(
        transfer("NixlConnector", ROLES[role]) + " --enforce-eager" * (role == "prefill"),
        """DCP_INDEXER_SHARDS=4 UCX_TLS=rc,cuda_copy UCX_NET_DEVICES=*
        PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False""",
        NIXL | {"UCX_NET_DEVICES": "it names the site's NIC"},
    )


_NPU = Published(
    f"""--enable-expert-parallel --max-model-len 1048576 --gpu-memory-utilization 0.9
    --served-model-name dsv4 --quantization ascend {parsers("deepseek_v4")}
    --model-loader-extra-config '{{"enable_multithread_load":"true","num_threads":128}}'""",
    """LD_PRELOAD=/usr/lib64/libjemalloc.so.2 OMP_PROC_BIND=false OMP_NUM_THREADS=10
    PYTORCH_NPU_ALLOC_CONF=expandable_segments:True HCCL_OP_EXPANSION_MODE=AIV
    TASK_QUEUE_ENABLE=1""",
)
_NPU_DECODING = """--compilation-config.cudagraph_mode FULL_DECODE_ONLY --additional-config
    '{"ascend_compilation_config":{"enable_npugraph_ex":true,"enable_static_kernel":false},
    "enable_cpu_binding":true,"multistream_overlap_shared_expert":true}'"""


def ascend(tp):
    return _NPU.plus(
        f"""-tp {tp} -dp {16 // tp} --api-server-count 1 --max-num-seqs 64 --block-size 128
        --max-num-batched-tokens 10240 --async-scheduling --safetensors-load-strategy prefetch
        {_NPU_DECODING}""",
        "HCCL_BUFFSIZE=1024 VLLM_ASCEND_ENABLE_FLASHCOMM1=1",
        {"data-parallel-size-local": "the plan states it, though it is all ranks"}
        if tp < 16
        else {},
    )


def ascend_split(role):
    recipe = _NPU.plus(
        f"""--trust-remote-code --seed 1024 --block-size 32 --no-disable-hybrid-kv-cache-manager
        --data-parallel-rank 0 {transfer("MooncakeHybridConnector", ROLES[role])}
        --kv-transfer-config '{{"kv_port":30000,"kv_connector_extra_config":
        {{"prefill":{{"dp_size":4,"tp_size":4}},"decode":{{"dp_size":16,"tp_size":1}}}}}}'
        --speculative-config
        '{{"method":"mtp","num_speculative_tokens":1,"enforce_eager":true}}'""",
        """VLLM_RPC_TIMEOUT=3600000 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=30000 HCCL_EXEC_TIMEOUT=204
        GLOO_SOCKET_IFNAME=* TP_SOCKET_IFNAME=* HCCL_SOCKET_IFNAME=*""",
        {
            "kv-transfer-config.kv_port": "30000 is inside the transport's own range (R16)",
            "api-server-count": "1 is also vLLM's default for one rank",
            "safetensors-load-strategy": "as in the one-node recipe",
        }
        | because(
            "it is the site's `interface`", "GLOO_SOCKET_IFNAME TP_SOCKET_IFNAME HCCL_SOCKET_IFNAME"
        )
        | because(
            "MTP is off unless asked for",
            " ".join(
                f"speculative-config.{k}"
                for k in ("method", "num_speculative_tokens", "enforce_eager")
            ),
        ),
    )
    if role == "prefill":
        return recipe.plus(
            """-dp 4 -tp 4 --max-num-batched-tokens 8192 --max-num-seqs 16 --enforce-eager
            --additional-config
            '{"enable_cpu_binding":true,"enable_shared_expert_dp":true,"enable_dsa_cp":true}'""",
            "HCCL_BUFFSIZE=2560 HCCL_CONNECT_TIMEOUT=120 VLLM_PREFIX_CACHE_RETENTION_INTERVAL=4096",
        )
    return recipe.plus(
        f"""-dp 16 -tp 1 --max-num-batched-tokens 120 --max-num-seqs 60 --no-enable-prefix-caching
        {_NPU_DECODING} --additional-config.recompute_scheduler_enable true""",
        "HCCL_BUFFSIZE=1024 HCCL_CONNECT_TIMEOUT=1200",
        {"tensor-parallel-size": ONE},
    )


V41 = Published(
    f"""--served-model-name deepseek-ai/DeepSeek-V4.1-Flash --language-model-only
    --max-model-len 1048576 --disable-uvicorn-access-log {parsers("deepseek_v41")}
    --engram-config.cpu_offload true --kv-cache-dtype fp8 --attention-config
    '{{"backend":"FLASHINFER_MLA_SPARSE_DSV41","indexer_kv_dtype":"mxfp4","indexer_sparse_logits":true}}'
    --speculative-config '{{"method":"dspark","num_speculative_tokens":5,
    "draft_sample_method":"probabilistic","rejection_sample_method":"block",
    "enable_adaptive_verification":false}}'
    --max-cudagraph-capture-size 256""",  # At concurrency 32.
    "VLLM_USE_RUST_FRONTEND=1",
)
V41_TP2 = V41.plus(
    "-tp 2 --max-num-batched-tokens 4096 --max-num-seqs 64",
    differences={"max-num-seqs": "graphs of 256 tokens cover only 42 sequences (R13)"},
)


def v41_split(role):
    return V41.plus(
        f"""-tp 4 --max-num-seqs 32 {transfer("NixlConnector", ROLES[role])}
        --kv-transfer-config.kv_load_failure_policy fail"""
        + " -cc.cudagraph_mode FULL_DECODE_ONLY" * (role == "decode"),
        "VLLM_DEEP_GEMM_WARMUP=skip",
        NIXL | {"kv-transfer-config.kv_load_failure_policy": "`fail` is vLLM's default"},
    )


def h200(role):
    recipe = Published(
        f"""--trust-remote-code --kv-cache-dtype fp8 --max-model-len auto --enable-expert-parallel
        -tp 1 --moe-backend deep_gemm --data-parallel-multi-port-external-lb
        --data-parallel-size-local 8 --data-parallel-start-rank 0
        {transfer("NixlConnector", "kv_both")}
        --kv-transfer-config.kv_load_failure_policy fail
        --speculative-config '{{"method":"mtp","num_speculative_tokens":3}}'""",
        """NVIDIA_GDRCOPY=enabled NVSHMEM_REMOTE_TRANSPORT=ibgda NVSHMEM_IB_ENABLE_IBGDA=true
        TRITON_LIBCUDA_PATH=/usr/lib64 VLLM_USE_DEEP_GEMM=1 VLLM_SKIP_P2P_CHECK=1
        VLLM_RANDOMIZE_DP_DUMMY_INPUTS=1 VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=1
        GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0 NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=eth0""",
        NAMED
        | NIXL
        | BOTH
        | STRING_CONTENT
        | {"tensor-parallel-size": ONE, "TRITON_LIBCUDA_PATH": "it is a path in llm-d's own image"}
        | {"kv-transfer-config.kv_load_failure_policy": "`fail` is vLLM's default"}
        | because(
            "it is the site's `interface`",
            "GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",
        ),
    )
    if role == "prefill":
        return recipe.plus(
            """-dp 8 --all2all-backend deepep_high_throughput --gpu-memory-utilization 0.935
            --max-num-batched-tokens 2048""",
            "VLLM_USE_V2_MODEL_RUNNER=0",
            {"VLLM_USE_V2_MODEL_RUNNER": "0.36.0 has only that runner"}
            | because(
                "prefill sees the client's `tools`, and refuses them without a parser",
                "tool-call-parser reasoning-parser enable-auto-tool-choice",
            ),
        )
    return recipe.plus(
        f"""-dp 16 --all2all-backend deepep_low_latency --gpu-memory-utilization 0.80
        --max-num-batched-tokens 64 --max-num-seqs 64 {GLM_PARSERS}""",
        "NVSHMEM_QP_DEPTH=130",
    )


def b300(role):
    own = {
        "prefill": "-dp 4 --gpu-memory-utilization 0.92 -sc.num_speculative_tokens 1",
        "decode": """-dp 8 --gpu-memory-utilization 0.90 -sc.num_speculative_tokens 3
            --max-num-batched-tokens 1024 --all2all-backend=flashinfer_nvlink_two_sided
            -cc.cudagraph_mode FULL_DECODE_ONLY""",
    }
    return Published(
        f"""-tp 1 -ep --trust-remote-code --chat-template-content-format=string {GLM_PARSERS}
        --shutdown-timeout 300 --fingerprint-mode=none -sc.method mtp {own[role]}
        {transfer("NixlConnector", ROLES[role])}""",
        "VLLM_USE_V2_MODEL_RUNNER=1",
        NAMED
        | NIXL
        | {"tensor-parallel-size": ONE, "kv-cache-dtype": "the checkpoint's own cache type, stated"}
        | {"data-parallel-size-local": "the plan states it, though it is all ranks"},
    )


def gb200(role):
    recipe = Published(
        f"""-tp 1 -pp 1 -dp 8 --data-parallel-size-local 4 --data-parallel-hybrid-lb
        --data-parallel-start-rank 0 --enable-expert-parallel --enable-ep-weight-filter
        --moe-backend deep_gemm_mega_moe --kv-cache-dtype fp8 --block-size 256 --max-model-len 9280
        --no-enable-prefix-caching --no-disable-hybrid-kv-cache-manager --enable-sleep-mode
        --served-model-name deepseek-ai/DeepSeek-V4-Pro --tokenizer-mode deepseek_v4
        --trust-remote-code --no-enable-flashinfer-autotune
        {transfer("NixlConnector", "kv_both")}""",
        """UCX_TLS=cuda_copy,cuda_ipc,tcp UCX_CUDA_IPC_ENABLE_MNNVL=y UCX_MEMTYPE_CACHE=n
        UCX_MEMTYPE_REG_WHOLE=n NCCL_P2P_LEVEL=NVL TORCH_SYMMMEM=NVSHMEM
        DYN_REQUEST_PLANE_CODEC=msgpack NCCL_CUMEM_ENABLE=1 NCCL_MNNVL_ENABLE=1 NCCL_NVLS_ENABLE=1
        VLLM_USE_NCCL_SYMM_MEM=1 VLLM_SERVER_DEV_MODE=1 TILELANG_CLEANUP_TEMP_FILES=1""",
        NIXL
        | BOTH
        | because(ONE, "tensor-parallel-size pipeline-parallel-size")
        | because(
            "Dynamo's frontend parses there",
            "tool-call-parser reasoning-parser enable-auto-tool-choice",
        )
        | {"DYN_REQUEST_PLANE_CODEC": "it is Dynamo's"}
        | {"VLLM_SERVER_DEV_MODE": "it opens routes that change the engine, with no key"},
    )
    if role == "prefill":
        return recipe.plus(
            """--max-num-seqs 16 --max-num-batched-tokens 32768 --gpu-memory-utilization 0.95
            --enforce-eager --no-async-scheduling --numa-bind""",
            "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB=1024 VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE=2048",
        )
    return recipe.plus(
        """--max-num-seqs 512 --max-num-batched-tokens 512 --gpu-memory-utilization 0.9
        --compilation-config '{"cudagraph_mode":"FULL_DECODE_ONLY","mode":0}'
        --max-cudagraph-capture-size 512 --stream-interval 50"""
    )


def published(name, role):
    if name.endswith("-kvferry"):
        recipe = published(name.removesuffix("-kvferry"), role)
        keys = "kv-transfer-config.kv_connector kv-transfer-config.kv_connector_module_path"
        if "--enable-sleep-mode" in recipe.flags:
            reason = "it is there for memory that NVLink can export, as the extensible cache's is"
            recipe = recipe.plus(differences={"enable-sleep-mode": reason})
        return recipe.plus(differences=because("it is our connector", keys))
    base = name.removesuffix("-stock")
    match base.split("-"):
        case [model, "mi300x" | "mi355x" as hardware, ep]:
            return mad(model, hardware, int(ep.removeprefix("ep")), role, base != name)
        case ["dsv4", "flash", "910c", "sweep"]:
            return ascend(4)
        case ["dsv4", "flash", "910c", shape] if shape != "split":
            return ascend(int(shape.removeprefix("tp")))
    whole = {
        "glm52-reap-rtx6000": RTX,
        "dsv41-flash-b200-tp2": V41_TP2,
        "dsv41-flash-b200-tp4": V41.plus("-tp 4"),
    }
    split = {
        "glm52-reap-rtx6000-split": rtx_split,
        "dsv4-flash-910c-split": ascend_split,
        "dsv41-flash-b200-split": v41_split,
        "glm52-h200": h200,
        "glm52-b300": b300,
        "dsv4-pro-gb200": gb200,
    }
    return whole[base] if role == "aggregated" else split[base](role)
