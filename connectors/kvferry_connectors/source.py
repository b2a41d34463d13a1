"""A prefill rank's part: it seals finished prompts, and gathers rows for readers that ask."""

import time

import numpy as np

from kvferry_connectors import side_channel
from kvferry_connectors.kernels import Memory
from kvferry_connectors.layout import Bundle, Layout
from kvferry_connectors.messages import Free, Gather, Gathered, Question, Refused
from kvferry_connectors.plan import Rows, slots_of
from kvferry_connectors.seal import SEAL_AREA_BYTES, Seal, spans
from kvferry_connectors.space import Space

# How long a reader may keep staging. If it is merely slow, its checksums fail.
HOLD_S = 10.0
MAX_WAITING_GATHERS = 4096

Key = tuple[bytes, int]  # The reader, and the id of its Gather.
Parts = list[tuple[Bundle, Rows]]


class Source:
    def __init__(self, layout: Layout, memory: Memory, host: str) -> None:
        self.layout, self.memory = layout, memory
        self.staging = Space(SEAL_AREA_BYTES, len(memory.arena) - SEAL_AREA_BYTES)
        self._waiting: dict[Key, Parts] = {}
        self._held: dict[Key, tuple[int, float]] = {}  # An offset in staging, and a deadline.
        self.server = side_channel.Server(host)
        self.server.start(self._handle, self._gather_waiting, memory.use_side_stream)

    def seal(self, seal: Seal) -> None:
        """Call on the model's stream, once the prompt's last rows are queued on it."""
        found = self._fill(seal, seal.salt)
        for bundle, (rows, offset) in zip(self.layout.bundles, found, strict=True):
            if rows:
                slots = slots_of(bundle, seal.tables[bundle.group_index], rows)
                self.memory.checksum(bundle, slots, offset)

    def unseal(self, seal: Seal) -> None:
        """From here on no load of this prompt succeeds, even while its blocks are intact."""
        self._fill(seal, 0)

    def close(self) -> None:
        self.server.close()

    def _fill(self, seal: Seal, word: int) -> list[tuple[range, int]]:
        found = spans(self.layout, seal)
        self.memory.fill(seal.offset, found[-1].end - seal.offset, word)
        return list(found)

    def _handle(self, reader: bytes, question: Question) -> None:
        key = reader, question.id
        if isinstance(question, Gather | Free):
            self._drop(key)
        if isinstance(question, Gather):
            try:
                self._waiting[key] = self._parse(question)
            except ValueError as error:
                self.server.reply(reader, Refused(question.id, str(error)))

    def _parse(self, gather: Gather) -> Parts:
        if len(self._waiting) >= MAX_WAITING_GATHERS:
            raise ValueError(f"{MAX_WAITING_GATHERS} gathers are already waiting")
        parts = []
        for index, data in gather.parts:
            if not 0 <= index < len(self.layout.bundles):
                raise ValueError(f"there is no bundle {index}")
            bundle, slots = self.layout.bundles[index], np.frombuffer(bytearray(data), np.int32)
            if slots.min() < 0 or slots.max() >= self.layout.num_blocks * bundle.block_rows:
                raise ValueError("some rows lie outside the cache")
            parts.append((bundle, slots))
        if _packed_bytes(parts) > self.staging.num_bytes:
            raise ValueError("the rows are more than staging holds")
        return parts

    def _drop(self, key: Key) -> None:
        self._waiting.pop(key, None)
        if key in self._held:
            self.staging.free(self._held.pop(key)[0])

    def _gather_waiting(self) -> None:
        now = time.monotonic()
        for key in [key for key, (_, deadline) in self._held.items() if deadline < now]:
            self._drop(key)
        started = []
        for key, parts in list(self._waiting.items()):
            if (offset := self.staging.take(_packed_bytes(parts))) is None:
                break  # In order, so that small gathers cannot starve a large one.
            del self._waiting[key]
            self._held[key] = offset, now + HOLD_S
            started.append((key, offset))
            for bundle, slots in parts:
                self.memory.gather(bundle, slots, offset)
                offset += bundle.packed_bytes(len(slots))
        if started:
            self.memory.wait()
        for (reader, gather_id), offset in started:
            self.server.reply(reader, Gathered(gather_id, offset))


def _packed_bytes(parts: Parts) -> int:
    return sum(bundle.packed_bytes(len(slots)) for bundle, slots in parts)
