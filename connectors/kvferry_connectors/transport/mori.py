"""Reads over MoRI-IO, for AMD. Written against amd-mori 1.2.4, and never yet run on AMD."""

import socket
import uuid
from collections.abc import Sequence

import msgspec
import torch
from mori import io

from kvferry_connectors.plan import Runs
from kvferry_connectors.transport import Poll, Region, TransportError


class Endpoint(msgspec.Struct):
    engine: bytes
    regions: list[bytes]


class MoriTransport:
    def __init__(self, regions: Sequence[torch.Tensor], backend: str, host: str) -> None:
        with socket.create_server((host, 0)) as probe:  # MoRI sets up its queue pairs over TCP.
            port = probe.getsockname()[1]
        self.engine = io.IOEngine(f"kvferry-{uuid.uuid4()}", io.IOEngineConfig(host, port))
        if backend == "xgmi":
            self.engine.create_backend(io.BackendType.XGMI, io.XgmiBackendConfig())
        else:  # One queue pair, whole batches, one worker. Prefill needs no word of a read.
            config = io.RdmaBackendConfig(
                1, -1, 1, io.PollCqMode.POLLING, enable_notification=False
            )
            self.engine.create_backend(io.BackendType.RDMA, config)
        self.regions = [self.engine.register_torch_tensor(region) for region in regions]

    def endpoint(self) -> bytes:
        regions = [region.pack() for region in self.regions]
        return msgspec.msgpack.encode(Endpoint(self.engine.get_engine_desc().pack(), regions))

    def connect(self, endpoint: bytes) -> "MoriConnection":
        return MoriConnection(self, msgspec.msgpack.decode(endpoint, type=Endpoint))

    def close(self) -> None:
        for region in self.regions:
            self.engine.deregister_memory(region)


class MoriConnection:
    def __init__(self, transport: MoriTransport, remote: Endpoint) -> None:
        self._engine = transport.engine
        self._remote = io.EngineDesc.unpack(remote.engine)
        self._engine.register_remote_engine(self._remote)
        self._sessions = [
            self._engine.create_session(ours, io.MemoryDesc.unpack(theirs))
            for ours, theirs in zip(transport.regions, remote.regions, strict=True)
        ]
        if None in self._sessions:
            self.close()
            raise TransportError("MoRI has no backend that reaches the prefill rank")

    def read(self, reads: Sequence[tuple[Region, Runs]]) -> Poll:
        statuses = []
        for region, runs in reads:
            source_offsets, offsets, sizes = runs.T.tolist()
            uid = self._engine.allocate_transfer_uid()
            statuses.append(self._sessions[region].batch_read(offsets, source_offsets, sizes, uid))

        def poll() -> bool:
            if not all(status.Succeeded() or status.Failed() for status in statuses):
                return False
            for status in statuses:
                if status.Failed():
                    raise TransportError(f"MoRI failed to read: {status.Message()}")
            return True

        return poll

    def close(self) -> None:
        self._sessions.clear()
        self._engine.deregister_remote_engine(self._remote)
