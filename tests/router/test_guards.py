"""Bad input gets a quick error in the shape of the API that was called."""

import asyncio
import json
import socket
import ssl

import aiohttp
import pytest
import trustme

from kvferry_router.auth import client_keys
from kvferry_router.errors import GatewayError, StartupError
from kvferry_router.settings import Settings
from tests.support.gateway import APIS, CHAT, CONTROL, MESSAGES, Answer, ask, until
from tests.support.vllm import HOST


def assert_error(path, answer, status, words):
    assert answer.status == status and words in answer.json["error"]["message"]
    if path == MESSAGES:
        assert answer.json["type"] == "error" and answer.error.keys() == {"type", "message"}
    else:
        assert answer.error.keys() == {"type", "message", "param", "code"}


async def answer_on(reader):
    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 60)
    headers = dict(line.split(": ") for line in head.decode().split("\r\n")[1:-2])
    body = await reader.readexactly(int(headers["content-length"]))
    return Answer(int(head.split()[1]), headers, body)


BAD_BODIES = {
    b'{"prompt": "hi"': "not JSON",
    b"": "not JSON",
    b'{"\xff": 1}': "not JSON",
    b'{"a":1} {"a":2}': "not JSON",
    b"[]": "JSON object",
    b'{"a":' + b"[" * 1_000_000: "nested too deeply",
    b'{"a":' * 1_000_000 + b"1" + b"}" * 1_000_000: "nested too deeply",
}


@pytest.mark.parametrize("path", APIS)
async def test_a_bad_body_is_refused_before_any_engine_sees_it(rig, path):
    prefill, decode = await rig.pair()
    for body, words in BAD_BODIES.items():
        assert_error(path, await rig.post(path, body), 400, words)
    assert not prefill.legs and not decode.legs
    assert (await rig.post(path, b"\xef\xbb\xbf" + json.dumps(ask(path)).encode())).is_complete
    await rig.settled()


