"""What the router asks of engines on its own account."""

import asyncio
import contextlib
import itertools
import logging
import random
from collections.abc import Collection

import msgspec

from kvferry_router import apis, engine_metrics, replies
from kvferry_router.attempt import Attempt, Services
from kvferry_router.body import Body
from kvferry_router.call import Call, new_id
from kvferry_router.core.fleet import Engine, Rank
from kvferry_router.core.placement import Route
from kvferry_router.errors import Cause, LegError, Reply
from kvferry_router.record import Dialect, EngineRecord

_log = logging.getLogger(__name__)
_TRIAL_TOKENS = 24
_ANSWER_TOKENS = 2
# vLLM counts a request's tokens just after it has answered.
_METRIC_DELAYS_S = (0.0, 0.05, 0.2, 1.0)


class TrialError(Exception):
    def __init__(
        self, reason: str, engine: Engine, is_pairs: bool = False, is_unreachable: bool = False
    ) -> None:
        super().__init__(reason)
        self.engine, self.is_pairs, self.is_unreachable = engine, is_pairs, is_unreachable

    @classmethod
    def refused(cls, engine: Engine, reply: Reply) -> "TrialError":
        detail = replies.as_object(replies.json_object(reply.body).get("error")).get("message")
        problem = f"{engine.name} refused a trial request with {reply.status}: {detail!s:.200}"
        return cls(problem, engine)


