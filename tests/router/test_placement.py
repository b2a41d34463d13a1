"""Placement in the whole router, over HTTP on simulated engines and in virtual time."""

import asyncio
import dataclasses
import random
import statistics
import time

import aiohttp
import pytest

from kvferry.bench import Endpoint, Session, Targets, Turn, Workload, run, workloads
from kvferry.bench.workloads import own_blocks
from kvferry_engines.sim.timing import Timing
from tests.support import pools, virtual_time
from tests.support.gateway import COMPLETIONS, fetch

TIMING = Timing()
SHAPE = pools.Shape(flags=("--max-model-len=200000",))
ONE_PAIR = dataclasses.replace(SHAPE, num_prefills=1, num_decodes=1)


def scene(shape, main, **options):
    """Runs `main(engines, gateway, url)`, and checks that nothing stays reserved."""

    async def whole(_):
        async with (
            pools.engines(shape) as engines,
            pools.router(engines, **options) as (gateway, url),
        ):
            result = await main(engines, gateway, url)
            await asyncio.sleep(5)
            scheduler = gateway.admission.dispatcher.scheduler
            assert gateway.admission.num_active == gateway.admission.num_queued == 0
            assert not any(scheduler.decodes.by_streams.keys)
            assert not any(rank.batches for rank in scheduler.prefills.ladder.items)
            return result

    return virtual_time.run(whole)


def play(url, workload):
    return run(Endpoint(url, None, "m", "token-ids", timeout_s=3600), workload, nonce=1)


def singles(*arrivals, first_block=0):
    """From (seconds, prompt tokens), with nothing shared."""
    turns = (
        (at_s, Turn(n, 16, own_blocks(first_block + i, n))) for i, (at_s, n) in enumerate(arrivals)
    )
    return Workload("singles", [Session(at_s, [turn]) for at_s, turn in turns])


async def train(url):
    sizes = [500, 4000, 1000, 16_000, 2000, 8000] * 3
    await play(url, singles(*((5 * i, n) for i, n in enumerate(sizes)), first_block=10_000))


def test_a_short_prompt_passes_long_ones_and_they_are_still_served():
    async def main(engines, gateway, url):
        await train(url)
        return await play(url, singles((0, 20_000), (0.1, 20_001), (0.2, 20_002), (0.3, 600)))

    *long, short = scene(ONE_PAIR, main, local_prefill="never").outcomes
    assert short.sent_s + short.ttft_s < long[1].sent_s + long[1].ttft_s
    assert [outcome.error for outcome in long] == [None] * 3


def test_a_long_prompt_is_not_starved_by_a_stream_of_short_ones():
    async def main(engines, gateway, url):
        await train(url)
        arrivals = [(0.3 * i, 2000) for i in range(400)]
        return await play(url, singles(*sorted([*arrivals, (3, 60_000)])))

    outcomes = scene(ONE_PAIR, main, local_prefill="never").outcomes
    (long,) = (outcome for outcome in outcomes if outcome.num_input_tokens == 60_000)
    assert long.ttft_s < 6 * TIMING.lone_ttft_s(60_000)


def test_holding_requests_back_does_not_idle_an_engine():
    async def main(engines, gateway, url):
        await train(url)
        return await play(url, singles(*((0.001 * i, 300) for i in range(300))))

    shape = dataclasses.replace(ONE_PAIR, num_decodes=8)
    last_s = max(o.sent_s + o.ttft_s for o in scene(shape, main, local_prefill="never").outcomes)
    in_full_batches_s = 300 * 300 / 8192 * TIMING.prefill_s(8192)
    assert last_s < 1.15 * in_full_batches_s


def test_a_higher_priority_goes_first():
    async def main(engines, gateway, url):
        async def finish_s(number, priority):
            await asyncio.sleep(0.01 * number)
            body = {"prompt": [number + 1] * 10_000, "max_tokens": 1, "priority": priority}
            assert (await fetch(http, "POST", url + COMPLETIONS, body)).status == 200
            return time.monotonic()

        await train(url)
        async with aiohttp.ClientSession() as http:
            return await asyncio.gather(*map(finish_s, range(5), [0, 0, 0, 0, -1], strict=True))

    times_s = scene(ONE_PAIR, main, local_prefill="never")
    assert sorted(times_s).index(times_s[-1]) == 1


