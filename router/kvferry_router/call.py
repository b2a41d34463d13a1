"""One client request, as the gateway sees it whatever transport it came by."""

import random
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from kvferry_router.body import Body
from kvferry_router.errors import Headers

if TYPE_CHECKING:
    from kvferry_router.pins import Pin

# These belong to one connection, to the router, or to the client's secrets.
_NOT_FORWARDED = frozenset(
    b"host connection keep-alive te trailer transfer-encoding upgrade expect accept-encoding "
    b"content-length content-type content-encoding proxy-authorization proxy-connection "
    b"authorization x-api-key cookie x-data-parallel-rank".split()
)
# MoRIIO takes a host to dial from an id with three underscores in it.
_SAFE_ID = re.compile(r"(?!.*___)[!-~]{1,256}")


class Sink(Protocol):
    """Where a stream goes."""

    async def open(self, headers: Headers) -> None: ...

    async def write(self, events: bytes) -> None:
        """Returns once the client can take more."""

    def try_write(self, events: bytes) -> bool:
        """Writes only if that needs no waiting."""


class Call:
    __slots__ = ("body", "header_lines", "pin", "request_id", "session_id")

    def __init__(
        self, body: Body, headers: Iterable[tuple[bytes, bytes]] = (), pin: "Pin | None" = None
    ) -> None:
        """The names in `headers` are in lower case."""
        self.body, self.pin = body, pin
        self.header_lines = b""
        request_id = self.session_id = None
        for name, value in headers:
            if name == b"x-request-id":
                request_id = value.decode("latin-1")
            elif name not in _NOT_FORWARDED:
                self.header_lines += b"%b: %b\r\n" % (name, value)
                if name == b"x-session-id":
                    self.session_id = value.decode("latin-1")
        if "session_id" in body.fields and isinstance(session_id := body.get("session_id"), str):
            self.session_id = session_id
        request_id = request_id or body.get("request_id")
        is_safe = isinstance(request_id, str) and _SAFE_ID.fullmatch(request_id)
        self.request_id = request_id if request_id and is_safe else new_id()


def new_id() -> str:
    return f"{random.getrandbits(128):032x}"
