"""What differs between the APIs that the router carries."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from kvferry_router.errors import JSON_TYPE, GatewayError, Reply

Json = dict[str, Any]
_RETRY_AFTER_S = b"1"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _kind(error: GatewayError) -> str:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    return _ERROR_TYPES.get(error.status, usual)


def _openai_error(error: GatewayError) -> Json:
    return {
        "error": {"message": str(error), "type": _kind(error), "param": None, "code": error.code}
    }


def _anthropic_error(error: GatewayError) -> Json:
    return {"type": "error", "error": {"type": _kind(error), "message": str(error)}}


def _responses_error_event(error: GatewayError) -> Json:
    # The flat fields are the API's own; the nested `error` is what makes clients raise.
    flat = {"type": "error", "code": error.code, "message": str(error), "param": None}
    return flat | _openai_error(error)


@dataclass(frozen=True, eq=False)
class Api:
    name: str
    path: str
    # The first is the one that the prefill leg always gets.
    limit_fields: tuple[str, ...] = ("max_tokens",)
    error_body: Callable[[GatewayError], Json] = _openai_error
    error_event_body: Callable[[GatewayError], Json] = _openai_error
    # The last event of a complete stream.
    ending: re.Pattern[bytes] = re.compile(rb"(?m)^data: ?\[DONE\]")
    # Events sent before the engine has done any work.
    preamble: re.Pattern[bytes] | None = None
    # Bytes without which a reply cannot report a failure. Only replies that hold one are parsed.
    alarms: tuple[bytes, ...] = (b'"error"', b'"abort"')
    has_token_ids: bool = False

    def error_reply(self, error: GatewayError) -> Reply:
        headers = [JSON_TYPE]
        if error.status in (429, 503):
            headers.append((b"retry-after", _RETRY_AFTER_S))
        if error.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        return Reply(error.status, headers, msgspec.json.encode(self.error_body(error)))

    def error_event(self, error: GatewayError) -> bytes:
        name = b"" if self.has_token_ids else b"event: error\n"
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(self.error_event_body(error)))


COMPLETIONS = Api("completions", "/v1/completions", has_token_ids=True)
CHAT = Api(
    "chat", "/v1/chat/completions", ("max_tokens", "max_completion_tokens"), has_token_ids=True
)
RESPONSES = Api(
    "responses",
    "/v1/responses",
    ("max_output_tokens",),
    error_event_body=_responses_error_event,
    ending=re.compile(
        rb"(?m)^(?:event: ?response\.(?:completed|incomplete|failed)|data: ?\[DONE\])"
    ),
    preamble=re.compile(rb"(?:event: ?response\.(?:created|in_progress)\r?\n[^\n]*\n\r?\n)+"),
    alarms=(b'"error"', b'"cancelled"'),
)
MESSAGES = Api(
    "messages",
    "/v1/messages",
    error_body=_anthropic_error,
    error_event_body=_anthropic_error,
    ending=re.compile(rb"(?m)^(?:event: ?message_stop|data: ?\[DONE\])"),
    alarms=(b'"error"', b'"message_delta"'),
)
GENERATION = {api.path: api for api in (COMPLETIONS, CHAT, RESPONSES, MESSAGES)}

# Any engine can answer these. Each is listed with the API whose errors it shares.
LOOKUPS = {
    ("GET", "/v1/models"): CHAT,
    ("POST", "/tokenize"): CHAT,
    ("POST", "/detokenize"): CHAT,
    ("POST", "/v1/messages/count_tokens"): MESSAGES,
}
