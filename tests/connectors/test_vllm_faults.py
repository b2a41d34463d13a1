"""Whatever goes wrong, decode never answers from a bad cache, stays up, and leaks nothing."""

import dataclasses
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import zmq

from kvferry_connectors.messages import Gather, Hello, Refused, Reply
from kvferry_engines.witness import folder
from tests.support import faults
from tests.support.vllm import HOST, Engine, hand_off, running
from tests.support.witness import (
    DCP2_BY_1,
    KVFERRY,
    prompt,
    wait_for,
    wait_until_all_is_free,
    witness,
    wrong_percent,
)

pytestmark = pytest.mark.vllm
LEASE_S = 12
SMALL = {"staging_mib": 1, "kv_lease_duration": LEASE_S}  # So a prompt is many pieces.
FIXED_ID = KVFERRY | {"engine_id": "prefill-0"}  # A restart keeps it.
RECOMPUTE = KVFERRY | {"kv_load_failure_policy": "recompute"}
ONE_LOAD = "--max-num-inflight-kv-loads=1"


@dataclasses.dataclass
class Pair:
    prefill: Engine
    decode: Engine

    @property
    def staged(self):
        return DCP2_BY_1[0] in self.decode.spec.flags

    def failures(self, reason):
        return self.decode.metric("vllm:kvferry_failed_loads_total", reason=reason)

    def assert_refused(self, response):
        if self.decode.spec.connector.get("kv_load_failure_policy") == "recompute":
            assert wrong_percent(response.json()) == 0
        else:
            assert response.status_code == 500

    def assert_load_fails(self, tokens, params, reason):
        before = self.failures(reason)
        self.assert_refused(self.decode.post(tokens, 3, kv_transfer_params=params))
        wait_for(lambda: self.failures(reason) > before)
        # Nothing of the bad load is left in the prefix cache either.
        assert wrong_percent(self.decode.complete(tokens, 2)) == 0

    def restart_prefill(self, spec=None):
        old = self.prefill
        old.stop()
        old.log.unlink()
        self.prefill = Engine(spec or old.spec, old.port, old.side_port)
        self.prefill.wait_until_up()

    def stall(self):
        faults.call(self.decode, "stall_after", pieces=2 if self.staged else 0)

    def wait_until_stalled(self):
        wait_for(lambda: all(faults.call(self.decode, "num_stalled")))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(witness("decode", *DCP2_BY_1, ONE_LOAD, **SMALL), id="staged-fail"),
        pytest.param(
            witness("decode", ONE_LOAD, connector=RECOMPUTE, **SMALL),
            id="direct-recompute",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def engines(request):
    pair = Pair(Engine(witness("prefill", connector=FIXED_ID, **SMALL)), None)
    try:
        with running(request.param) as (pair.decode,):
            pair.prefill.wait_until_up()
            yield pair
    finally:
        pair.prefill.stop()
    pair.prefill.log.unlink()


@pytest.fixture
def pair(engines):
    yield engines
    assert wrong_percent(hand_off(engines.prefill, engines.decode, prompt(700), 2)) == 0
    wait_until_all_is_free(engines.prefill, engines.decode)


def send(engine, tokens, **fields):
    """Sends a request on a connection of its own. Closing that aborts the request."""
    body = json.dumps({"prompt": tokens, "max_tokens": 1} | fields).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    connection = socket.create_connection((HOST, engine.port))
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    return connection


@pytest.mark.parametrize("kind", ["mla", "indexer"])
def test_a_byte_flipped_in_prefills_cache(pair, kind):
    tokens = prompt(500)
    params = pair.prefill.prefill(tokens)
    faults.call(pair.prefill, "flip_cached_byte", kind=kind, block=params["remote_block_ids"][0][3])
    pair.assert_load_fails(tokens, params, "checksum")
    assert pair.decode.metric("vllm:kvferry_checksum_failures_total", kind=kind) == 1


def test_a_byte_flipped_on_the_way(pair):
    tokens = prompt(500)
    faults.call(pair.decode, "flip_arriving_byte")
    pair.assert_load_fails(tokens, pair.prefill.prefill(tokens), "checksum")


def test_an_expired_lease_even_with_its_blocks_intact(pair):
    tokens = prompt(500)
    params = pair.prefill.prefill(tokens)
    wait_for(lambda: pair.prefill.metric("vllm:kvferry_expired_leases_total") == 1)
    wait_until_all_is_free(pair.prefill)
    pair.assert_load_fails(tokens, params, "expired")


def test_params_used_twice(pair):
    tokens = prompt(60)  # Less than a block, so decode's prefix cache keeps none of it.
    params = pair.prefill.prefill(tokens)
    assert wrong_percent(pair.decode.complete(tokens, kv_transfer_params=params)) == 0
    wait_until_all_is_free(pair.prefill)
    pair.assert_load_fails(tokens, params, "expired")


@pytest.mark.parametrize("change", [lambda t: t[:-70], lambda t: [t[0] + 1, *t[1:]]])
def test_params_of_another_prompt(pair, change):
    tokens = prompt(500)
    pair.assert_load_fails(change(tokens), pair.prefill.prefill(tokens), "request")


@pytest.mark.parametrize("params", [{}, {"remote_block_ids": "x", "remote_engine_id": []}])
def test_malformed_params(pair, params):
    pair.assert_load_fails(prompt(100), {"do_remote_prefill": True} | params, "request")


@pytest.mark.exhaustive
def test_heartbeats_keep_a_lease_while_a_load_waits(pair):
    tokens, expired = prompt(3000), "vllm:kvferry_expired_leases_total"
    before, params = pair.prefill.metric(expired), pair.prefill.prefill(tokens)
    pair.stall()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(pair.decode.complete, tokens, kv_transfer_params=params)
        pair.prefill.prefill(prompt(10))  # A later lease, which nobody renews.
        wait_for(lambda: pair.prefill.metric(expired) > before)
        faults.call(pair.decode, "resume")
    assert wrong_percent(reply.result()) == 0
    assert pair.prefill.metric(expired) == before + 1


def test_an_abort_at_each_stage(pair):
    prefill, decode = pair.prefill, pair.decode
    expired = prefill.metric("vllm:kvferry_expired_leases_total")
    # While prefill works. It is given many tokens to generate, so that there is time to abort.
    leg = {"kv_transfer_params": {"do_remote_decode": True}}
    with send(prefill, prompt(2000), max_tokens=2000, **leg):
        wait_for(lambda: prefill.metric("vllm:num_requests_running"))
    # While decode loads one prompt, and another waits its turn.
    first, second = prompt(3000), prompt(300)
    pair.stall()
    with send(decode, first, kv_transfer_params=prefill.prefill(first)):
        pair.wait_until_stalled()
        with send(decode, second, kv_transfer_params=prefill.prefill(second)):
            wait_for(lambda: decode.metric("vllm:num_requests_waiting") == 2)
        wait_for(lambda: prefill.metric("vllm:kvferry_leases") == 1)
    wait_for(lambda: decode.metric("vllm:num_requests_waiting") == 0)
    assert decode.metric("vllm:kv_cache_usage_perc") > 0  # Held until no read can land in them.
    faults.call(decode, "resume")
    # While decode generates.
    with send(decode, second, max_tokens=3000, kv_transfer_params=prefill.prefill(second)):
        wait_for(lambda: decode.metric("vllm:num_requests_running"))
    # Refused by decode's HTTP handler.
    params = prefill.prefill(second)
    assert decode.post(second, 10**6, kv_transfer_params=params).status_code == 400
    wait_until_all_is_free(prefill, decode)
    assert prefill.metric("vllm:kvferry_expired_leases_total") == expired  # All were released.
    assert wrong_percent(decode.complete(first, 2)) == 0


def test_malformed_side_channel_messages(pair):
    with zmq.Context() as context, context.socket(zmq.DEALER) as desk:
        desk.rcvtimeo, desk.linger = 60_000, 0
        junk = [b"", b"\xc1", b"\x91" * 5000, b"x" * 100_000, msgspec.msgpack.encode({"type": 3})]

        def ask(message):
            for frame in junk:
                desk.send(frame)
            desk.send_multipart(junk)
            desk.send(msgspec.msgpack.encode(message))
            return msgspec.msgpack.decode(desk.recv(), type=Reply)

        desk.connect(f"tcp://{HOST}:{pair.prefill.side_port}")
        assert isinstance(ask(Hello(1, version=99)), Refused)
        rank = ask(Hello(2)).ranks[0]
        desk.disconnect(f"tcp://{HOST}:{pair.prefill.side_port}")
        desk.connect(rank.gather_address)
        for part in [(9, bytes(4)), (0, b""), (0, b"abc"), (0, b"\xff" * 4), (0, bytes(1 << 20))]:
            assert isinstance(ask(Gather(3, [part])), Refused)
    with socket.create_connection((HOST, pair.prefill.side_port)) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n")


@pytest.mark.exhaustive
def test_prefill_killed_mid_transfer_and_then_restarted(pair):
    tokens, earlier = prompt(3000), prompt(300)
    params, stale = pair.prefill.prefill(tokens), pair.prefill.prefill(earlier)
    pair.stall()
    with ThreadPoolExecutor() as pool:
        response = pool.submit(pair.decode.post, tokens, 3, kv_transfer_params=params)
        pair.wait_until_stalled()
        pair.prefill.signal(signal.SIGKILL)
        pair.prefill.process.wait()
        faults.call(pair.decode, "resume")
    pair.assert_refused(response.result())
    wait_until_all_is_free(pair.decode)
    pair.restart_prefill()
    pair.assert_load_fails(earlier, stale, "restarted")


@pytest.mark.exhaustive
def test_a_prefill_engine_without_an_indexer_cache(pair):
    caches = json.loads((folder("witness-glm") / "config.json").read_text())["witness_caches"]
    override = f"--hf-overrides={json.dumps({'witness_caches': caches[:1]})}"
    with running(witness("prefill", override, **SMALL)) as (lacking,):
        tokens = prompt(300)
        pair.assert_load_fails(tokens, lacking.prefill(tokens), "layout")
        wait_until_all_is_free(lacking)
    assert "prefill lacks 3 of the other side's caches, such as" in pair.decode.log.read_text()
