import json
import shlex

import pytest

from kvferry import catalog, image
from kvferry.cli.common import run_checks
from kvferry.files import shipped
from kvferry.planning.report import describe
from tests.support.topologies import HEAD, SPLIT, flags_of, only_error, outcome, planned


def shipped_plans(prefix):
    names = [name for name in shipped.topologies() if name.startswith(prefix)]
    return {name: json.dumps(describe(run_checks(name, None).plan)) for name in names}


@pytest.mark.parametrize("name", shipped.topologies())
def test_a_shipped_topology_is_short_and_has_no_finding(name):
    assert run_checks(name, None).findings == []
    assert len(shipped.topologies()[name].read_text().splitlines()) <= 32


def test_changing_glm_entries_leaves_deepseek_plans_identical(tmp_path, monkeypatch):
    deepseek, glm = shipped_plans("ds"), shipped_plans("glm52-h200")
    text = (catalog.DATA / "30-glm.yaml").read_text()
    text = text.replace("glm47", "glm9").replace("AITER_MLA: 1", "AITER_MLA: 7")
    text = text.replace("models:\n", "models:\n  zai-org/GLM-6: {<<: *fp8, config: *glm52}\n")
    (tmp_path / "glm.yaml").write_text(text.replace("weights_gb: 756", "weights_gb: 750"))
    monkeypatch.setenv("KVFERRY_CATALOG", str(tmp_path))
    assert shipped_plans("glm52-h200") != glm
    assert len(deepseek) > 10 and shipped_plans("ds") == deepseek


def test_a_site_extends_the_catalog(tmp_path):
    (tmp_path / "ours.yaml").write_text(
        "hardware: {l40s: {platform: cuda, devices: 2, memory_gib: 45}}\n"
        "presets: [{when: {hardware: l40s, role: decode}, engine: {seed: 7}}]\n"
    )
    plan = planned(HEAD.replace("h200", "l40s") + SPLIT, site=f"catalog: {tmp_path}")
    assert [flags_of(plan[f"{role}-0"]).get("seed") for role in ("prefill", "decode")] == [
        None,
        "7",
    ]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("hardware:\n  x: {platform: cudda}", "`cuda`"),
        ("hardware:\n  x: {platform: cuda, devises: 2}", "`devices`"),
        ("presets:\n  - when: {hardwar: x}", "`hardware`"),
    ],
)
def test_a_fault_in_an_extension_names_its_line(tmp_path, text, fix):
    (tmp_path / "ours.yaml").write_text(text)
    finding = only_error(HEAD + SPLIT, site=f"catalog: {tmp_path}")
    assert (str(finding.at), fix in finding.fix) == (f"{tmp_path}/ours.yaml:2", True)


def test_a_catalog_model_is_found_in_the_sites_folder_and_keeps_its_name():
    topology = "model: glm-5.2-fp8\nhardware: b200\naggregated: {tp: 8}"
    process = planned(topology, site="{target: slurm, models: /weights}")["aggregated-0"]
    assert "/weights/GLM-5.2-FP8" in process["argv"]
    assert flags_of(process)["served-model-name"] == "glm-5.2-fp8"


def run_lines(dockerfile):
    lines = dockerfile.read_text().splitlines()
    return [json.loads(line.removeprefix("RUN ")) for line in lines if line.startswith("RUN ")]


def test_a_build_with_no_public_image_is_built_from_its_pins(tmp_path):
    result = run_checks("glm52-mi355x-ep8", None)
    engine, router, _ = image.render(result.setup, tmp_path)
    assert f"-t {result.plan.container.image} " in engine.read_text()
    commands = [shlex.join(words) for words in run_lines(engine)]
    assert "git -C /src/vllm checkout 094820b5deeb1b93733586ca8942589e385a25dc" in commands
    assert "MORI_GPU_ARCHS=gfx950" in commands[-1]
    installed = " ".join(run_lines(router)[0])
    assert "uvloop" in installed and "vllm" not in installed


def test_patches_are_baked_in_and_run_before_the_engine(tmp_path):
    result = run_checks("glm52-reap-rtx6000", None)
    command = ["kvferry_engines.patches", "apply", "--require", "mtp-topk-scores"]
    assert run_lines(image.render(result.setup, tmp_path)[0])[-1][2:] == command
    assert describe(result.plan)["processes"][1]["setup"] == [["python", "-m", *command]]


def test_a_recipes_text_stays_text_in_the_dockerfile(tmp_path):
    awkward = 'a "b" $(c)\nRUN d'
    source = {"repository": "https://example.org/x.git", "commit": "0123456"}
    recipe = {"base": "b:1", "pip": [awkward], "env": {"E": awkward}, "sources": [source]}
    setup = outcome(HEAD + SPLIT + f"image: {json.dumps(recipe)}").setup
    commands = run_lines(image.render(setup, tmp_path)[0])
    assert commands[0][-1] == awkward and commands[-1][1] == f"E={awkward}"
