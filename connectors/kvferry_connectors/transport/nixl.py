"""Reads over NIXL, through its bindings: its Python wrapper always spins a thread on one core."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import torch
from nixl import _bindings as nixl

from kvferry_connectors.plan import Runs
from kvferry_connectors.transport import Poll, Region, TransportError

IDLE_WAIT_US = 100_000  # The progress thread wakes for events, and at least this often.


class Endpoint(msgspec.Struct):
    agent: bytes
    on_gpu: bool
    device: int
    addresses: list[int]  # Of each region.

    @property
    def segment(self) -> object:
        return nixl.VRAM_SEG if self.on_gpu else nixl.DRAM_SEG


@contextlib.contextmanager
def _failures(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors share no base class.
        raise TransportError(f"NIXL failed to {doing}: {error}") from error


class NixlTransport:
    def __init__(self, regions: Sequence[torch.Tensor], backend: str, serves: bool) -> None:
        if regions[0].is_cuda:  # Else a read within one host silently goes over TCP.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # As vLLM does for its own NIXL agents, against a leak in UCX's registration cache.
        os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")
        config = nixl.nixlAgentConfig()
        config.useProgThread = serves  # A reader makes progress as it polls.
        config.pthrDelay = IDLE_WAIT_US
        self.agent = nixl.nixlAgent(f"kvferry-{uuid.uuid4()}", config)
        with _failures(f"start its {backend} backend"):
            self.backends = [self.agent.createBackend(backend, {})]
        device = max(regions[0].get_device(), 0)
        self.local = Endpoint(b"", regions[0].is_cuda, device, [r.data_ptr() for r in regions])
        spans = [(region.data_ptr(), region.nbytes, device, "") for region in regions]
        self._registered = nixl.nixlRegDList(self.local.segment, spans)
        with _failures("register the KV cache"):
            self.agent.registerMem(self._registered, self.backends)
        self.local.agent = self.agent.getLocalMD()

    def endpoint(self) -> bytes:
        return msgspec.msgpack.encode(self.local)

    def connect(self, endpoint: bytes) -> "NixlConnection":
        return NixlConnection(self, msgspec.msgpack.decode(endpoint, type=Endpoint))

    def close(self) -> None:
        self.agent.deregisterMem(self._registered, self.backends)


class NixlConnection:
    def __init__(self, transport: NixlTransport, remote: Endpoint) -> None:
        self._agent, self._backends = transport.agent, transport.backends
        self._sides = transport.local, remote
        with _failures("connect"):
            self._name = self._agent.loadRemoteMD(remote.agent)

    def read(self, reads: Sequence[tuple[Region, Runs]]) -> Poll:
        local, remote = self._sides
        lists = _descriptors(local, reads, column=1), _descriptors(remote, reads, column=0)
        with _failures("prepare a read"):
            handle = self._agent.createXferReq(
                nixl.NIXL_READ, *lists, self._name, b"", self._backends
            )

        def advance(posted: bool = True) -> bool:
            try:
                with _failures("read"):
                    agent = self._agent
                    status = (
                        agent.getXferStatus(handle) if posted else agent.postXferReq(handle, b"")
                    )
            except TransportError:
                with contextlib.suppress(Exception):  # It may have dropped the peer by itself.
                    self._agent.releaseXferReq(handle)
                raise
            if status == nixl.NIXL_IN_PROG:
                return False
            self._agent.releaseXferReq(handle)
            return True

        return (lambda: True) if advance(posted=False) else advance

    def close(self) -> None:
        with contextlib.suppress(nixl.nixlNotFoundError):  # NIXL forgets a peer that has died.
            self._agent.invalidateRemoteMD(self._name)


def _descriptors(side: Endpoint, reads: Sequence[tuple[Region, Runs]], column: int) -> object:
    lines = np.empty((sum(len(runs) for _, runs in reads), 3), dtype=np.uint64)
    lines[:, 0] = np.concatenate([runs[:, column] + side.addresses[r] for r, runs in reads])
    lines[:, 1] = np.concatenate([runs[:, 2] for _, runs in reads])
    lines[:, 2] = side.device
    return nixl.nixlXferDList(side.segment, lines)
