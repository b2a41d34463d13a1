"""Starts a simulated engine's listeners, and stops them."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Sequence

import msgspec
from aiohttp import web
from aiohttp.typedefs import Middleware

from kvferry_engines.sim import tickets
from kvferry_engines.sim.config import Config, Transfer
from kvferry_engines.sim.faults import Faults
from kvferry_engines.sim.frontend import Frontend
from kvferry_engines.sim.links import Links
from kvferry_engines.sim.rank import Rank, ranks_of

_HEARTBEAT_PERIOD_S = 3.0


@contextlib.asynccontextmanager
async def running(
    config: Config, faults: Faults, middlewares: Sequence[Middleware] = ()
) -> AsyncIterator[list[Rank]]:
    async with contextlib.AsyncExitStack() as stack:

        async def listen(app: web.Application, host: str, port: int, keep_alive_s: float) -> None:
            runner = web.AppRunner(
                app,
                access_log=None,
                handler_cancellation=True,
                keepalive_timeout=keep_alive_s,
                shutdown_timeout=0.001,  # Like vLLM, it aborts what is in flight.
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, host, port, backlog=4096).start()

        links = Links()
        stack.push_async_callback(links.close)
        ranks = ranks_of(config, links, faults)
        transfer = config.transfer
        for rank in ranks:
            if rank.publisher:
                await stack.enter_async_context(rank.publisher.serving())
            if transfer and rank.leases is not None:
                port = tickets.side_channel_port(config, transfer, rank.index)
                await listen(rank.leases.app(), transfer.host, port, keep_alive_s=3600)
        for offset, group in enumerate([[r] for r in ranks] if config.port_per_rank else [ranks]):
            app = Frontend(config, group, faults).app()
            app.middlewares.extend(middlewares)
            await listen(app, config.host, config.port + offset, config.keep_alive_s)
        if transfer and transfer.discovery and config.ranks.start == 0:
            heartbeat = asyncio.create_task(_announce(config, transfer, transfer.discovery))
            stack.callback(heartbeat.cancel)
        yield ranks


async def _announce(config: Config, transfer: Transfer, endpoint: str) -> None:
    """MoRIIO's registration with a router."""
    import zmq.asyncio

    ports = f"handshake:{transfer.handshake_port},notify:{transfer.port}"
    message = {
        "type": "P" if transfer.is_producer else "D",
        "http_address": f"{transfer.host}:{config.port}",
        "zmq_address": f"host:{transfer.host},{ports}",
        "dp_size": config.dp_size,
        "tp_size": config.tp_size,
        "transfer_mode": "READ" if transfer.protocol == "moriio-read" else "WRITE",
    }
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(endpoint)
        while True:
            await socket.send(msgspec.msgpack.encode(message))
            await asyncio.sleep(_HEARTBEAT_PERIOD_S)


async def serve_forever(config: Config) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    if config.is_headless:  # The head node simulates every rank.
        print("Simulated headless node started.", flush=True)
        await stopped.wait()
        return
    async with running(config, Faults()):
        print(f"Simulated engine serving on http://{config.host}:{config.port}", flush=True)
        await stopped.wait()
