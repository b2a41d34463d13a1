"""One HTTP/1.1 request to an engine, and the connection that carries it.

A general client costs several times as much for each streamed chunk; see docs/router-speed.md.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import cast

import httptools

from kvferry_router.errors import Cause, Headers, LegError, Reply

_HIGH_WATER_BYTES = 1 << 18
_NOT_RETURNED = frozenset(
    b"connection keep-alive transfer-encoding content-length date server x-request-id".split()
)


class Exchange:
    """It is answered once a stream has begun, a whole reply has arrived, or it has failed."""

    __slots__ = (
        "_num_buffered_bytes",
        "_parts",
        "_waiter",
        "connection",
        "error",
        "headers",
        "heard_at_s",
        "is_over",
        "is_stream",
        "on_over",
        "patience_s",
        "peer",
        "sent_at_s",
        "status",
        "tap",
        "url",
    )

    def __init__(
        self, peer: str, url: str, patience_s: float, on_over: Callable[["Exchange"], None]
    ) -> None:
        self.peer, self.url, self.on_over = peer, url, on_over
        # The longest silence allowed.
        self.patience_s = patience_s
        self.heard_at_s = monotonic()
        self.sent_at_s: float | None = None
        self.connection: Connection | None = None
        self.status = 0
        self.headers: Headers = []
        self.is_stream = self.is_over = False
        self.error: LegError | None = None
        # Is offered each piece of a stream as it arrives. One that it declines waits for `take`.
        self.tap: Callable[[bytes], bool] | None = None
        self._parts: list[bytes] = []
        self._num_buffered_bytes = 0
        self._waiter: asyncio.Future[None] | None = None

    @property
    def has_data(self) -> bool:
        return bool(self._parts)

    @property
    def is_paused(self) -> bool:
        return self.is_stream and self._num_buffered_bytes > _HIGH_WATER_BYTES

    def changed(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    async def reply(self) -> Reply:
        while not self.is_over:
            self.is_stream = False
            await self.changed()
        if self.error:
            raise self.error
        return Reply(self.status, self.headers, self.take())

    def take(self) -> bytes:
        if self.connection and self.is_paused:
            self.heard_at_s = monotonic()
            self.connection.transport.resume_reading()
        data = b"".join(self._parts)
        self._parts.clear()
        self._num_buffered_bytes = 0
        return data

    def hang_up(self) -> None:
        """Makes the engine abort, while a reply that is already on its way can still arrive."""
        connection = self.connection
        if connection and connection.transport.can_write_eof():
            connection.is_reusable = False
            connection.transport.write_eof()
        else:
            self.close()

    def close(self) -> None:
        if not self.is_over:
            self.fail(Cause.ABORTED, "was cut off by the router")

    def fail(self, cause: Cause, what: str) -> None:
        if self.is_over:
            return
        self.error = LegError(cause, f"{self.peer} {what}")
        if self.connection:
            self.connection.exchange = None
            self.connection.transport.abort()
        self.finish()

    def buffer(self, data: bytes) -> None:
        self.tap = None
        self._parts.append(data)
        self._num_buffered_bytes += len(data)
        if self.is_stream:
            if self.connection and self._num_buffered_bytes > _HIGH_WATER_BYTES:
                self.connection.transport.pause_reading()
            self._wake()

    def finish(self) -> None:
        self.is_over = True
        self.connection = self.tap = None
        self.on_over(self)
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.exchange: Exchange | None = None
        self.is_reusable = True
        self.idle_since_s = 0.0
        self._on_idle = on_idle
        self._is_complete = self._has_length = self._has_heard = False
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser: httptools.HttpResponseParser = httptools.HttpResponseParser(self)

    def send(self, exchange: Exchange, head: bytes, body: bytes) -> None:
        self.exchange, exchange.connection = exchange, self
        exchange.sent_at_s = exchange.heard_at_s = monotonic()
        self._is_complete = self._has_length = self._has_heard = False
        self.transport.writelines((head, body))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        exchange = self.exchange
        if exchange is None:
            self.transport.abort()
            return
        exchange.heard_at_s = monotonic()
        is_valid = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            is_valid = self.is_reusable = False
        if parts := self._parts:
            data = b"".join(parts)
            parts.clear()
            if self._is_complete or exchange.tap is None or not exchange.tap(data):
                exchange.buffer(data)
        if self._is_complete:
            self._complete(exchange)
        elif not is_valid:
            exchange.fail(Cause.CONNECTION_LOST, "sent something that is not HTTP")

    def connection_lost(self, error: Exception | None) -> None:
        self.is_reusable = False
        self._parser = None  # It refers back to this object.
        exchange, self.exchange = self.exchange, None
        if exchange is None:
            return
        if exchange.status and not self._has_length and error is None:
            exchange.finish()
        elif self.idle_since_s and not self._has_heard:
            exchange.fail(Cause.STALE_CONNECTION, "closed a connection that had been idle")
        else:
            exchange.fail(Cause.CONNECTION_LOST, "closed the connection before the reply's end")

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise httptools.HttpParserError("a reply that nobody asked for")
        self._has_heard = True

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name not in _NOT_RETURNED and self.exchange:
            self.exchange.headers.append((name, value))
            if name == b"content-type" and value.startswith(b"text/event-stream"):
                self.exchange.is_stream = self._parser.get_status_code() == 200
        elif name in (b"content-length", b"transfer-encoding"):
            self._has_length = True

    def on_headers_complete(self) -> None:
        if self.exchange:
            self.exchange.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self.exchange and self.exchange.status < 200:
            self.exchange.status, self.exchange.headers = 0, []
            return
        self._is_complete = True
        self.is_reusable = self.is_reusable and self._parser.should_keep_alive()

    def _complete(self, exchange: Exchange) -> None:
        self.exchange = None
        # An engine may answer before it has read the whole request.
        if self.is_reusable and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self.idle_since_s = exchange.heard_at_s
            self._on_idle(self)
        else:
            self.transport.abort()
        exchange.finish()
