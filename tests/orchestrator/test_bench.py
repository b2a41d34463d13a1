import gzip
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry import bench
from kvferry.bench import BenchError, Endpoint, Targets, workloads
from kvferry.bench.search import highest_rate
from kvferry.bench.traces import read_trace
from kvferry_engines.sim.timing import Timing
from tests.support import pools, simulated, virtual_time
from tests.support.browser import MARKUP, check_report
from tests.support.cli import kvferry

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46,374,44\n"
AZURE += "2023-11-16 18:15:48.5,396,109\n"


def played(workload, duration_s=math.inf, **router):
    async def main(_):
        shape = pools.Shape(1, 1)
        async with pools.engines(shape) as engines, pools.router(engines, **router) as (_, url):
            endpoint = Endpoint(url, None, "m", "token-ids")
            return await bench.run(endpoint, workload, duration_s=duration_s)

    return virtual_time.run(main)


def test_the_figures_are_those_of_the_engines_clock():
    workload = workloads.uniform(4, 8192, 257).at_concurrency(1)
    summary = played(workload, local_prefill="never").summary(Targets())
    assert (summary.num_requests, summary.num_failed) == (4, 0)
    assert summary.ttft_s.mean == pytest.approx(Timing().lone_ttft_s(8192), rel=0.02)
    assert summary.tpot_s.mean == pytest.approx(Timing().tpot_s(1, 8192), rel=0.02)


def test_a_timed_run_sends_nothing_after_its_end_and_awaits_the_rest():
    outcomes = played(workloads.uniform(50, 8192, 257).at_concurrency(1), 20).outcomes
    last = outcomes[-1]
    assert last.sent_s < 20 < last.sent_s + last.latency_s
    assert {o.num_output_tokens for o in outcomes} == {257}


def test_an_open_loop_keeps_its_schedule_and_a_refusal_is_a_miss():
    workload = workloads.uniform(200, 8192, 2).at_rate(4)
    run = played(workload, ttft_slo="4s")
    starts_s = [session.start_s for session in workload.sessions]
    assert [o.sent_s for o in run.outcomes] == pytest.approx(starts_s, abs=0.02)
    summary = run.summary(Targets(ttft_s=1000))
    assert summary.num_rejected > 0 == summary.num_failed
    assert summary.good_share == pytest.approx(1 - summary.num_rejected / 200)


def test_a_traces_shared_blocks_become_cache_hits(tmp_path):
    rows = [(0, [1, 2, 3]), (5000, [1, 2, 4]), (9000, [5, 6, 7])]
    lines = (
        json.dumps({"timestamp": at, "input_length": 1536, "output_length": 2, "hash_ids": ids})
        for at, ids in rows
    )
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    run = played(read_trace(tmp_path / "t.jsonl"), local_prefill="never")
    assert [o.num_cached_tokens or 0 for o in run.outcomes] == [0, 1024, 0]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.csv", AZURE.encode()),
        ("t.CSV", AZURE.replace("\n", "\r\n\r\n").replace(",", ", ").encode("utf-8-sig")),
        ("t.csv", (AZURE.lower() + ",,\n").replace(",", ";").encode()),
        ("t.csv.gz", gzip.compress(AZURE.encode())),
    ],
    ids=["clean", "as saved", "from a spreadsheet", "compressed"],
)
def test_an_azure_trace_is_read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    sessions = read_trace(tmp_path / name).sessions
    found = [(s.start_s, s.turns[0].num_input_tokens) for s in sessions]
    assert found == [(0, 374), (2.5, 396)]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("t.csv", AZURE.replace("396", "many"), "t.csv:3"),
        ("t.csv", "a,b\n", "lacks TIMESTAMP"),
        ("t.jsonl", '{"timestamp": 0}', "input_length"),
        ("t.jsonl", "\n", "no request"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(BenchError, match=said):
        read_trace(tmp_path / name)


def test_agentic_sessions_have_the_published_shape():
    turns = [turn for session in workloads.agentic(20_000).sessions for turn in session.turns]
    inputs = statistics.quantiles((turn.num_input_tokens for turn in turns), n=10)
    outputs = statistics.quantiles((turn.num_output_tokens for turn in turns), n=10)
    found = inputs[4], inputs[8], outputs[4], outputs[8]
    assert found == pytest.approx((88_000, 272_000, 413, 2200), rel=0.15)


@settings(derandomize=True)
@given(st.floats(0.1, 10))
def test_the_search_ends_just_below_the_highest_rate_that_passes(limit):
    assert limit / 1.041 <= highest_rate(lambda rate: rate <= limit, 1.0) <= limit


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    topology = simulated.SPLIT | {"engine": {"served-model-name": MARKUP}}
    topology |= {"router": {"canary_interval": 0, "local_prefill": "never"}}
    with simulated.serving(tmp_path_factory.mktemp("bench"), topology) as url:
        yield url


def test_the_command_judges_its_targets_and_writes_a_report(url, tmp_path):
    load = "--requests=4", "--input-tokens=64", "--output-tokens=8", "--out", tmp_path
    assert kvferry("bench", url, *load, "--tpot-slo=1ms").returncode == 1
    done = kvferry("bench", url, *load, "--tpot-slo=10s")
    assert done.returncode == 0 and "TTFT" in done.stdout and "4 of 4 done" in done.stderr
    assert len(json.loads((tmp_path / "bench.json").read_text())["requests"]) == 4
    check_report(tmp_path / "bench.html", MARKUP, "TTFT")


def test_the_gates_report_opens(url, tmp_path):
    done = kvferry("gate", url, "--lengths=500,1k", "--seeds=1", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    check_report(tmp_path / "gate.html", MARKUP, "pass")


@pytest.mark.exhaustive
def test_vllms_own_load_generator_agrees(tmp_path):
    topology = simulated.SPLIT | {"router": {"canary_interval": 0, "local_prefill": "never"}}
    with simulated.serving(tmp_path, topology) as url:
        theirs = [Path(sys.executable).with_name("vllm"), "bench", "serve", f"--base-url={url}"]
        theirs += [
            f"--model={topology['model']}",
            f"--tokenizer={TOKENIZER}",
        ]
        theirs += ["--dataset-name=random", "--random-input-len=1024", "--random-output-len=128"]
        theirs += ["--num-prompts=8", "--max-concurrency=1", "--ignore-eos", "--save-result"]
        subprocess.run([*theirs, "--result-filename=v.json"], cwd=tmp_path, check=True)
        result = json.loads((tmp_path / "v.json").read_text())
        size = f"--input-tokens={result['total_input_tokens'] // 8}"
        ours = "--requests=8", "--concurrency=1", "--out", tmp_path, "--json"
        summary = json.loads(kvferry("bench", url, size, *ours).stdout)
    print(result["median_ttft_ms"], result["median_tpot_ms"], summary["ttft_s"], summary["tpot_s"])
    assert summary["ttft_s"]["p50"] * 1e3 == pytest.approx(result["median_ttft_ms"], rel=0.1)
    assert summary["tpot_s"]["p50"] * 1e3 == pytest.approx(result["median_tpot_ms"], rel=0.05)
