"""One HTTP request from a client: reading its body within limits, and answering it."""

import asyncio

from starlette.types import Message, Receive, Scope, Send

from kvferry_router.admission import Admission
from kvferry_router.errors import GatewayError, Headers, Reply

_MIN_UPLOAD_BYTES_PER_S = 4096


class Client:
    __slots__ = (
        "_receive",
        "_send",
        "_transport",
        "headers",
        "is_streaming",
        "num_body_bytes",
        "scope",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.is_streaming = False
        # Counted against the admission's budget until the request is over.
        self.num_body_bytes = 0
        self._transport: asyncio.Transport = scope["connection"].transport

    async def read(self, admission: Admission, limit_bytes: int, timeout_s: float) -> bytes:
        if int(self.headers.get(b"content-length", 0)) > limit_bytes:
            raise _too_large(limit_bytes)
        cycle = self.scope["connection"].cycle
        is_here = cycle and cycle.scope is self.scope and not cycle.more_body
        loop, parts = asyncio.get_running_loop(), []
        began_s = loop.time()
        while True:
            # An upload may pause for `timeout_s`, but may not fall that far behind the least rate.
            due_s = min(began_s + self.num_body_bytes / _MIN_UPLOAD_BYTES_PER_S, loop.time())
            message = await (self._receive() if is_here else self._receive_by(due_s, timeout_s))
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            part = message["body"]
            if self.num_body_bytes + len(part) > limit_bytes:
                raise _too_large(limit_bytes)
            admission.buffer(len(part))
            self.num_body_bytes += len(part)
            parts.append(part)
            if not message["more_body"]:
                # uvicorn stops reading after a large part, and would not see the client leave.
                self.scope["connection"].flow.resume_reading()
                return b"".join(parts)

    async def answer(self, reply: Reply, must_close: bool) -> None:
        headers = [*reply.headers, (b"content-length", b"%d" % len(reply.body))]
        if must_close:
            headers.append((b"connection", b"close"))
        await self._send(
            {"type": "http.response.start", "status": reply.status, "headers": headers}
        )
        await self._send({"type": "http.response.body", "body": reply.body})

    async def open(self, headers: Headers) -> None:
        self.is_streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    def try_write(self, events: bytes) -> bool:
        # ASGI's `send` is a coroutine, and waking a task costs more than all else in a chunk.
        transport = self._transport
        if transport.get_write_buffer_size() or transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(events), events))
        return True

    async def close(self) -> None:
        await self._send({"type": "http.response.body"})

    async def _receive_by(self, due_s: float, timeout_s: float) -> Message:
        try:
            async with asyncio.timeout_at(due_s + timeout_s):
                return await self._receive()
        except TimeoutError:
            message = f"The upload stalled for {timeout_s:g} s (upload_timeout)."
            raise GatewayError(408, "upload_timeout", message) from None


def _too_large(limit_bytes: int) -> GatewayError:
    size = f"{limit_bytes} bytes ({limit_bytes / (1 << 20):.3g} MiB)"
    return GatewayError(413, "body_too_large", f"The request body is over the limit of {size}.")
