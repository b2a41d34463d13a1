"""Takes the registrations that MoRIIO engines send to their `proxy_ip` every three seconds."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator
from time import monotonic
from typing import Literal

import msgspec
import zmq
import zmq.asyncio

from kvferry_router.core.fleet import Fleet
from kvferry_router.errors import StartupError
from kvferry_router.gateway import name_for
from kvferry_router.record import Dialect, EngineRecord, Ranks, SideChannel

_log = logging.getLogger(__name__)
_ADDRESS = re.compile(r"host:(.+),handshake:(\d{1,5}),notify:(\d{1,5})")
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_ENGINES = 4096
_SILENCE_S = 30.0


class _Registration(msgspec.Struct):
    type: Literal["P", "D"]
    http_address: str
    zmq_address: str
    dp_size: int = 1
    tp_size: int = 1
    transfer_mode: Literal["READ", "WRITE"] | None = None


def parse_registration(message: bytes) -> EngineRecord:
    """Raises ValueError for anything else."""
    try:
        said = msgspec.msgpack.decode(message, type=_Registration)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    address = _ADDRESS.fullmatch(said.zmq_address)
    if address is None:
        raise ValueError("zmq_address is not host:H,handshake:N,notify:N")
    dialect = Dialect()
    if said.transfer_mode:
        dialect = Dialect(connector="moriio-read" if said.transfer_mode == "READ" else "moriio")
    return EngineRecord(
        role="prefill" if said.type == "P" else "decode",
        url=said.http_address,
        # It gives the size of the whole DP group. Which ranks are behind the URL is learned later.
        ranks=Ranks(total=said.dp_size),
        tp=said.tp_size,
        side_channel=SideChannel(
            host=address[1], port=int(address[2]), notify_port=int(address[3])
        ),
        dialect=dialect,
    )


class Discovery:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # Only engines that discovery added are dropped when they fall silent.
        self._heard_at_s: dict[str, float] = {}
        self._last_problem = ""

    def hear(self, message: bytes, now_s: float) -> None:
        try:
            record = parse_registration(message)
        except ValueError as error:
            if str(error) != self._last_problem:
                _log.warning("Ignored a MoRIIO registration: %.300r", str(error))
            self._last_problem = str(error)
            return
        name = name_for(record.role, record.url)
        known = next((e for e in self._fleet.engines.values() if e.record.url == record.url), None)
        if known and known.name != name:  # Its launcher's record is the fuller one.
            return
        if name in self._heard_at_s or (known is None and len(self._heard_at_s) < _MAX_ENGINES):
            self._heard_at_s[name] = now_s
        elif known is None:
            return
        self._fleet.register(name, record)

    def forget_silent(self, now_s: float) -> None:
        for name, heard_at_s in list(self._heard_at_s.items()):
            engine = self._fleet.engines.get(name)
            if now_s - heard_at_s > _SILENCE_S and not (engine and engine.is_live):
                del self._heard_at_s[name]
                if engine:
                    self._fleet.remove(engine)


@contextlib.asynccontextmanager
async def listening(fleet: Fleet, host: str, port: int) -> AsyncIterator[None]:
    async def receive() -> None:
        discovery = Discovery(fleet)
        while True:
            if await socket.poll(1000):
                discovery.hear((await socket.recv_multipart())[-1], monotonic())
            discovery.forget_silent(monotonic())

    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger, socket.maxmsgsize, socket.ipv6 = 0, _MAX_MESSAGE_BYTES, ":" in host
        try:
            socket.bind(f"tcp://{'127.0.0.1' if host == 'localhost' else host}:{port}")
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen for MoRIIO on {host}:{port}: {error}") from None
        task = asyncio.create_task(receive())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
