"""Carries a stream of server-sent events to one client, from one engine after another."""

import zlib
from collections.abc import Callable

from kvferry_router import replies
from kvferry_router.apis import Api
from kvferry_router.call import Sink
from kvferry_router.errors import Cause, Headers, LegError, Reply
from kvferry_router.exchange import Exchange
from kvferry_router.replies import has_any, hide_token_ids

# Events repeat almost all of their bytes, so a long log shrinks about twenty times.
_FOLD_BYTES = 1 << 18


class Stream:
    """Events pass whole and unparsed. If `keeps_log`, they are kept to be read after a failure."""

    __slots__ = (
        "_alarms",
        "_api",
        "_first",
        "_folded",
        "_hides_ids",
        "_is_refused",
        "_last",
        "_log",
        "_num_cached",
        "_sink",
        "is_open",
        "num_chunks",
        "splice",
    )

    def __init__(self, api: Api, sink: Sink, keeps_log: bool, hides_ids: bool) -> None:
        self.is_open = False
        self.num_chunks = 0
        # Rewrites the events of a leg that continues another.
        self.splice: Callable[[bytes], bytes] | None = None
        self._api, self._sink, self._hides_ids = api, sink, hides_ids
        self._log = bytearray() if keeps_log else None
        self._folded: list[bytes] = []
        # The first events hold the prompt's ids, which are long and do not compress.
        self._first = self._last = b""
        self._is_refused = False
        self._alarms = api.alarms
        self._num_cached: int | None = None

    def take_log(self) -> bytes:
        log = b"".join([self._first, *map(zlib.decompress, self._folded), self._log or b""])
        self._first, self._folded, self._log = b"", [], None
        return log

    async def relay(
        self,
        exchange: Exchange,
        headers: Headers,
        alarms: tuple[bytes, ...],
        num_cached: int | None,
        on_first: Callable[[], None],
    ) -> Reply | None:
        """Returns the stream as one reply if it was over before any of it had been sent."""
        self._num_cached, self._last = num_cached, b""
        self._alarms = alarms if num_cached is None else (*alarms, replies.USAGE_ALARM)
        pending, has_begun = bytearray(), False
        while True:
            is_over = exchange.is_over
            events = self._whole_events(pending, exchange.take(), has_begun, is_over)
            events, error = self._screen(exchange.peer, events)
            if events and (has_begun or not error):
                if not has_begun:
                    has_begun = True
                    on_first()
                if is_over and not self.is_open and not error and self._has_ended():
                    return Reply(200, headers, self._shown(events))
                await self._write(headers, events)
            if error:
                raise error
            if is_over:
                if self._has_ended():
                    return None
                raise exchange.error or LegError(
                    Cause.CONNECTION_LOST, f"{exchange.peer} ended the stream early"
                )
            if not (exchange.has_data or exchange.is_over):
                if has_begun and not pending and not self.splice:
                    exchange.tap = self._pass
                events = b""
                await exchange.changed()

    async def write(self, events: bytes) -> None:
        """Sends events of the router's own."""
        await self._sink.write(events)

    def _pass(self, data: bytes) -> bool:
        """The usual case, which need not wake `relay`: ordinary events and a reading client."""
        shown = hide_token_ids(data) if self._hides_ids else data
        if data[-2:] != b"\n\n" or has_any(shown, self._alarms) or not self._sink.try_write(shown):
            return False
        self._last = shown
        self.num_chunks += 1
        log = self._log
        if log is not None:
            log += data
            if len(log) > _FOLD_BYTES:
                self._fold(log)
        return True

    def _whole_events(
        self, pending: bytearray, data: bytes, has_begun: bool, is_over: bool
    ) -> bytes:
        """Adds `data` to `pending`, and takes from it the events that may be sent now."""
        if not pending and data.endswith(b"\n\n") and (has_begun or not self._api.preamble):
            return data
        start = max(len(pending) - 2, 0)
        pending += data
        ends = [(pending.rfind(gap, start), len(gap)) for gap in (b"\n\n", b"\n\r\n")]
        end = max((at + size for at, size in ends if at >= 0), default=0)
        if is_over and pending[end:].strip() == b"data: [DONE]":
            end = len(pending)
        events = bytes(pending[:end])
        if not has_begun and self._api.preamble and self._api.preamble.fullmatch(events):
            return b""  # Held back, so that a failed transfer can still be retried unseen.
        del pending[:end]
        return events

    def _screen(self, peer: str, events: bytes) -> tuple[bytes, LegError | None]:
        """The events before the first that reports the engine's failure, and that failure."""
        error = None
        if events and has_any(events, self._alarms):
            kept = []
            for event in replies.split_events(events):
                message = replies.event_json(event) if has_any(event, self._alarms) else {}
                if error := replies.failure_in(peer, message):
                    break
                self._is_refused = self._is_refused or replies.is_refusal(message)
                kept.append(event)
            events = b"".join(kept)
            if self._num_cached is not None:
                events = replies.report_cached_tokens(events, self._num_cached)
        if events:
            self._last = events
        return events, error

    def _has_ended(self) -> bool:
        last_event = self._last[self._last.rfind(b"\n\n", 0, -2) + 1 :]
        return self._is_refused or self._api.ending.search(last_event) is not None

    def _shown(self, events: bytes) -> bytes:
        return hide_token_ids(events) if self._hides_ids else events

    async def _write(self, headers: Headers, events: bytes) -> None:
        if self.splice:
            events = self.splice(events)
        elif self._log is not None and not self.is_open:
            self._first = events
        elif self._log is not None:
            self._log += events
            if len(self._log) > _FOLD_BYTES:
                self._fold(self._log)
        self.num_chunks += 1
        if not self.is_open:
            self.is_open = True
            await self._sink.open(headers)
        if events:
            await self._sink.write(self._shown(events))

    def _fold(self, log: bytearray) -> None:
        self._folded.append(zlib.compress(log, 1))
        log.clear()
