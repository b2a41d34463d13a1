"""The server under test: any OpenAI-compatible one, and the extras that our router offers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import httpx

from kvferry.urls import Access

_POLL_S = 0.5
_POLL_TIMEOUT_S = 10.0
_REASONING_FIELDS = ("reasoning", "reasoning_content")


class GateError(Exception):
    """The gate cannot run. That is not a verdict on the answers."""


@dataclass(frozen=True)
class Route:
    """Ranks are written `engine:rank`. Without `prefill`, the decode rank works alone."""

    prefill: str | None
    decode: str

    @classmethod
    def named_in(cls, headers: httpx.Headers) -> Route | None:
        prefill, decode = (
            f"{headers[name]}:{headers.get(f'{name}-rank', 0)}" if name in headers else None
            for name in ("x-kvferry-prefill", "x-kvferry-decode")
        )
        return cls(prefill, decode) if decode else None

    def headers(self) -> dict[str, str]:
        pins = {}
        for role, rank in (("prefill", self.prefill), ("decode", self.decode)):
            if rank:
                pins[f"x-kvferry-{role}"], pins[f"x-kvferry-{role}-rank"] = rank.rsplit(":", 1)
        return pins

    def __str__(self) -> str:
        return f"{self.prefill} -> {self.decode}" if self.prefill else f"{self.decode} alone"


@dataclass(frozen=True)
class Reply:
    """Either `text` or `failure` is set."""

    text: str | None = None
    failure: str | None = None
    status: int = 0
    prompt_tokens: int | None = None
    is_cut_off: bool = False
    route: Route | None = None


class Server:
    def __init__(self, access: Access, http: httpx.AsyncClient, timeout_s: float) -> None:
        self.url = access.url
        self.model = ""
        self.max_model_len: int | None = None
        self._access, self._http, self._timeout_s = access, http, timeout_s

    async def wait_until_ready(self, timeout_s: float, model: str | None) -> None:
        deadline = time.monotonic() + timeout_s
        while problem := await self._introduce(model):
            if time.monotonic() > deadline:
                raise GateError(f"{self.url} was not ready within {timeout_s:g} s: {problem}.")
            await asyncio.sleep(_POLL_S)

    async def _introduce(self, model: str | None) -> str | None:
        """What keeps the server from being ready, if anything."""
        try:
            reply = await self._get("/v1/models", self._access.api_key)
            if reply.status_code in (401, 403):
                raise GateError(f"{self.url} wants an API key. Give it as KVFERRY_API_KEY.")
            if cards := _cards(reply):
                self._choose(cards, model)
                return None
            # With MoRIIO's discovery, vllm-router serves without ever listing a model.
            if (await self._get("/health", self._access.api_key)).is_success and model:
                self.model = model
                return None
        except httpx.HTTPError as error:
            return str(error) or type(error).__name__
        hint = "" if model else " (if it never lists its model, give --model)"
        return f"/v1/models answered {reply.status_code} with no model{hint}"

    def _choose(self, cards: dict[str, Any], model: str | None) -> None:
        self.model = model or next(iter(cards))
        if self.model not in cards:
            raise GateError(f"{self.url} serves {', '.join(cards)[:200]}, and not {model}.")
        limit = cards[self.model].get("max_model_len")
        self.max_model_len = limit if isinstance(limit, int) and limit > 0 else None

    async def ranks(self) -> list[dict[str, Any]] | None:
        """None unless this is our router, and we hold its control token."""
        if not self._access.control_token:
            return None
        try:
            reply = await self._get("/control/ranks", self._access.control_token)
        except httpx.HTTPError as error:
            raise GateError(f"{self.url} did not list its ranks: {error!r}.") from None
        if reply.status_code in (401, 403):
            raise GateError(f"{self.url} does not take this KVFERRY_CONTROL_TOKEN.")
        ranks = _json(reply)
        return ranks if reply.is_success and isinstance(ranks, list) else None

    async def ask(self, path: str, body: dict[str, Any], pin: Route | None = None) -> Reply:
        key = self._access.control_token if pin else self._access.api_key
        headers = _bearer(key) | (pin.headers() if pin else {})
        body = {"model": self.model, "temperature": 0} | body
        try:
            async with asyncio.timeout(self._timeout_s):
                response = await self._http.post(self.url + path, json=body, headers=headers)
        except TimeoutError:
            return Reply(failure=f"timed out after {self._timeout_s:g} s", route=pin)
        except httpx.HTTPError as error:
            return Reply(failure=f"{type(error).__name__}: {error}", route=pin)
        return _read(response, Route.named_in(response.headers) or pin)

    async def _get(self, path: str, key: str | None) -> httpx.Response:
        return await self._http.get(self.url + path, headers=_bearer(key), timeout=_POLL_TIMEOUT_S)


@contextlib.asynccontextmanager
async def connected(access: Access, timeout_s: float) -> AsyncIterator[Server]:
    import ssl

    # A kept connection could be closed under a request, which would then count as no result.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    trust = ssl.create_default_context()
    async with httpx.AsyncClient(
        timeout=None, limits=limits, verify=trust, trust_env=False
    ) as http:
        yield Server(access, http, timeout_s)


def _bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _json(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return None


def _cards(response: httpx.Response) -> dict[str, Any]:
    match _json(response):
        case {"data": list(cards)}:
            return {str(c["id"]): c for c in cards if isinstance(c, dict) and "id" in c}
    return {}


def _read(response: httpx.Response, route: Route | None) -> Reply:
    status = response.status_code
    match _json(response):
        case {"choices": [dict(choice), *_]} as body if response.is_success:
            if (reason := choice.get("finish_reason")) in ("abort", "error"):
                return Reply(failure=f"ended with `{reason}`", status=status, route=route)
            message = choice["message"] if isinstance(choice.get("message"), dict) else {}
            parts = [choice.get("text"), *map(message.get, ("content", *_REASONING_FIELDS))]
            text = "\n".join(str(part) for part in parts if part)
            counted = body["usage"].get("prompt_tokens") if body.get("usage") else None
            return Reply(text, None, status, counted or None, reason == "length", route)
    return Reply(failure=f"HTTP {status}: {response.text[:200]}", status=status, route=route)
