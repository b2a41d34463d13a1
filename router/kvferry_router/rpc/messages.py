"""Turns the messages of inference.proto into OpenAI requests, and OpenAI chunks into messages.

inference.binpb is that file compiled. Unlike generated code, it loads on any protobuf release:

    python -m grpc_tools.protoc -I router -o router/kvferry_router/rpc/inference.binpb \\
        kvferry_router/rpc/inference.proto
"""

from collections.abc import Iterator
from importlib import resources
from typing import Any

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kvferry_router import apis
from kvferry_router.apis import Json
from kvferry_router.body import Body
from kvferry_router.errors import GatewayError
from kvferry_router.replies import as_object, choices_of

SERVICE = "kvferry.v1.Inference"
_COMPILED = resources.files(__package__).joinpath("inference.binpb").read_bytes()
_POOL = descriptor_pool.Default()  # Reflection reads this pool.
_POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(_COMPILED).file[0])
Request: Any = message_factory.GetMessageClass(
    _POOL.FindMessageTypeByName("kvferry.v1.GenerateRequest")
)
Response: Any = message_factory.GetMessageClass(
    _POOL.FindMessageTypeByName("kvferry.v1.GenerateResponse")
)


def body_of(request: Any) -> Body:
    fields: Json = {field.name: value for field, value in request.ListFields()}
    try:
        extra = Body.parse(apis.CHAT, fields.pop("extra_json", "{}").encode()).fields
    except GatewayError as error:
        raise GatewayError(400, error.code, f"extra_json is not valid. {error}") from None
    if "stop" in fields:
        fields["stop"] = list(request.stop)
    if "prompt_token_ids" in fields:
        fields["prompt"] = list(fields.pop("prompt_token_ids").ids)
    if "chat" in fields:
        turns = fields.pop("chat").messages
        fields["messages"] = [{"role": turn.role, "content": turn.content} for turn in turns]
    inputs = {"prompt", "messages"} & (fields.keys() | extra.keys())
    if len(inputs) != 1:
        raise GatewayError(400, "invalid_input", "Give one of prompt, prompt_token_ids and chat.")
    api = apis.CHAT if "messages" in inputs else apis.COMPLETIONS
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return Body(api, extra).with_changes(fields | streamed)


def responses_of(chunk: Json) -> Iterator[Any]:
    for choice in choices_of(chunk):
        delta = as_object(choice.get("delta"))
        response = Response(
            text=choice.get("text") or delta.get("content"),
            reasoning=delta.get("reasoning") or delta.get("reasoning_content"),
            token_ids=choice.get("token_ids"),
            finish_reason=choice.get("finish_reason"),
            tool_calls_json=_json_text(delta.get("tool_calls")),
            logprobs_json=_json_text(choice.get("logprobs")),
        )
        if response.ByteSize():
            response.index = choice.get("index") or 0
            yield response
    if usage := as_object(chunk.get("usage")):
        counts = {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens")}
        num_cached = as_object(usage.get("prompt_tokens_details")).get("cached_tokens")
        yield Response(usage=counts | {"cached_tokens": num_cached})


def _json_text(value: object) -> str | None:
    return msgspec.json.encode(value).decode() if value else None
