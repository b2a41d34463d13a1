"""What `/metrics` shows. Recording is plain arithmetic; prometheus-client only formats it."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvferry_router.core.fleet import Fleet
from kvferry_router.core.life import ENDINGS, Phase
from kvferry_router.core.verdicts import Answer

_BOUNDS_S = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
Rows = Iterable[tuple[list[str], float]]


class Histogram:
    __slots__ = ("_counts", "_name", "_sum_s", "_text")

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = f"kvferry_{name}_seconds", text
        self._counts = [0] * (len(_BOUNDS_S) + 1)
        self._sum_s = 0.0

    def observe(self, duration_s: float) -> None:
        self._counts[bisect_left(_BOUNDS_S, duration_s)] += 1
        self._sum_s += duration_s

    def family(self) -> Metric:
        bounds = [*map(str, _BOUNDS_S), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._text, buckets, self._sum_s)


class Metrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self.phases = {
            Phase.QUEUE: Histogram("queue", "Wait in the router for a route."),
            Phase.PREFILL: Histogram("prefill", "The prefill leg."),
            Phase.HANDOFF: Histogram("handoff", "From P's reply to D's first chunk."),
            Phase.DECODE: Histogram("decode", "A decode leg that is unstreamed or has no handoff."),
            Phase.STREAM: Histogram("stream", "From a stream's first chunk to its last."),
        }
        self.first_token = Histogram("first_token", "From arrival to a stream's first chunk.")
        self.inter_token = Histogram("inter_token", "Mean time between the chunks of a stream.")
        self.request = Histogram("request", "From arrival to the end of the answer.")
        self.requests: defaultdict[tuple[str, int], int] = defaultdict(int)
        self.handoffs = dict.fromkeys(sorted(ENDINGS), 0)
        self.skipped_prefills: defaultdict[str, int] = defaultdict(int)
        self.retries: defaultdict[str, int] = defaultdict(int)
        self.broken_streams = {"resumed": 0, "failed": 0}
        self.canaries = dict.fromkeys([*Answer, "failed"], 0)
        self.prompt_tokens = self.cached_tokens = self.quarantines = 0
        self.predicted_cached_tokens = self.canary_prefill_s = 0.0
        self.gauges: dict[str, tuple[str, Callable[[], float]]] = {}
        self._fleet = fleet
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for histogram in (*self.phases.values(), self.first_token, self.inter_token, self.request):
            yield histogram.family()
        yield from self._counters()
        yield from self._gauges()

    def _counters(self) -> Iterator[Metric]:
        rows = (([api, str(status)], count) for (api, status), count in self.requests.items())
        yield _family(CounterMetricFamily, "requests", "Requests ended.", ["api", "status"], rows)
        for name, text, label, counts in (
            ("handoffs", "Handoffs, by how they ended.", "outcome", self.handoffs),
            ("skipped_prefills", "Requests that D served alone.", "reason", self.skipped_prefills),
            ("canaries", "Canaries, by their answer.", "outcome", self.canaries),
            ("retries", "Attempts after a failed one.", "cause", self.retries),
            (
                "broken_streams",
                "Streams that broke after their start.",
                "outcome",
                self.broken_streams,
            ),
        ):
            rows = (([str(key)], count) for key, count in counts.items())
            yield _family(CounterMetricFamily, name, text, [label], rows)
        for name, text, total in (
            ("prompt_tokens", "Prompt tokens at P.", self.prompt_tokens),
            ("cached_tokens", "Of those, cache hits.", self.cached_tokens),
            ("predicted_cached_tokens", "The hits expected at P.", self.predicted_cached_tokens),
            ("quarantines", "Pairs taken out for wrong answers.", self.quarantines),
            ("canary_prefill_seconds", "Time that canaries spent at P.", self.canary_prefill_s),
        ):
            yield CounterMetricFamily(f"kvferry_{name}", text, total)

    def _gauges(self) -> Iterator[Metric]:
        for name, (text, read) in self.gauges.items():
            yield GaugeMetricFamily(f"kvferry_{name}", text, read())
        engines = self._fleet.engines.values()
        rows: Rows = (([e.name, e.record.role], e.state == "ready") for e in engines)
        yield _family(
            GaugeMetricFamily, "engine_ready", "1 if in service.", ["engine", "role"], rows
        )
        rows = (([e.name, str(rank.index)], rank.load) for e in engines for rank in e.ranks)
        yield _family(GaugeMetricFamily, "load", "Requests on a DP rank.", ["engine", "rank"], rows)
        for state, text in (("healthy", "1 if in use."), ("quarantined", "1 if it answers wrong.")):
            pairs = self._fleet.pairs.items()
            rows = (([p.name, d.name], pair.state == state) for (p, d), pair in pairs)
            yield _family(GaugeMetricFamily, f"pair_{state}", text, ["prefill", "decode"], rows)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    labels: list[str],
    rows: Rows,
) -> Metric:
    family = kind(f"kvferry_{name}", text, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family
