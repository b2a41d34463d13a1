"""Plays a workload, in an open loop or a closed one."""

import asyncio
import itertools
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

import uvloop

from kvferry.bench.client import BenchError, Endpoint, connected
from kvferry.bench.summary import Outcome, Run, Summary, Targets
from kvferry.bench.workloads import Session, Turn, Workload, own_blocks

Progress = Callable[[Outcome], None]
_NO_TARGETS = Targets()
_LONE_TRIES = 3
_LONE_STEP = 4


async def run(
    endpoint: Endpoint,
    workload: Workload,
    progress: Progress | None = None,
    nonce: int | None = None,
    duration_s: float = math.inf,
) -> Run:
    """Without a `nonce`, the prompts are new, so that no earlier run has warmed a cache.

    Nothing is sent after `duration_s`. What was sent before is awaited.
    """
    seed = secrets.randbits(63) if nonce is None else nonce
    clock = time.monotonic
    outcomes: list[Outcome] = []
    max_lag_s = 0.0

    async def play(number: int, session: Session) -> None:
        for turn in session.turns:
            if clock() + turn.pause_s > epoch_s + duration_s:
                await asyncio.sleep(epoch_s + duration_s - clock())
                return
            if turn.pause_s:
                await asyncio.sleep(turn.pause_s)
            outcomes.append(await client.send(turn, seed, number, epoch_s))
            if progress:
                progress(outcomes[-1])

    async def keep_playing() -> None:
        for number, session in sessions:
            await play(number, session)

    sessions = enumerate(workload.sessions)
    async with connected(endpoint) as client, asyncio.TaskGroup() as tasks:
        epoch_s = clock()
        if workload.concurrency:
            for _ in range(min(workload.concurrency, len(workload.sessions))):
                tasks.create_task(keep_playing())
        else:
            for number, session in sessions:
                if (wait_s := epoch_s + session.start_s - clock()) > 0:
                    await asyncio.sleep(wait_s)
                max_lag_s = max(max_lag_s, clock() - epoch_s - session.start_s)
                tasks.create_task(play(number, session))
    outcomes.sort(key=lambda outcome: outcome.sent_s)
    model = client.model or ""
    return Run(workload.name, model, workload.concurrency, workload.rate, outcomes, max_lag_s)


async def lone_prefill(endpoint: Endpoint, workload: Workload, targets: Targets) -> Targets:
    """Completes a relative target, by timing cold prompts of the workload's sizes one by one."""
    if targets.ttft_times is None or targets.lone_ttft_s:
        return targets
    sizes = [turn.num_input_tokens for session in workload.sessions for turn in session.turns]
    steps = (max(min(sizes), 256) * _LONE_STEP**power for power in itertools.count())
    lengths = {min(sizes), *itertools.takewhile(lambda n: n < max(sizes), steps), max(sizes)}
    if len(lengths) == 1:
        lengths.add(max(sizes) // 2 or 2)
    points = []
    async with connected(endpoint) as client:
        for length in sorted(lengths):
            turn = Turn(length, 1, own_blocks(0, length))
            tries = [
                await client.send(turn, secrets.randbits(63), 0, 0) for _ in range(_LONE_TRIES)
            ]
            if failed := [outcome.error for outcome in tries if outcome.error]:
                raise BenchError(f"a lone prompt of {length} tokens failed: {failed[0]}")
            times_s = sorted(outcome.ttft_s or 0 for outcome in tries)
            points.append((tries[0].num_input_tokens, times_s[_LONE_TRIES // 2]))
    return replace(targets, lone_ttft_s=points)


def measure(
    endpoint: Endpoint,
    workload: Workload,
    targets: Targets = _NO_TARGETS,
    progress: Progress | None = None,
) -> Summary:
    """One whole run, for callers without an event loop."""
    targets = uvloop.run(lone_prefill(endpoint, workload, targets))
    return uvloop.run(run(endpoint, workload, progress)).summary(targets)
