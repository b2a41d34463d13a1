"""Generation, health and reflection over gRPC. A call takes the same journey as one over HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvferry_router import replies
from kvferry_router.apis import Json
from kvferry_router.auth import Keys
from kvferry_router.call import Call
from kvferry_router.errors import GatewayError, Headers, StartupError
from kvferry_router.events import event_json, split_events
from kvferry_router.gateway import Gateway
from kvferry_router.rpc import messages
from kvferry_router.settings import Settings

_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_FORWARDED = (b"traceparent", b"tracestate", b"baggage", b"x-")
_RETURNED = (b"x-request-id", b"x-kvferry-")
# The text of a status travels in metadata, of which clients take 8 KiB.
_MAX_DETAIL_CHARS = 600
_MAX_MESSAGE_BYTES = 2**31 - 1
_HEALTH_PERIOD_S = 0.1
_LAST_WRITES_S = 1.0


class _ResponseSink:
    def __init__(self, context: Any, timeout_s: float) -> None:
        self._context, self._timeout_s = context, timeout_s
        self.error: Json | None = None

    async def open(self, headers: Headers) -> None:
        ours = [(n.decode(), v.decode()) for n, v in headers if n.startswith(_RETURNED)]
        await self._context.send_initial_metadata(ours)

    async def write(self, events: bytes) -> None:
        for chunk in map(event_json, split_events(events)):
            if chunk.get("error"):
                self.error = chunk
            for response in messages.responses_of(chunk):
                async with asyncio.timeout(self._timeout_s):
                    await self._context.write(response)

    def try_write(self, events: bytes) -> bool:
        return False


class _Inference:
    def __init__(self, gateway: Gateway, keys: Keys) -> None:
        self._gateway, self._keys = gateway, keys

    async def generate(self, request: Any, context: Any) -> None:
        try:
            await self._generate(request, context)
        except GatewayError as error:
            is_ours = error.status >= 500
            usual = grpc.StatusCode.INTERNAL if is_ours else grpc.StatusCode.INVALID_ARGUMENT
            await context.abort(_CODES.get(error.status, usual), str(error)[:_MAX_DETAIL_CHARS])
        except TimeoutError:
            await context.abort(grpc.StatusCode.CANCELLED, "The client stopped reading.")

    async def _generate(self, request: Any, context: Any) -> None:
        gateway = self._gateway
        metadata = {
            name.encode(): value.encode()
            for name, value in context.invocation_metadata()
            if isinstance(value, str) and value.isprintable()
        }
        self._keys.check(metadata)
        headers = [header for header in metadata.items() if header[0].startswith(_FORWARDED)]
        sink, num_bytes = (
            _ResponseSink(context, gateway.settings.client_timeout),
            request.ByteSize(),
        )
        gateway.admission.buffer(num_bytes)
        try:
            reply = await gateway.journey(Call(messages.body_of(request), headers), sink).run()
        finally:
            gateway.admission.buffer(-num_bytes)
        if reply and reply.status != 200:
            raise _error_in(replies.json_object(reply.body), reply.status)
        if reply:
            await sink.open(reply.headers)
            await sink.write(reply.body)
        if sink.error:
            raise _error_in(sink.error, 400 if replies.is_refusal(sink.error) else 503)


def _error_in(message: Json, status: int) -> GatewayError:
    text = replies.as_object(message.get("error")).get("message")
    return GatewayError(status, "failed", str(text or f"The engine answered {status}."))


@contextlib.asynccontextmanager
async def serving(gateway: Gateway, keys: Keys) -> AsyncIterator[None]:
    settings = gateway.settings
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # Or else a second router would share the port unnoticed.
            ("grpc.max_receive_message_length", min(int(settings.max_body), _MAX_MESSAGE_BYTES)),
        ]
    )
    generate = grpc.unary_stream_rpc_method_handler(
        _Inference(gateway, keys).generate,
        messages.Request.FromString,
        messages.Response.SerializeToString,
    )
    handler = grpc.method_handlers_generic_handler(messages.SERVICE, {"Generate": generate})
    server.add_generic_rpc_handlers([handler])
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = messages.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
    reflection.enable_server_reflection(names, server)
    _bind(server, settings)
    reporting = asyncio.create_task(_report_health(gateway, checks))
    try:
        await server.start()
        yield
    finally:
        reporting.cancel()
        await server.stop(_LAST_WRITES_S)


def _bind(server: Any, settings: Settings) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = f"{host}:{settings.grpc_port}"
    try:
        if settings.tls_cert:
            pair = (
                (settings.tls_key or settings.tls_cert).read_bytes(),
                settings.tls_cert.read_bytes(),
            )
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen for gRPC on {address}; is the port in use?") from None


async def _report_health(gateway: Gateway, checks: Any) -> None:
    """The service's status follows `/ready`. That of the server, named "", follows `/health`."""
    statuses, reported = health_pb2.HealthCheckResponse, None
    while True:
        is_shut = gateway.settings.hold or gateway.why_not_ready()
        status = statuses.NOT_SERVING if is_shut else statuses.SERVING
        if status != reported:
            await checks.set(messages.SERVICE, reported := status)
        await asyncio.sleep(_HEALTH_PERIOD_S)
