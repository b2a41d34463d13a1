"""Goodput beside vllm-router's, on identical simulated engines. docs/placement.md has the method.

python -m benchmarks.goodput [TRACE | agentic]... [--requests 1500] [--wall-speed 8]
"""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.goodput import peer
from benchmarks.goodput.bench import LOWEST, STRIDE, TARGETS, AgenticBench, Bench
from benchmarks.goodput.trial import OURS
from kvferry.bench.traces import read_trace
from tests.support.pools import Shape

TWICE = 15  # Notches.


def peers_best(bench: Bench, target: str, policies: list[str]) -> tuple[str, int]:
    """A policy is searched only if it beats the best so far at the next load up."""
    best = policies[0], bench.best(policies[0], target, -2 * STRIDE)
    for policy in policies[1:]:
        notch = best[1] + 1
        while bench.load(notch) == bench.load(best[1]):
            notch += 1
        to_beat = bench.rate(*best, target)
        if bench.passes(policy, notch, target) and bench.rate(policy, notch, target) > to_beat:
            best = policy, bench.best(policy, target, notch)
    return best


def compare(bench: Bench, target: str, policies: list[str]) -> None:
    def rate(router: str, notch: int) -> str:
        return "fails" if notch == LOWEST else f"{bench.rate(router, notch, target):.2f}"

    policy, best = peers_best(bench, target, policies)
    default = ""
    if peer.DEFAULT in policies:
        default = rate(peer.DEFAULT, bench.best(peer.DEFAULT, target, best + 1))
    hits = bench.play(policy, best, target).hit_share
    ours = bench.best(OURS, target, -STRIDE)
    our_rate, top = bench.rate(OURS, ours, target), bench.ceiling.requests_per_s
    cells = [
        *(bench.workload.name, target, f"{top:.2f}", default),
        f"{rate(policy, best)} ({policy}{f', {hits:.0%} of lookups hit' if hits else ''})",
        rate(OURS, ours),
        *(f"{our_rate / bench.rate(policy, best, target):.2f}", f"{our_rate / top:.0%}"),
        " / ".join(f"{bench.p99_s(router, best, target):.1f}" for router in (OURS, policy)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def overload(bench: Bench, target: str) -> None:
    """Offers twice our goodput."""
    peak = bench.best(OURS, target, -STRIDE)
    cases = [(OURS, notch, target) for notch in (peak, peak + TWICE)]
    within, good = (bench.summary(*case).good_share * bench.rate(*case) for case in cases)
    twice = bench.summary(*cases[1])
    wait = twice.rejection_s
    late = 1 - twice.good_share - twice.num_rejected / twice.num_requests
    print(
        f"At {bench.rate(*cases[1]):.2f}/s under {target}: {good / within:.0%} of the peak is in "
        f"target, and {late:.1%} are late.",
        f"A 429 takes {wait.p50:.2f} s, p99 {wait.p99:.2f} s." if wait else "",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", help="Mooncake or Azure trace files, or `agentic`")
    parser.add_argument("--requests", type=int, default=1500)
    parser.add_argument("--prefills", type=int, default=8)
    parser.add_argument("--decodes", type=int, default=4)
    parser.add_argument("--target", choices=TARGETS, action="append")
    parser.add_argument("--policy", choices=peer.POLICIES, action="append")
    parser.add_argument("--wall-speed", type=float, help="run on the wall clock, this much faster")
    args = parser.parse_args()
    shape = Shape(args.prefills, args.decodes, flags=("--max-model-len=200000",))
    print("| Workload | TTFT | Ceiling | Peer's default | Peer's best | Ours | Ratio |", end="")
    print(" Of ceiling | p99 TTFT at the peer's best, ours / its |")
    for name in args.workloads:
        if name == "agentic":
            bench: Bench = AgenticBench(shape, args.requests, args.wall_speed)
        else:
            trace = replace(read_trace(Path(name)).first(args.requests), name=Path(name).name)
            bench = Bench(shape, trace, args.wall_speed)
        top = bench.ceiling
        print(f"A request takes {top.prefill_s:.3f} s of P and {top.decode_s:.3f} s of D.")
        for target in args.target or TARGETS:
            compare(bench, target, args.policy or list(peer.POLICIES))
            overload(bench, target)


if __name__ == "__main__":
    main()
