"""A request body as raw top-level values. Only a few small ones are ever decoded."""

import codecs
import re
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from kvferry_router import apis
from kvferry_router.apis import Api, Json
from kvferry_router.errors import GatewayError

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

# They make an engine dial a host of the sender's choice, and a malformed one kills it.
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_MULTIPLIERS = frozenset(("n", "best_of", "use_beam_search", "prompt_embeds"))
_UNUSUAL = frozenset(
    "prompt_logprobs prompt_logprob_token_ids echo truncate_prompt_tokens truncation "  # noqa: SIM905
    "background previous_response_id min_tokens thinking".split()
)
_PROMPT_LIST = re.compile(rb'\[\s*["\[]')
_MAX_SMALL_VALUE_BYTES = 1 << 16
_MAX_INLINE_BYTES = 1 << 19
_bounded_stack = ThreadPoolExecutor(1)


class _Tool(msgspec.Struct):
    type: str = "function"


class Body:
    __slots__ = ("api", "fields", "is_stream", "prompt_token_ids")

    def __init__(
        self, api: Api, fields: dict[str, Raw], prompt_ids: list[int] | None = None
    ) -> None:
        self.api, self.fields = api, fields
        # Given to the engine in place of the messages, when a chat is resumed.
        self.prompt_token_ids = prompt_ids
        self.is_stream = self.get("stream") is True

    @classmethod
    def parse(cls, api: Api, data: bytes) -> "Body":
        try:
            fields = _fields_of(data.removeprefix(codecs.BOM_UTF8))
            _disarm(fields)
        except msgspec.ValidationError:
            raise GatewayError(400, "invalid_json", "The body must be a JSON object.") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            cause = error.reason if isinstance(error, UnicodeDecodeError) else error
            raise GatewayError(400, "invalid_json", f"The body is not JSON: {cause}.") from None
        except RecursionError:
            raise GatewayError(400, "invalid_json", "The body is nested too deeply.") from None
        return cls(api, fields)

    def get(self, name: str, default: Any = None) -> Any:
        """A small value. One too large or too odd to decode comes back raw, and equals nothing."""
        raw = self.fields.get(name)
        if raw is None:
            return default
        try:
            return _decode(raw) if len(raw) <= _MAX_SMALL_VALUE_BYTES else raw
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return raw

    def with_changes(self, changes: Json, prompt_ids: list[int] | None = None) -> "Body":
        fields = self.fields | {k: Raw(_encode(v)) for k, v in changes.items() if v is not UNSET}
        kept = {name: raw for name, raw in fields.items() if changes.get(name) is not UNSET}
        return Body(self.api, kept, prompt_ids)

    def leg(self, changes: Json, params: Json | None = None) -> bytes:
        """The body for one engine. A change to `UNSET` leaves that field out."""
        fields = self.fields | changes
        for name, value in changes.items():
            if value is UNSET:
                del fields[name]
        if self.prompt_token_ids:
            params = {**(params or {}), "prompt_token_ids": self.prompt_token_ids}
        if params:
            fields["kv_transfer_params"] = params
        return _encode(fields)

    def prefill_changes(self) -> Json:
        """One token, in one piece."""
        first, *others = self.api.limit_fields
        changes = {first: 1, "stream": False, "stream_options": UNSET, "min_tokens": UNSET}
        for name in others:
            if name in self.fields:
                changes[name] = 1
        if self.api is apis.RESPONSES:
            changes["store"] = False
        return changes

    def salted(self, salt: str) -> Json:
        """The change that sets this request apart from all without `salt`. Tenants stay apart."""
        own = self.get("cache_salt")
        if own is None:
            return {"cache_salt": salt}
        is_valid = isinstance(own, str) and own  # If not, the engine refuses it.
        return {"cache_salt": sha256(f"{salt}{own}".encode()).hexdigest()} if is_valid else {}

    def wants_logprobs(self) -> bool:
        """In completions, `logprobs: 0` asks for those of the sampled tokens."""
        return self.get("logprobs") is not None and self.get("logprobs") is not False

    def has_one_sequence(self) -> bool:
        if self.api is apis.COMPLETIONS and self._has_several_prompts():
            return False
        if _MULTIPLIERS.isdisjoint(self.fields):
            return True
        is_single = self.get("n") in (None, 1) and self.get("best_of") in (None, 1)
        return is_single and not (self.get("use_beam_search") or self.get("prompt_embeds"))

    def reason_to_skip_prefill(self) -> str | None:
        """Why one handoff cannot carry this request, which a decode engine then serves alone."""
        if not self._is_prefill_leg_faithful():
            return "invalid_fields"
        if not self.has_one_sequence():
            return "many_sequences"
        if self.api is apis.RESPONSES and self._has_engine_side_tools():
            return "stateful"
        return None if _UNUSUAL.isdisjoint(self.fields) else self._unusual_reason()

    def _unusual_reason(self) -> str | None:
        get = self.get
        if get("prompt_logprobs") is not None or get("prompt_logprob_token_ids") is not None:
            return "prompt_logprobs"
        if get("echo") and self.wants_logprobs():
            return "prompt_logprobs"
        # The prompt would be cut to make room for the answer, so differently on the two legs.
        cut = get("truncate_prompt_tokens")
        if get("truncation") == "auto" or not (cut is None or _is_count(cut, 1)):
            return "truncation"
        if get("background") or get("previous_response_id"):
            return "stateful"
        if "min_tokens" in self.fields and not _is_count(get("min_tokens"), 0):
            return "invalid_fields"
        thinking = get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        if self.api is apis.MESSAGES and _is_count(budget, get("max_tokens")):
            return "invalid_fields"
        return None

    def _is_prefill_leg_faithful(self) -> bool:
        """Whether the fields that P never sees are valid.

        vLLM frees a handoff when its handler refuses a request, but not when the schema does.
        """
        fields = self.fields
        for name in _LIMITS:
            if name in fields and (limit := self.get(name)) is not None and not _is_count(limit, 1):
                return False
        if self.api is apis.MESSAGES and self.get("max_tokens") is None:
            return False
        if not self.is_stream:
            stream = self.get("stream")
            return (stream is None or stream is False) and self.get("stream_options") is None
        options = self.get("stream_options") or {}
        return isinstance(options, dict) and all(type(v) is bool for v in options.values())

    def _has_several_prompts(self) -> bool:
        prompt = self.fields.get("prompt")
        if prompt is None or not _PROMPT_LIST.match(prompt):
            return False
        try:
            return len(msgspec.json.decode(prompt, type=list[Raw])) > 1
        except RecursionError:
            return True

    def _has_engine_side_tools(self) -> bool:
        """The engine runs these itself, and would present the same handoff for each round."""
        try:
            tools = msgspec.json.decode(self.fields.get("tools", b"[]"), type=list[_Tool] | None)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return True
        hosted = ("mcp", "code_interpreter", "web_search", "container")
        return any(tool.type.startswith(hosted) for tool in tools or ())


def _fields_of(data: bytes) -> dict[str, Raw]:
    """Only the stack's size limits nesting, and the main thread's is often unlimited."""
    if len(data) <= _MAX_INLINE_BYTES:
        return _decode_fields(data)
    return _bounded_stack.submit(_decode_fields, data).result()


def _is_count(value: object, least: int) -> bool:
    return type(value) is int and least <= value < 1 << 63


def _disarm(fields: dict[str, Raw]) -> None:
    for name in _TRANSFER_FIELDS:
        fields.pop(name, None)
    extra = fields.get("vllm_xargs")
    if extra is not None and bytes(extra).startswith(b"{"):
        kept = {k: v for k, v in _decode_fields(extra).items() if k not in _TRANSFER_FIELDS}
        fields["vllm_xargs"] = Raw(_encode(kept))
    # MoRIIO reads a peer's address out of the request id.
    if "request_id" in fields and b"___" in _encode(_decode(fields["request_id"])):
        del fields["request_id"]
