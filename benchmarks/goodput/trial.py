"""One workload at one rate through one router, on fresh engines."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import uvloop

from benchmarks.goodput import peer
from kvferry.bench import Endpoint, Session, Targets, Workload, run
from kvferry.bench.summary import Run
from tests.support import pools, virtual_time

OURS = "kvferry"
_START_TIMEOUT_S = 120
# The peer finds its KV event sources on the wall clock.
_SETTLE_S = 1.5


@dataclass(frozen=True)
class Trial:
    run: Run
    # The share of the peer's index lookups that hit.
    hit_share: float | None
    # Time outside the engines, for each request. For the peer, which holds nothing back, it is lag.
    outside_s: float
    # The shares of prompt tokens that P and D computed.
    computed: tuple[float, float]


async def _idle(duration_s: float) -> None:
    """Serves sockets for a while of real time."""
    until_s = time.perf_counter() + duration_s
    while time.perf_counter() < until_s:
        time.sleep(0.002)  # noqa: ASYNC251
        await asyncio.sleep(0)


@contextlib.asynccontextmanager
async def _peer(
    engines: pools.Pools, policy: str, clock: virtual_time.Clock | None
) -> AsyncIterator[peer.Peer]:
    with peer.started(engines, policy) as router, contextlib.ExitStack() as stack:
        if clock:
            stack.enter_context(clock.waiting_for(router.pid))
        until_s = time.perf_counter() + _START_TIMEOUT_S
        async with aiohttp.ClientSession() as http:
            while True:
                await _idle(0.1)
                with contextlib.suppress(aiohttp.ClientError):
                    async with http.get(f"{router.url}/health") as reply:
                        if reply.ok:
                            break
                if time.perf_counter() > until_s:
                    raise RuntimeError(f"vllm-router did not start with {policy}.")
        await _idle(_SETTLE_S * peer.uses_events(policy))
        yield router


def _options(targets: Targets, speed: float) -> dict[str, Any]:
    ttft = targets.ttft_s / speed if targets.ttft_s else None
    return {
        "ttft_slo": f"{targets.ttft_times:g}x" if targets.ttft_times else ttft,
        "tpot_slo": targets.tpot_s and targets.tpot_s / speed,
        "queue_timeout": 30 / speed,
    }


def _sped_up(workload: Workload, speed: float) -> Workload:
    sessions = [
        Session(s.start_s / speed, [replace(t, pause_s=t.pause_s / speed) for t in s.turns])
        for s in workload.sessions
    ]
    return replace(workload, sessions=sessions)


def _slowed(played: Run, speed: float) -> Run:
    for o in played.outcomes:
        o.sent_s, o.latency_s = o.sent_s * speed, o.latency_s * speed
        o.ttft_s = o.ttft_s and o.ttft_s * speed
    rate = played.offered_requests_per_s
    lag_s = played.max_send_lag_s * speed
    return replace(played, offered_requests_per_s=rate and rate / speed, max_send_lag_s=lag_s)


def trial(
    router: str,
    shape: pools.Shape,
    workload: Workload,
    targets: Targets,
    wall_speed: float | None = None,
    duration_s: float = math.inf,
    **options: Any,
) -> Trial:
    """In virtual time, or on the wall clock with every duration divided by `wall_speed`."""
    speed = wall_speed or 1.0
    if router != OURS:
        shape = replace(shape, has_events="cbor" if peer.uses_events(router) else False)
    shape = replace(shape, timing=shape.timing | {"speed": speed})

    async def main(clock: virtual_time.Clock | None) -> Trial:
        hit_share: Callable[[], float | None] | None = None
        async with pools.engines(shape) as engines, contextlib.AsyncExitStack() as stack:
            if clock and shape.has_events:  # ZMQ has threads of its own.
                stack.enter_context(clock.waiting_for(os.getpid()))
            if router == OURS:
                ours = pools.router(engines, **_options(targets, speed) | options)
                _, url = await stack.enter_async_context(ours)
            else:
                theirs = await stack.enter_async_context(_peer(engines, router, clock))
                url, hit_share = theirs.url, theirs.hit_share
            endpoint = Endpoint(url, None, "m", "token-ids", timeout_s=3600, names_sessions=True)
            engines.handled_s = 0.0
            before = [engines.counts(role)["local_compute"] for role in shape.roles]
            played = await run(endpoint, _sped_up(workload, speed), None, 1, duration_s / speed)
            outside_s = sum(o.latency_s for o in played.outcomes) - engines.handled_s
            after = [engines.counts(role)["local_compute"] for role in shape.roles]
            total = sum(o.num_input_tokens for o in played.outcomes)
            return Trial(
                _slowed(played, speed),
                hit_share() if hit_share else None,
                outside_s * speed / len(played.outcomes),
                ((after[0] - before[0]) / total, (after[-1] - before[-1]) / total),
            )

    return uvloop.run(main(None)) if wall_speed else virtual_time.run(main)
