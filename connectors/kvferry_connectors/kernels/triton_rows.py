"""The row kernel in Triton: one launch covers every layer and plane of a bundle."""

import triton
import triton.language as tl

from kvferry_connectors.kernels import planes

TILE_ROWS = 32
TILE_WORDS = 64
SHIFT = tl.constexpr(planes.SHIFT)
MULTIPLIER = tl.constexpr(planes.MULTIPLIER)
PLANE_FIELDS = tl.constexpr(len(planes.Plane._fields))


@triton.jit
def _pass_over_rows(
    cache: tl.tensor,
    arena: tl.tensor,
    starts: tl.tensor,
    packed_starts: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    key: tl.tensor,
    PACKED: tl.constexpr,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    # These change no value. They tell the compiler that it may load VECTOR words at once.
    in_cache = cache + (starts // VECTOR * VECTOR)[:, None]
    in_arena = arena + (packed_starts // VECTOR * VECTOR)[:, None]
    width = width // VECTOR * VECTOR
    total = tl.zeros((ROWS, WORDS), tl.uint32)
    first = 0
    while first < width:
        columns = (first // WORDS * WORDS + tl.arange(0, WORDS))[None, :]
        mask = live[:, None] & (columns < width)
        if PACKED and SUMS:
            words = tl.load(in_arena + columns, mask, 0)
            tl.store(in_cache + columns, words, mask)
        else:
            words = tl.load(in_cache + columns, mask, 0)
            if PACKED:
                tl.store(in_arena + columns, words, mask)
        if SUMS:
            bits = words.to(tl.uint32, bitcast=True)
            total += (bits ^ (bits >> SHIFT)) * ((key + columns).to(tl.uint32) * MULTIPLIER | 1)
        first += WORDS
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["num_rows", "block_rows", "packed_rows", "packed", "sums"])
def move_rows(
    cache: tl.tensor,
    arena: tl.tensor,
    plane_table: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.tensor,
    block_rows: tl.tensor,
    packed_rows: tl.tensor,
    packed: tl.tensor,
    sums: tl.tensor,
    PACKED: tl.constexpr,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    plane = plane_table + tl.program_id(1) * PLANE_FIELDS
    offset, block_stride = tl.load(plane), tl.load(plane + 1)
    page_stride, row_stride = tl.load(plane + 2), tl.load(plane + 3)
    width, before = tl.load(plane + 4).to(tl.int32), tl.load(plane + 5)
    page_rows, key = tl.load(plane + 6).to(tl.int32), tl.load(plane + 7).to(tl.int32)

    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = index < num_rows
    slot = tl.load(slots + index, live, 0)
    row = slot % block_rows
    starts = offset + slot // block_rows * block_stride
    starts += row // page_rows * page_stride + row % page_rows * row_stride
    packed_starts = packed + before * packed_rows + index * width

    if (offset | block_stride | page_stride | row_stride | width | packed) % 4 == 0:
        total = _pass_over_rows(
            cache, arena, starts, packed_starts, live, width, key, PACKED, SUMS, ROWS, WORDS, 4
        )
    else:  # Planes of scales, which are a word or two wide.
        total = _pass_over_rows(
            cache, arena, starts, packed_starts, live, width, key, PACKED, SUMS, ROWS, 4, 1
        )
    if SUMS:
        tl.atomic_add(arena + sums + index, total.to(tl.int32, bitcast=True), live, sem="relaxed")


def run(job: planes.Job) -> None:
    num_rows = len(job.slots)
    move_rows[-(-num_rows // TILE_ROWS), len(job.planes)](
        job.cache,
        job.arena,
        job.planes,
        job.slots,
        num_rows,
        job.block_rows,
        job.packed_rows,
        job.packed or 0,
        job.sums or 0,
        PACKED=job.packed is not None,
        SUMS=job.sums is not None,
        ROWS=TILE_ROWS,
        WORDS=TILE_WORDS,
    )
