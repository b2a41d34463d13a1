"""What prefill and decode say to each other on the side channel."""

from msgspec import Struct

from kvferry_connectors.layout import Layout

PROTOCOL_VERSION = 1


class RankInfo(Struct):
    """All that a reader needs to know of one prefill rank."""

    layout: Layout
    transport: str
    endpoint: bytes
    gather_address: str
    staging_bytes: int


class Message(Struct, tag=True):
    """A reply has the id of its question."""

    id: int


class Hello(Message):
    """To prefill's scheduler."""

    version: int = PROTOCOL_VERSION


class Welcome(Message):
    incarnation: str
    ranks: list[RankInfo]


class Renew(Message):
    """To prefill's scheduler: these requests still wait on decode."""

    request_ids: list[str]


class Release(Message):
    """To prefill's scheduler: decode has no more use for this request's blocks."""

    request_id: str


class Gather(Message):
    """To a prefill rank: pack these rows, one part after another, into your staging."""

    parts: list[tuple[int, bytes]]  # A bundle's index, and slots as 32-bit integers.


class Gathered(Message):
    offset: int


class Free(Message):
    """To a prefill rank: the Gather with this id is read, or no longer wanted."""


class Refused(Message):
    reason: str


Question = Hello | Renew | Release | Gather | Free
Reply = Welcome | Gathered | Refused
