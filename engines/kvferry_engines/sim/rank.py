"""One DP rank: it admits sequences, loads or computes their prompts, and decodes."""

import asyncio
import random
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from kvferry_engines.sim import model, tickets
from kvferry_engines.sim.cache import Claim
from kvferry_engines.sim.config import Config
from kvferry_engines.sim.faults import Faults
from kvferry_engines.sim.kv_events import Publisher
from kvferry_engines.sim.leases import Leases
from kvferry_engines.sim.links import Links, TransferError
from kvferry_engines.sim.recall import recall
from kvferry_engines.sim.scheduler import Scheduler
from kvferry_engines.sim.scheduler import Sequence as Scheduled
from kvferry_engines.sim.stepper import Stepper


@dataclass
class Job:
    """One sequence. The rank fills in the fields after `params`."""

    request_id: str
    prompt: Sequence[int]
    max_tokens: int
    may_end: bool = False
    stops: Sequence[str] = ()
    noise: random.Random | None = None
    salt: str = ""
    session_id: str | None = None
    ignores_eos: bool = False
    params: tickets.Params = field(default_factory=dict)
    output: list[int] = field(default_factory=list)
    # The tokens of `output` that came before the text last yielded.
    num_sent: int = 0
    text: str = ""
    num_cached_tokens: int = 0
    finish_reason: str | None = None
    stop_reason: str | None = None
    ticket: tickets.Params | None = None


