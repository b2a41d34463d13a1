"""The life of a request and of its handoff, as tables."""

from enum import StrEnum, auto


class Phase(StrEnum):
    QUEUE = auto()
    PREFILL = auto()
    # From P's reply to D's first chunk: the transfer, D's queue and its first step.
    HANDOFF = auto()
    # D works on the whole request, or on an answer that is not streamed.
    DECODE = auto()
    STREAM = auto()
    OVER = auto()


NEXT_PHASES = {
    Phase.QUEUE: {Phase.PREFILL, Phase.DECODE, Phase.OVER},
    Phase.PREFILL: {Phase.HANDOFF, Phase.DECODE, Phase.QUEUE, Phase.OVER},
    Phase.HANDOFF: {Phase.STREAM, Phase.QUEUE, Phase.OVER},
    Phase.DECODE: {Phase.STREAM, Phase.QUEUE, Phase.OVER},
    Phase.STREAM: {Phase.QUEUE, Phase.OVER},
}


class Ticket(StrEnum):
    """A handoff is a ticket that P issues for one attempt, and that one D may use once."""

    NONE = auto()
    ASKED = auto()
    HELD = auto()
    GIVEN = auto()
    USED = auto()
    RELEASED = auto()
    EXPIRED = auto()
    # Nobody can tell whether D got it. P frees the cache when the lease ends.
    ABANDONED = auto()


NEXT_TICKETS = {
    Ticket.NONE: {Ticket.ASKED},
    Ticket.ASKED: {Ticket.NONE, Ticket.HELD, Ticket.GIVEN},
    Ticket.HELD: {Ticket.GIVEN, Ticket.RELEASED, Ticket.EXPIRED, Ticket.ABANDONED},
    # Back to HELD only when it is certain that D did nothing with it.
    Ticket.GIVEN: {Ticket.HELD, Ticket.USED, Ticket.RELEASED, Ticket.EXPIRED, Ticket.ABANDONED},
}
ENDINGS = frozenset(Ticket) - NEXT_TICKETS.keys()
