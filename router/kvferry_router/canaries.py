"""Keeps sending prompts with known answers through the pairs, and quarantines a pair that errs."""

import asyncio
import contextlib
import logging
import random
from dataclasses import dataclass
from time import monotonic

from kvferry_router import needles, replies
from kvferry_router.attempt import Services
from kvferry_router.call import new_id
from kvferry_router.core.coverage import Coverage
from kvferry_router.core.fleet import Pair, Rank
from kvferry_router.core.placement import Route
from kvferry_router.core.scheduler import Scheduler
from kvferry_router.core.verdicts import Answer, Noise, is_guilty
from kvferry_router.probes import Probes, TrialError
from kvferry_router.tasks import Tasks

_log = logging.getLogger(__name__)
_ANSWER_TOKENS = 12
_FIRST_RETRY_S, _LAST_RETRY_S = 30.0, 600.0
_RIGHT_TO_RETURN = 4
_MAX_RETRY_CANARIES = 12
_TICK_S = 1.0


@dataclass(frozen=True)
class _Question:
    """Asked again, it is a new prompt of the same shape, so a fault of one place shows again."""

    prefill: Rank
    decode: Rank
    num_tokens: int
    depth: float


class Canaries:
    def __init__(self, services: Services, scheduler: Scheduler) -> None:
        self.coverage = Coverage(services.fleet)
        self._fleet, self._metrics, self._scheduler = services.fleet, services.metrics, scheduler
        self._interval_s = services.settings.canary_interval
        self._probes, self._tasks, self._noise = Probes(services), Tasks(), Noise()
        self._rng = random.Random()
        self._busy: set[Rank] = set()
        # Low enough for any tokenizer, until an engine has counted.
        self._chars_per_token = 2.0

    def start(self) -> None:
        if self._interval_s != 0:
            self._tasks.spawn(self._keep_sending())

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _keep_sending(self) -> None:
        sent_s = monotonic()
        while True:
            if not self._fleet.prefill_ranks:
                sent_s = monotonic()
            left_s = sent_s + (self._interval_s or self.coverage.gap_s) - monotonic()
            if left_s > 0:  # The gap changes with the fleet, and with what a canary costs.
                await asyncio.sleep(min(left_s, _TICK_S))
                continue
            sent_s = monotonic()
            if ranks := self.coverage.next_ranks(self._busy):
                self._busy.update(ranks)
                num_tokens = self.coverage.num_tokens(*ranks)
                self._tasks.spawn(self._examine(_Question(*ranks, num_tokens, self._rng.random())))

    async def _examine(self, question: _Question) -> None:
        prefill, decode = question.prefill, question.decode
        pair, answers = self._fleet.pair(prefill, decode), []
        pair.canary_s = monotonic()
        try:
            verdict = None
            while verdict is None:
                answers.append(await self._ask(question))
                verdict = is_guilty(answers, self._noise.lead_to_convict)
        except TrialError as error:
            self._metrics.canaries["failed"] += 1
            (pair if error.is_pairs else error.engine).breaker.suspect(monotonic())
            return
        finally:
            self._busy -= {prefill, decode}
            prefill.canary_s = decode.canary_s = monotonic()
        if not verdict:
            self._noise.add(answers)
        elif not pair.quarantine:
            self._quarantine(pair, question, answers)
            await self._keep_retrying(pair, question)

    async def _ask(self, question: _Question) -> Answer:
        (needle,) = needles.hide([question.depth], self._rng)
        num_chars = int(question.num_tokens * self._chars_per_token)
        prompt = f"{needles.haystack(num_chars, [needle], self._rng)} {needle.cue}"
        if needle.is_in(await self._complete(question.prefill, question.decode, prompt)):
            answer = Answer.RIGHT
            self.coverage.note_found(question.num_tokens)
        elif needle.is_in(await self._complete(None, question.decode, prompt)):
            answer = Answer.WRONG
        else:
            answer = Answer.BEYOND_MODEL
            self.coverage.note_beyond_model(question.num_tokens)
        self._metrics.canaries[answer] += 1
        return answer

    async def _complete(self, prefill: Rank | None, decode: Rank, prompt: str) -> str:
        """The salt keeps D alone from reusing what the transfer left there."""
        fields = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": None, "cache_salt": new_id()}
        route = Route(self._fleet, prefill, decode)
        try:
            reply, attempt = await self._probes.complete(route, prompt, fields)
        finally:
            route.release()
        if reply.status != 200:
            raise TrialError.refused(attempt.at.engine, reply)
        if attempt.prefilled and (num_tokens := attempt.prefilled.num_prompt_tokens()):
            self._chars_per_token = len(prompt) / num_tokens
            self._metrics.canary_prefill_s += attempt.prefill_s
            self.coverage.note_prefill(attempt.prefill_s, num_tokens)
        choices = replies.choices_of(replies.json_object(reply.body))
        return "".join(str(choice.get("text")) for choice in choices)

    def _quarantine(self, pair: Pair, question: _Question, answers: list[Answer]) -> None:
        decode = question.decode.engine
        pair.quarantine = (
            f"{answers.count(Answer.WRONG)} of {len(answers)} canaries of {question.num_tokens} "
            f"tokens from rank {question.prefill.index} to rank {question.decode.index} came out "
            f"wrong, and right on {decode.name} alone"
        )
        decode.cache_salt = new_id()
        self._scheduler.forget(decode)
        self._metrics.quarantines += 1
        self._fleet.refresh()

    async def _keep_retrying(self, pair: Pair, question: _Question) -> None:
        delay_s = min(_FIRST_RETRY_S, 10 * (self._interval_s or _FIRST_RETRY_S))
        engines = question.prefill.engine, question.decode.engine
        while True:
            await asyncio.sleep(delay_s)
            if self._fleet.pairs.get(engines) is not pair:
                return
            with contextlib.suppress(TrialError):
                if await self._has_recovered(question):
                    break
            delay_s = min(2 * delay_s, _LAST_RETRY_S)
        _log.info("The pair %s answers right again", pair.name)
        pair.quarantine = ""
        self._fleet.refresh()

    async def _has_recovered(self, question: _Question) -> bool:
        num_right = 0
        for _ in range(_MAX_RETRY_CANARIES):
            answer = await self._ask(question)
            num_right += answer is Answer.RIGHT
            if answer is Answer.WRONG or num_right == _RIGHT_TO_RETURN:
                break
        return num_right == _RIGHT_TO_RETURN
