"""One try at a request over one route: its two legs, and the end of its handoff."""

import asyncio
import contextlib
from dataclasses import dataclass
from time import monotonic

import msgspec

from kvferry_router import apis, replies
from kvferry_router.apis import Json
from kvferry_router.body import Body
from kvferry_router.call import Call, new_id
from kvferry_router.core.fleet import Fleet, Rank
from kvferry_router.core.life import ENDINGS, NEXT_TICKETS, Ticket
from kvferry_router.core.placement import Route
from kvferry_router.errors import Cause, LegError, Reply
from kvferry_router.exchange import Exchange
from kvferry_router.handoffs import PROTOCOLS, Pull
from kvferry_router.metrics import Metrics
from kvferry_router.settings import Settings
from kvferry_router.tasks import Tasks
from kvferry_router.upstream import Upstream

# vLLM's decode side refuses to read in the last sixth of a lease.
_USABLE_LEASE = 5 / 6
# Time for a ticket to reach D's scheduler. Hung up on earlier, vLLM would never tell P.
_HANDOVER_S = 0.5
_LATE_TICKET_S = 2.0
_LEASED = (Ticket.HELD, Ticket.GIVEN)
_RELEASE = {"model": "kvferry-release", "prompt": "-", "max_tokens": 1}


@dataclass(frozen=True, slots=True)
class Services:
    settings: Settings
    fleet: Fleet
    upstream: Upstream
    metrics: Metrics
    chores: Tasks


