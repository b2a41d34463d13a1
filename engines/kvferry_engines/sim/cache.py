"""One rank's prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence

import xxhash

from kvferry_engines.sim import model


class PrefixCache:
    """Whole blocks, least recently used out first. A block loaded wrongly stays wrong."""

    def __init__(self, capacity_tokens: int, block_size: int) -> None:
        self._block_size = block_size
        self._capacity_blocks = capacity_tokens // block_size
        self._errors: OrderedDict[int, int] = OrderedDict()

    def hashes(self, tokens: Sequence[int], salt: str) -> list[int]:
        data, size = model.pack(tokens), self._block_size * model.TOKEN_BYTES
        parent = xxhash.xxh3_64_intdigest(salt.encode())
        return [
            parent := xxhash.xxh3_64_intdigest(data[start : start + size], parent)
            for start in range(0, len(data) - size + 1, size)
        ]

    def match(self, tokens: Sequence[int], salt: str) -> tuple[int, int]:
        """The number of leading tokens held, and the error in them. The last is never a hit."""
        num_tokens = error = 0
        for block in self.hashes(tokens[:-1], salt):
            if block not in self._errors:
                break
            num_tokens += self._block_size
            error = error or self._errors[block]
        return num_tokens, error

    def store(self, tokens: Sequence[int], salt: str, error: int) -> None:
        # Tail first, so that a chain loses its end before its start.
        for block in reversed(self.hashes(tokens, salt)):
            self._errors.setdefault(block, error)
            self._errors.move_to_end(block)
        while len(self._errors) > self._capacity_blocks:
            self._errors.popitem(last=False)
