"""One generation request from arrival to answer, over as many attempts as it takes."""

import logging
from time import monotonic

from kvferry_router import replies, resume, usage
from kvferry_router.admission import Admission
from kvferry_router.apis import Json
from kvferry_router.attempt import Attempt, Services
from kvferry_router.call import Call, Sink
from kvferry_router.core.blame import POLICIES, acquit, blame
from kvferry_router.core.job import Job
from kvferry_router.core.life import NEXT_PHASES, Phase
from kvferry_router.core.placement import Need, Party, Route
from kvferry_router.errors import Cause, GatewayError, Headers, LegError, Reply
from kvferry_router.exchange import Exchange
from kvferry_router.fingerprints import prompt_of
from kvferry_router.lookups import Lookups
from kvferry_router.pins import route_headers
from kvferry_router.stream import Stream
from kvferry_router.transcript import Splice, Transcript, inexact

_log = logging.getLogger(__name__)
_MAX_FREE_RETRIES = 8
_CLIENT_GONE = 499
_WITH_TOKEN_IDS: Json = {"return_token_ids": True}


class Journey:
    def __init__(
        self, services: Services, admission: Admission, lookups: Lookups, call: Call, sink: Sink
    ) -> None:
        self._services, self._admission = services, admission
        self._lookups, self._call = lookups, call
        self._body = body = call.body
        self._is_resumable = services.settings.resume and not call.pin and resume.can_resume(body)
        hides_ids = self._is_resumable and not body.get("return_token_ids")
        self._changes = _WITH_TOKEN_IDS if hides_ids else {}
        self._stream = Stream(body.api, sink, self._is_resumable, hides_ids)
        self._failures: dict[Party, LegError] = {}
        self._skip_reason = body.reason_to_skip_prefill()
        self._need = Need(
            self._skip_reason is None,
            self._failures,
            prompt=prompt_of(body, call.header_lines),
            session_id=call.session_id,
        )
        self._error: LegError | None = None
        self._num_retries = self._num_free_retries = self._num_chunks_at_failure = 0
        self._transcript: Transcript | None = None
        self._splice: Splice | None = None
        self._takes_ids = True
        self._phase = Phase.QUEUE
        self._arrived_at_s = self._phase_began_s = monotonic()

    async def run(self) -> Reply | None:
        """The whole answer, or None if it went to the sink as a stream."""
        api, metrics, status = self._call.body.api, self._services.metrics, _CLIENT_GONE
        try:
            try:
                reply = await self._try_routes()
            except (GatewayError, LegError) as error:
                reply = await self._give_up(error)
                status = reply.status
                return None if self._stream.is_open else reply
            status = reply.status if reply else 200
            return reply
        finally:
            self._enter(Phase.OVER, is_timed=status == 200)
            metrics.requests[api.name, status] += 1
            if status == 200:
                metrics.request.observe(self._phase_began_s - self._arrived_at_s)

    async def _try_routes(self) -> Reply | None:
        if self._skip_reason == "stateful":
            self._need.engine = await self._lookups.holder_of(
                self._body.get("previous_response_id")
            )
        while True:
            route = await self._reserve()
            is_stale = self._error is not None and self._error.cause is Cause.STALE_CONNECTION
            may_reuse = not (is_stale or self._call.pin)
            attempt = Attempt(
                self._services, self._call, self._body, route, self._changes, may_reuse
            )
            try:
                reply = await self._attempt(attempt)
                if reply is None or reply.status == 200:
                    acquit(self._services.fleet, route, self._failures, self._phase_began_s)
                return reply
            except LegError as error:
                self._judge(attempt, error)
            finally:
                self._end(attempt)
            self._enter(Phase.QUEUE, is_timed=False)
            if self._stream.is_open and not await self._resume():
                return None

    async def _reserve(self) -> Route:
        if pin := self._call.pin:
            return pin.route(self._services.fleet, self._skip_reason)
        try:
            route = await self._admission.reserve(self._need, is_retry=self._error is not None)
        except GatewayError:
            if self._error and self._error.cause is not Cause.UNREACHABLE:
                raise self._error from None
            raise
        if self._error:
            self._services.metrics.retries[self._error.cause] += 1
        elif self._skip_reason and route.decode.engine.record.role == "decode":
            self._services.metrics.skipped_prefills[self._skip_reason] += 1
        elif route.job and route.job.local_reason:
            self._services.metrics.skipped_prefills[route.job.local_reason] += 1
        return route

    async def _attempt(self, attempt: Attempt) -> Reply | None:
        route = attempt.route
        if route.prefill:
            self._enter(Phase.PREFILL)
            if refusal := await attempt.prefill():
                return self._whole(route, refusal)
            if route.job and attempt.prefilled:
                self._note_prefilled(route.job, attempt.prefilled)
        self._enter(Phase.HANDOFF if route.prefill and self._body.is_stream else Phase.DECODE)
        exchange = await attempt.decode()
        alarms = self._body.api.alarms + (attempt.handoff.alarms if attempt.handoff else ())
        if exchange.is_stream:
            return await self._relay(attempt, exchange, alarms)
        reply = await exchange.reply()
        replies.check_status(exchange.peer, reply)
        if reply.status != 200:
            return self._whole(route, reply)
        if replies.alarm(alarms)(reply.body) and (
            error := replies.failure_in(exchange.peer, replies.json_object(reply.body))
        ):
            raise error
        attempt.note_progress()
        if route.job:
            self._admission.dispatcher.scheduler.note_answer(route.job, *usage.reported(reply.body))
        if attempt.num_cached_tokens is not None:
            reply = reply._replace(
                body=replies.report_cached_tokens(reply.body, attempt.num_cached_tokens)
            )
        return self._whole(route, reply)

    def _note_prefilled(self, job: Job, prefilled: replies.Prefilled) -> None:
        assert job.prefill_stay
        self._admission.dispatcher.note_prefilled(
            job, prefilled.num_prompt_tokens(), prefilled.num_cached_tokens()
        )
        num_chunks = job.prefill_stay.num_hit_chunks
        self._services.metrics.predicted_cached_tokens += num_chunks * job.chunk_tokens

    async def _relay(
        self, attempt: Attempt, exchange: Exchange, alarms: tuple[bytes, ...]
    ) -> Reply | None:
        metrics, stream = self._services.metrics, self._stream
        num_earlier_chunks = stream.num_chunks
        job, scheduler = attempt.route.job, self._admission.dispatcher.scheduler

        def on_first() -> None:
            attempt.note_progress()
            exchange.patience_s = self._services.settings.stall_timeout
            self._enter(Phase.STREAM)
            if job:
                scheduler.note_first_token(job, self._phase_began_s)
            if stream.is_open:
                metrics.broken_streams["resumed"] += 1
            else:
                metrics.first_token.observe(self._phase_began_s - self._arrived_at_s)

        headers = self._headers(attempt.route, exchange.headers)
        reply = await stream.relay(exchange, headers, alarms, attempt.num_cached_tokens, on_first)
        if job and not num_earlier_chunks:
            scheduler.note_answer(job, *stream.count_tokens())
        if (num_gaps := stream.num_chunks - num_earlier_chunks - 1) > 0:
            metrics.inter_token.observe((exchange.heard_at_s - self._phase_began_s) / num_gaps)
        return reply

    def _whole(self, route: Route, reply: Reply) -> Reply:
        if self._stream.is_open:
            raise inexact(f"the next engine answered {reply.status}")
        return Reply(reply.status, self._headers(route, reply.headers), reply.body)

    def _headers(self, route: Route, engines: Headers) -> Headers:
        return [*engines, self._id_header(), *route_headers(route)]

    def _id_header(self) -> tuple[bytes, bytes]:
        return b"x-request-id", self._call.request_id.encode()

    def _judge(self, attempt: Attempt, error: LegError) -> None:
        """Lays the blame for a failed attempt, and raises if it was the last."""
        policy, stream = POLICIES[error.cause], self._stream
        # A chat's first chunk names the role even when the transfer has failed.
        has_flowed = stream.num_chunks > self._num_chunks_at_failure + 1
        in_handoff = attempt.at is attempt.route.decode and not has_flowed
        party = blame(
            self._services.fleet, attempt.route, attempt.at.engine, in_handoff, error, monotonic()
        )
        if policy.is_avoided:
            self._failures[party] = error
            _log.warning("Request %s: %s", self._call.request_id, error)
        if has_flowed:
            self._num_retries = self._num_free_retries = 0
        self._num_chunks_at_failure = stream.num_chunks
        self._num_free_retries += policy.is_free
        self._num_retries += not policy.is_free
        self._need.must_avoid = policy.needs_other_route
        self._error = error.with_traceback(None)
        is_spent = (
            self._num_retries > self._services.settings.retries
            or self._num_free_retries > _MAX_FREE_RETRIES
        )
        if is_spent or self._call.pin or not policy.is_retried:
            raise error

    def _end(self, attempt: Attempt) -> None:
        """The route stays reserved for as long as an engine may still be working for it."""
        route = attempt.route
        release = Route.release if self._call.pin else self._admission.release
        if winding_up := attempt.end():
            winding_up.add_done_callback(lambda _: release(route))
        else:
            release(route)

    async def _resume(self) -> bool:
        """Prepares the next attempt to go on with the open stream. False if none is needed."""
        if not self._is_resumable:
            raise inexact("only a chat or completion of one sequence, without echo, can be resumed")
        if self._transcript is None:
            self._transcript = Transcript()
            self._transcript.absorb_events(self._stream.take_log())
        body = self._call.body
        self._takes_ids = self._takes_ids and not (self._splice and self._splice.were_ids_ignored)
        takes_ids = self._takes_ids and self._lookups.all_take_token_ids(body.api)
        plan = await resume.plan(body, self._transcript, self._lookups.detokenize, takes_ids)
        if plan.events:
            await self._stream.write(plan.events)
        self._body = plan.body or body
        self._stream.splice = self._splice = plan.splice
        return plan.body is not None

    async def _give_up(self, error: GatewayError | LegError) -> Reply:
        api = self._call.body.api
        if isinstance(error, LegError):
            if error.reply and not self._stream.is_open:
                return error.reply._replace(headers=[*error.reply.headers, self._id_header()])
            error = GatewayError(
                POLICIES[error.cause].status, error.cause, f"The request failed: {error}."
            )
        if self._stream.is_open:
            self._services.metrics.broken_streams["failed"] += 1
            await self._stream.write(api.error_event(error))
        reply = api.error_reply(error)
        reply.headers.append(self._id_header())
        return reply

    def _enter(self, phase: Phase, is_timed: bool = True) -> None:
        assert phase in NEXT_PHASES[self._phase], (self._phase, phase)
        now_s = monotonic()
        if is_timed:
            self._services.metrics.phases[self._phase].observe(now_s - self._phase_began_s)
        self._phase, self._phase_began_s = phase, now_s
