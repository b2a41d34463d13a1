"""Requests that generate nothing: any engine can answer them, or only the one with the state."""

import asyncio
import contextlib
import re

import msgspec

from kvferry_router import apis, replies
from kvferry_router.attempt import Services
from kvferry_router.core.fleet import Engine
from kvferry_router.errors import GatewayError, LegError, Reply

RESPONSE_ID = r"[A-Za-z0-9_-]{1,256}"
_TIMEOUT_S = 60.0
_DETOKENIZE_TIMEOUT_S = 5.0


class Lookups:
    def __init__(self, services: Services) -> None:
        self._fleet, self._upstream = services.fleet, services.upstream
        self._num_tries = services.settings.retries + 1

    async def ask_any(
        self,
        path: str,
        body: bytes | None,
        header_lines: bytes = b"",
        timeout_s: float = _TIMEOUT_S,
    ) -> Reply:
        """Decode engines come last, since their streams would wait while they tokenize."""
        engines = [engine for engine in self._fleet.engines.values() if engine.is_live]
        engines.sort(key=lambda e: (e.state != "ready", e.record.role == "decode", e.load))
        problem = self._fleet.why_unusable()
        for engine in engines[: self._num_tries]:
            try:
                reply = await self._upstream.ask(engine, path, body, timeout_s, header_lines)
                replies.check_status(engine.name, reply)
                return reply
            except LegError as error:
                problem = str(error)
        raise GatewayError(503, "no_route", f"No engine can serve this request: {problem}.")

    async def detokenize(self, token_ids: list[int]) -> str | None:
        body = msgspec.json.encode({"tokens": token_ids})
        with contextlib.suppress(GatewayError):
            reply = await self.ask_any("/detokenize", body, timeout_s=_DETOKENIZE_TIMEOUT_S)
            text = replies.json_object(reply.body).get("prompt")
            return text if reply.status == 200 and isinstance(text, str) else None
        return None

    def all_take_token_ids(self, api: apis.Api) -> bool:
        """vLLM's Rust frontend ignores token ids in a chat. P and D must read it alike."""
        frontends = (engine.record.dialect.frontend for engine in self._fleet.engines.values())
        return api is not apis.CHAT or "rust" not in frontends

    async def holder_of(self, response_id: object) -> Engine | None:
        """The engine that has stored a response of the Responses API."""
        if not (isinstance(response_id, str) and re.fullmatch(RESPONSE_ID, response_id)):
            return None

        async def holds(engine: Engine) -> bool:
            with contextlib.suppress(LegError):
                path = f"{apis.RESPONSES.path}/{response_id}"
                return (await self._upstream.ask(engine, path, None, _TIMEOUT_S)).status == 200
            return False

        engines = [
            e for e in self._fleet.engines.values() if e.is_live and e.record.role != "prefill"
        ]
        found = await asyncio.gather(*map(holds, engines))
        return next((engine for engine, has in zip(engines, found, strict=True) if has), None)

    async def ask_holder(self, response_id: str, path: str, body: bytes | None) -> Reply:
        engine = await self.holder_of(response_id)
        if engine is None:
            raise GatewayError(404, "not_found", f"No engine has stored response {response_id}.")
        try:
            return await self._upstream.ask(engine, path, body, _TIMEOUT_S)
        except LegError as error:
            raise GatewayError(502, error.cause, f"The request failed: {error}.") from None
