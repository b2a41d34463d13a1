"""One-sided reads of another rank's memory. A transport is used by one thread at a time."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Protocol

from kvferry_connectors.plan import Runs


class Region(IntEnum):
    """What each rank registers, in this order. A read goes between two of the same kind."""

    CACHE = 0
    ARENA = 1


class TransportError(RuntimeError):
    pass


# True once the bytes have landed. Raises TransportError, but only once no more of them can land.
Poll = Callable[[], bool]


class Connection(Protocol):
    def read(self, reads: Sequence[tuple[Region, Runs]]) -> Poll: ...

    def close(self) -> None: ...


class Transport(Protocol):
    def endpoint(self) -> bytes:
        """What a reader passes to `connect`."""

    def connect(self, endpoint: bytes) -> Connection: ...

    def close(self) -> None: ...
