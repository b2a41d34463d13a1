"""Starts processes in Ray's placement groups. Ray frees them all if the supervisor is killed."""

import contextlib
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import kvferry_deploy
from kvferry_deploy import carrier, codec, launcher, network
from kvferry_deploy.plan import CONTROL_TOKEN, ROUTER, Group, Launch, Plan
from kvferry_deploy.ray.node import Node
from kvferry_deploy.refs import Facts
from kvferry_deploy.status import DeployError
from kvferry_deploy.store import Store
from kvferry_deploy.supervision.runner import Launched, Runner

CALL_TIMEOUT_S = 120.0
_JOIN_FIX = "Run `up` on one of its nodes, or start a private Ray with `ray_address: local`."
TOKEN_SHARE = 0.001  # A bundle has to ask for something.


@dataclass
class Berth:
    actor: Any
    folder: str
    devices: list[str]


class Remote:
    """A process on a node. Its output is copied to the deployment's folder."""

    def __init__(self, actor: Any, name: str, pid: int | None, log: Path) -> None:
        self.pid = pid
        self._actor, self._name, self._log = actor, name, log

    def poll(self) -> int | None:
        try:
            code, output = ray.get(self._actor.poll.remote(self._name))
        except ray.exceptions.RayError as error:
            code, output = -signal.SIGKILL, f"kvferry: Ray has lost it: {error}\n".encode()
        with contextlib.suppress(OSError), self._log.open("ab") as log:
            log.write(output)
        return code  # type: ignore[no-any-return]

    def stop(self, grace_s: float) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.stop.remote(self._name, grace_s))
            self.poll()


class RayRunner(Runner):
    def __init__(self, plan: Plan, store: Store, secrets: Mapping[str, str]) -> None:
        super().__init__(plan, store, secrets)
        try:
            ray.init(plan.cluster.ray_address, log_to_driver=False, include_dashboard=False)
        except (ray.exceptions.RayError, ConnectionError, RuntimeError, ValueError) as error:
            raise DeployError(f"cannot join Ray. {error}\n{_JOIN_FIX}") from None
        ray.cloudpickle.register_pickle_by_value(kvferry_deploy)
        interface = plan.cluster.interface
        own = network.interface_address(interface) if interface else ray.util.get_node_ip_address()
        self._router = {plan.router.host: own}
        self._node = ray.remote(Node)
        self._placements: dict[str, Any] = {}
        self._berths: dict[str, dict[str, Berth]] = {}  # By group, then by host.

    def place(self, plan: Plan, group: Group) -> dict[str, str] | None:
        if group.role == ROUTER:
            return self._router
        self._leave(group)
        bundles = [_bundle(plan, group, host) for host in group.hosts]
        if group.name not in self._placements:
            name = f"kvferry-{plan.name}-{group.name}-{launcher.new_incarnation()}"
            self._placements[group.name] = ray.util.placement_group(bundles, "STRICT_SPREAD", name)
        if not self._placements[group.name].wait(timeout_seconds=1):
            return None
        actors = [self._actor(group, index, bundle) for index, bundle in enumerate(bundles)]
        cluster, addresses = plan.cluster, dict(self._router)
        berths = self._berths[group.name] = {}
        with _explained():
            for host, actor in zip(group.hosts, actors, strict=True):
                asked = actor.describe.remote(cluster.interface, cluster.ray_resource)
                folder, addresses[host], devices = ray.get(asked, timeout=CALL_TIMEOUT_S)
                berths[host] = Berth(actor, folder, devices)
        return addresses

    def spawn(self, plan: Plan, group: Group, launch: Launch, facts: Facts) -> Launched:
        if group.role == ROUTER:
            return super().spawn(
                replace(plan, cluster=replace(plan.cluster, python=None)), group, launch, facts
            )
        process = launch.process
        berth, held = self._berths[group.name][process.host], _devices(group, process.host)
        env = {name: self.secrets[name] for name in (CONTROL_TOKEN, *process.secrets)}
        if process.device_variable:  # The plan's positions count the whole host; Ray gives a part.
            env[process.device_variable] = ",".join(berth.devices)
            process = replace(process, devices=tuple(map(held.index, process.devices)))
        arguments = launcher.arguments(f"{berth.folder}/{process.name}.json", facts, lifeline=True)
        words = [f"{berth.folder}/{carrier.FILE_NAME}", *arguments]
        spec = codec.dumps(replace(launch, process=process))
        with _explained():
            asked = berth.actor.spawn.remote(process.name, spec, plan.cluster.python, words, env)
            pid = ray.get(asked, timeout=CALL_TIMEOUT_S)
        return Remote(berth.actor, process.name, pid, self.store.log(process.name))

    def release(self, group: Group) -> None:
        self._leave(group)
        if placement := self._placements.pop(group.name, None):
            ray.util.remove_placement_group(placement)

    def close(self) -> None:
        ray.shutdown()

    def _actor(self, group: Group, index: int, bundle: dict[str, float]) -> Any:
        return self._node.options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            resources={name: count for name, count in bundle.items() if name not in ("CPU", "GPU")},
            max_concurrency=len(group.processes) + 1,
            scheduling_strategy=PlacementGroupSchedulingStrategy(
                self._placements[group.name], index
            ),
        ).remote({carrier.FILE_NAME: carrier.script()})

    def _leave(self, group: Group) -> None:
        for berth in self._berths.pop(group.name, {}).values():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(berth.actor.clean.remote(), timeout=CALL_TIMEOUT_S)
            ray.kill(berth.actor)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise DeployError(str(getattr(error, "cause", error))) from None


def _devices(group: Group, host: str) -> list[int]:
    return sorted(
        {d for process in group.processes if process.host == host for d in process.devices}
    )


def _bundle(plan: Plan, group: Group, host: str) -> dict[str, float]:
    bundle = {"CPU": TOKEN_SHARE}
    if devices := _devices(group, host):
        bundle[plan.cluster.ray_resource] = len(devices)
    if host in plan.cluster.hosts:
        bundle[f"node:{network.reachable_address(plan.addresses.get(host, host))}"] = TOKEN_SHARE
    return bundle
