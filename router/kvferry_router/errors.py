"""What can go wrong, in two kinds: a verdict for the client, and the failure of one leg."""

from enum import StrEnum
from typing import NamedTuple

Headers = list[tuple[bytes, bytes]]
JSON_TYPE = (b"content-type", b"application/json")


class Reply(NamedTuple):
    """A whole answer."""

    status: int
    headers: Headers
    body: bytes


class GatewayError(Exception):
    """The router's own answer to a client. `code` is for programs and the message for people."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @classmethod
    def overloaded(cls, problem: str) -> "GatewayError":
        return cls(429, "overloaded", f"The router {problem}. Try again shortly.")


class StartupError(Exception):
    """The router cannot start with these settings."""


class Cause(StrEnum):
    STALE_CONNECTION = "stale_connection"
    UNREACHABLE = "unreachable"
    CONNECTION_LOST = "connection_lost"
    TIMEOUT = "timeout"
    ENGINE_ERROR = "engine_error"
    BUSY = "busy"
    ABORTED = "aborted"
    HANDOFF_EXPIRED = "handoff_expired"
    QUARANTINED = "quarantined"
    TOKEN_IDS_IGNORED = "token_ids_ignored"
    OUT_OF_SOCKETS = "out_of_sockets"
    SHUTDOWN = "shutdown"


class LegError(Exception):
    """A request to an engine failed. The message never quotes the engine, so it can be logged."""

    def __init__(self, cause: Cause, message: str, reply: Reply | None = None) -> None:
        super().__init__(message)
        self.cause = cause
        self.reply = reply
