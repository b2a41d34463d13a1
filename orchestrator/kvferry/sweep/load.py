"""Holds a deployment at one concurrency, and measures its steady state."""

from dataclasses import dataclass, replace

import uvloop

from kvferry import bench
from kvferry.bench import BenchError, Endpoint, Targets, Workload, workloads
from kvferry.bench.summary import Run
from kvferry.sweep.options import SweepOptions
from kvferry.sweep.results import Point


@dataclass
class Load:
    endpoint: Endpoint
    options: SweepOptions
    targets: Targets
    trace: Workload | None
    speed: float = 1.0  # Simulated engines run this many times faster than what they stand for.

    def warm_up(self) -> None:
        """Also times the lone prompts that a relative target needs."""
        uvloop.run(bench.run(self.endpoint, self._workload(2).at_concurrency(2)))
        workload = self.trace or self._workload(1)
        timed = uvloop.run(bench.lone_prefill(self.endpoint, workload, self.targets))
        lone = [(tokens, time_s * self.speed) for tokens, time_s in timed.lone_ttft_s]
        self.targets = replace(timed, lone_ttft_s=lone)

    def measure(self, concurrency: int) -> Point:
        workload = self._workload((self.options.rounds + 2) * concurrency)
        run = uvloop.run(bench.run(self.endpoint, workload.at_concurrency(concurrency)))
        for outcome in run.outcomes:
            outcome.sent_s *= self.speed
            outcome.latency_s *= self.speed
            outcome.ttft_s = outcome.ttft_s and outcome.ttft_s * self.speed
        return steady_point(run, concurrency, self.targets)

    def _workload(self, num_requests: int) -> Workload:
        if self.trace is None:
            sizes = self.options.input_tokens, self.options.output_tokens
            return workloads.uniform(num_requests, *sizes)
        if self.trace.num_requests < num_requests:
            raise BenchError(
                f"this point needs {num_requests} requests, and the trace has "
                f"{self.trace.num_requests}; lower `max_concurrency` or `rounds`"
            )
        return self.trace.first(num_requests)


def steady_point(run: Run, concurrency: int, targets: Targets) -> Point:
    """The first round queues behind itself and the last has the engines to itself, so neither
    is timed. A failure counts in any round."""
    whole = run.summary(targets)
    measured = run.outcomes[concurrency:-concurrency]
    steady = replace(run, outcomes=measured).summary(targets)
    window_s = run.outcomes[-concurrency].sent_s - measured[0].sent_s
    scale = steady.duration_s / window_s
    rates = ("requests_per_s", "input_tokens_per_s", "output_tokens_per_s", "good_requests_per_s")
    summary = replace(
        steady,
        duration_s=window_s,
        num_failed=whole.num_failed,
        num_rejected=whole.num_rejected,
        errors=whole.errors,
        **{rate: getattr(steady, rate) * scale for rate in rates},
    )
    is_clean = not (whole.num_failed or whole.num_rejected)
    return Point(concurrency, is_clean and summary.meets_targets, summary)
