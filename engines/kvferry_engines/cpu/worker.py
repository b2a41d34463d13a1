"""The worker around vLLM's own CPU model runner."""

import os
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 (stands in for torch's streams and events)
from vllm import _cpu_ops, distributed
from vllm.config import set_current_vllm_config
from vllm.distributed import kv_transfer
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from kvferry_engines.cpu import ops
from kvferry_engines.cpu.platform import register_witness
from kvferry_engines.witness.model import Witness

NIXL_IDLE_WAIT_US = 100_000


def _let_nixl_sleep() -> None:
    """Make NIXL's progress thread wait for events. Its Python API always has it spin on a core."""
    from nixl._api import nixlBind

    agent_class = nixlBind.nixlAgent

    def create_agent(name: str, config: Any) -> Any:
        config.pthrDelay = NIXL_IDLE_WAIT_US
        return agent_class(name, config)

    nixlBind.nixlAgent = create_agent


class Worker(WorkerBase):
    def init_device(self) -> None:
        for name in dir(ops):
            if name.endswith("_cpu"):
                setattr(_cpu_ops, name, getattr(ops, name))
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # torch loaded before it was set.
        self.device = torch.device("cpu")
        parallel = self.parallel_config
        distributed.init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        distributed.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, 1, 1, parallel.decode_context_parallel_size
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        register_witness()  # A spawned worker has not parsed the command line.
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model(load_dummy_weights)
        if isinstance(model := self.get_model(), Witness):
            model.all_token_ids = self.model_runner.req_states.all_token_ids

    def get_model(self) -> Any:
        return self.model_runner.get_model()

    def get_supported_tasks(self) -> Any:
        return self.model_runner.get_supported_tasks()

    def get_kv_cache_layer_configs(self) -> Any:
        return self.model_runner.get_kv_cache_layer_configs()

    def determine_available_memory(self) -> int:
        return int(self.cache_config.kv_cache_memory_bytes)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len
        self.model_runner.update_max_model_len(max_model_len)

    def initialize_from_config(self, config: KVCacheConfig) -> None:
        self.cache_config.num_gpu_blocks = config.num_blocks
        self.cache_config.hash_block_size = config.hash_block_size
        self.cache_config.cache_hit_alignment_tokens = config.cache_hit_alignment_tokens
        if self.kv_transfer_config is not None:
            _let_nixl_sleep()
        kv_transfer.ensure_kv_transfer_initialized(self.vllm_config, config)
        self.model_runner.initialize_kv_cache(config)
        if config.needs_kv_cache_zeroing:
            self.model_runner._init_kv_zero_meta()

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        metadata = kv_transfer.get_kv_transfer_group().get_handshake_metadata()
        tp_rank = distributed.get_tensor_model_parallel_rank()
        return None if metadata is None else {(0, tp_rank): metadata}

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        return self.model_runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        return self.model_runner.sample_tokens(grammar_output)

    def execute_dummy_batch(self) -> None:
        """An idle DP rank still joins the collectives of the busy ones."""
        self.model_runner._dummy_run(1, uniform_decode=True)

    def probe_forward(self) -> None:
        self.execute_dummy_batch()

    def reset_encoder_cache(self) -> None:
        self.model_runner.reset_encoder_cache()

    def shutdown(self) -> None:
        kv_transfer.ensure_kv_transfer_shutdown()