class Attempt:
    """`prefill`, `decode` and `end` are called in turn. `end` is called whatever happens."""

    __slots__ = (
        "_body",
        "_call",
        "_changes",
        "_decoding",
        "_is_trial",
        "_issued_at_s",
        "_lease_timer",
        "_may_reuse",
        "_params",
        "_patience_s",
        "_prefilling",
        "_services",
        "at",
        "handoff",
        "num_cached_tokens",
        "prefill_s",
        "prefilled",
        "route",
        "ticket",
    )

    def __init__(
        self,
        services: Services,
        call: Call,
        body: Body,
        route: Route,
        changes: Json,
        may_reuse: bool = True,
        is_trial: bool = False,
        patience_s: float | None = None,
    ) -> None:
        """`patience_s` stands in for the settings' deadline of each leg."""
        self._services, self._call, self._body, self.route = services, call, body, route
        self._changes, self._may_reuse = changes, may_reuse and not is_trial
        self._is_trial, self._patience_s = is_trial, patience_s
        # The rank that a failure would come from.
        self.at = route.prefill or route.decode
        self.ticket = Ticket.NONE
        self.num_cached_tokens: int | None = None
        self.prefilled: replies.Prefilled | None = None
        self.prefill_s = 0.0
        self.handoff: Pull | None = None
        if route.prefill:
            protocol = PROTOCOLS[route.prefill.engine.connector]
            self.handoff = protocol(route.prefill, route.decode, call.request_id)
        self._params: Json | None = None
        self._issued_at_s = 0.0
        self._prefilling: Exchange | None = None
        self._decoding: Exchange | None = None
        self._lease_timer: asyncio.TimerHandle | None = None

    async def prefill(self) -> Reply | None:
        """Runs the prefill leg, and returns P's reply only if that is a refusal."""
        handoff, rank = self.handoff, self.route.prefill
        assert handoff and rank
        leg = self._body.leg(
            self._body.prefill_changes() | handoff.prefill_changes, handoff.prefill_params()
        )
        timeout_s = self._patience_s or self._services.settings.prefill_timeout
        prefilling = self._prefilling = self._send(rank, self._body.api.path, leg, timeout_s)
        del leg
        self._move(Ticket.ASKED)
        if handoff.is_concurrent and not await self._prefill_beside_decode(handoff, prefilling):
            return None
        reply = await prefilling.reply()
        self.route.release_prefill()
        self.prefill_s = prefilling.heard_at_s - (prefilling.sent_at_s or prefilling.heard_at_s)
        if reply.status != 200:
            replies.check_status(rank.engine.name, reply)
            return reply
        self._take_ticket(handoff, reply)
        return None

    async def decode(self) -> Exchange:
        """Runs the decode leg until its stream has begun or its whole reply is there."""
        if self._decoding is None:
            self._check_ticket()
        decoding = self._decoding or self._start_decode()
        self.at = self.route.decode
        while not (decoding.is_over or (decoding.is_stream and decoding.has_data)):
            await decoding.changed()
        return decoding

    def note_progress(self) -> None:
        """D has produced output, so it has loaded the cache."""
        if self.ticket is Ticket.GIVEN:
            self._move(Ticket.USED)

    def end(self) -> asyncio.Task[None] | None:
        """Closes the legs. What must outlive the request goes on in the task returned."""
        if self._lease_timer:
            self._lease_timer.cancel()
        if self.ticket in (Ticket.ASKED, Ticket.HELD, Ticket.GIVEN):
            return self._services.chores.spawn(self._wind_up())
        self._close_legs()
        return None

    def _move(self, ticket: Ticket) -> None:
        assert ticket in NEXT_TICKETS[self.ticket], (self.ticket, ticket)
        if prefill := self.route.prefill:
            prefill.engine.num_leases += (ticket in _LEASED) - (self.ticket in _LEASED)
        self.ticket = ticket
        if ticket in ENDINGS and not self._is_trial:
            self._services.metrics.handoffs[ticket] += 1

    def _send(self, rank: Rank, path: str, leg: bytes, patience_s: float) -> Exchange:
        request_id = (self.handoff or self._call).request_id
        lines = b"%bx-request-id: %b\r\n" % (self._call.header_lines, request_id.encode())
        lines += self.route.header_lines
        ranks = rank.engine.record.ranks
        if ranks.count > 1:  # The header counts only the ranks behind this URL.
            lines += b"x-data-parallel-rank: %d\r\n" % (rank.index - ranks.first)
        return self._services.upstream.send(
            rank.engine, path, leg, patience_s, lines, self._may_reuse
        )

    async def _prefill_beside_decode(self, handoff: Pull, prefilling: Exchange) -> bool:
        """False if D turned the request down first."""
        self._params = handoff.decode_params({})
        decoding = self._start_decode()
        while not prefilling.is_over:
            if decoding.is_over and (decoding.error or decoding.status != 200):
                return False
            changes = prefilling.changed(), decoding.changed()
            await asyncio.wait(changes, return_when=asyncio.FIRST_COMPLETED)
            decoding.heard_at_s = monotonic()
        return True

    def _take_ticket(self, handoff: Pull, reply: Reply) -> None:
        assert self._prefilling
        peer, metrics = self._prefilling.peer, self._services.metrics
        prefilled = self.prefilled = replies.read_prefilled(peer, reply.body)
        if not prefilled.kv_transfer_params and not handoff.is_concurrent:
            raise replies.failure_in(peer, replies.json_object(reply.body)) or LegError(
                Cause.ENGINE_ERROR,
                f"{peer} returned no kv_transfer_params; does its --kv-transfer-config name "
                f"the {self.at.engine.connector} connector?",
            )
        self.num_cached_tokens = prefilled.num_reported_cached_tokens()
        if prefilled.usage and not self._is_trial:
            metrics.prompt_tokens += prefilled.usage.num_prompt_tokens()
            metrics.cached_tokens += prefilled.num_cached_tokens() or 0
        if not handoff.is_concurrent:
            self._params = handoff.decode_params(prefilled.kv_transfer_params or {})
            self._issued_at_s = self._prefilling.heard_at_s
            self._move(Ticket.HELD)

    def _lease_left_s(self) -> float:
        assert self.handoff
        lease_s = self._services.settings.lease or self.handoff.lease_s
        return self._issued_at_s + lease_s * _USABLE_LEASE - monotonic()

    def _check_ticket(self) -> None:
        if self.ticket is not Ticket.HELD:
            return
        engine = self.at.engine
        successor = self._services.fleet.engines.get(engine.name, engine)
        has_restarted = successor.declared.incarnation != engine.declared.incarnation
        if has_restarted or self._lease_left_s() <= 0:
            self._move(Ticket.EXPIRED)
            raise LegError(Cause.HANDOFF_EXPIRED, f"{engine.name} no longer holds the cache")

    def _start_decode(self) -> Exchange:
        settings, body = self._services.settings, self._body
        patience_s = settings.reply_timeout
        if body.is_stream:
            patience_s = settings.first_token_timeout if self._params else settings.prefill_timeout
        if self._is_trial:
            patience_s = settings.first_token_timeout
        if self.handoff and self.handoff.is_concurrent:
            patience_s = max(patience_s, settings.prefill_timeout)
        salt = self.route.decode.engine.cache_salt
        if self.route.pair and self.route.pair.quarantine:
            if not (self._is_trial or self._call.pin):
                raise LegError(Cause.QUARANTINED, f"{self.route.pair.name} is quarantined")
            salt = new_id()
        leg = body.leg(self._changes | body.salted(salt) if salt else self._changes, self._params)
        self._decoding = self._send(
            self.route.decode, body.api.path, leg, self._patience_s or patience_s
        )
        if self.handoff:
            self._move(Ticket.GIVEN)
            if not self.handoff.guards_lease:
                self._lease_timer = asyncio.get_running_loop().call_later(
                    self._lease_left_s() / 2,
                    lambda: self._services.chores.spawn(self._guard_lease()),
                )
        return self._decoding

    async def _guard_lease(self) -> None:
        """Cuts the decode leg off before D can read blocks that P has given away.

        D admits requests in order, so once a later one has finished, this one has its cache.
        """
        if self.ticket is not Ticket.GIVEN or self._decoding is None:
            return
        later = {"model": self.route.decode.engine.model, "prompt": [1], "max_tokens": 1}
        if "priority" in self._body.fields:
            later["priority"] = self._body.get("priority")
        left_s = self._lease_left_s()
        marker = self._send(
            self.route.decode, apis.COMPLETIONS.path, msgspec.json.encode(later), left_s
        )
        with contextlib.closing(marker), contextlib.suppress(LegError, TimeoutError):
            if (await asyncio.wait_for(marker.reply(), left_s)).status == 200:
                self.note_progress()
                return
        await asyncio.sleep(self._lease_left_s())
        if self.ticket is Ticket.GIVEN and not self._decoding.is_over:
            self._move(Ticket.EXPIRED)
            self._decoding.fail(Cause.HANDOFF_EXPIRED, "did not fetch the cache within its lease")

    async def _wind_up(self) -> None:
        try:
            if self.ticket is Ticket.ASKED:
                await self._abort_prefill()
            if self.ticket is Ticket.GIVEN:
                await self._abort_decode()
            self._close_legs()
            if self.ticket is Ticket.HELD:
                self._move(await self._release())
        finally:
            self._close_legs()

    async def _abort_prefill(self) -> None:
        assert self._prefilling and self.handoff
        if not self._prefilling.is_over:
            self._prefilling.hang_up()
        with contextlib.suppress(LegError, TimeoutError):
            reply = await asyncio.wait_for(self._prefilling.reply(), _LATE_TICKET_S)
            if reply.status == 200:
                self._take_ticket(self.handoff, reply)
                return
        self._move(Ticket.NONE)

    async def _abort_decode(self) -> None:
        decoding = self._decoding
        assert decoding and self.handoff
        if self._prefilling:
            self._prefilling.close()
        if decoding.sent_at_s is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(decoding.sent_at_s + _HANDOVER_S - monotonic()):
                    while not (decoding.is_over or decoding.has_data):
                        await decoding.changed()
        if self.ticket is not Ticket.GIVEN:
            return
        is_refused = 400 <= decoding.status < 500
        if decoding.sent_at_s is None or (is_refused and self._must_fetch(self.route.decode)):
            self._move(Ticket.ABANDONED if self.handoff.is_concurrent else Ticket.HELD)
        elif decoding.error or decoding.status >= 500:
            self._move(Ticket.ABANDONED)
        else:  # vLLM tells P of a request that it refuses or that is aborted.
            self._move(Ticket.RELEASED)

    async def _release(self) -> Ticket:
        """No route frees a lease, but a decode engine frees that of a request that it refuses."""
        assert self.route.prefill and self.handoff
        partners = self._services.fleet.partners(self.route.prefill.engine)
        if self._lease_left_s() <= 0:
            return Ticket.EXPIRED
        if not partners:
            return Ticket.ABANDONED
        rank = self.route.decode if self.route.decode.engine in partners else partners[0].ranks[0]
        if self._must_fetch(rank):
            path, leg = (
                self._body.api.path,
                self._body.leg(self._body.prefill_changes(), self._params),
            )
        else:
            fields = {"request_id": self.handoff.request_id, "kv_transfer_params": self._params}
            path, leg = apis.COMPLETIONS.path, msgspec.json.encode(_RELEASE | fields)
        self._may_reuse = False
        self._decoding = self._send(rank, path, leg, self._lease_left_s())
        with contextlib.suppress(LegError):
            if (await self._decoding.reply()).status in (200, 404):
                return Ticket.RELEASED
        return Ticket.ABANDONED

    def _must_fetch(self, rank: Rank) -> bool:
        """Whether this rank tells P nothing of a refusal, so that only a fetch ends the lease."""
        assert self.handoff
        return rank.engine.record.dialect.frontend == "rust" or not self.handoff.frees_on_refusal

    def _close_legs(self) -> None:
        if self._prefilling:
            self._prefilling.close()
        if self._decoding:
            self._decoding.close()
