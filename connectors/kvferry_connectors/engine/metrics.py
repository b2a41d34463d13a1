"""The connector's Prometheus metrics, which vLLM carries to its own /metrics."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvferry_connectors.loader import Load

# Name: (label, help). Every rank adds its own share.
COUNTERS = {
    "bytes": ("kind", "Bytes of cache rows fetched"),
    "seconds": ("kind", "Seconds that loads took, split among kinds by their bytes"),
    "descriptors": ("path", "Descriptors handed to the transport"),
    "checksum_failures": ("kind", "Loads whose rows differed from those that prefill computed"),
    "failed_loads": ("reason", "Loads that failed"),
    "expired_leases": (None, "Prompts that no decode engine fetched in time"),
}
GAUGES = {
    "leases": "Prompts whose blocks prefill keeps for a decode engine",
    "staging_bytes": "Staging memory in use",
}
LOAD_SECONDS = "load_seconds"
BUCKETS_S = [0.0005 * 2**power for power in range(15)]


class Stats(KVConnectorStats):
    """`data` maps "name" or "name:label" to an increment, and LOAD_SECONDS to a list."""

    data: dict[str, Any]

    def add(self, key: str, amount: Any) -> None:
        self.data[key] = self.data[key] + amount if key in self.data else amount

    def add_load(self, load: Load) -> None:
        for kind, count in load.bytes_by_kind.items():
            self.add(f"bytes:{kind}", count)
            self.add(f"seconds:{kind}", load.seconds * count / load.bytes_by_kind.total())
        for path, count in load.descriptors_by_path.items():
            self.add(f"descriptors:{path}", count)
        for kind in load.damaged_kinds:
            self.add(f"checksum_failures:{kind}", 1)
        if load.error is None:
            self.add(LOAD_SECONDS, [load.seconds])

    def take(self) -> "Stats | None":
        data, self.data = self.data, {}
        return Stats(data) if data else None

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        total = Stats(dict(self.data))  # vLLM's loggers share the dictionaries that they are given.
        for key, amount in other.data.items():
            total.add(key, amount)
        return total

    def reduce(self) -> dict[str, float]:
        totals = {k: round(v, 4) for k, v in self.data.items() if k.partition(":")[0] in COUNTERS}
        return totals | {"loads": len(self.data.get(LOAD_SECONDS, ()))} if totals else {}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        labels = self._labelnames
        self._metrics = {
            name: self._counter_cls(
                name=f"vllm:kvferry_{name}",
                documentation=text,
                labelnames=[*labels, label] if label else labels,
            )
            for name, (label, text) in COUNTERS.items()
        }
        for name, text in GAUGES.items():
            self._metrics[name] = self._gauge_cls(
                name=f"vllm:kvferry_{name}",
                documentation=text,
                labelnames=labels,
                multiprocess_mode="sum",
            )
        self._load_seconds = self._histogram_cls(
            name=f"vllm:kvferry_{LOAD_SECONDS}",
            documentation="Seconds from a rank being asked for a load until its rows are checked",
            labelnames=labels,
            buckets=BUCKETS_S,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for key, amount in transfer_stats_data.items():
            name, *label = key.split(":")
            if name == LOAD_SECONDS:
                for seconds in amount:
                    self._load_seconds.labels(*engine).observe(seconds)
            else:
                self._metrics[name].labels(*engine, *label).inc(amount)