@pytest.mark.parametrize("path", APIS)
async def test_an_oversized_body_is_refused_before_it_is_sent(rig, path):
    await rig.start()
    reader, writer = await asyncio.open_connection(HOST, rig.port)
    writer.write(f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: 134217729\r\n\r\n".encode())
    assert_error(path, await answer_on(reader), 413, "128 MiB")
    writer.close()


async def test_an_oversized_body_of_unstated_length_is_refused(rig):
    async def parts():
        for _ in range(10):
            yield b" " * 1000

    await rig.start(max_body=5000)
    assert_error(CHAT, await rig.post(CHAT, parts()), 413, "5000 bytes")
    await rig.settled()


async def test_all_bodies_together_have_a_budget(rig):
    await rig.pair(max_body=5000, max_buffered=6000)
    body = ask(CHAT, "x" * 4000)
    _, writer = await rig.connect(CHAT, body, num_sent_bytes=3900)
    await until(lambda: rig.gateway.admission.num_buffered_bytes)
    assert_error(CHAT, await rig.post(CHAT, body), 429, "max_buffered")
    writer.close()
    await rig.settled()
    assert (await rig.post(CHAT, body)).is_complete


@pytest.mark.parametrize("path", APIS)
async def test_a_stalled_upload_is_answered_and_closed(rig, path):
    await rig.start(upload_timeout=0.2)
    reader, writer = await rig.connect(path, ask(path), num_sent_bytes=5)
    assert_error(path, await answer_on(reader), 408, "upload_timeout")
    assert await reader.read() == b""
    writer.close()
    await rig.settled()


@pytest.mark.parametrize("key", ["", "right"])
async def test_a_trickled_upload_is_cut_off_even_after_a_refusal(rig, key):
    await rig.start(upload_timeout=0.3, api_key="right")
    reader, writer = await rig.connect(CHAT, ask(CHAT, "x" * 99_999), 1, f"x-api-key: {key}\r\n")

    def is_cut_off():
        if not writer.is_closing():
            writer.write(b" ")
        return writer.is_closing()

    assert (await asyncio.gather(answer_on(reader), until(is_cut_off)))[0].status in (401, 408)


@pytest.mark.parametrize("head", [b"", b"POST /v1/chat", b"GET / HTTP/1.1\r\nx: " + b"y" * 99_999])
async def test_a_head_that_never_ends_is_cut_off(rig, head):
    await rig.start(upload_timeout=0.2)
    reader, writer = await asyncio.open_connection(HOST, rig.port)
    writer.write(head)
    await until(lambda: writer.is_closing() or reader._eof)
    writer.close()


@pytest.mark.parametrize("path", APIS)
async def test_keys(rig, path):
    await rig.pair(api_key="old, new")
    assert_error(path, await rig.post(path, ask(path)), 401, "No key")
    for wrong in ({"Authorization": "Bearer ol"}, {"x-api-key": "old, new"}, CONTROL):
        assert_error(path, await rig.post(path, ask(path), wrong), 401, "wrong")
    for right in ({"Authorization": "Bearer old"}, {"x-api-key": "new"}):
        assert (await rig.post(path, ask(path), right)).is_complete
    assert (await rig.get("/v1/models")).status == 401
    assert {(await rig.get(open_)).status for open_ in ("/health", "/ready", "/metrics")} == {200}


def test_off_loopback_a_key_is_made_up_and_kept_private(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(GatewayError):
        client_keys(Settings(host="0.0.0.0")).check({})
    (file,) = tmp_path.glob("kvferry/*.key")
    key = file.read_text().strip()
    assert file.stat().st_mode & 0o077 == 0 and key not in caplog.text
    client_keys(Settings(host="0.0.0.0")).check({b"x-api-key": key.encode()})
    client_keys(Settings(host="0.0.0.0", auth="none")).check({})


async def test_a_held_router_serves_only_the_control_token(rig):
    await rig.pair(hold=True, api_key="key")
    for headers in ({}, {"x-api-key": "key"}):
        assert_error(CHAT, await rig.post(CHAT, ask(CHAT), headers), 503, "not open yet")
        assert (await rig.get("/ready", headers)).status == 503
    assert (await rig.post(CHAT, ask(CHAT), CONTROL)).is_complete
    assert (await rig.get("/ready", CONTROL)).status == (await rig.get("/health")).status == 200


async def test_tls(rig, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "router.pem"
    with pytest.raises(StartupError, match="cannot load a PEM"):
        await rig.start(tls_cert=pem)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    await rig.pair(tls_cert=pem)
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    url, body = f"https://{HOST}:{rig.port}{CHAT}", ask(CHAT, limit=50, stream=True)
    async with rig.session.post(url, json=body, ssl=context) as response:
        assert Answer(200, {}, await response.read()).text == (await rig.alone(CHAT, body)).text
    with pytest.raises(aiohttp.ClientError):
        await rig.get("/health")


async def test_a_client_that_stops_reading_holds_the_engine_back_and_is_dropped(rig):
    chunk = {"choices": [{"index": 0, "delta": {"content": "x" * 60_000}}]}
    event, num_written_bytes = b"data: %b\n\n" % json.dumps(chunk).encode(), 0

    def endless():
        nonlocal num_written_bytes
        while num_written_bytes < 1 << 28:
            num_written_bytes += len(event)
            yield event

    _, decode = await rig.pair(client_timeout=2)
    decode.script = lambda leg: leg.stream(endless())
    _, writer = await rig.connect(CHAT, ask(CHAT, stream=True))
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    writer.transport.pause_reading()
    await until(lambda: decode.legs and not decode.num_open_legs)
    assert 0 < num_written_bytes < 1 << 26  # Most of it lies in the kernel's buffers.
    await until(lambda: rig.gateway.admission.num_active == 0)
    writer.close()
