"""Publishes a rank's KV events as vLLM does: over ZMQ, numbered, and again on request."""

import asyncio
import contextlib
import hashlib
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from kvferry_engines.sim.cache import Claim
from kvferry_engines.sim.config import Config, Events

_END_OF_REPLAY = b"\xff" * 8
_ANY_PORT = "tcp://*:0"


class Publisher:
    def __init__(self, config: Config, events: Events, rank: int) -> None:
        # What `/kv_event_sources` says of this rank.
        self.source: dict[str, Any] = {"enable_kv_cache_events": True, "publisher": "zmq"}
        # The next so many messages reach only the replay buffer.
        self.num_to_drop = 0
        self._config, self._events, self._rank = config, events, rank
        self._pending: list[dict[str, Any]] = []
        self._buffer: deque[tuple[int, bytes]] = deque(maxlen=events.buffer_steps)
        self._digests: dict[int, bytes] = {}
        self._socket: zmq.Socket[bytes] | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        events = self._events
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        with (
            context.socket(zmq.PUB) as socket,
            zmq.asyncio.Context.shadow(context).socket(zmq.ROUTER) as replays,
        ):
            socket.linger = replays.linger = 0
            socket.sndhwm = replays.sndhwm = 100_000
            replay_endpoint = events.replay_endpoint and self._bind(replays, events.replay_endpoint)
            self.source |= {
                "endpoint": self._bind(socket, events.endpoint),
                "replay_endpoint": replay_endpoint,
                "topic": events.topic,
                "buffer_steps": events.buffer_steps,
            }
            self._socket = socket
            task = asyncio.create_task(self._replay_forever(replays))
            try:
                yield
            finally:
                self._socket = None
                task.cancel()

    def stored(self, claim: Claim, first: int, end: int) -> None:
        size = self._config.block_size
        has_salt = claim.salt and first == 0
        self._add(
            type="BlockStored",
            parent_block_hash=self._name(claim, first - 1) if first else None,
            block_hashes=[self._name(claim, index) for index in range(first, end)],
            token_ids=claim.tokens[first * size : end * size],
            block_size=size,
            lora_id=None,
            lora_name=None,
            extra_keys=[[claim.salt] if has_salt else None, *[None] * (end - first - 1)],
            kv_cache_spec_kind="full_attention",
            **({"session_id": claim.session_id} if claim.session_id else {}),
        )

    def removed(self, hashes: list[int]) -> None:
        names = [self._shown(self._digests.pop(block, None), block) for block in hashes]
        self._add(type="BlockRemoved", block_hashes=names)

    def _name(self, claim: Claim, index: int) -> int | bytes:
        block = claim.hashes[index]
        if self._events.hashes_with_cbor and block not in self._digests:
            size = self._config.block_size
            parent = self._digests[claim.hashes[index - 1]] if index else _digest("vllm-none-hash")
            extra = (("cache_salt", claim.salt),) if claim.salt and not index else None
            tokens = claim.tokens[index * size : (index + 1) * size]
            self._digests[block] = _digest((parent, tokens, extra))
        return self._shown(self._digests.get(block), block)

    def _shown(self, digest: bytes | None, block: int) -> int | bytes:
        if self._events.has_int_hashes:
            return int.from_bytes(digest[-8:]) if digest else block
        return digest or block.to_bytes(32)

    def _add(self, **event: Any) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pending.append(event | {"medium": "GPU", "group_idx": 0})

    def _flush(self) -> None:
        number = self._buffer[-1][0] + 1 if self._buffer else 0
        payload = msgspec.msgpack.encode([time.time(), self._pending, self._rank])
        self._pending = []
        self._buffer.append((number, payload))
        if self.num_to_drop:
            self.num_to_drop -= 1
        elif self._socket:
            self._socket.send_multipart([self._events.topic.encode(), number.to_bytes(8), payload])

    async def _replay_forever(self, socket: zmq.asyncio.Socket) -> None:
        topic = self._events.topic.encode()
        while True:
            match await socket.recv_multipart():
                case [client, _, start]:
                    for number, payload in list(self._buffer):
                        if number >= int.from_bytes(start):
                            frames = [client, b"", topic, number.to_bytes(8), payload]
                            await socket.send_multipart(frames)
                    await socket.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])

    def _bind(self, socket: zmq.Socket[Any], endpoint: str) -> str:
        """Unlike vLLM, it listens only on the address of its HTTP server."""
        port = 0 if endpoint == _ANY_PORT else int(endpoint.rpartition(":")[2]) + self._rank
        try:
            socket.bind(f"tcp://{self._config.host}:{port}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, f"KV events on port {port}: {error.strerror}") from None
        return f"tcp://*:{port}" if port else socket.getsockopt_string(zmq.LAST_ENDPOINT)


def _digest(value: object) -> bytes:
    import cbor2

    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()
