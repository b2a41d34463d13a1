"""One end of a real transfer, as a program. It runs with an engine's variables.

The ends meet over a TCP connection, the one whose turn it is moves the bytes, and the decode end
checks them. Each then prints the same outcome, as JSON.
"""

import argparse
import base64
import ctypes
import json
import os
import re
import socket
import statistics
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from kvferry_deploy import network

NUM_ROUNDS = 4  # The first one connects, and is not timed.
PATTERN_BYTES = 4099  # A prime, so that a piece in the wrong place does not look right.
MAX_MESSAGE_BYTES = 1 << 22
RETRY_S = 0.2

Message = dict[str, Any]


class Mover(Protocol):
    def endpoint(self) -> bytes: ...

    def connect(self, peer: Message, reads: bool) -> Callable[[], None]:
        """Returns what moves the whole buffer once."""

    def transport(self, reads: bool) -> str: ...


class Nixl:
    def __init__(self, buffer: torch.Tensor, backend: str) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        self._buffer, self._backend = buffer, backend
        self._agent = nixl_agent(uuid.uuid4().hex, nixl_agent_config(backends=[backend]))
        self._agent.register_memory([buffer])

    def endpoint(self) -> bytes:
        return bytes(self._agent.get_agent_metadata())

    def connect(self, peer: Message, reads: bool) -> Callable[[], None]:
        agent, buffer = self._agent, self._buffer
        name = agent.add_remote_agent(base64.b64decode(peer["endpoint"]))
        span = (peer["address"], buffer.nbytes, 0)
        theirs = agent.get_xfer_descs([span], "VRAM" if buffer.is_cuda else "DRAM")
        verb = "READ" if reads else "WRITE"
        handle = agent.initialize_xfer(verb, agent.get_xfer_descs([buffer]), theirs, name)

        def move() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError(f"NIXL's {verb} ended in the state {state}")

        return move

    def transport(self, reads: bool) -> str:
        if self._backend != "UCX":
            return self._backend
        ctypes.CDLL(None).fflush(None)
        log = Path(os.environ["UCX_LOG_FILE"]).read_text()
        return ucx_transport(log, reads, "cuda" if self._buffer.is_cuda else "host")


def ucx_transport(log: str, reads: bool, memory: str) -> str:
    """The lanes of the largest messages, from the table that `UCX_PROTO_INFO` prints."""
    title = rf"remote memory {'read' if reads else 'write'} by [^\n]*(?:into|from) {memory}"
    largest = r"\.\.inf *\|[^|]*\| *([^|]*?) *\|"
    rows = re.findall(rf"(?<!self) cfg#[^\n]*\n[^\n]*{title}.*?{largest}", log, re.DOTALL)
    return rows[-1] if rows else "unknown"


class Mori:
    def __init__(self, buffer: torch.Tensor, backend: str, host: str) -> None:
        from kvferry_connectors.transport.mori import MoriTransport

        self._transport = MoriTransport([buffer], backend, host)
        self._backend, self._num_bytes = backend, buffer.nbytes

    def endpoint(self) -> bytes:
        return self._transport.endpoint()

    def connect(self, peer: Message, reads: bool) -> Callable[[], None]:
        import msgspec
        from mori import io

        from kvferry_connectors.transport.mori import Endpoint

        remote = msgspec.msgpack.decode(base64.b64decode(peer["endpoint"]), type=Endpoint)
        engine = self._transport.engine
        engine.register_remote_engine(io.EngineDesc.unpack(remote.engine))
        theirs = io.MemoryDesc.unpack(remote.regions[0])
        session = engine.create_session(self._transport.regions[0], theirs)

        def move() -> None:
            post = session.batch_read if reads else session.batch_write
            status = post([0], [0], [self._num_bytes], engine.allocate_transfer_uid())
            while not status.Succeeded():
                if status.Failed():
                    raise RuntimeError(f"MoRI failed: {status.Message()}")

        return move

    def transport(self, reads: bool) -> str:
        return f"MoRI {self._backend}"  # It has nothing to fall back to.


def _meet(args: argparse.Namespace) -> socket.socket:
    if args.role == "prefill":
        with network.listen(args.host, args.port) as listener:
            return listener.accept()[0]
    while True:  # The caller ends a probe that takes too long.
        try:
            return socket.create_connection((args.host, args.port))
        except ConnectionRefusedError:
            time.sleep(RETRY_S)


def _time_s(move: Callable[[], None]) -> float:
    began_s = time.perf_counter()
    move()
    return time.perf_counter() - began_s


def run(args: argparse.Namespace) -> Message:
    pattern = torch.arange(PATTERN_BYTES, device=args.device).remainder(251).add(1).byte()
    expected = pattern.repeat(args.num_bytes // PATTERN_BYTES + 1)[: args.num_bytes]
    buffer = expected.clone() if args.role == "prefill" else torch.zeros_like(expected)
    if buffer.is_cuda:
        torch.cuda.synchronize()
    with _meet(args) as connection, connection.makefile("rw") as stream:

        def exchange(message: Message) -> Message:
            print(json.dumps(message), file=stream, flush=True)
            if not (line := stream.readline(MAX_MESSAGE_BYTES)):
                raise ConnectionError("the other end has gone")
            return dict(json.loads(line))

        terms = {name: getattr(args, name) for name in ("library", "reads", "device", "num_bytes")}
        if (theirs := exchange(terms)) != terms:
            raise ValueError(f"this end asks for {terms}, and the other for {theirs}")
        mover: Mover = (
            Nixl(buffer, args.backend)
            if args.library == "nixl"
            else Mori(buffer, args.backend, connection.getsockname()[0])
        )
        endpoint = base64.b64encode(mover.endpoint()).decode()
        peer = exchange({"endpoint": endpoint, "address": buffer.data_ptr()})
        outcome: Message = {}
        if args.reads == (args.role == "decode"):
            move = mover.connect(peer, args.reads)
            durations_s = [_time_s(move) for _ in range(NUM_ROUNDS)][1:]
            outcome["bytes_per_s"] = args.num_bytes / statistics.median(durations_s)
            outcome["transport"] = mover.transport(args.reads)
        outcome |= exchange(outcome)
        own = {"is_intact": torch.equal(buffer, expected)} if args.role == "decode" else {}
        return outcome | own | exchange(own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("role", "host", "library", "backend", "device"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("port", "num-bytes", "reads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    print(json.dumps(run(parser.parse_args())), flush=True)
    os._exit(0)  # A transport can hang in closing a connection whose other end has gone.


if __name__ == "__main__":
    main()
