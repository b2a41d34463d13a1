"""Rules about what kvferry's own connector would refuse, at start-up or at its first handoff."""

from collections.abc import Iterator

from kvferry.checks.layouts import INTERLEAVE, block_size, has_proven_pages, lines_up, spread
from kvferry.checks.registry import rule
from kvferry.checks.transfer import CONFIG
from kvferry.findings import Finding
from kvferry.setup.types import Pool, Setup
from kvferry_connectors import settings

_OR_NIXL = "remove it, or use `connector: nixl`."
_EXTENSIBLE = "enable-extensible-kv-cache"


@rule("kvferry-features")
def features_suit_our_connector(setup: Setup) -> Iterator[Finding]:
    """kvferry's connector gets only its own options, and no sleep mode, HiSparse, prefill
    context parallelism, vLLM checksum, or extensible cache that is allocated layer by layer."""
    for pool in setup.pools.values() if setup.connector == "kvferry" else ():
        try:
            settings.parse(pool.transfer_options)
        except ValueError as error:
            yield Finding(pool.at(CONFIG), str(error), "correct it, or use `connector: nixl`.")
        refused = {
            "enable-sleep-mode": pool.flags.get("enable-sleep-mode"),
            "prefill-context-parallel-size": pool.size("prefill-context") > 1,
        }
        for flag in (flag for flag, is_set in refused.items() if is_set):
            yield Finding(pool.at(flag), f"kvferry's connector does not take `{flag}`.", _OR_NIXL)
        if pool.flags.section(CONFIG).get("enable_kv_checksum"):
            cause = "kvferry's connector has a checksum of its own, which is always on."
            yield Finding(pool.at(CONFIG), cause, "remove `enable_kv_checksum`.")
        if pool.flags.section("attention-config").get("hisparse_config"):
            cause = "kvferry's connector cannot move a cache that HiSparse keeps on the host."
            yield Finding(pool.at("attention-config"), cause, _OR_NIXL)
        if _is_allocated_by_layer(setup, pool):
            cause = "vLLM would allocate each layer's cache apart, and our connector needs one."
            yield Finding(pool.at(_EXTENSIBLE, "block-size"), cause, f"set `{_EXTENSIBLE}: false`.")


def _is_allocated_by_layer(setup: Setup, pool: Pool) -> bool:
    # vLLM turns the extensible cache on by itself where NVLink spans the rack.
    if not pool.flags.get(_EXTENSIBLE, setup.hardware.name.startswith("gb")):
        return False
    if layout := pool.env.get("VLLM_KV_CACHE_LAYOUT"):
        return bool(layout.startswith("L"))
    is_large = (block_size(setup, pool) or 0) > 64 and not setup.model.is_compressed
    return is_large or not setup.model.is_mla


@rule("whole-pages")
def unproven_pages_line_up(setup: Setup) -> Iterator[Finding]:
    """A cache format whose pages kvferry's connector cannot split (FP4 records, and all on ROCm)
    has equal block sizes, and blocks that hold the same tokens on both sides."""
    for prefill, decode in setup.pairs if setup.connector == "kvferry" else ():
        if has_proven_pages(setup, prefill):
            continue
        why = "and this cache format moves only as whole pages."
        if block_size(setup, prefill) != block_size(setup, decode):
            cause = f"the block sizes differ, {why}"
            yield Finding(setup.at_either("block-size"), cause, "give both one `block-size`.")
        elif not lines_up(setup, prefill, decode):
            cause = f"{spread(setup, prefill)}, {spread(setup, decode)}, {why}"
            at = setup.at_either(*INTERLEAVE, "decode-context-parallel-size")
            yield Finding(at, cause, "give both pools the same `dcp` and interleave.")
