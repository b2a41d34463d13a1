import functools
import json
import math
import os
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.files import document, editing, schema, shipped
from kvferry.files.topology import Topology
from kvferry.sweep.cells import expand
from kvferry.sweep.search import find_knee
from tests.support import simulated
from tests.support.browser import MARKUP, check_report
from tests.support.cli import COMMAND, kvferry, processes_using, wait_for

QUICK = {"input_tokens": 64, "output_tokens": 8, "rounds": 1}


@settings(derandomize=True, max_examples=500)
@given(st.integers(150, 2000), st.sampled_from(["misses", "flattens"]))
def test_the_search_finds_a_knee_within_a_step_in_fewer_points_than_stepping(knee, beyond):
    @functools.cache
    def measure(concurrency):
        return None if concurrency > knee and beyond == "misses" else min(concurrency, knee)

    found = find_knee(measure, 16, 4096, 0.05).concurrency
    assert abs(found - knee) <= 16
    assert measure.cache_info().currsize < math.ceil(knee / 16)


@pytest.mark.parametrize(("knee", "found"), [(0, None), (5, 5), (1000, 100)])
def test_the_search_goes_below_its_first_step_and_stops_at_its_limit(knee, found):
    assert find_knee(lambda c: c if c <= knee else None, 16, 100, 0.05).concurrency == found


def test_cells_are_crossed_with_the_matrix_and_keep_values_as_typed(tmp_path):
    (tmp_path / "t.yaml").write_text("""
model: m
hardware: sim
env: {A: on, B: "1.10", C: "a: b\\n#"}
prefill: {tp: 2}
decode:
sweep:
  matrix: {decode.replicas: [1, 2]}
  cells: [{prefill: {dp: 4}}, {name: few, concurrency: 8}]
""")
    source = document.read(tmp_path / "t.yaml")
    cells = expand(source, schema.validate(Topology, source).sweep)
    found = []
    for cell in cells:
        (tmp_path / "cell.yaml").write_text(editing.dump(cell.source.root))
        read = schema.validate(Topology, document.read(tmp_path / "cell.yaml"))
        assert read.env == {"A": "on", "B": "1.10", "C": "a: b\n#"}
        found.append((read.prefill.tp, read.prefill.dp, read.decode.replicas, cell.concurrency))
    assert found == [(2, 4, 1, []), (2, 4, 2, []), (2, None, 1, [8]), (2, None, 2, [8])]
    assert cells[-1].name == "few decode.replicas=2"


class Run:
    def __init__(self, folder, topology, *options):
        self.out, self.state = folder / "out", folder / "state"
        (folder / "t.yaml").write_text(json.dumps(topology))
        self.words = ["sweep", str(folder / "t.yaml"), f"--out={self.out}", "--json", *options]
        self.env = {"KVFERRY_STATE_DIR": str(self.state)}

    def finish(self, code=0):
        done = kvferry(*self.words, env=self.env, timeout=1500)
        assert done.returncode == code, done.stderr
        assert not processes_using(self.state)
        self.said = done.stderr
        return json.loads(done.stdout)["cells"]


def test_the_ascend_matrix_is_killed_and_resumes_without_repeating_a_cell(tmp_path):
    topology = yaml.safe_load(shipped.topologies()["dsv4-flash-910c-sweep"].read_text())
    topology["sweep"] |= QUICK | {"max_concurrency": 32}
    topology["gate"] = {"lengths": [1000], "seeds": 1}
    run = Run(tmp_path, topology, "--simulate", "--speed=4")
    with subprocess.Popen([*COMMAND, *run.words], env=os.environ | run.env) as first:
        try:
            wait_for(lambda: len(list(run.out.glob("cells/*.json"))) == 2, 120)
        finally:
            first.kill()
    before = json.loads((run.out / "sweep.json").read_text())["cells"]
    assert [cell["status"] for cell in before] == ["done", "pending", "pending"]
    cells = run.finish()
    assert cells[0] == before[0]
    for cell, tp in zip(cells, (4, 8, 16), strict=True):
        assert (cell["status"], cell["cards"], cell["dies"]) == ("done", 8, 16)
        assert cell["gate"]["verdict"] == "pass" and "uncalibrated" in cell["simulation"]
        argv = cell["plan"]["processes"][-1]["argv"]
        assert argv[argv.index("--tensor-parallel-size") + 1] == str(tp)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    cells = [
        {"name": "refused", "decode": {"tp": 0}},
        {"name": "dies", "env": {"KVFERRY_SIM_SPEED": "-1"}},
        {"name": MARKUP, "concurrency": [1, 4]},
    ]
    topology = simulated.SPLIT | {"sweep": QUICK | {"cells": cells, "gate": False}}
    run = Run(tmp_path_factory.mktemp("sweep"), topology)
    return run.out, run.finish(code=1)


def test_a_bad_cell_does_not_stop_the_rest(mixed):
    out, cells = mixed
    assert [cell["status"] for cell in cells] == ["refused", "failed", "done"]
    assert "logs are in" in cells[1]["reason"] and list(out.glob("logs/dies-*/*.log"))
    assert [point["concurrency"] for point in cells[2]["points"]] == [1, 4]
    check_report(out / "sweep.html", MARKUP, "SIMULATED")


def altered(out, folder, **changes):
    result = json.loads((out / "sweep.json").read_text())
    result["cells"][-1] |= changes
    (folder / "sweep.json").write_text(json.dumps(result))
    return folder


def test_compare_counts_cards_and_dies_apart(mixed, tmp_path):
    other = altered(mixed[0], tmp_path, cards=1)
    done = kvferry("compare", mixed[0], other, "--json", "--out", tmp_path)
    (match,) = json.loads(done.stdout)["matches"]
    assert (match["b_over_a_per_card"], match["b_over_a_per_die"]) == (2, 1)
    check_report(tmp_path / "compare.html", MARKUP)


def test_compare_refuses_other_speculation(mixed, tmp_path):
    other = altered(mixed[0], tmp_path, speculation={"method": "mtp", "num_speculative_tokens": 3})
    done = kvferry("compare", mixed[0], other)
    assert done.returncode == 1 and "speculation differs" in done.stderr


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_two_cells_on_real_vllm(tmp_path):
    topology = {"model": "witness-glm", "hardware": "cpu", "prefill": {}, "decode": {}}
    topology["gate"] = {"kind": "cache", "lengths": [700], "seeds": 1}
    topology["sweep"] = QUICK | {"matrix": {"decode.engine.block-size": [16, 64]}}
    topology["sweep"] |= {"step": 2, "max_concurrency": 4}
    for cell in Run(tmp_path, topology).finish():
        assert cell["gate"]["verdict"] == "pass" and cell["simulation"] is None
        assert cell["points"][0]["passed"] and cell["points"][0]["summary"]["output_tokens_per_s"]
