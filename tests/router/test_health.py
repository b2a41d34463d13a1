"""Whose failure it is decides what the router does, and each number has one owner."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    answers,
    ask,
    hangs,
    once,
    split,
    until,
)


async def pair_states(rig):
    pairs = (await rig.control("GET", "/pairs")).json
    return {(pair["prefill"], pair["decode"]): pair["state"] for pair in pairs}


async def test_health_broken_pair(rig):
    bad, _, decode = [await rig.engine(role) for role in ("prefill", "prefill", "decode")]
    await rig.start()
    decode.faults.broken_links = [bad.side_port]

    async def is_avoided():
        assert (await rig.post(CHAT, ask(CHAT, f"{random.random()}"))).is_complete
        return (await pair_states(rig)).get(("p0", "d0")) == "avoided"

    await until(is_avoided)
    assert await rig.metric("kvferry_pair_healthy", prefill="p0", decode="d0") == 0
    assert [engine.seen.state for engine in rig.engines] == ["ready"] * 3
    bad.legs.clear()
    for n in range(10):
        assert (await rig.post(CHAT, ask(CHAT, f"{n}"))).headers["x-kvferry-prefill"] == "p1"
    assert not bad.legs
    decode.faults.broken_links = []

    async def is_used_again():
        answer = await rig.post(CHAT, ask(CHAT, f"{random.random()}"))
        return answer.headers["x-kvferry-prefill"] == "p0"

    await until(is_used_again)
    assert (await pair_states(rig))["p0", "d0"] == "healthy"


async def test_health_broken_pair_is_not_ready_before_a_real_handoff(rig):
    prefill, decode = await rig.engine("prefill"), await rig.engine("decode")
    decode.faults.broken_links = [prefill.side_port]
    await rig.start(registers=False, prefill=[prefill.url], decode=[decode.url])
    await until(lambda: len(decode.trials) > 1)
    ready = await rig.get("/ready")
    assert ready.status == 503 and "a handoff from" in ready.json["reason"]
    assert (await rig.get("/health")).status == 200
    decode.faults.broken_links = []
    await until(lambda: rig.gateway.why_not_ready() is None)


async def test_a_decode_engine_that_ignores_handoffs_is_not_ready(rig):
    prefill, plain = await rig.engine("prefill"), await rig.engine("aggregated")
    await rig.start(registers=False, prefill=[prefill.url], decode=[plain.url])
    await until(lambda: "without a transfer" in rig.gateway.why_not_ready())


async def test_an_engine_that_wants_a_key_says_so(rig):
    engine = await rig.engine("aggregated", "--api-key=k")
    await rig.start(registers=False, aggregated=[engine.url])
    await until(lambda: "KVFERRY_ENGINE_API_KEY" in rig.gateway.why_not_ready())


async def test_health_client_errors(rig):
    prefill, decode = await rig.pair("--max-model-len=512")
    body = ask(COMPLETIONS, [7] * 600, 1)
    expected = (await prefill.post(COMPLETIONS, body)).body
    prefill.legs.clear()
    for _ in range(30):
        answer = await rig.post(COMPLETIONS, body)
        assert (answer.status, answer.body) == (400, expected)
    assert len(prefill.legs) == 30 and not decode.legs
    assert prefill.seen.state == decode.seen.state == "ready"
    assert (await rig.post(CHAT, ask(CHAT))).is_complete


async def test_a_request_that_fails_on_every_engine_takes_none_out(rig):
    async def fails_on_poison(leg):
        return await answers(500)(leg) if b"poison" in leg.raw else None

    _, *decodes = await rig.pair(num_decodes=2)
    decodes[0].script = decodes[1].script = fails_on_poison
    for _ in range(10):
        assert (await rig.post(CHAT, ask(CHAT, "poison"))).status == 500
    assert set((await pair_states(rig)).values()) == {"healthy"}
    assert (await rig.post(CHAT, ask(CHAT))).is_complete


async def test_health_stale_connection(rig):
    """The case at a twentieth of its times, with the router's idle limit above the engine's."""
    prefill = await rig.engine("prefill", env={"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": 0.05})
    await rig.engine("decode")
    await rig.start()
    gaps = random.Random(0)
    for _ in range(100):
        assert (await rig.post(COMPLETIONS, ask(COMPLETIONS, limit=1))).is_complete
        await asyncio.sleep(gaps.uniform(0.04, 0.055))
    assert prefill.seen.state == "ready"


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_health_stale_connection_reset_under_a_leg(rig, role):
    async def resets(leg):
        leg.request.transport.abort()
        await hangs(leg)

    prefill, decode = await rig.pair(retries=0, engine_keep_alive=60, probe_interval=60)
    assert (await rig.post(CHAT, ask(CHAT))).is_complete
    (prefill if role == "prefill" else decode).script = once(resets)
    assert (await rig.post(CHAT, ask(CHAT, "again"))).is_complete
    assert await rig.metric("kvferry_retries_total", cause="stale_connection") == 1
    assert len({leg.params["remote_request_id"] for leg in decode.legs}) == len(decode.legs)


async def test_health_slow_probe(rig):
    _, decode = await rig.pair(probe_interval=0.05, probe_timeout=0.5, probe_failures=2)
    decode.faults.stalled = True
    running = asyncio.create_task(rig.post(CHAT, ask(CHAT)))
    await until(lambda: decode.legs)
    decode.faults.health_delay_s = 8
    await until(lambda: decode.seen.state == "down")
    refused = await rig.post(CHAT, ask(CHAT))
    assert (refused.status, refused.error["code"]) == (503, "no_route")
    assert "d0" in refused.error["message"] and refused.headers["Retry-After"]
    decode.faults.stalled = False
    assert (await running).is_complete
    decode.faults.health_delay_s = 0
    await rig.ready()


async def test_a_hung_engine_that_passes_its_health_check_is_taken_out(rig):
    _, decode = await rig.pair(probe_interval=0.05, probe_timeout=0.5)
    decode.faults.stalled = True
    _, writer = await rig.connect(CHAT, ask(CHAT))
    await until(lambda: decode.seen.state != "ready")
    writer.close()


@pytest.mark.parametrize(
    ("role", "option", "stream"),
    [
        ("prefill", "prefill_timeout", False),
        ("decode", "first_token_timeout", True),
        ("decode", "reply_timeout", False),
    ],
)
async def test_a_silent_leg_is_given_up_and_tried_elsewhere(rig, role, option, stream):
    engines = [await rig.engine(role) for role in ("prefill", "decode") * 2]
    await rig.start(**{option: 1})
    script = once(hangs)
    for engine in engines:
        engine.script = script if engine.role == role else None
    assert (await rig.post(CHAT, ask(CHAT, stream=stream))).is_complete
    assert await rig.metric("kvferry_retries_total", cause="timeout") == 1


async def test_a_busy_engine_is_passed_over(rig):
    _, *decodes = await rig.pair(num_decodes=2)
    decodes[0].script = answers(503)
    for n in range(6):
        assert (await rig.post(CHAT, ask(CHAT, f"{n}"))).is_complete
    assert decodes[0].legs and decodes[0].seen.state == "ready"


async def test_a_full_queue_answers_429(rig):
    _, decode = await rig.pair(max_active=1, max_queue=2)
    decode.faults.stalled = True
    admitted = [asyncio.create_task(rig.post(CHAT, ask(CHAT))) for _ in range(3)]
    await until(lambda: rig.gateway.admission.num_queued == 2)
    refused = await rig.post(MESSAGES, ask(MESSAGES))
    assert (refused.status, refused.error["type"]) == (429, "rate_limit_error")
    assert int(refused.headers["Retry-After"]) >= 1
    decode.faults.stalled = False
    assert all(answer.is_complete for answer in await asyncio.gather(*admitted))
    await rig.settled()


async def test_the_wait_in_the_queue_has_a_deadline(rig):
    _, decode = await rig.pair(max_active=1, queue_timeout=0.2)
    decode.script = hangs
    _, writer = await rig.connect(CHAT, ask(CHAT))
    await until(lambda: decode.legs)
    assert (await rig.post(CHAT, ask(CHAT))).status == 429
    writer.close()


async def test_count_leak(rig):
    _, *decodes = await rig.pair(num_decodes=2)
    for decode in decodes:
        decode.faults.stalled = True
    connections = [await rig.connect(CHAT, ask(CHAT, f"{n}")) for n in range(40)]
    await until(lambda: sum(len(decode.legs) for decode in decodes) == 40)
    for _, writer in connections:
        writer.transport.abort()
    await rig.settled()
    await decodes[1].kill()
    for decode in decodes:
        decode.faults.stalled, decode.script, decode.legs = False, hangs, []
    await decodes[1].start()
    decodes[1].register()
    await rig.ready()
    connections = [await rig.connect(CHAT, ask(CHAT, f"long {n}")) for n in range(10)]
    await until(lambda: sum(len(decode.legs) for decode in decodes) == 10)
    assert 4 <= len(decodes[0].legs) <= 6
    for _, writer in connections:
        writer.close()


async def test_count_double_release(rig):
    prefill, decode = await rig.pair()
    may_finish = asyncio.Event()

    async def waits(leg):
        await may_finish.wait()

    async def fails_and_breaks_prefill(leg):
        await leg.serve()
        prefill.script = fails_and_then_hangs
        return await answers(500)(leg)

    async def fails_and_then_hangs(leg):
        prefill.script = hangs
        return await answers(500)(leg)

    decode.script = waits
    running = [asyncio.create_task(rig.post(CHAT, ask(CHAT))) for _ in range(2)]
    await until(lambda: len(decode.legs) == 2)
    decode.script = fails_and_breaks_prefill
    _, writer = await rig.connect(CHAT, ask(CHAT))
    await until(lambda: len(prefill.legs) == 5)
    writer.close()
    await until(lambda: rig.gateway.admission.num_active == 2 and decode.seen.load == 2)
    assert prefill.seen.load >= 0
    may_finish.set()
    await asyncio.gather(*running)
    await rig.settled()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_count_cached_tokens(rig, path, stream):
    """Ascend's D reports all but one token of the prompt as cached."""
    prefill, _ = await rig.pair("--enable-prompt-tokens-details", connector="mooncake")
    text = "four" * 155
    await prefill.post(path, ask(path, text[: 4 * 50], 1))
    extra = {"stream_options": {"include_usage": True}} if stream and path == CHAT else {}
    answer = await rig.post(path, ask(path, text, 20, stream=stream, **extra))
    usage = [event["usage"] for event in answer.events if event.get("usage")][-1]
    if path == CHAT:
        counts = {"prompt_tokens": 160, "completion_tokens": 20, "total_tokens": 180}
        assert usage == counts | {"prompt_tokens_details": {"cached_tokens": 48}}
    else:
        assert usage == {"input_tokens": 112, "output_tokens": 20, "cache_read_input_tokens": 48}
    assert await rig.metric("kvferry_prompt_tokens_total") == 160
    assert await rig.metric("kvferry_cached_tokens_total") == 48


