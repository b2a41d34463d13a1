"""Rules about each flag by itself."""

import math
from collections.abc import Iterator
from typing import Any

from kvferry.checks.registry import Stage, rule
from kvferry.findings import Finding, closest, shown, suggest
from kvferry.flags import table
from kvferry.flags.values import Setting, parse_integer
from kvferry.setup.types import Setup

MAX_DEVICES = 16_384

_DERIVED = "it follows from `tp`, `dp`, `pp` and the hardware; remove it."
_MANAGED = {
    "model": "set `model` at the top of the file.",
    "host": "engines listen on their own address; `router.host` is the one that clients use.",
    "uds": "the router reaches engines over TCP; remove it.",
    "grpc": "the router reaches engines over HTTP; remove it.",
    "config": "move its flags under `engine`, where they can be checked.",
    "api-key": "set KVFERRY_API_KEY, which the router checks.",
    "hf-token": "export HF_TOKEN, so that the token stays out of plans and process lists.",
    "device-ids": "set `devices` in the site file.",
    **dict.fromkeys(("ssl-keyfile", "ssl-certfile"), "put TLS on the router."),
    **dict.fromkeys(("headless", "nnodes", "node-rank", "master-addr"), _DERIVED),
    **{f"data-parallel-{n}": _DERIVED for n in ("address", "rank", "start-rank", "size-local")},
}
_MANAGED_ENV = ("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_HOST_IP")


def _flags(setup: Setup) -> Iterator[tuple[str, Setting]]:
    for pool in setup.pools.values():
        yield from ((n, s) for n, s in pool.flags.by_name.items() if s.value is not None)


def _table_is_exact(setup: Setup) -> bool:
    return setup.build.stock and setup.build.vllm == table.VLLM


@rule("flag-name", Stage.VALUES)
def unknown_flags(setup: Setup) -> Iterator[Finding]:
    """A flag is one that vLLM 0.36.0 has. On any other build, an unknown flag is a warning."""
    for name, setting in _flags(setup):
        if name in table.specs() or (setting.is_default and not _table_is_exact(setup)):
            continue
        match = closest(name, table.specs())
        fix = f"did you mean `{match}`?" if match else "see `vllm serve --help=all`."
        if _table_is_exact(setup):
            yield Finding(setting.at, f"vLLM {table.VLLM} has no flag `{name}`.", fix)
        else:
            cause = f"vLLM {table.VLLM} has no flag `{name}`; the build {setup.build.name} may."
            yield Finding(setting.at, cause, f"if it does not, {fix}", "warning")


@rule("flag-value", Stage.VALUES)
def flag_values(setup: Setup) -> Iterator[Finding]:
    """A flag's value has the type that vLLM reads, and is one of its choices."""
    for name, setting in _flags(setup):
        spec, value = table.specs().get(name), setting.value
        if spec is None or not spec.takes_value:
            continue
        if wanted := _wanted(name, spec.kind, value):
            cause = f"`{name}` is {shown(value)}, which is the wrong type or out of range."
            yield Finding(setting.at, cause, f"write {wanted}.")
        elif (
            _table_is_exact(setup)
            and isinstance(value, str)
            and value not in (spec.choices or [value])
        ):
            cause = f"`{name}` is {shown(value)}, which vLLM {table.VLLM} does not know."
            yield Finding(setting.at, cause, suggest(value, spec.choices))


def _wanted(name: str, kind: str, value: Any) -> str | None:
    """What the value should have been, if it is not."""
    if kind == "json":
        return None if isinstance(value, dict) else "a mapping of keys to values"
    if kind == "integer":
        if name == "max-model-len" and value in ("auto", "-1"):
            return None
        is_count = name.endswith(("parallel-size", "port", "block-size")) or name.startswith(
            ("max-model-len", "max-num-seqs", "max-num-batched")
        )
        number = parse_integer(value)
        if number is None or (is_count and number < 1):
            return "a whole number above 0" if is_count else "a whole number"
    if kind == "number":
        is_fraction = name == "gpu-memory-utilization"
        if not math.isfinite(real := _real(value)) or (is_fraction and not 0 < real <= 1):
            return "a fraction such as 0.9" if is_fraction else "a number"
    return "a value, in quotes if it is a word like `on`" if isinstance(value, bool) else None


def _real(value: Any) -> float:
    try:
        return float(value) if isinstance(value, str) else math.nan
    except ValueError:
        return math.nan


@rule("managed", Stage.VALUES)
def managed_settings(setup: Setup) -> Iterator[Finding]:
    """Addresses, ranks, devices and keys are left to the plan."""
    for name, setting in _flags(setup):
        if name in _MANAGED:
            yield Finding(setting.at, f"`{name}` is for kvferry to set.", _MANAGED[name])
    variable = setup.platform.device_variable
    for pool in setup.pools.values():
        for name in _MANAGED_ENV:
            if at := pool.env.set_by_user(name):
                fix = "give the host's `address` or `interface` in the site file."
                yield Finding(at, f"{name} is for kvferry to set.", fix)
        if variable and (at := pool.env.set_by_user(variable)):
            fix = "export it in the shell that runs `kvferry up`; engines then stay within it."
            yield Finding(at, f"{variable} would give every engine the same devices.", fix)


@rule("size", Stage.VALUES)
def size(setup: Setup) -> Iterator[Finding]:
    """A pool has at most 16,384 devices."""
    for pool in setup.pools.values():
        if (needed := pool.replicas * pool.devices_per_replica) > MAX_DEVICES:
            cause = f"{pool.role} needs {needed:,} devices, and the limit is {MAX_DEVICES:,}."
            yield Finding(pool.location, cause, "lower `replicas`, `dp`, `tp` or `pp`.")
