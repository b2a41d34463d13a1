"""The HTTP routes, as one bare ASGI application. FastAPI serves only the control API."""

import asyncio
import re

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import Message, Receive, Scope, Send

from kvferry_router import apis
from kvferry_router.auth import ControlToken, Keys
from kvferry_router.body import Body
from kvferry_router.call import Call
from kvferry_router.client import Client
from kvferry_router.control import control_app
from kvferry_router.errors import JSON_TYPE, GatewayError, Reply
from kvferry_router.gateway import Gateway
from kvferry_router.lookups import RESPONSE_ID
from kvferry_router.pins import Pin

_STORED_RESPONSE = re.compile(
    rf"GET /v1/responses/({RESPONSE_ID})|POST /v1/responses/({RESPONSE_ID})/cancel"
)
_SERVED_PATHS = [*apis.GENERATION, *(path for _, path in apis.LOOKUPS)]
_MAX_CONTROL_BYTES = 1 << 16


class Routes:
    def __init__(self, gateway: Gateway, keys: Keys) -> None:
        self._gateway, self._keys, self._settings = gateway, keys, gateway.settings
        self._token = ControlToken(self._settings)
        self._control = control_app(gateway.fleet, self._token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, connection = Client(scope, receive, send), scope["connection"]
        method, path, gateway = scope["method"], scope["path"], self._gateway
        api = apis.GENERATION.get(path)
        connection.handler = handler = asyncio.current_task()
        try:
            try:
                if api and method == "POST":
                    pin = Pin.asked_in(client.headers)
                    (self._token if pin else self._keys).check(client.headers)
                    data = await self._read(client, self._settings.max_body)
                    call = Call(Body.parse(api, data), scope["headers"], pin)
                    reply = await gateway.journey(call, client).run()
                elif path.startswith("/control/"):
                    return await self._ask_control(client, send)
                else:
                    reply = await self._other(client, method, path)
            except GatewayError as error:
                if api:
                    gateway.metrics.requests[api.name, error.status] += 1
                reply = (api or apis.LOOKUPS.get((method, path), apis.CHAT)).error_reply(error)
            if reply is None:
                return await client.close()
            await client.answer(
                reply, must_close=reply.status == 408 or gateway.admission.is_closed
            )
        except asyncio.CancelledError:
            connection.transport.abort()
        finally:
            gateway.admission.buffer(-client.num_body_bytes)
            if connection.handler is handler:
                connection.handler = None

    async def _other(self, client: Client, method: str, path: str) -> Reply:
        lookups = self._gateway.lookups
        if path == "/ready" and self._settings.hold:
            self._keys.check(client.headers)
        if method in ("GET", "HEAD") and (reply := self._status(path)):
            return reply
        self._keys.check(client.headers)
        if api := apis.LOOKUPS.get((method, path)):
            if method == "GET":
                return await lookups.ask_any(path, None)
            data = await self._read(client, self._settings.max_body)
            call = Call(Body.parse(api, data), client.scope["headers"])
            return await lookups.ask_any(path, call.body.leg({}), call.header_lines)
        if stored := _STORED_RESPONSE.fullmatch(f"{method} {path}"):
            return await lookups.ask_holder(
                stored[1] or stored[2], path, b"" if stored[2] else None
            )
        if path in _SERVED_PATHS:
            raise GatewayError(405, "method_not_allowed", f"{path} does not take {method}.")
        served = ", ".join(_SERVED_PATHS)
        raise GatewayError(404, "not_found", f"No such route. The router serves {served}.")

    def _status(self, path: str) -> Reply | None:
        if path == "/health":
            return Reply(200, [JSON_TYPE], b'{"status":"ok"}')
        if path == "/metrics":
            kind = (b"content-type", CONTENT_TYPE_LATEST.encode())
            return Reply(200, [kind], self._gateway.metrics.render())
        if path == "/ready":
            problem = self._gateway.why_not_ready()
            verdict = {"ready": problem is None, "reason": problem or "a proven route is usable"}
            return Reply(503 if problem else 200, [JSON_TYPE], msgspec.json.encode(verdict))
        return None

    async def _ask_control(self, client: Client, send: Send) -> None:
        body = await self._read(client, _MAX_CONTROL_BYTES)

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        # A bare `curl -d` calls its body a form.
        headers = list((client.headers | dict([JSON_TYPE])).items())
        await self._control({**client.scope, "headers": headers}, receive, send)

    async def _read(self, client: Client, limit_bytes: int) -> bytes:
        return await client.read(
            self._gateway.admission, limit_bytes, self._settings.upload_timeout
        )
