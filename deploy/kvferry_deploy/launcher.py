"""Starts one process of a plan, the same way on every target. Standard library only.

It fills in the run-time references, leaves a companion behind, and becomes the process.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from kvferry_deploy import codec, control, network, requirements, tether
from kvferry_deploy.companion import MARK, Companion
from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN, ROUTER, Launch, Process
from kvferry_deploy.refs import Fact, Facts, resolve
from kvferry_deploy.status import DeployError
from kvferry_deploy.unpacker import CARRIED

MODULE = "kvferry_deploy.launcher"


def arguments(spec: str | Path, facts: Facts, *, lifeline: bool = False) -> list[str]:
    options = [f"{_option(fact)}={value}" for fact, value in facts.items()]
    return [MODULE, str(spec), *options, *["--lifeline"] * lifeline]


def new_incarnation() -> str:
    return uuid.uuid4().hex[:8]


def main() -> NoReturn:
    if MARK not in os.environ:  # The reaper sees only the variables that a program started with.
        os.execve(sys.executable, sys.orig_argv, os.environ | {MARK: uuid.uuid4().hex})
    args = _parser().parse_args()
    launch = codec.loads(Launch, args.spec.read_text())
    process = launch.process
    _require_secrets(process)
    contact_file = (
        Path(os.environ[control.CONTACT_FILE]) if control.CONTACT_FILE in os.environ else None
    )
    tethers, facts = _tie(launch, _facts(process, args))
    if contact_file:
        contact_file.write_text(codec.dumps(control.Contact.of(launch, facts)))
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # The reaper ends whole groups, so share none with the caller.
    companion = Companion(launch, facts, tethers, args.lifeline)
    _say(f"{process.name} runs at {facts[Fact.OWN_ADDRESS]} as pid {os.getpid()}")
    if os.fork() == 0:
        companion.run()
    if args.lifeline:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _become(process, facts)


def _become(process: Process, facts: Facts) -> NoReturn:
    for url in (resolve(text, facts) for text in process.start_after):
        _say(f"waiting for the engine at {url}, which shares a device")
        while not control.call(url).is_success:
            time.sleep(control.POLL_S)
    environment = _environment(process, facts)
    *setup, words = ([resolve(w, facts) for w in argv] for argv in (*process.setup, process.argv))
    for step in setup:
        if subprocess.run(step, env=environment).returncode:
            raise DeployError(f"{process.name} was not started, since `{shlex.join(step)}` failed.")
    os.execvpe(words[0], words, environment)


def _say(text: str) -> None:
    print(f"kvferry: {text}", flush=True)


def _option(fact: Fact) -> str:
    return f"--{fact.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    for fact in (Fact.OWN_ADDRESS, Fact.LEADER_ADDRESS, Fact.ROUTER_ADDRESS, Fact.REPLICA):
        parser.add_argument(_option(fact), required=True)
    parser.add_argument("--node-addresses")
    parser.add_argument("--incarnation", default=new_incarnation())
    parser.add_argument("--lifeline", action="store_true", help="stop when standard input closes")
    return parser


def _require_secrets(process: Process) -> None:
    for name in (*process.secrets, *[CONTROL_TOKEN] * bool(process.admissions)):
        if not os.environ.get(name):
            raise DeployError(f"{process.name} needs the secret {name}, which is not set.")


def _facts(process: Process, args: argparse.Namespace) -> Facts:
    own = network.reachable_address(args.own_address)
    leader = own if args.leader_address == args.own_address else args.leader_address
    return {
        Fact.OWN_ADDRESS: own,
        Fact.LEADER_ADDRESS: leader,
        Fact.NODE_ADDRESSES: args.node_addresses or leader,
        Fact.ROUTER_ADDRESS: args.router_address,
        Fact.NODE_INDEX: str(process.node_index),
        Fact.REPLICA: args.replica,
        Fact.INCARNATION: args.incarnation,
        Fact.PYTHON: sys.executable,
        Fact.DEVICES: _devices(process.devices, process.device_variable),
    }


def _tie(launch: Launch, facts: Facts) -> tether.Tied:
    if launch.tether_port is None:
        return [], facts
    _say(f"waiting for the other members of {facts[Fact.REPLICA]}")
    port, token = launch.tether_port, os.environ.get(CONTROL_TOKEN, "")
    if launch.is_leader:
        tethers, shared = tether.lead(port, launch.num_followers, token, facts)
    else:
        tethers, shared = tether.follow(port, launch.process.name, token, facts)
    return tethers, {**facts, **shared}


def _devices(positions: tuple[int, ...], variable: str | None) -> str:
    """Stay inside the devices that the shell or the scheduler has given us."""
    if variable is None or variable not in os.environ:
        return ",".join(map(str, positions))
    given = os.environ[variable].replace(",", " ").split()
    if positions and max(positions) >= len(given):
        raise DeployError(
            f"the plan needs {max(positions) + 1} devices on this host, but {variable} "
            f"lists {len(given)}. List more, or set `devices` in the site file."
        )
    return ",".join(given[position] for position in positions)


def _environment(process: Process, facts: Facts) -> Mapping[str, str]:
    withheld = () if process.name == ROUTER else (CONTROL_TOKEN, API_KEY)
    env = {k: v for k, v in os.environ.items() if k not in withheld and k not in process.env}
    env |= {k: resolve(v, facts) for k, v in process.env.items() if v is not None}
    if CARRIED in os.environ:
        paths = [env.get("PYTHONPATH"), *[os.environ[CARRIED]] * ("PYTHONPATH" in process.env)]
        paths += [requirements.folder()] * (process.name == ROUTER)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return env


if __name__ == "__main__":
    try:
        main()
    except (DeployError, OSError) as error:
        sys.exit(f"kvferry: {error}")
