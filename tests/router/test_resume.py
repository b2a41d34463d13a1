"""When D dies in mid-stream the answer goes on exactly, or the client is told that it cannot."""

import json

import pytest

from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    CONNECTORS,
    MESSAGES,
    RESPONSES,
    ask,
    dies_after,
    hangs,
    once,
    split,
)

USAGE = {"stream": True, "stream_options": {"include_usage": True}}


async def broken(rig, path, body, script):
    script = once(script)
    for engine in rig.engines[1:]:
        engine.script = script
    return await rig.post(path, body)


def assert_same(answer, expected):
    def finishes(answer):
        choices = [choice for event in answer.events for choice in event["choices"]]
        return [choice["finish_reason"] for choice in choices if choice["finish_reason"]]

    assert answer.is_complete, answer.error
    assert (answer.text, finishes(answer)) == (expected.text, finishes(expected))
    for name in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert answer.events[-1]["usage"][name] == expected.events[-1]["usage"][name]
    assert len({(event["id"], event["created"]) for event in answer.events}) == 1
    assert answer.body.count(b"[DONE]") == 1
    assert answer.body.count(b'"role"') == expected.body.count(b'"role"')


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stop": [" never there"]},
        {"stop": ["語 "]},
        {"temperature": 1, "seed": 7},
        {"frequency_penalty": 1},
        {"max_tokens": None, "max_completion_tokens": 14, "min_tokens": 9},
    ],
    ids=str,
)
async def test_a_break_after_any_event_leaves_the_answer_unchanged(rig, path, fields):
    if path == COMPLETIONS and "max_completion_tokens" in fields:
        fields = {"max_tokens": 14, "min_tokens": 9}
    await rig.pair(num_decodes=2)
    for n in range(1000):  # An answer in which one character spans two tokens.
        body = ask(path, f"{n}", 14, **USAGE) | fields
        if "語" in (await rig.alone(path, body | {"stop": None})).text[8:-8] or "seed" in fields:
            break
    expected = await rig.alone(path, body)
    for num_events in range(len(split(expected.body))):
        assert_same(await broken(rig, path, body, dies_after(num_events)), expected)
    await rig.settled()


@pytest.mark.parametrize("connector", CONNECTORS)
async def test_the_rest_takes_a_fresh_handoff_to_another_engine(rig, connector):
    prefill, *decodes = await rig.pair(connector=connector, num_decodes=2)
    body = ask(CHAT, limit=12, **USAGE)
    assert_same(await broken(rig, CHAT, body, dies_after(6)), await rig.alone(CHAT, body))
    assert len(prefill.legs) == 2
    assert sorted(decode.legs[0].body["max_tokens"] for decode in decodes) == [7, 12]
    assert await rig.metric("kvferry_broken_streams_total", outcome="resumed") == 1


async def test_a_stream_survives_one_break_after_another(rig):
    _, *decodes = await rig.pair(num_decodes=2)
    decodes[0].script = decodes[1].script = dies_after(9)
    body = ask(CHAT, limit=60, **USAGE)
    assert_same(await rig.post(CHAT, body), await rig.alone(CHAT, body))


async def test_a_long_stream_is_resumed_from_its_compressed_log(rig):
    await rig.pair(num_decodes=2)
    body = ask(COMPLETIONS, limit=1200, **USAGE)
    answer = await broken(rig, COMPLETIONS, body, dies_after(1100))
    assert_same(answer, await rig.alone(COMPLETIONS, body))


@pytest.mark.parametrize(
    "last",
    [
        b'data: {"choices":[{"index":0,"delta":{"content":"torn',
        b'data: {"error":{"message":"EngineCore died","code":500}}\n\ndata: [DONE]\n\n',
        b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}\n\ndata: [DONE]\n\n',
        b"",
        None,
    ],
    ids=["torn", "error", "abort", "early end", "stall"],
)
async def test_each_way_of_failing_is_resumed(rig, last):
    async def fails(leg):
        events = split((await leg.serve()).body)[:4]
        return await leg.stream([*events, (lambda: hangs(leg)) if last is None else last])

    await rig.pair(num_decodes=2, stall_timeout=1)
    body = ask(CHAT, **USAGE)
    assert_same(await broken(rig, CHAT, body, fails), await rig.alone(CHAT, body))


