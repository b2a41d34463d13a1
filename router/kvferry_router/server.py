"""Starts the router's listeners, and stops them in good order."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import resource
import signal
import sys
from collections.abc import AsyncIterator

import uvloop
from pydantic import ValidationError

from kvferry_router import listener
from kvferry_router.auth import client_keys
from kvferry_router.errors import StartupError
from kvferry_router.gateway import Gateway
from kvferry_router.routes import Routes
from kvferry_router.settings import Settings
from kvferry_router.state import persist

_log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Gateway]:
    keys, gateway = client_keys(settings), Gateway(settings)
    if settings.state_file:
        persist(gateway.fleet, settings.state_file)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(listener.serving(Routes(gateway, keys), settings))
        if settings.grpc_port:
            from kvferry_router.rpc.service import serving

            await stack.enter_async_context(serving(gateway, keys))
        if settings.discovery_port:
            from kvferry_router.discovery import listening

            await stack.enter_async_context(
                listening(gateway.fleet, settings.host, settings.discovery_port)
            )
        if settings.kubernetes_selector:
            from kvferry_router.kubernetes import following

            await stack.enter_async_context(following(gateway.fleet, settings.kubernetes_selector))
        gateway.start()
        stack.push_async_callback(gateway.stop)
        yield gateway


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
