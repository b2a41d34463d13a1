"""The router is a courier: what one engine would serve, the pair serves, with the same answer."""

import asyncio
import base64
import json
import random

import pytest
from aiohttp import web

from tests.support.gateway import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, ask, split


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
async def test_each_api_gives_one_engines_answer_by_a_handoff(rig, path, stream):
    prefill, decode = await rig.pair()
    fetched = await prefill.count("fetched")
    answer = await rig.post(path, ask(path, stream=stream))
    assert answer.is_complete
    assert answer.text == (await rig.alone(path, ask(path))).text != ""
    assert await prefill.count("fetched") == fetched + 1
    assert decode.legs[0].params["remote_port"] == prefill.side_port


async def test_shape_unknown_field(rig):
    async def adds_a_field(leg):
        return web.json_response((await leg.serve()).json | {"x_reply": [1]}, headers={"x-a": "b"})

    prefill, decode = await rig.pair()
    decode.script = adds_a_field
    odd = b'"x_new":{"a":[1, null,0.70,1e400,123456789012345678901234567890,"\\u00e9"]}'
    turns = b'"messages":[{"role":"user","content":"hi","x_in":1}]'
    answer = await rig.post(CHAT, b'{"model":"m",%b,"return_token_ids":true,%b}' % (turns, odd))
    for leg in (*prefill.legs, *decode.legs):
        assert odd in leg.raw and turns in leg.raw and leg.body["return_token_ids"] is True
    assert answer.json["x_reply"] == [1] and answer.headers["x-a"] == "b"
    assert answer.json["prompt_token_ids"]


@pytest.mark.parametrize(
    ("path", "limits"),
    [
        (CHAT, {"max_completion_tokens": 200}),
        (CHAT, {"max_completion_tokens": 200, "max_tokens": 100}),
        (RESPONSES, {"max_output_tokens": 200}),
        (CHAT, {}),
        (RESPONSES, {}),
        (COMPLETIONS, {}),
    ],
)
async def test_shape_output_cap(rig, path, limits):
    prefill, decode = await rig.pair()
    generated = await prefill.count("generated")
    assert (await rig.post(path, ask(path, limit=None, **limits))).is_complete
    assert await prefill.count("generated") == generated + 1
    assert {k: v for k, v in decode.legs[0].body.items() if k.startswith("max_")} == limits


async def test_shape_prefill_conflict(rig):
    prefill, decode = await rig.pair()
    body = ask(COMPLETIONS, limit=40, stream=True, min_tokens=12)
    body["stream_options"] = {"include_usage": True}
    assert (await rig.post(COMPLETIONS, body)).is_complete
    first = prefill.legs[0].body
    assert not first["stream"] and "stream_options" not in first and "min_tokens" not in first
    assert body.items() <= decode.legs[0].body.items()


@pytest.mark.parametrize(
    ("fields", "num_choices", "skip_reason"),
    [
        ({"prompt": "hi", "n": 3}, 3, "many_sequences"),
        ({"prompt": ["red", "blue"]}, 2, "many_sequences"),
        ({"prompt": [[1, 2], [3]]}, 2, "many_sequences"),
        ({"prompt": "hi", "prompt_logprobs": 0}, 1, "prompt_logprobs"),
        ({"prompt": "hi", "echo": True, "logprobs": 0}, 1, "prompt_logprobs"),
        ({"prompt": [11, 12, 13]}, 1, None),
        ({"prompt": ["red"], "n": 1}, 1, None),
    ],
)
async def test_shape_many_sequences(rig, fields, num_choices, skip_reason):
    prefill, _ = await rig.pair()
    choices = (await rig.post(COMPLETIONS, fields)).json["choices"]
    assert choices == (await rig.alone(COMPLETIONS, fields)).json["choices"]
    assert [choice["index"] for choice in choices] == list(range(num_choices))
    assert len(prefill.legs) == (skip_reason is None)
    if skip_reason:
        assert await rig.metric("kvferry_skipped_prefills_total", reason=skip_reason) == 1
    await rig.settled()


async def test_shape_large_body(rig):
    prefill, decode = await rig.pair("--max-model-len=8M")
    image = base64.b64encode(random.Random(0).randbytes(3 << 20)).decode()
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}] * 3
    for path, body in ((COMPLETIONS, ask(COMPLETIONS, "x" * (3 << 20))), (CHAT, ask(CHAT, parts))):
        assert (await rig.post(path, body)).is_complete
        name = next(iter(body))
        assert prefill.legs[-1].body[name] == decode.legs[-1].body[name] == body[name]


async def test_shape_large_body_one_byte_over_the_limit(rig):
    prefill, decode = await rig.pair(max_body=2000)
    body = json.dumps(ask(CHAT)).encode().ljust(2000)
    refused = await rig.post(CHAT, body + b" ")
    assert refused.status == 413 and "2000 bytes" in refused.error["message"]
    assert not prefill.legs and not decode.legs
    assert (await rig.post(CHAT, body)).is_complete


