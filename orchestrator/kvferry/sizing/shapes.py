"""The shapes of a replica that pass `check`, and what each can serve."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvferry import checks
from kvferry.files import editing
from kvferry.files.document import Document
from kvferry.memory.budget import batch_tokens, budget_of, max_sequences
from kvferry.setup.types import Pool, Setup
from kvferry.sizing.capacity import Capacity, Demand, Engine, capacity
from kvferry.sweep.simulation import calibration_of
from kvferry_engines.sim.timing import Timing
from kvferry_router.record import Role

MAX_REPLICA_DEVICES = 64


@dataclass(frozen=True)
class Shape:
    pool: Pool
    keys: dict[str, Any]  # What differs from the file's pool.
    cache_tokens: int | None
    capacity: Capacity
    is_calibrated: bool

    @property
    def devices(self) -> int:
        return self.pool.devices_per_replica


def shapes_of(
    setup: Setup, role: Role, max_devices: int, demand: Demand, measured: Timing | None
) -> list[Shape]:
    found = []
    for keys in _candidates(setup, setup.pools[role], max_devices):
        outcome = checks.check(
            changed(setup.document, {role: keys | {"replicas": 1}}), *_site(setup)
        )
        if outcome.setup and outcome.plan:
            found.append(_shape(outcome.setup, role, keys, demand, measured))
    return found


def changed(source: Document, keys: dict[str, Any]) -> Document:
    return replace(source, root=editing.put(source.root, [], editing.node_of(keys)))


def _site(setup: Setup) -> tuple[Any, ...]:
    return setup.site, setup.site_document


def _candidates(setup: Setup, pool: Pool, max_devices: int) -> Iterator[dict[str, Any]]:
    """The file's own shape first. Without a model of memory, any other would be a guess."""
    if pool.devices_per_replica <= max_devices:
        yield {}
    if setup.hardware.memory_gib is None or pool.pp > 1:
        return
    sizes = [1 << power for power in range(min(max_devices, MAX_REPLICA_DEVICES).bit_length())]
    for devices in sizes:
        for tp in (tp for tp in sizes if tp <= min(devices, setup.devices_per_node or devices)):
            dp = devices // tp
            if (tp, dp) != (pool.tp, pool.dp) and not (dp > 1 and setup.model.is_dense):
                yield {"tp": tp, "dp": dp, "ep": dp > 1} | ({"dcp": tp} if pool.dcp > 1 else {})


def _shape(
    setup: Setup, role: Role, keys: dict[str, Any], demand: Demand, measured: Timing | None
) -> Shape:
    pool = setup.pools[role]
    budget, calibration = budget_of(setup, pool), calibration_of(setup, pool)
    cache_tokens = budget.pool_tokens() if budget else pool.env.integer("KVFERRY_SIM_CACHE_TOKENS")
    engine = Engine(
        role=role,
        timing=measured or calibration.timing,
        dp=pool.dp,
        steps_together=pool.ep,
        batch_tokens=batch_tokens(setup, pool),
        max_sequences=max_sequences(setup, pool),
        cache_tokens=math.inf if cache_tokens is None else cache_tokens,
        num_drafts=pool.num_drafts,
    )
    is_calibrated = not keys if measured else calibration.is_calibrated
    return Shape(pool, keys, cache_tokens, capacity(engine, demand), is_calibrated)
