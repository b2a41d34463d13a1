"""Rules about what the model allows, and whether it fits."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from kvferry.checks.registry import rule, warning
from kvferry.findings import Finding
from kvferry.memory.budget import GIB, LEAST_OVERHEAD_BYTES, Budget, budget_of, context_tokens
from kvferry.planning.shape import Balancing
from kvferry.setup.types import Pool, Setup

V41_LEAST_SEQS = 16


@rule("quantization")
def checkpoint_suits_the_hardware(setup: Setup) -> Iterator[Finding]:
    """The checkpoint loads on this platform. A GPU without kernels for its format is a warning."""
    entry, hardware = setup.model.entry, setup.hardware
    if entry is None or not setup.is_accelerated:
        return
    fix = "choose another quantization of the model."
    if entry.platforms and hardware.platform not in entry.platforms:
        cause = f"{entry.name} loads only on {', '.join(entry.platforms)}."
        yield Finding(setup.at("model"), cause, fix)
    elif entry.archs and not any(fnmatchcase(hardware.arch, arch) for arch in entry.archs):
        yield warning(setup.at("model"), f"{entry.name} is not made for {hardware.name}.", fix)


@rule("model-shape")
def model_can_be_cut_so(setup: Setup) -> Iterator[Finding]:
    """TP divides the attention heads, expert parallelism has experts, and MTP has its layer."""
    model = setup.model
    for pool in setup.pools.values():
        if (heads := model.count("num_attention_heads")) % pool.tp:
            cause = f"TP {pool.tp} does not divide the model's {heads} attention heads."
            yield Finding(pool.at("tensor-parallel-size"), cause, "use a `tp` that does.")
        needs_experts = [
            "enable-expert-parallel",
            Balancing.EXTERNAL.value,
            Balancing.MULTI_PORT.value,
        ]
        for flag in needs_experts if model.is_dense else ():
            if pool.flags.get(flag):
                yield Finding(pool.at(flag), f"`{flag}` needs a model with experts.", "remove it.")
        is_v41 = model.family == "deepseek-v41"
        if pool.drafter == "mtp" and (is_v41 or model.config.get("num_nextn_predict_layers") == 0):
            fix = "use the method `dspark`." if is_v41 else "remove `speculative-config`."
            at = pool.at("speculative-config", "spec-method")
            yield Finding(at, "this model has no MTP layer.", fix)


@rule("limits")
def limits_are_consistent(setup: Setup) -> Iterator[Finding]:
    """The context is within the model's, a batch has a token for each sequence, and automatic
    tool choice has a parser."""
    native = setup.model.count("max_position_embeddings")
    for pool in setup.pools.values():
        is_extended = "hf-overrides" in pool.flags and "rope" in str(pool.flags.get("hf-overrides"))
        is_extended |= bool(setup.model.config.get("rope_scaling")) and not setup.model.family
        is_allowed = is_extended or pool.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1"
        if 0 < native < (asked := context_tokens(setup, pool) or 0) and not is_allowed:
            cause = f"`max-model-len` is {asked:,}, and the model's context is {native:,}."
            yield Finding(pool.at("max-model-len"), cause, f"use {native} or less.")
        tokens, seqs = (pool.flags.integer(f"max-num-{n}") for n in ("batched-tokens", "seqs"))
        if tokens and seqs and tokens < seqs:
            cause = f"a batch of {tokens} tokens cannot hold {seqs} sequences."
            at = pool.at("max-num-batched-tokens", "max-num-seqs")
            yield Finding(at, cause, "lower `max-num-seqs`, or raise `max-num-batched-tokens`.")
        if pool.flags.get("enable-auto-tool-choice") and "tool-call-parser" not in pool.flags:
            cause = "`enable-auto-tool-choice` has no `tool-call-parser`."
            yield Finding(pool.at("enable-auto-tool-choice"), cause, "name the model's parser.")


def _budgets(setup: Setup) -> Iterator[tuple[Pool, Budget]]:
    for pool in setup.pools.values():
        offloads = float(pool.flags.get("cpu-offload-gb", 0)) or pool.flags.integer(
            "offload-group-size"
        )
        if not offloads and (budget := budget_of(setup, pool)):
            yield pool, budget


@rule("weights")
def weights_fit(setup: Setup) -> Iterator[Finding]:
    """The weights, and a cache of a set size, fit on each device."""
    for pool, budget in _budgets(setup):
        if not budget.holds_weights:
            fixed = (
                f" and the cache {budget.fixed_cache_bytes / GIB:.0f}"
                if budget.fixed_cache_bytes
                else ""
            )
            yield Finding(
                pool.at("kv-cache-memory-bytes", "tensor-parallel-size", "data-parallel-size"),
                f"on each {setup.hardware.name} of {pool.role}, the weights take at least "
                f"{(budget.weight_bytes or 0) / GIB:.0f} GiB{fixed}, "
                f"of {budget.usable_bytes / GIB:.0f} usable.",
                "spread them with a larger `tp`, `dp` or `pp`, or use a smaller quantization.",
            )


@rule("context-fits")
def longest_request_fits(setup: Setup) -> Iterator[Finding]:
    """One request of `max-model-len` fits in a rank's cache, or vLLM would refuse to start. If it
    fits only when the engine needs less working memory than usual, a warning."""
    for pool, budget in _budgets(setup):
        likely, best = budget.pool_tokens(), budget.pool_tokens(LEAST_OVERHEAD_BYTES)
        needed = budget.max_tokens
        if (
            likely is None
            or best is None
            or not needed
            or likely >= needed
            or not budget.holds_weights
        ):
            continue
        assert budget.token_bytes is not None
        yield Finding(
            pool.at("max-model-len", "gpu-memory-utilization"),
            f"a request of {needed:,} tokens needs {needed * budget.token_bytes / GIB:.1f} GiB of "
            f"cache on each device of {pool.role}, which has room for about {likely:,} tokens.",
            "lower `max-model-len` or set it to `auto`, raise `gpu-memory-utilization`, or use "
            "more devices.",
            "error" if best < needed else "warning",
        )


@rule("R14")
def v41_has_room_for_its_indexer(setup: Setup) -> Iterator[Finding]:
    """V4.1's indexer scores (2 bytes x batch tokens x context) fit beside the weights, and on
    B200 at TP2 `max-num-seqs` is at least 16."""
    for pool, budget in _budgets(setup) if setup.model.family == "deepseek-v41" else ():
        if budget.holds_weights and (budget.cache_bytes(LEAST_OVERHEAD_BYTES) or 1) < 0:
            cause = (
                f"the indexer's scores take {budget.logits_bytes / GIB:.0f} GiB, and do not fit."
            )
            at = pool.at("max-num-batched-tokens", "max-model-len")
            yield Finding(at, cause, "lower `max-num-batched-tokens` or `max-model-len`.")
        num_seqs = pool.flags.integer("max-num-seqs") or V41_LEAST_SEQS
        if setup.hardware.name == "b200" and pool.tp == 2 and num_seqs < V41_LEAST_SEQS:
            cause = f"FlashInfer's autotuning fails at TP2 with {num_seqs} sequences."
            yield Finding(pool.at("max-num-seqs"), cause, f"use {V41_LEAST_SEQS} or more.")
