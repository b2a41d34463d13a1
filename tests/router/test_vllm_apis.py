"""A real model on real vLLM and NIXL pull, asked through the router by the official clients."""

import asyncio
import json
import signal
import uuid

import anthropic
import openai
import pytest

from tests.support.gateway import CHAT, COMPLETIONS, Answer, ask, fetch, pin, until
from tests.support.grpc_client import generate
from tests.support.vllm import DEMO_MODEL, Spec, free_ports, running

pytestmark = pytest.mark.vllm

FLAGS = (
    "--max-model-len=1024",
    "--enable-prompt-tokens-details",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
)
QUESTION = "Tell a long story about a ferry in the fog."
TURNS = [{"role": "user", "content": QUESTION}]
GREEDY = {"model": DEMO_MODEL, "temperature": 0}
PIER = {
    "type": "object",
    "properties": {"pier": {"enum": ["north", "south"]}},
    "required": ["pier"],
    "additionalProperties": False,
}
RUST = {"VLLM_USE_RUST_FRONTEND": "1"}


@pytest.fixture(
    scope="module", params=["python", pytest.param("rust", marks=pytest.mark.exhaustive)]
)
def engines(request):
    """Asked directly, the prefill engine is the one engine whose answers the pair must give."""
    env = RUST if request.param == "rust" else {}
    roles = ("prefill", "decode", "decode")
    with running(*(Spec(role=role, flags=FLAGS, env=env) for role in roles)) as engines:
        yield engines


@pytest.fixture
async def router(rig, engines):
    rig.grpc_port = free_ports()
    await rig.start(grpc_port=rig.grpc_port, probe_timeout=60)
    await rig.admit("p", "prefill", engines[0].url)
    await rig.admit("d", "decode", engines[1].url)
    await rig.all_proved()
    return rig


def salt():
    """Keeps the decode engine from finding the prompt in its own cache."""
    return {"cache_salt": uuid.uuid4().hex}


async def assert_same_by_transfer(router, engines, client_class, talk):
    suffix = "/v1" if client_class is openai.AsyncOpenAI else ""
    before, answers = engines[1].transferred_tokens(), []
    for url in (router.url, engines[0].url):
        async with client_class(base_url=url + suffix, api_key="unused", max_retries=0) as client:
            answers.append(await talk(client))
    assert answers[0] == answers[1] and all(answers[0])
    await until(lambda: engines[1].transferred_tokens() > before)


async def test_openai_chat_and_completions(router, engines):
    async def talk(client):
        options = GREEDY | {"max_tokens": 5, "extra_body": salt()}
        chat = await client.chat.completions.create(messages=TURNS, logprobs=True, **options)
        chunks = await client.completions.create(prompt="The ferry left", stream=True, **options)
        tokens = [entry.token for entry in chat.choices[0].logprobs.content]
        text = "".join([chunk.choices[0].text async for chunk in chunks])
        return chat.choices[0].message.content, tokens, chat.usage.total_tokens, text

    await assert_same_by_transfer(router, engines, openai.AsyncOpenAI, talk)


async def test_openai_responses(router, engines):
    async def talk(client):
        options = GREEDY | {"input": QUESTION, "max_output_tokens": 5}
        whole = await client.responses.create(**options, extra_body=salt())
        events = [event async for event in await client.responses.create(**options, stream=True)]
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        return whole.output_text, whole.usage.total_tokens, text, events[-1].type

    await assert_same_by_transfer(router, engines, openai.AsyncOpenAI, talk)


async def test_anthropic_messages(router, engines):
    turns = [{"role": "user", "content": "Name three harbours."}]

    async def talk(client):
        options = {"model": DEMO_MODEL, "messages": turns, "max_tokens": 5}
        options["extra_body"] = {"temperature": 0}
        whole = await client.messages.create(**options)
        async with client.messages.stream(**options) as stream:
            last = await stream.get_final_message()
        count = await client.messages.count_tokens(model=DEMO_MODEL, messages=turns)
        return whole.content[0].text, last.content[0].text, last.stop_reason, count.input_tokens

    await assert_same_by_transfer(router, engines, anthropic.AsyncAnthropic, talk)


async def test_tools_and_structured_output(router, engines):
    async def talk(client):
        options = GREEDY | {"messages": TURNS, "max_tokens": 24, "extra_body": salt()}
        shape = {"type": "json_schema", "json_schema": {"name": "pier", "schema": PIER}}
        shaped = await client.chat.completions.create(response_format=shape, **options)
        tool = {
            "type": "function",
            "function": {"name": "sail", "parameters": PIER, "strict": True},
        }
        options |= {"max_tokens": 64, "tools": [tool]}
        forced = {"type": "function", "function": {"name": "sail"}}
        called = await client.chat.completions.create(tool_choice=forced, **options)
        call = called.choices[0].message.tool_calls[0].function
        return json.loads(shaped.choices[0].message.content)["pier"], call.name, call.arguments

    await assert_same_by_transfer(router, engines, openai.AsyncOpenAI, talk)


