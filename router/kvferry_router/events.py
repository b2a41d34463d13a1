"""The framing of server-sent events. A read from the network may end anywhere in one."""

import re
from collections.abc import Iterator

import msgspec

from kvferry_router.apis import Json
from kvferry_router.replies import json_object

DONE = b"data: [DONE]\n\n"
_GAP = re.compile(rb"\n\r?\n")


class EventBuffer:
    """Gives out whole events only. Those that match `preamble` wait for one that does not."""

    __slots__ = ("_parts", "_preamble", "_tail")

    def __init__(self, preamble: re.Pattern[bytes] | None = None) -> None:
        self._parts: list[bytes] = []
        self._preamble = preamble
        self._tail = b""

    @property
    def is_empty(self) -> bool:
        return not self._parts

    def add(self, data: bytes, is_last: bool = False) -> bytes:
        end, events = self._end_of_events(data), b""
        self._tail = (self._tail + data[-2:])[-2:]
        if end:
            events = b"".join([*self._parts, data[:end]])
            self._parts.clear()
            if self._preamble and self._preamble.fullmatch(events):
                self._parts.append(events)
                events = b""
            else:
                self._preamble = None
        if end < len(data):
            self._parts.append(data[end:])
        if is_last and self._parts and b"".join(self._parts).strip() == DONE.strip():
            events += DONE
        return events

    def _end_of_events(self, data: bytes) -> int:
        at = len(data)
        while (at := data.rfind(b"\n", 0, at)) >= 0:
            before = data[at - 2 : at] if at >= 2 else self._tail + data[:at]
            if before.endswith((b"\n", b"\n\r")):
                return at + 1
        return 0


def split_events(events: bytes) -> Iterator[bytes]:
    start = 0
    for gap in _GAP.finditer(events):
        yield events[start : gap.end()]
        start = gap.end()
    if start < len(events):
        yield events[start:]


def event_json(event: bytes) -> Json:
    return json_object(b"\n".join(line[5:] for line in event.splitlines() if line[:5] == b"data:"))


def as_event(message: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(message)
