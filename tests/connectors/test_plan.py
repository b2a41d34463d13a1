"""Pairing, plans and kernels, against a naive per-token reference."""

import dataclasses
import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry_connectors.kernels import Memory
from kvferry_connectors.layout import PROVEN_PLANE_BYTES, Sharding, blocks_line_up
from kvferry_connectors.pairing import Mismatch, pair
from kvferry_connectors.plan import Limits, Want, plan
from kvferry_connectors.seal import Seal
from kvferry_connectors.space import Space
from tests.support.caches import GLM, Record, Shape, random_cache, tokens_of
from tests.support.ranks import carry_out

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PROVEN = [Record(kind, planes) for (kind, _), planes in PROVEN_PLANE_BYTES.items()]
UNPROVEN = [Record("mla", (size,), whole_pages=True) for size in (352, 288, 68, 132)]
quick = settings(derandomize=True, deadline=None, max_examples=8 if INTERPRETED else 50)


@st.composite
def shapes(draw, sharded=True, blocks=(16, 32, 64), tps=(1, 2, 4, 8)):
    tp, block = draw(st.sampled_from(tps)), draw(st.sampled_from(blocks))
    dcp = draw(st.sampled_from([n for n in (8, 4, 3, 2, 1) if tp % n == 0])) if sharded else 1
    interleave = draw(st.sampled_from([1, 4, block])) if dcp > 1 else 1
    pages = draw(st.sampled_from([1, 1, 2]))
    return Shape(tp, dcp, interleave, block, pages, block_major=draw(st.booleans()))


def memory_of(layout, seed):
    memory = Memory(random_cache(layout, seed, DEVICE), 2 << 20)
    if INTERPRETED:
        from kvferry_connectors.kernels import triton_rows

        memory.kernel = triton_rows.run
    return memory


