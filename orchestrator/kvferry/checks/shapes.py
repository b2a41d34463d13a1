"""Rules about how a pool is cut into ranks and laid on nodes."""

from collections.abc import Iterator

from kvferry.checks.registry import rule
from kvferry.findings import Finding
from kvferry.planning.shape import Balancing, DoesNotDivide, shape_of
from kvferry.setup.types import Setup


@rule("dp-ranks")
def ranks_lie_evenly(setup: Setup) -> Iterator[Finding]:
    """A replica's ranks divide evenly among its nodes, under one load-balancing mode."""
    for pool in setup.pools.values():
        modes = [mode.value for mode in Balancing if mode.value and pool.flags.get(mode.value)]
        if len(modes) > 1:
            cause = f"{pool.role} asks for both `{modes[0]}` and `{modes[1]}`."
            yield Finding(pool.at(*modes), cause, "keep one of the two.")
        try:
            shape = shape_of(pool, setup.devices_per_node)
        except DoesNotDivide as error:
            at = pool.at("data-parallel-size", "tensor-parallel-size")
            fix = f"choose `tp`, `pp` and `dp` to suit nodes of {setup.devices_per_node} devices."
            yield Finding(at, f"in {pool.role}, {error}.", fix)
            continue
        if shape.balancing.value and shape.nodes_per_rank > 1:
            cause = f"`{modes[0]}` is not supported when a rank spans {shape.nodes_per_rank} nodes."
            yield Finding(pool.at(*modes), cause, "remove it.")
        elif shape.balancing is Balancing.MULTI_PORT and shape.ranks_per_node < 2:
            cause = f"`{modes[0]}` needs two ranks on a node, and {pool.role} has one."
            yield Finding(pool.at(*modes), cause, "use `data-parallel-external-lb`.")
