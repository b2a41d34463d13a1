"""Pooled connections to the engines, and the deadlines of everything sent over them."""

import asyncio
import errno
import functools
import ssl
from collections import deque
from collections.abc import Collection
from time import monotonic
from urllib.parse import urlsplit

from kvferry_router.core.fleet import Engine
from kvferry_router.errors import Cause, LegError, Reply
from kvferry_router.exchange import Connection, Exchange
from kvferry_router.settings import Settings
from kvferry_router.tasks import Tasks

_OUR_FAULTS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
_HEAD = b"%b %b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n"
_tls_context = functools.cache(ssl.create_default_context)


class _Origin:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.parts = urlsplit(url)
        self.idle: deque[Connection] = deque()
        lines = f"host: {self.parts.netloc}\r\ncontent-type: application/json\r\n"
        self.header_lines = (
            lines + (f"authorization: Bearer {api_key}\r\n" if api_key else "")
        ).encode()


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api_key = (
            settings.engine_api_key.get_secret_value().strip() if settings.engine_api_key else None
        )
        self._origins: dict[str, _Origin] = {}
        self._active: set[Exchange] = set()
        self._connecting = Tasks()
        self._is_closed = False

    def send(
        self,
        engine: Engine,
        path: str,
        body: bytes | None,
        patience_s: float,
        header_lines: bytes = b"",
        may_reuse: bool = True,
    ) -> Exchange:
        """Starts a POST, or a GET if there is no body. A failure shows in the exchange."""
        url = engine.record.url
        origin = self._origins.get(url) or self._origins.setdefault(
            url, _Origin(url, self._api_key)
        )
        exchange = Exchange(engine.name, url, patience_s, self._active.discard)
        self._active.add(exchange)
        method, body = (b"GET", b"") if body is None else (b"POST", body)
        head = _HEAD % (method, path.encode(), origin.header_lines, header_lines, len(body))
        oldest_s = exchange.heard_at_s - self._settings.engine_keep_alive
        while may_reuse and origin.idle:
            connection = origin.idle.pop()
            if connection.idle_since_s > oldest_s and not connection.transport.is_closing():
                connection.send(exchange, head, body)
                return exchange
            connection.transport.abort()
        if self._is_closed:
            exchange.fail(Cause.SHUTDOWN, "was not asked, as the router is shutting down")
        else:
            self._connecting.spawn(self._connect(origin, exchange, head, body))
        return exchange

    async def ask(
        self,
        engine: Engine,
        path: str,
        body: bytes | None,
        patience_s: float,
        header_lines: bytes = b"",
    ) -> Reply:
        """A whole reply to a request that is safe to send twice."""
        may_reuse = True
        while True:
            exchange = self.send(engine, path, body, patience_s, header_lines, may_reuse)
            try:
                return await exchange.reply()
            except LegError as error:
                if error.cause is not Cause.STALE_CONNECTION:
                    raise
                may_reuse = False
            finally:
                exchange.close()

    def sweep(self, dead_urls: Collection[str]) -> set[str]:
        """Enforces the deadlines, and returns the URLs that have left a request long unanswered.

        One timer for all is far cheaper than one that is moved for each chunk.
        """
        now_s, settings, quiet = monotonic(), self._settings, set()
        for exchange in list(self._active):
            silence_s = 0.0 if exchange.is_paused else now_s - exchange.heard_at_s
            is_dead = silence_s > settings.stall_timeout and exchange.url in dead_urls
            if is_dead or silence_s > exchange.patience_s:
                exchange.fail(Cause.TIMEOUT, f"sent nothing for {silence_s:.1f} s")
            elif silence_s > settings.probe_timeout:
                quiet.add(exchange.url)
        for origin in self._origins.values():
            while origin.idle and origin.idle[0].idle_since_s < now_s - settings.engine_keep_alive:
                origin.idle.popleft().transport.abort()
        return quiet

    def forget_all_but(self, urls: Collection[str]) -> None:
        busy = {exchange.url for exchange in self._active}
        self._origins = {
            url: origin
            for url, origin in self._origins.items()
            if url in urls or url in busy or origin.idle
        }

    async def close(self) -> None:
        self._is_closed = True
        for exchange in list(self._active):
            exchange.fail(Cause.SHUTDOWN, "was cut off, as the router is shutting down")
        for origin in self._origins.values():
            while origin.idle:
                origin.idle.pop().transport.abort()
        await self._connecting.cancel()

    async def _connect(self, origin: _Origin, exchange: Exchange, head: bytes, body: bytes) -> None:
        parts, timeout_s = origin.parts, self._settings.connect_timeout
        try:
            async with asyncio.timeout(timeout_s):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(origin.idle.append),
                    parts.hostname or "",
                    parts.port or 0,
                    ssl=_tls_context() if parts.scheme == "https" else None,
                )
        except TimeoutError:
            exchange.fail(Cause.CONNECTION_LOST, f"accepted no connection within {timeout_s:g} s")
        except (OSError, UnicodeError) as error:
            is_ours = getattr(error, "errno", None) in _OUR_FAULTS
            cause = Cause.OUT_OF_SOCKETS if is_ours else Cause.UNREACHABLE
            exchange.fail(cause, f"cannot be reached: {getattr(error, 'strerror', None) or error}")
        else:
            if exchange.is_over or connection.transport.is_closing():
                connection.transport.abort()
                exchange.fail(Cause.CONNECTION_LOST, "closed a new connection at once")
            else:
                connection.send(exchange, head, body)
