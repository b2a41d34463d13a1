"""Makes one rank's entries in the prefix index exact, from its KV events.

Events name blocks of tokens, and the index names chunks of bytes. The session id that a request
carries to the engine comes back on the blocks that it stored, and joins the two.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvferry_router.core.holders import Holder
from kvferry_router.core.job import Stay

BlockHash = int | bytes
_MAX_EXPECTED = 2048


@dataclass(eq=False, slots=True)
class _Run:
    """Blocks that were stored together. `stay` is None until a request is known to use them."""

    stay: Stay | None
    unclaimed_parent: "_Run | None"


class Mirror:
    def __init__(self, holder: Holder) -> None:
        self._holder = holder
        self._expected: dict[str, Stay] = {}
        # Each block's run, and the tokens before it.
        self._blocks: dict[BlockHash, tuple[_Run, int]] = {}
        # vLLM may hold one block twice, and then reports it twice.
        self._twins: Counter[BlockHash] = Counter()

    def __len__(self) -> int:
        return len(self._blocks)

    def expect(self, session_id: str, stay: Stay) -> None:
        self._expected.pop(session_id, None)
        self._expected[session_id] = stay
        if len(self._expected) > _MAX_EXPECTED:
            del self._expected[next(iter(self._expected))]

    def stored(
        self,
        hashes: Sequence[BlockHash],
        parent: BlockHash | None,
        block_tokens: int,
        session_id: str | None,
    ) -> None:
        blocks, stay = self._blocks, self._expected.get(session_id or "")
        above, start = blocks.get(b"" if parent is None else parent, (None, -block_tokens))
        if stay:
            self._holder.is_exact = True
            while above and above.stay is None:  # Stored before this router started.
                above.stay, above.unclaimed_parent, above = stay, None, above.unclaimed_parent
        run = _Run(stay, None if stay else above)
        self._twins.update(blocks.keys() & hashes)
        places = zip(itertools.repeat(run), itertools.count(start + block_tokens, block_tokens))
        blocks.update(zip(hashes, places, strict=False))

    def removed(self, hashes: Sequence[BlockHash]) -> None:
        first_lost: dict[_Run, int] = {}
        for block in hashes:
            if block in self._twins:
                self._twins -= Counter([block])
            elif place := self._blocks.pop(block, None):
                run, start = place
                first_lost[run] = min(start, first_lost.get(run, start))
        for run, start in first_lost.items():
            stay = run.stay
            if stay and stay.leaf and (depth := int(start / stay.chunk_tokens)) < stay.num_chunks:
                self._holder.cut(stay.leaf, depth)

    def clear(self) -> None:
        """The cache was emptied, or what happened to it is no longer known."""
        self._blocks.clear()
        self._twins.clear()
        self._holder.clear()
        self._holder.is_exact = False
