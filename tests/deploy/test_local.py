"""The local target, through the command line, on simulated engines."""

import json
import os
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from tests.support.cli import (
    free_port,
    is_listening,
    kvferry,
    processes_using,
    spawn,
    wait_for,
)

TOPOLOGY = "name: t\nmodel: m\nhardware: sim\nprefill: {replicas: 1}\ndecode: {replicas: 2}\n"


@dataclass
class Rig:
    file: Path
    state: Path
    port: int

    def write(self, text):
        self.file.write_text(text + f"router: {{port: {self.port}}}\n")

    def run(self, command, *args):
        return kvferry(command, self.file, *args, env={"KVFERRY_STATE_DIR": str(self.state)})

    def spawn(self, *args):
        return spawn("up", self.file, *args, env={"KVFERRY_STATE_DIR": str(self.state)})

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def pid(self, name):
        return next(p["pid"] for p in self.status()["processes"] if p["name"] == name)

    def ports(self):
        processes = json.loads(self.run("plan", "--json").stdout)["processes"]
        return [port for process in processes for port in process["ports"]]

    def complete(self):
        body = {"model": "m", "prompt": "word " * 300, "max_tokens": 4}
        url = f"http://127.0.0.1:{self.port}/v1/completions"
        return httpx.post(url, json=body, timeout=60, trust_env=False)

    def assert_nothing_is_left(self):
        assert not processes_using(self.state)
        assert not any(map(is_listening, self.ports()))


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path / "t.yaml", tmp_path / "state", free_port())
    rig.write(TOPOLOGY)
    yield rig
    for process in processes_using(rig.state):
        process.kill()


def read_until(process, text):
    lines = []
    while text not in "".join(lines):
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def test_up_status_logs_and_down(rig):
    up = rig.run("up", "--detach")
    assert up.returncode == 0, up.stderr
    assert "decode-1: ready" in up.stderr and f"127.0.0.1:{rig.port}" in up.stdout
    assert rig.complete().headers["x-kvferry-prefill"] == "prefill-0"
    assert [p["state"] for p in rig.status()["processes"]] == ["ready"] * 4
    assert "already running" in rig.run("up").stderr
    logs = rig.run("logs", "decode").stdout
    assert "decode-0 | " in logs and "prefill-0 | " not in logs
    rig.file.write_text("name: [broken")
    assert rig.run("down").stdout == "t is stopped.\n"
    rig.write(TOPOLOGY)
    rig.assert_nothing_is_left()
    assert rig.run("down").stdout == "t was not running.\n"
    assert rig.run("status").returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["router: waiting", "Ready"])
def test_nothing_outlives_an_interrupted_or_killed_up(rig, number, moment):
    with rig.spawn(*["--detach"] * (moment != "Ready")) as up:
        read_until(up, moment)
        os.killpg(up.pid, number)
        assert "Traceback" not in up.stdout.read()
    if number == signal.SIGKILL:
        wait_for(lambda: not processes_using(rig.state))
    rig.assert_nothing_is_left()


def test_engines_end_when_their_supervisor_is_killed(rig):
    assert rig.run("up", "--detach").returncode == 0
    os.kill(json.loads((rig.state / "t/run.json").read_text())["supervisor_pid"], signal.SIGKILL)
    wait_for(lambda: not processes_using(rig.state))
    rig.assert_nothing_is_left()


def test_an_engine_that_dies_in_start_up_stops_everything_and_shows_its_log(rig):
    rig.write(TOPOLOGY.replace("replicas: 1", "env: {PYTHONHASHSEED: nonsense}"))
    result = rig.run("up", "--detach")
    assert result.returncode == 1
    assert "prefill-0: exited with code 1" in result.stderr
    assert "PYTHONHASHSEED must be" in result.stderr
    rig.assert_nothing_is_left()
    assert rig.status()["state"] == "failed"


def test_a_start_that_takes_too_long_is_stopped(rig):
    rig.write(TOPOLOGY + "ready_timeout: 10ms\n")
    assert "raise `ready_timeout`" in rig.run("up").stderr
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("index", [0, -1], ids=["router", "side channel"])
def test_a_port_in_use_is_named_before_anything_starts(rig, index):
    port = rig.ports()[index]
    with socket.create_server(("127.0.0.1", port)):
        result = rig.run("up")
    assert result.returncode == 1
    assert f"port {port} " in result.stderr and f"pid {os.getpid()}" in result.stderr
    assert not list(rig.state.glob("t/logs/*"))


def test_down_leaves_alone_a_stranger_that_has_a_recorded_process_id(rig):
    assert rig.run("up", "--detach").returncode == rig.run("down").returncode == 0
    with subprocess.Popen(["sleep", "60"]) as stranger:
        run = json.loads((rig.state / "t/run.json").read_text())
        run["supervisor_pid"] = run["processes"][0]["pid"] = stranger.pid
        (rig.state / "t/run.json").write_text(json.dumps(run))
        assert rig.run("down").returncode == 0
        assert stranger.poll() is None
        stranger.kill()