async def test_token_ids_are_neither_repeated_nor_lost(rig):
    def ids(answer):
        return [id_ for e in answer.events for id_ in e["choices"][0].get("token_ids") or ()]

    await rig.pair(num_decodes=2)
    body = ask(CHAT, stream=True, return_token_ids=True)
    answer = await broken(rig, CHAT, body, dies_after(4))
    assert answer.is_complete and ids(answer) == ids(await rig.alone(CHAT, body))


async def test_a_chat_on_the_rust_frontend_is_replayed_as_it_takes_no_token_ids(rig):
    for role in ("prefill", "decode", "decode"):
        (await rig.engine(role)).record = {"dialect": {"frontend": "rust"}}
    await rig.start()
    body = ask(CHAT, **USAGE)
    assert_same(await broken(rig, CHAT, body, dies_after(4)), await rig.alone(CHAT, body))
    assert not any("prompt_token_ids" in leg.params for leg in rig.engines[0].legs)


async def test_a_chat_whose_token_ids_are_ignored_is_replayed(rig):
    """As vLLM does when the messages hold an image."""
    engines = [await rig.engine("aggregated") for _ in range(2)]
    await rig.start()
    engines[0].script = engines[1].script = once(dies_after(4))
    body = ask(CHAT, **USAGE)
    assert_same(await rig.post(CHAT, body), await rig.alone(CHAT, body))
    assert await rig.metric("kvferry_retries_total", cause="token_ids_ignored") == 1


async def dies_in_a_tool_call(leg):
    call = {"index": 0, "function": {"name": "sail", "arguments": '{"to'}}
    chunk = {"choices": [{"index": 0, "delta": {"tool_calls": [call]}, "token_ids": [9]}]}
    role = split((await leg.serve()).body)[0]
    return await leg.stream([role, b"data: %b\n\n" % json.dumps(chunk).encode()], then_die=True)


@pytest.mark.parametrize(
    ("path", "fields", "script", "why"),
    [
        (CHAT, {}, dies_in_a_tool_call, "tool call"),
        (CHAT, {"response_format": {"type": "json_object"}}, dies_after(4), "grammar"),
        (COMPLETIONS, {"structured_outputs": {"regex": "a+"}}, dies_after(4), "grammar"),
        (CHAT, {"temperature": 1, "presence_penalty": 1}, dies_after(8), "different text"),
        (CHAT, {"n": 2}, dies_after(4), "one sequence"),
        (MESSAGES, {}, dies_after(5), "only a chat or completion"),
        (RESPONSES, {}, dies_after(5), "only a chat or completion"),
    ],
)
async def test_what_cannot_be_exact_ends_in_an_error_event(rig, path, fields, script, why):
    await rig.pair(num_decodes=2)
    answer = await broken(rig, path, ask(path, stream=True, **fields), script)
    assert why in answer.events[-1]["error"]["message"]
    for ending in (b"[DONE]", b"message_stop", b"response.completed"):
        assert ending not in answer.body
    assert await rig.metric("kvferry_broken_streams_total", outcome="failed") == 1
    await rig.settled()


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_any_api_is_retried_before_its_first_token(rig, path):
    await rig.pair(num_decodes=2)
    body = ask(path, stream=True)
    answer = await broken(rig, path, body, dies_after(2 if path == RESPONSES else 0))
    assert answer.is_complete and answer.text == (await rig.alone(path, body)).text
    assert answer.body.count(b"event: response.created") <= 1


async def test_with_no_engine_left_the_stream_ends_in_an_error(rig):
    _, decode = await rig.pair()

    async def breaks(leg):
        decode.script = dies_after(0)
        return await dies_after(4)(leg)

    answer = await broken(rig, CHAT, ask(CHAT, stream=True), breaks)
    assert answer.text and answer.events[-1]["error"] and b"[DONE]" not in answer.body
