"""Rules that published deployments teach about AMD, Ascend and Blackwell nodes."""

from collections.abc import Iterator

from kvferry.checks.registry import Stage, rule, warning
from kvferry.findings import Finding
from kvferry.flags.values import parse_integer
from kvferry.memory.budget import batch_tokens
from kvferry.planning.shape import Balancing, shape_of
from kvferry.setup.types import Pool, Setup
from kvferry_deploy.plan import Plan

MORI_DECODE_BATCH_TOKENS = 2048


def _has_graphs(pool: Pool) -> bool:
    mode = pool.flags.section("compilation-config").get("cudagraph_mode", "default")
    return not pool.flags.get("enforce-eager") and str(mode).upper() not in ("NONE", "0")


@rule("R1", Stage.PLAN)
def dies_are_counted(setup: Setup, plan: Plan) -> Iterator[Finding]:
    """The site has the devices that the pools need, counted in dies. On cards with two dies, a
    node with idle dies is a warning."""
    per_card, per_node = setup.hardware.dies_per_card, setup.devices_per_node
    used = len({(process.host, device) for process in plan.processes for device in process.devices})
    if per_card > 1 and per_node and used < (total := per_node * len(plan.engine_hosts)):
        yield warning(
            next(iter(setup.pools.values())).at("data-parallel-size", "tensor-parallel-size"),
            f"this uses {used} of {total} dies, which is {used / per_card:g} of "
            f"{total // per_card} cards: `tp` and `dp` count dies, and a card has {per_card}.",
            f"make TP x DP a multiple of {per_node}.",
        )


@rule("R2", Stage.PLAN)
def ascend_ranks_share_one_server(setup: Setup, _plan: Plan) -> Iterator[Finding]:
    """On Ascend, a process with several DP ranks has one API server and a set batch size."""
    for pool in setup.pools.values() if setup.platform.name == "ascend" else ():
        shape = shape_of(pool, setup.devices_per_node)
        if shape.ranks_per_node == 1 or shape.balancing is Balancing.EXTERNAL:
            continue
        harm = "and Ascend ranks started that way have ended up on the same dies"
        if pool.flags.integer("api-server-count") != 1:
            cause = f"`api-server-count` is not 1, {harm}."
            yield Finding(pool.at("api-server-count"), cause, "remove it; 1 is the default here.")
        if "max-num-batched-tokens" not in pool.flags:
            yield Finding(pool.location, f"`max-num-batched-tokens` is unset, {harm}.", "set it.")


@rule("R8")
def mori_decode_is_lean(setup: Setup) -> Iterator[Finding]:
    """Decode on MoRI has graphs, and at most 2048 batch tokens (a warning)."""
    for _, decode in setup.pairs:
        if not str(decode.flags.get("all2all-backend")).startswith("mori"):
            continue
        flag = "max-num-batched-tokens"
        if (size := batch_tokens(setup, decode)) > MORI_DECODE_BATCH_TOKENS:
            cause = (
                f"`{flag}` is {size}, and MoRI sends a buffer of that width at each decode step."
            )
            yield warning(decode.at(flag), cause, f"use {MORI_DECODE_BATCH_TOKENS} or less.")
        if not _has_graphs(decode):
            cause = "decode on MoRI is about four times slower without graphs."
            at = decode.at("enforce-eager", "compilation-config")
            yield warning(at, cause, "let decode capture graphs.")


@rule("R13")
def graphs_cover_a_full_batch(setup: Setup) -> Iterator[Finding]:
    """Graph capture covers `max-num-seqs` times one more than the drafts (a warning)."""
    for pool in (p for p in setup.pools.values() if p.role != "prefill" and _has_graphs(p)):
        flags = ("max-cudagraph-capture-size", "cudagraph-capture-sizes")
        config = pool.flags.section("compilation-config")
        limit, sizes = (pool.flags.get(f, config.get(f.replace("-", "_"))) for f in flags)
        sizes = [limit] if limit else sizes if isinstance(sizes, list) else [sizes]
        largest = max((parse_integer(size) or 0 for size in sizes), default=0)
        num_seqs = pool.flags.integer("max-num-seqs") or 0
        if 0 < largest < (needed := num_seqs * (1 + pool.num_drafts)):
            cause = (
                f"a full batch is {num_seqs} x {1 + pool.num_drafts} = {needed} tokens and graphs "
                f"stop at {largest}, so the busiest steps run without them."
            )
            yield warning(pool.at(*flags, "max-num-seqs"), cause, f"capture up to {needed}.")


@rule("R15")
def preloads_exist(setup: Setup) -> Iterator[Finding]:
    """On Ascend, `LD_PRELOAD` names the library folder of the image's own distribution."""
    image = (setup.image and setup.image.origin) or ""
    folders = ["/usr/lib/aarch64-linux-gnu/", "/usr/lib64/"]
    wrong, right = folders if "openeuler" in image.lower() else reversed(folders)
    is_known = setup.platform.name == "ascend" and "vllm-ascend" in image
    for pool in setup.pools.values() if is_known else ():
        if wrong in pool.env.get("LD_PRELOAD", ""):
            cause = f"{image} keeps its libraries in {right}, not in {wrong}."
            yield Finding(pool.at("LD_PRELOAD"), cause, "remove it; the default loads jemalloc.")


@rule("R17", Stage.PLAN)
def network_is_named(setup: Setup, plan: Plan) -> Iterator[Finding]:
    """A site with several GPU hosts names its `interface`, and for MoRI its `rdma_devices` (a
    warning). Left to guess, the libraries can pick one that answers ping and blocks TCP."""
    site = setup.site
    if not (site and setup.site_document and setup.is_accelerated and len(plan.hosts) > 1):
        return
    pools = setup.pools.values()
    has_interface = site.interface or all("GLOO_SOCKET_IFNAME" in pool.env for pool in pools)
    if site.target != "kubernetes" and not has_interface:
        cause = f"the engines are on {len(plan.hosts)} hosts, and the site names no `interface`."
        yield warning(setup.site_at(), cause, "name one over which the hosts can open TCP.")
    has_rails = site.rdma_devices or all("MORI_RDMA_DEVICES" in pool.env for pool in pools)
    if setup.platform.name == "rocm" and not has_rails:
        cause = "MoRI is given no `rdma_devices`, and may pick the management NIC."
        yield warning(setup.site_at(), cause, "list the rails, one for each GPU.")


@rule("R18")
def one_readiness_budget(setup: Setup) -> Iterator[Finding]:
    """`ready_timeout` covers the known cold start and `VLLM_ENGINE_READY_TIMEOUT_S`."""
    budget_s, name = setup.ready_timeout_s, "VLLM_ENGINE_READY_TIMEOUT_S"
    for pool in setup.pools.values():
        own_s = parse_integer(pool.env.get(name))
        if own_s is not None and (own_s > budget_s or own_s < pool.cold_start_s):
            cause = f"{name} is {own_s} s, while the deployment waits {budget_s:g} s."
            yield Finding(pool.at(name), cause, "remove it; `ready_timeout` sets every wait.")
        if budget_s < pool.cold_start_s:
            cause = (
                f"`ready_timeout` is {budget_s:g} s, "
                f"and a cold start is known to take {pool.cold_start_s:g} s."
            )
            yield Finding(setup.at("ready_timeout"), cause, "raise it, or remove it.")