async def test_grpc(router, engines):
    request = {"chat": {"messages": TURNS}, "max_tokens": 5, "temperature": 0}
    responses, metadata = await generate(router.grpc_port, request)
    alone = await fetch(
        router.session, "POST", engines[0].url + CHAT, ask(CHAT, QUESTION, 5, **GREEDY)
    )
    assert "".join(response.text for response in responses) == alone.text
    assert (responses[-1].usage.completion_tokens, metadata["x-kvferry-prefill"]) == (5, "p")


async def test_what_one_handoff_cannot_carry_is_served_all_the_same(router, engines):
    for fields in (
        {"n": 2, "temperature": 1, "seed": 3},
        {"prompt": ["red", "blue"]},
        {"prompt_logprobs": 0},
    ):
        body = ask(COMPLETIONS, "The ferry", 3, **GREEDY) | fields
        ours = await router.post(COMPLETIONS, body)
        alone = await fetch(router.session, "POST", engines[0].url + COMPLETIONS, body)
        assert ours.status == alone.status
        for one, other in zip(*(a.json.get("choices", ()) for a in (ours, alone)), strict=True):
            assert one["text"] == other["text"]
            keys = [[list(at or ()) for at in c["prompt_logprobs"] or ()] for c in (one, other)]
            assert keys[0] == keys[1]
    assert await router.metric("kvferry_skipped_prefills_total") == 3


async def test_a_refused_handoff_is_freed_long_before_its_lease_ends(router, engines):
    body = ask(COMPLETIONS, [7] * 100, 3, min_tokens=9, **salt())
    expected = await fetch(router.session, "POST", engines[0].url + COMPLETIONS, body)
    assert (await router.post(COMPLETIONS, body)).status == expected.status == 400
    await router.settled()
    await until(lambda: engines[0].metric("vllm:kv_cache_usage_perc") == 0)
    assert engines[0].metric("vllm:nixl_num_kv_expired_reqs_total") == 0


async def test_a_ticket_that_decode_never_got_is_released_through_another(router, engines):
    """The router's own release: a request that a decode engine refuses, with the ticket on it."""
    gone = await router.engine("decode")
    router.gateway.settings.probe_interval = 60
    gone.register()
    router.gateway.fleet.drain(gone.seen)  # It takes no part in trials.
    await until(lambda: gone.seen.is_live)
    await gone.kill()
    answer = await router.post(CHAT, ask(CHAT, **salt()), pin(prefill="p", decode="d0"))
    assert answer.status == 503
    await until(lambda: router.metric("kvferry_handoffs_total", outcome="released"))
    await until(lambda: engines[0].metric("vllm:kv_cache_usage_perc") == 0)
    assert engines[0].metric("vllm:nixl_num_kv_expired_reqs_total") == 0


async def test_when_decode_is_killed_the_greedy_text_is_that_of_an_undisturbed_run(router, engines):
    """It comes last, as it costs an engine."""
    options = GREEDY | {"stream": True, "stream_options": {"include_usage": True}}
    cases = [
        (CHAT, ask(CHAT, QUESTION, 48, **options)),
        (CHAT, ask(CHAT, QUESTION, 48, stop=["never said"], **options)),
        (COMPLETIONS, ask(COMPLETIONS, "The ferry left the pier, and", 48, **options)),
    ]
    undisturbed = await asyncio.gather(*(router.post(*case) for case in cases))

    async def begin(path, body):
        response = await router.session.post(router.url + path, json=body)
        return response, b"".join([await response.content.readuntil(b"\n\n") for _ in range(6)])

    streams = await asyncio.gather(*(begin(*case) for case in cases))
    engines[1].signal(signal.SIGSTOP)
    await router.admit("spare", "decode", engines[2].url)
    await router.all_proved()
    engines[1].signal(signal.SIGKILL)
    for (response, start), expected in zip(streams, undisturbed, strict=True):
        answer = Answer(200, {}, start + await response.read())
        assert answer.is_complete and answer.text == expected.text
        assert (
            answer.events[-1]["usage"]["total_tokens"]
            == expected.events[-1]["usage"]["total_tokens"]
        )
        assert answer.events[-1]["usage"]["completion_tokens"] == 48
    assert await router.metric("kvferry_broken_streams_total", outcome="resumed") == len(cases)
    assert await router.metric("kvferry_retries_total", cause="token_ids_ignored") == 0