def check_transfer(data, records, prefill, decode, max_tokens=300):
    end = data.draw(st.integers(1, max_tokens))
    hit_tokens = decode.block_tokens * decode.dcp
    start = data.draw(st.integers(0, (end - 1) // hit_tokens)) * hit_tokens
    first = data.draw(st.integers(0, (end - 1) // hit_tokens)) if decode.keeps == "window" else 0
    seeds = st.sampled_from([None, 1, 2])
    seal = Seal(end, [prefill.table(end, data.draw(seeds), first)], 0, 1)
    want = Want(start, end, [decode.table(end, data.draw(seeds), first)])
    limits = Limits(20_000, 50_000, free_descriptors=data.draw(st.sampled_from([1000, 0])))
    layouts = [prefill.layout(records, rank) for rank in range(prefill.tp)]
    # Ranks that hold copies of the same rows get the same seed.
    keys = [(x.groups[0].sharding.rank, x.groups[0].caches[0].first_head) for x in layouts]
    sources = [memory_of(x, keys.index(key)) for x, key in zip(layouts, keys, strict=True)]
    truth = {}
    for layout, source in zip(layouts, sources, strict=True):
        truth |= tokens_of(prefill, layout, source.cache, seal.tables[0], start, end)

    arrived = set()
    for rank in range(decode.tp):
        layout = decode.layout(records, rank)
        target = memory_of(layout, 99)
        before = target.cache.clone()
        pieces = plan(layouts, pair(layouts, layout, rank), seal, want, limits)
        for piece in pieces:
            carry_out(piece, sources[piece.rank], target)
        rows = tokens_of(decode, layout, target.cache, want.tables[0], start, end)
        assert rows == {key: truth[key] for key in rows}
        arrived |= rows.keys()
        if not any(record.whole_pages for record in records):
            moved = sum(part.num_bytes for piece in pieces for part in piece.parts)
            assert moved == sum(map(len, rows.values()))
        for block in want.tables[0].ids[max(start // hit_tokens - first, 0) :]:
            for cache in layout.groups[0].caches:
                for memory in (before, target.cache):
                    memory[cache.offset + block * cache.block_stride :][: cache.block_bytes] = 0
        assert torch.equal(before, target.cache), "bytes changed outside the request's new blocks"
    assert arrived == truth.keys()


@quick
@given(st.data(), st.lists(st.sampled_from(PROVEN), min_size=1, max_size=3), shapes(), shapes())
def test_any_two_layouts_up_to_dcp8(data, records, prefill, decode):
    check_transfer(data, records, prefill, decode)


@quick
@given(st.data(), st.sampled_from(PROVEN), shapes(tps=(3, 6)), shapes(tps=(2, 4)))
def test_dcp_sizes_that_do_not_divide_each_other(data, record, prefill, decode):
    check_transfer(data, [record], prefill, decode)


@quick
@given(st.data(), *[shapes(sharded=False, blocks=(256, 512), tps=(1, 2))] * 2)
def test_compressed_caches(data, prefill, decode):
    records = [
        Record("mla", (576, 8), tokens_per_row=4),
        Record("mla", (576, 8), tokens_per_row=128),
        Record("indexer", (128, 4), layers=2, tokens_per_row=4),
    ]
    small = (dataclasses.replace(shape, num_blocks=6) for shape in (prefill, decode))
    check_transfer(data, records, *small, max_tokens=1100)


@quick
@given(st.data(), *[shapes(sharded=False, blocks=(32,), tps=(1, 2))] * 2)
def test_windows(data, prefill, decode):
    windows = (dataclasses.replace(shape, keeps="window") for shape in (prefill, decode))
    check_transfer(data, [Record("window", (576, 8), layers=2)], *windows)


@quick
@given(st.data(), shapes(sharded=False), shapes(sharded=False))
def test_heads_split_differently_over_tp(data, prefill, decode):
    check_transfer(data, [Record("kv", (64,), layers=2, heads=4)], prefill, decode, max_tokens=100)


@quick
@given(st.data(), st.sampled_from(UNPROVEN), *[shapes(blocks=(16, 32), tps=(1, 2, 4))] * 2)
def test_an_unproven_format_moves_as_whole_pages_or_is_refused(data, record, prefill, decode):
    def pages(shape):
        rows = shape.block_tokens // shape.pages_per_block
        found = {}
        for token in range(1024):
            rank, index, row = shape.locate(token)
            found.setdefault((rank, index, row // rows), []).append(token)
        return shape.block_tokens, sorted(found.values())

    layouts = [prefill.layout([record], rank) for rank in range(prefill.tp)]
    if pages(prefill) != pages(decode):
        with pytest.raises(Mismatch, match="only as whole pages"):
            pair(layouts, decode.layout([record], 0))
        return
    check_transfer(data, [record], prefill, decode)
    layout = decode.layout([record], 0)
    seal, want = Seal(70, [prefill.table(70)], 0, 1), Want(0, 70, [decode.table(70)])
    for piece in plan(layouts, pair(layouts, layout), seal, want, Limits(1 << 20)):
        assert len(piece.parts[0].slots) % layout.groups[0].caches[0].page_rows == 0


@pytest.mark.skipif(INTERPRETED or DEVICE == "cuda", reason="Triton's kernel is already under test")
def test_the_triton_kernel_passes_the_same_tests_in_its_interpreter():
    chosen = "any_two or compressed or heads or checksum"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_checksum_is_its_formula_and_shows_every_flipped_bit_position():
    from kvferry_connectors.kernels.planes import MULTIPLIER, SHIFT, planes_of

    layout = Shape(block_tokens=1).layout([Record("indexer", (128, 4), layers=2)], 0)
    memory, bundle = memory_of(layout, 0), layout.bundles[0]

    def checksum():
        memory.fill(0, 4, 0)
        memory.checksum(bundle, np.zeros(1, np.int32), 0)
        return int(memory.arena[:4].view(torch.int32)) % 2**32

    words, expected = memory.cache.cpu().numpy().view(np.uint32).tolist(), 0
    for plane in planes_of(bundle):
        for column, word in enumerate(words[plane.offset : plane.offset + plane.width]):
            expected += (word ^ word >> SHIFT) * ((plane.key + column) * MULTIPLIER | 1)
    assert checksum() == expected % 2**32
    for byte in range(0, 132, 3):
        memory.cache[byte] ^= 1 << byte % 8
        assert checksum() != expected % 2**32
        memory.cache[byte] ^= 1 << byte % 8


def glm_plan(prefill, decode, seed):
    layouts, num_tokens = [prefill.layout(GLM, 0)], 32768
    seal = Seal(num_tokens, [prefill.table(num_tokens, seed)], 0, 1)
    want = Want(0, num_tokens, [decode.table(num_tokens, seed)])
    return plan(layouts, pair(layouts, decode.layout(GLM, 0)), seal, want, Limits(64 << 20))


def test_a_long_prompt_takes_few_descriptors_and_bounded_staging():
    packed, layered = Shape(num_blocks=2000), Shape(num_blocks=2000, block_major=False)
    assert sum(len(piece.runs) for piece in glm_plan(packed, packed, None)) == 1
    assert sum(len(piece.runs) for piece in glm_plan(packed, packed, 1)) <= 512
    pieces = glm_plan(layered, layered, 1)
    assert len(pieces) < 30
    assert all(piece.runs is None and piece.packed_bytes <= 64 << 20 for piece in pieces)


def test_a_group_outside_the_prefix_cache_is_moved_in_spite_of_a_hit():
    shape = Shape(keeps="window")
    layouts, table = [shape.layout([Record("window", (528,))], 0)], shape.table(265, first=2)
    routes, seal = pair(layouts, layouts[0]), Seal(265, [table], 0, 1)
    for uncached, first_row in (((), 256), ((0,), 128)):
        (piece,) = plan(layouts, routes, seal, Want(256, 265, [table], uncached), Limits(1 << 20))
        assert piece.parts[0].source_rows == range(first_row, 265)


def test_pipeline_stages_each_give_their_layers():
    whole = Shape().layout([Record("mla", (656,), layers=4)], 0)
    group, replace = whole.groups[0], msgspec.structs.replace
    halves = group.caches[:2], group.caches[2:]
    stages = [replace(whole, groups=(replace(group, caches=half),)) for half in halves]
    given = {route.rank: route.links[0].target.caches for route in pair(stages, whole)}
    assert given == dict(enumerate(halves))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (GLM[:1], "prefill lacks 21 of the other side's caches, such as layers.0.indexer"),
        ((Record("mla", (656,), layers=79), GLM[1]), "decode lacks 1 .*speculative-config"),
        ((Record("mla", (576,), layers=78), GLM[1]), "format of .* is mla 576 B on prefill but"),
    ],
)
def test_a_mismatch_names_its_field(records, message):
    with pytest.raises(Mismatch, match=message):
        pair([Shape().layout(records, 0)], Shape().layout(GLM, 0))


@quick
@given(shapes(blocks=(16,)), shapes(blocks=(16,)))
def test_blocks_line_up_exactly_when_they_hold_the_same_tokens(a, b):
    def blocks(shape):
        found = {}
        for token in range(256):
            found.setdefault(shape.locate(token)[:2], []).append(token)
        return sorted(found.values())

    shardings = Sharding(a.dcp, a.interleave), Sharding(b.dcp, b.interleave)
    assert blocks_line_up(*shardings, 16) == (blocks(a) == blocks(b))


@quick
@given(st.lists(st.integers(-3, 3000)))
def test_space_never_overlaps_and_returns_to_full(sizes):
    space, taken = Space(256, 8192), []
    for size in sizes:
        if size < 0 and taken:
            space.free(taken.pop(size % len(taken))[0])
        elif size >= 0 and (offset := space.take(size)) is not None:
            assert 256 <= offset <= 256 + 8192 - size
            assert all(offset + size <= start or end <= offset for start, end in taken)
            taken.append((offset, offset + size))
    for offset, _ in taken:
        space.free(offset)
    assert (space.used_bytes, space.take(8192)) == (0, 256)


def test_the_layout_module_is_light():
    code = "import sys, kvferry_connectors.layout; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
