"""The little that the router reads in engines' replies, and the two things that it corrects."""

import functools
import re
from collections.abc import Callable
from typing import Any

import msgspec

from kvferry_router.apis import Json
from kvferry_router.errors import Cause, LegError, Reply

# Neither can match inside a JSON string, where the quote would follow a backslash.
_TOKEN_IDS = re.compile(rb'token_ids": ?\[[^\]]*\]')
_PROMPT_IDS = b'"prompt_token_ids":['
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?\d+')
_ANTHROPIC_USAGE = re.compile(rb'(?<="usage":) ?\{[^{}]*\}')
_CLIENT_ERROR_TYPES = ("invalid_request_error", "not_found_error", "request_too_large")
USAGE_ALARM = b'"cache'

# Gives the bytes that vLLM would have sent, had the router not asked for token ids.
hide_token_ids = functools.partial(_TOKEN_IDS.sub, b'token_ids":null')


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def num_prompt_tokens(self) -> int:
        parts = self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens
        return self.prompt_tokens or sum(filter(None, parts))


class Prefilled(msgspec.Struct):
    """P's reply. The ticket's values stay raw, so that D gets exactly what P wrote."""

    kv_transfer_params: dict[str, msgspec.Raw] | None = None
    usage: _Usage | None = None

    def num_reported_cached_tokens(self) -> int | None:
        if self.usage is None:
            return None
        details = self.usage.prompt_tokens_details or self.usage.input_tokens_details
        return details.cached_tokens if details else self.usage.cache_read_input_tokens

    def num_prompt_tokens(self) -> int | None:
        return self.usage.num_prompt_tokens() if self.usage else None

    def num_cached_tokens(self) -> int | None:
        hits = bytes((self.kv_transfer_params or {}).get("remote_prefill_cached_tokens", b""))
        return int(hits) if hits.isdigit() else self.num_reported_cached_tokens()


_decode_prefilled = msgspec.json.Decoder(Prefilled).decode


def read_prefilled(peer: str, body: bytes) -> Prefilled:
    try:
        return _decode_prefilled(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise LegError(Cause.ENGINE_ERROR, f"{peer} sent a reply that is not valid") from None


def check_status(peer: str, reply: Reply) -> None:
    """Raises unless the reply is one that the client should get, such as a 200 or a refusal."""
    if reply.status in (429, 503):
        raise LegError(Cause.BUSY, f"{peer} answered {reply.status}", reply)
    if reply.status >= 500 and reply.status != 501:
        raise LegError(Cause.ENGINE_ERROR, f"{peer} answered {reply.status}", reply)


@functools.cache
def alarm(words: tuple[bytes, ...]) -> Callable[[bytes], object]:
    """A quick test for any of `words`."""
    return re.compile(b"|".join(map(re.escape, words))).search


def json_object(data: bytes) -> Json:
    """`data` decoded, or an empty object if it is anything else."""
    try:
        return as_object(msgspec.json.decode(data))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def choices_of(message: Json) -> list[Json]:
    choices = message.get("choices")
    return [as_object(choice) for choice in choices] if isinstance(choices, list) else []


def is_refusal(message: Json) -> bool:
    error = as_object(message.get("error"))
    code = error.get("code")
    return (type(code) is int and 400 <= code < 500) or error.get("type") in _CLIENT_ERROR_TYPES


def failure_in(peer: str, message: Json) -> LegError | None:
    """The engine's own failure, reported under a status of 200."""
    if message.get("error") and message.get("object") != "response" and not is_refusal(message):
        return LegError(Cause.ENGINE_ERROR, f"{peer} reported an error")
    is_aborted = (
        as_object(message.get("response", message)).get("status") == "cancelled"
        or (
            message.get("type") == "message_delta"
            and not as_object(message.get("delta")).get("stop_reason")
        )
        or any(
            choice.get("finish_reason") in ("abort", "error")
            or choice.get("stop_reason") == "recomputed"
            for choice in choices_of(message)
        )
    )
    return LegError(Cause.ABORTED, f"{peer} gave the request up") if is_aborted else None


def without_prompt_ids(events: bytes) -> bytes:
    """A shortcut ahead of `hide_token_ids`, which is forty times slower over a long list."""
    start = events.find(_PROMPT_IDS) + len(_PROMPT_IDS)
    end = events.find(b"]", start) if start >= len(_PROMPT_IDS) else -1
    return events[:start] + events[end:] if end > 0 else events


def report_cached_tokens(data: bytes, num_cached: int) -> bytes:
    """Puts P's cache hits in place of D's, which counts the transfer as a hit on some builds."""
    if data.find(b'"cache_read_input_tokens"') >= 0:
        return _ANTHROPIC_USAGE.sub(lambda match: _anthropic_usage(match[0], num_cached), data)
    return _CACHED_TOKENS.sub(b'"cached_tokens":%d' % num_cached, data)


def _anthropic_usage(text: bytes, num_cached: int) -> bytes:
    """Here the prompt's length is a sum of parts, so what one part loses another gains."""
    usage = json_object(text)
    num_read, num_other = usage.get("cache_read_input_tokens"), usage.get("input_tokens")
    if type(num_read) is not int or type(num_other) is not int or num_read <= num_cached:
        return text
    fixed = {
        "cache_read_input_tokens": num_cached,
        "input_tokens": num_other + num_read - num_cached,
    }
    return msgspec.json.encode(usage | fixed)
