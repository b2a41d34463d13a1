"""A request as placement sees it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvferry_router.core.prefixes import CHUNK_BYTES, KEY_BYTES, Copy, Node

if TYPE_CHECKING:
    from kvferry_router.core.decode_pool import DecodeRank
    from kvferry_router.core.prefill_pool import Batch, Offer, PrefillRank


@dataclass(slots=True)
class Prompt:
    """`keys` has a fingerprint for each whole chunk. A lower `priority` is served sooner."""

    keys: bytes = b""
    num_bytes: int = 0
    is_token_ids: bool = False
    max_tokens: int | None = None
    priority: int = 0


@dataclass(slots=True)
class Stay:
    """A job's prompt in one rank's cache: what was found there, and what the job added."""

    num_hit_chunks: int
    # The age of the copy that was hit, if a miss would say something about the cache's size.
    hit_serial: int | None
    copy: Copy | None
    leaf: Node | None
    num_chunks: int
    chunk_tokens: float


class Job:
    """Times are on the caller's clock. `num_tokens` is an estimate until an engine has counted."""

    __slots__ = (
        "arrived_s",
        "batch",
        "chunk_tokens",
        "cost_s",
        "deadline_s",
        "decode",
        "decode_began_s",
        "decode_stay",
        "first_token_s",
        "is_counted",
        "is_done",
        "is_judged",
        "is_late",
        "local",
        "local_reason",
        "marks",
        "may_hand_off",
        "num_output_tokens",
        "num_reserved_tokens",
        "num_tokens",
        "offer",
        "order",
        "prefill",
        "prefill_stay",
        "prompt",
        "refusal",
        "rests_until_s",
    )

    def __init__(self, prompt: Prompt, arrived_s: float, may_hand_off: bool = True) -> None:
        self.prompt, self.arrived_s, self.may_hand_off = prompt, arrived_s, may_hand_off
        self.num_tokens = self.chunk_tokens = self.num_reserved_tokens = 0.0
        self.cost_s = self.deadline_s = 0.0
        self.num_output_tokens: int | None = None
        self.is_counted = self.is_done = self.is_judged = self.is_late = False
        self.order: tuple[int, float] = (0, 0.0)
        # Until that time it waits on: for P with its last offer, or for D with none.
        self.offer: Offer | None = None
        self.rests_until_s = 0.0

        # The decision: a refusal, or a decode rank with a prefill rank or a reason to have none.
        self.refusal: str | None = None
        self.prefill: PrefillRank | None = None
        self.decode: DecodeRank | None = None
        self.local_reason: str | None = None

        self.batch: Batch | None = None
        self.prefill_stay: Stay | None = None
        self.decode_stay: Stay | None = None
        # A prefill on D that waits for no other: what it costs, to be compared with what it took.
        self.local: list[float] | None = None
        # When the decode leg was sent, or is expected to be.
        self.decode_began_s = self.first_token_s = 0.0
        # The decode rank's running totals at the first token: stream-seconds and stalled seconds.
        self.marks = (0.0, 0.0)

    @property
    def is_decided(self) -> bool:
        return self.decode is not None or self.refusal is not None

    def size(self, num_tokens: float) -> None:
        self.num_tokens = num_tokens
        self.chunk_tokens = num_tokens * CHUNK_BYTES / (self.prompt.num_bytes or 1)

    @property
    def num_tail_tokens(self) -> float:
        return self.num_tokens - len(self.prompt.keys) // KEY_BYTES * self.chunk_tokens
