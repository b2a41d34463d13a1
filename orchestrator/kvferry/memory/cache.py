"""KV bytes for each token, which depend on the model, the backend and the GPU."""

from typing import Any

from kvferry.setup.types import Pool, ServedModel, Setup

INDEXER_BYTES = {"fp8": 132, "mxfp4": 68}
PACKED_MLA_BYTES = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}
V4_PACKED_BYTES, V41_PACKED_BYTES, V41_NVFP4_BYTES = 584, 528, 288


def bytes_per_token(setup: Setup, pool: Pool) -> float | None:
    """On one device. None if the geometry is not known, as on Ascend."""
    model = setup.model
    num_layers = model.count("num_hidden_layers")
    if not num_layers or setup.platform.name not in ("cuda", "rocm"):
        return None
    record = record_bytes(setup, pool)
    indexer = indexer_bytes(pool) * model.has_indexer
    if model.is_compressed:
        total = _compressed_bytes(model, record, indexer)
    else:
        num_draft_layers = model.count("num_nextn_predict_layers") * (pool.drafter == "mtp")
        config = model.config | pool.flags.section("hf-overrides")
        total = (num_layers + num_draft_layers) * record
        total += (_num_indexers(config, num_layers) + num_draft_layers) * indexer
    return total / pool.pp / pool.dcp or None


def indexer_bytes(pool: Pool) -> int:
    dtype = pool.flags.section("attention-config").get("indexer_kv_dtype")
    return INDEXER_BYTES.get(str(dtype), INDEXER_BYTES["fp8"])


def record_bytes(setup: Setup, pool: Pool) -> int:
    """Of one token in one layer's main cache."""
    model, dtype = setup.model, str(pool.flags.get("kv-cache-dtype", "auto"))
    element = 1 if dtype.startswith("fp8") else 2
    if model.is_compressed:
        return _v4_record_bytes(setup, pool, dtype)
    if not model.is_mla and not model.has_indexer:
        heads = model.count("num_attention_heads")
        head_size = model.count("head_dim") or model.count("hidden_size") // (heads or 1)
        return (
            2
            * max((model.count("num_key_value_heads") or heads) // pool.tp, 1)
            * head_size
            * element
        )
    if dtype in PACKED_MLA_BYTES:
        return PACKED_MLA_BYTES[dtype]
    backend = sparse_backend(setup, pool) if model.has_indexer else ""
    if backend.endswith("SM120") or (
        element == 1 and backend in ("FLASHMLA_SPARSE", "B12X_MLA_SPARSE")
    ):
        return PACKED_MLA_BYTES["fp8_ds_mla"]
    return (
        (model.count("kv_lora_rank") or 512) + (model.count("qk_rope_head_dim") or 64)
    ) * element


def sparse_backend(setup: Setup, pool: Pool) -> str:
    """The attention backend that was asked for, or that vLLM picks for sparse MLA."""
    dtype, arch = str(pool.flags.get("kv-cache-dtype", "auto")), setup.hardware.arch
    if pool.attention_backend:
        return pool.attention_backend
    if setup.platform.name == "rocm":
        return "ROCM_AITER_MLA_SPARSE"
    if arch.startswith("sm12"):
        return "FLASHINFER_MLA_SPARSE_SM120"
    if dtype in PACKED_MLA_BYTES or (dtype.startswith("fp8") and arch == "sm90"):
        return "FLASHMLA_SPARSE"
    return "FLASHINFER_MLA_SPARSE" if dtype.startswith("fp8") else "FLASH_ATTN_MLA_SPARSE"


def _v4_record_bytes(setup: Setup, pool: Pool, dtype: str) -> int:
    if dtype == "nvfp4_ds_mla":
        return V41_NVFP4_BYTES
    if "FLASHINFER" in pool.attention_backend:
        return (setup.model.count("head_dim") or 512) * (1 if dtype.startswith("fp8") else 2)
    is_v41_on_blackwell = setup.model.family == "deepseek-v41" and setup.hardware.arch.startswith(
        "sm10"
    )
    return V41_PACKED_BYTES if is_v41_on_blackwell else V4_PACKED_BYTES


def _compressed_bytes(model: ServedModel, record: int, indexer: int) -> float:
    ratios = model.config.get("compress_ratios", [])[: model.count("num_hidden_layers")]
    if owners := model.config.get("kv_source_layer_ids"):  # V4.1: later layers reuse these.
        return sum((record + indexer) / r for i, r in enumerate(ratios) if r and i in owners)
    return sum((record + indexer * (ratio == 4)) / ratio for ratio in ratios if ratio)


def _num_indexers(config: dict[str, Any], num_layers: int) -> int:
    """Layers without an indexer reuse the selection of the last one that has it."""
    if isinstance(pattern := config.get("index_topk_pattern"), str):
        return num_layers - pattern[:num_layers].count("S")
    every, offset = config.get("index_topk_freq"), config.get("index_skip_topk_offset", 2)
    if not (isinstance(every, int) and isinstance(offset, int) and every > 0):
        return num_layers
    return sum(max(layer - offset + 1, 0) % every == 0 for layer in range(num_layers))
