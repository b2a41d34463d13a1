"""Canaries on simulated engines. Their long stretches run in virtual time."""

import asyncio
import itertools
import random
import time

import pytest

from kvferry_router.core.verdicts import Answer, Noise, is_guilty
from tests.support import pools, virtual_time
from tests.support.gateway import COMPLETIONS, ask, metric_in, pin, until

QUICK = {"canary_interval": 0.02}
SHORT = "--max-model-len=2048"
PROMPT = "A prompt of several blocks, which a decode engine will keep. " * 20


async def pair_states(rig):
    pairs = (await rig.control("GET", "/pairs")).json
    return {(pair["prefill"], pair["decode"]): pair["state"] for pair in pairs}


async def quarantined(rig):
    return {pair for pair, state in (await pair_states(rig)).items() if state == "quarantined"}


async def test_one_bad_pair_in_four_is_quarantined_and_returns_once_mended(rig):
    roles = ("prefill", "prefill", "decode", "decode")
    _, p1, d0, _ = [await rig.engine(role, SHORT) for role in roles]
    d0.faults.scrambled_links = [p1.side_port]
    await rig.start(**QUICK)
    await until(lambda: quarantined(rig))
    assert await quarantined(rig) == {("p1", "d0")}
    assert await rig.metric("kvferry_pair_quarantined") == 1
    for number in range(24):
        body = ask(COMPLETIONS, f"{number} {PROMPT}")
        assert (await rig.post(COMPLETIONS, body)).text == (await rig.alone(COMPLETIONS, body)).text

    async def is_mended():
        return not await quarantined(rig)

    await asyncio.sleep(0.5)  # Retries fail, and the router's trials do not lift it.
    assert not await is_mended()
    d0.faults.scrambled_links = []
    await until(is_mended)
    assert await rig.metric("kvferry_quarantines_total") == 1


@pytest.mark.parametrize("salt", [{}, {"cache_salt": "tenant"}], ids=["plain", "salted"])
async def test_what_a_bad_pair_left_in_the_cache_is_never_used_again(rig, salt):
    p0, _, d0 = [await rig.engine(role, SHORT) for role in ("prefill", "prefill", "decode")]
    d0.faults.scrambled_links = [p0.side_port]
    body = ask(COMPLETIONS, PROMPT, **salt)
    right = (await rig.alone(COMPLETIONS, body)).text
    await rig.start()
    assert (await rig.post(COMPLETIONS, body, pin(prefill="p0", decode="d0"))).text != right
    assert (await rig.post(COMPLETIONS, body, pin(prefill="p1", decode="d0"))).text != right
    await rig.stop()

    # A router that knows nothing of the past does not trust the cache either.
    await rig.start(canary_interval=1000)
    assert (await rig.post(COMPLETIONS, body, pin(prefill="p1", decode="d0"))).text == right
    await rig.stop()

    await rig.start(**QUICK)
    assert (await rig.post(COMPLETIONS, body, pin(prefill="p0", decode="d0"))).text != right
    await until(lambda: quarantined(rig))
    # An operator's test of the quarantined pair leaves nothing behind for clients.
    assert (await rig.post(COMPLETIONS, body, pin(prefill="p0", decode="d0"))).text != right
    assert (await rig.post(COMPLETIONS, body)).text == right


async def test_tenants_stay_apart_under_the_routers_salt(rig):
    _, decode = await rig.pair()
    decode.seen.cache_salt = "after-a-quarantine"
    for salt in ({}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}):
        await rig.post(COMPLETIONS, ask(COMPLETIONS, **salt))
    none, a, b, again = (leg.body["cache_salt"] for leg in decode.legs)
    assert len({none, a, b, "a", "b"}) == 5 and a == again


async def test_with_no_good_pair_left_clients_get_a_503(rig):
    prefill, decode = await rig.pair(SHORT, **QUICK)
    held = asyncio.Event()

    async def wait(leg):
        await held.wait()

    prefill.script = wait
    under_way = asyncio.create_task(rig.post(COMPLETIONS, ask(COMPLETIONS, PROMPT)))
    await until(lambda: prefill.legs)
    decode.faults.scrambled_links = [prefill.side_port]
    await until(lambda: quarantined(rig))
    held.set()
    later = await rig.post(COMPLETIONS, ask(COMPLETIONS, PROMPT))
    assert (await under_way).status == later.status == (await rig.get("/ready")).status == 503
    assert "canaries" in later.error["message"]


async def test_a_model_that_never_finds_the_needle_is_not_blamed_on_the_transfer(rig):
    _, decode = await rig.pair(SHORT, **QUICK)
    decode.faults.forgets = 1

    async def has_asked_often():
        return await rig.metric("kvferry_canaries_total", outcome="beyond_model") >= 20

    await until(has_asked_often)
    assert await rig.metric("kvferry_quarantines_total") == 0


async def test_only_a_miss_goes_to_decode_alone(rig):
    _, decode = await rig.pair(SHORT, **QUICK)
    await until(lambda: len(decode.trials) > 10)
    assert all(leg.params for leg in decode.trials)


@pytest.mark.parametrize("forgets", [0.02, 0.1, 0.25])
def test_chance_does_not_convict_and_a_bad_transfer_does(forgets):
    rng, noise = random.Random(0), Noise()

    def examine(chance_of_miss):
        answers, verdict = [], None
        while verdict is None:
            missed, missed_alone = rng.random() < chance_of_miss, rng.random() < forgets
            wrong = Answer.BEYOND_MODEL if missed_alone else Answer.WRONG
            answers.append(wrong if missed else Answer.RIGHT)
            verdict = is_guilty(answers, noise.lead_to_convict)
        if not verdict:
            noise.add(answers)
        return verdict

    assert not any(examine(forgets) for _ in range(20_000))
    assert sum(examine(1) for _ in range(100)) > 60


def watch(shape, forgets, is_done, **options):
    """Runs a router without clients. Returns its last metrics, the time, and the worst age."""

    async def main(_):
        async with (
            pools.engines(shape, forgets) as engines,
            pools.router(engines, **options) as (gateway, _),
        ):
            began_s, ages_s = time.monotonic(), []
            for _ in itertools.takewhile(lambda _: not is_done(gateway.metrics), itertools.count()):
                await asyncio.sleep(20)
                ages_s.append(gateway.metrics.gauges["canary_age_seconds"][1]())
            return gateway.metrics.render().decode(), time.monotonic() - began_s, max(ages_s)

    return virtual_time.run(main)


def test_a_thousand_canaries_with_sampling_noise_quarantine_nothing():
    shape = pools.Shape(flags=("--max-model-len=1024",))
    page, _, _ = watch(shape, 0.08, lambda m: sum(m.canaries.values()) > 1000, canary_interval=1)
    assert metric_in(page, "kvferry_canaries_total", outcome="wrong") > 30
    assert metric_in(page, "kvferry_canaries_total", outcome="failed") == 0
    assert metric_in(page, "kvferry_quarantines_total") == 0


@pytest.mark.parametrize(("num_prefills", "num_decodes"), [(1, 1), (2, 8), (4, 2)])
def test_by_default_they_cost_under_a_hundredth_and_reach_every_rank(num_prefills, num_decodes):
    shape = pools.Shape(num_prefills, num_decodes, flags=("--data-parallel-size=2",))
    page, taken_s, age_s = watch(
        shape, 0, lambda m: m.canaries[Answer.RIGHT] > 40, canary_interval=None
    )
    share = metric_in(page, "kvferry_canary_prefill_seconds_total") / taken_s / (2 * num_prefills)
    assert 0.001 < share < 0.01
    assert age_s < 15 * 60
