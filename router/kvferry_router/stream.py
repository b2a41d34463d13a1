"""Carries a stream of server-sent events to one client, from one engine after another."""

import zlib
from collections.abc import Callable

from kvferry_router import replies, usage
from kvferry_router.apis import Api
from kvferry_router.call import Sink
from kvferry_router.errors import Cause, Headers, LegError, Reply
from kvferry_router.events import EventBuffer, event_json, split_events
from kvferry_router.exchange import Exchange
from kvferry_router.replies import hide_token_ids

# Chunks are joined to save each one's overhead. They repeat almost all of their bytes, so
# compressing shrinks a long log about twenty times.
_FOLD_CHUNKS, _COMPRESS_RUNS = 24, 24
# The usage is read from the last chunks.
_KEPT_CHUNKS = 3


class Stream:
    """Events pass whole and unparsed. If `keeps_log`, they are kept to be read after a failure."""

    __slots__ = (
        "_alarm",
        "_api",
        "_folded",
        "_hides_ids",
        "_is_refused",
        "_last",
        "_log",
        "_num_cached",
        "_runs",
        "_sink",
        "is_open",
        "num_chunks",
        "splice",
    )

    def __init__(self, api: Api, sink: Sink, keeps_log: bool, hides_ids: bool) -> None:
        self.is_open = self._is_refused = False
        self.num_chunks = 0
        # Rewrites the events of a leg that continues another.
        self.splice: Callable[[bytes], bytes] | None = None
        self._api, self._sink, self._hides_ids = api, sink, hides_ids
        self._log: list[bytes] | None = [] if keeps_log else None
        self._folded: list[bytes] = []
        self._runs: list[bytes] = []
        self._last = b""

    def take_log(self) -> bytes:
        log = self._log or []
        log[1:1] = *map(zlib.decompress, self._folded), *self._runs
        self._folded, self._runs, self._log = [], [], None
        return b"".join(log)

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
        self._alarm = replies.alarm(
            alarms if num_cached is None else (*alarms, replies.USAGE_ALARM)
        )
        buffer, has_begun = EventBuffer(self._api.preamble), False
        while True:
            is_over = exchange.is_over
            events, shown, error = self._screen(exchange.peer, buffer.add(exchange.take(), is_over))
            if events and (has_begun or not error):
                self._last = shown
                if not has_begun:
                    has_begun = True
                    on_first()
                if is_over and not self.is_open and self._has_ended():
                    return Reply(200, headers, shown)
                await self._send(headers, events, shown)
            if error:
                raise error
            if is_over and self._has_ended():
                return None
            if is_over:
                early = LegError(Cause.CONNECTION_LOST, f"{exchange.peer} ended the stream early")
                raise exchange.error or early
            if not (exchange.has_data or exchange.is_over):
                if has_begun and buffer.is_empty and not self.splice:
                    exchange.tap = self._pass
                await exchange.changed()

    def count_tokens(self) -> tuple[int | None, int]:
        """The prompt's and the answer's tokens: as reported, or else judged by the chunks."""
        for data in self._log[:-3:-1] if self._log else (self._last,):
            num_prompt, num_output = usage.reported(data)
            if num_output:
                return num_prompt, num_output
        return None, usage.estimated((self._log or [])[1:4], self.num_chunks) or self.num_chunks

    async def write(self, events: bytes) -> None:
        """Sends events of the router's own."""
        await self._sink.write(events)

    def _pass(self, data: bytes) -> bool:
        """The usual case, which need not wake `relay`: ordinary events and a reading client."""
        shown = hide_token_ids(data) if self._hides_ids else data
        if shown[-2:] != b"\n\n" or self._alarm(shown) or not self._sink.try_write(shown):
            return False
        self._last = shown
        self.num_chunks += 1
        log = self._log
        if log is not None:
            log.append(data)
            if len(log) > _FOLD_CHUNKS:
                self._fold(log)
        return True

    def _screen(self, peer: str, events: bytes) -> tuple[bytes, bytes, LegError | None]:
        """The events before any report of the engine's failure, raw and for the client."""
        shown, error = self._shown(events), None
        if not self._alarm(shown):
            return events, shown, None
        kept = []
        for event in split_events(events):
            message = event_json(event) if self._alarm(event) else {}
            if error := replies.failure_in(peer, message):
                break
            self._is_refused = self._is_refused or replies.is_refusal(message)
            kept.append(event)
        events = b"".join(kept)
        if self._num_cached is not None:
            events = replies.report_cached_tokens(events, self._num_cached)
        return events, self._shown(events), error

    def _has_ended(self) -> bool:
        last_event = self._last[self._last.rfind(b"\n\n", 0, -2) + 1 :]
        return self._is_refused or self._api.ending.search(last_event) is not None

    def _shown(self, events: bytes) -> bytes:
        return hide_token_ids(replies.without_prompt_ids(events)) if self._hides_ids else events

    async def _send(self, headers: Headers, events: bytes, shown: bytes) -> None:
        self.num_chunks += 1
        if self.splice:
            shown = self._shown(self.splice(events))
        elif self._log is not None:
            self._log.append(events)
            if len(self._log) > _FOLD_CHUNKS:
                self._fold(self._log)
        if not self.is_open:
            self.is_open = True
            await self._sink.open(headers)
        if shown:
            await self._sink.write(shown)

    def _fold(self, log: list[bytes]) -> None:
        # The first chunk holds the prompt's ids, which are long and do not compress.
        self._runs.append(b"".join(log[1:-_KEPT_CHUNKS]))
        del log[1:-_KEPT_CHUNKS]
        if len(self._runs) == _COMPRESS_RUNS:
            self._folded.append(zlib.compress(b"".join(self._runs), 1))
            self._runs.clear()
