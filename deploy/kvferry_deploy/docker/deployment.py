"""Drives Docker Compose on each host, through DOCKER_HOST."""

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

from kvferry_deploy import changes
from kvferry_deploy.declared import DeclaredDeployment, Survey
from kvferry_deploy.docker import compose
from kvferry_deploy.plan import ROUTER, Group, Plan, Process
from kvferry_deploy.programs import Command
from kvferry_deploy.refs import resolve
from kvferry_deploy.status import DeployError, ProcessStatus, State
from kvferry_deploy.store import Origin, write_whole

Report = dict[str, Any]  # From `docker inspect`.


class DockerDeployment(DeclaredDeployment):
    def start(self, origin: Origin) -> None:
        if not self.plan.cluster.hosts and len(self.plan.hosts) > 1:
            raise DeployError(f"this needs {len(self.plan.hosts)} `hosts` in the site file.")
        super().start(origin)

    def _create(self) -> None:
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
        self.store.issue_secrets(plan, self.store.kept_secrets())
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
        return self._docker(plan, host, "compose", "--file", str(file), *words)

    def _docker(self, plan: Plan, host: str, *words: str) -> Command:
        daemon = plan.cluster.docker_hosts.get(host)
        env = self.store.kept_secrets() | ({"DOCKER_HOST": daemon} if daemon else {})
        return Command(["docker", *words], env)

    def _survey(self) -> Survey | None:
        with ThreadPoolExecutor() as pool:
            found = dict(chain.from_iterable(pool.map(self._containers, self.plan.hosts)))
        if not found:
            return None
        groups = self.plan.groups
        return Survey([_status(g, p, found.get(p.name)) for g in groups for p in g.processes])

    def _containers(self, host: str) -> list[tuple[str, Report]]:
        """`compose ps` does not count restarts, and Docker restarts too quickly to be caught."""
        ours = f"--filter=label=com.docker.compose.project={compose.project(self.plan)}"
        ids = self._docker(self.plan, host, "ps", "--all", "--quiet", ours).run().split()
        reports = json.loads(self._docker(self.plan, host, "inspect", *ids).run()) if ids else []
        return [(r["Config"]["Labels"]["com.docker.compose.service"], r) for r in reports]

    def _url(self) -> str:
        plan = compose.with_addresses(self.plan)
        return resolve(plan.gateway.url, plan.known_addresses(plan.groups[0], plan.router))

    def _log_command(self, name: str, num_lines: int, follow: bool) -> Command:
        host = next(process.host for process in self.plan.processes if process.name == name)
        options = ["--no-log-prefix", "--no-color", f"--tail={num_lines}", *["--follow"] * follow]
        return self._compose(self.plan, host, "logs", *options, name)


def _status(group: Group, process: Process, container: Report | None) -> ProcessStatus:
    if container is None:
        return ProcessStatus(process.name, group.role, State.FAILED, "it has no container")
    now, restarts = container["State"], container["RestartCount"]
    health = now.get("Health") or {}
    if now["Status"] not in ("running", "created"):
        state, detail = State.FAILED, f"exited with code {now['ExitCode']}"
    elif health.get("Status") == "healthy":
        state, detail = State.READY, ""
    elif restarts:
        state, detail = State.FAILED, "ended, and was started again"
    else:
        state, detail = State.STARTING, (health.get("Log") or [{}])[-1].get("Output", "").strip()
    return ProcessStatus(
        process.name, group.role, state, detail, host=process.host, restarts=restarts
    )
