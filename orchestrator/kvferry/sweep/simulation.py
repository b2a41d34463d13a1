"""The same shape on simulated engines, with the timing and the cache of the real ones."""

from dataclasses import replace
from typing import Any

from kvferry.files import editing
from kvferry.files.document import Document
from kvferry.memory.budget import (
    batch_tokens,
    budget_of,
    context_tokens,
    max_sequences,
)
from kvferry.setup.types import Pool, Setup
from kvferry_engines.sim.calibration import Calibration, calibrate

_ROUTER_DURATIONS = ("ttft_slo", "tpot_slo")
# One event for many tokens and one hash for many, or the simulation could not keep its pace.
_CHEAP_FLAGS = {"stream-interval": 32, "block-size": 256}


def calibration_of(setup: Setup, pool: Pool) -> Calibration:
    hardware = pool.env.get("KVFERRY_SIM_HARDWARE", setup.hardware.name)
    return calibrate(setup.model.name, hardware, pool.devices_per_rank, pool.num_drafts)


def describe(setup: Setup) -> str:
    found = [calibration_of(setup, pool) for pool in setup.pools.values()]
    doubt = "" if all(each.is_calibrated for each in found) else ", uncalibrated for this one"
    return f"the timing of {found[-1].source}{doubt}"


def simulated(setup: Setup, speed: float) -> Document:
    router = setup.topology.router
    kept = router.model_dump(include={"local_prefill", *_ROUTER_DURATIONS}, exclude_unset=True)
    for key in _ROUTER_DURATIONS:
        if isinstance(kept.get(key), float):
            kept[key] /= speed
    topology = {
        "name": setup.name,
        "model": setup.model.name,
        "hardware": "sim",
        "router": kept,
        **({"connector": setup.connector} if setup.connector else {}),
        **{str(role): _pool(setup, pool, speed) for role, pool in setup.pools.items()},
    }
    return replace(setup.document, root=editing.node_of(topology))


def _pool(setup: Setup, pool: Pool, speed: float) -> dict[str, Any]:
    budget = budget_of(setup, pool)
    flags = {
        "max-num-batched-tokens": batch_tokens(setup, pool),
        "max-num-seqs": max_sequences(setup, pool),
        "max-model-len": context_tokens(setup, pool),
        "speculative-config": pool.speculation or None,
        "enable-prefix-caching": pool.flags.get("enable-prefix-caching"),
    }
    env = {
        "KVFERRY_SIM_HARDWARE": pool.env.get("KVFERRY_SIM_HARDWARE", setup.hardware.name),
        "KVFERRY_SIM_SPEED": speed,
        "KVFERRY_SIM_CACHE_TOKENS": budget and budget.pool_tokens(),
    }
    return {
        "replicas": pool.replicas,
        "tp": pool.tp,
        "dp": pool.dp,
        "ep": pool.ep,
        "engine": _CHEAP_FLAGS | {key: value for key, value in flags.items() if value is not None},
        "env": {key: value for key, value in env.items() if value},
    }
