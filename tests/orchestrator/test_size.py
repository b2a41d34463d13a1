import dataclasses
import json

import pytest

from kvferry import bench
from kvferry.bench import Endpoint, Targets, workloads
from kvferry.sizing import fitting
from kvferry_engines.sim.timing import Timing
from tests.support import pools, simulated, virtual_time
from tests.support.cli import kvferry


def size(*words, code=0):
    done = kvferry("size", *words, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def test_the_advice_fits_the_budget_and_is_a_sweep_that_passes_check(tmp_path):
    advice = size("glm52-h200", "--gpus=64", "--input-tokens=8192", "--out", tmp_path / "t.yaml")
    assert advice["layouts"][0]["timing"] == "calibrated"
    assert all(layout["cards"] <= 64 for layout in advice["layouts"])
    assert min(shape["cards"] for shape in advice["shapes"]) == 8  # The weights fill that many.
    done = kvferry("sweep", tmp_path / "t.yaml", "--dry-run", "--json", cwd=tmp_path)
    cells = json.loads(done.stdout)["cells"]
    assert [cell["status"] for cell in cells] == ["pending"] * len(advice["layouts"])


def test_a_borrowed_timing_is_marked_and_a_budget_can_be_too_small():
    layouts = size("dsv4-flash-910c-tp4")["layouts"]
    assert {layout["timing"] for layout in layouts} == {"UNCALIBRATED"}
    assert not size("glm52-h200", "--gpus=4", code=1)["ok"]


def test_the_fit_finds_the_speed_of_slower_engines(tmp_path):
    timing = {"prefill_token_s": 0.4e-3, "decode_step_s": 0.05, "decode_sequence_s": 0.002}

    async def main(_):
        shape, samples = pools.Shape(1, 1, timing=timing), []
        async with pools.engines(shape) as engines, pools.router(engines) as (_, url):
            for concurrency in (1, 12):
                workload = workloads.uniform(4 * concurrency, 4096, 513).at_concurrency(concurrency)
                run = await bench.run(Endpoint(url, None, "m", "token-ids"), workload)
                summary = {"duration_s": run.summary(Targets()).duration_s}
                rows = [dataclasses.asdict(outcome) for outcome in run.outcomes]
                (tmp_path / "bench.json").write_text(json.dumps(summary | {"requests": rows}))
                samples.append(fitting.read_sample(tmp_path))
        return samples

    fitted, true = fitting.fit(Timing(), virtual_time.run(main), 8192, 1), Timing(**timing)
    assert fitted.lone_ttft_s(4096) == pytest.approx(true.lone_ttft_s(4096), rel=0.05)
    assert fitted.tpot_s(24, 4096) == pytest.approx(true.tpot_s(24, 4096), rel=0.15)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("num_in", "num_out"), [(8192, 256), (2048, 512)])
def test_the_advised_ratio_is_near_the_best_that_a_sweep_finds(tmp_path, num_in, num_out):
    cells = [{"prefill": {"replicas": n}, "decode": {"replicas": 6 - n}} for n in range(1, 6)]
    sweep = {"input_tokens": num_in, "output_tokens": num_out, "cells": cells, "gate": False}
    topology = simulated.SPLIT | {"sweep": sweep | {"step": 4}}
    topology["router"] = {"ttft_slo": "5s", "tpot_slo": "50ms"}
    (tmp_path / "t.yaml").write_text(json.dumps(topology))
    advised = size(tmp_path / "t.yaml", "--gpus=6")["cells"][0]["prefill"]["replicas"]
    words = "sweep", "t.yaml", "--simulate", "--speed=20", "--json"
    env = {"KVFERRY_STATE_DIR": str(tmp_path / "state")}
    done = kvferry(*words, cwd=tmp_path, env=env, timeout=1700)
    goodputs = [
        max((p["summary"]["good_requests_per_s"] for p in cell["points"] if p["passed"]), default=0)
        for cell in json.loads(done.stdout)["cells"]
    ]
    print(advised, goodputs)
    assert goodputs[advised - 1] >= 0.9 * max(goodputs) > 0
