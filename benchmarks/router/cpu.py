"""The router's CPU time beside vllm-router's, on the same fake engines, in alternating runs.

python -m benchmarks.router.cpu [--runs 5] [--seconds 4]
"""

import argparse
import asyncio
import itertools
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

import uvloop

from benchmarks.router import rig
from benchmarks.router.client import Client, chat_request

PEER = "vllm-router"


@dataclass(frozen=True)
class Scenario:
    name: str
    body_bytes: int
    num_chunks: int
    num_connections: int
    target_ratio: float | None = None
    requests_per_s: float | None = None


SCENARIOS = [
    Scenario("1 KB request", 1000, 1, 16, 1.0),
    Scenario("1 KB request, 500 a second", 1000, 1, 16, requests_per_s=500),
    Scenario("400 KB request", 400_000, 1, 8, 0.5),
    Scenario("streamed chunk", 1000, 200, 256, 1.0),
]


async def _drive(
    port: int, scenario: Scenario, requests: list[bytes], seconds: float
) -> list[Client]:
    clients = [await Client.connect(port) for _ in range(scenario.num_connections)]
    began_s, turns = time.monotonic(), itertools.count()

    async def keep_sending(client: Client) -> None:
        while time.monotonic() < began_s + seconds:
            turn = next(turns)
            if scenario.requests_per_s:
                await asyncio.sleep(began_s + turn / scenario.requests_per_s - time.monotonic())
            await client.send(requests[turn % len(requests)])
        client.transport.close()

    await asyncio.gather(*map(keep_sending, clients))
    return clients


def cost_us(
    router: rig.Router,
    engines: rig.Fakes,
    scenario: Scenario,
    requests: list[bytes],
    seconds: float,
) -> float:
    """CPU time for each chunk, which in the scenarios of one chunk is each request."""
    counts, cpu_s = engines.ask(), router.cpu_s()
    clients = uvloop.run(_drive(router.port, scenario, requests, seconds))
    cpu_s, counts = router.cpu_s() - cpu_s, engines.ask() - counts
    num_requests = sum(client.num_requests for client in clients)
    num_chunks = sum(client.num_chunks for client in clients)
    if counts != {"prefills": num_requests, "decodes": num_requests, "chunks": num_chunks}:
        raise RuntimeError(
            f"{num_requests} requests and {num_chunks} chunks, but the engines saw {counts}."
        )
    return cpu_s / num_chunks * 1e6


def compare(
    routers: Mapping[str, rig.Router],
    engines: rig.Fakes,
    scenario: Scenario,
    runs: int,
    seconds: float,
) -> bool:
    """Prints a row for each router, and returns whether the first met the target."""
    requests = [chat_request(scenario.body_bytes, scenario.num_chunks, n) for n in range(16)]
    costs: dict[str, list[float]] = {name: [] for name in routers}
    for router in routers.values():
        cost_us(router, engines, scenario, requests, seconds=0.5)
    for _ in range(runs):
        for name, router in routers.items():
            costs[name].append(cost_us(router, engines, scenario, requests, seconds))
    ratios = {
        name: statistics.median(us) / statistics.median(costs[PEER]) for name, us in costs.items()
    }
    for name, us in costs.items():
        spread = f"{statistics.median(us):.1f} [{min(us):.1f}-{max(us):.1f}]"
        print(f"| {scenario.name} | {name} | {spread} | {ratios[name]:.2f} |", flush=True)
    return scenario.target_ratio is None or next(iter(ratios.values())) <= scenario.target_ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--only", default="", help="Run the scenarios with this in their name.")
    args = parser.parse_args()
    print("| CPU for each | Router | µs: median [min-max] | Ratio |\n|---|---|---|---|")
    with rig.fakes() as engines, rig.kvferry(engines) as ours, rig.vllm_router(engines) as peer:
        routers = {"kvferry": ours, PEER: peer}
        chosen = [scenario for scenario in SCENARIOS if args.only in scenario.name]
        verdicts = [compare(routers, engines, s, args.runs, args.seconds) for s in chosen]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
