"""Rules about cache layouts that a connector would refuse, or would scramble without a word."""

from collections.abc import Iterator

from kvferry.checks.registry import rule
from kvferry.findings import Finding, Location
from kvferry.memory import cache
from kvferry.setup.types import Pool, Setup
from kvferry_connectors.layout import PROVEN_PLANE_BYTES, Sharding, blocks_line_up

NIXL, MORIIO = ("nixl", "nixl-push"), ("moriio", "moriio-read")
INTERLEAVE = ("dcp-kv-cache-interleave-size", "cp-kv-cache-interleave-size")
DCP = "decode-context-parallel-size"


def block_size(setup: Setup, pool: Pool) -> int | None:
    """None where the attention backend chooses, and we cannot tell what."""
    is_64 = setup.platform.name != "rocm" and setup.model.has_indexer
    return pool.flags.integer("block-size") or (64 if is_64 else None)


def interleave(setup: Setup, pool: Pool) -> int | None:
    """Tokens in a row on one DCP rank. None means a whole block."""
    old, new = (pool.flags.integer(name) for name in INTERLEAVE)
    size = old if old and old > 1 else new
    is_automatic = setup.connector == "nixl" or (setup.connector in MORIIO and not pool.speculation)
    if size is None and not (is_automatic and setup.build.vllm == "0.36.0"):
        size = 1
    return None if pool.dcp == 1 or size == block_size(setup, pool) else size


def spread(setup: Setup, pool: Pool) -> str:
    if pool.dcp == 1:
        return f"{pool.role} has no DCP"
    return f"{pool.role} has DCP {pool.dcp} with interleave {interleave(setup, pool) or 'a block'}"


def lines_up(setup: Setup, prefill: Pool, decode: Pool) -> bool:
    block = block_size(setup, decode) or 0
    ours, theirs = (Sharding(p.dcp, interleave(setup, p) or block) for p in (prefill, decode))
    return blocks_line_up(ours, theirs, block)


def has_proven_pages(setup: Setup, pool: Pool) -> bool:
    """Whether our connector knows where each row is in a page, and so can deal rows anew."""
    if setup.platform.name != "cuda":
        return not setup.is_accelerated
    records = {("mla", cache.record_bytes(setup, pool)), ("indexer", cache.indexer_bytes(pool))}
    return not setup.model.is_mla or records <= PROVEN_PLANE_BYTES.keys()


def _refusal(setup: Setup, at: Location, cause: str, fix: str) -> Finding:
    if has_proven_pages(setup, setup.pools["prefill"]):
        is_offered = "kvferry" in setup.build.platforms[setup.platform.name].connectors
        build = "" if is_offered else " on vLLM 0.36.0"
        fix = f"use `connector: kvferry`{build}, which handles this; or {fix}"
    return Finding(at, cause, fix)


@rule("dcp")
def dcp_is_possible(setup: Setup) -> Iterator[Finding]:
    """DCP divides TP, its interleave divides the block size, and the model can use it."""
    for pool in (pool for pool in setup.pools.values() if pool.dcp > 1):
        size, block = interleave(setup, pool), block_size(setup, pool)
        ranks = max(pool.tp, pool.size("prefill-context"))
        if setup.model.is_compressed:
            cause = "DeepSeek-V4's sliding-window caches cannot be spread by DCP."
            yield Finding(pool.at(DCP), cause, "remove `dcp`; use `dp` for more cache.")
        elif ranks % pool.dcp:
            cause = f"DCP {pool.dcp} splits the TP ranks, and does not divide TP {pool.tp}."
            yield Finding(pool.at(DCP), cause, "make `tp` a multiple of `dcp`.")
        elif setup.connector == "nixl" and pool.dcp != ranks:
            cause = (
                f"NIXL needs DCP to be 1 or all of TP, and {pool.role} has {pool.dcp} of {ranks}."
            )
            yield Finding(pool.at(DCP), cause, f"set `dcp: {ranks}`.")
        elif setup.connector == "nixl" and setup.model.config and not setup.model.is_mla:
            yield Finding(pool.at(DCP), "NIXL takes DCP only with MLA models.", "remove `dcp`.")
        if size and block and block % size:
            cause = f"the interleave {size} does not divide the block size {block}."
            yield Finding(pool.at(*INTERLEAVE), cause, "use 1, or the block size.")


@rule("mtp-interleave")
def speculation_suits_the_interleave(setup: Setup) -> Iterator[Finding]:
    """Under DCP, speculation needs an interleave of 1 on every sparse backend but FlashMLA's."""
    for pool in setup.pools.values():
        applies = pool.dcp > 1 and pool.speculation and setup.is_accelerated and setup.build.stock
        if not (applies and setup.model.has_indexer) or setup.model.is_compressed:
            continue
        size = interleave(setup, pool) or block_size(setup, pool)
        if size != 1 and (backend := cache.sparse_backend(setup, pool)) != "FLASHMLA_SPARSE":
            cause = f"{backend} cannot speculate when {spread(setup, pool)}."
            yield Finding(pool.at(*INTERLEAVE, DCP), cause, f"set `{INTERLEAVE[1]}: 1`.")


