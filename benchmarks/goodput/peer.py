"""vllm-router, in each of its policies."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx

from tests.support.pools import Pools
from tests.support.vllm import HOST, free_ports

DEFAULT = "cache_aware"
_KV_AWARE = ["--policy=kv_aware"]
_BYPASS = [*_KV_AWARE, "--pd-bypass-policy=short_suffix"]
_AFFINITY = "--kv-aware-session-affinity-ttl-secs=3600"
_BUSY = ["--pd-bypass-policy=short_suffix_or_busy_prefill", "--pd-bypass-p-busy-ratio=1.0"]
# The likely winners come first, so that the others need only one run to be ruled out.
POLICIES = {
    "kv_aware + bypass": _BYPASS,
    "kv_aware": _KV_AWARE,
    "kv_aware + bypass to 16K + affinity": [*_BYPASS, "--pd-bypass-d-max-tokens=16384", _AFFINITY],
    "kv_aware + bypass when busy": [*_KV_AWARE, *_BUSY],
    "kv_aware on P, least_load on D": ["--prefill-policy=kv_aware", "--decode-policy=least_load"],
    "cache_aware, tight balance": ["--cache-threshold=0.5", "--balance-abs-threshold=2"],
    "least_load + hard affinity": ["--policy=least_load", "--session-affinity=hard"],
    **{
        name: [f"--policy={name}"]
        for name in (
            "least_load",
            "sticky_least_loaded",
            "power_of_two",
            "consistent_hash",
            "round_robin",
            "random",
        )
    },
    DEFAULT: [],
}


class Peer:
    def __init__(self, port: int, pid: int) -> None:
        self.url, self.pid = f"http://{HOST}:{port}", pid
        self._metrics_url = f"http://{HOST}:{port + 1}/metrics"

    def hit_share(self) -> float | None:
        """Of its lookups in the KV index. This blocks, so that virtual time stands still."""
        page = httpx.get(self._metrics_url, trust_env=False, timeout=60).text
        lines = re.findall(r"(?m)^vllm_router_kv_placement_lookups_total\{(.*)\} (\S+)$", page)
        total = sum(float(count) for _, count in lines)
        hits = sum(float(count) for labels, count in lines if 'result="hit"' in labels)
        return hits / total if total else None


def uses_events(policy: str) -> bool:
    return "kv_aware" in policy


@contextlib.contextmanager
def started(pools: Pools, policy: str) -> Iterator[Peer]:
    port = free_ports(2)
    argv = [str(Path(sys.executable).with_name("vllm-router")), "--vllm-pd-disaggregation"]
    argv += [f"--host={HOST}", f"--port={port}", "--worker-startup-check-interval=1"]
    argv += [f"--prometheus-host={HOST}", f"--prometheus-port={port + 1}", "--log-level=warning"]
    argv += [
        part for role, urls in pools.urls.items() for url in urls for part in (f"--{role}", url)
    ]
    env = os.environ | {"TOKIO_WORKER_THREADS": "1"}
    with subprocess.Popen([*argv, *POLICIES[policy]], env=env, stdout=subprocess.DEVNULL) as child:
        try:
            yield Peer(port, child.pid)
        finally:
            child.kill()
