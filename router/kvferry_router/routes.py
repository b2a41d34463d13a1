"""The HTTP routes, as one bare handler on aiohttp's server."""

import asyncio
import re

import httpx
import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

from kvferry_router import apis
from kvferry_router.auth import Keys
from kvferry_router.body import Body
from kvferry_router.call import Call
from kvferry_router.control import control_app
from kvferry_router.errors import GatewayError, Headers, Reply
from kvferry_router.gateway import Gateway
from kvferry_router.lookups import RESPONSE_ID

_STORED_RESPONSE = re.compile(
    rf"GET /v1/responses/({RESPONSE_ID})|POST /v1/responses/({RESPONSE_ID})/cancel"
)
_MAX_CONTROL_BYTES = 1 << 16
_MIN_UPLOAD_BYTES_PER_S = 4096
_JSON = [("Content-Type", "application/json")]


class _EventSink:
    __slots__ = ("_is_chunked", "_request", "_transport", "response")

    def __init__(self, request: web.BaseRequest) -> None:
        self._request, self._transport = request, request.transport
        self._is_chunked = request.version >= HttpVersion11
        self.response: web.StreamResponse | None = None

    async def open(self, headers: Headers) -> None:
        self.response = web.StreamResponse(headers=headers)
        await self.response.prepare(self._request)

    async def write(self, events: bytes) -> None:
        assert self.response is not None
        await self.response.write(events)
        await self._request.writer.drain()

    def try_write(self, events: bytes) -> bool:
        # aiohttp's `write` is a coroutine, and waking a task costs more than the rest of a chunk.
        transport = self._transport
        if transport is None or transport.get_write_buffer_size() or transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._is_chunked else events)
        return True


