"""A handoff is a single-use ticket with a deadline and one owner, in every protocol."""

import asyncio

import pytest
from aiohttp import web

from kvferry_router.record import EngineRecord
from tests.support.gateway import (
    APIS,
    CHAT,
    COMPLETIONS,
    CONNECTORS,
    answers,
    ask,
    hangs,
    once,
    until,
)
from tests.support.vllm import HOST, free_ports

every_connector = pytest.mark.parametrize("connector", CONNECTORS)
IN_TURN = [name for name in CONNECTORS if name != "moriio"]


def ticket_of(leg):
    return leg.params.get("transfer_id") or leg.params["remote_request_id"]


@every_connector
async def test_each_protocol_carries_each_api(rig, connector):
    prefill, _ = await rig.pair(connector=connector)
    fetched = await prefill.count("fetched")
    for path in APIS:
        for stream in (False, True):
            body = ask(path, f"{path} {stream}", stream=stream)
            assert (await rig.post(path, body)).text == (await rig.alone(path, body)).text != ""
    assert await prefill.count("fetched") - fetched == 8
    assert await rig.metric("kvferry_handoffs_total", outcome="used") == 8
    await rig.settled()


async def test_ascends_legs_are_those_of_its_own_proxy(rig):
    """Its connector keeps the cache only for a request that ends by length."""
    tickets = []

    async def notes_the_ticket(leg):
        reply = (await leg.serve()).json
        tickets.append(reply["kv_transfer_params"])
        return web.json_response(reply)

    prefill, decode = await rig.pair(connector="mooncake")
    prefill.script = notes_the_ticket
    assert (await rig.post(CHAT, ask(CHAT, stop_token_ids=[5], min_tokens=3))).is_complete
    first = prefill.legs[0]
    assert first.params == {"do_remote_decode": True, "do_remote_prefill": False}
    assert first.body["max_tokens"] == first.body["min_tokens"] == 1
    assert "stop_token_ids" not in first.body
    assert decode.legs[0].params == tickets[0] and "remote_multi_nodes_meta_mapping" in tickets[0]


async def test_a_request_that_ascend_hands_back_is_served_again(rig):
    async def preempts(leg):
        reply = (await leg.serve()).json
        reply["choices"][0] |= {"text": "", "finish_reason": "stop", "stop_reason": "recomputed"}
        return web.json_response(reply)

    _, decode = await rig.pair(connector="mooncake")
    decode.script = once(preempts)
    body = ask(COMPLETIONS)
    assert (await rig.post(COMPLETIONS, body)).text == (await rig.alone(COMPLETIONS, body)).text


@pytest.mark.parametrize("connector", ["moriio", "moriio-read"])
async def test_an_old_moriio_build_gets_the_addresses_in_the_request_id(rig, connector):
    for role in ("prefill", "decode"):
        engine = await rig.engine(role, connector=connector)
        engine.record = {"dialect": {"connector": connector, "vllm": "0.23.0"}}
    await rig.start()
    assert (await rig.post(CHAT, ask(CHAT))).is_complete
    ids = {engine.legs[-1].headers["x-request-id"] for engine in rig.engines}
    first, second = (f"host:{HOST},handshake:6301,notify:{e.side_port}" for e in rig.engines)
    assert len(ids) == 1
    assert ids.pop().startswith(f"___prefill_addr_{first}___decode_addr_{second}_")


@pytest.mark.parametrize("connector", ["moriio", "moriio-read"])
async def test_moriio_engines_register_themselves(rig, connector):
    port = free_ports()
    await rig.start(discovery_port=port)
    for role in ("prefill", "decode"):
        await rig.engine(role, "-dp=2", connector=connector, proxy_ip=HOST, proxy_ping_port=port)
    await until(lambda: rig.gateway.why_not_ready() is None)
    ranks = (await rig.control("GET", "/ranks")).json
    assert [(rank["connector"], rank["rank"]) for rank in ranks] == [
        (connector, index) for index in (0, 1, 0, 1)
    ]
    assert (await rig.post(CHAT, ask(CHAT))).text == (await rig.alone(CHAT, ask(CHAT))).text


HYBRID = ("-dp=4", "--data-parallel-hybrid-lb", "--data-parallel-size-local=2")
BALANCING = {
    "internal": [("-dp=4",)],
    "hybrid": [(*HYBRID, f"--data-parallel-start-rank={first}") for first in (0, 2)],
    "external": [("-dp=4", f"--data-parallel-rank={rank}") for rank in range(4)],
    "multi-port": [
        ("-dp=4", "--data-parallel-multi-port-external-lb", "--data-parallel-size-local=4")
    ],
}


