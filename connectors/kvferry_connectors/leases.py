"""Prefill's front desk: it greets readers, and knows which prompts they still want."""

import threading
import time
import uuid

from kvferry_connectors import side_channel
from kvferry_connectors.messages import (
    PROTOCOL_VERSION,
    Hello,
    Question,
    RankInfo,
    Refused,
    Release,
    Renew,
    Welcome,
)


class Leases:
    def __init__(self, host: str, port: int | str, ranks: list[RankInfo], renewal_s: float) -> None:
        self.incarnation = uuid.uuid4().hex
        self.ranks = ranks
        self._renewal_s = renewal_s
        self._lock = threading.Lock()
        self._deadlines: dict[str, float] = {}
        self._released: list[str] = []
        self.server = side_channel.Server(host, port)
        self.server.start(self._handle)

    def grant(self, request_id: str, duration_s: float) -> None:
        with self._lock:
            self._deadlines[request_id] = time.monotonic() + duration_s

    def take_ended(self) -> tuple[list[str], list[str]]:
        """The requests released since the last call, and those whose lease has run out."""
        now = time.monotonic()
        with self._lock:
            released, self._released = self._released, []
            expired = [request for request, deadline in self._deadlines.items() if deadline < now]
            for request in expired:
                del self._deadlines[request]
        return released, expired

    def _handle(self, reader: bytes, question: Question) -> None:
        with self._lock:
            match question:
                case Hello(version=version) if version != PROTOCOL_VERSION:
                    reason = f"it speaks kvferry protocol {PROTOCOL_VERSION}, not {version}"
                    self.server.reply(reader, Refused(question.id, reason))
                case Hello():
                    self.server.reply(reader, Welcome(question.id, self.incarnation, self.ranks))
                case Renew():
                    renewed = time.monotonic() + self._renewal_s
                    for request in self._deadlines.keys() & question.request_ids:
                        self._deadlines[request] = max(self._deadlines[request], renewed)
                case Release() if self._deadlines.pop(question.request_id, None) is not None:
                    self._released.append(question.request_id)