async def test_metrics_say_where_the_time_went(rig):
    async def is_slow(leg):
        await asyncio.sleep(0.3)
        return web.json_response((await leg.serve()).json)

    async def pauses(leg):
        first, *rest = split((await leg.serve()).body)
        return await leg.stream([first, lambda: asyncio.sleep(0.2), b"".join(rest)])

    prefill, decode = await rig.pair()
    prefill.script, decode.script = is_slow, pauses
    assert (await rig.post(CHAT, ask(CHAT, stream=True))).is_complete
    names = ("queue", "prefill", "handoff", "stream", "first_token", "inter_token", "request")
    counts = [await rig.metric(f"kvferry_{name}_seconds_count") for name in names]
    took_s = {name: await rig.metric(f"kvferry_{name}_seconds_sum") for name in names}
    assert counts == [1] * len(names) and took_s["prefill"] >= 0.29
    before_first_s = took_s["queue"] + took_s["prefill"] + took_s["handoff"]
    assert took_s["first_token"] == pytest.approx(before_first_s)
    assert took_s["request"] == pytest.approx(before_first_s + took_s["stream"])


async def test_logs_hold_no_prompt_and_no_key(rig, caplog):
    async def quotes_the_request(leg):
        return web.json_response({"error": {"message": json.dumps(leg.body)}}, status=500)

    caplog.set_level("DEBUG")
    prefill, _ = await rig.pair(api_key="secret-key", engine_api_key="secret-too")
    prefill.script = quotes_the_request
    key = {"x-api-key": "secret-key"}
    await rig.post(CHAT, ask(CHAT, "secret prompt"), key)
    await rig.post(CHAT, b'{"secret prompt', key)
    await rig.post(CHAT, ask(CHAT), {"x-api-key": "secret but wrong"})
    reader, writer = await rig.connect(CHAT, {}, headers="secret header\r\n")
    await reader.read()
    writer.close()
    assert "p0 answered 500" in caplog.text and "secret" not in caplog.text
