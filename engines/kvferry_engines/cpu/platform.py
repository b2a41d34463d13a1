"""The answers that vLLM needs from a platform before it starts a worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from kvferry_engines import witness

if TYPE_CHECKING:  # vllm.config resolves the platform, so importing it here is circular.
    from argparse import ArgumentParser

    from vllm.config import VllmConfig

# float32 makes greedy output independent of batching, and equal to that of transformers.
FLAG_DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 512 << 20,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 64,
}


def register_witness() -> None:
    from vllm import ModelRegistry

    from kvferry_engines.witness.model import Witness

    # As a class: given a name, vLLM starts a process to inspect it, which takes ten seconds.
    ModelRegistry.register_model(witness.ARCHITECTURE, Witness)


class CpuPlatform(Platform):
    _enum = PlatformEnum.OOT  # Not CPU: those code paths expect the CPU wheel's kernels.
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"  # Inductor would need a C++ compiler.

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        if parser is not None:
            parser.set_defaults(**FLAG_DEFAULTS)
        register_witness()

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        parallel = vllm_config.parallel_config
        asked = set(vllm_config._get_standalone_cpu_model_runner_unsupported_features())
        asked.discard("decode context parallelism")  # The witness models shard their own caches.
        if vllm_config.lora_config is not None:
            asked.add("LoRA")
        if parallel.pipeline_parallel_size > 1:
            asked.add("pipeline parallelism")
        if asked:
            raise ValueError(
                f"kvferry's CPU platform does not support {' or '.join(sorted(asked))}. "
                "Remove the setting, or run this engine on an accelerator."
            )
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "kvferry_engines.cpu.worker.Worker"
        if witness.ARCHITECTURE in getattr(vllm_config.model_config, "architectures", ()):
            vllm_config.load_config.load_format = "dummy"  # It has no weights.
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_mla or attn_selector_config.has_sink:
            raise ValueError(
                "kvferry's CPU platform runs plain attention only, without MLA or sinks. "
                "The models witness-glm and witness-v4 have the caches of GLM and DeepSeek-V4."
            )
        return "kvferry_engines.cpu.attention.TorchBackend"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """NIXL's handshake thread calls this, at the first transfer and not before."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded torch's CPU generator."""

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels need a CUDA driver."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """A layer may hold several caches."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NixlConnector asks this of any "cpu" device; empty means pin no cores."""
        return []
