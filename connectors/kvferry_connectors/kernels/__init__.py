"""Moves rows between a rank's cache and its arena, and takes their checksums on the way."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from kvferry_connectors.kernels import torch_rows
from kvferry_connectors.kernels.planes import WORD_BYTES, Job, planes_of
from kvferry_connectors.layout import Bundle
from kvferry_connectors.plan import Rows


class Memory:
    """A rank's cache and arena (seals and staging), as flat bytes on one device.

    On a GPU every method only queues work, on the calling thread's stream.
    """

    def __init__(self, cache: torch.Tensor, arena_bytes: int) -> None:
        self.cache = cache
        self.arena = torch.empty(arena_bytes, dtype=torch.uint8, device=cache.device)
        self._cache_words = cache[: len(cache) // WORD_BYTES * WORD_BYTES].view(torch.int32)
        self._arena_words = self.arena.view(torch.int32)
        self._planes: WeakKeyDictionary[Bundle, torch.Tensor] = WeakKeyDictionary()
        self.kernel: Callable[[Job], None] = torch_rows.run
        if cache.is_cuda:
            from kvferry_connectors.kernels import triton_rows

            self.kernel = triton_rows.run

    def use_side_stream(self) -> None:
        """Give the calling thread a stream of its own, which the model's kernels cannot hold up."""
        if self.cache.is_cuda:
            torch.cuda.set_device(self.cache.device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))  # type: ignore[no-untyped-call]

    def checksum(self, bundle: Bundle, slots: Rows, sums: int) -> None:
        """Add each row's checksum to the words at offset `sums` of the arena."""
        self._run(bundle, slots, None, sums)

    def gather(self, bundle: Bundle, slots: Rows, packed: int) -> None:
        self._run(bundle, slots, packed, None)

    def scatter(self, bundle: Bundle, slots: Rows, packed: int, sums: int) -> None:
        """Unpack rows into the cache, adding up checksums as `checksum` does."""
        self._run(bundle, slots, packed, sums)

    def fill(self, offset: int, num_bytes: int, word: int) -> None:
        self._words(offset, num_bytes).fill_(word)

    def fetch(self, offset: int, num_bytes: int) -> NDArray[np.int32]:
        """Words of the arena in host memory, valid once a later `mark` is reached."""
        return self._words(offset, num_bytes).to("cpu", non_blocking=True).numpy()

    def mark(self) -> Callable[[], bool]:
        """Returns a test of whether the work queued so far has finished."""
        if not self.cache.is_cuda:
            return lambda: True
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record()
        return event.query

    def wait(self) -> None:
        if self.cache.is_cuda:
            torch.cuda.current_stream().synchronize()

    def warm_up(self, bundle: Bundle) -> None:
        """Compile the kernels now, on the null block, rather than inside the first request."""
        slots = np.zeros(1, dtype=np.int32)
        self.gather(bundle, slots, 0)
        self.scatter(bundle, slots, 0, bundle.packed_bytes(1))
        self.checksum(bundle, slots, 0)
        self.wait()

    def _words(self, offset: int, num_bytes: int) -> torch.Tensor:
        return self._arena_words[offset // WORD_BYTES : (offset + num_bytes) // WORD_BYTES]

    def _upload(self, array: NDArray[np.integer]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if not self.cache.is_cuda:
            return tensor
        # From pageable memory the copy would wait for all that is queued on the stream.
        return tensor.pin_memory().to(self.cache.device, non_blocking=True)

    def _run(self, bundle: Bundle, slots: Rows, packed: int | None, sums: int | None) -> None:
        if bundle not in self._planes:
            self._planes[bundle] = torch.tensor(planes_of(bundle), device=self.cache.device)
        job = Job(
            cache=self._cache_words,
            arena=self._arena_words,
            planes=self._planes[bundle],
            slots=self._upload(slots),
            block_rows=bundle.block_rows,
            packed_rows=bundle.packed_bytes(len(slots)) // bundle.row_bytes,
            packed=None if packed is None else packed // WORD_BYTES,
            sums=None if sums is None else sums // WORD_BYTES,
        )
        self.kernel(job)
