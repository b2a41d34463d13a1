"""Engines are killed, stalled and restarted while clients come and go.

The seed fixes the requests and the order of the faults. Their timing is the machine's.
"""

import asyncio
import itertools
import random
from collections import Counter

import pytest

from tests.support.gateway import APIS, CHAT, COMPLETIONS, CONNECTORS, ask

NUM_CLIENTS = 32
NUM_PROMPTS = 400
REQUESTS_PER_FAULT = 100
HANG_S = 90


class Chaos:
    def __init__(self, rig, seed, num_requests):
        self.rig, self.dice = rig, random.Random(seed)
        self.outcomes, self.faults, self.errors = Counter(), Counter(), Counter()
        self.num_stale_reads = 0
        self.plan = [self._request(self.dice) for _ in range(num_requests)]
        self.expected = {}

    @staticmethod
    def _request(dice):
        # Prompts recur, so a wrong cache that stayed on an engine would show again.
        number = dice.randrange(NUM_PROMPTS)
        path = dice.choice([*APIS, CHAT, CHAT, COMPLETIONS])
        leaves_after_s = dice.uniform(0, 0.15) if dice.random() < 0.1 else None
        return path, number, dice.random() < 0.7, leaves_after_s

    @staticmethod
    def _body(path, number):
        return ask(path, f"{number} " * (1 + number % 60), 2 + number % 31)

    async def run(self):
        for path, number in {request[:2] for request in self.plan}:
            answer = await self.rig.alone(path, self._body(path, number))
            self.expected[path, number] = answer.text
        requests = iter(self.plan)

        async def client():
            for request in requests:
                self.outcomes[await self._send(*request)] += 1

        await asyncio.gather(self._break_things(), *(client() for _ in range(NUM_CLIENTS)))

    async def _send(self, path, number, stream, leaves_after_s):
        body = self._body(path, number) | {"stream": stream}
        try:
            answer = await asyncio.wait_for(self.rig.post(path, body), leaves_after_s or HANG_S)
        except TimeoutError:
            return "left" if leaves_after_s else "hung"
        return self._judge(path, answer, self.expected[path, number])

    def _judge(self, path, answer, expected):
        if answer.is_complete:
            return "right" if answer.text == expected else "wrong"
        if not (answer.error and expected.startswith(answer.text)):
            return "wrong"
        # These APIs give no token ids, so a stream lives and dies with its engine.
        if path not in (CHAT, COMPLETIONS) and "continued exactly" in answer.error["message"]:
            return "lost its engine"
        self.errors[answer.error["message"]] += 1
        return "failed"

    async def _until_sent(self, count):
        while self.outcomes.total() < min(count, len(self.plan)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _break_things(self):
        """One engine at a time is out, so that every request has a healthy route."""
        for turn in itertools.count(1):
            await self._until_sent(turn * REQUESTS_PER_FAULT)
            if self.outcomes.total() == len(self.plan):
                return
            engine, fault = self.dice.choice(self.rig.engines), self.dice.choice(["kill", "stall"])
            duration_s = self.dice.choice([0.05, 0.3, 1.5])
            self.faults[fault] += 1
            if fault == "stall":
                engine.faults.stalled = True
                await asyncio.sleep(duration_s)
                engine.faults.stalled = False
            else:
                self.num_stale_reads += await engine.count("stale_reads")
                await engine.kill()
                await asyncio.sleep(duration_s)
                await engine.start()
                engine.register()
            await self.rig.ready()


def long_run(connector, num_requests):
    marks = pytest.mark.exhaustive, pytest.mark.timeout(3600)
    return pytest.param(connector, num_requests, marks=marks)


@pytest.mark.parametrize(
    ("connector", "num_requests"),
    [("nixl", 1200), long_run("kvferry", 20_000), *(long_run(name, 3000) for name in CONNECTORS)],
)
async def test_chaos(rig, connector, num_requests):
    env = {"KVFERRY_SIM_SPEED": 8, "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": 12}
    for role in ("prefill", "decode") * 3:
        leases = {"kv_lease_duration": 12, "defer_timeout": 12}
        await rig.engine(role, "-dp=2", connector=connector, env=env, **leases)
    deadlines = dict.fromkeys(("prefill", "first_token", "stall", "reply"), 1.2)
    await rig.start(lease=12, **{f"{name}_timeout": s for name, s in deadlines.items()})
    chaos = Chaos(rig, 4, num_requests)
    await chaos.run()
    outcomes = chaos.outcomes
    resumed = await rig.metric("kvferry_broken_streams_total", outcome="resumed")
    retries = await rig.metric("kvferry_retries_total")
    print(f"\n{outcomes}\n{chaos.faults}; {retries:g} retries, {resumed:g} resumed\n{chaos.errors}")
    assert outcomes["wrong"] == outcomes["hung"] == 0
    assert outcomes["right"] >= 0.999 * (outcomes["right"] + outcomes["failed"])
    assert outcomes["left"] and retries and chaos.faults.total() > 1
    await rig.settled()
    given = Counter(
        leg.params.get("transfer_id") or leg.params["remote_request_id"]
        for engine in rig.engines
        for leg in engine.legs
        if engine.role == "decode" and leg.params
    )
    assert max(given.values()) == 1
    stale_reads = [await engine.count("stale_reads") for engine in rig.engines]
    assert chaos.num_stale_reads + sum(stale_reads) == 0
