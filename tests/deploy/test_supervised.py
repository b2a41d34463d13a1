"""The targets that kvferry supervises itself: this machine, a real Ray and a real Slurm."""

import json
import os
import signal
import sys
from contextlib import nullcontext

import pytest

from tests.deploy.rigs import schedulers
from tests.deploy.rigs.programs import run
from tests.deploy.rigs.rig import SIM, complete, counted, on, read_until, router_options, under_load
from tests.support.cli import kvferry, wait_for

RESUMED = 'kvferry_broken_streams_total{outcome="resumed"}'
ONE_PAIR = SIM | {"decode": {}}
REAL = {
    "name": "t",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "hardware": "cpu",
    "engine": {"max-model-len": 2048},
    "prefill": {},
    "decode": {},
}


@pytest.fixture(
    scope="module", params=[pytest.param("local", marks=pytest.mark.exhaustive), "ray", "slurm"]
)
def cluster(request):
    local = nullcontext(schedulers.Cluster({"target": "local"}))
    with local if request.param == "local" else getattr(schedulers, request.param)() as started:
        yield started


def only_on(*targets):
    return pytest.mark.parametrize("cluster", targets, indirect=True)


def on_both_nodes(cluster, folder, topology, **site):
    hosts = {"hosts": cluster.names} if cluster.names else {}
    return on(cluster, folder, topology | {"router": router_options()}, **hosts, **site)


def assert_nothing_is_left(rig, cluster):
    assert rig.leftovers() == []
    assert cluster.holdings() == []


def assert_handoff_crosses_nodes(rig, cluster, reply):
    records = rig.records()
    for role, host in zip(("prefill", "decode"), cluster.hosts, strict=False):
        assert host.address in records[f"{role}-0"]["url"]
        assert {engine.pid for engine in rig.engines(f"{role}-0-")} <= host.pids
    assert reply.headers["x-kvferry-prefill"] == "prefill-0"


def test_a_deployment_serves_through_a_death_and_a_scale_and_leaves_nothing(cluster, tmp_path):
    with on_both_nodes(cluster, tmp_path, SIM) as rig:
        rig.do("up", "--detach")
        rig.assert_values_arrived()
        with rig.client() as client:
            assert_handoff_crosses_nodes(rig, cluster, complete(client))
            with under_load(client):
                before = rig.records()["decode-1"]
                rig.kill_while_busy("decode-1")
                wait_for(lambda: rig.processes()["decode-1"]["restarts"] == 1)
                wait_for(lambda: rig.status()["state"] == "ready", 120)
                after = rig.records()["decode-1"]
                assert after["ready"] and after["engine_id"] != before["engine_id"]
                num_resumed = counted(client, RESUMED)
                assert num_resumed + counted(client, "kvferry_retries_total") > 0

                rig.do("scale", "--decode", 1, "--prefill", 2)
                rig.do("scale", "--prefill", 1)
                assert counted(client, RESUMED) == num_resumed  # So they were drained.
        assert rig.records().keys() == {"prefill-0", "decode-0"}
        assert len(rig.engines()) == 2
        assert "runs at" in rig.do("logs", "decode-0")
        assert "decode-1 " in rig.do("logs", "supervisor")
        assert rig.do("down") == "t is stopped.\n"
        assert_nothing_is_left(rig, cluster)


@only_on("ray", "slurm")
def test_down_works_after_up_was_killed(cluster, tmp_path):
    with on_both_nodes(cluster, tmp_path, ONE_PAIR) as rig:
        with rig.spawn("--detach") as up:
            wait_for(rig.engines, 120)
            os.killpg(up.pid, signal.SIGKILL)
        rig.do("down")
        wait_for(lambda: not rig.leftovers())
        assert_nothing_is_left(rig, cluster)


@only_on("ray", "slurm")
def test_an_engine_that_dies_in_start_up_stops_everything_and_shows_its_log(cluster, tmp_path):
    broken = ONE_PAIR | {"decode": {"env": {"PYTHONHASHSEED": "nonsense"}}}
    with on_both_nodes(cluster, tmp_path, broken) as rig:
        result = rig.run("up", "--detach")
        assert result.returncode == 1
        assert "decode-0: exited with code 1" in result.stderr
        assert "PYTHONHASHSEED must be" in result.stderr
        assert_nothing_is_left(rig, cluster)


@pytest.mark.exhaustive
@only_on("ray", "slurm")
def test_ctrl_c_stops_everything(cluster, tmp_path):
    with on_both_nodes(cluster, tmp_path, ONE_PAIR) as rig:
        with rig.spawn() as up:
            read_until(up, "Ready")
            os.killpg(up.pid, signal.SIGINT)
            assert "Traceback" not in up.stdout.read()
        assert_nothing_is_left(rig, cluster)


