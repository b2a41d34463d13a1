"""Hands caches between two of a release's own MoRIIO connectors, in one process.

The handshake, the writer thread and the notices are vLLM's, over Unix sockets. MoRI is replaced by
a copy between CPU tensors. The connectors' threads never end, so call these in a spare process.
"""

import tempfile
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import zmq

from tests.support.cli import wait_for
from tests.support.patching.loading import Loader

FOLDER = "vllm.distributed.kv_transfer.kv_connector.v1.moriio."
PORTS = {"kv_producer": (1000, 2000), "kv_consumer": (3000, 4000)}  # Only names of socket files.
PREFILL, DECODE = (f"host:here,handshake:{h},notify:{n}" for h, n in PORTS.values())
NUM_BLOCKS = 64
ATTENTION = ["0.attn", "1.attn", "2.attn"]
# As in GLM-5.2, not every layer has an indexer.
ROW_BYTES = dict.fromkeys(ATTENTION, 576) | {"0.indexer": 132, "2.indexer": 132}
# Prefill's blocks and decode's, for each request.
MOVES = [([3, 4, 1], [9, 10, 2]), ([5, 7], [0, 6])]

_workers = []  # A writer thread raises if it outlives its worker.


def request_id(number):
    return f"cmpl-___prefill_addr_{PREFILL}___decode_addr_{DECODE}_{number:032x}"


class Mori:
    """Stands in for `IOEngine` and `MemoryDesc`."""

    def __init__(self):
        self.tensors = []
        self.engine = MagicMock(register_torch_tensor=self.register, create_session=Session)
        self.engine.get_engine_desc().pack.return_value = b"engine"

    def register(self, tensor):
        self.tensors.append(tensor)
        packed = bytes([len(self.tensors) - 1])
        return SimpleNamespace(pack=lambda: packed)

    def unpack(self, packed):
        return self.tensors[packed[0]].view(-1)


class Session:
    def __init__(self, local, remote):
        self.local, self.remote = local, remote

    def batch_read(self, local_offsets, remote_offsets, sizes, _uid):
        return self._copy(self.remote, remote_offsets, self.local, local_offsets, sizes)

    def batch_write(self, local_offsets, remote_offsets, sizes, _uid):
        return self._copy(self.local, local_offsets, self.remote, remote_offsets, sizes)

    def _copy(self, source, starts, target, places, sizes):
        is_ok = True
        for start, place, size in zip(starts, places, sizes, strict=True):
            is_ok &= start + size <= len(source) and place + size <= len(target)
            if is_ok:
                target[place : place + size] = source[start : start + size]
        return MagicMock(Succeeded=lambda: is_ok, Failed=lambda: not is_ok)


class ConnectorBase:
    def __init__(self, *_):
        self._connector_metadata = None


class MlaSpec(SimpleNamespace):
    pass


class Engine:
    """Each has its own copy of the modules, because the connector keeps its role in a global."""

    def __init__(self, package, kv_role, mode, mori=None, sockets=None, block_size=1):
        stand_ins = {
            "KVConnectorBase_V1": ConnectorBase,
            "KVConnectorMetadata": object,
            "MLAAttentionSpec": MlaSpec,
            "SlidingWindowMLASpec": MlaSpec,
            "UniformTypeKVCacheSpecs": type(None),
            "IOEngine": lambda *_: mori.engine,
            "MemoryDesc": mori,
            "get_ip": lambda: "here",
            "get_tensor_model_parallel_rank": lambda: 0,
            "get_tensor_model_parallel_world_size": lambda: 1,
            "get_attn_backend.return_value.get_name.return_value": "MLA",
            "make_zmq_path": lambda _scheme, _host, port: f"ipc://{sockets}/{port}",
            "make_zmq_socket": _socket,
        }
        self.module = Loader(package, FOLDER, stand_ins).load(FOLDER + "moriio_connector")
        self.config = _config(kv_role, mode, block_size)
        self.block_size = block_size

    def start(self, role):
        spec = MlaSpec(block_size=self.block_size)
        groups = [SimpleNamespace(layer_names=list(ROW_BYTES), kv_cache_spec=spec)]
        role = getattr(self.module.KVConnectorRole, role)
        return self.module.MoRIIOConnector(self.config, role, MagicMock(kv_cache_groups=groups))

    def start_worker(self, seed):
        random = torch.Generator().manual_seed(seed)
        self.caches = {
            name: torch.randint(256, (NUM_BLOCKS, self.block_size, size), generator=random).byte()
            for name, size in ROW_BYTES.items()
        }
        self.worker = self.start("WORKER")
        self.worker.register_kv_caches(self.caches)
        _workers.append(self.worker)

    def step(self, moves, is_saving, hooks=()):
        """The calls that the model runner makes. `hooks` are the attention layers that run."""
        metadata = self.worker._connector_metadata = self.module.MoRIIOConnectorMetadata()
        for number, (own, peers) in enumerate(moves):
            params = {"transfer_id": f"tx{number}", "remote_block_ids": peers}
            params["remote_engine_id"] = "peer"
            metadata.add_new_req(request_id(number), own, params, write_mode=is_saving)
            metadata.transfer_id_to_request_id[f"tx{number}"] = request_id(number)
        self.worker.start_load_kv(None)
        for name in hooks:
            self.worker.save_kv_layer(name, self.caches[name], None)
        self.worker.wait_for_save()


