"""Which prefill rank gives a decode rank which caches, or why the two cannot be paired."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvferry_connectors.layout import Bundle, Cache, Group, Layout, blocks_line_up


class Mismatch(ValueError):
    """Prefill and decode keep caches that no plan can pair."""


class Extent(NamedTuple):
    """Bytes that lie together in every block, on both sides."""

    source_offset: int
    offset: int
    num_bytes: int
    source_stride: int
    stride: int


@dataclass(frozen=True)
class Link:
    source_index: int  # Among the prefill rank's bundles.
    source: Bundle
    target: Bundle


@dataclass(frozen=True)
class Route:
    """What one prefill rank gives for one of its groups."""

    rank: int
    links: list[Link]
    extents: list[Extent]  # Empty unless a block can be copied as it lies.


def pair(sources: Sequence[Layout], target: Layout, spread: int = 0) -> list[Route]:
    """`spread` picks among prefill ranks that hold copies, so that readers share the load."""
    _require_equal("the model", sources[0].model, target.model)
    local = _by_name(target)
    _require_same_names({name for source in sources for name in _by_name(source)}, set(local))
    holders = defaultdict(list)
    for rank, source in enumerate(sources):
        for index, bundle in enumerate(source.bundles):
            names = tuple(cache.name for cache in bundle.caches)
            holders[names, bundle.head, bundle.group.sharding.rank].append((rank, index, bundle))
    links = defaultdict(list)
    for (names, head, _), copies in holders.items():
        rank, index, bundle = copies[spread % len(copies)]
        group_indices, caches = zip(*(local[name] for name in names), strict=True)
        _require_equal(f"the number of cache groups in {names}", 1, len(set(group_indices)))
        if head in caches[0].heads:
            ours = Bundle(group_indices[0], target.groups[group_indices[0]], head, caches)
            _check(bundle, ours)
            links[rank, bundle.group_index, ours.group_index].append(Link(index, bundle, ours))
    _require_all_heads((link for found in links.values() for link in found), target)
    return [Route(rank, found, _extents(found)) for (rank, *_), found in links.items()]


def _by_name(layout: Layout) -> dict[str, tuple[int, Cache]]:
    return {c.name: (index, c) for index, group in enumerate(layout.groups) for c in group.caches}


def _require_equal(what: str, prefill: object, decode: object) -> None:
    if prefill != decode:
        raise Mismatch(f"{what} is {prefill} on prefill but {decode} on decode; make them equal")


def _require_same_names(prefill: set[str], decode: set[str]) -> None:
    for side, missing in (("prefill", decode - prefill), ("decode", prefill - decode)):
        if missing:
            raise Mismatch(
                f"{side} lacks {len(missing)} of the other side's caches, such as {min(missing)}; "
                "give both the same model and the same speculative-config"
            )


def _require_all_heads(links: Iterable[Link], target: Layout) -> None:
    given = {(cache.name, link.target.head) for link in links for cache in link.target.caches}
    for name, (_, cache) in _by_name(target).items():
        if any((name, head) not in given for head in cache.heads):
            raise Mismatch(f"prefill lacks some heads of {name}; give both the same TP size")


def _lined_up(source: Group, target: Group) -> bool:
    return source.block_tokens == target.block_tokens and blocks_line_up(
        source.sharding, target.sharding, source.block_tokens
    )


def _check(source: Bundle, target: Bundle) -> None:
    for theirs, ours in zip(source.caches, target.caches, strict=True):
        for field in ("format", "plane_bytes", "tokens_per_row", "whole_pages"):
            _require_equal(f"{field} of {ours.name}", getattr(theirs, field), getattr(ours, field))
    theirs, ours = source.caches[0], target.caches[0]
    _require_equal(f"what {ours.name} keeps", source.group.keeps, target.group.keeps)
    if source.group.keeps != "all":  # Else a block at the window's edge could be part filled.
        _require_equal(
            f"the block size of {ours.name}", source.group.block_tokens, target.group.block_tokens
        )
    if ours.whole_pages and not (
        _lined_up(source.group, target.group) and theirs.page_rows == ours.page_rows
    ):
        raise Mismatch(
            f"{ours.name} has the format {ours.format}, which moves only as whole pages; give "
            "both the same block-size and, with DCP, a cp-kv-cache-interleave-size equal to it"
        )


def _extents(links: list[Link]) -> list[Extent]:
    def inside(cache: Cache) -> tuple[object, ...]:
        return cache.heads, cache.page_rows, cache.page_stride, cache.head_stride, cache.row_stride

    pairs = {p for link in links for p in zip(link.source.caches, link.target.caches, strict=True)}
    lined_up = _lined_up(links[0].source.group, links[0].target.group)
    if not lined_up or any(inside(theirs) != inside(ours) for theirs, ours in pairs):
        return []
    return merge_extents(pairs)


def merge_extents(pairs: Iterable[tuple[Cache, Cache]]) -> list[Extent]:
    """The fewest runs that cover one block of each of these (source, target) caches."""
    merged: list[Extent] = []
    for theirs, ours in sorted(pairs, key=lambda pair: pair[0].offset):
        size = min(theirs.block_bytes, ours.block_bytes)
        new = Extent(theirs.offset, ours.offset, size, theirs.block_stride, ours.block_stride)
        if merged and _adjoins(merged[-1], new):
            merged[-1] = merged[-1]._replace(num_bytes=merged[-1].num_bytes + size)
        else:
            merged.append(new)
    return merged


def _adjoins(a: Extent, b: Extent) -> bool:
    same_strides = (a.source_stride, a.stride) == (b.source_stride, b.stride)
    return same_strides and a.num_bytes == b.source_offset - a.source_offset == b.offset - a.offset