@only_on("slurm")
@pytest.mark.exhaustive
def test_the_ranks_of_a_replica_on_two_nodes_die_and_return_together(cluster, tmp_path):
    wide = ONE_PAIR | {"decode": {"dp": 2, "engine": {"data-parallel-hybrid-lb": True}}}
    with on_both_nodes(cluster, tmp_path, wide, devices=1, engines_per_device=2) as rig:
        rig.do("up", "--detach")
        ranks = rig.engines("decode-0-")
        assert [len({rank.pid for rank in ranks} & host.pids) for host in cluster.hosts] == [1, 1]
        ranks[0].kill()
        wait_for(lambda: not ranks[1].is_running())
        wait_for(lambda: rig.status()["state"] == "ready" and len(rig.engines("decode-0-")) == 2)
        with rig.client() as client:
            complete(client)


@only_on("slurm")
def test_a_rendered_script_runs_by_itself_and_cannot_outgrow_its_job(cluster, tmp_path):
    with on(cluster, tmp_path, ONE_PAIR, devices=1) as rig:
        rig.do("render", "--to", "slurm", "--out", tmp_path)
        python = {"KVFERRY_PYTHON": sys.executable}
        submit = ["sbatch", f"--output={tmp_path}/job.log", tmp_path / "t.sbatch"]
        run(*submit, env=rig.env | python)
        wait_for(lambda: rig.status()["state"] == "ready", 120)
        rig.assert_values_arrived()
        with rig.client() as client:
            assert_handoff_crosses_nodes(rig, cluster, complete(client))
        refusal = rig.run("scale", "--decode", 2)
        assert refusal.returncode == 1 and "spare_nodes" in refusal.stderr
        rig.do("down")
        assert_nothing_is_left(rig, cluster)


@only_on("ray")
def test_ray_gives_each_replica_its_own_npus(cluster, tmp_path):
    catalog = {
        "platforms": {
            "ascend": {
                "build": "ascend-0.23.0rc1",
                "ready_timeout": "4m",
                "module": "kvferry_engines.sim",
                "device_variable": "ASCEND_RT_VISIBLE_DEVICES",
            }
        }
    }
    (tmp_path / "catalog.yaml").write_text(json.dumps(catalog))
    topology = {
        "name": "t",
        "model": "acme/m",
        "hardware": "910c",
        "env": {"LD_PRELOAD": None},
        "aggregated": {"replicas": 2, "tp": 2},
    }
    site = {"catalog": ["catalog.yaml"], "hosts": cluster.names[1:], "devices": 4}
    with on(cluster, tmp_path, topology, **site) as rig:
        rig.do("up", "--detach")
        given = [engine.info["environ"]["ASCEND_RT_VISIBLE_DEVICES"] for engine in rig.engines()]
        assert sorted(given) == ["0,1", "2,3"]


@pytest.mark.exhaustive
@only_on("ray")
def test_a_private_ray_starts_and_ends_with_the_deployment(cluster, tmp_path):
    with on(cluster, tmp_path, ONE_PAIR, ray_address="local") as rig:
        rig.do("up", "--detach")
        assert "raylet" in {process.name() for process in rig.leftovers()}
        with rig.client() as client:
            complete(client)
        rig.do("down")
        assert_nothing_is_left(rig, cluster)


@pytest.fixture(scope="module")
def downloaded():
    """The nodes have no way out, so the model is fetched beforehand."""
    from huggingface_hub import snapshot_download

    return snapshot_download(REAL["model"], allow_patterns=["*.json", "*.safetensors", "*.txt"])


@pytest.mark.vllm
@pytest.mark.exhaustive
@only_on("ray", "slurm")
def test_real_vllm_hands_a_request_from_one_node_to_the_other(cluster, tmp_path, downloaded):
    with on_both_nodes(cluster, tmp_path, REAL | {"model": downloaded}) as rig:
        rig.do("up", "--detach")
        with rig.client() as client:
            model = client.get("/v1/models").json()["data"][0]["id"]
            reply = complete(client, model, "The capital of France is")
        assert "Paris" in reply.json()["choices"][0]["text"]
        assert_handoff_crosses_nodes(rig, cluster, reply)
        rig.do("down")
        assert_nothing_is_left(rig, cluster)


@pytest.mark.vllm
@pytest.mark.exhaustive
@only_on("slurm")
def test_a_real_dp_group_spans_two_nodes_and_gets_every_row(cluster, tmp_path):
    topology = REAL | {"model": "witness-glm", "decode": {"dp": 2, "ep": True}}
    with on_both_nodes(cluster, tmp_path, topology, devices=1, engines_per_device=2) as rig:
        rig.do("up", "--detach")
        pids = {engine.pid for engine in rig.engines("--data-parallel-size")}
        assert all(pids & host.pids for host in cluster.hosts)
        options = "--kind=cache", "--lengths=700", "--seeds=1", "--json"
        done = kvferry("gate", rig.status()["url"], *options, env=rig.env)
        assert done.returncode == 0, done.stdout + done.stderr
        assert len({pair["decode"] for pair in json.loads(done.stdout)["pairs"]}) == 2
