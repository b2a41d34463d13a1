"""uvicorn, with the three things that a gateway needs of it and ASGI does not offer.

A handler is cancelled when its client leaves, a stream can be written without waking a task, and a
request's head has a size limit and a deadline.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator
from time import monotonic
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvferry_router.errors import StartupError
from kvferry_router.settings import Settings

_BACKLOG = 16384
_MAX_HEAD_BYTES = 1 << 16
# Longer than the idle limit of the usual load balancers, which must be the side that closes.
_KEEP_ALIVE_S = 75
_LAST_WRITES_S = 1
_STARTED_POLL_S = 0.005


class ClientConnection(HttpToolsProtocol):
    """A request finds it in its scope, as `connection`."""

    handler: asyncio.Task[Any] | None = None
    head_began_s = 0.0
    # The request has been refused, and the rest of its body is being thrown away.
    ignored_since_s = 0.0
    _num_head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.head_began_s = monotonic()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self.head_began_s:
            self._num_head_bytes += len(data)
            if self._num_head_bytes > _MAX_HEAD_BYTES and self.handler is None:
                self.send_400_response(f"The request's headers are over {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, Any], self.scope)["connection"] = self
        self.head_began_s, self._num_head_bytes = monotonic(), 0

    def on_headers_complete(self) -> None:
        self.head_began_s = 0.0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self.ignored_since_s = 0.0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.cycle and self.cycle.more_body:
            self.ignored_since_s = monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.scope = self.cycle = cast(Any, None)  # They refer back to this object.
        if self.handler:
            self.handler.cancel()


class _Server(uvicorn.Server):
    head_timeout_s: float

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            long_ago_s = monotonic() - self.head_timeout_s
            for connection in cast(set[ClientConnection], self.server_state.connections).copy():
                since_s = connection.head_began_s or connection.ignored_since_s
                if 0 < since_s < long_ago_s and connection.handler is None:
                    connection.transport.abort()
        return await super().on_tick(counter)


@contextlib.asynccontextmanager
async def serving(app: ASGIApp, settings: Settings) -> AsyncIterator[None]:
    server = _Server(_config(app, settings))
    server.head_timeout_s = settings.upload_timeout
    task = asyncio.create_task(server.serve([_bind(settings)]))
    try:
        while not (server.started or task.done()):  # noqa: ASYNC110
            await asyncio.sleep(_STARTED_POLL_S)
        yield
    finally:
        server.should_exit = True
        await task


def _config(app: ASGIApp, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=ClientConnection,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_WRITES_S,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        ssl_keyfile_password="-",  # Or else OpenSSL would ask at the terminal.
    )
    try:
        config.load()
    except OSError as error:
        files = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
        problem = f"cannot load a PEM certificate and its key from {files}: {error.strerror}"
        raise StartupError(problem) from None
    return config


def _bind(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        problem = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise StartupError(f"cannot listen on {settings.host}:{settings.port}: {problem}") from None
    # Connections inherit these. With the first, the kernel drops a client that has stopped reading.
    timeout_ms = round(settings.client_timeout * 1000)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
