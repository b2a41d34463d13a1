"""Starts the router's listeners, and stops them in good order."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import AsyncIterator

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import ValidationError

from kvferry_router.auth import client_keys
from kvferry_router.errors import StartupError
from kvferry_router.gateway import Gateway
from kvferry_router.routes import Routes
from kvferry_router.settings import Settings
from kvferry_router.state import persist

_log = logging.getLogger(__name__)
_BACKLOG = 16384
# Longer than the idle limit of the usual load balancers, which must be the side that closes.
_CLIENT_KEEP_ALIVE_S = 75.0
_LAST_WRITES_S = 1.0
_READ_BUFFER_BYTES = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _is_free_of_client_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes a malformed request in its log, and that may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Gateway]:
    tls, keys, gateway = _tls_context(settings), client_keys(settings), Gateway(settings)
    if settings.state_file:
        persist(gateway.fleet, settings.state_file)
    logging.getLogger("aiohttp.server").addFilter(_is_free_of_client_bytes)
    server = web.Server(
        Routes(gateway, keys).handle,
        handler_cancellation=True,
        access_log=None,
        keepalive_timeout=_CLIENT_KEEP_ALIVE_S,
        read_bufsize=_READ_BUFFER_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=_LAST_WRITES_S)
    async with contextlib.AsyncExitStack() as stack:
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, _listener(settings), ssl_context=tls, backlog=_BACKLOG).start()
        if settings.discovery_port:
            from kvferry_router.discovery import listening

            await stack.enter_async_context(
                listening(gateway.fleet, settings.host, settings.discovery_port)
            )
        gateway.start()
        stack.push_async_callback(gateway.stop)
        yield gateway


def _listener(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=_BACKLOG
        )
    except OSError as error:
        problem = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise StartupError(f"cannot listen on {settings.host}:{settings.port}: {problem}") from None
    # Connections inherit this: the kernel drops a client that has stopped reading.
    listener.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(settings.client_timeout * 1000)
    )
    return listener


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
        raise StartupError(
            f"cannot load a PEM certificate and its key from {files}: {error.strerror}"
        ) from None
    return context


async def _serve(settings: Settings) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        if stopping.is_set():  # A second signal ends the wait for requests.
            settings.shutdown_timeout = 0
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    async with running(settings) as gateway:
        # With thousands of open streams, the default thresholds make the collector run too often.
        gc.freeze()
        gc.set_threshold(20_000)
        scheme = "https" if settings.tls_cert else "http"
        _log.info("Listening on %s://%s:%d", scheme, settings.host, settings.port)
        await stopping.wait()
        _log.info("Stopping once %d requests have ended", gateway.admission.num_active)


def _keep_freed_memory() -> None:
    """glibc gives each large buffer back to the kernel, and the next request faults it in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def main(**overrides: object) -> int:
    """Runs the router until a signal. `overrides` outrank the `KVFERRY_*` variables."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _keep_freed_memory()
    try:
        settings = Settings(**overrides)  # type: ignore[arg-type]
    except ValidationError as error:
        for fault in error.errors():
            setting = "".join(f"{name}: " for name in fault["loc"][:1])
            print(f"error: {setting}{fault['msg'].removeprefix('Value error, ')}", file=sys.stderr)
        return 2
    try:
        uvloop.run(_serve(settings))
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
