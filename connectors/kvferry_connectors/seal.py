"""A seal: the checksum of each row of a prompt, which prefill takes as it finishes the prompt.

Decode checks the rows in its own cache against it. That catches damage on the way, and also
blocks that prefill has since reused, so no answer rests on a clock or on a message arriving.
"""

from typing import NamedTuple

from msgspec import Struct

from kvferry_connectors.layout import Layout, Table

SUM_BYTES = 4
SEAL_AREA_BYTES = 64 << 20  # 8 million leased tokens of GLM, which has two sums a token.


class Seal(Struct, frozen=True):
    num_tokens: int
    tables: list[Table]  # For each group.
    offset: int  # In the arena of every prefill rank.
    salt: int  # Added to every sum. Never zero, which is what an ended lease leaves behind.


class Span(NamedTuple):
    """The sums of one bundle."""

    rows: range
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.rows) * SUM_BYTES


def spans(layout: Layout, seal: Seal) -> list[Span]:
    """Where a rank with this layout keeps the sums of each of its bundles."""
    found: list[Span] = []
    for bundle in layout.bundles:
        rows = bundle.held_rows(seal.tables[bundle.group_index], 0, seal.num_tokens)
        found.append(Span(rows, found[-1].end if found else seal.offset))
    return found
