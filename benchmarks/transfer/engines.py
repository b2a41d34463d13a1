"""Times kvferry's connector beside stock NixlConnector, in real vLLM on one GPU.

Usage: python -m benchmarks.transfer.engines [--json FILE]
It needs a GPU of 40 GB or more. docs/connector.md gives the method.
"""

import argparse
import contextlib
import json
import random
import signal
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

from tests.support.slim import EAGER, GRAPHS, slim
from tests.support.vllm import Engine, Spec, running

LENGTHS = (128, 1024, 8192, 32768, 131072)
HEADLINE_TOKENS = 32768
REPEATS = 7
HANDOFFS_PER_S = 4  # Of the headline's length: 131,072 tokens a second into one rank.
TOKEN_BYTES = 78 * 656 + 21 * 132
PAIR_BYTES = 36 * 10**9  # Of GPU memory, for two engines.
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

    def descriptors(self) -> float:
        names = "vllm:kvferry_descriptors_total", "vllm:nixl_num_descriptors_sum"
        return sum(map(self.decode.metric, names))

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
    max_tokens = max(LENGTHS) + 64
    prefill, decode = ((max_tokens, (max_tokens + n) * TOKEN_BYTES) for n in (28_000, 4000))
    return [
        slim("slim-glm", "prefill", config, *prefill, EAGER, env),
        slim("slim-glm", "decode", config, *decode, (*GRAPHS, "--no-enable-prefix-caching"), env),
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

    def timed_loads(state: str) -> Iterator[Row]:
        for length in LENGTHS:
            before, loads, ttfts = pair.descriptors(), [], []
            for params, first_s in tickets[state, length]:
                params["fresh_pool"] = pool == "fresh"
                load_s, second_s = pair.load(prompt[:length], params)
                loads.append(load_s)
                ttfts.append(first_s + second_s)
            yield {"connector": pair.name, "pool": pool, "prefill": state, "tokens": length} | {
                "load_ms": round(statistics.median(loads) * 1e3, 2),
                "ttft_ms": round(statistics.median(ttfts) * 1e3, 1),
                "descriptors": round((pair.descriptors() - before) / REPEATS),
                "loads_ms": [round(seconds * 1e3, 2) for seconds in loads],
            }

    # Taken beforehand, the tickets keep the prompt's blocks from prefill's other work.
    tickets = {
        (state, length): [pair.ticket(prompt[:length]) for _ in range(REPEATS)]
        for state in ("idle", "busy")
        for length in LENGTHS
    }
    yield from timed_loads("idle")
    with meanwhile(prefill_something, 2):
        while not pair.prefill.metric("vllm:num_requests_running"):
            time.sleep(0.02)
        yield from timed_loads("busy")


def churn(pair: Pair) -> None:
    """Overlapping requests of mixed length scatter decode's list of free blocks."""
    rng = random.Random(0)
    work = [(random_prompt(rng.randint(64, 1000), n), rng.randint(1, 40)) for n in range(200)]
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda job: pair.decode.complete(*job, ignore_eos=True), work))


def decode_steps(pair: Pair, prompt: list[int]) -> Row:
    """Decode's mean step for 16 streams: alone, then while it takes handoffs at a fixed rate."""

    def step_ms(num_steps: int) -> float:
        name = "vllm:inter_token_latency_seconds"
        before = [pair.decode.metric(f"{name}_{part}") for part in ("sum", "count")]
        batch = [random_prompt(32, stream) for stream in range(16)]
        pair.decode.complete(batch, num_steps, ignore_eos=True, return_token_ids=False)
        after = [pair.decode.metric(f"{name}_{part}") for part in ("sum", "count")]
        return round(1e3 * (after[0] - before[0]) / (after[1] - before[1]), 2)

    def hand_off() -> None:
        due = time.perf_counter() + 1 / HANDOFFS_PER_S
        pair.load(prompt, tickets.pop())
        time.sleep(max(due - time.perf_counter(), 0))

    num_steps = round(2000 / step_ms(20))  # Two seconds' worth.
    alone, loaded, rates, tickets = [], [], [], list[Row]()
    for _ in range(3):
        while len(tickets) < 6 * HANDOFFS_PER_S:  # So that prefill stays off the shared GPU.
            tickets.append(pair.ticket(prompt)[0])
        alone.append(step_ms(num_steps))
        began = time.perf_counter()
        with meanwhile(hand_off, 1) as ends:
            loaded.append(step_ms(num_steps))
        rates.append(round(len(ends) / (ends[-1] - began), 1))
    return {"connector": pair.name, "step_ms": alone, "loaded_ms": loaded, "handoffs_per_s": rates}


def cold_ttft(pair: Pair) -> Row:
    """Both legs, for a prompt that neither side has seen."""
    times = []
    for seed in range(3):
        params, first_s = pair.ticket(prompt := random_prompt(HEADLINE_TOKENS, seed))
        times.append(first_s + pair.load(prompt, params)[1])
    return {"connector": pair.name, "cold_ttft_ms": round(statistics.median(times) * 1e3)}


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
    yield from map(cold_ttft, pairs)


def run(folder: str) -> Iterator[Row]:
    """Engines take a minute to start, so as many pairs as fit start together."""
    gpu = torch.cuda.get_device_properties()
    yield {"gpu": gpu.name, "plain_copy_ms": device_copy_ms(HEADLINE_TOKENS * TOKEN_BYTES)}
    torch.cuda.empty_cache()
    waiting, together = list(CONNECTORS), max(gpu.total_memory // PAIR_BYTES, 1)
    while names := waiting[:together]:
        del waiting[:together]
        with running(*(spec for name in names for spec in specs(name, folder))) as engines:
            yield from measure(list(map(Pair, names, engines[::2], engines[1::2])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the rows here, one a line")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engines are stopped.
    with (
        tempfile.TemporaryDirectory() as folder,
        (arguments.json or Path(folder, "rows")).open("w") as output,
    ):
        for row in run(folder):
            print(json.dumps(row), file=output, flush=True)
            print(*(f"{k}={v}" for k, v in row.items() if k != "loads_ms"), flush=True)


if __name__ == "__main__":
    main()
