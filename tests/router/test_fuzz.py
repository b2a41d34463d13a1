"""Properties of the parsing that the router does itself."""

import contextlib
import itertools
import json
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry_router import apis, replies, resume
from kvferry_router.body import Body
from kvferry_router.call import Call
from kvferry_router.discovery import parse_registration
from kvferry_router.errors import GatewayError, LegError
from kvferry_router.events import EventBuffer, event_json, split_events
from kvferry_router.exchange import Connection, Exchange
from kvferry_router.transcript import Splice, Transcript

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
NAMES = (  # noqa: SIM905
    "prompt messages stream stream_options n best_of max_tokens max_completion_tokens min_tokens "
    "max_output_tokens echo logprobs prompt_logprobs truncate_prompt_tokens thinking budget_tokens "
    "tools type vllm_xargs kv_transfer_params request_id stop seed response_format tool_choice "
    "choices delta content reasoning text token_ids prompt_token_ids usage prompt_tokens error "
    "completion_tokens cached_tokens finish_reason text_offset tokens code status response"
).split()
names = st.sampled_from(NAMES)
scalars = st.none() | st.booleans() | st.integers() | st.text('a"\\_[]\né', max_size=4) | names
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(names, values, max_size=5)
choices = st.fixed_dictionaries({}, optional={"delta": objects}).flatmap(
    lambda delta: objects.map(lambda choice: choice | delta)
)
chunks = objects | st.builds(lambda rest, one: rest | {"choices": [one]}, objects, choices)
every_api = st.sampled_from(list(apis.GENERATION.values()))


def encoded(value):
    return json.dumps(value, separators=(",", ":")).encode()


def as_stream(messages):
    return b"".join(b"data: %b\n\n" % encoded(message) for message in messages)


@st.composite
def damaged(draw, originals):
    data = draw(originals)
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 3)) :]


def pieces(data, cuts):
    places = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in itertools.pairwise(places)]


def handle(api, data):
    body = Body.parse(api, data)
    Call(body), body.reason_to_skip_prefill(), resume.can_resume(body)
    return body.leg(body.prefill_changes()), body.leg({})


@quick
@given(every_api, objects)
def test_a_body_loses_its_transfer_params_and_nothing_else(api, fields):
    first, second = map(json.loads, handle(api, encoded(fields)))
    fields.pop("kv_transfer_params", None)
    if isinstance(fields.get("vllm_xargs"), dict):
        fields["vllm_xargs"].pop("kv_transfer_params", None)
    if "___" in json.dumps(fields.get("request_id")):
        del fields["request_id"]
    assert second == fields
    assert first[api.limit_fields[0]] == 1 and first["stream"] is False


@quick
@given(every_api, damaged(objects.map(encoded)) | st.binary())
def test_any_bytes_are_a_body_or_a_400(api, data):
    try:
        handle(api, data)
    except GatewayError as error:
        assert error.status == 400  # noqa: PT017


@pytest.mark.parametrize("name", ["prompt", "tools", "n", "request_id", "vllm_xargs"])
def test_every_depth_of_nesting_is_a_body_or_a_400(name):
    for api in (apis.COMPLETIONS, apis.RESPONSES):
        for depth in (*range(800, 1100), *(int(800 * 1.07**step) for step in range(100))):
            with contextlib.suppress(GatewayError):
                data = b'{"%b":%b%b}' % (name.encode(), b"[" * depth, b"]" * depth)
                assert data[1:-1] in handle(api, data)[1]


@quick
@given(st.lists(chunks, max_size=4), st.booleans(), st.lists(st.integers(0), max_size=12))
def test_events_come_out_whole_and_at_once_however_they_are_cut(messages, has_crlf, cuts):
    stream = as_stream(messages).replace(b"\n", b"\r\n" if has_crlf else b"\n")
    buffer, taken, given_out = EventBuffer(), b"", b""
    gap = b"\r\n\r\n" if has_crlf else b"\n\n"
    for piece in pieces(stream, cuts):
        taken, given_out = taken + piece, given_out + buffer.add(piece)
        assert given_out == (taken[: taken.rfind(gap) + len(gap)] if gap in taken else b"")
    assert list(map(event_json, split_events(given_out))) == messages


