"""A decode rank's part: one thread that fetches pieces, lands them and checks them."""

import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from kvferry_connectors.kernels import Memory
from kvferry_connectors.layout import Layout
from kvferry_connectors.messages import Free, Gather, Gathered
from kvferry_connectors.pairing import Mismatch, merge_extents
from kvferry_connectors.peers import LoadError, Peer, Peers, Waiting, ask, question_ids
from kvferry_connectors.plan import Limits, Piece, Want, plan, replaced_tails
from kvferry_connectors.seal import SUM_BYTES, Seal
from kvferry_connectors.space import Space, aligned
from kvferry_connectors.transport import Region, TransportError

logger = logging.getLogger("vllm.kvferry")
PIECES_IN_FLIGHT = 3  # One being gathered, one on the wire and one being scattered.
MAX_NAP_S = 0.001
SWEEP_INTERVAL_S = 2.0
REASONS = {Mismatch: "layout", TransportError: "transport"}


@dataclass(frozen=True)
class Order:
    """What the scheduler asks of each of its ranks."""

    request_id: str
    address: str
    incarnation: str
    seal: Seal
    want: Want


@dataclass
class Load:
    order: Order
    began: float = field(default_factory=time.perf_counter)
    seconds: float = 0.0
    bytes_by_kind: Counter[str] = field(default_factory=Counter)
    descriptors_by_path: Counter[str] = field(default_factory=Counter)
    damaged_kinds: set[str] = field(default_factory=set)
    error: LoadError | None = None

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def fail(self, error: Exception) -> None:
        if not isinstance(error, LoadError):
            if type(error) not in REASONS:
                logger.error("kvferry met an unexpected error", exc_info=error)
            error = LoadError(REASONS.get(type(error), "internal"), str(error))
        self.error = self.error or error


