"""Times kvferry's connector beside stock NixlConnector, in real vLLM on one GPU.

Usage: python -m benchmarks.transfer.engines [--json FILE]
Six engines share the GPU, which needs about 90 GB. docs/connector.md gives the method.
"""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tests.support.slim import slim
from tests.support.vllm import Engine, Spec, running

LENGTHS = (128, 1024, 8192, 32768, 131072)
HEADLINE_TOKENS = 32768
REPEATS = 7
TOKEN_BYTES = 78 * 656 + 21 * 132
STOCK_ENV = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
CONNECTORS = {
    "kvferry": ("KvferryConnector", {}),
    "nixl": ("NixlConnector", STOCK_ENV),
    "nixl-blhnc": ("NixlConnector", STOCK_ENV | {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}),
}
Row = dict[str, Any]


def random_prompt(num_tokens: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(10, 250), k=num_tokens)


@dataclass
class Pair:
    name: str
    prefill: Engine
    decode: Engine

    def load(self, prompt: list[int], params: Row) -> tuple[float, float]:
        """Seconds for the load, and for the whole decode leg up to its first token."""
        record = Path(self.decode.spec.env["LAST_LOAD_FILE"])
        record.unlink(missing_ok=True)
        began = time.perf_counter()
        self.decode.complete(prompt, kv_transfer_params=params, return_token_ids=False)
        return float(record.read_text()), time.perf_counter() - began

    def ticket(self, prompt: list[int]) -> tuple[Row, float]:
        began = time.perf_counter()
        return self.prefill.prefill(prompt, return_token_ids=False), time.perf_counter() - began


def specs(name: str, folder: str) -> list[Spec]:
    """Prefill caches prefixes, so a prompt is computed once; decode must load it every time."""
    connector, env = CONNECTORS[name]
    config = {
        "kv_connector": connector,
        "kv_connector_module_path": "benchmarks.transfer.timed",
        "kv_connector_extra_config": {"kv_lease_duration": 300},
    }
    env = env | {"LAST_LOAD_FILE": f"{folder}/{name}"}
    sizes = max(LENGTHS) + 64, 9 * 10**9
    return [
        slim("slim-glm", "prefill", config, *sizes, env=env),
        slim("slim-glm", "decode", config, *sizes, ("--no-enable-prefix-caching",), env),
    ]


@contextlib.contextmanager
def meanwhile(work: Callable[[], object], threads: int) -> Iterator[list[float]]:
    """Repeats `work` in the background, and lists when each turn ended."""
    stop, ends = threading.Event(), list[float]()

    def repeat() -> None:
        while not stop.is_set():
            work()
            ends.append(time.perf_counter())

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield ends
        finally:
            stop.set()
        for future in futures:
            future.result()


def sweep(pair: Pair, pool: str, prompt: list[int]) -> Iterator[Row]:
    def prefill_something() -> None:
        pair.prefill.complete(random_prompt(8192, random.random()), return_token_ids=False)

    turns = [(n, pair.ticket(prompt[:n])) for n in LENGTHS for _ in range(REPEATS)]
    for state in ("idle", "busy"):
        # Taken beforehand, these keep the prompt's blocks from prefill's other work.
        later = [(n, pair.ticket(prompt[:n])) for n, _ in turns] if state == "idle" else []
        with meanwhile(prefill_something, 2) if state == "busy" else contextlib.nullcontext():
            while state == "busy" and not pair.prefill.metric("vllm:num_requests_running"):
                time.sleep(0.02)
            times = [(n, leg_s, *pair.load(prompt[:n], params)) for n, (params, leg_s) in turns]
        for length in LENGTHS:
            loads = [load_s for n, _, load_s, _ in times if n == length]
            ttfts = [first_s + second_s for n, first_s, _, second_s in times if n == length]
            yield {"connector": pair.name, "pool": pool, "prefill": state, "tokens": length} | {
                "load_ms": round(statistics.median(loads) * 1e3, 2),
                "ttft_ms": round(statistics.median(ttfts) * 1e3, 1),
                "loads_ms": [round(seconds * 1e3, 2) for seconds in loads],
            }
        turns = later


def churn(pair: Pair) -> None:
    """Overlapping requests of mixed length scatter decode's list of free blocks."""
    rng = random.Random(0)
    work = [(random_prompt(rng.randint(64, 1000), n), rng.randint(1, 40)) for n in range(200)]
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda job: pair.decode.complete(*job, ignore_eos=True), work))


def decode_steps(pair: Pair, prompt: list[int]) -> Row:
    """Decode's time per step for 16 streams, alone and under one handoff after another."""

    def step_ms() -> float:
        name = "vllm:inter_token_latency_seconds"
        before = [pair.decode.metric(f"{name}_{part}") for part in ("sum", "count")]
        batch = [random_prompt(32, stream) for stream in range(16)]
        pair.decode.complete(batch, 40, ignore_eos=True)
        after = [pair.decode.metric(f"{name}_{part}") for part in ("sum", "count")]
        return round(1e3 * (after[0] - before[0]) / (after[1] - before[1]), 2)

    step_ms()
    alone, loaded, rates = [], [], []
    for _ in range(3):
        alone.append(step_ms())
        began = time.perf_counter()
        with meanwhile(lambda: pair.load(prompt, pair.ticket(prompt)[0]), 1) as ends:
            loaded.append(step_ms())
        rates.append(round(len(ends) / (ends[-1] - began), 1))
    return {"connector": pair.name, "step_ms": alone, "loaded_ms": loaded, "handoffs_per_s": rates}


def device_copy_ms(num_bytes: int) -> float:
    source = torch.empty(num_bytes, dtype=torch.uint8, device="cuda").random_()
    target, times = torch.empty_like(source), []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return round(statistics.median(times) * 1e3, 3)


def measure(pairs: list[Pair]) -> Iterator[Row]:
    prompt = random_prompt(max(LENGTHS), "prompt")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda pair: pair.prefill.complete(prompt), pairs))
        for pair in pairs:
            yield from sweep(pair, "fresh", prompt)
        list(threads.map(churn, pairs))
    for pair in pairs:
        yield from sweep(pair, "churned", prompt)
    for pair in pairs:
        yield decode_steps(pair, prompt[:HEADLINE_TOKENS])
    for pair in pairs:
        cold = random_prompt(HEADLINE_TOKENS, "cold")
        params, first_s = pair.ticket(cold)
        ttft_s = first_s + pair.load(cold, params)[1]
        yield {"connector": pair.name, "cold_ttft_ms": round(ttft_s * 1e3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the rows here, one a line")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        output = stack.enter_context((arguments.json or Path(folder, "rows")).open("w"))
        every = [spec for name in CONNECTORS for spec in specs(name, folder)]
        engines = stack.enter_context(running(*every))
        copy_ms = device_copy_ms(HEADLINE_TOKENS * TOKEN_BYTES)
        print(f"{torch.cuda.get_device_name()}: a plain copy of {HEADLINE_TOKENS} tokens takes")
        print(f"{copy_ms} ms")
        for row in measure(list(map(Pair, CONNECTORS, engines[::2], engines[1::2]))):
            print(json.dumps(row), file=output, flush=True)
            print(*(f"{k}={v}" for k, v in row.items() if k != "loads_ms"), flush=True)


if __name__ == "__main__":
    main()
