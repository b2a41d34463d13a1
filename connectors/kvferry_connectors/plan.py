"""The pieces in which a decode rank fetches a range of tokens. Pure and vectorised."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvferry_connectors.layout import Bundle, Layout, Sharding, Table
from kvferry_connectors.pairing import Extent, Link, Mismatch, Route
from kvferry_connectors.seal import SEAL_AREA_BYTES, SUM_BYTES, Seal, Span, spans

Rows = NDArray[np.int32]
Numbers = range | Rows  # Of rows, ascending. With a range, planning costs nothing for each row.
Runs = NDArray[np.int64]  # One (source offset, target offset, bytes) a line.


@dataclass(frozen=True)
class Limits:
    staged_piece_bytes: int
    direct_piece_bytes: int = 2 << 30
    # A descriptor costs 3 us or more, and a network rail moves 150 kB in that time. Asking prefill
    # to gather costs about as much as 256 descriptors.
    min_run_bytes: int = 256 << 10
    free_descriptors: int = 256


@dataclass(frozen=True)
class Want:
    """The tokens that decode lacks, and its blocks for them."""

    start_token: int
    end_token: int
    tables: list[Table]
    uncached_groups: tuple[int, ...] = ()  # A prefix hit brings none of their rows.

    def rows(self, bundle: Bundle) -> range:
        start_token = 0 if bundle.group_index in self.uncached_groups else self.start_token
        return bundle.held_rows(self.tables[bundle.group_index], start_token, self.end_token)


@dataclass(frozen=True)
class Part:
    """Some rows of one bundle. A slot is a row's number in the whole pool of blocks."""

    link: Link
    rows: Numbers
    source_rows: Numbers
    table: Table
    source_table: Table
    span: Span

    @property
    def num_bytes(self) -> int:
        return len(self.rows) * self.link.source.row_bytes

    @property
    def packed_bytes(self) -> int:
        return self.link.source.packed_bytes(len(self.rows))

    @property
    def slots(self) -> Rows:
        return slots_of(self.link.target, self.table, self.rows)

    @property
    def source_slots(self) -> Rows:
        return slots_of(self.link.source, self.source_table, self.source_rows)

    @property
    def seal_offset(self) -> int:
        return self.span.offset + (int(self.source_rows[0]) - self.span.rows.start) * SUM_BYTES

    @property
    def num_seal_sums(self) -> int:
        """One run of the seal is read, with any sums between those of our rows."""
        return int(self.source_rows[-1] - self.source_rows[0]) + 1

    def own_sums(self, run: Rows) -> Rows:
        """Our rows' sums, out of the words that begin with that run of the seal."""
        if isinstance(self.source_rows, range):
            return run[: len(self.source_rows)]
        places: Rows = self.source_rows - self.source_rows[0]
        return run.take(places)

    def __getitem__(self, cut: slice) -> "Part":
        rows = self.rows[cut], self.source_rows[cut]
        return Part(self.link, *rows, self.table, self.source_table, self.span)


@dataclass
class Piece:
    """One read from one prefill rank."""

    rank: int
    parts: list[Part]
    runs: Runs | None  # From cache straight to cache, or None to have prefill gather the rows.

    @property
    def packed_bytes(self) -> int:
        return sum(part.packed_bytes for part in self.parts)


def slots_of(bundle: Bundle, table: Table, rows: Numbers) -> Rows:
    size = bundle.block_rows
    first, last = int(rows[0]) // size, int(rows[-1]) // size
    blocks = np.array(table.ids[first - table.first : last + 1 - table.first], dtype=np.int32)
    slots: Rows = np.add.outer(blocks * size, np.arange(size, dtype=np.int32)).ravel()
    if isinstance(rows, range):
        return slots[rows.start - first * size :][: len(rows)]
    places: Rows = rows - first * size
    return slots[places]


def _blocks_of(bundle: Bundle, table: Table, rows: Numbers) -> Rows:
    """For rows that begin at a block's edge, and leave out only whole blocks."""
    indexes = np.asarray(rows[:: bundle.block_rows]) // bundle.block_rows - table.first
    blocks: Rows = np.array(table.ids, dtype=np.int32)[indexes]
    return blocks


def plan(
    sources: Sequence[Layout], routes: Sequence[Route], seal: Seal, want: Want, limits: Limits
) -> list[Piece]:
    sealed = {rank: _checked_spans(sources[rank], seal) for rank in {r.rank for r in routes}}
    pieces: list[Piece] = []
    for route in routes:
        # The widest rows first, so that their kernel runs while the others' are being launched.
        links = sorted(route.links, key=lambda link: -link.source.row_bytes)
        found = (_part(link, sealed[route.rank], seal, want) for link in links)
        if parts := [part for part in found if part is not None]:
            for piece in _direct(route, parts, limits) or _staged(route, parts, limits):
                _append(pieces, piece, limits)
    return pieces


def replaced_tails(pieces: Iterable[Piece]) -> set[str]:
    """The caches whose page in decode's last block is read whole, unused rows included."""
    names: set[str] = set()
    for part in (part for piece in pieces if piece.runs is not None for part in piece.parts):
        bundle = part.link.target
        if part.rows[-1] // bundle.block_rows == part.table.first + len(part.table.ids) - 1:
            names.update(cache.name for cache in bundle.caches)
    return names


