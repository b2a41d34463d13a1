"""Pools of simulated engines and a router, all in the caller's event loop and on real sockets."""

import asyncio
import contextlib
import dataclasses
import json
import os
import time
from collections import Counter
from unittest import mock

from aiohttp import web

from kvferry_engines.sim import server as sim
from kvferry_engines.sim.config import parse_args
from kvferry_engines.sim.faults import Faults
from kvferry_engines.sim.timing import Timing
from kvferry_router import server
from kvferry_router.settings import Settings
from tests.support.vllm import HOST, KV_ROLES, free_ports

EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}


@dataclasses.dataclass(frozen=True)
class Shape:
    """`flags` and `timing` are for both pools. An engine that `is_mute` publishes nothing."""

    num_prefills: int = 2
    num_decodes: int = 2
    cache_tokens: int = 429_000
    block_size: int = 256
    flags: tuple = ()
    prefill_flags: tuple = ()
    decode_flags: tuple = ()
    timing: dict = dataclasses.field(default_factory=dict)
    has_events: bool = False
    is_mute: bool = False
    roles: tuple = ("prefill", "decode")


@dataclasses.dataclass
class Pools:
    urls: dict = dataclasses.field(default_factory=dict)
    ranks: dict = dataclasses.field(default_factory=dict)
    # The time that requests have spent inside the engines.
    handled_s: float = 0.0

    def counts(self, role):
        return sum((rank.counts for rank in self.ranks[role]), Counter())


def _config(shape, role):
    flags = [f"--port={free_ports()}", f"--block-size={shape.block_size}", "--stream-interval=128"]
    flags += [*shape.flags, *(shape.prefill_flags if role == "prefill" else shape.decode_flags)]
    if role in KV_ROLES:
        transfer = {"kv_connector": "NixlConnector", "kv_role": KV_ROLES[role]}
        flags.append(f"--kv-transfer-config={json.dumps(transfer)}")
    if shape.has_events:
        # vllm-router follows no publisher that has no topic.
        flags += [f"--kv-events-config={json.dumps(EVENTS | {'topic': 'kv'})}"]
        flags += ["--prefix-caching-hash-algo=sha256_cbor"] * (shape.has_events == "cbor")
    env = {
        "KVFERRY_SIM_CACHE_TOKENS": str(shape.cache_tokens),
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_ports(8)),
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "1000000",
        "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",
    }
    with mock.patch.dict(os.environ, env):
        config = parse_args(["serve", "m", "--enable-prompt-tokens-details", *flags])
    return dataclasses.replace(config, timing=Timing(**shape.timing))


@contextlib.asynccontextmanager
async def engines(shape, forgets=0.0):
    pools = Pools()

    @web.middleware
    async def watch(request, handler):
        if shape.is_mute and request.path == "/metrics":
            raise web.HTTPNotFound
        began_s = time.monotonic()
        try:
            return await handler(request)
        finally:
            pools.handled_s += time.monotonic() - began_s

    async with contextlib.AsyncExitStack() as stack:
        for role in shape.roles:
            pools.urls[role], pools.ranks[role] = [], []
            for _ in range(shape.num_prefills if role == "prefill" else shape.num_decodes):
                config = _config(shape, role)
                running = sim.running(config, Faults(forgets=forgets), [watch])
                pools.ranks[role] += await stack.enter_async_context(running)
                pools.urls[role].append(f"http://{HOST}:{config.port}")
        yield pools


@contextlib.asynccontextmanager
async def router(pools, **options):
    """Yields the gateway and its URL, once every engine is in service."""
    quiet = {"probe_interval": 600, "canary_interval": 0}
    settings = Settings(port=free_ports(), **pools.urls, **quiet | options)
    async with server.running(settings) as gateway:
        async with asyncio.timeout(300):
            while any(e.state != "ready" for e in gateway.fleet.engines.values()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        yield gateway, f"http://{HOST}:{settings.port}"
