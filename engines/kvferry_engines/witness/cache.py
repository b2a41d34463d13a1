"""One of a witness's caches: it declares itself to vLLM, writes rows and checks them."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec

Ints = NDArray[np.int64]
Words = NDArray[np.uint32]


@dataclass(frozen=True)
class Geometry:
    """An entry of `witness_caches` in the model's config.json."""

    name: str
    layers: list[int]
    plane_bytes: list[int]  # A page holds all its rows' first planes, then all their second.
    tokens_per_row: int = 1
    block_size: int | None = None  # None follows --block-size.
    alignment: int | None = None
    window: int | None = None
    replay: bool = False  # DeepSeek-V4.1 keeps its window out of the prefix cache.
    ring: bool = False  # DeepSeek-V4.1 keeps an unfinished pair of tokens in one circular block.
    role: str | None = None


class WitnessCache(torch.nn.Module, AttentionLayerBase):
    def __init__(
        self, name: str, geometry: Geometry, backend: type[AttentionBackend], config: VllmConfig
    ) -> None:
        super().__init__()
        self.name, self.geometry, self.backend = name, geometry, backend
        self.parallel = config.parallel_config
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        self.keys = generator.integers(2**32, size=sum(geometry.plane_bytes) // 4, dtype=np.uint32)
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[AttentionBackend]:
        return self.backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        geometry = self.geometry
        self.block_size = geometry.block_size or vllm_config.cache_config.block_size
        spec = MLAAttentionSpec(
            block_size=self.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=sum(geometry.plane_bytes),
            dtype=torch.uint8,
            tokens_per_state=geometry.tokens_per_row,
            alignment=geometry.alignment,
            cache_role=geometry.role,
        )
        if geometry.ring:
            return managers.CircularBufferManager.layer_config(spec)
        if geometry.window:
            return managers.SlidingWindowManager.layer_config(
                spec, sliding_window=geometry.window, bounded_replay=geometry.replay
            )
        return managers.FullAttentionManager.layer_config(spec)

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        self.kv_cache = kv_cache
        pages, rows = kv_cache.view(torch.uint32).flatten(1).numpy(), kv_cache.shape[2]
        edges = np.cumsum(self.geometry.plane_bytes)[:-1] // 4
        planes = np.split(pages, edges * rows, axis=1)
        self.planes = [plane.reshape(len(pages), rows, -1) for plane in planes]
        self.plane_keys = np.split(self.keys | 1, edges)

    def check(self, table: Ints, hashes: Words, position: int) -> tuple[int, int]:
        """Of this rank's rows that the token at `position` reads: (the wrong ones, all)."""
        first = 0
        if self.geometry.window:
            first = max(0, position - self.geometry.window + 1)
        elif self.geometry.ring:
            first = position - position % 2
        where, expected = self._rows(table, hashes, first, position)
        wrong = [(plane[where] != rows).any(1) for plane, rows in expected]
        return int(np.any(wrong, axis=0).sum()), len(wrong[0])

    def write(self, table: Ints, hashes: Words, start: int, end: int) -> None:
        where, expected = self._rows(table, hashes, start, end)
        for plane, rows in expected:
            plane[where] = rows

    def _rows(
        self, table: Ints, hashes: Words, start: int, end: int
    ) -> tuple[tuple[Ints, Ints], list[tuple[Any, Words]]]:
        """Where this rank keeps the rows that these tokens complete, and each plane's content."""
        ratio = self.geometry.tokens_per_row
        rows = np.arange(start // ratio, end // ratio)
        # Read here, not in __init__: vLLM settles the interleave after it has loaded the model.
        interleave, dcp = self.parallel.cp_kv_cache_interleave_size, get_dcp_group()
        rows = rows[rows // interleave % dcp.world_size == dcp.rank_in_group]
        slots = rows // (interleave * dcp.world_size) * interleave + rows % interleave
        columns, offsets = np.divmod(slots, self.block_size // ratio)
        blocks = table[columns * 0 if self.geometry.ring else columns]
        seeds = hashes[(rows + 1) * ratio - 1, None]
        content = [seeds * keys for keys in self.plane_keys]
        return (blocks, offsets), list(zip(self.planes, content, strict=True))