class Rank:
    def __init__(
        self,
        config: Config,
        index: int,
        links: Links,
        faults: Faults,
        stepper: Stepper | None = None,
    ) -> None:
        self.index = index
        self.counts: Counter[str] = Counter()
        self.leases: Leases | None = None
        if config.transfer and config.transfer.is_producer:
            self.leases = Leases(config.transfer, tickets.engine_id(config, config.transfer, index))
        self._config = config
        self._links = links
        self._faults = faults
        self._scheduler = Scheduler(config)
        self._num_jobs = 0
        self.pool = self._scheduler.pool
        self.stepper = stepper or Stepper(config.timing, faults)
        self.stepper.schedulers.append(self._scheduler)
        self.publisher: Publisher | None = None
        if config.events:
            self.publisher = self.pool.listener = Publisher(config, config.events, index)

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running)

    @property
    def num_waiting(self) -> int:
        return self._num_jobs - self.num_running

    def refuse(self, params: tickets.Params, request_id: str) -> None:
        """Lets the prefill rank free the cache of a request that will not run."""
        if source := self._source(params, request_id):
            self._links.release(source)

    async def generate(self, job: Job) -> AsyncGenerator[str, None]:
        """Yields text each time that tokens have been added to `job`."""
        source = self._source(job.params, job.request_id)
        news = asyncio.Event()
        claim = Claim(job.prompt, job.salt, job.session_id)
        sequence = Scheduled(claim, len(job.prompt), job.max_tokens, news.set, bool(source))
        sequence.ready_s = self.stepper.wake() + self._config.timing.frontend_s()
        self._scheduler.waiting.append(sequence)
        self._num_jobs += 1
        arrival = asyncio.get_running_loop().call_at(sequence.ready_s, self._arrive, sequence)
        try:
            kv = await self._load_prompt(job, sequence, source, news)
            detokenizer = model.Detokenizer(job.stops)
            is_recalled = not claim.error and random.random() >= self._faults.forgets
            script = recall(job.prompt) if is_recalled else []
            while job.finish_reason is None:
                while len(job.output) >= sequence.num_emitted:
                    news.clear()
                    await news.wait()
                job.num_sent, text = len(job.output), ""
                limit = job.num_sent + self._config.stream_interval if job.output else 1
                end = min(limit, sequence.num_emitted, job.max_tokens)
                while job.finish_reason is None and len(job.output) < end:
                    count = 1 if job.stops else end - len(job.output)
                    kv, more = self._sample(job, count, kv, detokenizer, script)
                    text += more
                if job.finish_reason:
                    if len(job.output) > 1:
                        claim.tokens = [*job.prompt, *job.output[:-1]]
                        self.pool.share(claim, len(claim.tokens))
                    self._hold(job, kv)
                yield text
        finally:
            arrival.cancel()
            self._num_jobs -= 1
            self._scheduler.remove(sequence)
            self.stepper.wake()

    def _arrive(self, sequence: Scheduled) -> None:
        sequence.ready_s = min(sequence.ready_s, self.stepper.wake())

    def _source(self, params: tickets.Params, request_id: str) -> tickets.Source | None:
        transfer = self._config.transfer
        if transfer is None or not params.get("do_remote_prefill"):
            return None
        return tickets.locate(transfer, params, request_id)

    async def _load_prompt(
        self, job: Job, sequence: Scheduled, source: tickets.Source | None, news: asyncio.Event
    ) -> int:
        """Waits for the prompt's cache, and returns it."""
        await self._wait_in_line(source, news)
        job.num_cached_tokens, claim = sequence.num_cached, sequence.claim
        num_missing = len(job.prompt) - job.num_cached_tokens
        right = model.kv_of(job.prompt)
        self.counts["local_cache_hit"] += job.num_cached_tokens
        origin = "local_compute"
        if source and self._config.transfer:
            try:
                kv = await self._fetch(job, source)
            except TransferError:
                self.counts["failed_transfers"] += 1
                if not self._config.transfer.recomputes:
                    raise
            else:
                await asyncio.sleep(self._config.timing.transfer_s(num_missing))
                origin, claim.error = "external_kv_transfer", claim.error or kv ^ right
                sequence.num_computed = len(job.prompt) - 1
                job.num_cached_tokens = job.params.get(
                    "remote_prefill_cached_tokens", len(job.prompt) - 1
                )
            sequence.is_loading, sequence.ready_s = False, self.stepper.wake()
        self.counts[origin] += num_missing
        return right ^ claim.error

    async def _wait_in_line(self, source: tickets.Source | None, news: asyncio.Event) -> None:
        transfer, renewal = self._config.transfer, None
        if source and transfer and transfer.renews_leases:
            renewal = asyncio.create_task(self._renew(source, transfer.lease_s / 6))
        try:
            await news.wait()
        except asyncio.CancelledError:
            if source:
                self._links.release(source)
            raise
        finally:
            if renewal:
                renewal.cancel()

    async def _renew(self, source: tickets.Source, period_s: float) -> None:
        await asyncio.sleep(period_s / 4)
        await self._links.keep_renewing(source, period_s)

    async def _fetch(self, job: Job, source: tickets.Source) -> int:
        kv, num_tokens = await self._links.fetch(source)
        if source.port in self._faults.broken_links:
            raise TransferError(f"the link from port {source.port} is broken")
        if source.port in self._faults.scrambled_links:
            kv ^= 1
        # Nothing compares the two prompts. What P did not compute, D does.
        return model.kv_of(job.prompt[num_tokens or len(job.prompt) :], kv)

    def _sample(
        self, job: Job, count: int, kv: int, detokenizer: model.Detokenizer, script: Sequence[int]
    ) -> tuple[int, str]:
        """Adds up to `count` tokens. Returns the cache that they leave, and their text."""
        output, first = job.output, len(job.output)
        token = (output or job.prompt)[-1]
        for index in range(first, first + count):
            if index:
                kv = model.kv_after(token, kv)
            if index < len(script):
                token = script[index]
            elif script and not job.ignores_eos:
                token = model.EOS
            else:
                token = model.next_token(kv, token, job.may_end, job.noise)
            output.append(token)
            if token == model.EOS:
                break
        self.counts["generated"] += len(output) - first
        is_last = token == model.EOS or len(output) == job.max_tokens
        # Only the last token may have to be held back.
        text = detokenizer.add(output[first:-1], False) + detokenizer.add([token], is_last)
        job.text += text
        job.stop_reason = detokenizer.stop
        if is_last or job.stop_reason:
            job.finish_reason = "stop" if job.stop_reason or token == model.EOS else "length"
        return kv, text

    def _hold(self, job: Job, kv: int) -> None:
        transfer = self._config.transfer
        if transfer is None or self.leases is None or not job.params.get("do_remote_decode"):
            return
        if job.finish_reason != "length" and not transfer.renews_leases:
            return
        internal_id = f"{job.request_id}-{secrets.token_hex(4)}"
        num_tokens = len(job.prompt) + len(job.output) - 1
        self.leases.grant(tickets.lease_key(transfer, job.params, internal_id), kv, num_tokens)
        job.ticket = tickets.issue(
            self._config, transfer, self.index, internal_id, num_tokens, job.params
        )
        if transfer.protocol != "mooncake":
            job.ticket["remote_prefill_cached_tokens"] = job.num_cached_tokens


def ranks_of(config: Config, links: Links, faults: Faults) -> list[Rank]:
    stepper = Stepper(config.timing, faults) if config.steps_together else None
    return [Rank(config, index, links, faults, stepper) for index in config.ranks]