@quick
@given(st.text(), st.lists(st.integers(0), max_size=4), st.integers(0, 99))
def test_corrections_never_touch_the_text(noise, ids, num_cached):
    text = f'{noise}"token_ids":[1],"prompt_token_ids":[2],"cached_tokens":3,"usage":{{}}'
    chunk = {"text": text, "prompt_token_ids": ids, "token_ids": ids, "cached_tokens": 100}
    shown = replies.hide_token_ids(replies.without_prompt_ids(encoded(chunk)))
    assert json.loads(replies.report_cached_tokens(shown, num_cached)) == {
        "text": text,
        "prompt_token_ids": None,
        "token_ids": None,
        "cached_tokens": num_cached,
    }


@quick
@given(damaged(chunks.map(encoded)) | chunks.map(encoded))
def test_any_reply_is_read_or_is_the_engines_failure(data):
    assert isinstance(replies.failure_in("d", replies.json_object(data)), LegError | None)
    with contextlib.suppress(LegError):
        assert isinstance(replies.read_prefilled("p", data).num_cached_tokens(), int | None)


@quick
@given(
    objects, st.lists(chunks, max_size=3), st.lists(chunks, max_size=3), st.text("ab", max_size=4)
)
def test_any_broken_stream_is_resumed_or_refused(fields, before, after, text):
    async def detokenize(ids):
        return text

    transcript = Transcript()
    transcript.absorb_events(as_stream(before))
    planning = resume.plan(Body.parse(apis.CHAT, encoded(fields)), transcript, detokenize, True)
    with contextlib.suppress(GatewayError, LegError):
        try:
            planning.send(None)
        except StopIteration as done:
            splice = done.value.splice or Splice(transcript, 0, {}, None)
            spliced = splice(as_stream(after))
            assert not spliced or spliced.endswith(b"\n\n")


REGISTRATION = {"type": "P", "http_address": "h:1", "zmq_address": "host:h,handshake:2,notify:3"}
REGISTRATION |= {"dp_size": 2, "tp_size": 1, "transfer_mode": "READ"}


@quick
@given(damaged(st.just(msgspec.msgpack.encode(REGISTRATION))) | st.binary())
def test_any_message_is_a_registration_or_a_value_error(message):
    with contextlib.suppress(ValueError):
        record = parse_registration(message)
        assert record.url.isascii() and record.side_channel.notify_port


class Wire:
    """A transport that goes nowhere."""

    def __getattr__(self, name):
        return lambda *_: 0


def receive(parts):
    connection, exchange = Connection(lambda _: None), Exchange("e", "url", 1, lambda _: None)
    connection.connection_made(Wire())
    connection.send(exchange, b"", b"")
    for part in parts:
        connection.data_received(part)
    connection.connection_lost(None)
    assert exchange.is_over
    return exchange


FRAMINGS = [
    b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nferry",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nferry",
    b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nfe\r\n3\r\nrry\r\n0\r\n\r\n",
]


@quick
@given(st.sampled_from(FRAMINGS), st.lists(st.integers(0), max_size=8), st.integers(0))
def test_an_engines_reply_is_whole_or_an_error_however_it_is_cut(reply, cuts, end):
    exchange = receive(pieces(reply, cuts))
    assert (exchange.error, exchange.status, exchange.take()) == (None, 200, b"ferry")
    assert receive(pieces(reply[: end % len(reply)], cuts)).error


@quick
@given(damaged(st.sampled_from(FRAMINGS)))
def test_a_damaged_reply_ends_its_exchange(reply):
    exchange = receive([reply])
    assert exchange.error or exchange.status >= 200


def test_deep_nesting_is_refused_even_with_an_unlimited_stack():
    code = "from kvferry_router import apis, body\n"
    code += "body.Body.parse(apis.COMPLETIONS, b'{\"a\":' + b'[' * 2_000_000)"
    argv = ["sh", "-c", 'ulimit -s "$(ulimit -Hs)"; exec "$@"', "sh", sys.executable, "-c", code]
    assert "nested too deeply" in subprocess.run(argv, capture_output=True, text=True).stderr
