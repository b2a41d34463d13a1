"""Sends one streamed request, and times it."""

import contextlib
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp
import msgspec

from kvferry.bench.prompts import prompt_json
from kvferry.bench.summary import Outcome
from kvferry.bench.workloads import Turn

Api = Literal["completions", "chat", "token-ids"]
_TAIL_BYTES = 1 << 14
_CHOICE = re.compile(rb'"choices": ?\[ ?\{')
# Less than the 5 s after which vLLM closes an idle connection.
_KEEP_ALIVE_S = 2.0


class BenchError(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None  # None: the first that the server lists.
    api: Api = "completions"
    timeout_s: float = 600.0  # The longest silence within a request.
    # Names each session in `X-Session-ID`, which some routers need for affinity.
    names_sessions: bool = False


class Client:
    def __init__(self, endpoint: Endpoint, http: aiohttp.ClientSession) -> None:
        self.model = endpoint.model
        self.max_context_tokens: int | None = None
        self._endpoint, self._http = endpoint, http
        url = endpoint.url if "://" in endpoint.url else f"http://{endpoint.url}"
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"

    async def introduce(self) -> None:
        """Learns the model's name and context, and fails early if the server cannot be used."""
        try:
            async with self._http.get(f"{self._url}/models") as reply:
                status, body = reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise BenchError(f"cannot reach {self._url}: {error!s:.200}") from None
        if status in (401, 403):
            raise BenchError(f"{self._url} answered {status}; give its key as KVFERRY_API_KEY")
        match _json(body):
            case {"data": [{"id": str(name)} as card, *_]}:
                self.model = self.model or name
                if isinstance(limit := card.get("max_model_len"), int):
                    self.max_context_tokens = limit
        if self.model is None:
            raise BenchError(f"{self._url}/models answered {status} with no model; give --model")

    async def send(self, turn: Turn, nonce: int, session: int, epoch_s: float) -> Outcome:
        path, body = self._request(turn, nonce)
        headers = {"x-session-id": f"{nonce}-{session}"} if self._endpoint.names_sessions else {}
        clock = time.monotonic
        sent_s = clock()
        outcome = Outcome(sent_s - epoch_s, turn.num_input_tokens)
        tail = b""
        try:
            async with self._http.post(path, data=body, headers=headers) as reply:
                outcome.status = reply.status
                async for data in reply.content.iter_any():
                    tail = tail[-_TAIL_BYTES:] + data
                    if outcome.ttft_s is None and _CHOICE.search(tail):
                        outcome.ttft_s = clock() - sent_s
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome.error = f"{type(error).__name__}: {error!s:.200}"
        outcome.latency_s = clock() - sent_s
        outcome.error = outcome.error or _read_ending(outcome, tail, turn)
        return outcome

    def _request(self, turn: Turn, nonce: int) -> tuple[str, bytes]:
        api = self._endpoint.api
        prompt = msgspec.Raw(prompt_json(turn, nonce, api == "token-ids"))
        fields: dict[str, Any] = {
            "model": self.model,
            "max_tokens": turn.num_output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if api == "chat":
            fields["messages"] = [{"role": "user", "content": prompt}]
            return f"{self._url}/chat/completions", msgspec.json.encode(fields)
        return f"{self._url}/completions", msgspec.json.encode(fields | {"prompt": prompt})


@contextlib.asynccontextmanager
async def connected(endpoint: Endpoint) -> AsyncIterator[Client]:
    headers = {"content-type": "application/json"}
    if endpoint.api_key:
        headers["authorization"] = f"Bearer {endpoint.api_key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=endpoint.timeout_s),
        headers=headers,
        read_bufsize=1 << 22,
    ) as http:
        client = Client(endpoint, http)
        await client.introduce()
        yield client


def _read_ending(outcome: Outcome, tail: bytes, turn: Turn) -> str | None:
    """Takes the counts from the stream's last events, and returns what went wrong."""
    if outcome.status != 200:
        return f"HTTP {outcome.status}: {tail[:200].decode(errors='replace')}"
    events = [line[5:].strip() for line in tail.splitlines()[-8:] if line.startswith(b"data:")]
    outcome.num_output_tokens = turn.num_output_tokens
    for event in map(_json, events):
        match event:
            case {"error": error} if error:
                return f"in the stream: {error!s:.200}"
            case {"choices": [{"finish_reason": "abort" | "error" as reason}]}:
                return f"in the stream: finish_reason is {reason}"
            case {"usage": {"prompt_tokens": int(num_in), "completion_tokens": int(num_out)}}:
                outcome.num_input_tokens, outcome.num_output_tokens = num_in, num_out
        match event:
            case {"usage": {"prompt_tokens_details": {"cached_tokens": int(num_cached)}}}:
                outcome.num_cached_tokens = num_cached
    return None if events[-1:] == [b"[DONE]"] and outcome.ttft_s is not None else "cut short"


def _json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError, UnicodeDecodeError:
        return None
