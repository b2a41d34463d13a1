"""The control API: list, add, drain and remove engines."""

from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Request, Response
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from kvferry_router.auth import ControlToken
from kvferry_router.core.fleet import Engine, Fleet, PairState, State
from kvferry_router.errors import GatewayError
from kvferry_router.record import NAME_PATTERN, EngineRecord, Role

Name = Annotated[str, Path(pattern=NAME_PATTERN)]


class EngineView(EngineRecord):
    name: str
    state: State
    ready: bool
    reason: str
    load: int = Field(description="Requests and unfetched handoffs. A drain is over at 0.")
    rank_loads: dict[int, int]


class RankView(BaseModel):
    engine: str
    rank: int = Field(description="The global DP rank.")
    role: Role
    connector: str
    model: str | None
    max_model_len: int | None
    state: State
    load: int


class PairView(BaseModel):
    prefill: str
    decode: str
    state: PairState
    reason: str


class Readiness(BaseModel):
    ready: bool
    reason: str


def _view(engine: Engine) -> EngineView:
    return EngineView(
        **dict(engine.record),
        name=engine.name,
        state=engine.state,
        ready=engine.state == "ready",
        reason=engine.reason,
        load=engine.load + engine.num_leases,
        rank_loads={rank.index: rank.load for rank in engine.ranks},
    )


def control_app(fleet: Fleet, token: ControlToken) -> FastAPI:
    async def authorize(request: Request) -> None:
        try:
            token.check(dict(request.headers.raw))
        except GatewayError as error:
            raise HTTPException(error.status, str(error), {"WWW-Authenticate": "Bearer"}) from None

    app = FastAPI(
        title="kvferry router control",
        version="1",
        openapi_url="/control/openapi.json",
        docs_url="/control/docs",
        redoc_url=None,
    )
    guards = [Depends(HTTPBearer(auto_error=False)), Depends(authorize)]
    app.include_router(_routes(fleet), prefix="/control", dependencies=guards)
    return app


def _routes(fleet: Fleet) -> APIRouter:
    # Every handler is async, so that it runs on the loop that owns the fleet.
    routes = APIRouter()

    def find(name: str) -> Engine:
        if name not in fleet.engines:
            raise HTTPException(404, f"No engine is named {name}.")
        return fleet.engines[name]

    @routes.get("/engines")
    async def list_engines() -> list[EngineView]:
        return [_view(engine) for engine in fleet.engines.values()]

    @routes.get("/engines/{name}")
    async def show_engine(name: Name) -> EngineView:
        return _view(find(name))

    @routes.put("/engines/{name}")
    async def add_engine(name: Name, record: EngineRecord) -> EngineView:
        """Safe to repeat. A new incarnation replaces the old; a drained or removed one stays so."""
        return _view(fleet.register(name, record))

    @routes.post("/engines/{name}/drain")
    async def drain_engine(name: Name) -> EngineView:
        """The engine finishes what it has, and gets nothing new."""
        fleet.drain(find(name))
        return _view(find(name))

    @routes.delete("/engines/{name}")
    async def remove_engine(name: Name) -> EngineView:
        """Requests that it is serving are left to finish."""
        fleet.remove(engine := find(name))
        return _view(engine)

    @routes.get("/engines/{name}/ready", responses={503: {"model": Readiness}})
    async def engine_readiness(name: Name, response: Response) -> Readiness:
        """200 once the engine has served a real handoff, or if aggregated, a real request."""
        engine = fleet.engines.get(name)
        is_ready = engine is not None and engine.state == "ready"
        response.status_code = 200 if is_ready else 503
        return Readiness(ready=is_ready, reason=engine.reason if engine else "it is not registered")

    @routes.get("/ranks")
    async def list_ranks() -> list[RankView]:
        """What a request can be pinned to, with the `x-kvferry-*` headers."""
        return [
            RankView(
                engine=engine.name,
                rank=rank.index,
                role=engine.record.role,
                connector=engine.connector,
                model=engine.model,
                max_model_len=engine.max_model_len,
                state=engine.state,
                load=rank.load,
            )
            for engine in fleet.engines.values()
            for rank in engine.ranks
        ]

    @routes.get("/pairs")
    async def list_pairs() -> list[PairView]:
        """The pairs that have been tried."""
        return [
            PairView(
                prefill=prefill.name,
                decode=decode.name,
                state=pair.state,
                reason=pair.reason,
            )
            for (prefill, decode), pair in fleet.pairs.items()
        ]

    return routes