class Loader:
    """A load ends only when nothing can write to its blocks any more, even if it has failed."""

    def __init__(self, layout: Layout, memory: Memory, peers: Peers, zero_tails: bool) -> None:
        self.memory, self.peers = memory, peers
        self.staging = Space(0, len(memory.arena))
        self._zeroed = [
            ({cache.name for cache in group.caches}, merge_extents((c, c) for c in group.caches))
            for group in (layout.groups if zero_tails else ())
        ]
        self._loads: dict[str, Load] = {}
        self._new: queue.SimpleQueue[Load | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[Load] = queue.SimpleQueue()
        self._awaited = False
        self._progress_at = 0.0
        self._thread = threading.Thread(target=self._serve, name="kvferry-loader", daemon=True)
        self._thread.start()

    def start(self, order: Order) -> None:
        self._loads[order.request_id] = load = Load(order)
        self._new.put(load)

    def cancel(self, request_id: str) -> None:
        if load := self._loads.get(request_id):
            load.fail(LoadError("aborted", "the request was aborted"))

    def finished(self, wait_s: float = 0.0) -> list[Load]:
        """The loads that have ended since the last call. Waits for one if any is under way."""
        loads: list[Load] = []
        self._awaited = bool(wait_s and self._loads)
        try:
            while True:
                loads.append(self._finished.get(self._awaited and not loads, wait_s))
                del self._loads[loads[-1].order.request_id]
        except queue.Empty:
            self._awaited = False
        return loads

    def close(self) -> None:
        self._new.put(None)
        self._thread.join()

    def _serve(self) -> None:
        self.memory.use_side_stream()
        running: list[Waiting[None]] = []
        swept_at = time.monotonic()
        while True:
            try:
                while load := self._new.get(not running, SWEEP_INTERVAL_S):
                    running.append(self._run(load))
                    self._progress_at = time.perf_counter()
                return self.peers.sweep(everything=True)
            except queue.Empty:
                running = [steps for steps in running if next(steps, True) is None]
            if time.monotonic() - swept_at > SWEEP_INTERVAL_S:
                self.peers.sweep()
                swept_at = time.monotonic()
            if running:
                self._nap()

    def _nap(self) -> None:
        """Polling takes the GIL from the model's thread, so poll less the longer a wait lasts."""
        if not self._awaited:
            time.sleep(min((time.perf_counter() - self._progress_at) / 4, MAX_NAP_S))

    def _until(self, done: Callable[[], bool]) -> Waiting[None]:
        while not done():
            yield
        self._progress_at = time.perf_counter()

    def _run(self, load: Load) -> Waiting[None]:
        try:
            peer = yield from self.peers.find(
                load.order.address, load.order.incarnation, load.check
            )
            peer.num_loads += 1
            try:
                yield from self._move_all(load, peer)
            finally:
                peer.num_loads -= 1
                peer.used_at = time.monotonic()
        except Exception as error:
            load.fail(error)
        if load.error is not None:
            self.peers.sweep()
        load.seconds = time.perf_counter() - load.began
        self._finished.put(load)

    def _move_all(self, load: Load, peer: Peer) -> Waiting[None]:
        room = min(self.staging.num_bytes, *(rank.staging_bytes for rank in peer.ranks))
        limits = Limits(staged_piece_bytes=room // PIECES_IN_FLIGHT * 63 // 64)  # And checksums.
        layouts = [rank.layout for rank in peer.ranks]
        pieces = deque(plan(layouts, peer.routes, load.order.seal, load.order.want, limits))
        yield from self._zero_tails(load.order.want, pieces)
        moving: list[Waiting[None]] = []
        while True:
            moving = [steps for steps in moving if next(steps, True) is None]
            if pieces and load.error is None and len(moving) < PIECES_IN_FLIGHT:
                moving.append(self._move(load, peer, pieces.popleft()))
            elif moving:
                yield
            else:
                return

    def _zero_tails(self, want: Want, pieces: Iterable[Piece]) -> Waiting[None]:
        """vLLM leaves zeroing loaded blocks to us. Another group's stale bytes can read as NaN."""
        replaced = replaced_tails(pieces) if self._zeroed else set()
        stale = [
            (extent.offset + table.ids[-1] * extent.stride, extent.num_bytes)
            for table, (names, extents) in zip(want.tables, self._zeroed, strict=False)
            if table.ids and not names <= replaced
            for extent in extents
        ]
        for start, num_bytes in stale:
            self.memory.cache[start : start + num_bytes].zero_()
        if stale:
            yield from self._until(self.memory.mark())

    def _move(self, load: Load, peer: Peer, piece: Piece) -> Waiting[None]:
        try:
            size = Room(piece, 0).end
            if size > self.staging.num_bytes:
                raise Mismatch(f"one piece needs {size} bytes of staging; raise staging_mib")
            while (offset := self.staging.take(size)) is None:
                load.check()
                yield
            try:
                room = Room(piece, offset)
                yield from self._fetch(load, peer, piece, room)
                yield from self._land(load, piece, room)
            finally:
                self.staging.free(offset)
        except Exception as error:
            peer.broken |= isinstance(error, TransportError)
            load.fail(error)

    def _fetch(self, load: Load, peer: Peer, piece: Piece, room: "Room") -> Waiting[None]:
        connection, client = peer.connections[piece.rank], peer.clients[piece.rank]
        runs = [
            (part.seal_offset, offset, part.num_seal_sums * SUM_BYTES)
            for part, offset in zip(piece.parts, room.seals, strict=False)
        ]
        if piece.runs is not None:
            load.descriptors_by_path["direct"] += len(piece.runs) + len(runs)
            reads = [(Region.CACHE, piece.runs), (Region.ARENA, np.array(runs))]
            yield from self._until(connection.read(reads))
            return
        rows = [(part.link.source_index, part.source_slots.tobytes()) for part in piece.parts]
        gather = Gather(next(question_ids), rows)
        try:
            reply = yield from ask(client, gather, load.check)
            assert isinstance(reply, Gathered)
            runs.append((reply.offset, room.packed[0], piece.packed_bytes))
            load.descriptors_by_path["staged"] += len(runs)
            yield from self._until(connection.read([(Region.ARENA, np.array(runs))]))
        finally:
            client.send(Free(gather.id))

    def _land(self, load: Load, piece: Piece, room: "Room") -> Waiting[None]:
        start = room.sums[0]
        self.memory.fill(start, room.sums[-1] - start, load.order.seal.salt)
        for index, part in enumerate(piece.parts):
            bundle, sums = part.link.target, room.sums[index]
            if piece.runs is None:
                self.memory.scatter(bundle, part.slots, room.packed[index], sums)
            else:
                self.memory.checksum(bundle, part.slots, sums)
        words = self.memory.fetch(start, room.seals[-1] - start)
        yield from self._until(self.memory.mark())
        for part, sums, seal in zip(piece.parts, room.sums, room.seals, strict=False):
            found = words[(sums - start) // SUM_BYTES :][: len(part.rows)]
            sealed = part.own_sums(words[(seal - start) // SUM_BYTES :])
            load.bytes_by_kind[part.link.target.kind] += part.num_bytes
            if not np.array_equal(found, sealed):
                if not sealed.any():
                    raise LoadError("expired", "prefill's lease on the prompt has ended")
                load.damaged_kinds.add(part.link.target.kind)
                raise LoadError(
                    "checksum",
                    f"{np.count_nonzero(found != sealed)} rows of the {part.link.target.kind} "
                    "cache differ from those that prefill computed",
                )


class Room:
    """A piece's place in staging: where each part's sums, seal and packed rows begin."""

    def __init__(self, piece: Piece, offset: int) -> None:
        parts = piece.parts
        self.sums = list(accumulate((len(p.rows) * SUM_BYTES for p in parts), initial=offset))
        seal_bytes = (part.num_seal_sums * SUM_BYTES for part in parts)
        self.seals = list(accumulate(seal_bytes, initial=self.sums[-1]))
        packed_bytes = (part.packed_bytes for part in parts if piece.runs is None)
        self.packed = list(accumulate(packed_bytes, initial=aligned(self.seals[-1])))
        self.end = self.packed[-1]