def hand_off(package, mode, block_size=1, num_requests=1, hooks=ATTENTION):
    """Whether decode was told that its caches are whole, and the caches that hold wrong bytes."""
    torch.cuda.current_stream = torch.cuda.Event = MagicMock
    moves, mori = MOVES[:num_requests], Mori()
    with tempfile.TemporaryDirectory() as sockets:
        prefill, decode = (Engine(package, r, mode, mori, sockets, block_size) for r in PORTS)
        prefill.start_worker(seed=1)
        decode.start_worker(seed=2)
        expected = {name: cache.clone() for name, cache in decode.caches.items()}
        for name, cache in expected.items():
            for source, target in moves:
                cache[target] = prefill.caches[name][source]
        decode.step([(target, source) for source, target in moves], is_saving=False)
        is_told = mode == "read" or _write(prefill, decode, moves, hooks)
        wrong = [name for name in expected if not torch.equal(expected[name], decode.caches[name])]
        return is_told, wrong


def _write(prefill, decode, moves, hooks):
    scheduler, sender = decode.start("SCHEDULER"), prefill.worker.connector_worker
    for number, (_, target) in enumerate(moves):
        scheduler.connector_scheduler.send_notify_block(
            request_id(number), f"tx{number}", target, "here", PORTS["kv_producer"][1]
        )
    waiting = sender.moriio_wrapper.done_remote_allocate_req_dict
    wait_for(lambda: len(waiting) == len(moves))
    prefill.step(moves, is_saving=True, hooks=hooks)
    # The writer takes tasks in order, so once it sets this one aside it has done the others.
    last = MagicMock(transfer_id="unknown", enqueue_time=float("inf"))
    sender._writer.ensure_worker_started()
    sender._writer._write_task_q.put(last)
    wait_for(lambda: last in sender._writer._deferred_tasks)
    if waiting or not sender.moriio_wrapper.paths:  # A socket opens with the first notice.
        return False
    told = set()
    wait_for(lambda: told.update(decode.worker.get_finished(set())[1]) or len(told) == len(moves))
    return True


def cancel_while_waiting(package, mode, names_prefill):
    """How many prefills decode's next step releases, or the exception that ends the engine."""
    scheduler = Engine(package, "kv_consumer", mode).start("SCHEDULER")
    params = {"do_remote_prefill": True, "transfer_id": "tx0"}
    params |= {"remote_block_ids": [1], "remote_engine_id": "peer"}
    name = request_id(0) if names_prefill else "cmpl-plain"
    scheduler.request_finished(MagicMock(request_id=name, kv_transfer_params=params), [])
    return len(scheduler.build_connector_meta(MagicMock()).reqs_to_recv)


def _config(kv_role, mode, block_size):
    config = MagicMock()
    config.cache_config.block_size = block_size
    config.model_config.use_mla = True
    config.parallel_config.configure_mock(data_parallel_rank=0, tensor_parallel_size=1)
    extra = dict(zip(("handshake_port", "notify_port"), PORTS[kv_role], strict=True))
    extra |= {"proxy_ip": "", "proxy_ping_port": 0, "http_port": 0, "read_mode": mode == "read"}
    config.kv_transfer_config.configure_mock(
        kv_role=kv_role, is_kv_producer=kv_role == "kv_producer", kv_connector_extra_config=extra
    )
    return config


def _socket(ctx, path, socket_type, bind):
    socket = ctx.socket(socket_type)
    socket.setsockopt(zmq.LINGER, 0)
    (socket.bind if bind else socket.connect)(path)
    return socket
