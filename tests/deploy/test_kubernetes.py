"""The Kubernetes target, against a real API server."""

import json
import uuid
from contextlib import contextmanager

import pytest
import yaml

from kvferry.cli.common import run_checks
from kvferry.files import shipped
from kvferry_deploy.kubernetes import manifests
from tests.deploy.rigs.kubelet import kubelet
from tests.deploy.rigs.kubernetes import api_server
from tests.deploy.rigs.programs import ROOT
from tests.deploy.rigs.rig import SIM, Rig, complete, counted, under_load
from tests.support.cli import wait_for

HYBRID = {"dp": 2, "engine": {"data-parallel-hybrid-lb": True}}
TOPOLOGY = SIM | {"image": "vllm/vllm-openai:v0.36.0"}
EVERYTHING = "all,leaderworkersets,configmaps,secrets,networkpolicies,roles,rolebindings,sa"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


@contextmanager
def deployed(server, folder, topology, **site):
    namespace = server.new_namespace()
    site |= {"target": "kubernetes", "namespace": namespace}
    rig = Rig(folder, topology, site, server.env)
    rig.kubectl = lambda *words, **how: server.kubectl("-n", namespace, *words, **how)
    with server.host.entered(), kubelet(server, namespace, folder / "pods") as node:
        rig.node, rig.url = node, f"http://{node.router_host.address}:8000"
        yield rig


def rendered(name, site=None):
    outcome = run_checks(name, site, "kubernetes")
    assert outcome.plan, outcome.findings
    texts = manifests.render(outcome.plan).values()
    return [item for text in texts for item in yaml.load_all(text, yaml.CSafeLoader)]


