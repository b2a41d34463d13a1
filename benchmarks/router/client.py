"""A light HTTP client, and the request bodies that the benchmarks send."""

import argparse
import asyncio
import inspect
import json
from typing import cast

import httptools


def chat_request(num_bytes: int, num_chunks: int, conversation: int = 0) -> bytes:
    """A streamed chat of about `num_bytes`, in messages of source code of up to 2 KB."""
    source = inspect.getsource(argparse)
    messages: list[dict[str, str]] = []
    body = {"model": "m", "messages": messages, "stream": True, "max_tokens": num_chunks}
    while (num_left := num_bytes - len(json.dumps(body))) > 40:
        start = (conversation * 131 + len(messages) * 1900) % (len(source) - 2000)
        content = source[start : start + min(1900, num_left - 35)]
        messages.append({"role": ("user", "assistant")[len(messages) % 2], "content": content})
    data = json.dumps(body).encode()
    head = (
        b"POST /v1/chat/completions HTTP/1.1\r\nhost: router\r\ncontent-type: application/json\r\n"
    )
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(data), data)


class Client(asyncio.Protocol):
    def __init__(self) -> None:
        self.num_requests = self.num_chunks = 0
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[int] | None = None

    @classmethod
    async def connect(cls, port: int) -> Client:
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    async def send(self, request: bytes) -> None:
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        if (status := await self._done) != 200:
            raise RuntimeError(f"The router answered {status}.")
        self.num_requests += 1

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(ConnectionError("The router closed the connection."))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.num_chunks += body.count(b"data: {")

    def on_message_complete(self) -> None:
        assert self._done
        self._done.set_result(self._parser.get_status_code())
