"""Rules about what prefill and decode must have in common."""

from collections.abc import Iterator
from typing import Any

from kvferry.checks.registry import rule, warning
from kvferry.findings import Finding, shown
from kvferry.memory import cache
from kvferry.memory.budget import context_tokens
from kvferry.setup.types import Pool, Setup

_SAME_CACHE = (
    "dtype",
    "quantization",
    "revision",
    "hf-overrides",
    "lora-modules",
    "disable-hybrid-kv-cache-manager",
)
_SAME_TOKENS = (
    "served-model-name",
    "tokenizer",
    "tokenizer-mode",
    "tokenizer-revision",
    "skip-tokenizer-init",
    "chat-template",
    "chat-template-content-format",
    "default-chat-template-kwargs",
)
_SPECULATION = ("speculative-config", "spec-method", "spec-model", "spec-tokens")


def _cache_settings(setup: Setup, pool: Pool) -> dict[str, Any]:
    settings = {name: _value(pool, name) for name in _SAME_CACHE}
    dtype = _value(pool, "kv-cache-dtype")
    settings["kv-cache-dtype"] = "fp8" if dtype == "fp8_e4m3" else dtype
    settings["attention-backend"] = pool.attention_backend or None
    if setup.model.has_indexer and not setup.model.is_compressed:
        settings["attention-backend"] = cache.sparse_backend(setup, pool)
        if cache.record_bytes(setup, pool) == cache.PACKED_MLA_BYTES["fp8_ds_mla"]:
            settings["kv-cache-dtype"] = "fp8_ds_mla"
    settings["indexer_kv_dtype"] = pool.flags.section("attention-config").get(
        "indexer_kv_dtype", "fp8"
    )
    return settings


def _value(pool: Pool, name: str) -> Any:
    value = pool.flags.get(name)
    return None if value in ("auto", False) else value


def _differences(setup: Setup, sides: list[dict[str, Any]], harm: str) -> Iterator[Finding]:
    for name in (name for name in sides[0] if sides[0][name] != sides[1][name]):
        prefill, decode = ("the default" if s[name] is None else shown(s[name]) for s in sides)
        flags = (name, "attention-config", "kv-cache-dtype", "kv-transfer-config")
        yield Finding(
            setup.at_either(*flags),
            f"`{name}` is {prefill} on prefill and {decode} on decode, so {harm}.",
            "give it once, under the `engine` at the top of the file.",
        )


@rule("R6")
def caches_agree(setup: Setup) -> Iterator[Finding]:
    """Prefill and decode agree on the weights, the cache's records and the drafter. Draft counts
    may differ, except on V4.1, and `ngram` may be on one side alone."""
    for prefill, decode in setup.pairs:
        sides = [_cache_settings(setup, pool) for pool in (prefill, decode)]
        yield from _differences(setup, sides, "decode cannot use the caches that it is sent")
        drafters = [
            f"{pool.drafter} {pool.speculation.get('model') or ''}".strip()
            if pool.drafter
            else "none"
            for pool in (prefill, decode)
        ]
        at = setup.at_either(*_SPECULATION)
        if drafters[0] != drafters[1]:
            cause = f"the drafter is {shown(drafters[0])} on prefill and {shown(drafters[1])} on"
            fix = "give both pools the same `speculative-config` method and model."
            yield Finding(at, f"{cause} decode, and a drafter's layers are part of the cache.", fix)
        elif setup.model.family == "deepseek-v41" and prefill.num_drafts != decode.num_drafts:
            cause = (
                f"prefill has {prefill.num_drafts} drafts and decode {decode.num_drafts}, and that "
                "number sizes V4.1's compressor ring."
            )
            yield Finding(at, cause, "give both pools the same `num_speculative_tokens`.")


@rule("same-tokens")
def prompts_agree(setup: Setup) -> Iterator[Finding]:
    """Prefill and decode turn a request into the same tokens. vLLM does not compare them."""
    for pools in setup.pairs:
        sides = [{name: _value(pool, name) for name in _SAME_TOKENS} for pool in pools]
        yield from _differences(setup, sides, "the two would read one request differently")


@rule("same-lease")
def leases_agree(setup: Setup) -> Iterator[Finding]:
    """Prefill and decode have the same `kv_lease_duration` and `enable_kv_checksum`."""
    for pools in setup.pairs:
        sides = [
            {
                "kv_lease_duration": pool.transfer_options.get("kv_lease_duration"),
                "enable_kv_checksum": pool.flags.section("kv-transfer-config").get(
                    "enable_kv_checksum", False
                ),
            }
            for pool in pools
        ]
        yield from _differences(setup, sides, "transfers would fail")


@rule("same-context")
def contexts_agree(setup: Setup) -> Iterator[Finding]:
    """Prefill takes every prompt that decode would (a warning)."""
    for prefill, decode in setup.pairs:
        ours, theirs = context_tokens(setup, prefill), context_tokens(setup, decode)
        if ours and theirs and ours < theirs:
            cause = (
                f"prefill takes {ours:,} tokens and decode {theirs:,}; longer prompts will fail."
            )
            yield warning(prefill.at("max-model-len"), cause, "give both the same `max-model-len`.")
