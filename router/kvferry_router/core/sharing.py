"""The KV room that the running prompts of one rank save by starting alike."""

import bisect

from kvferry_router.core.prefixes import num_common_chunks


class Sharing:
    """In sorted order, no earlier prompt shares more with a prompt than the one just before it."""

    __slots__ = ("_keys", "_num_shared")

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        # The tokens that each prompt shares with the one before.
        self._num_shared: list[float] = []

    def saving(self, keys: bytes, chunk_tokens: float) -> float:
        """The tokens that this prompt would need no room for."""
        return max(self._neighbours(keys, bisect.bisect(self._keys, keys))) * chunk_tokens

    def add(self, keys: bytes, chunk_tokens: float) -> float:
        """Returns the tokens saved."""
        at, shared = bisect.bisect(self._keys, keys), self._num_shared
        before, after = self._neighbours(keys, at)
        saved = before * chunk_tokens
        if at < len(shared):
            saved += after * chunk_tokens - shared[at]
            shared[at] = after * chunk_tokens
        self._keys.insert(at, keys)
        shared.insert(at, before * chunk_tokens)
        return saved

    def remove(self, keys: bytes) -> float:
        """Returns the tokens that are no longer saved."""
        at, shared = bisect.bisect_left(self._keys, keys), self._num_shared
        del self._keys[at]
        lost = shared.pop(at)
        if at < len(shared) and shared[at] > lost:
            lost, shared[at] = shared[at], lost
        return lost

    def _neighbours(self, keys: bytes, at: int) -> tuple[int, int]:
        others = self._keys
        return (
            num_common_chunks(others[at - 1], keys, 0) if at else 0,
            num_common_chunks(others[at], keys, 0) if at < len(others) else 0,
        )