@pytest.mark.parametrize("mode", BALANCING)
async def test_every_dp_rank_is_found_and_reached_under_each_balancing_mode(rig, mode):
    """The router is given bare URLs. The engines' own tickets say which rank served."""
    urls = {"prefill": [], "decode": []}
    for role, found in urls.items():
        for flags in BALANCING[mode]:
            engine = await rig.engine(role, *flags, env={"KVFERRY_SIM_SPEED": 2})
            offsets = range(4 if mode == "multi-port" else 1)
            found += [f"http://{HOST}:{engine.port + offset}" for offset in offsets]
    await rig.start(registers=False, **urls)
    await rig.all_proved()
    replies = await asyncio.gather(*(rig.post(CHAT, ask(CHAT, f"{n}" * 99)) for n in range(16)))
    legs = {leg.headers["x-request-id"]: leg for e in rig.engines for leg in e.legs}
    for role in urls:
        assert {reply.headers[f"x-kvferry-{role}-rank"] for reply in replies} == set("0123")
    for reply in replies:
        issuer = legs[reply.headers["x-request-id"]].params["remote_engine_id"]
        assert issuer.endswith(f"_dp{reply.headers['x-kvferry-prefill-rank']}")
    await rig.settled()


async def test_moriio_is_told_the_global_rank_and_every_node_of_its_peer(rig):
    flags = (*HYBRID, "--data-parallel-start-rank=2")
    prefill = await rig.engine("prefill", *flags, connector="moriio")
    decode = await rig.engine("decode", connector="moriio")
    channel = {"host": HOST, "port": 6301, "notify_port": prefill.side_port}
    prefill.record = {"side_channel": channel | {"hosts": ["node-a.invalid", HOST]}}
    await rig.start()
    answer = await rig.post(CHAT, ask(CHAT))
    params, rank = decode.legs[0].params, int(answer.headers["x-kvferry-prefill-rank"])
    assert answer.is_complete and params["is_request_leader"]
    assert params["remote_dp_rank"] == rank >= 2
    assert (params["remote_dp_size"], params["remote_dp_size_local"]) == (4, 2)
    assert prefill.legs[0].headers["x-data-parallel-rank"] == str(rank - 2)


@every_connector
async def test_handoff_replayed(rig, connector):
    async def fetches_and_fails(leg):
        await leg.serve()
        return await answers(500)(leg)

    prefill, *decodes = await rig.pair(connector=connector, num_decodes=2)
    decodes[0].script = decodes[1].script = once(fetches_and_fails)
    assert (await rig.post(CHAT, ask(CHAT))).text == (await rig.alone(CHAT, ask(CHAT))).text
    assert len({ticket_of(decode.legs[0]) for decode in decodes}) == len(prefill.legs) == 2
    assert await prefill.count("stale_reads") == 0
    await rig.settled()


