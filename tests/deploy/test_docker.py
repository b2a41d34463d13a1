"""The Docker target. Compose is real, and the daemons are a stand-in."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.deploy.rigs.docker import daemons, real_docker
from tests.deploy.rigs.network import network
from tests.deploy.rigs.programs import run
from tests.deploy.rigs.rig import SIM, Rig, complete, counted, under_load

TOPOLOGY = SIM | {"image": "vllm/vllm-openai:v0.36.0"}


@contextmanager
def deployed(folder, topology):
    with tempfile.TemporaryDirectory() as short, network() as net:
        hosts = {"a": net.add_host(), "b": net.add_host()}
        named = [{"name": name, "address": host.address} for name, host in hosts.items()]
        by_url = {f"ssh://{name}": host for name, host in hosts.items()}
        with daemons(Path(short), by_url) as stand_in, hosts["a"].entered():
            yield (
                Rig(folder, topology, {"target": "docker", "hosts": named}, stand_in.env),
                stand_in,
            )


def test_containers_on_two_hosts_serve_scale_and_go(tmp_path):
    with deployed(tmp_path, TOPOLOGY) as (rig, stand_in):
        rig.do("up", "--detach")
        rig.assert_values_arrived()
        assert [process["host"] for process in rig.processes().values()] == ["a", "a", "b", "a"]
        with rig.client() as client, under_load(client):
            complete(client)
            rig.do("scale", "--decode", 1)
            assert counted(client, "kvferry_broken_streams_total") == 0
        assert rig.records().keys() == {"prefill-0", "decode-0"}
        assert "runs at" in rig.do("logs", "decode")
        rig.do("down")
        assert (stand_in.running, rig.engines()) == ({}, [])
    # The real client understands each kind of call, and gets as far as looking for its daemon.
    kinds = {call[3] if call[0] == "compose" else call[0]: call for call in stand_in.calls}
    for words in kinds.values():
        words = [word for word in words if word != "decode-1"]  # The files no longer have it.
        complaint = run("docker", *words, env=real_docker(tmp_path), check=False).stderr
        assert f"{tmp_path}/none" in complaint, (words, complaint)


@pytest.mark.exhaustive
def test_a_container_that_dies_in_start_up_stops_everything_and_shows_its_log(tmp_path):
    topology = TOPOLOGY | {"decode": {"env": {"PYTHONHASHSEED": "nonsense"}}}
    with deployed(tmp_path, topology) as (rig, stand_in):
        result = rig.run("up", "--detach")
        assert result.returncode == 1 and "PYTHONHASHSEED must be" in result.stderr
        assert stand_in.running == {}