def conversations(count, num_turns=5, seed=0):
    rng = random.Random(seed)
    return Workload(
        "conversations",
        [
            Session(
                2.0 * number,
                [
                    Turn(12_000 + 700 * turn, 40, own_blocks(number, 20_000), rng.uniform(1, 9))
                    for turn in range(num_turns)
                ],
            )
            for number in range(count)
        ],
    )


@pytest.mark.parametrize("is_mute", [False, True], ids=["with metrics", "publishing nothing"])
@pytest.mark.parametrize("local_prefill", ["auto", "never"])
def test_later_turns_go_where_their_prefix_is(is_mute, local_prefill):
    async def main(engines, gateway, url):
        await play(url, conversations(12))
        return [engines.counts(role)["local_compute"] for role in ("prefill", "decode")]

    shape = dataclasses.replace(SHAPE, num_prefills=4, num_decodes=4, is_mute=is_mute)
    on_p, on_d = scene(shape, main, local_prefill=local_prefill, tpot_slo=0.1)
    assert on_p + on_d < 1.25 * 12 * (12_000 + 4 * 700)
    assert on_d > 12 * 700 if local_prefill == "auto" else on_d < 100


def test_streams_that_share_a_prefix_need_room_for_it_once():
    async def main(engines, gateway, url):
        await train(url)
        turns = [Turn(20_000, 300 + 37 * n, [*range(36), *own_blocks(n, 2000)]) for n in range(60)]
        playing = asyncio.create_task(play(url, Workload("", [Session(0, [t]) for t in turns])))
        await asyncio.sleep(45)  # The first streams have ended.
        counts = engines.ranks["decode"][0].num_running, gateway.admission.num_queued
        await playing
        return counts

    shape = dataclasses.replace(ONE_PAIR, cache_tokens=45_000)
    num_running, num_queued = scene(shape, main, local_prefill="never", queue_timeout=600)
    assert num_queued > 10 and num_running >= 10


def test_a_cold_prompt_evicts_the_stalest_prefix_in_the_pool():
    async def main(engines, gateway, url):
        await train(url)
        live, dead, new = (own_blocks(n, 30_000) for n in range(3))
        # The short prompt leaves the rank of the live conversation idle for the longest.
        steps = (dead, 30_000), (live, 30_000), (dead, 1500), (new, 30_000), (live, 30_000)
        turns = [Turn(num_tokens, 1, blocks, 1.0) for blocks, num_tokens in steps]
        return await play(url, Workload("", [Session(0, turns)]))

    shape = dataclasses.replace(SHAPE, cache_tokens=40_000)
    assert scene(shape, main, local_prefill="never").outcomes[-1].ttft_s < 1


def test_a_full_decode_pool_spends_no_time_on_what_prefill_holds():
    async def main(engines, gateway, url):
        turns = (
            [Turn(12_000 + 700 * turn, 200, own_blocks(n, 30_000), 0.1) for turn in range(10)]
            for n in range(6)
        )
        await play(url, Workload("", [Session(0, each) for each in turns]))
        return engines.counts("decode")["local_compute"]

    shape = dataclasses.replace(SHAPE, num_decodes=1, cache_tokens=80_000)
    assert scene(shape, main, tpot_slo=0.1) < 0.2 * 6 * 9 * 700


def test_prefill_on_decode_keeps_to_a_small_batch_budget():
    async def main(engines, gateway, url):
        for engine in gateway.fleet.engines.values():
            if engine.record.role == "decode":
                engine.record = engine.record.model_copy(update={"max_batched_tokens": 120})
        return await play(url, conversations(12))

    flags = ("--max-num-batched-tokens=120", "--max-num-seqs=64")
    played = scene(dataclasses.replace(SHAPE, decode_flags=flags), main, tpot_slo=0.05)
    assert played.summary(Targets(tpot_s=0.05)).good_share >= 0.95


