"""Canaries with the demo model on real vLLM, where stock NIXL brings wrong rows under a 200."""

import pytest

from tests.support import faults
from tests.support.gateway import COMPLETIONS, ask, pin, until
from tests.support.vllm import Spec, running

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive, pytest.mark.timeout(1800)]
FLAGS = ("--max-model-len=1024", "--max-num-batched-tokens=128", *faults.FLAGS)
BODY = ask(COMPLETIONS, "The ferry to the island leaves at seven, from the north pier. " * 8, 16)
BODY |= {"temperature": 0}


@pytest.fixture(scope="module")
def engines():
    roles = ("prefill", "prefill", "decode")
    with running(*(Spec(role=role, flags=FLAGS, env=faults.ENV) for role in roles)) as engines:
        yield engines


@pytest.fixture
async def router(rig, engines):
    await rig.start(canary_interval=0.5, probe_timeout=60)
    for name, engine in zip(("good", "bad", "d"), engines, strict=True):
        await rig.admit(name, engine.spec.role, engine.url, max_batched_tokens=128)
    await rig.all_proved()
    return rig


async def test_a_hundred_canaries_on_healthy_pairs_quarantine_nothing(router):
    metrics = router.gateway.metrics
    await until(lambda: sum(metrics.canaries.values()) >= 100, timeout_s=1200)
    print(metrics.canaries)
    assert metrics.canaries["right"] > 50
    assert metrics.quarantines == metrics.canaries["failed"] == 0


async def test_a_scrambled_pair_is_caught_and_its_prompt_is_then_answered_right(router, engines):
    right = engines[0].http.post(COMPLETIONS, json=BODY).json()["choices"][0]["text"]
    faults.call(engines[1], "scramble_after_each_step")
    assert (await router.post(COMPLETIONS, BODY, pin(prefill="bad", decode="d"))).text != right
    assert (await router.post(COMPLETIONS, BODY, pin(prefill="good", decode="d"))).text != right

    await until(lambda: router.gateway.metrics.quarantines, timeout_s=600)
    pairs = (await router.control("GET", "/pairs")).json
    assert {p["prefill"]: p["state"] for p in pairs} == {"good": "healthy", "bad": "quarantined"}
    for _ in range(3):
        assert (await router.post(COMPLETIONS, BODY)).text == right
