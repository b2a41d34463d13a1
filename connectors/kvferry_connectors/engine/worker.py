"""The worker's half."""

import logging
import socket
from typing import Any

import msgspec
import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvferry_connectors.engine.describe import allocation, describe
from kvferry_connectors.engine.metrics import Stats
from kvferry_connectors.engine.step import Handshake, Step
from kvferry_connectors.loader import Loader
from kvferry_connectors.rank import Rank
from kvferry_connectors.settings import Settings
from kvferry_connectors.source import Source

logger = logging.getLogger("vllm.kvferry")
# An idle engine sleeps a millisecond between steps, which is longer than a short load takes.
IDLE_WAIT_S = 0.005


def _own_host() -> str:
    """The side channel's host, unless this worker has inherited it from another node."""
    host = envs.VLLM_NIXL_SIDE_CHANNEL_HOST
    family, *_, where = socket.getaddrinfo(
        host, 0, socket.AF_INET6 if ":" in host else socket.AF_INET
    )[0]
    try:
        socket.create_server(where, family=family).close()
    except OSError:
        return str(get_ip())
    return str(where[0])


class Worker:
    def __init__(self, config: VllmConfig, caches: KVCacheConfig, settings: Settings) -> None:
        self.config, self.caches, self.settings = config, caches, settings
        self.rank: Rank | None = None
        self.source: Source | None = None
        self.loader: Loader | None = None
        self.handshake: Handshake | None = None
        self._stats = Stats()
        self._results = KVConnectorTransferResults()
        self._wait_s = 0.0
        self._has_reported = False
        self._reported_staging_bytes = 0

    @torch.inference_mode(False)  # Our own threads write to these tensors.
    def register_kv_caches(self, tensors: dict[str, torch.Tensor]) -> None:
        layout = describe(self.config, self.caches, tensors)
        serves = self.config.kv_transfer_config.is_kv_producer
        self.rank = Rank(layout, allocation(tensors), self.settings, _own_host(), serves)
        if serves:
            self.source, info = self.rank.serve()
            self.handshake = Handshake(msgspec.msgpack.encode(info))
        else:
            spread = (
                get_tensor_model_parallel_rank() + self.config.parallel_config.data_parallel_index
            )
            self.loader = self.rank.load(spread, self.caches.needs_kv_cache_zeroing)
        formats = {cache.format for bundle in layout.bundles for cache in bundle.caches}
        logger.info("kvferry moves %s over %s", "; ".join(sorted(formats)), self.settings.transport)

    def end_leases(self, step: Step) -> None:
        for request_id, seal in step.ended_leases.items():
            assert self.source is not None
            self.source.unseal(seal)
            self._results.finished_sending.add(request_id)

    def seal(self, step: Step) -> None:
        for seal in step.seals:
            assert self.source is not None
            self.source.seal(seal)

    def start_loads(self, step: Step) -> None:
        if self.loader is None:
            return
        for order in step.orders:
            self.loader.start(order)
        for request_id in step.cancelled:
            self.loader.cancel(request_id)
        for request_id, why in step.rejected.items():
            self._fail(request_id, "request", why)
        # The scheduler reads a step's results after the next step, which must not hold them up.
        self._wait_s = IDLE_WAIT_S if step.idle and not self._has_reported else 0.0
        self._has_reported = False

    def get_transfer_results(self) -> KVConnectorTransferResults:
        wait_s, self._wait_s = self._wait_s, 0.0
        for load in self.loader.finished(wait_s) if self.loader else ():
            self._stats.add_load(load)
            self._results.finished_recving.add(load.order.request_id)
            if load.error is not None:
                self._fail(load.order.request_id, load.error.reason, str(load.error))
        results, self._results = self._results, KVConnectorTransferResults()
        self._has_reported |= bool(results.finished_recving)
        return results

    def update_stats(self) -> Stats:
        side: Any = self.source or self.loader
        used_bytes = side.staging.used_bytes
        if change := used_bytes - self._reported_staging_bytes:
            self._stats.add("staging_bytes", change)
        self._reported_staging_bytes = used_bytes
        return self._stats

    def shutdown(self) -> None:
        for part in (self.source, self.loader, self.rank.transport if self.rank else None):
            if part is not None:
                part.close()
        self.source = self.loader = self.rank = None

    def _fail(self, request_id: str, reason: str, detail: str) -> None:
        if reason != "aborted":
            logger.error("kvferry could not load the cache of %s: %s", request_id, detail)
        self._stats.add(f"failed_loads:{reason}", 1)
        self._results.finished_recving.add(request_id)
        self._results.failed_recving.add(request_id)
