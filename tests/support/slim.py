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
    *("--load-format=dummy", "--skip-tokenizer-init", "--max-num-seqs=64"),
    *("--gpu-memory-utilization=0.02", "--max-num-batched-tokens=4096", *faults.FLAGS),
)
EAGER = ("--enforce-eager",)
GRAPHS = (  # CUDA graphs for decode steps, without the minutes that torch.compile takes.
    '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", '
    '"cudagraph_capture_sizes": [2, 16, 24, 64]}',
    '--kernel-config={"enable_jit_warmup": false}',
)
ENV = faults.ENV | {
    "KVFERRY_CPU": "0",
    "HF_HUB_OFFLINE": "1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def slim(model, role, connector, max_tokens, cache_bytes, flags=EAGER, env=None):
    sizes = f"--max-model-len={max_tokens}", f"--kv-cache-memory-bytes={cache_bytes}"
    flags = (*COMMON, *FLAGS[model], *sizes, *flags)
    return Spec(str(MODELS / model), role, flags, connector, ENV | (env or {}))
