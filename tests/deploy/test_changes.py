"""A running deployment on this machine: its router's life, its gate, and changes to its files."""

import os
import signal
import ssl
import time

import httpx
import pytest
import trustme

from kvferry.cli import common
from kvferry.cli.launching import serving
from kvferry_deploy.companion import REGISTER_INTERVAL_S
from tests.deploy.rigs.rig import SIM, complete, counted, on, router_options, under_load
from tests.deploy.rigs.schedulers import Cluster
from tests.support.cli import wait_for

LOCAL = Cluster({"target": "local"})


@pytest.fixture
def rig(tmp_path):
    with on(LOCAL, tmp_path, SIM | {"router": router_options()}) as made:
        yield made


@pytest.fixture
def signals_kept():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_changed_topology_is_rolled_out_without_failing_a_request(rig):
    rig.do("up", "--detach")
    before = rig.processes()
    with rig.client() as client, under_load(client):
        rig.write(decode={"replicas": 2, "env": {"CHANGED": "1"}})
        rig.do("up")
        assert counted(client, "kvferry_broken_streams_total") == 0
    kept = {name for name, process in rig.processes().items() if process == before[name]}
    assert kept == {"router", "prefill-0"}
    assert sum("CHANGED" in engine.info["environ"] for engine in rig.engines()) == 2

    rig.write(gate="needle")
    assert "before its gate" in rig.run("up").stderr
    rig.site_file.write_text("env: {OTHER: 1}")
    assert "scaling would restart it" in rig.run("scale", "--decode", 3).stderr


def test_over_tls_a_killed_router_returns_with_its_key_and_what_it_knew(rig, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    rig.write(router=rig.topology["router"] | {"tls_cert": "pem"})
    rig.env["KVFERRY_API_KEY"] = "given"
    assert "https://127.0.0.1" in rig.do("up", "--detach")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    control = {"Authorization": f"Bearer {rig.secret('KVFERRY_CONTROL_TOKEN')}"}
    with httpx.Client(base_url=rig.status()["url"], verify=trust, trust_env=False) as client:
        client.post("/control/engines/decode-1/drain", headers=control).raise_for_status()
        os.kill(rig.processes()["router"]["pid"], signal.SIGKILL)
        wait_for(lambda: (r := rig.processes()["router"])["restarts"] and r["state"] == "ready")
        assert (
            client.get("/control/engines/decode-1", headers=control).json()["state"] == "draining"
        )
        assert client.get("/v1/models").status_code == 401
        client.headers["Authorization"] = "Bearer given"
        complete(client)


@pytest.mark.exhaustive
def test_an_engine_that_hangs_is_ended_and_started_again(rig):
    rig.env["KVFERRY_HANG_TIMEOUT_S"] = "15"
    rig.do("up", "--detach")
    (engine,) = rig.engines("decode-1-")
    time.sleep(3 * REGISTER_INTERVAL_S)  # Its companion has then seen it well.
    engine.suspend()
    wait_for(
        lambda: rig.processes()["decode-1"]["restarts"] and rig.status()["state"] == "ready", 180
    )
    assert not engine.is_running()


def test_clients_get_in_only_after_the_gate_has_passed(rig, signals_kept):
    setup, plan = common.require_plan(common.run_checks(str(rig.file), rig.site_file))
    seen = []

    def gate(url, key):
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            seen.extend(client.get(path).status_code for path in ("/ready", "/v1/models"))
            client.headers["Authorization"] = f"Bearer {key}"
            complete(client)
        seen.append("has not passed its gate" in rig.run("scale", "--decode", 1).stderr)

    with serving(setup, plan, gate, rig.state) as served, rig.client(url=served.url) as client:
        assert (seen, served.api_key) == ([503, 503, True], None)
        complete(client)
    assert rig.leftovers() == []


def test_a_gate_that_fails_stops_everything(rig):
    result = rig.run("up", "--gate", "cache")  # A simulated engine is no witness.
    assert result.returncode == 1 and "the gate" in result.stderr
    assert rig.leftovers() == []
