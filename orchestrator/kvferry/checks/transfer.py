"""Rules about the settings of a connector."""

from collections.abc import Iterator

from kvferry.checks.layouts import MORIIO
from kvferry.checks.registry import Stage, rule, warning
from kvferry.findings import Finding, shown
from kvferry.flags.values import parse_integer
from kvferry.planning.shape import Balancing, shape_of
from kvferry.planning.transfer import KV_ROLES, lowest_kv_port
from kvferry.setup.types import Setup
from kvferry_deploy.plan import Plan

CONFIG = "kv-transfer-config"
_CLASS_PREFIXES = {"kvferry": "", "nixl": "Nixl", "nixl-push": "Nixl", "mooncake": "Mooncake"}
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_IGNORED_BY_MORIIO = {
    "VLLM_MORIIO_QP_PER_TRANSFER": "qp_per_transfer",
    "VLLM_MORIIO_NUM_WORKERS": "num_workers",
    "VLLM_MORIIO_POST_BATCH_SIZE": "post_batch_size",
    "VLLM_MORIIO_CONNECTOR_READ_MODE": "read_mode",
    "VLLM_MORIIO_DEFERRED_TIMEOUT_S": "defer_timeout",
    "VLLM_MORIIO_TRANSFER_TIMEOUT_S": "recv_abort_timeout",
}


@rule("transfer-config")
def config_suits_the_connector(setup: Setup) -> Iterator[Finding]:
    """A `kv-transfer-config` of the user's adds to the plan's, and does not contradict
    `connector`, the pool's role or the pools' shapes."""
    for pool in setup.pools.values() if setup.connector else ():
        config, options, at = pool.flags.section(CONFIG), pool.transfer_options, pool.at(CONFIG)
        name = str(config.get("kv_connector"))
        is_push = "Push" in name or options.get("transfer_mode") == "push"
        is_read = str(options.get("read_mode")).lower() in ("true", "1")
        is_other = not name.startswith(_CLASS_PREFIXES.get(setup.connector or "", "MoRIIO"))
        is_other |= (setup.connector == "kvferry") != (
            "kvferry" in str(config.get("kv_connector_module_path"))
        )
        modes = (setup.connector == "nixl-push", setup.connector == "moriio-read")
        if (is_other and name != "MultiConnector") or (is_push, is_read) != modes:
            cause = f"`{CONFIG}` asks for another connector or mode than {setup.connector}."
            yield Finding(at, cause, "choose it with `connector`, so that the router knows too.")
        if config.get("kv_role", KV_ROLES[pool.role]) not in (KV_ROLES[pool.role], "kv_both"):
            cause = f"`kv_role` is {shown(config['kv_role'])} in the {pool.role} pool."
            yield Finding(at, cause, "remove it; the pool decides it.")
        if "engine_id" in config:
            cause = (
                "a fixed `engine_id` would let a peer mistake a restarted engine for the old one."
            )
            yield Finding(at, cause, "remove it; each start gets its own.")
        for role, other in setup.pools.items() if setup.connector == "mooncake" else ():
            real = {"dp_size": other.dp, "tp_size": other.tp}
            said = options.get(role, {})
            if not isinstance(said, dict) or any(said.get(k, v) != v for k, v in real.items()):
                cause = f"`{CONFIG}` gives {role} as {shown(said)}, and it is {shown(real)}."
                yield Finding(at, cause, "remove it; the pools decide it.")


@rule("R7")
def memory_stays_put(setup: Setup) -> Iterator[Finding]:
    """With a connector on CUDA or ROCm, the allocator does not use expandable segments, unless
    vLLM's cumem allocator holds the cache on CUDA."""
    platform = setup.platform.name
    for pool in setup.pools.values() if setup.connector and platform in ("cuda", "rocm") else ():
        if platform == "cuda" and any(
            pool.flags.get(f"enable-{n}") for n in ("cumem-allocator", "sleep-mode")
        ):
            continue
        for name in _ALLOCATOR_VARIABLES:
            if "expandable_segments:true" in pool.env.get(name, "").lower().replace(" ", ""):
                cause = f"{name} has expandable_segments:True, which moves registered memory."
                yield Finding(pool.at(name), cause, "set `expandable_segments:False`.")


@rule("R9")
def moriio_is_tuned_where_it_reads(setup: Setup) -> Iterator[Finding]:
    """MoRIIO is tuned in `kv_connector_extra_config`, since vLLM ignores the variables (a
    warning)."""
    for pool in setup.pools.values() if setup.connector in MORIIO else ():
        for name, key in _IGNORED_BY_MORIIO.items():
            if at := pool.env.set_by_user(name):
                fix = f"set `{key}` under `{CONFIG}`, `kv_connector_extra_config`."
                fix = "use `connector: moriio-read`." if key == "read_mode" else fix
                yield warning(at, f"{name} has no effect here.", fix)


@rule("R16")
def kv_port_is_clear_of_the_transport(setup: Setup) -> Iterator[Finding]:
    """On Ascend, `kv_port` is at least 20000 plus 1000 for each device of a node."""
    for pool in setup.pools.values() if setup.platform.name == "ascend" else ():
        port = parse_integer(pool.flags.section(CONFIG).get("kv_port"))
        if port is not None and port < (lowest := lowest_kv_port(setup)):
            cause = f"`kv_port` is {port}, and the transport takes ports at random below {lowest}."
            yield Finding(pool.at(CONFIG), cause, f"remove it, or use {lowest} or more.")


@rule("push-nodes", Stage.PLAN)
def push_knows_each_node(setup: Setup, _plan: Plan) -> Iterator[Finding]:
    """With NIXL push, each node of a prefill replica has its own HTTP server, since the router
    must name the node that a request will be computed on."""
    for prefill, _ in setup.pairs if setup.connector == "nixl-push" else ():
        shape = shape_of(prefill, setup.devices_per_node)
        if prefill.dp > shape.ranks_per_node and shape.balancing is Balancing.INTERNAL:
            cause = f"prefill's ranks are on {shape.num_nodes} nodes behind one server."
            yield Finding(prefill.location, cause, "set `data-parallel-hybrid-lb: true` for it.")
