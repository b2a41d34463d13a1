"""One rank's batches: first come, first served, with chunked prefill. It has no clock."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvferry_engines.sim.cache import BlockPool, Claim
from kvferry_engines.sim.config import Config
from kvferry_engines.sim.timing import Batch

# Room for the answer is set aside at admission, up to this much. Nothing is ever preempted.
_MAX_RESERVED_TOKENS = 1024


@dataclass(eq=False, slots=True)
class Sequence:
    claim: Claim
    num_prompt_tokens: int
    max_tokens: int
    # Called when it is admitted to load its cache, and whenever `num_emitted` grows.
    notify: Callable[[], None]
    is_loading: bool = False
    # It takes no part in a step that began before this.
    ready_s: float = 0.0
    is_admitted: bool = False
    num_cached: int = 0
    num_computed: int = 0
    num_generated: float = 0.0
    num_emitted: int = 0


class Scheduler:
    def __init__(self, config: Config) -> None:
        self.pool = BlockPool(config.cache_tokens, config.block_size, config.caches_prefixes)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self._config = config
        self._chunks: list[tuple[Sequence, int]] = []
        self._decodes: list[Sequence] = []

    def remove(self, sequence: Sequence) -> None:
        if sequence.is_admitted:
            del self.running[sequence]
            self.pool.release(sequence.claim)
        else:
            self.waiting.remove(sequence)

    def plan(self, start_s: float) -> Batch:
        batch, budget = Batch(), self._config.batch_tokens
        self._chunks, self._decodes = [], []
        prefills = []
        for sequence in self.running:
            is_over = sequence.num_generated >= sequence.max_tokens
            if is_over or sequence.is_loading or sequence.ready_s > start_s:
                continue
            if sequence.num_computed < sequence.num_prompt_tokens:
                prefills.append(sequence)
            elif budget > 0:
                budget -= 1 + self._config.num_drafts
                self._decodes.append(sequence)
                batch.num_context_tokens += sequence.num_prompt_tokens + sequence.num_generated
        batch.num_decodes = len(self._decodes)
        for sequence in prefills:
            budget -= self._add_chunk(batch, sequence, budget)
        while budget > 0 and (admitted := self._admit(start_s)):
            if admitted.is_loading:
                admitted.notify()
            else:
                budget -= self._add_chunk(batch, admitted, budget)
        return batch

    def steps_until_news(self) -> int | None:
        """How often the planned step can repeat before a client must hear of it. None if idle."""
        if self._chunks or not self._decodes:
            return 1 if self._chunks else None
        due = min(self._next_emission(s) - s.num_generated for s in self._decodes)
        return self._config.timing.steps_for(due)

    def commit(self, num_steps: int) -> None:
        for sequence, num_tokens in self._chunks:
            sequence.num_computed += num_tokens
            if sequence.num_computed == sequence.num_prompt_tokens:
                self._generate(sequence, 1)
        for sequence in self._decodes:
            self._generate(sequence, num_steps * self._config.timing.tokens_per_step)

    def _admit(self, start_s: float) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._config.max_num_seqs:
            return None
        sequence = self.waiting[0]
        room = min(sequence.max_tokens, _MAX_RESERVED_TOKENS)
        if sequence.ready_s > start_s or not self.pool.claim(
            sequence.claim, sequence.num_prompt_tokens, room
        ):
            return None
        self.running[self.waiting.popleft()] = None
        sequence.is_admitted = True
        sequence.num_cached = sequence.claim.num_shared * self.pool.block_size
        sequence.num_computed = sequence.num_cached
        return sequence

    def _add_chunk(self, batch: Batch, sequence: Sequence, budget: int) -> int:
        num_tokens = min(sequence.num_prompt_tokens - sequence.num_computed, budget)
        if num_tokens <= 0:
            return 0
        self._chunks.append((sequence, num_tokens))
        if sequence.num_computed + 1 == sequence.num_prompt_tokens:
            batch.num_decodes += 1  # A prompt's last token alone is shaped like a decode.
            batch.num_context_tokens += sequence.num_prompt_tokens
        else:
            batch.add_prefill(num_tokens, sequence.num_computed)
        self.pool.share(sequence.claim, sequence.num_computed + num_tokens)
        return num_tokens

    def _next_emission(self, sequence: Sequence) -> int:
        interval = self._config.stream_interval if sequence.num_emitted else 1
        return min(sequence.num_emitted + interval, sequence.max_tokens)

    def _generate(self, sequence: Sequence, num_tokens: float) -> None:
        sequence.num_generated = min(sequence.num_generated + num_tokens, sequence.max_tokens)
        if sequence.num_generated + 1e-6 >= self._next_emission(sequence):
            sequence.num_emitted = int(sequence.num_generated + 1e-6)
            sequence.notify()
