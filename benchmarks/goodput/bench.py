"""Finds the highest load at which a router meets the targets."""

import sys
from dataclasses import replace

from benchmarks.goodput.ceiling import ceiling
from benchmarks.goodput.trial import OURS, Trial, trial
from kvferry.bench import Session, Summary, Targets, Workload, workloads
from kvferry_engines.sim.timing import Timing
from tests.support.pools import Shape

TPOT_S = 0.1
MAX_P99_TTFT_S = 60
AGENTIC_CONTEXT_TOKENS = 131_072
# Loads lie on a grid of notches, so that the peer's runs serve both targets.
STEP = 1.05
STRIDE = 4
LOWEST, HIGHEST = -64, 24
# Shares of a closed loop's time: its sessions join during the first, and the second is not scored.
RAMP, WARM_UP = 0.2, 0.25
_LONE = [(size, Timing().lone_ttft_s(size)) for size in (1, *range(2048, 1 << 18, 2048))]
TARGETS = {"3x": Targets(None, TPOT_S, 3, _LONE), "10s": Targets(10, TPOT_S)}


class Bench:
    """An open loop. At notch 0, requests arrive at the pool's ceiling."""

    def __init__(self, shape: Shape, workload: Workload, wall_speed: float | None) -> None:
        self.shape, self.workload, self.wall_speed = shape, workload, wall_speed
        self.ceiling = ceiling(shape, workload, TPOT_S)
        self._trials: dict[tuple[str, float, str | None], Trial] = {}

    def load(self, notch: int) -> float:
        return self.ceiling.requests_per_s * STEP**notch

    def rate(self, router: str, notch: int, target: str) -> float:
        return self.load(notch)

    def run(self, router: str, load: float, targets: Targets) -> Trial:
        return trial(router, self.shape, self.workload.at_rate(load), targets, self.wall_speed)

    def play(self, router: str, notch: int, target: str) -> Trial:
        key = router, self.load(notch), target if router == OURS else None  # The peer takes none.
        if key not in self._trials:
            self._trials[key] = self.run(router, self.load(notch), TARGETS[target])
        return self._trials[key]

    def summary(self, router: str, notch: int, target: str) -> Summary:
        return self.play(router, notch, target).run.summary(TARGETS[target])

    def p99_s(self, router: str, notch: int, target: str) -> float:
        spread = self.summary(router, notch, target).ttft_s
        return spread.p99 if spread else float("inf")

    def passes(self, router: str, notch: int, target: str) -> bool:
        case = router, notch, target
        summary = self.summary(*case)
        print(
            f"{target} {router}: notch {notch}, {self.rate(*case):.2f}/s, "
            f"{summary.good_share:.1%} in target, p99 {self.p99_s(*case):.1f} s, "
            f"{summary.num_rejected} refused, {summary.num_failed} failed, "
            f"{self.play(*case).outside_s * 1e3:.0f} ms outside the engines",
            file=sys.stderr,
        )
        return summary.meets_targets and self.p99_s(*case) <= MAX_P99_TTFT_S

    def best(self, router: str, target: str, start: int) -> int:
        """The notch with the highest rate that passes, or LOWEST."""
        low, high, notch, stride, passed = LOWEST, HIGHEST, start, STRIDE, []
        while high - low > 1:
            if self.passes(router, notch, target):
                passed.append(low := notch)
            else:
                high = notch
            if low > LOWEST and high < HIGHEST:
                notch = (low + high) // 2
            else:
                notch = min(low + stride, high - 1) if low > LOWEST else max(high - stride, low + 1)
                stride *= 2
        return max(passed, key=lambda notch: self.rate(router, notch, target), default=LOWEST)


class AgenticBench(Bench):
    """A closed loop, since a turn waits for the answer before it. The load is the live sessions."""

    def __init__(self, shape: Shape, num_requests: int, wall_speed: float | None) -> None:
        super().__init__(shape, workloads.agentic(num_requests, AGENTIC_CONTEXT_TOKENS), wall_speed)
        # The same sessions and more, so that no trial runs out.
        self.workload = workloads.agentic(8 * num_requests, AGENTIC_CONTEXT_TOKENS)
        self.duration_s = num_requests / self.ceiling.requests_per_s

    def load(self, notch: int) -> float:
        return max(round(self.ceiling.num_sessions * STEP**notch), 1)

    def rate(self, router: str, notch: int, target: str) -> float:
        return self.summary(router, notch, target).num_requests / (1 - WARM_UP) / self.duration_s

    def run(self, router: str, load: float, targets: Targets) -> Trial:
        sessions = list(self.workload.sessions)
        for index, session in enumerate(sessions[: int(load)]):
            first = replace(session.turns[0], pause_s=index / load * RAMP * self.duration_s)
            sessions[index] = Session(0.0, [first, *session.turns[1:]])
        workload = Workload(self.workload.name, sessions, int(load))
        whole = trial(router, self.shape, workload, targets, self.wall_speed, self.duration_s)
        scored = [o for o in whole.run.outcomes if o.sent_s >= WARM_UP * self.duration_s]
        return replace(whole, run=replace(whole.run, outcomes=scored))
