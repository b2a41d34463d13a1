"""The calls of amd-mori 1.2.4 that kvferry and vLLM make, moving host memory over loopback TCP.

Like the real thing it is asynchronous and one-sided, and refuses what lies outside a registration.
"""

import ctypes
import dataclasses
import enum
import itertools
import json
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

BackendType = enum.Enum("BackendType", "XGMI RDMA")
PollCqMode = enum.Enum("PollCqMode", "POLLING EVENT")
StatusCode = enum.Enum("StatusCode", "SUCCESS INIT IN_PROGRESS ERR_INVALID_ARGS ERR_RDMA_OP")


@dataclasses.dataclass
class IOEngineConfig:
    host: str = ""
    port: int = 0


@dataclasses.dataclass
class RdmaBackendConfig:
    qp_per_transfer: int = 1
    post_batch_size: int = -1
    num_worker_threads: int = 1
    poll_cq_mode: PollCqMode = PollCqMode.POLLING
    enable_notification: bool = True


class XgmiBackendConfig:
    pass


class _Packable:
    def pack(self):
        return json.dumps(dataclasses.astuple(self)).encode()

    @classmethod
    def unpack(cls, packed):
        return cls(*json.loads(packed))


@dataclasses.dataclass
class EngineDesc(_Packable):
    key: str
    port: int


@dataclasses.dataclass
class MemoryDesc(_Packable):
    engine_key: str
    id: int
    data: int
    size: int
    device_id: int = -1
    device_bus_id: str = ""

    def _view(self, offset, size):
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"{size} bytes at {offset} lie outside {self.size} registered bytes")
        return memoryview((ctypes.c_char * size).from_address(self.data + offset)).cast("B")


class TransferStatus:
    def __init__(self, future):
        self._future = future

    def Code(self):
        if not self._future.done():
            return StatusCode.IN_PROGRESS
        if isinstance(error := self._future.exception(), ValueError):
            return StatusCode.ERR_INVALID_ARGS
        return StatusCode.ERR_RDMA_OP if error else StatusCode.SUCCESS

    def InProgress(self):
        return not self._future.done()

    def Succeeded(self):
        return self.Code() is StatusCode.SUCCESS

    def Failed(self):
        return self.Code() not in (StatusCode.SUCCESS, StatusCode.IN_PROGRESS)

    def Message(self):
        return str(self._future.exception()) if self.Failed() else ""


def _exchange(stream, memory, offsets, sizes, sending):
    for offset, size in zip(offsets, sizes, strict=True):
        if sending:
            stream.write(memory._view(offset, size))
        elif stream.readinto(memory._view(offset, size)) != size:
            raise ConnectionError("the peer went away")
    stream.flush()


class _Nic(socketserver.StreamRequestHandler):
    def handle(self):
        with self.connection.makefile("rwb") as stream:
            key, memory_id, offsets, sizes, reading = json.loads(stream.readline())
            if memory := self.server.memories.get((key, memory_id)):
                _exchange(stream, memory, offsets, sizes, sending=reading)
                stream.write(b".")


class IOEngineSession:
    def __init__(self, engine, local, remote):
        self._engine, self._local, self._remote = engine, local, remote
        self._port = engine._remotes[remote.engine_key].port

    def batch_read(self, local_offsets, remote_offsets, sizes, transfer_uid):
        return self._post(local_offsets, remote_offsets, sizes, reading=True)

    def batch_write(self, local_offsets, remote_offsets, sizes, transfer_uid):
        return self._post(local_offsets, remote_offsets, sizes, reading=False)

    def write(self, local_offset, remote_offset, size, transfer_uid):
        return self._post([local_offset], [remote_offset], [size], reading=False)

    def _post(self, *lists, reading):
        lists = [[int(number) for number in numbers] for numbers in lists]
        return TransferStatus(self._engine._queue.submit(self._transfer, *lists, reading))

    def _transfer(self, local_offsets, remote_offsets, sizes, reading):
        for offset, size in zip(remote_offsets, sizes, strict=True):
            self._remote._view(offset, size)  # Only to check its bounds.
        header = [self._remote.engine_key, self._remote.id, remote_offsets, sizes, reading]
        with (
            socket.create_connection(("127.0.0.1", self._port)) as connection,
            connection.makefile("rwb") as stream,
        ):
            stream.write(json.dumps(header).encode() + b"\n")
            stream.flush()
            _exchange(stream, self._local, local_offsets, sizes, sending=not reading)
            if stream.read(1) != b".":
                raise ConnectionError("the peer went away")


class IOEngine:
    def __init__(self, key, config):
        self._key, self._backends, self._remotes = key, set(), {}
        self._ids, self._queue = itertools.count(), ThreadPoolExecutor(1)
        self._nic = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Nic)
        self._nic.daemon_threads, self._nic.memories = True, {}
        threading.Thread(target=self._nic.serve_forever, daemon=True).start()

    def get_engine_desc(self):
        return EngineDesc(self._key, self._nic.server_address[1])

    def create_backend(self, type, config=None):
        self._backends.add(BackendType(type))

    def register_remote_engine(self, engine_desc):
        self._remotes[engine_desc.key] = engine_desc

    def deregister_remote_engine(self, engine_desc):
        del self._remotes[engine_desc.key]

    def register_torch_tensor(self, tensor):
        if not tensor.is_contiguous():
            raise RuntimeError("input tensor must be contiguous")
        memory = MemoryDesc(self._key, next(self._ids), tensor.data_ptr(), tensor.nbytes)
        self._nic.memories[self._key, memory.id] = memory
        return memory

    def deregister_memory(self, mem_desc):
        del self._nic.memories[self._key, mem_desc.id]

    def allocate_transfer_uid(self):
        return next(self._ids)

    def create_session(self, local_mem, remote_mem):
        reachable = self._backends and remote_mem.engine_key in self._remotes
        return IOEngineSession(self, local_mem, remote_mem) if reachable else None

    def wait_all(self, statuses, timeout_ms=-1):
        deadline = time.monotonic() + timeout_ms / 1000
        while True:
            codes = {status.Code() for status in statuses} - {StatusCode.SUCCESS}
            if errors := codes - {StatusCode.IN_PROGRESS}:
                return errors.pop()
            if not codes:
                return StatusCode.SUCCESS
            if timeout_ms >= 0 and time.monotonic() >= deadline:
                return StatusCode.IN_PROGRESS
            time.sleep(0.001)
