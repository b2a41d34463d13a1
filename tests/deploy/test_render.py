"""Rendered files, as the real tools read them."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

import kvferry_router
from kvferry.cli.common import run_checks
from kvferry.files import shipped
from kvferry.planning import router
from kvferry_deploy import carrier, codec
from kvferry_deploy.docker import compose
from kvferry_deploy.kubernetes import manifests
from kvferry_deploy.plan import Launch
from kvferry_deploy.refs import resolve
from kvferry_deploy.slurm import runtimes, script
from tests.deploy.rigs.docker import real_docker, services_of
from tests.deploy.rigs.programs import ROOT, require, run
from tests.deploy.rigs.rig import AWKWARD, SIM, Rig
from tests.support.topologies import HEAD, SPLIT, outcome

ONE_OF_EACH = ("demo", "glm52-h200", "glm52-mi355x-ep16", "dsv4-flash-910c-split")
SECRETS = {
    "HF_TOKEN": "hf_private",
    "KVFERRY_API_KEY": "private",
    "KVFERRY_CONTROL_TOKEN": "private",
}
some_or_all = pytest.mark.parametrize(
    "names",
    [ONE_OF_EACH, pytest.param(shipped.topologies(), marks=pytest.mark.exhaustive)],
    ids=["some", "all"],
)


def plan_of(name, target):
    return run_checks(name, None, target).plan


def written(folder, names, target, render):
    for name in names:
        for file, text in render(plan_of(name, target)).items():
            (path := folder / f"{name}.{file}").write_text(text)
            yield path


@some_or_all
def test_batch_scripts_pass_shellcheck(names, tmp_path):
    require("shellcheck")
    run("shellcheck", ROOT / ".ci/install", *written(tmp_path, names, "slurm", script.render))


@some_or_all
def test_compose_accepts_the_files(names, tmp_path):
    env = real_docker(tmp_path)
    files = [f for f in written(tmp_path, names, "docker", compose.render) if f.suffix == ".yaml"]

    def complaints(file):
        return run("docker", "compose", "--file", file, "config", "--quiet", env=env).stderr

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(complaints, files)) == {""}


def test_each_vendors_containers_get_its_devices():
    def engine(name):
        plan = plan_of(name, "docker")
        return yaml.safe_load(compose.compose_file(plan, plan.hosts[-1]))["services"].popitem()[1]

    assert engine("glm52-h200")["gpus"] == "all"
    assert {"/dev/kfd", "/dev/dri"} <= set(engine("glm52-mi355x-ep16")["devices"])
    ascend = engine("dsv4-flash-910c-split")
    assert {"/dev/davinci0", "/dev/davinci15", "/dev/davinci_manager"} <= set(ascend["devices"])
    assert "/etc/hccn.conf" in {volume["source"] for volume in ascend["volumes"]}


@pytest.mark.parametrize("target", ["docker", "slurm", "kubernetes"])
def test_no_secret_is_written_or_shown(target, tmp_path):
    site = {"target": target, "secrets": ["HF_TOKEN"]}
    rig = Rig(tmp_path, SIM | {"image": "vllm/vllm-openai:v0.36.0"}, site, SECRETS)
    files = json.loads(rig.do("render", "--to", target, "--out", tmp_path / "o", "--json"))["files"]
    texts = [rig.do("plan", "--json"), *(Path(file).read_text() for file in files)]
    assert "HF_TOKEN" in "".join(texts) and not re.search(r"\b(hf_)?private\b", "".join(texts))


def test_compose_expands_nothing_that_a_user_wrote(tmp_path):
    topology = json.dumps(SIM | {"image": "a:1"}, ensure_ascii=False)
    plan = outcome(topology, "{target: docker, mounts: ['/a $HOME:/b']}").plan
    (tmp_path / "c.yaml").write_text(compose.compose_file(plan, plan.hosts[0]))
    service = services_of(tmp_path / "c.yaml", real_docker(tmp_path))["decode-0"]
    process = codec.loads(Launch, service["files"][service["command"][1]]).process
    assert resolve(process.env["AWKWARD"], {}) == AWKWARD
    assert service["volumes"][0]["source"] == "/a $HOME"


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        ("pyxis", ["--container-image=example.org#a:1", "--container-mounts=/s:/s:ro,/m:/m:ro"]),
        ("apptainer", ["--nv", "--bind=/m:/m:ro", "docker://example.org/a:1"]),
        ("docker", ["--gpus=all", "--network=host", "--ulimit=memlock=-1", "--env=HF_TOKEN"]),
    ],
)
def test_a_slurm_step_runs_in_the_sites_container(runtime, expected, tmp_path):
    site = f"{{target: slurm, container: {runtime}, models: /m, secrets: HF_TOKEN}}"
    plan = outcome(f"{HEAD}{SPLIT}image: example.org/a:1", site).plan
    words = runtimes.wrap(plan, plan.groups[1], plan.processes[1], "/s", ["python3", AWKWARD])
    assert set(expected) <= set(words) and words[-1] == AWKWARD
    if runtime == "docker":  # Its client reads every option before it looks for its daemon.
        assert f"{tmp_path}/none" in run(*words, env=real_docker(tmp_path), check=False).stderr


def test_engine_pods_are_fenced_probed_and_given_their_rdma():
    result = run_checks("glm52-h200", ROOT / "configs/sites/kubernetes.yaml")
    objects = {
        item["kind"]: item["spec"] for item in manifests.objects(result.plan) if "spec" in item
    }
    pod = objects["LeaderWorkerSet"]["leaderWorkerTemplate"]["leaderTemplate"]
    container = pod["spec"]["containers"][0]
    probe = container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= result.plan.ready_timeout_s
    assert {"nvidia.com/gpu": "8", "rdma/ib": "8"}.items() <= container["resources"][
        "limits"
    ].items()
    assert pod["spec"]["terminationGracePeriodSeconds"] > result.plan.drain_timeout_s
    policy = objects["NetworkPolicy"]
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ports = {port["name"] for port in container["ports"]}
    assert {port["port"] for port in policy["ingress"][1]["ports"]} >= ports
    assert {entry["port"] for entry in objects["PodMonitor"]["podMetricsEndpoints"]} >= ports


def test_the_carried_copy_fits_a_config_map_and_needs_only_the_standard_library(tmp_path):
    (tmp_path / "run.py").write_text(carrier.script())
    assert len(carrier.script()) < 0.9 * (1 << 20)
    bare = shutil.which("python3.11", path=os.defpath) or Path(sys.base_prefix, "bin/python3")
    env = {"TMPDIR": os.fspath(tmp_path), "PYTHONPATH": ""}
    run(bare, tmp_path / "run.py", "kvferry_deploy.launcher", "--help", env=env)
    modules = "launcher", "control", "supervision.supervisor", "slurm.runner", "requirements"
    (unpacked,) = tmp_path.glob("kvferry-*")
    run(bare, "-m", "compileall", "-q", unpacked)
    importing = "; ".join(f"import kvferry_deploy.{module}" for module in modules)
    run(bare, "-S", "-c", importing, env={"PYTHONPATH": os.fspath(unpacked)})


def test_an_image_is_asked_for_every_library_that_the_router_imports():
    from importlib.metadata import packages_distributions

    source = "".join(
        path.read_text() for path in Path(kvferry_router.__file__).parent.rglob("*.py")
    )
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)(?:[ .]|$)", source, re.MULTILINE))
    listed = {*router.LIBRARIES, *router.GRPC_LIBRARIES, "starlette", "kvferry"}  # FastAPI's, ours.
    providers = packages_distributions()
    for module in imported & providers.keys():
        assert listed & {name.lower().replace("_", "-") for name in providers[module]}, module


def test_naming_the_port_as_scale_does_changes_no_manifest():
    """Kubernetes restarts whatever differs."""
    plans = (run_checks("dsv41-flash-b200-split", None, "kubernetes", p).plan for p in (None, 8000))
    first, second = (codec.digest(json.dumps(manifests.render(plan))) for plan in plans)
    assert first == second
