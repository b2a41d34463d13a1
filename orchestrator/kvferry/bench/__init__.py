"""Sends a workload to an OpenAI-compatible server, and sums up what came back."""

from kvferry.bench.client import BenchError, Endpoint
from kvferry.bench.runner import lone_prefill, measure, run
from kvferry.bench.summary import Outcome, Spread, Summary, Targets
from kvferry.bench.workloads import Session, Turn, Workload

__all__ = [
    "BenchError",
    "Endpoint",
    "Outcome",
    "Session",
    "Spread",
    "Summary",
    "Targets",
    "Turn",
    "Workload",
    "lone_prefill",
    "measure",
    "run",
]
