"""A prefill rank's side channel, and the caches that it holds for decode ranks to fetch."""

import asyncio
import contextlib
import random
from collections import Counter, OrderedDict
from dataclasses import dataclass

from aiohttp import web

from kvferry_engines.sim.config import Transfer

_NUM_ENDINGS_KEPT = 100_000
_WRITE_TIMEOUT_S = 30.0


@dataclass
class _Lease:
    kv: int
    num_tokens: int
    expiry: asyncio.TimerHandle


class Leases:
    def __init__(self, transfer: Transfer, engine_id: str) -> None:
        self._transfer = transfer
        self._engine_id = engine_id
        self._held: dict[str, _Lease] = {}
        self._endings: OrderedDict[str, str] = OrderedDict()
        self._granted = asyncio.Event()
        self.counts: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._held)

    def grant(self, key: str, kv: int, num_tokens: int) -> None:
        if key in self._endings:  # A concurrent decode leg gave up first.
            return
        self._held[key] = _Lease(kv, num_tokens, self._expire_later(key))
        self.counts["granted"] += 1
        self._granted.set()
        self._granted.clear()

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_post("/{verb:fetch|renew|release}", self._handle)
        return app

    async def _handle(self, request: web.Request) -> web.Response:
        verb, key = request.match_info["verb"], request.query["key"]
        if request.query.get("engine", self._engine_id) != self._engine_id:
            raise web.HTTPGone
        if verb == "fetch":
            return web.json_response(await self._fetch(key))
        if verb == "release":
            self._end(key, "released")
        elif lease := self._held.get(key):
            lease.expiry.cancel()
            lease.expiry = self._expire_later(key)
        return web.Response()

    async def _fetch(self, key: str) -> tuple[int, int | None]:
        if self._transfer.protocol == "moriio-write":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WRITE_TIMEOUT_S):
                    while key not in self._held and key not in self._endings:
                        await self._granted.wait()
        if lease := self._held.get(key):
            self._end(key, "fetched")
            return lease.kv, lease.num_tokens
        ending = self._endings.get(key)
        is_checked = self._transfer.renews_leases and ending == "expired"
        if ending is None or is_checked or self._transfer.protocol == "moriio-write":
            raise web.HTTPGone
        # The blocks hold some other prompt by now, and nothing tells the reader.
        self.counts["stale_reads"] += 1
        return random.getrandbits(32), None

    def _expire_later(self, key: str) -> asyncio.TimerHandle:
        loop = asyncio.get_running_loop()
        return loop.call_later(self._transfer.lease_s, self._end, key, "expired")

    def _end(self, key: str, ending: str) -> None:
        if lease := self._held.pop(key, None):
            lease.expiry.cancel()
            self.counts[ending] += 1
        elif self._endings.get(key) in ("fetched", "released"):
            self.counts["ended_twice"] += 1
        self._endings.setdefault(key, ending)
        if len(self._endings) > _NUM_ENDINGS_KEPT:
            self._endings.popitem(last=False)
