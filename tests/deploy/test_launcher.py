import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

import kvferry_deploy
from kvferry_deploy import codec, launcher
from kvferry_deploy.plan import Launch, Process
from kvferry_deploy.refs import Fact, Ref
from tests.support.cli import wait_for

ADDRESSES = dict.fromkeys((Fact.OWN_ADDRESS, Fact.LEADER_ADDRESS, Fact.ROUTER_ADDRESS), "127.0.0.1")
FACTS = ADDRESSES | {Fact.REPLICA: "r"}
AWKWARD = "a b 'c' \"d\" $(e) ${F} <own_address>\n語"


def launch(tmp_path, script, *args, env=None, inherited=None, **fields):
    argv = ((Ref(Fact.PYTHON),), ("-c",), (script,), *args)
    spec = tmp_path / "spec.json"
    spec.write_text(codec.dumps(Launch(Process("p", "h", argv, env or {}, {}, **fields))))
    # -S leaves out site-packages: the launcher must need only the standard library.
    package_root = {"PYTHONPATH": str(Path(kvferry_deploy.__file__).parent.parent)}
    return subprocess.Popen(
        [sys.executable, "-S", "-m", *launcher.arguments(spec, FACTS, lifeline=True)],
        env=os.environ | package_root | (inherited or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def own_line(process):
    return next(line for line in process.stdout if not line.startswith("kvferry: "))


def test_the_process_gets_its_words_and_variables_unchanged_and_no_secret(tmp_path):
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    env = {"KEPT": (AWKWARD,), "GONE": None, "GPUS": (Ref(Fact.DEVICES),)}
    inherited = {"GONE": "1", "GPUS": "4,5,GPU-ab", "KVFERRY_CONTROL_TOKEN": "secret"}
    fields = {"devices": (1, 2), "device_variable": "GPUS"}
    args = [(AWKWARD,), (Ref(Fact.OWN_ADDRESS),)]
    with launch(tmp_path, script, *args, env=env, inherited=inherited, **fields) as process:
        argv, environ = json.loads(own_line(process))
    assert argv == [AWKWARD, "127.0.0.1"]
    assert (environ["KEPT"], environ["GPUS"]) == (AWKWARD, "5,GPU-ab")
    assert not {"GONE", "KVFERRY_CONTROL_TOKEN"} & environ.keys()


def test_it_never_reaches_past_the_devices_it_was_given(tmp_path):
    fields = {"devices": (0, 1), "device_variable": "GPUS"}
    with launch(tmp_path, "pass", inherited={"GPUS": "3"}, **fields) as process:
        assert "needs 2 devices on this host, but GPUS lists 1" in process.stdout.read()
    assert process.returncode == 1


SPAWNER = """
import subprocess, sys, time
stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(99)"
for options in ({"env": {}}, {"start_new_session": True}):
    child = subprocess.Popen([sys.executable, "-uc", stubborn], stdout=subprocess.PIPE, **options)
    child.stdout.readline()
    print(child.pid, flush=True)
time.sleep(99)
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_children_end_with_the_process_and_the_process_with_its_owner(tmp_path):
    killed, orphaned = (launch(folder, SPAWNER) for folder in (tmp_path, tmp_path.parent))
    with killed, orphaned:
        pids = [int(own_line(p)) for p in (killed, orphaned) for _ in range(2)]
        processes = [psutil.Process(pid) for pid in (*pids, orphaned.pid)]
        killed.kill()
        orphaned.stdin.close()
        wait_for(lambda: all(map(is_gone, processes)), timeout_s=30)
