"""Witness engines with kvferry's connector, and what to ask of them."""

import os
import random
import time
from pathlib import Path

from kvferry_engines.witness import ZERO_PERCENT_TOKEN, folder
from tests.support import faults
from tests.support.vllm import Spec

KVFERRY = {
    "kv_connector": "KvferryConnector",
    "kv_connector_module_path": "kvferry_connectors.connector",
}
MORI_STAND_IN = Path(__file__).with_name("mori_stand_in")
DCP2 = ("--tensor-parallel-size=2", "--decode-context-parallel-size=2")
DCP2_BY_1 = (*DCP2, "--cp-kv-cache-interleave-size=1")
DCP2_BY_64 = (*DCP2, "--cp-kv-cache-interleave-size=64")
DP2 = ("--data-parallel-size=2", "--enable-expert-parallel")
_random = random.Random(0)


def witness(role, *flags, model="witness-glm", connector=KVFERRY, env=None, **extra_config):
    path = os.pathsep.join([str(Path(__file__).parents[2]), str(MORI_STAND_IN)])
    small = ("--max-model-len=4096", f"--kv-cache-memory-bytes={128 << 20}")
    return Spec(
        str(folder(model)),
        role,
        (*small, *faults.FLAGS, *flags),
        connector | {"kv_connector_extra_config": extra_config},
        faults.ENV | {"PYTHONPATH": path} | (env or {}),
    )


def prompt(num_tokens):
    """Never the same twice, so there are no prefix hits and no lucky stale rows."""
    return _random.choices(range(32, 127), k=num_tokens)


def wrong_percent(reply):
    return max(reply["choices"][0]["token_ids"]) - ZERO_PERCENT_TOKEN


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def wait_until_all_is_free(*engines):
    for engine in engines:
        for gauge in ("vllm:kv_cache_usage_perc", "vllm:kvferry_leases"):
            wait_for(lambda engine=engine, gauge=gauge: engine.metric(gauge) == 0)
        wait_for(lambda engine=engine: not any(faults.call(engine, "staging_in_use")))
