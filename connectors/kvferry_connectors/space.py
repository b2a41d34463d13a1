"""Hands out parts of a fixed range of bytes."""

import bisect

ALIGNMENT = 256


def aligned(num_bytes: int) -> int:
    return -(-num_bytes // ALIGNMENT) * ALIGNMENT


class Space:
    """First fit, for one thread."""

    def __init__(self, start: int, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self.used_bytes = 0
        self._taken = [(start, start), (start + num_bytes, start + num_bytes)]

    def take(self, num_bytes: int) -> int | None:
        """An offset, or None while there is no room."""
        size = aligned(max(num_bytes, 1))
        for index in range(1, len(self._taken)):
            offset = self._taken[index - 1][1]
            if offset + size <= self._taken[index][0]:
                self._taken.insert(index, (offset, offset + size))
                self.used_bytes += size
                return offset
        return None

    def free(self, offset: int) -> None:
        start, end = self._taken.pop(bisect.bisect(self._taken, (offset, offset)))
        assert start == offset < end
        self.used_bytes -= end - start
