"""Starts the fake engines and the routers under test, on loopback."""

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.support.vllm import free_ports

_START_TIMEOUT_S = 60


@dataclass(frozen=True)
class Fakes:
    prefill_urls: list[str]
    decode_urls: list[str]

    def ask(self, path: str = "/counts") -> Counter[str]:
        return Counter(httpx.get(self.decode_urls[0] + path, trust_env=False, timeout=60).json())


@dataclass(frozen=True)
class Router:
    port: int
    process: psutil.Process

    def cpu_s(self) -> float:
        """User and system time of every thread of the process tree, from the scheduler's clock."""
        tree = [self.process, *self.process.children(recursive=True)]
        files = [file for p in tree for file in Path(f"/proc/{p.pid}/task").glob("*/schedstat")]
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    def rss_mib(self) -> float:
        return float(self.process.memory_info().rss) / (1 << 20)


@contextlib.contextmanager
def _process(argv: Sequence[str], ready_url: str, env: dict[str, str]) -> Iterator[psutil.Process]:
    with subprocess.Popen(
        argv, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _is_up(ready_url):
                if child.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"This did not start: {' '.join(argv)}")
                time.sleep(0.1)
            yield psutil.Process(child.pid)
        finally:
            child.kill()


def _is_up(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


@contextlib.contextmanager
def fakes() -> Iterator[Fakes]:
    first = free_ports(4)
    ports = [f"{first},{first + 1}", f"{first + 2},{first + 3}"]
    urls = [f"http://127.0.0.1:{port}" for port in range(first, first + 4)]
    with _process([sys.executable, "-m", "benchmarks.router.fakes", *ports], urls[3], {}):
        yield Fakes(urls[:2], urls[2:])


@contextlib.contextmanager
def kvferry(engines: Fakes, module: str = "kvferry_router", **options: object) -> Iterator[Router]:
    port = free_ports()
    options |= {
        "port": port,
        "local_prefill": "never",  # The peer hands every request off.
        "prefill": ",".join(engines.prefill_urls),
        "decode": ",".join(engines.decode_urls),
    }
    env = {f"KVFERRY_{name.upper()}": str(value) for name, value in options.items()}
    with _process([sys.executable, "-m", module], f"http://127.0.0.1:{port}/ready", env) as process:
        yield Router(port, process)


@contextlib.contextmanager
def vllm_router(engines: Fakes) -> Iterator[Router]:
    port = free_ports(2)
    argv = [str(Path(sys.executable).with_name("vllm-router")), "--vllm-pd-disaggregation"]
    argv += ["--kv-connector=nixl", "--policy=round_robin", "--log-level=warning"]
    argv += ["--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"]
    argv += ["--prometheus-host=127.0.0.1", f"--prometheus-port={port + 1}"]
    for role, urls in (("--prefill", engines.prefill_urls), ("--decode", engines.decode_urls)):
        argv += [part for url in urls for part in (role, url)]
    with _process(argv, f"http://127.0.0.1:{port}/health", {}) as process:
        yield Router(port, process)
