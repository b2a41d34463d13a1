"""The HTTP routes of one simulated API server."""

import asyncio
import contextlib
import functools
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvferry_engines.sim import model, replies
from kvferry_engines.sim.config import Config
from kvferry_engines.sim.faults import Faults
from kvferry_engines.sim.links import TransferError
from kvferry_engines.sim.metrics import render_metrics
from kvferry_engines.sim.rank import Rank
from kvferry_engines.sim.request import RefusalError, jobs_of, parse, prompts_of

VLLM_VERSION = "0.36.0"
_APIS: dict[str, type[replies.Replies]] = {
    "/v1/completions": replies.Completions,
    "/v1/chat/completions": replies.Chat,
    "/v1/responses": replies.Responses,
    "/v1/messages": replies.Messages,
}
_INTERNAL_ERROR = "Internal server error"


def _json(body: Any, status: int = 200) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, content_type="application/json")


class Frontend:
    def __init__(self, config: Config, ranks: Sequence[Rank], faults: Faults) -> None:
        self._config, self._ranks, self._faults = config, ranks, faults

    def app(self) -> web.Application:
        app = web.Application(client_max_size=1 << 30, middlewares=[self._guard])
        app.add_routes(web.post(p, functools.partial(self._generate, a)) for p, a in _APIS.items())
        app.add_routes(
            [
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.post("/v1/messages/count_tokens", self._count_tokens),
                web.get("/v1/models", self._models),
                web.get("/version", self._version),
                web.get("/health", self._health),
                web.get("/health_generate", self._health),
                web.get("/metrics", self._metrics),
                web.get("/kv_event_sources", self._event_sources),
                web.get("/sim/state", self._state),
                web.put("/sim/faults", self._set_faults),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        keys = [f"Bearer {key}" for key in self._config.api_keys]
        if (
            keys
            and request.path.startswith("/v1")
            and request.headers.get("Authorization") not in keys
        ):
            return _json({"error": "Unauthorized"}, 401)
        shape = _APIS.get(request.path.removesuffix("/count_tokens"), replies.Completions)
        try:
            return await handler(request)
        except RefusalError as refusal:
            return _json(shape.error(refusal.status, str(refusal)), refusal.status)
        except TransferError:
            return _json(shape.error(500, _INTERNAL_ERROR), 500)

    async def _generate(self, api: type[replies.Replies], http: web.Request) -> web.StreamResponse:
        request = parse(await http.read())
        request_id = api.id_prefix + http.headers.get("X-Request-Id", uuid.uuid4().hex)
        rank = self._pick_rank(http.headers.get("X-data-parallel-rank", ""))
        try:
            reply = api(self._config, request, jobs_of(request, self._config, request_id))
        except RefusalError:
            rank.refuse(request.kv_transfer_params or {}, request_id)
            raise
        for job in reply.jobs:
            job.session_id = request.session_id or http.headers.get("X-Session-ID")
        if not request.stream:
            await self._run(rank, reply, None)
            return _json(reply.whole())
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with contextlib.suppress(ConnectionError):
            await stream.prepare(http)
            await stream.write(reply.opening())
            try:
                await self._run(rank, reply, stream.write)
                await stream.write_eof(reply.closing())
            except TransferError:
                await stream.write_eof(reply.failure(_INTERNAL_ERROR))
        return stream

    async def _run(
        self, rank: Rank, reply: replies.Replies, write: Callable[[bytes], Awaitable[None]] | None
    ) -> None:
        for index, job in enumerate(reply.jobs):
            async with contextlib.aclosing(rank.generate(job)) as texts:
                async for text in texts:
                    if write:
                        await write(reply.token(index, text))

    def _pick_rank(self, header: str) -> Rank:
        if not header.isdecimal():
            return min(self._ranks, key=lambda rank: rank.num_waiting + rank.num_running)
        if int(header) >= len(self._ranks):
            message = f"data_parallel_rank {header} is out of range [0, {len(self._ranks)})."
            raise RefusalError(400, message)
        return self._ranks[int(header)]

    async def _tokenize(self, http: web.Request) -> web.Response:
        tokens = prompts_of(parse(await http.read()), self._config)[0]
        limit = self._config.max_model_len
        return _json({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _detokenize(self, http: web.Request) -> web.Response:
        return _json({"prompt": model.decode(parse(await http.read()).tokens)})

    async def _count_tokens(self, http: web.Request) -> web.Response:
        return _json({"input_tokens": len(prompts_of(parse(await http.read()), self._config)[0])})

    async def _models(self, http: web.Request) -> web.Response:
        card = {"object": "model", "created": 0, "owned_by": "kvferry-sim"}
        card["max_model_len"] = self._config.max_model_len
        cards = [{"id": name, **card} for name in self._config.model_names]
        return _json({"object": "list", "data": cards})

    async def _version(self, http: web.Request) -> web.Response:
        return _json({"version": VLLM_VERSION})

    async def _health(self, http: web.Request) -> web.Response:
        await asyncio.sleep(self._faults.health_delay_s)
        if http.path == "/health_generate" and self._faults.stalled:
            return _json({"status": "not_ready", "reason": "probe_timeout"}, 503)
        return web.Response()

    async def _metrics(self, http: web.Request) -> web.Response:
        text = render_metrics(self._config, self._ranks)
        return web.Response(body=text, content_type="text/plain")

    async def _event_sources(self, http: web.Request) -> web.Response:
        return _json({str(r.index): r.publisher.source for r in self._ranks if r.publisher})

    async def _state(self, http: web.Request) -> web.Response:
        totals: Counter[str] = Counter(leases=0, running=0, waiting=0)
        for rank in self._ranks:
            totals.update(rank.counts, running=rank.num_running, waiting=rank.num_waiting)
            if rank.leases is not None:
                totals.update(rank.leases.counts, leases=len(rank.leases))
        return _json(dict(totals))

    async def _set_faults(self, http: web.Request) -> web.Response:
        try:
            faults = msgspec.json.decode(await http.read(), type=Faults)
        except msgspec.DecodeError as error:
            raise RefusalError(400, str(error)) from error
        for name, value in msgspec.structs.asdict(faults).items():
            setattr(self._faults, name, value)
        return _json(faults)
