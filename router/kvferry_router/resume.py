"""Plans how a chat or a completion goes on after its engine has failed in mid-stream.

The usual way is to continue: the next engine's prompt is the first one's, plus the tokens so far.
Where those tokens do not carry the sampler's whole state, the request is replayed from its start,
and the answer goes on only if the second run writes what the client already has.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import UNSET

from kvferry_router import apis
from kvferry_router.apis import Json
from kvferry_router.body import Body
from kvferry_router.events import DONE, as_event
from kvferry_router.replies import as_object
from kvferry_router.transcript import Splice, Transcript, inexact

Detokenize = Callable[[list[int]], Awaitable[str | None]]

_DEFAULT_COMPLETION_TOKENS = 16
_MAX_ROLLBACK_TOKENS = 32
_GRAMMARS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
# These look at the output alone, so they would not see the tokens that moved into the prompt.
_OUTPUT_STATE = (
    "frequency_penalty",
    "presence_penalty",
    "bad_words",
    "repetition_detection",
    "thinking_token_budget",
)
# How the tags start that reasoning and tool parsers hold back.
_TAG_STARTS = ("<", "[")


@dataclass(frozen=True)
class Cut:
    """Where to go on from. `unsent` is text of those tokens that the engine was holding back."""

    num_tokens: int
    unsent: str = ""
    overlap: str = ""


@dataclass(frozen=True)
class Resumption:
    """`events` go to the client now. Without a `body`, they end the stream."""

    events: bytes
    body: Body | None = None
    splice: Splice | None = None


def can_resume(body: Body) -> bool:
    """Not with `echo`, since asking for token ids changes what it returns."""
    if not (body.is_stream and body.api.has_token_ids):
        return False
    return body.has_one_sequence() and not body.get("echo")


async def plan(
    body: Body, transcript: Transcript, detokenize: Detokenize, takes_ids: bool
) -> Resumption:
    if transcript.is_finished:
        return Resumption(_ending(body, transcript))
    if transcript.has_tool_call:
        raise inexact("it is inside a tool call")
    sent = transcript.texts()
    if sent and _has_grammar(body):
        raise inexact("it is under a grammar")
    sees_tokens = body.get("return_token_ids") or body.wants_logprobs()
    ids, cut = transcript.token_ids, None
    if sent and ids and transcript.prompt_ids and takes_ids and not _has_sampler_state(body):
        cut = await _find_cut(
            body, transcript, ids if sees_tokens else ids[: transcript.num_shown_tokens], detokenize
        )
    if sees_tokens and (sent or ids) and not (ids and cut and cut.num_tokens == len(ids)):
        raise inexact("tokens or their logprobs would be sent twice")
    if cut is None or not ids or not transcript.prompt_ids:
        return Resumption(b"", body, Splice(transcript, 0, sent, None))
    prompt_ids = transcript.prompt_ids + ids[: cut.num_tokens]
    rest = _continuation(body, prompt_ids, cut.num_tokens)
    events = _unsent_chunk(body, transcript, cut.unsent) if cut.unsent else b""
    overlap = {transcript.last_field: cut.overlap}
    return Resumption(
        events, rest, Splice(transcript, cut.num_tokens, overlap, rest.prompt_token_ids)
    )


def _has_grammar(body: Body) -> bool:
    shape = body.get("response_format")
    is_forced = body.get("tool_choice") not in (None, "auto", "none")
    is_shaped = shape is not None and as_object(shape).get("type") != "text"
    return is_forced or is_shaped or any(body.get(name) for name in _GRAMMARS)


def _has_sampler_state(body: Body) -> bool:
    is_seeded = body.get("seed") is not None and body.get("temperature") != 0
    return is_seeded or any(body.get(name) for name in _OUTPUT_STATE)


def _stops(body: Body) -> list[str]:
    stop = body.get("stop")
    return [s for s in (stop if isinstance(stop, list) else [stop]) if s and isinstance(s, str)]


async def _find_cut(
    body: Body, transcript: Transcript, ids: list[int], detokenize: Detokenize
) -> Cut | None:
    """The most tokens after which an engine that starts afresh holds nothing back."""
    stops, sent = _stops(body), transcript.texts()
    text = await detokenize(ids)
    if text is None:
        is_plain = (
            not stops
            and transcript.last_chunk_tokens == 1
            and len(ids) == transcript.num_shown_tokens
        )
        return Cut(len(ids)) if is_plain else None
    end = _end_of_sent(text, list(sent.values()), bool(stops))
    if end is None:
        return None
    start, whole = end - len(sent[transcript.last_field]), text
    for count in range(len(ids), max(len(ids) - _MAX_ROLLBACK_TOKENS, 0), -1):
        text = whole if count == len(ids) else await detokenize(ids[:count])
        if text is None or len(text) < start:
            return None
        unsent = text[end:]
        may_be_tag = body.api is apis.CHAT and any(tag in unsent for tag in _TAG_STARTS)
        is_cut_char = text.endswith("\ufffd")
        if whole.startswith(text) and not (
            is_cut_char or may_be_tag or _ends_in_part_of(text, stops)
        ):
            return Cut(count, unsent, whole[len(text) : end])
    return None


def _end_of_sent(text: str, sent: list[str], lags: bool) -> int | None:
    """Where in `text` the client's copy ends. Parsers have taken tags out between its parts."""
    if not lags and text.endswith(sent[-1]):
        return len(text)
    end = 0
    for part in dict.fromkeys(sent):
        start = text.find(part, end)
        if start < 0 or (start > end and text.find(part, start + 1) >= 0):
            return None
        end = start + len(part)
    return end


def _ends_in_part_of(text: str, stops: list[str]) -> bool:
    return any(text.endswith(stop[:size]) for stop in stops for size in range(1, len(stop)))


def _continuation(body: Body, prompt_ids: list[int], num_done: int) -> Body:
    changes: Json = {"truncate_prompt_tokens": UNSET}
    for name in (*body.api.limit_fields, "min_tokens"):
        default = (
            _DEFAULT_COMPLETION_TOKENS
            if (body.api, name) == (apis.COMPLETIONS, "max_tokens")
            else None
        )
        if type(limit := body.get(name, default)) is int:
            changes[name] = max(limit - num_done, 0 if name == "min_tokens" else 1)
    if body.api is apis.CHAT:
        return body.with_changes(changes, prompt_ids)
    return body.with_changes(changes | {"prompt": prompt_ids, "suffix": UNSET})


def _unsent_chunk(body: Body, transcript: Transcript, text: str) -> bytes:
    holder = {transcript.last_field: text}
    choice = {"index": 0, **({"delta": holder} if body.api is apis.CHAT else holder)}
    transcript.pieces[transcript.last_field].append(text)
    return as_event(
        transcript.envelope | {"choices": [choice | {"logprobs": None, "finish_reason": None}]}
    )


def _ending(body: Body, transcript: Transcript) -> bytes:
    if transcript.has_usage or not as_object(body.get("stream_options")).get("include_usage"):
        return DONE
    if transcript.prompt_ids is None or transcript.token_ids is None:
        raise inexact("its usage is unknown")
    num_in, num_out = len(transcript.prompt_ids), len(transcript.token_ids)
    usage = {
        "prompt_tokens": num_in,
        "total_tokens": num_in + num_out,
        "completion_tokens": num_out,
    }
    return as_event(transcript.envelope | {"choices": [], "usage": usage}) + DONE
