"""One DP rank: it admits sequences, loads or computes their prompts, and decodes."""

import asyncio
import random
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from kvferry_engines.sim import model, tickets
from kvferry_engines.sim.cache import PrefixCache
from kvferry_engines.sim.config import Config
from kvferry_engines.sim.faults import Faults
from kvferry_engines.sim.leases import Leases
from kvferry_engines.sim.links import Links, TransferError

_STALL_POLL_S = 0.02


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
    params: tickets.Params = field(default_factory=dict)
    output: list[int] = field(default_factory=list)
    text: str = ""
    num_cached_tokens: int = 0
    finish_reason: str | None = None
    stop_reason: str | None = None
    ticket: tickets.Params | None = None


class Rank:
    def __init__(self, config: Config, index: int, links: Links, faults: Faults) -> None:
        self.index = index
        self.num_waiting = self.num_running = 0
        self.counts: Counter[str] = Counter()
        self.leases: Leases | None = None
        if config.transfer and config.transfer.is_producer:
            self.leases = Leases(config.transfer, tickets.engine_id(config, config.transfer, index))
        self._config = config
        self._links = links
        self._faults = faults
        self._cache = PrefixCache(config.cache_tokens, config.block_size)
        self._seats = asyncio.Semaphore(config.max_num_seqs)
        self._prefilling = asyncio.Lock()

    def refuse(self, params: tickets.Params, request_id: str) -> None:
        """Lets the prefill rank free the cache of a request that will not run."""
        if source := self._source(params, request_id):
            self._links.release(source)

    async def generate(self, job: Job) -> AsyncGenerator[str, None]:
        """Yields the text of each token as it is added to `job`."""
        source = self._source(job.params, job.request_id)
        await self._take_seat(source)
        self.num_running += 1
        try:
            kv = await self._load_prompt(job, source)
            error = kv ^ model.kv_of(job.prompt)
            self._cache.store(job.prompt, job.salt, error)
            detokenizer = model.Detokenizer(job.stops)
            while job.finish_reason is None:
                if job.output:
                    await self._work(self._config.timing.step_s())
                text = self._sample(job, kv, detokenizer)
                if job.finish_reason:
                    self._cache.store([*job.prompt, *job.output[:-1]], job.salt, error)
                    self._hold(job, kv)
                kv = model.kv_of(job.output[-1:], kv)
                yield text
        finally:
            self.num_running -= 1
            self._seats.release()

    def _source(self, params: tickets.Params, request_id: str) -> tickets.Source | None:
        transfer = self._config.transfer
        if transfer is None or not params.get("do_remote_prefill"):
            return None
        return tickets.locate(transfer, params, request_id)

    async def _take_seat(self, source: tickets.Source | None) -> None:
        transfer, renewal = self._config.transfer, None
        must_wait = self._seats.locked() or self._faults.stalled
        if source and transfer and transfer.renews_leases and must_wait:
            renewal = asyncio.create_task(self._links.keep_renewing(source, transfer.lease_s / 6))
        self.num_waiting += 1
        try:
            await self._work(0)
            await self._seats.acquire()
        except asyncio.CancelledError:
            if source:
                self._links.release(source)
            raise
        finally:
            self.num_waiting -= 1
            if renewal:
                renewal.cancel()

    async def _load_prompt(self, job: Job, source: tickets.Source | None) -> int:
        job.num_cached_tokens, error = self._cache.match(job.prompt, job.salt)
        num_missing = len(job.prompt) - job.num_cached_tokens
        self.counts["local_cache_hit"] += job.num_cached_tokens
        if source and self._config.transfer:
            try:
                kv = await self._fetch(job, source)
            except TransferError:
                self.counts["failed_transfers"] += 1
                if not self._config.transfer.recomputes:
                    raise
            else:
                await self._work(self._config.timing.transfer_s(num_missing))
                await self._work(self._config.timing.step_s())
                self.counts["external_kv_transfer"] += num_missing
                job.num_cached_tokens = job.params.get(
                    "remote_prefill_cached_tokens", len(job.prompt) - 1
                )
                return model.kv_of(job.prompt) ^ error if error else kv
        async with self._prefilling:
            await self._work(self._config.timing.prefill_s(num_missing))
        self.counts["local_compute"] += num_missing
        return model.kv_of(job.prompt) ^ error

    async def _fetch(self, job: Job, source: tickets.Source) -> int:
        kv, num_tokens = await self._links.fetch(source)
        if source.port in self._faults.broken_links:
            raise TransferError(f"the link from port {source.port} is broken")
        if source.port in self._faults.scrambled_links:
            kv ^= 1
        # Nothing compares the two prompts. What P did not compute, D does.
        return model.kv_of(job.prompt[num_tokens or len(job.prompt) :], kv)

    def _sample(self, job: Job, kv: int, detokenizer: model.Detokenizer) -> str:
        token = model.next_token(kv, (job.output or job.prompt)[-1], job.may_end, job.noise)
        job.output.append(token)
        self.counts["generated"] += 1
        is_last = token == model.EOS or len(job.output) == job.max_tokens
        text = detokenizer.add(token, is_last)
        job.text += text
        job.stop_reason = detokenizer.stop
        if is_last or job.stop_reason:
            job.finish_reason = "stop" if job.stop_reason or token == model.EOS else "length"
        return text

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

    async def _work(self, duration_s: float) -> None:
        await asyncio.sleep(duration_s)
        while self._faults.stalled:  # noqa: ASYNC110
            await asyncio.sleep(_STALL_POLL_S)