@pytest.mark.parametrize("connector", IN_TURN)
async def test_handoff_expired_in_queue(rig, connector):
    env = {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": 1}
    for role in ("prefill", "decode"):
        await rig.engine(role, connector=connector, env=env, kv_lease_duration=1, defer_timeout=1)
    await rig.start(lease=1, retries=10)
    prefill, decode = rig.engines
    decode.faults.stalled = True
    request = asyncio.create_task(rig.post(CHAT, ask(CHAT)))
    await asyncio.sleep(1.5)
    decode.faults.stalled = False
    assert (await request).text == (await rig.alone(CHAT, ask(CHAT))).text
    assert await prefill.count("stale_reads") == 0
    if connector in ("mooncake", "moriio-read"):  # Nothing renews their leases.
        assert await rig.metric("kvferry_handoffs_total", outcome="expired") >= 1


async def test_handoff_expired_in_queue_is_never_sent(rig):
    _, decode = await rig.pair()
    rig.gateway.settings.lease = 1e-9
    answer = await rig.post(CHAT, ask(CHAT))
    assert (answer.status, answer.error["code"]) == (504, "handoff_expired") and not decode.legs


@every_connector
async def test_handoff_never_fetched(rig, connector):
    """vLLM 0.36 shortens an answer that does not fit, but refuses a limit above the context."""
    await rig.pair("--max-model-len=512", connector=connector)
    body = ask(COMPLETIONS, [7] * 400, 600)
    for answer in await asyncio.gather(*(rig.post(COMPLETIONS, body) for _ in range(50))):
        assert answer.status == 400 and "maximum context length" in answer.error["message"]
    await rig.settled()


async def test_handoff_never_fetched_by_the_rust_frontend(rig):
    """It tells P nothing of a refusal, so the router has D fetch the cache for one token."""
    prefill, decode = await rig.engine("prefill"), await rig.engine("decode")
    decode.record = {"dialect": {"connector": "nixl", "frontend": "rust"}}
    decode.script = once(answers(400))
    await rig.start()
    assert (await rig.post(CHAT, ask(CHAT))).status == 400
    await rig.settled()
    assert await rig.metric("kvferry_handoffs_total", outcome="released") == 1
    assert await prefill.count("expired") == 0


@every_connector
@pytest.mark.parametrize("num_bytes", [10, 300_000])
async def test_handoff_client_gone_while_prefill_works(rig, connector, num_bytes):
    prefill, decode = await rig.pair(connector=connector)
    prefill.script = hangs
    _, writer = await rig.connect(CHAT, ask(CHAT, "x" * num_bytes))
    await until(lambda: prefill.legs)
    writer.close()
    await until(lambda: prefill.num_open_legs == decode.num_open_legs == 0)
    await rig.settled()


@pytest.mark.parametrize("connector", IN_TURN)
async def test_handoff_client_gone_just_after_prefill_answered(rig, connector):
    prefill, decode = await rig.pair(connector=connector)

    async def answers_as_the_client_leaves(leg):
        reply = await leg.serve()
        # The reply is on its way while the router learns that the client has left.
        head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(reply.body)
        writer.transport.abort()
        await asyncio.sleep(0)
        leg.request.transport.write(head + reply.body)
        await hangs(leg)

    prefill.script = answers_as_the_client_leaves
    _, writer = await rig.connect(CHAT, ask(CHAT, limit=100_000))
    await until(lambda: decode.legs)
    await rig.settled()
    assert await prefill.count("expired") == 0


@every_connector
async def test_handoff_client_gone_while_it_waits_on_decode(rig, connector):
    prefill, decode = await rig.pair(connector=connector)
    generated, decode.faults.stalled = await decode.count("generated"), True
    _, writer = await rig.connect(CHAT, ask(CHAT))
    await until(lambda: decode.count("waiting"))
    await until(lambda: prefill.count("leases"))
    writer.close()
    await rig.settled()
    assert await decode.count("generated") == generated
    assert await rig.metric("kvferry_requests_total", status="499") == 1


async def test_a_client_that_leaves_mid_stream_stops_the_decode(rig):
    await rig.engine("prefill")
    decode = await rig.engine("decode", env={"KVFERRY_SIM_SPEED": 10})
    await rig.start()
    reader, writer = await rig.connect(CHAT, ask(CHAT, limit=100_000, stream=True))
    await reader.readuntil(b"data:")
    assert await decode.count("running") == 1
    writer.close()
    await rig.settled()


async def test_a_ticket_is_released_through_another_decode_if_its_own_is_gone(rig):
    prefill, *decodes = await rig.pair(num_decodes=2, probe_interval=60)
    await decodes[0].kill()
    for n in range(2):
        assert (await rig.post(CHAT, ask(CHAT, f"{n}"))).headers["x-kvferry-decode"] == "d1"
    await rig.settled()
    assert await prefill.count("released") == 1


async def test_transfer_peer_restart_voids_the_old_incarnations_tickets(rig):
    prefill, decode = await rig.pair()

    async def restarts_before_its_reply_arrives(leg):
        reply = (await leg.serve()).json
        record = prefill.seen.declared.model_dump() | {"incarnation": "the next"}
        rig.gateway.fleet.register(prefill.name, EngineRecord(**record))
        return web.json_response(reply)

    prefill.script = once(restarts_before_its_reply_arrives)
    assert (await rig.post(CHAT, ask(CHAT))).is_complete
    assert (len(prefill.legs), len(decode.legs)) == (2, 1)


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_transfer_peer_restart_is_proved_again_before_use(rig, role):
    engine = next(engine for engine in await rig.pair(probe_interval=0.1) if engine.role == role)
    await engine.kill()
    await until(lambda: engine.seen.state == "down")
    engine.trial_script = answers(500)
    engine.trials.clear()
    await engine.start()
    await until(lambda: engine.trials)
    assert (await rig.get("/ready")).status == 503
    engine.trial_script = None
    await rig.ready()
    for text in ("short", "long" * 100_000):
        body = ask(CHAT, text)
        assert (await rig.post(CHAT, body)).text == (await rig.alone(CHAT, body)).text


@pytest.mark.parametrize("stream", [False, True])
async def test_transfer_no_outcome_is_an_error_and_is_counted(rig, stream):
    prefill, decode = await rig.pair(retries=1)
    decode.faults.broken_links = [prefill.side_port]
    answer = await rig.post(CHAT, ask(CHAT, stream=stream))
    assert answer.error and not answer.text
    assert await rig.metric("kvferry_retries_total", cause="engine_error") == 1
    await rig.settled()


@pytest.mark.parametrize("connector", ["nixl-push", "moriio"])
async def test_transfer_no_outcome_has_a_deadline(rig, connector):
    _, decode = await rig.pair(connector=connector)
    rig.gateway.settings.first_token_timeout = rig.gateway.settings.prefill_timeout = 0.5
    decode.script = hangs
    assert (await rig.post(CHAT, ask(CHAT, stream=True))).status == 504
    await until(lambda: decode.num_open_legs == 0)


async def test_a_failed_prefill_ends_the_decode_leg_that_runs_beside_it(rig):
    prefill, decode = await rig.pair(connector="moriio", retries=0)
    prefill.script = answers(500)
    assert (await rig.post(CHAT, ask(CHAT))).status == 500
    await until(lambda: decode.legs and decode.num_open_legs == 0)
