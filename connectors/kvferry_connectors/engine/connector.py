"""The class that vLLM loads. Its base forwards the scheduler's calls."""

from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvferry_connectors import settings
from kvferry_connectors.engine.metrics import PromMetrics, Stats
from kvferry_connectors.engine.scheduler import DecodeScheduler, PrefillScheduler
from kvferry_connectors.engine.step import Handshake
from kvferry_connectors.engine.worker import Worker

MAX_PACKED_BLOCK_TOKENS = 64  # Sparse MLA kernels cannot split a larger block of all layers.


def _check(config: VllmConfig) -> None:
    transfer = config.kv_transfer_config
    refused = {
        "kv_role kv_both; use kv_producer or kv_consumer": transfer.kv_role == "kv_both",
        "enable_kv_checksum; its own checksum is always on": transfer.enable_kv_checksum,
        "prefill context parallelism; use `connector: nixl`": (
            config.parallel_config.prefill_context_parallel_size > 1
        ),
    }
    for what, asked in refused.items():
        if asked:
            raise ValueError(f"kvferry's connector does not take {what}.")


class KvferryConnector(NixlBaseConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        _check(vllm_config)
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        options = settings.parse(transfer.kv_connector_extra_config)
        if role == KVConnectorRole.WORKER:
            self.connector_worker = Worker(vllm_config, kv_cache_config, options)
            speculates = vllm_config.speculative_config is not None
            self._has_drafter = speculates and get_pp_group().is_last_rank
        else:
            scheduler = PrefillScheduler if transfer.is_kv_producer else DecodeScheduler
            self.connector_scheduler = scheduler(vllm_config, self.engine_id, kv_cache_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        """As NIXL's, but `kv_buffer_device` means nothing here: the cache is always registered."""
        return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """With its layers side by side, a block is one descriptor and needs no staging."""
        cache, model = vllm_config.cache_config, vllm_config.model_config
        fits = not cache.user_specified_block_size or cache.block_size <= MAX_PACKED_BLOCK_TOKENS
        if model is not None and model.use_mla:
            return "BLHNC" if fits and not current_platform.is_rocm() else None
        return "LBHNC"

    def get_handshake_metadata(self) -> Handshake | None:
        return self.connector_worker.handshake

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self.connector_worker.start_loads(self._get_connector_metadata())

    # vLLM holds a step's output back for the work queued before sampling or, when there is a
    # drafter, for all of the step's work. A seal must be within that, and after the last write.

    def finish_forward(self) -> None:
        self.connector_worker.end_leases(self._get_connector_metadata())
        if not self._has_drafter:
            self.connector_worker.seal(self._get_connector_metadata())

    def wait_for_save(self) -> None:
        if self._has_drafter:
            self.connector_worker.seal(self._get_connector_metadata())

    def set_host_xfer_buffer_ops(self, copy_operation: Any) -> None:
        """Nothing is staged in host memory."""

    def get_block_ids_with_load_errors(self) -> set[int]:
        return set()  # A load fails as a whole.

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role == KVConnectorRole.WORKER:
            return self.connector_worker.update_stats().take()
        return self.connector_scheduler.stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> PromMetrics:
        return PromMetrics(*args)