@rule("scrambled-dcp")
def nixl_keeps_tokens_in_order(setup: Setup) -> Iterator[Finding]:
    """Stock NIXL pairs whole blocks. That is right only if every DCP engine interleaves by the
    block, or both sides have the same DCP size and interleave. Else it answers 200 from a
    scrambled cache."""
    for prefill, decode in setup.pairs if setup.connector in NIXL else ():
        spreads = [(pool.dcp, interleave(setup, pool)) for pool in (prefill, decode)]
        at, both = (
            setup.at_either(*INTERLEAVE, DCP),
            f"{spread(setup, prefill)} and {spread(setup, decode)}",
        )
        fix = "give both pools the same `dcp` and interleave."
        if spreads[0] == spreads[1]:
            continue
        if not lines_up(setup, prefill, decode):
            cause = f"{both}. {setup.connector} would put tokens in the wrong rows, with no error."
            yield _refusal(setup, at, cause, fix)
        elif setup.connector == "nixl-push" or max(prefill.dcp, decode.dcp) % min(
            prefill.dcp, decode.dcp
        ):
            yield _refusal(setup, at, f"{both}, which {setup.connector} refuses.", fix)


@rule("block-size")
def block_sizes_pair(setup: Setup) -> Iterator[Finding]:
    """A stock connector gets equal block sizes. NIXL pull also takes a multiple on decode, if
    there is no DCP and no indexer, whose pages cannot be joined."""
    for prefill, decode in setup.pairs if setup.connector != "kvferry" else ():
        ours, theirs = block_size(setup, prefill), block_size(setup, decode)
        is_simple = prefill.dcp == decode.dcp == 1 and not setup.model.has_indexer
        can_join = setup.connector == "nixl" and is_simple
        if ours != theirs and not (can_join and (not ours or not theirs or theirs % ours == 0)):
            cause = (
                f"blocks hold {ours or 'the default number of'} tokens on prefill and "
                f"{theirs or 'the default'} on decode, which {setup.connector} cannot pair here."
            )
            yield _refusal(
                setup, setup.at_either("block-size"), cause, "give both one `block-size`."
            )


@rule("pipeline")
def pipelines_suit_the_connector(setup: Setup) -> Iterator[Finding]:
    """Only prefill has pipeline stages or prefill context parallelism, and not with V4's packed
    cache or into a DCP decode pool over NIXL pull."""
    for prefill, decode in setup.pairs:
        for name in (
            ("pipeline", "prefill-context") if setup.connector in (*NIXL, "kvferry") else ()
        ):
            if decode.size(name) > 1:
                flag = f"{name}-parallel-size"
                cause = f"{setup.connector} allows `{flag}` only on prefill."
                yield Finding(decode.at(flag), cause, "remove it.")
        is_packed = setup.model.is_compressed and setup.connector in ("nixl", *MORIIO)
        if prefill.pp > 1 and (is_packed or (setup.connector == "nixl" and decode.dcp > 1)):
            reason = "V4's blocks hold every layer" if is_packed else "decode has DCP"
            cause = f"{setup.connector} cannot take from pipeline stages, since {reason}."
            yield Finding(prefill.at("pipeline-parallel-size"), cause, "use `tp` or `dp` instead.")


@rule("moriio-layout")
def moriio_can_move_it(setup: Setup) -> Iterator[Finding]:
    """MoRIIO gets equal DCP layouts, or writes from no DCP into whole-block DCP. It writes V4
    and V4.1 only without speculation, and cannot read V4.1."""
    is_write = setup.connector == "moriio"
    for prefill, decode in setup.pairs if setup.connector in MORIIO else ():
        spreads = [(p.dcp, interleave(setup, p), p.tp * (p.dcp > 1)) for p in (prefill, decode)]
        splits_pages = setup.model.has_indexer and interleave(setup, decode)
        if spreads[0] != spreads[1] and not (is_write and prefill.dcp == 1 and not splits_pages):
            cause = f"{spread(setup, prefill)} and {spread(setup, decode)}; MoRIIO refuses that."
            fix = "give both pools the same `tp`, `dcp` and interleave."
            yield _refusal(setup, setup.at_either(*INTERLEAVE, DCP), cause, fix)
        if setup.model.family == "deepseek-v41" and not is_write:
            cause = "MoRIIO's read mode refuses V4.1's compressor ring."
            yield Finding(setup.at("connector"), cause, "use `connector: moriio`.")
        elif setup.model.is_compressed and is_write and (prefill.speculation or decode.speculation):
            cause = "MoRIIO's write mode refuses V4's caches under speculation."
            at = setup.at_either("speculative-config", "spec-method")
            yield Finding(at, cause, "remove `speculative-config`, or use `connector: nixl`.")