@pytest.mark.parametrize("has_events", [False, True], ids=["by inference", "by KV events"])
def test_predicted_hits_follow_evictions(has_events):
    async def main(engines, gateway, url):
        await play(url, conversations(30, seed=1))
        return gateway.metrics.predicted_cached_tokens, gateway.metrics.cached_tokens

    shape = dataclasses.replace(SHAPE, cache_tokens=70_000, has_events=has_events)
    predicted, reported = scene(shape, main, local_prefill="never")
    assert 0 < reported < 0.95 * 30 * 4 * 12_000, "the scene must evict"
    assert predicted == pytest.approx(reported, rel=0.05)


@pytest.mark.parametrize("num_dropped", [0, 3], ids=["whole", "with a gap"])
async def test_kv_events_reveal_evictions_that_the_router_did_not_cause(num_dropped):
    shape = dataclasses.replace(
        ONE_PAIR, cache_tokens=20_000, has_events=True, timing={"speed": float("inf")}
    )
    async with (
        pools.engines(shape) as engines,
        pools.router(engines, local_prefill="never") as (gateway, url),
        aiohttp.ClientSession() as http,
    ):

        async def send(to, token, num_tokens):
            body = {"prompt": [token] * num_tokens, "max_tokens": 1}
            assert (await fetch(http, "POST", to + COMPLETIONS, body)).status == 200
            await asyncio.sleep(0.3)

        await asyncio.sleep(0.3)
        await send(url, 11, 8000)
        engines.ranks["prefill"][0].publisher.num_to_drop = num_dropped
        await send(engines.urls["prefill"][0], 12, 16_000)
        for token in range(13, 17):
            await send(engines.urls["prefill"][0], token, 256)
        await send(url, 11, 8000)
        metrics = gateway.metrics
        assert 0 < metrics.cached_tokens < 4000
        assert metrics.predicted_cached_tokens == pytest.approx(metrics.cached_tokens, abs=300)


def test_at_twice_the_capacity_goodput_holds_and_the_rest_is_refused_at_once():
    capacity = 2 / TIMING.prefill_s(4000)
    workload, targets = workloads.uniform(600, 4000, 16), Targets(3.0)

    def summary(load):
        async def main(engines, gateway, url):
            return await play(url, workload.at_rate(load * capacity))

        return scene(SHAPE, main, ttft_slo=3.0, local_prefill="never").summary(targets)

    peak, twice = summary(0.9), summary(2)
    assert peak.meets_targets and not peak.num_rejected
    assert twice.good_requests_per_s > 0.9 * peak.good_requests_per_s
    assert twice.num_rejected > 200 and twice.rejection_s.p50 < 0.1


def test_in_overload_a_prompt_that_others_would_keep_overtaking_is_refused_at_once():
    async def main(engines, gateway, url):
        await train(url)
        rng = random.Random(0)
        return await play(url, singles(*((0.4 * i, rng.randint(1, 24) * 1000) for i in range(600))))

    outcomes = scene(SHAPE, main, ttft_slo="3x", local_prefill="never").outcomes[200:]
    waits_s = [o.latency_s for o in outcomes if o.status == 429]
    assert len(waits_s) > 100 and statistics.quantiles(waits_s)[2] < 0.1


def test_without_a_target_nothing_is_refused():
    async def main(engines, gateway, url):
        return await play(url, workloads.uniform(200, 4000, 16).at_rate(20))

    assert {outcome.status for outcome in scene(SHAPE, main).outcomes} == {200}


def test_clients_that_leave_while_they_wait_hold_nothing():
    async def main(engines, gateway, url):
        await train(url)
        playing = asyncio.create_task(play(url, singles(*((0.01 * i, 9000) for i in range(20)))))
        await asyncio.sleep(2)
        num_queued = gateway.admission.num_queued
        playing.cancel()
        await asyncio.wait([playing])
        return num_queued

    assert scene(ONE_PAIR, main, local_prefill="never") > 10


def test_decode_ranks_share_the_streams():
    async def main(engines, gateway, url):
        await play(url, workloads.uniform(120, 1000, 200).at_rate(6))
        return [rank.counts["generated"] for rank in engines.ranks["decode"]]

    shape = dataclasses.replace(SHAPE, decode_flags=("--data-parallel-size=2",))
    generated = scene(shape, main, local_prefill="never")
    assert max(generated) < 1.2 * statistics.fmean(generated)
