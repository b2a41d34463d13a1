"""What the torch and Triton kernels share. Everything here is counted in 32-bit words.

A row's checksum is the sum, modulo 2**32, over its planes and their words w at column c, of

    (w xor (w >> SHIFT)) * ((key + c) * MULTIPLIER | 1)

Both steps are one-to-one, so a change within one word always shows, and the key, which differs
for every plane of every layer, shows words that have changed places.
"""

import zlib
from typing import NamedTuple

import torch

from kvferry_connectors.layout import Bundle

WORD_BYTES = 4
SHIFT = 15
MULTIPLIER = 0x2C1B3C6D


class Plane(NamedTuple):
    offset: int
    block_stride: int
    page_stride: int
    row_stride: int
    width: int
    before: int  # The width of the planes before it. Staging holds one plane after another.
    page_rows: int
    key: int


class Job(NamedTuple):
    """Gather with `packed` alone, take checksums with `sums` alone, scatter with both."""

    cache: torch.Tensor
    arena: torch.Tensor
    planes: torch.Tensor
    slots: torch.Tensor
    block_rows: int
    packed_rows: int
    packed: int | None
    sums: int | None


def planes_of(bundle: Bundle) -> list[Plane]:
    found, before = [], 0
    for cache in bundle.caches:
        offset = cache.offset + (bundle.head - cache.first_head) * cache.head_stride
        for index, width in enumerate(cache.plane_bytes):
            row_stride = width if len(cache.plane_bytes) > 1 else cache.row_stride
            sizes = offset, cache.block_stride, cache.page_stride, row_stride, width, before
            key = zlib.crc32(f"{cache.name} {bundle.head} {index}".encode()) >> 2
            found.append(Plane._make([*(n // WORD_BYTES for n in sizes), cache.page_rows, key]))
            offset += cache.page_rows * width
            before += width
    return found
