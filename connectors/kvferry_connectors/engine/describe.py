"""Reads a rank's layout off the caches that vLLM has allocated."""

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, get_tensor_model_parallel_rank
from vllm.platforms import current_platform
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MLAAttentionSpec

from kvferry_connectors.layout import PROVEN_PLANE_BYTES, Cache, Group, Layout, Sharding

PLAIN_KV_BACKENDS = ("FLASH_ATTN", "CUSTOM")  # The second is that of kvferry's CPU platform.


def _refuse(what: str) -> ValueError:
    return ValueError(f"kvferry's connector cannot move {what}. Use `connector: nixl` instead.")


def allocation(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """The one allocation that all of a rank's caches are views of, as flat bytes."""
    if len({tensor.untyped_storage().data_ptr() for tensor in tensors.values()}) != 1:
        raise ValueError(
            "kvferry's connector needs all caches in one allocation, and vLLM's extensible KV "
            "cache has made one for each layer. Set --no-enable-extensible-kv-cache."
        )
    first = next(iter(tensors.values()))
    return torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())


def describe(config: VllmConfig, caches: KVCacheConfig, tensors: dict[str, torch.Tensor]) -> Layout:
    model = config.model_config
    groups = [_group(config, group, tensors, caches.num_blocks) for group in caches.transfer_groups]
    name = f"{model.model}@{model.revision}" if model.revision else model.model
    return Layout(name, caches.num_blocks, tuple(groups))


def _group(
    config: VllmConfig, group: KVCacheGroup, tensors: dict[str, torch.Tensor], num_blocks: int
) -> Group:
    sharding, dcp = Sharding(), get_dcp_group()
    if group.dcp_sharded and dcp.world_size > 1:
        interleave = config.parallel_config.cp_kv_cache_interleave_size
        sharding = Sharding(dcp.world_size, interleave, dcp.rank_in_group)
    manager = group.manager_cls
    window = issubclass(manager, managers.SlidingWindowManager)
    ring = issubclass(manager, managers.CircularBufferManager)
    if group.host_resident or not (window or ring or manager is managers.FullAttentionManager):
        raise _refuse(f"the caches of a {manager.__name__}")
    caches = [
        _cache(config, name, spec, tensors[name], num_blocks, window)
        for name, spec in group.kv_cache_specs.items()
        if not getattr(_layer(config, name), "kv_sharing_target_layer_name", None)
    ]
    if sharding.size > 1 and any(c.tokens_per_row > 1 or c.num_heads > 1 or ring for c in caches):
        raise _refuse("a compressed, circular or many-headed cache under DCP")
    keeps = "ring" if ring else "window" if window else "all"
    return Group(group.block_size, keeps, sharding, _with_block_padding(caches))  # type: ignore[arg-type]


def _layer(config: VllmConfig, name: str) -> torch.nn.Module:
    layer: torch.nn.Module = config.compilation_config.static_forward_context[name]
    return layer


def _cache(
    config: VllmConfig,
    name: str,
    spec: AttentionSpec,
    tensor: torch.Tensor,  # [page, head, row, content]
    num_blocks: int,
    window: bool,
) -> Cache:
    if not isinstance(spec, AttentionSpec) or not isinstance(spec.tokens_per_state, int):
        raise _refuse(f"{name}, a {type(spec).__name__}")
    view = tensor.view(torch.uint8)
    num_pages, num_heads, page_rows, row_bytes = view.shape
    page_stride, head_stride, row_stride, _ = view.stride()
    block_stride = page_stride * (num_pages // num_blocks)
    # vLLM may hand the kernels smaller pages than it shows a connector.
    bound = getattr(_layer(config, name), "kv_cache", None)
    if num_heads == 1 and isinstance(bound, torch.Tensor) and len(bound) > num_pages:
        page_rows, page_stride = bound.shape[-2], bound.stride(0) * bound.element_size()
    if (num_heads - 1) * head_stride >= spec.page_size_bytes or (row_bytes | block_stride) % 4:
        raise _refuse(f"{name}, whose blocks are not runs of whole words")

    family, backend = _family(config, name, spec)
    planes = _proven_planes(family, backend, spec, row_bytes)
    record = f"{family} {getattr(spec, 'cache_dtype_str', None) or spec.dtype} {row_bytes} B"
    if planes is None:
        record += f" of {current_platform.device_name} {backend}"
        record += f", {num_heads} heads {head_stride} B apart" if num_heads > 1 else ""
    return Cache(
        name=name,
        kind="state" if name.endswith("state_cache") else "window" if window else family,
        format=record,
        plane_bytes=planes or (row_bytes,),
        whole_pages=planes is None,
        tokens_per_row=spec.tokens_per_state,
        first_head=_first_head(config, name, spec),
        num_heads=num_heads,
        offset=int(view.storage_offset()),
        block_stride=block_stride,
        block_bytes=spec.page_size_bytes,
        page_rows=page_rows,
        page_stride=page_stride if page_rows < spec.num_states else 0,
        head_stride=head_stride if num_heads > 1 else 0,
        row_stride=row_stride if page_rows > 1 else row_bytes,
    )


def _family(config: VllmConfig, name: str, spec: AttentionSpec) -> tuple[str, str]:
    backend = _layer(config, name).get_attn_backend().get_name()  # type: ignore[operator]
    if not isinstance(spec, MLAAttentionSpec):
        return "kv", backend
    return "indexer" if name.endswith("k_cache") else "mla", backend


def _proven_planes(
    family: str, backend: str, spec: AttentionSpec, row_bytes: int
) -> tuple[int, ...] | None:
    """Only CUDA's formats are proven. ROCm, for one, stores indexer values in shuffled tiles."""
    if not (current_platform.is_cuda() or backend == "CUSTOM"):
        return None
    if family == "kv":
        plain = backend in PLAIN_KV_BACKENDS and spec.state_content_bytes is None
        return (row_bytes,) if plain and spec.num_head_slots is None else None
    return PROVEN_PLANE_BYTES.get((family, row_bytes))


def _first_head(config: VllmConfig, name: str, spec: AttentionSpec) -> int:
    tp_size = config.parallel_config.tensor_parallel_size
    is_draft = getattr(_layer(config, name), "is_draft_layer", False)
    known_heads = tp_size if is_draft else config.model_config.get_total_num_kv_heads()
    shards = tp_size if spec.num_kv_heads > 1 else min(tp_size, spec.max_tp_shards or known_heads)
    return int(get_tensor_model_parallel_rank() * shards // tp_size * spec.num_heads)


def _with_block_padding(caches: list[Cache]) -> tuple[Cache, ...]:
    """Where a block packs all layers, count its little padding in, so that neighbours join up."""
    if not caches:  # A pipeline stage may have no layer of this group.
        return ()
    *others, last = sorted(caches, key=lambda cache: cache.offset)
    padding = last.block_stride - last.offset - last.block_bytes
    if 0 < padding < last.block_stride // 50:
        last = msgspec.structs.replace(last, block_bytes=last.block_bytes + padding)
    return *others, last
