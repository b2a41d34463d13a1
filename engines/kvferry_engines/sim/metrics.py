"""The simulated engine's `/metrics`, under vLLM's names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry_engines.sim.config import Config
from kvferry_engines.sim.rank import Rank

_SOURCES = ("local_compute", "local_cache_hit", "external_kv_transfer")
_GAUGES: dict[str, Callable[[Rank], float]] = {
    "num_requests_running": lambda rank: rank.num_running,
    "num_requests_waiting": lambda rank: rank.num_waiting,
    "kv_cache_usage_perc": lambda rank: rank.pool.num_used_blocks / max(rank.pool.num_blocks, 1),
}
_COUNTERS: dict[str, Callable[[Rank], float]] = {
    "prompt_tokens": lambda rank: sum(rank.counts[source] for source in _SOURCES),
    "generation_tokens": lambda rank: rank.counts["generated"],
    "prefix_cache_hits": lambda rank: rank.counts["local_cache_hit"],
    "external_prefix_cache_hits": lambda rank: rank.counts["external_kv_transfer"],
    "nixl_num_failed_transfers": lambda rank: rank.counts["failed_transfers"],
    "nixl_num_kv_expired_reqs": lambda r: 0 if r.leases is None else r.leases.counts["expired"],
}


@dataclass
class _Ranks(Collector):
    config: Config
    ranks: Sequence[Rank]

    def collect(self) -> Iterator[Metric]:
        names = ["engine", "model_name"]
        labels = {rank: [str(rank.index), self.config.model_names[0]] for rank in self.ranks}
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, read in table.items():
                family = kind(f"vllm:{name}", "Simulated.", labels=names)
                for rank in self.ranks:
                    family.add_metric(labels[rank], read(rank))
                yield family
        by_source = CounterMetricFamily(
            "vllm:prompt_tokens_by_source", "Simulated.", labels=[*names, "source"]
        )
        for rank in self.ranks:
            for source in _SOURCES:
                by_source.add_metric([*labels[rank], source], rank.counts[source])
        yield by_source
        cache: dict[str, object] = {
            "block_size": self.config.block_size,
            "num_gpu_blocks": self.ranks[0].pool.num_blocks,
            "kv_cache_size_tokens": self.config.cache_tokens,
            "enable_prefix_caching": self.config.caches_prefixes,
        }
        if self.config.events and self.config.events.hashes_with_cbor:
            cache["prefix_caching_hash_algo"] = "sha256_cbor"
        info = GaugeMetricFamily("vllm:cache_config_info", "Simulated.", labels=["engine", *cache])
        for rank in self.ranks:
            info.add_metric([str(rank.index), *map(str, cache.values())], 1)
        yield info


def render_metrics(config: Config, ranks: Sequence[Rank]) -> bytes:
    return generate_latest(_Ranks(config, ranks))
