"""How one device's memory is divided, and how many tokens that leaves room for."""

from dataclasses import dataclass
from typing import Any

from kvferry.memory import cache, weights
from kvferry.setup.types import Pool, Setup

GIB = 2**30
DEFAULT_UTILIZATION = 0.92  # vLLM's.
CPU_BATCH_TOKENS, CPU_SEQUENCES = 512, 64  # The defaults of our CPU platform.
SHARED_UTILIZATION = 0.9  # For all the engines on one device.
# Activations, graphs and buffers. In published runs they and the error in our figure for the
# weights come to 10-14 GiB, and that error alone to about 3.
TYPICAL_OVERHEAD_BYTES, LEAST_OVERHEAD_BYTES = 12 * GIB, 3 * GIB


@dataclass(frozen=True)
class Budget:
    """For one device. None means not known."""

    usable_bytes: float
    weight_bytes: float | None
    logits_bytes: int  # V4.1's indexer scores each token of a batch against the whole context.
    fixed_cache_bytes: int | None
    token_bytes: float | None
    max_tokens: int | None  # The longest request. None if vLLM is to choose.

    @property
    def holds_weights(self) -> bool:
        held = (self.weight_bytes or 0) + (self.fixed_cache_bytes or 0)
        return held + LEAST_OVERHEAD_BYTES <= self.usable_bytes

    def cache_bytes(self, overhead_bytes: int = TYPICAL_OVERHEAD_BYTES) -> float | None:
        if self.fixed_cache_bytes or self.weight_bytes is None:
            return self.fixed_cache_bytes
        # The scores are the largest activation, so they take the place of the others.
        overhead_bytes = max(overhead_bytes, self.logits_bytes + LEAST_OVERHEAD_BYTES)
        return self.usable_bytes - self.weight_bytes - overhead_bytes

    def pool_tokens(self, overhead_bytes: int = TYPICAL_OVERHEAD_BYTES) -> int | None:
        """In one DP rank's cache."""
        room = self.cache_bytes(overhead_bytes)
        return (
            None if room is None or not self.token_bytes else max(int(room / self.token_bytes), 0)
        )

    def describe(self) -> dict[str, Any]:
        def gib(size: float | None) -> float | None:
            return None if size is None else round(max(size, 0) / GIB, 1)

        return {
            "usable_gib": gib(self.usable_bytes),
            "weights_gib": gib(self.weight_bytes),
            "kv_gib": gib(self.cache_bytes()),
            "kv_bytes_per_token": self.token_bytes,
            "pool_tokens": self.pool_tokens(),
            "max_model_len": self.max_tokens,
        }


def budget_of(setup: Setup, pool: Pool) -> Budget | None:
    if (memory_gib := setup.hardware.memory_gib) is None:
        return None
    fixed = pool.flags.integer("kv-cache-memory-bytes")
    sharers = setup.engines_per_device
    default = DEFAULT_UTILIZATION if sharers == 1 else SHARED_UTILIZATION / sharers
    share = 1.0 if fixed else float(pool.flags.get("gpu-memory-utilization", default))
    max_tokens = context_tokens(setup, pool)
    has_logits = setup.model.family == "deepseek-v41"
    return Budget(
        usable_bytes=memory_gib * GIB * share,
        weight_bytes=weights.bytes_per_device(setup.model, pool),
        logits_bytes=2 * batch_tokens(setup, pool) * (max_tokens or 0) * has_logits,
        fixed_cache_bytes=fixed,
        token_bytes=cache.bytes_per_token(setup, pool),
        max_tokens=max_tokens,
    )


def default_batch_tokens(setup: Setup) -> int:
    """vLLM's `max-num-batched-tokens` for a device of this size."""
    if setup.platform.name == "cpu":
        return CPU_BATCH_TOKENS
    memory_gib = _class_gib(setup)
    return 16_384 if memory_gib >= 160 else 8192 if memory_gib >= 70 else 2048


def batch_tokens(setup: Setup, pool: Pool) -> int:
    return pool.flags.integer("max-num-batched-tokens") or default_batch_tokens(setup)


def max_sequences(setup: Setup, pool: Pool) -> int:
    default = 1024 if _class_gib(setup) >= 70 else 256
    default = CPU_SEQUENCES if setup.platform.name == "cpu" else default
    return pool.flags.integer("max-num-seqs") or min(default, batch_tokens(setup, pool))


def _class_gib(setup: Setup) -> float:
    """The simulated engine has the defaults of an 80 GiB device."""
    return setup.hardware.memory_gib or (80 if setup.platform.name == "sim" else 0)


def context_tokens(setup: Setup, pool: Pool) -> int | None:
    if "max-model-len" not in pool.flags:
        return setup.model.count("max_position_embeddings") or None
    asked = pool.flags.integer("max-model-len") or 0
    return asked if asked > 0 else None
