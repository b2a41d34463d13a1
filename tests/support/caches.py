"""Caches laid out as vLLM lays them out, without vLLM, and a naive per-token view of them."""

import random
from dataclasses import dataclass

import numpy as np
import torch

from kvferry_connectors.layout import Cache, Group, Layout, Sharding, Table


@dataclass(frozen=True)
class Record:
    kind: str
    plane_bytes: tuple
    layers: int = 1
    tokens_per_row: int = 1
    heads: int = 1
    whole_pages: bool = False


GLM = (Record("mla", (656,), layers=78), Record("indexer", (128, 4), layers=21))


@dataclass(frozen=True)
class Shape:
    """How one engine spreads one group of caches over its ranks."""

    tp: int = 1
    dcp: int = 1
    interleave: int = 1
    block_tokens: int = 64
    pages_per_block: int = 1
    block_major: bool = True
    num_blocks: int = 40
    keeps: str = "all"

    def layout(self, records, rank):
        caches, offset = [], 0
        for number, record in enumerate(records):
            page_rows = self.block_tokens // record.tokens_per_row // self.pages_per_block
            row_bytes, shards = sum(record.plane_bytes), min(self.tp, record.heads)
            num_heads = record.heads // shards
            page_bytes = -(-num_heads * page_rows * row_bytes // 16) * 16
            for layer in range(record.layers):
                block_bytes = page_bytes * self.pages_per_block
                caches.append(
                    {
                        "name": f"layers.{layer}.{record.kind}{number}",
                        "kind": record.kind,
                        "format": f"{record.kind} {row_bytes} B",
                        "plane_bytes": record.plane_bytes,
                        "whole_pages": record.whole_pages,
                        "tokens_per_row": record.tokens_per_row,
                        "first_head": rank * shards // self.tp * num_heads,
                        "num_heads": num_heads,
                        "offset": offset * (1 if self.block_major else self.num_blocks),
                        "block_bytes": block_bytes,
                        "page_rows": page_rows,
                        "page_stride": page_bytes if self.pages_per_block > 1 else 0,
                        "head_stride": page_rows * row_bytes if num_heads > 1 else 0,
                        "row_stride": row_bytes,
                    }
                )
                offset += block_bytes
        strided = (
            Cache(**cache, block_stride=offset if self.block_major else cache["block_bytes"])
            for cache in caches
        )
        sharding = Sharding(self.dcp, self.interleave, rank % self.dcp)
        group = Group(self.block_tokens, self.keeps, sharding, tuple(strided))
        return Layout("model", self.num_blocks, (group,))

    def table(self, num_tokens, seed=None, first=0):
        """Blocks in a row, or scattered ones if there is a seed."""
        count, free = -(-num_tokens // (self.block_tokens * self.dcp)), range(1, self.num_blocks)
        ids = free[:count] if seed is None else random.Random(seed).sample(free, count)
        return Table(first, list(ids[first:]))

    def locate(self, row, tokens_per_row=1):
        """vLLM's rule: (DCP rank, index in the block table, row in the block)."""
        turn, within = divmod(row, self.interleave)
        local = turn // self.dcp * self.interleave + within
        return turn % self.dcp, *divmod(local, self.block_tokens // tokens_per_row)


def random_cache(layout, seed, device="cpu"):
    size = layout.num_blocks * sum(c.block_bytes for g in layout.groups for c in g.caches)
    generator = torch.Generator(device).manual_seed(seed)
    return torch.empty(size, dtype=torch.uint8, device=device).random_(generator=generator)


def row_addresses(cache, head, block, row):
    page, row = divmod(row, cache.page_rows)
    start = cache.offset + block * cache.block_stride + page * cache.page_stride
    start += (head - cache.first_head) * cache.head_stride
    addresses = []
    for width in cache.plane_bytes:
        addresses.append(np.arange(start + row * width, start + (row + 1) * width))
        start += cache.page_rows * width
    return np.concatenate(addresses)


def tokens_of(shape, layout, memory, table, start, end):
    """{(cache, head, row of the request): bytes} for what this rank holds, one row at a time."""
    group, memory, found = layout.groups[0], memory.cpu().numpy(), {}
    for cache in group.caches:
        for row in range(start // cache.tokens_per_row, end // cache.tokens_per_row):
            rank, index, offset = shape.locate(row, cache.tokens_per_row)
            if rank == group.sharding.rank and index >= table.first:
                for head in cache.heads:
                    addresses = row_addresses(cache, head, table.ids[index - table.first], offset)
                    found[cache.name, head, row] = memory[addresses].tobytes()
    return found
