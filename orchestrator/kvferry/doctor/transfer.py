"""Moves a buffer from a prefill end to a decode end as the connector would, and judges how."""

import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from kvferry.doctor.results import Result
from kvferry.setup.types import Setup

SUBJECT = "transfer"
POLL_S = 0.1
End = Literal["prefill", "decode"]
Address = tuple[str, int]
_WRITERS = ("nixl-push", "moriio", "mooncake")
_SLOW_TRANSPORTS = {"tcp", "self", "cuda_copy", "rocm_copy"}


@dataclass(frozen=True)
class Route:
    """How a connector moves a cache."""

    connector: str
    platform: str
    options: Mapping[str, Any] = field(default_factory=dict)  # The connector's extra config.
    envs: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)  # By end.

    @classmethod
    def of(cls, setup: Setup, envs: Mapping[str, Mapping[str, str | None]]) -> Self:
        assert setup.connector
        options = setup.pools["decode"].transfer_options
        return cls(setup.connector, setup.platform.name, options, envs)

    @property
    def library(self) -> str:
        if self.connector == "kvferry":
            return str(self.options.get("transport", "nixl"))
        return self.connector.partition("-")[0].removesuffix("io")

    @property
    def backend(self) -> str:
        if self.library == "mori":
            return str(self.options.get("mori_backend") or self.options.get("backend") or "rdma")
        return str(self.options.get("nixl_backend") or self.options.get("backends", ["UCX"])[0])

    @property
    def reads(self) -> bool:
        return self.connector not in _WRITERS

    @property
    def asks_for_tcp(self) -> bool:
        """`UCX_TLS` leaves it nothing faster."""
        listed = set((self.environment("decode").get("UCX_TLS") or "all").split(","))
        return "tcp" in listed and listed <= _SLOW_TRANSPORTS

    def environment(self, end: End) -> dict[str, str]:
        merged = {**os.environ, **self.envs.get(end, {})}
        return {name: value for name, value in merged.items() if value is not None}


def examine(
    route: Route, ends: Mapping[End, Address], num_bytes: int, allow_tcp: bool, timeout_s: float
) -> tuple[Result, dict[str, Any]]:
    """Without `ends`, both run here. Also returns what was measured."""
    if route.library == "mooncake":
        return Result(SUBJECT, "skipped", "there is no probe for Mooncake"), {}
    if missing := [n for n in ("torch", route.library) if importlib.util.find_spec(n) is None]:
        fix = "run this where the engines run: in their image, or with the `engine` extra."
        return Result(SUBJECT, "failure", f"{' and '.join(missing)} is not installed", fix), {}
    try:
        outcome = _run(route, ends or _both_here(), num_bytes, timeout_s)
    except ProbeError as error:
        fix = "check that the ends can reach each other, and the variables of the transport."
        return Result(SUBJECT, "failure", str(error), fix), {}
    outcome |= {"direction": "read" if route.reads else "write", "num_bytes": num_bytes}
    return judge(outcome, allow_tcp or route.asks_for_tcp), outcome


def judge(outcome: Mapping[str, Any], allows_tcp: bool) -> Result:
    who = "decode read" if outcome["direction"] == "read" else "prefill wrote"
    detail = (
        f"{who} {outcome['num_bytes'] >> 20} MiB at {outcome['bytes_per_s'] / 1e9:.2f} GB/s "
        f"over {outcome['transport']}"
    )
    if not outcome["is_intact"]:
        return Result(SUBJECT, "failure", f"{detail}, and wrong bytes arrived", "do not serve.")
    if re.search(r"\btcp\b", outcome["transport"]) and not allows_tcp:
        fix = (
            "it fell back to TCP. Between hosts, check RDMA, UCX_NET_DEVICES and UCX_TLS; within "
            "one, that the ends share IPC. If TCP is what you want, pass --allow-tcp."
        )
        return Result(SUBJECT, "failure", detail, fix)
    if outcome["transport"] == "unknown":
        return Result(SUBJECT, "warning", detail, "UCX did not name it, so go by the rate.")
    return Result(SUBJECT, "ok", detail)


class ProbeError(Exception):
    pass


def _both_here() -> dict[End, Address]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"prefill": probe.getsockname(), "decode": probe.getsockname()}


def _run(
    route: Route, ends: Mapping[End, Address], num_bytes: int, timeout_s: float
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        probes = {}
        for end, address in ends.items():
            log = Path(folder, end)
            probes[log] = stack.enter_context(_start(route, end, address, num_bytes, log))
            stack.callback(probes[log].kill)
        deadline = time.monotonic() + timeout_s
        while not all(probe.poll() == 0 for probe in probes.values()):
            if failed := [log for log, probe in probes.items() if probe.poll()]:
                first = min(failed, key=lambda log: log.stat().st_mtime)
                raise ProbeError(f"the {first.name} end failed: {_lines(first)[-1]}")
            if time.monotonic() > deadline:
                raise ProbeError(f"no transfer was complete within {timeout_s:g} s")
            time.sleep(POLL_S)
        return dict(json.loads([line for line in _lines(log) if line.startswith("{")][-1]))


def _start(
    route: Route, end: End, address: Address, num_bytes: int, log: Path
) -> subprocess.Popen[bytes]:
    options = {
        "role": end,
        "host": address[0],
        "port": address[1],
        "library": route.library,
        "backend": route.backend,
        "device": "cuda" if route.platform in ("cuda", "rocm") else "cpu",
        "num-bytes": num_bytes,
        "reads": int(route.reads),
    }
    telling = {"UCX_PROTO_INFO": "y", "UCX_LOG_FILE": f"{log}.ucx"}
    with log.open("wb") as output:
        return subprocess.Popen(
            [
                sys.executable,
                "-m",
                "kvferry.doctor.probe",
                *(f"--{k}={v}" for k, v in options.items()),
            ],
            env=route.environment(end) | telling,
            stdout=output,
            stderr=output,
        )


def _lines(log: Path) -> list[str]:
    return log.read_text(errors="replace").strip().splitlines() or ["it printed nothing"]
