"""Reads a request of any of the four generation APIs into jobs."""

import json
import random
from typing import Annotated, Any

import msgspec

from kvferry_engines.sim import model
from kvferry_engines.sim.config import Config
from kvferry_engines.sim.rank import Job

Token = Annotated[int, msgspec.Meta(ge=0, lt=model.VOCABULARY_SIZE)]
_DEFAULT_COMPLETION_TOKENS = 16


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False


class Request(msgspec.Struct):
    model: str | None = None
    prompt: str | list[Token | str | list[Token]] | None = None
    messages: list[dict[str, Any]] | None = None
    input: str | list[dict[str, Any]] | None = None
    system: Any = None
    instructions: str | None = None
    tools: Any = None
    tokens: list[Token] = []
    max_tokens: int | msgspec.UnsetType | None = msgspec.UNSET
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    min_tokens: int = 0
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = 1
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    return_token_ids: bool | None = False
    cache_salt: str | None = None
    session_id: str | None = None
    kv_transfer_params: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ValueError("Stream options can only be defined when `stream=True`.")


def parse(body: bytes) -> Request:
    try:
        return msgspec.json.decode(body, type=Request, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusalError(400, str(error)) from error


def prompts_of(request: Request, config: Config) -> list[list[int]]:
    if request.model and request.model not in config.model_names:
        raise RefusalError(404, f"The model `{request.model}` does not exist.")
    if request.prompt is None:
        forwarded = (request.kv_transfer_params or {}).get("prompt_token_ids")
        return [forwarded if forwarded and config.transfer else _render(request)]
    prompt: Any = request.prompt
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return [
        model.encode(p) if isinstance(p, str) else p for p in (prompt if is_batch else [prompt])
    ]


def jobs_of(request: Request, config: Config, request_id: str) -> list[Job]:
    limit = request.max_output_tokens or request.max_completion_tokens
    if limit is None and request.max_tokens is not msgspec.UNSET:
        limit = request.max_tokens
    elif limit is None and request.prompt is not None:
        limit = _DEFAULT_COMPLETION_TOKENS
    stops = request.stop or request.stop_sequences or []
    return [
        Job(
            request_id,
            prompt,
            max_tokens=_room(request, config, len(prompt), limit),
            may_end=limit is None and not request.ignore_eos,
            ignores_eos=request.ignore_eos,
            stops=[stops] if isinstance(stops, str) else stops,
            noise=_noise(request, choice),
            salt=request.cache_salt or "",
            params=request.kv_transfer_params or {},
        )
        for prompt in prompts_of(request, config)
        for choice in range(request.n or 1)
    ]


def _noise(request: Request, choice: int) -> random.Random | None:
    if not request.temperature:
        return None
    return random.Random(None if request.seed is None else request.seed + choice)


def _room(request: Request, config: Config, num_prompt_tokens: int, limit: int | None) -> int:
    if num_prompt_tokens == 0:
        raise RefusalError(400, "The prompt cannot be empty.")
    if limit is not None and limit < max(request.min_tokens, 1):
        raise RefusalError(400, f"max_tokens must be at least 1 and min_tokens, got {limit}.")
    room = config.max_model_len - num_prompt_tokens
    if room < 1 or (limit or 0) > config.max_model_len:
        raise RefusalError(
            400,
            f"This model's maximum context length is {config.max_model_len} tokens, but the "
            f"request has {num_prompt_tokens} input tokens and asks for {limit or 1} more.",
        )
    return min(limit or room, room)


def _render(request: Request) -> list[int]:
    """The chat template. A later turn starts with the tokens of the earlier turn's prompt."""
    turns = request.messages or request.input
    if not turns:
        raise RefusalError(400, "messages must be a non-empty list.")
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    preamble = [request.tools, request.system, request.instructions]
    tokens = []
    for turn in [*({"role": "system", "content": part} for part in preamble if part), *turns]:
        content = turn.get("content")
        tokens += model.encode(f"\n<{turn.get('role')}>")
        tokens += model.encode(content if isinstance(content, str) else json.dumps(content))
    return tokens + model.encode("\n<assistant>")
