"""Operating the router: the control API, pinned requests, warm-up, restarts and shutdown."""

import asyncio
import signal
import sys

import pytest

from kvferry_router.errors import StartupError
from tests.support.gateway import (
    CHAT,
    CONTROL,
    answers,
    ask,
    dies_after,
    hangs,
    pin,
    until,
)
from tests.support.vllm import HOST


async def test_engines_are_added_listed_drained_and_removed(rig):
    await rig.start()
    assert (await rig.post(CHAT, ask(CHAT))).status == 503
    for role in ("prefill", "decode", "decode"):
        engine = await rig.engine(role)
        record = {"role": role, "url": engine.url, "incarnation": "first"}
        assert (await rig.control("PUT", f"/engines/{engine.name}", record)).status == 200
    await rig.ready()
    assert (await rig.control("GET", "/engines/d1/ready")).status == 200
    assert (await rig.control("POST", "/engines/d0/drain")).json["state"] == "draining"
    for n in range(4):
        assert (await rig.post(CHAT, ask(CHAT, f"{n}"))).headers["x-kvferry-decode"] == "d1"
    assert (await rig.control("DELETE", "/engines/d1")).status == 200
    assert (await rig.control("PUT", "/engines/d1", record)).json["state"] == "removed"
    assert [e["name"] for e in (await rig.control("GET", "/engines")).json] == ["p0", "d0"]
    assert (await rig.get("/ready")).status == 503
    await rig.control("PUT", "/engines/d1", record | {"incarnation": "second"})
    await until(lambda: rig.gateway.why_not_ready() is None)


async def test_a_drain_is_over_only_once_requests_and_handoffs_are(rig):
    _, decode = await rig.pair()
    decode.faults.stalled = True
    running = asyncio.create_task(rig.post(CHAT, ask(CHAT)))
    await until(lambda: decode.legs)
    for name in ("p0", "d0"):
        assert (await rig.control("POST", f"/engines/{name}/drain")).json["load"] == 1
    decode.faults.stalled = False
    assert (await running).is_complete
    await rig.settled()


async def test_the_control_api_has_a_schema_and_refuses_bad_calls(rig):
    await rig.start(api_key="key")
    assert "/control/ranks" in (await rig.get("/control/openapi.json")).json["paths"]
    assert (await rig.get("/control/engines", {"x-api-key": "key"})).status == 401
    assert (
        await rig.control("PUT", "/engines/x", {"role": "decode", "url": "ftp://"})
    ).status == 422
    assert (await rig.control("DELETE", "/engines/x")).status == 404


async def test_without_a_token_nothing_can_be_changed_or_pinned(rig):
    await rig.pair(control_token=None)
    assert (await rig.control("DELETE", "/engines/d0")).status == 403
    assert (await rig.post(CHAT, ask(CHAT), pin(decode="d0"))).status == 403


async def test_a_request_can_be_pinned_to_each_pair_of_ranks(rig):
    prefill, decode = await rig.pair("-dp=2", api_key="key")
    ranks = (await rig.control("GET", "/ranks")).json
    assert [(r["engine"], r["rank"]) for r in ranks] == [("p0", 0), ("p0", 1), ("d0", 0), ("d0", 1)]
    for first, second in ("01", "00", "11", "10"):
        headers = pin(prefill="p0", prefill_rank=first, decode="d0", decode_rank=second)
        answer = await rig.post(CHAT, ask(CHAT), headers)
        assert all(answer.headers[name] == headers[name] for name in headers.keys() - CONTROL)
        assert decode.legs[-1].params["remote_engine_id"].endswith(f"_dp{first}")
        assert decode.legs[-1].headers["x-data-parallel-rank"] == second
    alone = await rig.post(CHAT, ask(CHAT), pin(decode="d0", decode_rank=1))
    assert alone.text == answer.text and "x-kvferry-prefill" not in alone.headers
    assert len(prefill.legs) == 4 and not decode.legs[-1].params
    as_a_client = pin(decode="d0") | {"Authorization": "Bearer key"}
    assert (await rig.post(CHAT, ask(CHAT), as_a_client)).status == 401
    await rig.settled()


async def test_a_pin_that_cannot_hold_is_refused(rig):
    await rig.pair()
    for headers, fields, words in (
        (pin(decode="nobody"), {}, "must name an engine"),
        (pin(prefill="p0"), {}, "must name an engine"),
        (pin(decode="d0", decode_rank=1), {}, "from 0 to 0"),
        (pin(prefill="d0", decode="p0"), {}, "cannot hand off"),
        (pin(prefill="p0", decode="d0"), {"n": 2}, "many_sequences"),
    ):
        answer = await rig.post(CHAT, ask(CHAT, **fields), headers)
        assert answer.status == 400 and words in answer.error["message"]
    await rig.settled()


@pytest.mark.parametrize("script", [answers(500), dies_after(3)])
async def test_a_pinned_request_never_moves(rig, script):
    _, first, second = await rig.pair(num_decodes=2)
    first.script = script
    answer = await rig.post(CHAT, ask(CHAT, stream=True), pin(prefill="p0", decode="d0"))
    assert answer.error and (len(first.legs), len(second.legs)) == (1, 0)