def test_the_api_server_accepts_every_shipped_topology(server):
    objects = [item for name in shipped.topologies() for item in rendered(name)]
    example = rendered("glm52-h200", ROOT / "configs/sites/kubernetes.yaml")
    server.kubectl("create", "namespace", example[0]["metadata"]["namespace"])
    objects += [item for item in example if item["kind"] != "PodMonitor"]  # Its CRD is not here.
    assert {"LeaderWorkerSet", "Deployment"} <= {item["kind"] for item in objects}

    def apply(items):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        strictly = ("--server-side", "--dry-run=server", "--warnings-as-errors", "--filename=-")
        return server.kubectl("apply", *strictly, given=listed, check=False)

    # The CRD checks only the shape of a pod template, and a Pod is checked in full.
    sets = [item for item in objects if item["kind"] == "LeaderWorkerSet"]
    for item in sets:
        for kind in ("leaderTemplate", "workerTemplate"):
            template = item["spec"]["leaderWorkerTemplate"][kind]
            metadata = template["metadata"] | {"name": item["metadata"]["name"]}
            objects.append(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    wait_for(lambda: server.kubectl("get", "sa", "default", check=False).returncode == 0)
    accepted = apply(objects)
    assert accepted.returncode == 0, accepted.stderr
    sets[0]["spec"]["replcas"] = 1
    assert "replcas" in apply(sets[:1]).stderr


def test_pods_serve_scale_and_go_and_the_router_follows_them(server, tmp_path):
    topology = TOPOLOGY | {"decode": HYBRID | {"replicas": 2}}
    with deployed(server, tmp_path, topology, devices=1) as rig:
        rig.do("up", "--detach")
        rig.assert_values_arrived()
        assert len(rig.engines()) == len(rig.records(rig.url)) == 5
        with rig.client(url=rig.url) as client, under_load(client):
            assert complete(client).headers["x-kvferry-decode"].startswith("t-decode-")
            before = rig.records(rig.url)["t-decode-0-node0"]["engine_id"]
            rig.node.containers["t-decode-0-1"][0].process.kill()
            wait_for(lambda: rig.node.containers["t-decode-0"][0].restarts)  # The leader too.
            wait_for(lambda: rig.records(rig.url)["t-decode-0-node0"]["engine_id"] != before)
            wait_for(lambda: rig.status()["state"] == "ready", 120)
            num_broken = counted(client, "kvferry_broken_streams_total")
            rig.do("scale", "--decode", 1)
            assert counted(client, "kvferry_broken_streams_total") == num_broken
        assert len(rig.engines()) == len(rig.records(rig.url)) == 3

        assert_least_privilege(rig)
        assert_pods_are_followed_through_a_broken_watch(server, rig)

        rig.do("down")
        assert rig.engines() == []
        ours = "--selector=app.kubernetes.io/name=kvferry"
        wait_for(lambda: rig.kubectl("get", EVERYTHING, ours, "--output=name").stdout == "")
        assert rig.do("down") == "t was not running.\n"


def assert_least_privilege(rig):
    namespace = json.loads(rig.site_file.read_text())["namespace"]

    def may(*words):
        account = f"--as=system:serviceaccount:{namespace}:t-router"
        return rig.kubectl("auth", "can-i", *words, account, check=False).stdout.strip() == "yes"

    assert may("watch", "pods")
    assert not (may("delete", "pods") or may("get", "secrets") or may("list", "pods", "-A"))


def assert_pods_are_followed_through_a_broken_watch(server, rig):
    """These pods run nothing, so no launcher speaks for them, and only the watch can tell."""
    template = json.loads(rig.kubectl("get", "deployment/t-prefill", "-ojson").stdout)
    template = template["spec"]["template"]

    def appear(name):
        metadata = template["metadata"] | {"name": name, "finalizers": ["kvferry.test/kept"]}
        spec = template["spec"] | {"schedulerName": "nobody"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        rig.kubectl("create", "--filename=-", given=json.dumps(pod))
        status = {"status": {"podIP": server.network.add_host().address}}
        rig.kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps(status))

    def go(name):
        rig.kubectl("delete", "pod", name, "--wait=false")
        rig.kubectl("patch", "pod", name, "--type=merge", "-p", '{"metadata":{"finalizers":null}}')

    def state(name):
        return rig.records(rig.url).get(name, {}).get("state")

    appear("first")
    wait_for(lambda: state("first") == "starting")
    appear("second")
    rig.kubectl("delete", "pod", "second", "--wait=false")
    wait_for(lambda: state("second") == "draining")
    go("second")
    wait_for(lambda: state("second") is None)

    # The router may not look while the changes happen, and has to find them afterwards.
    binding = rig.kubectl("get", "rolebinding/t-router", "-ojson").stdout
    rig.kubectl("delete", "rolebinding/t-router")
    server.process.kill()
    server.process.wait()
    with rig.client(url=rig.url) as client:
        complete(client)
    server.start()
    go("first")
    appear("third")
    assert (state("first"), state("third")) == ("starting", None)
    rig.kubectl("create", "--filename=-", given=binding)
    wait_for(lambda: (state("first"), state("third")) == (None, "starting"))
    go("third")


def test_a_pod_that_dies_in_start_up_stops_everything(server, tmp_path):
    topology = TOPOLOGY | {"decode": {"env": {"PYTHONHASHSEED": "nonsense"}}}
    with deployed(server, tmp_path, topology) as rig:
        result = rig.run("up", "--detach")
        assert result.returncode == 1 and "exited with code 1" in result.stderr
        assert rig.kubectl("get", "deployments,pods,secrets", "--output=name").stdout == ""


@pytest.mark.exhaustive
def test_rendered_files_run_with_the_users_own_secret_and_take_a_change(server, tmp_path):
    with deployed(server, tmp_path, TOPOLOGY) as rig:
        key = uuid.uuid4().hex
        values = (f"--from-literal=KVFERRY_{n}" for n in (f"API_KEY={key}", "CONTROL_TOKEN=t"))
        rig.kubectl("create", "secret", "generic", "t-secrets", *values)
        rig.do("render", "--to", "kubernetes", "--out", tmp_path / "out")
        rig.kubectl("apply", "--server-side", "--filename", tmp_path / "out")
        wait_for(lambda: rig.status()["state"] == "ready", 180)
        with rig.client(url=rig.url) as client:
            client.headers["Authorization"] = f"Bearer {key}"
            with under_load(client):
                rig.write(decode={"replicas": 2, "env": {"CHANGED": "1"}})
                rig.do("render", "--to", "kubernetes", "--out", tmp_path / "out")
                rig.kubectl("apply", "--server-side", "--filename", tmp_path / "out")
                wait_for(lambda: rig.status()["state"] == "ready", 180)
        assert sum("CHANGED" in engine.info["environ"] for engine in rig.engines()) == 2
        rig.do("down")
        assert rig.kubectl("get", "secrets", "--output=name").stdout == "secret/t-secrets\n"
