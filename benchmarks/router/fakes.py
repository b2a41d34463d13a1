"""Engines that cost almost nothing, so that a router's cost stands out.

    python -m benchmarks.router.fakes PREFILL_PORTS DECODE_PORTS

A request's `max_tokens` is the number of chunks. Like vLLM, a fake adds token ids when it is asked
for them, with one id for each four bytes of the request in the first chunk.
"""

import asyncio
import functools
import json
import re
import resource
import sys
from collections import Counter
from typing import cast

import httptools
import uvloop

STEP_S = 0.02
_FLOOD_CHUNKS = 500
_MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_ENVELOPE = (
    b'data: {"id":"chatcmpl-9f1c2b7a5d3e4f60a8b9c0d1e2f30415","object":"chat.completion.chunk",'
    b'"created":1799000000,"model":"m","choices":[{"index":0,"delta":{"content":" the"},'
    b'"logprobs":null,"finish_reason":null,"token_ids":%b}]%b}\n\n'
)
_PREFILLED = {
    "id": "chatcmpl-0",
    "object": "chat.completion",
    "model": "m",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "a"}, "finish_reason": "length"}
    ],
    "usage": {"prompt_tokens": 250, "total_tokens": 251, "completion_tokens": 1},
    "kv_transfer_params": {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [list(range(16))],
        "remote_engine_id": "fake",
        "remote_request_id": "chatcmpl-0-a1b2c3d4",
        "remote_host": "127.0.0.1",
        "remote_port": 5600,
        "tp_size": 1,
    },
}


def _whole(body: object) -> bytes:
    data = json.dumps(body, separators=(",", ":")).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(data) + data


def _framed(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


@functools.cache
def _chunk(has_ids: bool, num_prompt_tokens: int = 0) -> bytes:
    prompt = b""
    if has_ids and num_prompt_tokens:
        ids = (b"%d" % (at * 7919 % 150_000) for at in range(num_prompt_tokens))
        prompt = b',"prompt_token_ids":[%b]' % b",".join(ids)
    return _framed(_ENVELOPE % (b"[1820]" if has_ids else b"null", prompt))


_PREFILL_REPLY = _whole(_PREFILLED)
_MODELS_REPLY = _whole({"object": "list", "data": [{"id": "m", "object": "model"}]})
_END = _framed(b"data: [DONE]\n\n") + b"0\r\n\r\n"


class Fleet:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.streams: set[Fake] = set()
        # While it is set, a stream stays open after its last chunk.
        self.is_holding = False
        self.chunks_per_step = 1

    async def step_forever(self) -> None:
        while True:
            await asyncio.sleep(STEP_S)
            for stream in list(self.streams):
                stream.step()


class Fake(asyncio.Protocol):
    def __init__(self, fleet: Fleet, is_prefill: bool) -> None:
        self._fleet, self._is_prefill = fleet, is_prefill
        self._parser = httptools.HttpRequestParser(self)
        self._parts: list[bytes] = []
        self._num_left, self._has_ids, self._path = 0, False, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._fleet.streams.discard(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path = url

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)

    def on_message_complete(self) -> None:
        body, fleet = b"".join(self._parts), self._fleet
        self._parts.clear()
        if self._path in (b"/counts", b"/hold", b"/let-go", b"/flood"):
            if self._path == b"/flood":
                fleet.chunks_per_step = _FLOOD_CHUNKS
            elif self._path != b"/counts":
                fleet.is_holding = self._path == b"/hold"
            self._transport.write(_whole(fleet.counts))
        elif self._path != b"/v1/chat/completions":
            self._transport.write(_PREFILL_REPLY if body else _MODELS_REPLY)
        elif self._is_prefill:
            fleet.counts["prefills"] += 1
            self._transport.write(_PREFILL_REPLY)
        else:
            fleet.counts["decodes"] += body.rfind(b'"remote_block_ids"') >= 0
            self._start_stream(body)

    def step(self) -> None:
        if self._num_left:
            if not self._transport.get_write_buffer_size():
                self._send(_chunk(self._has_ids) * self._fleet.chunks_per_step)
        elif not self._fleet.is_holding:
            self._send(b"")

    def _start_stream(self, body: bytes) -> None:
        limit = _MAX_TOKENS.match(body, body.rfind(b'"max_tokens"'))
        assert limit
        self._num_left, self._has_ids = int(limit[1]), b'"return_token_ids":true' in body[-2048:]
        self._fleet.streams.add(self)
        self._send(_STREAM_HEAD + _chunk(self._has_ids, len(body) // 1024 * 256))

    def _send(self, data: bytes) -> None:
        self._num_left -= bool(data)
        self._fleet.counts["chunks"] += bool(data)
        if not (self._num_left or self._fleet.is_holding):
            self._fleet.streams.discard(self)
            data += _END
        self._transport.write(data)


async def _serve(prefill_ports: str, decode_ports: str) -> None:
    fleet, loop = Fleet(), asyncio.get_running_loop()
    for ports, is_prefill in ((prefill_ports, True), (decode_ports, False)):
        for port in ports.split(","):
            factory = functools.partial(Fake, fleet, is_prefill)
            await loop.create_server(factory, "127.0.0.1", int(port), backlog=16384)
    await fleet.step_forever()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(_serve(*sys.argv[1:]))
