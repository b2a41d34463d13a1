"""Where one rank keeps every row of every cache. Light to import: no torch, no numpy."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from msgspec import Struct

# How a page holds its rows, for each format that tests/connectors/test_gpu.py proves against
# vLLM's own kernels. With two planes, a page has all its rows' values and then all their scales.
PROVEN_PLANE_BYTES = {
    ("mla", 1152): (1152,),  # bf16
    ("mla", 576): (576,),  # plain fp8
    ("mla", 656): (656,),  # fp8_ds_mla
    ("mla", 584): (576, 8),  # DeepSeek-V4
    ("mla", 528): (528,),  # DeepSeek-V4.1
    ("indexer", 132): (128, 4),
}


class Sharding(Struct, frozen=True):
    """How decode context parallelism deals rows to `size` ranks, `interleave` at a time."""

    size: int = 1
    interleave: int = 1
    rank: int = 0

    def count(self, num_rows: int) -> int:
        """How many of a request's first rows this rank holds."""
        rounds, rest = divmod(num_rows, self.size * self.interleave)
        share = min(max(rest - self.rank * self.interleave, 0), self.interleave)
        return rounds * self.interleave + share


def blocks_line_up(a: Sharding, b: Sharding, block_tokens: int) -> bool:
    """Whether each block on one side holds the very tokens of some block on the other.

    A connector that copies whole blocks, as the stock ones do, scrambles the cache otherwise.
    """
    if (a.size, a.interleave) == (b.size, b.interleave):
        return True
    return all(side.size == 1 or side.interleave == block_tokens for side in (a, b))


class Cache(Struct, frozen=True):
    """One layer's cache. Offsets and strides are bytes in the rank's one cache allocation."""

    name: str
    kind: str  # For metrics and messages: mla, indexer, window, state or kv.
    format: str  # Must be equal on both sides.
    plane_bytes: tuple[int, ...]
    whole_pages: bool  # The order of bytes in a page is not known, so its rows are nominal.
    tokens_per_row: int
    first_head: int
    num_heads: int
    offset: int
    block_stride: int
    block_bytes: int
    page_rows: int  # A block is one or more of the kernel's pages.
    page_stride: int  # 0 if it is just one.
    head_stride: int
    row_stride: int

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)


class Group(Struct, frozen=True):
    """Caches that share a block table."""

    block_tokens: int
    keeps: Literal["all", "window", "ring"]
    sharding: Sharding
    caches: tuple[Cache, ...]


class Table(Struct, frozen=True):
    """A request's blocks in one group. A window has given up the blocks before `first`."""

    first: int
    ids: list[int]


@dataclass(frozen=True, eq=False)
class Bundle:
    """Like caches of one group, for one head. They move together, with one checksum a row."""

    group_index: int
    group: Group
    head: int
    caches: tuple[Cache, ...]

    @property
    def kind(self) -> str:
        return self.caches[0].kind

    @cached_property
    def block_rows(self) -> int:
        return self.group.block_tokens // self.caches[0].tokens_per_row

    @cached_property
    def row_bytes(self) -> int:
        return sum(sum(cache.plane_bytes) for cache in self.caches)

    def packed_bytes(self, num_rows: int) -> int:
        """Room for these rows in staging. Four rows at a time keep every plane 16-byte aligned."""
        return -(-num_rows // 4) * 4 * self.row_bytes

    def held_rows(self, table: Table, start_token: int, end_token: int) -> range:
        """The rows of these tokens that this rank holds, numbered as it numbers them."""
        if self.group.keeps == "ring":
            return range(self.block_rows)
        cache, count = self.caches[0], self.group.sharding.count
        start = max(table.first * self.block_rows, count(start_token // cache.tokens_per_row))
        end = count(end_token // cache.tokens_per_row)
        return range(start, end + -end % cache.page_rows if cache.whole_pages else end)


class Layout(Struct, frozen=True, dict=True):
    model: str
    num_blocks: int
    groups: tuple[Group, ...]

    @cached_property
    def bundles(self) -> list[Bundle]:
        alike = defaultdict(list)
        for index, group in enumerate(self.groups):
            for cache in sorted(group.caches, key=lambda cache: cache.name):
                shape = cache.kind, cache.tokens_per_row, cache.whole_pages, cache.page_rows
                for head in cache.heads:
                    alike[index, head, shape].append(cache)
        return [
            Bundle(index, self.groups[index], head, tuple(caches))
            for (index, head, _), caches in alike.items()
        ]