class Routes:
    def __init__(self, gateway: Gateway, keys: Keys) -> None:
        self._gateway, self._keys, self._settings = gateway, keys, gateway.settings
        token = self._settings.control_token
        app = control_app(gateway.fleet, token.get_secret_value().strip() if token else "")
        self._control = httpx.ASGITransport(app)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path
        api = apis.GENERATION.get(path)
        sink = _EventSink(request)
        try:
            if api and request.method == "POST":
                reply = await self._generate(request, api, sink)
            else:
                reply = await self._other(request, path)
        except GatewayError as error:
            api = api or apis.LOOKUPS.get((request.method, path), apis.CHAT)
            if path in apis.GENERATION:
                self._gateway.metrics.requests[api.name, error.status] += 1
            reply = api.error_reply(error)
        except ConnectionError:
            reply = Reply(499, [], b"")
        if sink.response is not None:
            return sink.response
        assert reply
        response = web.Response(status=reply.status, headers=reply.headers, body=reply.body)
        if self._gateway.admission.is_closed or not request.content.is_eof():
            response.force_close()
        return response

    async def _generate(
        self, request: web.BaseRequest, api: apis.Api, sink: _EventSink
    ) -> Reply | None:
        self._authorize(request)
        data = await self._read(request, self._settings.max_body)
        try:
            return await self._gateway.journey(
                Call(Body.parse(api, data), request.raw_headers), sink
            ).run()
        finally:
            self._gateway.admission.buffer(-len(data))

    async def _other(self, request: web.BaseRequest, path: str) -> Reply:
        method, gateway = request.method, self._gateway
        if path.startswith("/control/"):
            return await self._ask_control(request)
        if method in ("GET", "HEAD") and (reply := self._status(path)):
            return reply
        self._authorize(request)
        if api := apis.LOOKUPS.get((method, path)):
            if method == "GET":
                return await gateway.lookups.ask_any(path, None)
            data = await self._read(request, self._settings.max_body)
            try:
                call = Call(Body.parse(api, data), request.raw_headers)
                return await gateway.lookups.ask_any(path, call.body.leg({}), call.header_lines)
            finally:
                gateway.admission.buffer(-len(data))
        if stored := _STORED_RESPONSE.fullmatch(f"{method} {path}"):
            return await gateway.lookups.ask_holder(
                stored[1] or stored[2], path, b"" if stored[2] else None
            )
        if path in apis.GENERATION or any(path == known for _, known in apis.LOOKUPS):
            raise GatewayError(405, "method_not_allowed", f"{path} does not take {method}.")
        served = ", ".join([*apis.GENERATION, *(known for _, known in apis.LOOKUPS)])
        raise GatewayError(404, "not_found", f"No such route. The router serves {served}.")

    def _status(self, path: str) -> Reply | None:
        if path == "/health":
            return Reply(200, _JSON, b'{"status":"ok"}')
        if path == "/metrics":
            return Reply(
                200, [("Content-Type", CONTENT_TYPE_LATEST)], self._gateway.metrics.render()
            )
        if path == "/ready":
            problem = self._gateway.why_not_ready()
            verdict = {"ready": problem is None, "reason": problem or "a proven route is usable"}
            return Reply(503 if problem else 200, _JSON, msgspec.json.encode(verdict))
        return None

    def _authorize(self, request: web.BaseRequest) -> None:
        self._keys.check(request.headers.get("Authorization"), request.headers.get("x-api-key"))

    async def _ask_control(self, request: web.BaseRequest) -> Reply:
        data = await self._read(request, _MAX_CONTROL_BYTES)
        self._gateway.admission.buffer(-len(data))
        url = f"http://router{request.rel_url.raw_path}"
        headers = httpx.Headers(request.raw_headers)
        headers["Content-Type"] = "application/json"
        answer = await self._control.handle_async_request(
            httpx.Request(request.method, url, headers=headers, content=data)
        )
        kept = [header for header in answer.headers.items() if header[0] != "content-length"]
        return Reply(answer.status_code, kept, await answer.aread())

    async def _read(self, request: web.BaseRequest, limit_bytes: int) -> bytes:
        """The whole body. Its size is then counted as buffered, for the caller to give back."""
        content, admission = request.content, self._gateway.admission
        if (request.content_length or 0) > limit_bytes:
            raise _too_large(limit_bytes)
        parts, num_bytes, began_s = [], 0, 0.0
        try:
            while not content.at_eof():
                part = content.read_nowait()
                if not part and not content.at_eof():
                    began_s = began_s or await _invite(request)
                    part = await self._read_more(
                        request, began_s + num_bytes / _MIN_UPLOAD_BYTES_PER_S
                    )
                if num_bytes + len(part) > limit_bytes:
                    raise _too_large(limit_bytes)
                admission.buffer(len(part))
                num_bytes += len(part)
                parts.append(part)
        except BaseException as error:
            admission.buffer(-num_bytes)
            if isinstance(error, web.RequestPayloadError | HttpProcessingError):
                raise GatewayError(400, "invalid_body", "The body's encoding is broken.") from None
            raise
        return b"".join(parts)

    async def _read_more(self, request: web.BaseRequest, due_s: float) -> bytes:
        """`due_s` is when an upload at the slowest allowed rate would have got this far."""
        timeout_s = self._settings.upload_timeout
        try:
            async with asyncio.timeout_at(
                min(due_s, asyncio.get_running_loop().time()) + timeout_s
            ):
                return await request.content.readany()
        except TimeoutError:
            message = f"The upload stalled for {timeout_s:g} s (upload_timeout)."
            raise GatewayError(408, "upload_timeout", message) from None


async def _invite(request: web.BaseRequest) -> float:
    """Tells a client that waits for it to start its upload, and returns the time."""
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    return asyncio.get_running_loop().time()


def _too_large(limit_bytes: int) -> GatewayError:
    size = f"{limit_bytes} bytes ({limit_bytes / (1 << 20):.3g} MiB)"
    return GatewayError(413, "body_too_large", f"The request body is over the limit of {size}.")
