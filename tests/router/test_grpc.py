"""The gRPC service, through a client that knows only what reflection tells it."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvferry_router
from kvferry_router.errors import StartupError
from tests.support.gateway import CHAT, COMPLETIONS, ask, dies_after, once, until
from tests.support.grpc_client import SERVICE, generate
from tests.support.vllm import HOST, free_ports

HI = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
def port():
    return free_ports()


async def failure(port, request, **options):
    with pytest.raises(grpc.RpcError) as raised:
        await generate(port, request, **options)
    return raised.value.code().name, raised.value.details()


def test_the_compiled_schema_is_that_of_the_proto_file(tmp_path):
    package = Path(kvferry_router.__file__).parent
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{package.parent}"]
    subprocess.run(
        [*command, f"-o{tmp_path}/out", "kvferry_router/rpc/inference.proto"], check=True
    )
    assert (tmp_path / "out").read_bytes() == (package / "rpc/inference.binpb").read_bytes()


@pytest.mark.parametrize(
    ("request_", "path", "body"),
    [
        ({"chat": HI}, CHAT, HI),
        ({"prompt": "hi", "stop": ["e"]}, COMPLETIONS, {"prompt": "hi", "stop": ["e"]}),
        ({"prompt_token_ids": {"ids": [1, 2]}}, COMPLETIONS, {"prompt": [1, 2]}),
        ({"extra_json": json.dumps(HI | {"max_tokens": 2})}, CHAT, HI),
    ],
)
async def test_a_call_gives_what_http_gives(rig, port, request_, path, body):
    _, decode = await rig.pair(grpc_port=port)
    metadata = {"x-request-id": "mine", "traceparent": "00-1-2-01"}
    responses, returned = await generate(port, request_ | {"max_tokens": 9}, metadata)
    expected = (await rig.alone(path, body | {"max_tokens": 9})).json
    assert (
        "".join(r.text for r in responses) == (await rig.post(path, body | {"max_tokens": 9})).text
    )
    assert responses[-2].finish_reason == expected["choices"][0]["finish_reason"]
    assert responses[-1].usage.completion_tokens == expected["usage"]["completion_tokens"]
    assert (returned["x-request-id"], returned["x-kvferry-prefill"]) == ("mine", "p0")
    assert decode.legs[0].headers["traceparent"] == "00-1-2-01"
    await rig.settled()


async def test_transfer_params_cannot_be_set(rig, port):
    engines = await rig.pair(grpc_port=port)
    smuggled = {"kv_transfer_params": {"remote_host": "smuggled.invalid"}}
    await generate(
        port, {"chat": HI, "extra_json": json.dumps(smuggled | {"vllm_xargs": smuggled})}
    )
    assert not any(b"smuggled" in engine.legs[0].raw for engine in engines)


async def test_a_broken_stream_is_resumed_or_ends_with_an_error_status(rig, port):
    _, decode = await rig.pair(grpc_port=port)
    decode.script = once(dies_after(4))
    responses, _ = await generate(port, {"chat": HI, "max_tokens": 8})
    assert "".join(r.text for r in responses) == (await rig.alone(CHAT, ask(CHAT))).text
    decode.script = once(dies_after(4))
    code, details = await failure(port, {"chat": HI, "extra_json": '{"n": 2}'})
    assert code == "UNAVAILABLE" and "cannot be continued" in details


async def test_each_refusal_has_its_status(rig, port):
    await rig.pair("--max-model-len=99", grpc_port=port, api_key="key", max_body=5000)
    assert (await failure(port, {"chat": HI}))[0] == "UNAUTHENTICATED"
    for request, code, words in (
        ({}, "INVALID_ARGUMENT", "Give one of"),
        ({"chat": HI, "extra_json": "{"}, "INVALID_ARGUMENT", "extra_json"),
        ({"chat": HI, "max_tokens": 100}, "INVALID_ARGUMENT", "maximum context length"),
        ({"chat": HI, "model": "other"}, "NOT_FOUND", "does not exist"),
        ({"prompt": "x" * 5000}, "RESOURCE_EXHAUSTED", "5000"),
    ):
        found = await failure(port, request, metadata={"authorization": "Bearer key"})
        assert found[0] == code and words in found[1]
    await rig.settled()


async def test_a_cancelled_call_frees_everything(rig, port):
    _, decode = await rig.pair(grpc_port=port)
    decode.faults.stalled = True
    call = asyncio.create_task(generate(port, {"chat": HI}))
    await until(lambda: decode.count("waiting"))
    call.cancel()
    await rig.settled()


async def test_health_follows_readiness(rig, port):
    async def status():
        request = health_pb2.HealthCheckRequest(service=SERVICE)
        found = await health_pb2_grpc.HealthStub(channel).Check(request)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(found.status)

    async def is_serving():
        return await status() == "SERVING"

    await rig.start(grpc_port=port)
    async with grpc.aio.insecure_channel(f"{HOST}:{port}") as channel:
        assert await status() == "NOT_SERVING"
        (await rig.engine("aggregated")).register()
        await until(is_serving)


async def test_tls_and_a_port_in_use(rig, port, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "router.pem"
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    with pytest.raises(StartupError, match="cannot listen for gRPC"):
        await rig.start(grpc_port=rig.port)
    await rig.pair(grpc_port=port, tls_cert=pem)
    responses, _ = await generate(port, {"chat": HI}, authority_pem=authority.cert_pem.bytes())
    assert responses[0].text
