"""What the router relies on in an engine. Each test runs on real vLLM and on the simulation."""

import contextlib
import re
import subprocess
import sys
import uuid

import pytest

from tests.support.gateway import (
    APIS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Answer,
    ask,
)
from tests.support.vllm import NIXL, running
from tests.support.witness import prompt, wait_for, witness

FLAGS = ("--served-model-name=m", "--enable-prompt-tokens-details", "--block-size=64")
ROLES = ("prefill", "decode")
FIRST_LEG = {"kv_transfer_params": {"do_remote_decode": True}}
TICKET = {
    "do_remote_prefill": bool,
    "do_remote_decode": bool,
    "remote_block_ids": list,
    "remote_engine_id": str,
    "remote_request_id": str,
    "remote_host": str,
    "remote_port": int,
    "tp_size": int,
    "dcp_size": int,
    "pp_size": int,
    "remote_num_tokens": int,
    "transfer_mode": str,
    "remote_blocks_expiry_time": float,
    "remote_lease_extension": int,
    "remote_registration_generation": int,
    "remote_prefill_cached_tokens": int,
}


@contextlib.contextmanager
def simulated(*specs):
    """The same command lines and variables, given to the other program."""
    start = subprocess.Popen

    def start_sim(command, **options):
        return start([sys.executable, "-m", "kvferry_engines.sim", *command[3:]], **options)

    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess, "Popen", start_sim)
            patch.setenv("KVFERRY_SIM_SPEED", "10")
            engines = stack.enter_context(running(*specs))
        yield engines


@pytest.fixture(scope="module", params=["sim", pytest.param("vllm", marks=pytest.mark.vllm)])
def pair(request):
    specs = [witness(role, *FLAGS, connector=NIXL, kv_lease_duration=12) for role in ROLES]
    with (simulated if request.param == "sim" else running)(*specs) as engines:
        yield engines


def post(engine, path, body, **headers):
    response = engine.http.post(path, json={"model": "m", "temperature": 0} | body, headers=headers)
    return Answer(response.status_code, response.headers, response.content)


def fresh_text():
    return uuid.uuid4().hex * 12


def is_holding(prefill):
    if (state := prefill.http.get("/sim/state")).is_success:
        return state.json()["leases"] > 0
    return prefill.metric("vllm:kv_cache_usage_perc") > 0


def assert_freed_without_expiry(prefill, free):
    expired = prefill.metric("vllm:nixl_num_kv_expired_reqs_total")
    wait_for(lambda: is_holding(prefill))
    free()
    wait_for(lambda: not is_holding(prefill))
    assert prefill.metric("vllm:nixl_num_kv_expired_reqs_total") == expired


def test_what_a_probe_reads(pair):
    engine = pair[0]
    assert engine.http.get("/health").is_success and engine.http.get("/health_generate").is_success
    assert engine.http.get("/version").json() == {"version": "0.36.0"}
    (card,) = engine.http.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == ("m", 4096)
    assert re.search(
        r'(?m)^vllm:num_requests_running\{engine="0"', engine.http.get("/metrics").text
    )


@pytest.mark.parametrize("path", APIS)
def test_a_handoff_gives_one_engines_answer_and_frees_the_cache(pair, path):
    prefill, decode = pair
    text, before = fresh_text(), decode.transferred_tokens()
    first = post(prefill, path, ask(path, text, 1) | FIRST_LEG).json
    ticket, answers = first["kv_transfer_params"], []
    assert {name: type(value) for name, value in ticket.items()} == TICKET
    assert ticket["do_remote_prefill"] and not ticket["do_remote_decode"]
    assert ticket["remote_port"] == prefill.side_port
    second = ask(path, text, 4, kv_transfer_params=ticket)
    assert_freed_without_expiry(prefill, lambda: answers.append(post(decode, path, second)))
    assert answers[0].text == post(prefill, path, ask(path, text, 4)).text != ""
    wait_for(lambda: decode.transferred_tokens() - before == ticket["remote_num_tokens"])


def test_decode_fetches_only_what_its_own_cache_lacks_and_reports_prefills_hits(pair):
    prefill, decode = pair
    ids = prompt(300)
    prefill.complete(ids[:100])
    decode.complete(ids[:200])
    ticket, before = prefill.prefill(ids), decode.transferred_tokens()
    assert (ticket["remote_num_tokens"], ticket["remote_prefill_cached_tokens"]) == (300, 64)
    usage = decode.complete(ids, 2, kv_transfer_params=ticket)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 64
    wait_for(lambda: decode.transferred_tokens() - before == 300 - 192)
    salted = decode.complete(ids, cache_salt="other")["usage"]
    assert salted["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"max_tokens": 4097}, 400),
        ({"max_tokens": 3, "min_tokens": 9}, 400),
        ({"model": "other"}, 404),
    ],
)
def test_a_request_that_decode_refuses_frees_the_cache(pair, fields, status):
    prefill, decode = pair
    body = {"prompt": (ids := prompt(100)), "kv_transfer_params": prefill.prefill(ids)} | fields

    def refuse():
        answer = post(decode, COMPLETIONS, body)
        assert answer.status == answer.error["code"] == status

    assert_freed_without_expiry(prefill, refuse)


