"""Real vLLM on one GPU, with slim models: real attention kernels and caches, random weights."""

from pathlib import Path

from tests.support import faults
from tests.support.vllm import Spec

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
FLAGS = {
    "slim-glm": ("--kv-cache-dtype=fp8_ds_mla",),
    "slim-glm-mtp": (
        "--kv-cache-dtype=fp8_ds_mla",
        '--speculative-config={"method": "mtp", "num_speculative_tokens": 1}',
    ),
    "slim-v4": ("--kv-cache-dtype=fp8", "--block-size=256"),
}
COMMON = (
    *("--load-format=dummy", "--skip-tokenizer-init", "--enforce-eager", "--max-num-seqs=64"),
    *("--gpu-memory-utilization=0.05", "--max-num-batched-tokens=8192", *faults.FLAGS),
)
ENV = faults.ENV | {
    "KVFERRY_CPU": "0",
    "HF_HUB_OFFLINE": "1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def slim(model, role, connector, max_tokens, cache_bytes, flags=(), env=None):
    sizes = f"--max-model-len={max_tokens}", f"--kv-cache-memory-bytes={cache_bytes}"
    flags = (*COMMON, *FLAGS[model], *sizes, *flags)
    return Spec(str(MODELS / model), role, flags, connector, ENV | (env or {}))