class Probes:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def check_health(self, engine: Engine, must_step: bool) -> None:
        """vLLM's `/health` passes a hung engine. `/health_generate` does not, but costs a step."""
        reply = await self._get(engine, "/health_generate") if must_step else None
        if reply is None or reply.status == 404:
            reply = await self._get(engine, "/health")
        if reply.status != 200:
            raise LegError(Cause.ENGINE_ERROR, f"{engine.name} answered {reply.status} to a probe")

    async def introduce(self, engine: Engine) -> None:
        """Learns the engine's model, and whatever of its build and ranks the record leaves out."""
        reply = await self._get(engine, "/v1/models")
        if reply.status in (401, 403):
            problem = f"{engine.name} wants an API key; give it as KVFERRY_ENGINE_API_KEY"
            raise LegError(Cause.ENGINE_ERROR, problem)
        match replies.json_object(reply.body):
            case {"data": [{"id": str(model)} as card, *_]}:
                engine.model, limit = model, card.get("max_model_len")
                engine.max_model_len = limit if type(limit) is int else None
        page = (await self._get(engine, "/metrics")).body
        ranks = engine_metrics.ranks(page, engine.declared.ranks)
        learned = {"dialect": await self._dialect(engine), "ranks": ranks}
        engine.learn(EngineRecord.model_validate(dict(engine.declared) | learned))
        engine.cache_tokens, engine.caches_prefixes = engine_metrics.cache(page)
        # An earlier router may have quarantined a pair that filled this engine's prefix cache.
        has_past = not engine.up_since_s and engine_metrics.num_loaded_tokens(page)
        if has_past and self._services.settings.canary_interval != 0:
            engine.cache_salt = new_id()

    async def run_trial(self, route: Route) -> None:
        """Sends a small real request. The prompt is new, so that no cache can stand in for P."""
        decode = route.decode.engine
        before = await self._num_loaded_tokens(decode) if route.prefill else None
        text = f"{new_id()} is the name of this probe. One, two, three,"
        reply, attempt = await self.complete(route, text)
        if reply.status == 400:  # An engine without a tokenizer takes only ids.
            reply, attempt = await self.complete(route, _random_ids(_TRIAL_TOKENS))
        if reply.status != 200:
            raise TrialError.refused(attempt.at.engine, reply)
        if before is None:
            return
        for delay_s in _METRIC_DELAYS_S:
            await asyncio.sleep(delay_s)
            if await self._num_loaded_tokens(decode) != before:
                return
        problem = f"{decode.name} answered without a transfer; check its --kv-transfer-config"
        raise TrialError(problem, decode, is_pairs=True)

    def is_cold(self, engine: Engine) -> bool:
        return bool(self._services.settings.warm_up_tokens) and not engine.is_warm

    async def warm_up(self, proven: Route, engines: Collection[Engine]) -> None:
        """Sends a long prompt through every rank of `engines`, which lie on the route `proven`.

        Kernels for long prompts are compiled on first use, which no client should wait for.
        """
        sides = [
            rank.engine.ranks if rank and rank.engine in engines else [rank]
            for rank in (proven.prefill, proven.decode)
        ]
        turns = zip(range(max(map(len, sides))), *map(itertools.cycle, sides), strict=False)
        outcomes = await asyncio.gather(
            *(self._warm_ranks(prefill, decode) for _, prefill, decode in turns),
            return_exceptions=True,
        )
        for outcome in filter(None, outcomes):
            raise outcome
        for engine in engines:
            engine.is_warm = engine.is_live

    async def _warm_ranks(self, prefill: Rank | None, decode: Rank) -> None:
        limits = [rank.engine.max_model_len for rank in (prefill, decode) if rank]
        rooms = [max(limit - _ANSWER_TOKENS - 1, 1) for limit in limits if limit]
        prompt = _random_ids(min([self._services.settings.warm_up_tokens, *rooms]))
        route = Route(self._services.fleet, prefill, decode)
        try:
            reply, attempt = await self.complete(route, prompt)
        finally:
            route.release()
        if reply.status != 200:  # It would refuse a client's prompt of this size, too.
            refusal = TrialError.refused(attempt.at.engine, reply)
            _log.warning("No warm-up of %d tokens: %s", len(prompt), refusal)

    async def complete(
        self, route: Route, prompt: str | list[int], changes: apis.Json | None = None
    ) -> tuple[Reply, Attempt]:
        fields = {
            "model": route.decode.engine.model,
            "prompt": prompt,
            "max_tokens": _ANSWER_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            **(changes or {}),
        }
        body = Body.parse(
            apis.COMPLETIONS,
            msgspec.json.encode({k: v for k, v in fields.items() if v is not None}),
        )
        call = Call(body, [(b"x-request-id", b"kvferry-probe-" + new_id().encode())])
        is_cold = any(rank and self.is_cold(rank.engine) for rank in (route.prefill, route.decode))
        patience_s = self._services.settings.warm_up_timeout if is_cold else None
        attempt = Attempt(
            self._services, call, body, route, {}, is_trial=True, patience_s=patience_s
        )
        try:
            reply = await attempt.prefill() if route.prefill else None
            if reply is None:
                reply = await (await attempt.decode()).reply()
                replies.check_status(attempt.at.engine.name, reply)
            if reply.status == 200:
                if error := replies.failure_in(
                    attempt.at.engine.name, replies.json_object(reply.body)
                ):
                    raise error
                attempt.note_progress()
            return reply, attempt
        except LegError as error:
            is_pairs = bool(route.prefill) and attempt.at is route.decode
            reason = (
                f"a handoff from {route.prefill.engine.name} failed: {error}"
                if route.prefill and is_pairs
                else str(error)
            )
            is_pairs = is_pairs and error.cause in (Cause.ENGINE_ERROR, Cause.TIMEOUT)
            raise TrialError(
                reason, attempt.at.engine, is_pairs, error.cause is Cause.UNREACHABLE
            ) from None
        finally:
            attempt.end()

    async def _get(self, engine: Engine, path: str) -> Reply:
        return await self._services.upstream.ask(
            engine, path, None, self._services.settings.probe_timeout
        )

    async def _dialect(self, engine: Engine) -> Dialect:
        declared = engine.declared.dialect
        if {"vllm", "frontend"} <= declared.model_fields_set:
            return declared
        said = replies.json_object((await self._get(engine, "/version")).body)
        frontend = "rust" if "rust_frontend_version" in said else "python"
        learned = {"vllm": said.get("version", declared.vllm), "frontend": frontend}
        with contextlib.suppress(ValueError):
            return Dialect.model_validate(learned | declared.model_dump(exclude_unset=True))
        return declared

    async def _num_loaded_tokens(self, engine: Engine) -> float | None:
        with contextlib.suppress(LegError):
            return engine_metrics.num_loaded_tokens((await self._get(engine, "/metrics")).body)
        return None


def _random_ids(count: int) -> list[int]:
    return random.choices(range(1, 100), k=count)
