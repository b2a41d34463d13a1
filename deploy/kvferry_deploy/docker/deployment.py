"""Drives Docker Compose on each host, through DOCKER_HOST."""

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from kvferry_deploy import changes
from kvferry_deploy.declared import DeclaredDeployment, Survey
from kvferry_deploy.docker import compose
from kvferry_deploy.plan import ROUTER, Group, Plan
from kvferry_deploy.programs import Command
from kvferry_deploy.refs import resolve
from kvferry_deploy.status import DeployError, ProcessStatus, State
from kvferry_deploy.store import Origin, Run, write_whole


class DockerDeployment(DeclaredDeployment):
    def start(self, origin: Origin) -> None:
        if not self.plan.cluster.hosts and len(self.plan.hosts) > 1:
            raise DeployError(f"this needs {len(self.plan.hosts)} `hosts` in the site file.")
        self._record_start(origin, Run())
        self.store.issue_secrets(self.plan)
        self._each_host(self.plan, self.plan.groups, "up", "--detach", "--no-deps")

    def stop(self) -> bool:
        if not self.is_running():
            return False
        # The router goes first, and finishes its open requests while the engines still run.
        self._remove(group for group in self.plan.groups if group.role == ROUTER)
        with ThreadPoolExecutor() as pool:
            downs = [
                self._compose(self.plan, h, "down", "--remove-orphans") for h in self.plan.hosts
            ]
            list(pool.map(Command.run, downs))
        return True

    def _move_to(self, plan: Plan) -> None:
        """The stored plan follows each step, so an interrupted change can be repeated."""
        hosts = self.plan.cluster.docker_hosts | plan.cluster.docker_hosts
        both = replace(
            plan,
            addresses=self.plan.addresses | plan.addresses,
            cluster=replace(plan.cluster, docker_hosts=hosts),
        )
        running, deadline = list(self.plan.groups), 0.0
        while len(running) != len(plan.groups) or any(g not in running for g in plan.groups):
            survey = self._survey() or Survey([])
            ready = {p.name for p in survey.processes if p.state is State.READY}
            unready = {g.name for g in running if any(p.name not in ready for p in g.processes)}
            step = changes.next_step(running, unready, plan.groups)
            if step is None:
                if time.monotonic() > deadline > 0:
                    raise DeployError(f"{', '.join(sorted(unready))} did not become ready.")
                deadline = deadline or time.monotonic() + plan.ready_timeout_s
                time.sleep(self.poll_s)
                continue
            self._remove(step.stop)
            running, deadline = [g for g in running if g not in step.stop] + list(step.start), 0.0
            if any(group.role == ROUTER for group in running):
                self.plan = replace(both, groups=tuple(running))
                self.store.write(self.plan)
            self._each_host(both, step.start, "up", "--detach", "--no-deps", "--force-recreate")

    def _remove(self, groups: Iterable[Group]) -> None:
        groups = list(groups)
        self._each_host(self.plan, groups, "stop")  # This runs the hook that drains.
        self._each_host(self.plan, groups, "rm", "--force")

    def _each_host(self, plan: Plan, groups: Iterable[Group], *words: str) -> None:
        services: dict[str, list[str]] = {}
        for process in (process for group in groups for process in group.processes):
            services.setdefault(process.host, []).append(process.name)
        commands = [self._compose(plan, host, *words, *names) for host, names in services.items()]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Command.run, commands))

    def _compose(self, plan: Plan, host: str, *words: str) -> Command:
        self.store.create()
        file = self.store.specs / f"compose.{host}.yaml"
        write_whole(file, compose.compose_file(plan, host))
        daemon = plan.cluster.docker_hosts.get(host)
        env = self.store.kept_secrets() | ({"DOCKER_HOST": daemon} if daemon else {})
        return Command(["docker", "compose", "--file", str(file), *words], env)

    def _survey(self) -> Survey | None:
        asks = [
            self._compose(self.plan, h, "ps", "--all", "--format=json") for h in self.plan.hosts
        ]
        with ThreadPoolExecutor() as pool:
            lines = [line for reply in pool.map(Command.run, asks) for line in reply.splitlines()]
        found = {entry["Service"]: entry for entry in map(json.loads, lines)}
        if not found:
            return None
        return Survey(
            [
                ProcessStatus(p.name, group.role, *_state(found.get(p.name)), host=p.host)
                for group in self.plan.groups
                for p in group.processes
            ]
        )

    def _url(self) -> str:
        plan = compose.with_addresses(self.plan)
        return resolve(plan.gateway.url, plan.known_addresses(plan.groups[0], plan.router))

    def _log_command(self, name: str, num_lines: int, follow: bool) -> Command:
        host = next(process.host for process in self.plan.processes if process.name == name)
        options = ["--no-log-prefix", "--no-color", f"--tail={num_lines}", *["--follow"] * follow]
        return self._compose(self.plan, host, "logs", *options, name)


def _state(container: dict[str, Any] | None) -> tuple[State, str]:
    if container is None:
        return State.FAILED, "it has no container"
    if container["State"] not in ("running", "created"):
        return State.FAILED, container["Status"]
    return (
        (State.READY, "")
        if container["Health"] == "healthy"
        else (State.STARTING, container["Status"])
    )
