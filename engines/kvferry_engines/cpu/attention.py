"""Attention in plain torch over vLLM's paged cache."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)


class TorchBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # Must be a member of AttentionBackendEnum.

    @staticmethod
    def get_impl_cls() -> type["TorchAttention"]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type["PlainBuilder"]:
        return PlainBuilder


class PlainBuilder(AttentionMetadataBuilder):
    """Hands the layers vLLM's description of the batch as it is."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in the base class.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
    ) -> None:
        extras = alibi_slopes or logits_soft_cap or kv_sharing_target_layer_name
        if extras or attn_type != "decoder" or kv_cache_dtype != "auto" or self.dcp_world_size > 1:
            raise ValueError(
                "kvferry's CPU platform runs plain causal attention only: no ALiBi, soft cap, "
                "shared or quantized cache, or DCP. The witness models do run with DCP."
            )
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, scale
        self.sliding_window = sliding_window

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,  # [block, head, slot, key then value]
        attn_metadata: CommonAttentionMetadata,
        output: Tensor,
        **unused: Any,
    ) -> Tensor:
        batch, block_size = attn_metadata, kv_cache.shape[2]
        slots = batch.slot_mapping.clamp(min=0)  # Padding goes to the null block.
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)
        bounds = batch.query_start_loc.tolist()
        for request, num_tokens in enumerate(batch.seq_lens.tolist()):
            new = slice(bounds[request], bounds[request + 1])
            blocks = batch.block_table_tensor[request, : -(-num_tokens // block_size)]
            cached = kv_cache[blocks].transpose(0, 1).flatten(1, 2)
            output[new] = self._attend(query[new], cached[:, :num_tokens])
        return output

    def _attend(self, query: Tensor, cached: Tensor) -> Tensor:
        """`query` is [token, head, channel], for the last tokens of `cached`."""
        positions = torch.arange(cached.shape[1])
        age = positions[-len(query) :, None] - positions
        visible = (age >= 0) & (age < (self.sliding_window or len(positions)))
        keys, values = cached[None].chunk(2, -1)
        return scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, values, visible, scale=self.scale, enable_gqa=True
        )[0].transpose(0, 1)