def _checked_spans(layout: Layout, seal: Seal) -> list[Span]:
    """A seal has crossed HTTP. No read may leave the memory that prefill has registered."""
    if len(seal.tables) == len(layout.groups):
        found = spans(layout, seal)
        tables = (seal.tables[bundle.group_index] for bundle in layout.bundles)
        if found[-1].end <= SEAL_AREA_BYTES and all(
            max(table.ids, default=0) < layout.num_blocks
            and span.rows.stop <= (table.first + len(table.ids)) * bundle.block_rows
            for bundle, table, span in zip(layout.bundles, tables, found, strict=True)
        ):
            return found
    raise Mismatch("the blocks in kv_transfer_params do not fit prefill's cache")


def _given_rows(wanted: range, target: Sharding, source: Sharding) -> tuple[Numbers, Numbers]:
    """Those of the target rank's rows that the source rank holds, and their numbers there."""
    if target == source or target.size == source.size == 1:
        return wanted, wanted
    positions = rows = np.arange(wanted.start, wanted.stop, dtype=np.int32)
    if target.size > 1:
        before = rows // target.interleave * (target.size - 1) + target.rank
        positions = rows + before * target.interleave
    if source.size == 1:
        return rows, positions
    turns = positions // source.interleave
    rounds = turns // source.size
    theirs = turns - rounds * source.size == source.rank
    return rows[theirs], (positions - (turns - rounds) * source.interleave)[theirs]


def _part(link: Link, sealed: list[Span], seal: Seal, want: Want) -> Part | None:
    source, target = link.source, link.target
    table, span = want.tables[target.group_index], sealed[link.source_index]
    rows, source_rows = _given_rows(want.rows(target), target.group.sharding, source.group.sharding)
    if not len(rows):
        return None
    moved_on = target.group.keeps == "ring" and want.end_token != seal.num_tokens
    if moved_on or int(source_rows[0]) not in span.rows or int(source_rows[-1]) not in span.rows:
        raise Mismatch(
            f"prefill does not hold the rows of {target.caches[0].name} that decode needs at token "
            f"{want.end_token}; give both the same speculative-config"
        )
    return Part(link, rows, source_rows, table, seal.tables[source.group_index], span)


def _direct(route: Route, parts: list[Part], limits: Limits) -> list[Piece]:
    """Whole blocks, read one-sidedly, or nothing if that cannot be done or would be slow."""
    finest = max(parts, key=lambda part: part.link.source.block_rows)
    block_rows = finest.link.source.block_rows
    if not route.extents or finest.rows[0] % block_rows:
        return []
    blocks = _blocks_of(finest.link.target, finest.table, finest.rows)
    source_blocks = _blocks_of(finest.link.source, finest.source_table, finest.source_rows)
    block_bytes = sum(extent.num_bytes for extent in route.extents)
    # Narrow rows must not make a piece's checksums outgrow its room in staging.
    sum_bytes = SUM_BYTES * block_rows * len(parts) * (1 + finest.link.target.group.sharding.size)
    step = min(limits.direct_piece_bytes // block_bytes, limits.staged_piece_bytes // sum_bytes)
    step, pieces, num_runs = max(step, 1), [], 0
    for first in range(0, len(blocks), step):
        cut = slice(first, first + step)
        runs = _runs(route.extents, source_blocks[cut], blocks[cut])
        sizes = (part.link.source.block_rows for part in parts)
        cuts = (part[first * n : cut.stop * n] for part, n in zip(parts, sizes, strict=True))
        pieces.append(Piece(route.rank, [part for part in cuts if len(part.rows)], runs))
        num_runs += len(runs)
    affordable = limits.free_descriptors + len(blocks) * block_bytes // limits.min_run_bytes
    return pieces if num_runs <= affordable else []


def _runs(extents: list[Extent], source_blocks: Rows, blocks: Rows) -> Runs:
    source_offset, offset, size, source_stride, stride = np.array(extents).T[:, :, None]
    counts = np.ones(len(blocks), dtype=np.int64)
    if all(extent.num_bytes == extent.source_stride == extent.stride for extent in extents):
        apart = (source_blocks[1:] - source_blocks[:-1] != 1) | (blocks[1:] - blocks[:-1] != 1)
        edges = np.flatnonzero(np.concatenate([[True], apart, [True]]))
        source_blocks, blocks = source_blocks[edges[:-1]], blocks[edges[:-1]]
        counts = edges[1:] - edges[:-1]
    runs = np.empty((len(extents), len(blocks), 3), dtype=np.int64)
    runs[..., 0] = source_offset + source_stride * source_blocks
    runs[..., 1] = offset + stride * blocks
    runs[..., 2] = size * counts
    return runs.reshape(-1, 3)


def _staged(route: Route, parts: list[Part], limits: Limits) -> Iterator[Piece]:
    for part in parts:
        step = max(limits.staged_piece_bytes // part.link.source.packed_bytes(4), 1) * 4
        for first in range(0, len(part.rows), step):
            yield Piece(route.rank, [part[first : first + step]], None)


def _append(pieces: list[Piece], new: Piece, limits: Limits) -> None:
    """Small pieces for one rank travel as one."""
    for old in pieces[-2:]:
        if (
            old.rank == new.rank
            and (old.runs is None) == (new.runs is None)
            and old.packed_bytes + new.packed_bytes <= limits.staged_piece_bytes
        ):
            old.parts += new.parts
            if old.runs is not None and new.runs is not None:
                old.runs = np.concatenate([old.runs, new.runs])
            return
    pieces.append(new)