@pytest.mark.exhaustive
def test_a_late_fetch_is_an_error_and_never_an_answer(pair):
    prefill, decode = pair
    expired = prefill.metric("vllm:nixl_num_kv_expired_reqs_total")
    tickets = dict.fromkeys((COMPLETIONS, CHAT))
    bodies = {path: ask(path, fresh_text(), 1) for path in tickets}
    for path, body in bodies.items():
        tickets[path] = post(prefill, path, body | FIRST_LEG).json["kv_transfer_params"]
    wait_for(lambda: prefill.metric("vllm:nixl_num_kv_expired_reqs_total") == expired + 2)
    for path, stream in ((COMPLETIONS, False), (CHAT, True)):
        answer = post(
            decode, path, bodies[path] | {"kv_transfer_params": tickets[path], "stream": stream}
        )
        assert answer.status == (200 if stream else 500)
        assert answer.error["code"] == 500 and not answer.text
    assert answer.body.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    "fields",
    [
        {"stream_options": {"include_usage": True}},
        {"min_tokens": 12},
        {"max_tokens": 0},
        {"prompt": [7] * 4097},
        {"prompt": {"not": "a prompt"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_is_refused(pair, fields):
    answer = post(pair[0], COMPLETIONS, ask(COMPLETIONS, limit=1) | fields)
    assert answer.status == 400 and answer.error.keys() == {"message", "type", "param", "code"}


def test_an_answer_is_cut_short_at_the_end_of_the_context(pair):
    answer = post(pair[0], COMPLETIONS, ask(COMPLETIONS, prompt(4093), 100)).json
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (
        3,
        "length",
    )


def test_the_anthropic_api_has_errors_of_its_own_shape(pair):
    answer = post(pair[0], MESSAGES, ask(MESSAGES, model="other"))
    assert (answer.status, answer.json["type"]) == (404, "error")
    assert answer.error["type"] == "not_found_error"


def test_the_request_id_and_rank_headers(pair):
    answer = post(pair[0], CHAT, ask(CHAT, limit=1), **{"X-Request-Id": "mine"})
    assert answer.json["id"] == "chatcmpl-mine"
    for rank, status in (("0", 200), ("1", 400)):
        assert post(pair[0], CHAT, ask(CHAT), **{"X-data-parallel-rank": rank}).status == status


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_stream_carries_the_token_ids_that_resuming_needs(pair, path):
    engine, usage = pair[1], {"stream_options": {"include_usage": True}}
    answer = post(engine, path, ask(path, limit=6, stream=True, return_token_ids=True, **usage))
    *chunks, last = answer.events
    choices = [chunk["choices"][0] for chunk in chunks]
    prompt_ids = (chunks[0] if path == CHAT else choices[0])["prompt_token_ids"]
    ids = [id_ for choice in choices for id_ in choice.get("token_ids") or ()]
    assert [choice["finish_reason"] for choice in choices][-2:] == [None, "length"]
    assert last["choices"] == [] and answer.body.endswith(b"\n\ndata: [DONE]\n\n")
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (
        len(prompt_ids),
        6,
    )
    assert post(engine, "/detokenize", {"tokens": ids}).json["prompt"] == answer.text
    assert post(engine, "/tokenize", ask(path, limit=None)).json["tokens"] == prompt_ids
    so_far = prompt_ids + ids[:3]
    given = (
        {"kv_transfer_params": {"prompt_token_ids": so_far}} if path == CHAT else {"prompt": so_far}
    )
    rest = post(engine, path, ask(path, limit=3, return_token_ids=True) | given).json
    assert rest["usage"]["prompt_tokens"] == len(so_far)
    assert rest["choices"][0]["token_ids"] == ids[3:]


@pytest.mark.parametrize(
    ("path", "opening", "ending"),
    [
        (MESSAGES, ["message_start", "content_block_start"], ["message_delta", "message_stop"]),
        (RESPONSES, ["response.created", "response.in_progress"], ["response.incomplete"]),
    ],
)
def test_named_events_open_and_end_a_stream(pair, path, opening, ending):
    answer = post(pair[1], path, ask(path, limit=3, stream=True))
    names = re.findall(r"(?m)^event: (.*)$", answer.body.decode())
    assert names == [event["type"] for event in answer.events]
    assert names[:2] == opening and names[-len(ending) :] == ending
    assert answer.text == post(pair[1], path, ask(path, limit=3)).text


def test_several_sequences_are_indexed_in_order(pair):
    answer = post(pair[1], COMPLETIONS, ask(COMPLETIONS, ["red", "blue"], 2, n=2, temperature=1))
    assert [choice["index"] for choice in answer.json["choices"]] == [0, 1, 2, 3]
    assert answer.json["usage"]["completion_tokens"] == 8


def test_a_stop_string_is_left_out(pair):
    text = post(pair[1], COMPLETIONS, ask(COMPLETIONS)).text
    answer = post(pair[1], COMPLETIONS, ask(COMPLETIONS, stream=True, stop=[stop := text[2:5]]))
    assert answer.text == text[: text.index(stop)]
    assert answer.events[-1]["choices"][0]["finish_reason"] == "stop"


def test_hanging_up_aborts_the_request(pair):
    engine = pair[1]
    generated = engine.metric("vllm:generation_tokens_total")
    body = ask(COMPLETIONS, limit=4000, stream=True)
    with engine.http.stream("POST", COMPLETIONS, json=body) as response:
        lines = response.iter_lines()
        next(lines)
        wait_for(lambda: engine.metric("vllm:num_requests_running") == 1)
    wait_for(lambda: engine.metric("vllm:num_requests_running") == 0)
    assert engine.metric("vllm:generation_tokens_total") - generated < 4000
