"""Starts one process of a plan, the same way on every target. Standard library only.

It fills in the run-time references and becomes the process. A small companion stays behind: it
keeps the process registered with the router, and ends whatever is left when the process or its
owner goes away.
"""

import argparse
import contextlib
import http.client
import json
import os
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from kvferry_deploy import reaper
from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN, Process
from kvferry_deploy.refs import Fact, Facts, Ref, resolve

MARK = "KVFERRY_LAUNCH"
REGISTER_INTERVAL_S = 2.0
POLL_S = 0.2
ORPHAN_GRACE_S = 5.0

Spec = dict[str, Any]  # A `Process` as JSON.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def spec_json(process: Process) -> str:
    return json.dumps(asdict(process))


def command(spec: Path, facts: Facts, *, lifeline: bool = False) -> list[str]:
    options = [f"--{fact.replace('_', '-')}={value}" for fact, value in facts.items()]
    return ["-m", "kvferry_deploy.launcher", str(spec), *options, *["--lifeline"] * lifeline]


def main() -> NoReturn:
    if MARK not in os.environ:  # The reaper sees only the variables that a program started with.
        os.execve(sys.executable, sys.orig_argv, os.environ | {MARK: uuid.uuid4().hex})
    args = _parser().parse_args()
    spec: Spec = json.loads(args.spec.read_bytes())
    facts = _facts(spec, args)
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # The reaper ends whole groups, so share none with the caller.
    for admission in spec["admissions"]:
        _text(admission["record"], facts)  # A missing node address fails here, not unseen later.
    process_id = os.getpid()
    if os.fork() == 0:
        _accompany(spec, facts, process_id, args.lifeline)
    for parts in spec["start_after"]:
        url = _text(parts, facts)
        print(f"kvferry: waiting for the engine at {url}, which shares a device", flush=True)
        while not _succeeds(urllib.request.Request(url)):
            time.sleep(POLL_S)
    if args.lifeline:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    environment = _environment(spec, facts)
    *setup, words = ([_text(p, facts) for p in argv] for argv in (*spec["setup"], spec["argv"]))
    for step in setup:
        if subprocess.run(step, env=environment).returncode:
            sys.exit(f"kvferry: {spec['name']} was not started, since `{shlex.join(step)}` failed.")
    os.execvpe(words[0], words, environment)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--own-address", required=True)
    parser.add_argument("--leader-address", required=True)
    parser.add_argument("--router-address", required=True)
    parser.add_argument("--node-addresses")
    parser.add_argument("--node-index")
    parser.add_argument("--incarnation", default=uuid.uuid4().hex[:8])
    parser.add_argument("--lifeline", action="store_true", help="stop when standard input closes")
    return parser


def _facts(spec: Spec, args: argparse.Namespace) -> Facts:
    return {
        Fact.OWN_ADDRESS: args.own_address,
        Fact.LEADER_ADDRESS: args.leader_address,
        Fact.NODE_ADDRESSES: args.node_addresses or args.leader_address,
        Fact.ROUTER_ADDRESS: args.router_address,
        Fact.NODE_INDEX: args.node_index or str(spec["node_index"]),
        Fact.INCARNATION: args.incarnation,
        Fact.PYTHON: sys.executable,
        Fact.DEVICES: _devices(spec["devices"], spec["device_variable"]),
    }


def _devices(positions: list[int], variable: str | None) -> str:
    """Stay inside the devices that the shell or the scheduler has given us."""
    if variable is None or variable not in os.environ:
        return ",".join(map(str, positions))
    given = os.environ[variable].replace(",", " ").split()
    if positions and max(positions) >= len(given):
        sys.exit(
            f"kvferry: the plan needs {max(positions) + 1} devices on this host, but {variable} "
            f"lists {len(given)}. List more, or set `devices` in the site file."
        )
    return ",".join(given[position] for position in positions)


def _text(parts: list[Any], facts: Facts) -> str:
    return resolve((part if isinstance(part, str) else Ref(**part) for part in parts), facts)


def _environment(spec: Spec, facts: Facts) -> Mapping[str, str]:
    withheld = {CONTROL_TOKEN, API_KEY} - set(spec["secrets"])
    inherited = {k: v for k, v in os.environ.items() if k not in withheld and k not in spec["env"]}
    return inherited | {k: _text(v, facts) for k, v in spec["env"].items() if v is not None}


def _accompany(spec: Spec, facts: Facts, process_id: int, lifeline: bool) -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # Leave last, so that nothing is left unwatched.
    for admission in spec["admissions"]:
        threading.Thread(target=_keep_registered, args=(admission, facts), daemon=True).start()
    while os.getppid() == process_id:
        owner_is_gone, _, _ = select.select([0] if lifeline else [], [], [], POLL_S)
        if owner_is_gone:
            break
    reaper.stop(MARK, os.environ[MARK], ORPHAN_GRACE_S)
    os._exit(0)


def _keep_registered(admission: Spec, facts: Facts) -> NoReturn:
    """Repeating the record is how a restarted router finds its engines again."""
    request = urllib.request.Request(
        _text(admission["register_url"], facts),
        data=_text(admission["record"], facts).encode(),
        headers={
            "Authorization": f"Bearer {os.environ[CONTROL_TOKEN]}",
            "Content-Type": "application/json",
        },
        method="PUT",
    )
    while True:
        time.sleep(REGISTER_INTERVAL_S if _succeeds(request) else POLL_S)


def _succeeds(request: urllib.request.Request) -> bool:
    with (
        contextlib.suppress(OSError, http.client.HTTPException),
        _direct.open(request, timeout=REGISTER_INTERVAL_S),
    ):
        return True
    return False


if __name__ == "__main__":
    main()
