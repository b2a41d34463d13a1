"""Placement on real vLLM, with two prefill and two decode engines of the demo model."""

import itertools
import json
import statistics
import time
import uuid

import pytest

from tests.support.gateway import CHAT, pin, until
from tests.support.pools import EVENTS
from tests.support.vllm import Spec, running

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive, pytest.mark.timeout(1800)]
FLAGS = (
    "--max-model-len=4096",
    "--enable-prompt-tokens-details",
    f"--kv-events-config={json.dumps(EVENTS)}",
)
NAMES = ("p0", "p1", "d0", "d1")


@pytest.fixture(scope="module")
def engines():
    roles = ("prefill", "prefill", "decode", "decode")
    with running(*(Spec(role=role, flags=FLAGS) for role in roles)) as engines:
        yield engines


async def start(rig, engines, **options):
    await rig.start(probe_timeout=60, **options)
    for name, engine in zip(NAMES, engines, strict=True):
        await rig.admit(name, engine.spec.role, engine.url)
    await rig.all_proved()
    await until(lambda: len(rig.gateway.admission.dispatcher.mirrors) == 4)


async def later_turns_s(rig, headers):
    """Three chats of three turns, interleaved."""
    notes = "The ferry leaves the north pier at seven, and is back by nine. " * 70
    chats = [[{"role": "system", "content": f"{uuid.uuid4()} {notes}"}] for _ in range(3)]
    times_s = []
    for turn, chat in itertools.product(range(3), chats):
        chat.append({"role": "user", "content": f"Question {turn}: when does it leave?"})
        began_s = time.monotonic()
        answer = await rig.post(CHAT, {"messages": chat, "max_tokens": 1}, next(headers))
        times_s += [time.monotonic() - began_s] * (turn > 0)
        chat.append({"role": "assistant", "content": answer.text})
    return statistics.fmean(times_s)


async def test_predicted_hits_agree_with_the_engines(rig, engines):
    await start(rig, engines, local_prefill="never")
    await later_turns_s(rig, itertools.repeat(None))
    metrics = rig.gateway.metrics
    print(f"predicted {metrics.predicted_cached_tokens:.0f}, reported {metrics.cached_tokens}")
    assert metrics.cached_tokens > 0.55 * metrics.prompt_tokens
    assert metrics.predicted_cached_tokens == pytest.approx(metrics.cached_tokens, rel=0.15)
    holders = rig.gateway.admission.dispatcher.scheduler.holders.values()
    assert any(holder.is_exact for holder in holders)


async def test_later_turns_start_faster_than_under_round_robin(rig, engines):
    await start(rig, engines, local_prefill="auto")
    in_turn = itertools.cycle([pin(prefill="p0", decode="d0"), pin(prefill="p1", decode="d1")])
    round_robin_s = await later_turns_s(rig, in_turn)
    ours_s = await later_turns_s(rig, itertools.repeat(None))
    print(f"later turns: {ours_s:.2f} s, and {round_robin_s:.2f} s under round robin")
    assert ours_s < round_robin_s