@pytest.mark.parametrize("cut", [split, lambda s: [s], lambda s: [bytes([b]) for b in s]])
async def test_shape_split_event(rig, cut):
    chunks = [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in "é語"]
    chunks.append({"choices": [], "usage": {"total_tokens": 3}})
    lines = [json.dumps(chunk, ensure_ascii=False) for chunk in chunks]
    stream = "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]).encode()
    _, decode = await rig.pair()
    decode.script = lambda leg: leg.stream(cut(stream))
    assert (await rig.post(CHAT, ask(CHAT, stream=True))).body == stream


async def test_shape_split_event_is_passed_on_once_complete(rig):
    _, decode = await rig.pair()
    was_read = asyncio.Event()

    async def pauses_inside_the_third_event(leg):
        first, second, *rest = split((await leg.serve()).body)
        rest = b"".join(rest)
        return await leg.stream([first, second + rest[:9], was_read.wait, rest[9:]])

    decode.script = pauses_inside_the_third_event
    async with rig.session.post(rig.url + CHAT, json=ask(CHAT, stream=True)) as response:
        for _ in range(2):
            await response.content.readuntil(b"\n\n")
        was_read.set()
        assert (await response.read()).endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_stream_is_byte_for_byte_that_of_one_engine(rig, path):
    await rig.pair()
    body = ask(path, 'a "token_ids":[1] b', 40, stream=True)
    ours, theirs = await rig.post(path, body), await rig.alone(path, body)
    for one, other in zip(ours.events, theirs.events, strict=True):
        assert one | {"id": 0, "created": 0} == other | {"id": 0, "created": 0}


SMUGGLED = b'{"do_remote_prefill":true,"remote_host":"smuggled.invalid"}'


@pytest.mark.parametrize(
    "field",
    [
        b'"kv_transfer_params":%b',
        b'"kv_transfer_param\\u0073":%b',
        b'"kv_transfer_params":null,"kv_transfer_params":%b',
        b'"ec_transfer_params":%b',
        b'"vllm_xargs": {"a":1,"kv_transfer_params":%b}',
        b'"vllm_xargs":{"kv_transfer_params":%b},"vllm_xargs":{}',
        b'"n":2,"kv_transfer_params":%b',
    ],
)
async def test_a_client_cannot_set_transfer_params(rig, field):
    engines = await rig.pair()
    for path in APIS:
        body = json.dumps(ask(path)).encode()[:-1] + b"," + field % SMUGGLED + b"}"
        assert (await rig.post(path, body)).is_complete
    assert not any(b"smuggled" in leg.raw for engine in engines for leg in engine.legs)


async def test_a_client_cannot_choose_a_peer_or_a_rank_by_a_header(rig):
    engines = await rig.pair(connector="moriio-read")
    address = "___prefill_addr_host:smuggled.invalid,handshake:1,notify:2___decode_addr_"
    headers = {"X-Request-Id": address, "X-data-parallel-rank": "7"}
    assert (await rig.post(CHAT, ask(CHAT, request_id=address), headers)).is_complete
    for leg in (leg for engine in engines for leg in engine.legs):
        assert "smuggled" not in f"{leg.raw}{leg.headers}"
        assert "X-data-parallel-rank" not in leg.headers


async def test_ids_and_traces_pass_through_and_secrets_do_not(rig):
    engines = await rig.pair(api_key="client-key", engine_api_key="engine-key")
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    headers = {"X-Request-Id": "mine", "traceparent": trace, "x-api-key": "client-key"}
    answer = await rig.post(MESSAGES, ask(MESSAGES), headers | {"Cookie": "client-key"})
    assert answer.headers["x-request-id"] == "mine"
    for engine in engines:
        got = engine.legs[0].headers
        assert (got["x-request-id"], got["traceparent"]) == ("mine", trace)
        assert got["authorization"] == "Bearer engine-key" and "client-key" not in str(got)


async def test_lookups_are_answered_and_an_engines_other_routes_are_not(rig):
    await rig.pair()
    tokens = (await rig.post("/tokenize", {"prompt": "a ferry"})).json["tokens"]
    assert (await rig.post("/detokenize", {"tokens": tokens})).json["prompt"] == "a ferry"
    assert (await rig.post(f"{MESSAGES}/count_tokens", ask(MESSAGES))).json["input_tokens"] > 0
    assert (await rig.get("/v1/models")).json["data"][0]["id"] == "m"
    for path in ("/sim/state", "/inference/v1/generate", "/v1/responses/../../sim/state"):
        assert (await rig.get(path)).status == 404
    assert (await rig.get(CHAT)).status == 405


async def test_an_aggregated_pool_shares_the_requests(rig):
    engines = [await rig.engine("aggregated", env={"KVFERRY_SIM_SPEED": 5}) for _ in range(2)]
    await rig.start()
    answers = await asyncio.gather(*(rig.post(CHAT, ask(CHAT, f"{n}")) for n in range(8)))
    assert all(a.is_complete and "x-kvferry-prefill" not in a.headers for a in answers)
    assert all(engine.legs and not engine.legs[0].params for engine in engines)
