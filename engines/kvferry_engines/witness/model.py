"""The witness as a vLLM model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.v1.kv_cache_interface import KVCacheLayout

from kvferry_engines.cpu.attention import TorchBackend
from kvferry_engines.witness import ZERO_PERCENT_TOKEN
from kvferry_engines.witness.cache import Geometry, WitnessCache, Words


class GlmBackend(TorchBackend):
    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64


class V4Backend(TorchBackend):
    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 256

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return KVCacheLayout.BLHNC, KVCacheLayout.BLNHC


def prefix_hashes(token_ids: torch.Tensor) -> Words:
    """For each token, a hash of it and all before it. Never zero, as an untouched row is."""
    mixed = token_ids.numpy().astype(np.uint64) + (np.arange(len(token_ids), dtype=np.uint64) << 20)
    for _ in range(2):
        mixed = (mixed + 1) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> 29
    return np.cumsum(mixed).astype(np.uint32) | np.uint32(1)


class Witness(torch.nn.Module):
    all_token_ids: torch.Tensor  # The runner's table: decode is never fed a transferred prompt.

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.vocab_size = config.vocab_size
        geometries = [Geometry(**entry) for entry in config.witness_caches]
        backend = V4Backend if any(geometry.window for geometry in geometries) else GlmBackend
        self.caches = [
            WitnessCache(f"model.layers.{layer}.{geometry.name}", geometry, backend, vllm_config)
            for geometry in geometries
            for layer in geometry.layers
        ]

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return set()

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        """vLLM requires this of a model. The witness reads token ids as they are."""
        return input_ids

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, **_: Any) -> torch.Tensor:
        """For each token, the percentage of wrong rows that its request found, rounded up."""
        context = get_forward_context()
        batch = context.attn_metadata[self.caches[0].name]
        counts = torch.zeros(batch.num_reqs, 2, dtype=torch.int64)
        if int(batch.slot_mapping.max()) >= 0:  # Not the dummy batch of an idle DP rank.
            for request in range(batch.num_reqs):
                counts[request] = torch.tensor(self._step(context.attn_metadata, request))
        wrong, checked = get_tp_group().all_reduce(counts).T
        get_dp_group().all_reduce(torch.ones(1))  # As experts do, so DP ranks must keep in step.
        percent = (100 * wrong + checked - 1).clamp(min=0) // checked.clamp(min=1)
        return torch.repeat_interleave(percent, batch.query_start_loc.diff())[:, None]

    def _step(self, batches: dict[str, Any], request: int) -> tuple[int, int]:
        batch = batches[self.caches[0].name]
        end = int(batch.seq_lens[request])
        start = end - int(batch.query_start_loc[request + 1] - batch.query_start_loc[request])
        hashes = prefix_hashes(self.all_token_ids[batch.req_idx[request], :end])
        counts = []
        for cache in self.caches:
            table = batches[cache.name].block_table_tensor[request].numpy()
            counts.append(cache.check(table, hashes, start))
            cache.write(table, hashes, start, end)
        wrong, checked = zip(*counts, strict=True)
        return sum(wrong), sum(checked)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits = torch.full((len(hidden_states), self.vocab_size), -1000.0)
        return logits.scatter_(1, hidden_states + ZERO_PERCENT_TOKEN, 0.0)