def warmed_ranks(engine, num_tokens):
    legs = [leg for leg in engine.trials if len(leg.body["prompt"]) == num_tokens]
    assert all(leg.params for leg in legs) or engine.role == "aggregated"
    return sorted(leg.headers.get("x-data-parallel-rank", "0") for leg in legs)


async def test_each_rank_is_warmed_up_once_for_each_incarnation(rig):
    prefill, decode = await rig.engine("prefill", "-dp=3"), await rig.engine("decode", "-dp=2")
    await rig.start(warm_up_tokens=5000, probe_interval=0.05, probe_failures=1, probe_timeout=1)
    assert set(warmed_ranks(prefill, 5000)) == set("012")
    assert set(warmed_ranks(decode, 5000)) == set("01")
    assert await decode.count("external_kv_transfer") >= 3 * 5000
    decode.trials.clear()
    decode.faults.health_delay_s = 9
    await until(lambda: decode.seen.state == "down")
    decode.faults.health_delay_s = 0
    await rig.ready()
    assert decode.trials and not warmed_ranks(decode, 5000)
    await decode.kill()
    await decode.start()
    decode.register()
    await rig.ready()
    assert warmed_ranks(decode, 5000) == ["0", "1"]


async def test_an_engine_that_compiles_gets_no_traffic_and_outlasts_the_usual_deadlines(rig):
    engine = await rig.engine("aggregated", "--max-model-len=1000")

    async def compiles(leg):
        engine.faults.stalled = len(leg.body["prompt"]) > 900

    engine.trial_script = compiles
    short = dict.fromkeys(("first_token_timeout", "stall_timeout", "probe_timeout"), 0.5)
    await rig.start(False, warm_up_tokens=5000, probe_interval=0.05, queue_timeout=2, **short)
    engine.register()
    await until(lambda: engine.faults.stalled)
    refused = await rig.post(CHAT, ask(CHAT))
    assert refused.status == 503 and "warming up" in refused.error["message"]
    engine.faults.stalled = False
    await rig.ready()
    assert warmed_ranks(engine, 997) == ["0"] and not engine.legs


async def test_a_restarted_router_picks_its_engines_up_again(rig, tmp_path):
    file = tmp_path / "engines.json"
    await rig.pair(num_decodes=2, state_file=file)
    await rig.control("POST", "/engines/d0/drain")
    await rig.stop()
    await rig.start(registers=False, state_file=file)
    assert (await rig.post(CHAT, ask(CHAT))).headers["x-kvferry-decode"] == "d1"
    assert rig.engines[1].seen.state == "draining"
    await rig.stop()
    file.write_text("{")
    with pytest.raises(StartupError, match="not a router's state file"):
        await rig.start(state_file=file)


async def test_requests_that_outlast_a_shutdown_get_an_error(rig):
    _, decode = await rig.pair()
    decode.script = hangs
    running = asyncio.create_task(rig.post(CHAT, ask(CHAT)))
    await until(lambda: decode.legs)
    await rig.stop()
    assert ((await running).status, running.result().error["code"]) == (503, "shutdown")


async def route(*arguments):
    command = [sys.executable, "-c", "from kvferry.cli import main; main()", "route", *arguments]
    return await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)


async def test_the_command_serves_and_finishes_its_requests_on_sigterm(rig):
    prefill, decode = await rig.engine("prefill"), await rig.engine("decode")
    router = await route("--prefill", prefill.url, "--decode", decode.url, f"--port={rig.port}")
    try:
        while b"Listening" not in (line := await router.stderr.readline()):
            assert line
        assert (await rig.post(CHAT, ask(CHAT))).is_complete
        decode.faults.stalled = True
        running = asyncio.create_task(rig.post(CHAT, ask(CHAT, stream=True)))
        await until(lambda: len(decode.legs) == 2)
        router.send_signal(signal.SIGTERM)
        while b"Stopping" not in (line := await router.stderr.readline()):
            assert line
        assert (await rig.get("/ready")).status == (await rig.post(CHAT, ask(CHAT))).status == 503
        decode.faults.stalled = False
        assert (await running).is_complete and await router.wait() == 0
    finally:
        if router.returncode is None:
            router.kill()
            await router.wait()


async def test_the_command_names_what_is_wrong_with_a_call(rig):
    await rig.start()
    engine = f"{HOST}:{rig.port}"
    for arguments, status, words in (
        ((), 2, b"name the engines"),
        (("--prefill", engine), 2, b"both prefill and decode"),
        (("--aggregated", engine, "--set", "stall_timeout=soon"), 2, b"not a duration"),
        (("--aggregated", engine, f"--port={rig.port}"), 1, b"already in use"),
    ):
        router = await route(*arguments)
        _, said = await router.communicate()
        assert router.returncode == status and words in said and b"Traceback" not in said
