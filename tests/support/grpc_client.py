"""A client of the router's gRPC service, which learns the schema by reflection."""

import asyncio

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.vllm import HOST

SERVICE = "kvferry.v1.Inference"


def _channel(module, port, authority_pem):
    if authority_pem:
        return module.secure_channel(f"{HOST}:{port}", grpc.ssl_channel_credentials(authority_pem))
    return module.insecure_channel(f"{HOST}:{port}")


def _message_classes(port, authority_pem):
    with _channel(grpc, port, authority_pem) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        service = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE)
        method = service.methods_by_name["Generate"]
        return [message_factory.GetMessageClass(t) for t in (method.input_type, method.output_type)]


async def generate(port, request, metadata=None, authority_pem=None):
    """All the responses of one call, and its initial metadata."""
    asking, answering = await asyncio.to_thread(_message_classes, port, authority_pem)
    async with _channel(grpc.aio, port, authority_pem) as channel:
        method = channel.unary_stream(
            f"/{SERVICE}/Generate", asking.SerializeToString, answering.FromString
        )
        call = method(asking(**request), metadata=list((metadata or {}).items()))
        return [response async for response in call], dict(list(await call.initial_metadata()))
