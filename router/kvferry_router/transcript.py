"""What a client has been sent of a chat or a completion, and how a second stream joins on."""

from dataclasses import dataclass, field
from typing import Any

from kvferry_router.apis import Json
from kvferry_router.errors import Cause, GatewayError, LegError
from kvferry_router.events import as_event, event_json, split_events
from kvferry_router.replies import as_object, choices_of

# In the order in which a model writes them. Older builds say `reasoning_content`.
_TEXT_FIELDS = ("reasoning", "reasoning_content", "content", "text")
_REASONING_FIELDS = _TEXT_FIELDS[:2]


def inexact(why: str) -> GatewayError:
    message = f"The engine failed in mid-answer, and the answer cannot be continued exactly: {why}."
    return GatewayError(502, "stream_interrupted", message)


def _ids(value: Any) -> list[int] | None:
    return value if isinstance(value, list) and all(type(id_) is int for id_ in value) else None


def _prompt_ids(chunk: Json) -> list[int] | None:
    places = (place.get("prompt_token_ids") for place in (chunk, *choices_of(chunk)))
    return next(filter(None, map(_ids, places)), None)


def _texts(choice: Json) -> tuple[Json, list[str]]:
    """The object that holds a choice's text, and the names of the fields that have some."""
    holder = as_object(choice["delta"]) if "delta" in choice else choice
    return holder, [name for name in _TEXT_FIELDS if holder.get(name) and type(holder[name]) is str]


@dataclass
class Transcript:
    envelope: Json = field(default_factory=dict)
    prompt_ids: list[int] | None = None
    # None once some text has come without its ids.
    token_ids: list[int] | None = field(default_factory=list)
    # Tokens up to the last chunk with text. Any later ones have left no trace at the client.
    num_shown_tokens: int = 0
    num_reasoning_tokens: int = 0
    pieces: dict[str, list[str]] = field(default_factory=dict)
    last_field: str = ""
    last_chunk_tokens: int = 0
    has_tool_call: bool = False
    has_usage: bool = False
    is_finished: bool = False
    next_text_offset: int = 0

    def texts(self) -> dict[str, str]:
        return {name: "".join(self.pieces[name]) for name in _TEXT_FIELDS if name in self.pieces}

    def absorb_events(self, events: bytes) -> None:
        for event in split_events(events):
            self.absorb(event_json(event))

    def absorb(self, chunk: Json) -> None:
        if not self.envelope:
            self.envelope = {
                k: chunk[k] for k in ("id", "object", "created", "model") if k in chunk
            }
        self.prompt_ids = self.prompt_ids or _prompt_ids(chunk)
        choices = choices_of(chunk)
        self.has_usage = self.has_usage or bool(chunk.get("usage") and not choices)
        for choice in choices:
            self._absorb_choice(choice)

    def _absorb_choice(self, choice: Json) -> None:
        holder, names = _texts(choice)
        ids = _ids(choice.get("token_ids"))
        if ids is None and names:
            self.token_ids = None
        if ids and self.token_ids is not None:
            self.token_ids += ids
        for name in names:
            self.pieces.setdefault(name, []).append(holder[name])
            self.last_field, self.last_chunk_tokens = name, len(ids or ())
            self.num_shown_tokens = len(self.token_ids or ())
            if name in _REASONING_FIELDS:
                self.num_reasoning_tokens = self.num_shown_tokens
        self.has_tool_call = self.has_tool_call or bool(holder.get("tool_calls"))
        self.is_finished = self.is_finished or bool(choice.get("finish_reason"))
        match choice.get("logprobs"):
            case {"text_offset": [*_, int(offset)], "tokens": [*_, str(token)]}:
                self.next_text_offset = offset + len(token)


class Splice:
    """Rewrites a leg that starts after `num_tokens` of the answer to read as the first leg's rest.

    `overlap` is text that the client has and this leg will write again. It is compared and dropped.
    """

    def __init__(
        self,
        transcript: Transcript,
        num_tokens: int,
        overlap: dict[str, str],
        expects_ids: list[int] | None,
    ) -> None:
        self.were_ids_ignored = False
        self._transcript, self._num_tokens, self._expects_ids = transcript, num_tokens, expects_ids
        self._overlap = overlap
        self._matched = dict.fromkeys(overlap, 0)
        self._text_offset = transcript.next_text_offset if num_tokens else 0
        self._num_reasoning_tokens = min(transcript.num_reasoning_tokens, num_tokens)
        if transcript.token_ids is not None or not num_tokens:
            transcript.token_ids = (transcript.token_ids or [])[:num_tokens]
        transcript.num_shown_tokens = num_tokens

    def __call__(self, events: bytes) -> bytes:
        return b"".join(map(self._event, split_events(events)))

    def _event(self, event: bytes) -> bytes:
        chunk = event_json(event)
        if "choices" not in chunk:
            if b"[DONE]" in event and self._is_behind():
                raise inexact("a second run gave a shorter answer")
            return event
        if self._expects_ids:
            # vLLM renders the messages instead when they hold media, or without a connector.
            if _prompt_ids(chunk) != self._expects_ids:
                self.were_ids_ignored = True
                raise LegError(Cause.TOKEN_IDS_IGNORED, "the engine takes no token ids in a chat")
            self._expects_ids = None
        for place in (chunk, *choices_of(chunk)):
            if place.get("prompt_token_ids") and self._transcript.prompt_ids:
                place["prompt_token_ids"] = None
        chunk |= {k: v for k, v in self._transcript.envelope.items() if k in ("id", "created")}
        self._correct_usage(as_object(chunk.get("usage")))
        has_news = [self._trim(choice) for choice in choices_of(chunk)]
        self._transcript.absorb(chunk)
        return as_event(chunk) if any(has_news) or not has_news else b""

    def _is_behind(self) -> bool:
        return any(self._matched[name] < len(text) for name, text in self._overlap.items())

    def _trim(self, choice: Json) -> bool:
        """Takes from `choice` what the client has. False if nothing is left."""
        holder, names = _texts(choice)
        is_repeat = holder.pop("role", None) is not None or self._is_behind()
        for name in names:
            start = self._matched.get(name, 0)
            known = self._overlap.get(name, "")[start : start + len(holder[name])]
            if not holder[name].startswith(known):
                raise inexact("a second run gave different text")
            self._matched[name] = start + len(known)
            holder[name] = holder[name][len(known) :]
        has_news = bool(
            _texts(choice)[1] or holder.get("tool_calls") or choice.get("finish_reason")
        )
        is_out_of_order = self._transcript.last_field == "content" and any(
            map(holder.get, _REASONING_FIELDS)
        )
        if (has_news and self._is_behind()) or is_out_of_order:
            raise inexact("a second run gave different text")
        match logprobs := as_object(choice.get("logprobs")):
            case {"text_offset": list(offsets)} if _ids(offsets):
                logprobs["text_offset"] = [offset + self._text_offset for offset in offsets]
        return has_news or not is_repeat

    def _correct_usage(self, usage: Json) -> None:
        match usage:
            case {"prompt_tokens": int(), "completion_tokens": int()}:
                usage["prompt_tokens"] -= self._num_tokens
                usage["completion_tokens"] += self._num_tokens
        match usage:
            case {
                "prompt_tokens": int(limit),
                "prompt_tokens_details": {"cached_tokens": int(hits)},
            }:
                usage["prompt_tokens_details"]["cached_tokens"] = min(hits, limit)
        match usage:
            case {"completion_tokens_details": {"reasoning_tokens": int()}}:
                usage["completion_tokens_details"]["reasoning_tokens"] += self._num_reasoning_tokens
