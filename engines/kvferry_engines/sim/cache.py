"""One rank's KV blocks. As in vLLM, running sequences and the prefix cache share one pool."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import xxhash

from kvferry_engines.sim import model


@dataclass(eq=False, slots=True)
class Claim:
    """A sequence's blocks. The first `num_shared` are in the prefix cache; the rest are its own."""

    tokens: Sequence[int]
    salt: str = ""
    session_id: str | None = None
    hashes: list[int] = field(default_factory=list)
    num_shared: int = 0
    num_own: int = 0
    # How the cache differs from the right one. A block loaded wrongly stays wrong.
    error: int = 0


class Listener(Protocol):
    def stored(self, claim: Claim, first: int, end: int) -> None: ...

    def removed(self, hashes: list[int]) -> None: ...


class BlockPool:
    def __init__(self, capacity_tokens: int, block_size: int, caches_prefixes: bool = True) -> None:
        self.block_size = block_size
        self.num_blocks = capacity_tokens // block_size
        self.listener: Listener | None = None
        self._caches_prefixes = caches_prefixes
        self._errors: dict[int, int] = {}
        self._num_users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()
        self._num_own = 0

    @property
    def num_used_blocks(self) -> int:
        return len(self._num_users) + self._num_own

    def claim(self, claim: Claim, num_prompt_tokens: int, num_more_tokens: int) -> bool:
        """Takes the cached prefix and room for the rest, if there is that much room."""
        self._hash(claim)
        cacheable = claim.hashes[: (num_prompt_tokens - 1) // self.block_size]
        hits = list(itertools.takewhile(self._errors.__contains__, cacheable))
        num_own = -(-(num_prompt_tokens + num_more_tokens) // self.block_size) - len(hits)
        num_needed = num_own + sum(map(self._unused.__contains__, hits))
        if self.num_used_blocks and self.num_used_blocks + num_needed > self.num_blocks:
            return False
        for block in hits:
            self._use(block)
        claim.error = next(filter(None, map(self._errors.get, hits)), 0)
        claim.num_shared, claim.num_own = len(hits), num_own
        self._num_own += num_own
        self._evict()
        return True

    def share(self, claim: Claim, num_tokens: int) -> None:
        """Puts the whole blocks among the first `num_tokens` into the prefix cache."""
        self._hash(claim)
        end = min(num_tokens // self.block_size, len(claim.hashes))
        if end <= claim.num_shared:
            return
        first_new = None
        for index in range(claim.num_shared, end):
            block = claim.hashes[index]
            if block not in self._errors:
                self._errors[block] = claim.error
                first_new = index if first_new is None else first_new
            self._use(block)
        num_moved = min(end - claim.num_shared, claim.num_own)
        claim.num_own -= num_moved
        self._num_own -= num_moved
        claim.num_shared = end
        self._evict()
        if self.listener and first_new is not None:
            self.listener.stored(claim, first_new, end)

    def release(self, claim: Claim) -> None:
        # Tail first, so that a chain loses its end before its start.
        for block in reversed(claim.hashes[: claim.num_shared]):
            if num_others := self._num_users.pop(block) - 1:
                self._num_users[block] = num_others
            else:
                self._unused[block] = None
        self._num_own -= claim.num_own
        claim.num_shared = claim.num_own = 0
        self._evict()

    def _use(self, block: int) -> None:
        self._num_users[block] = self._num_users.get(block, 0) + 1
        self._unused.pop(block, None)

    def _evict(self) -> None:
        num_over = min(len(self._errors) + self._num_own - self.num_blocks, len(self._unused))
        evicted = [self._unused.popitem(last=False)[0] for _ in range(num_over)]
        for block in evicted:
            del self._errors[block]
        if evicted and self.listener:
            self.listener.removed(evicted)

    def _hash(self, claim: Claim) -> None:
        done = len(claim.hashes) * self.block_size
        if not self._caches_prefixes or len(claim.tokens) < done + self.block_size:
            return
        data, size = model.pack(claim.tokens[done:]), self.block_size * model.TOKEN_BYTES
        parent = claim.hashes[-1] if done else xxhash.xxh3_64_intdigest(claim.salt.encode())
        claim.hashes += [
            parent := xxhash.xxh3_64_intdigest(data[start : start + size], parent)
            for start in range(0, len(data) - size + 1, size)
        ]
