"""Goodput beside vllm-router's, on identical simulated engines. docs/placement.md has the method.

python -m benchmarks.goodput [TRACE | agentic]... [--requests 1500] [--wall-speed 8]
"""

import argparse
import functools
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.goodput import peer
from benchmarks.goodput.ceiling import ceiling
from benchmarks.goodput.trial import OURS, Trial, trial
from kvferry.bench import Summary, Targets, Workload, workloads
from kvferry.bench.traces import read_trace
from kvferry_engines.sim.timing import Timing
from tests.support.pools import Shape

TPOT_S = 0.1
MAX_P99_TTFT_S = 60
AGENTIC_CONTEXT_TOKENS = 131_072
# Rates lie on a grid, so that the peer's runs serve both targets.
STEP = 1.05
STRIDE = 4
LOWEST, HIGHEST = -64, 24
_LONE = [(size, Timing().lone_ttft_s(size)) for size in (1, *range(2048, 1 << 18, 2048))]
TARGETS = {"3x": Targets(None, TPOT_S, 3, _LONE), "10s": Targets(10, TPOT_S)}


@dataclass(frozen=True, eq=False)
class Bench:
    shape: Shape
    workload: Workload
    top_rate: float
    wall_speed: float | None

    def rate(self, notch: int) -> float:
        return self.top_rate * STEP**notch

    @functools.cache  # noqa: B019
    def _trial(self, router: str, notch: int, target: str) -> Trial:
        workload = self.workload.at_rate(self.rate(notch))
        return trial(router, self.shape, workload, TARGETS[target], self.wall_speed)

    def play(self, router: str, notch: int, target: str) -> Trial:
        """The peer takes no target."""
        return self._trial(router, notch, target if router == OURS else "3x")

    def summary(self, router: str, notch: int, target: str) -> Summary:
        return self.play(router, notch, target).run.summary(TARGETS[target])

    def served_rate(self, router: str, notch: int, target: str) -> float:
        """A session's turns spread far beyond its start, so their rate is read off the run."""
        if self.workload.num_requests == len(self.workload.sessions):
            return self.rate(notch)
        sent_s = [outcome.sent_s for outcome in self.play(router, notch, target).run.outcomes]
        first, _, last = statistics.quantiles(sent_s, n=4)
        return len(sent_s) / 2 / (last - first)

    def p99_s(self, router: str, notch: int, target: str) -> float:
        spread = self.summary(router, notch, target).ttft_s
        return spread.p99 if spread else float("inf")

    def passes(self, router: str, notch: int, target: str) -> bool:
        summary, p99_s = self.summary(router, notch, target), self.p99_s(router, notch, target)
        print(
            f"{target} {router}: {self.rate(notch):.2f}/s, {summary.good_share:.1%} in target, "
            f"p99 {p99_s:.1f} s, {summary.num_rejected} refused, {summary.num_failed} failed, "
            f"{self.play(router, notch, target).outside_s * 1e3:.0f} ms outside the engines",
            file=sys.stderr,
        )
        return summary.meets_targets and p99_s <= MAX_P99_TTFT_S

    def highest(self, router: str, target: str, start: int) -> int:
        """The highest notch that passes, or LOWEST."""
        low, high, notch, stride = LOWEST, HIGHEST, start, STRIDE
        while high - low > 1:
            low, high = (notch, high) if self.passes(router, notch, target) else (low, notch)
            if low > LOWEST and high < HIGHEST:
                notch = (low + high) // 2
            else:
                notch = min(low + stride, high - 1) if low > LOWEST else max(high - stride, low + 1)
                stride *= 2
        return low


def compare(bench: Bench, target: str, policies: list[str]) -> None:
    ours = bench.highest(OURS, target, -STRIDE)
    best, best_policy = bench.highest(policies[0], target, -2 * STRIDE), policies[0]
    for policy in policies[1:]:
        if bench.passes(policy, best + 1, target):
            best, best_policy = bench.highest(policy, target, best + 1), policy
    default = bench.highest(peer.DEFAULT, target, best + 1) if peer.DEFAULT in policies else None
    hits = bench.play(best_policy, best, target).hit_share
    our_rate = bench.served_rate(OURS, ours, target)
    best_rate = bench.served_rate(best_policy, best, target)
    default_cell = "" if default is None else "fails"
    if default not in (None, LOWEST):
        default_cell = f"{bench.served_rate(peer.DEFAULT, default, target):.2f}"
    cells = [
        *(bench.workload.name, target, f"{bench.top_rate:.2f}"),
        default_cell,
        f"{best_rate:.2f} ({best_policy}{f', {hits:.0%} of lookups hit' if hits else ''})",
        *(f"{our_rate:.2f}", f"{our_rate / best_rate:.2f}", f"{our_rate / bench.top_rate:.0%}"),
        " / ".join(f"{bench.p99_s(router, best, target):.1f}" for router in (OURS, best_policy)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def overload(bench: Bench, target: str) -> None:
    """Offers twice our goodput."""
    peak = bench.highest(OURS, target, -STRIDE)
    within, twice = (bench.summary(OURS, notch, target) for notch in (peak, peak + 15))
    kept = twice.good_share * STEP**15 / within.good_share
    wait = (
        f"{twice.rejection_s.p50:.2f} s, p99 {twice.rejection_s.p99:.2f} s"
        if twice.rejection_s
        else "-"
    )
    late = 1 - twice.good_share - twice.num_rejected / twice.num_requests
    print(
        f"At {bench.rate(peak + 15):.2f}/s under {target}: {kept:.0%} of the peak is in target, "
        f"{late:.1%} are late, and a 429 takes {wait}.",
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
            workload = workloads.agentic(args.requests, AGENTIC_CONTEXT_TOKENS)
        else:
            workload = replace(read_trace(Path(name)).first(args.requests), name=Path(name).name)
        top = ceiling(shape, workload, TPOT_S)
        print(f"A request takes {top.prefill_s:.3f} s of P and {top.decode_s:.3f} s of D.")
        bench = Bench(shape, workload, top.requests_per_s, args.wall_speed)
        for target in args.target or TARGETS:
            compare(bench, target, args.policy or list(peer.POLICIES))
            overload(bench, target)


if __name__ == "__main__":
    main()
