"""Follows the KV events of the engines that publish them, and asks again for any that it missed."""

import asyncio
import logging
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio

from kvferry_router.attempt import Services
from kvferry_router.core.fleet import Engine
from kvferry_router.core.mirror import BlockHash, Mirror
from kvferry_router.dispatcher import Dispatcher
from kvferry_router.errors import LegError
from kvferry_router.tasks import Tasks

_log = logging.getLogger(__name__)
_END_OF_REPLAY = b"\xff" * 8
_REPLAY_TIMEOUT_S = 5.0
_ASK_AGAIN_S = 5.0
_MAX_SOCKETS = 1 << 14
# Their blocks come and go with a window, whatever happens to the prefix.
_WINDOWED_KINDS = ("sliding", "mamba", "chunked")


class _Source(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""
    enable_kv_cache_events: bool = True


class _Event(msgspec.Struct):
    type: str
    block_hashes: list[BlockHash] = []
    parent_block_hash: BlockHash | None = None
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    session_id: str | None = None


class _Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[_Event]


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode


class Feed:
    """One rank's messages, applied in order."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self.next_number = 0
        self._group: int | None = None

    def apply(self, number: int, payload: bytes) -> None:
        if number > self.next_number:
            self.mirror.clear()
        self.next_number = number + 1
        for event in _decode_batch(payload).events:
            if event.type == "AllBlocksCleared":
                self.mirror.clear()
            elif event.medium in (None, "GPU") and self._is_followed(event):
                if event.type == "BlockStored":
                    self.mirror.stored(
                        event.block_hashes,
                        event.parent_block_hash,
                        event.block_size,
                        event.session_id,
                    )
                elif event.type == "BlockRemoved":
                    self.mirror.removed(event.block_hashes)

    def _is_followed(self, event: _Event) -> bool:
        """A hybrid model reports each cache group. The first that keeps every token stands in."""
        is_windowed = (event.kv_cache_spec_kind or "").startswith(_WINDOWED_KINDS)
        if self._group is None and event.type == "BlockStored" and not is_windowed:
            self._group = event.group_idx or 0
        return (event.group_idx or 0) == self._group


class Subscriptions:
    def __init__(self, services: Services, dispatcher: Dispatcher) -> None:
        self.num_replays = 0
        self._services, self._dispatcher = services, dispatcher
        self._tasks = Tasks()
        self._followed: dict[Engine, asyncio.Task[None]] = {}
        self._context: zmq.asyncio.Context | None = None

    def start(self) -> None:
        self._services.fleet.listeners.append(self._notice)

    async def stop(self) -> None:
        self._services.fleet.listeners.remove(self._notice)
        await self._tasks.cancel()
        if self._context:
            self._context.destroy(linger=0)

    def _notice(self) -> None:
        for engine in [e for e in self._followed if e.is_removed or not e.is_live]:
            self._followed.pop(engine).cancel()
        for engine in self._services.fleet.engines.values():
            if engine.is_live and engine not in self._followed:
                self._followed[engine] = self._tasks.spawn(self._follow_engine(engine))

    async def _follow_engine(self, engine: Engine) -> None:
        sources = await self._sources(engine)
        async with asyncio.TaskGroup() as tasks:
            for rank in engine.ranks:
                if (source := sources.get(rank.index)) and source.enable_kv_cache_events:
                    tasks.create_task(self._follow_rank(engine, rank.index, source))

    async def _sources(self, engine: Engine) -> dict[int, _Source]:
        timeout_s = self._services.settings.probe_timeout
        while True:
            try:
                reply = await self._services.upstream.ask(
                    engine, "/kv_event_sources", None, timeout_s
                )
                return msgspec.json.decode(reply.body, type=dict[int, _Source])
            except (msgspec.DecodeError, UnicodeDecodeError):
                return {}
            except LegError:
                await asyncio.sleep(_ASK_AGAIN_S)

    async def _follow_rank(self, engine: Engine, index: int, source: _Source) -> None:
        rank = engine.ranks[index - engine.ranks[0].index]
        feed = Feed(Mirror(self._dispatcher.scheduler.holder(rank)))
        self._dispatcher.mirrors[rank] = feed.mirror
        try:
            with self._connect(zmq.SUB, engine, source.endpoint) as socket:
                socket.subscribe(source.topic)
                await self._replay(engine, source, feed)
                num_replayed = feed.next_number
                while True:
                    _, counter, payload = await socket.recv_multipart()
                    number = int.from_bytes(counter)
                    if number > feed.next_number:
                        await self._replay(engine, source, feed)
                        num_replayed = feed.next_number
                    elif number < feed.next_number and not num_replayed:
                        feed.mirror.clear()  # The engine has restarted.
                        feed.next_number = 0
                    if number >= feed.next_number:
                        feed.apply(number, payload)
                    if number + 1 >= num_replayed:
                        num_replayed = 0
        except (zmq.ZMQError, ValueError, msgspec.DecodeError) as error:
            _log.warning("%s: its KV events cannot be used: %s", engine.name, error)
            feed.mirror.clear()
        finally:
            if self._dispatcher.mirrors.get(rank) is feed.mirror:
                del self._dispatcher.mirrors[rank]

    async def _replay(self, engine: Engine, source: _Source, feed: Feed) -> None:
        """What the engine no longer has, or does not send in time, stays a gap."""
        if not source.replay_endpoint:
            return
        self.num_replays += 1
        with self._connect(zmq.DEALER, engine, source.replay_endpoint) as socket:
            await socket.send_multipart([b"", feed.next_number.to_bytes(8)])
            while await socket.poll(round(_REPLAY_TIMEOUT_S * 1000)):
                *_, counter, payload = await socket.recv_multipart()
                if counter == _END_OF_REPLAY:
                    return
                feed.apply(int.from_bytes(counter), payload)
                await asyncio.sleep(0)  # A long replay must not hold up requests.

    def _connect(self, kind: int, engine: Engine, endpoint: str) -> zmq.asyncio.Socket:
        parts = urlsplit(endpoint)
        if parts.scheme != "tcp" or not parts.port:
            raise ValueError(f"{endpoint} is not a TCP port")
        is_wildcard = parts.hostname in ("*", "0.0.0.0", "::")
        host = urlsplit(engine.record.url).hostname if is_wildcard else parts.hostname
        if self._context is None:
            self._context = zmq.asyncio.Context()
            self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        socket = self._context.socket(kind)
        socket.linger, socket.rcvhwm, socket.ipv6 = 0, 100_000, ":" in (host or "")
        socket.connect(
            f"tcp://[{host}]:{parts.port}" if socket.ipv6 else f"tcp://{host}:{parts.port}"
        )
        return socket
