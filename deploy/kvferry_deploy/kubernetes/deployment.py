"""Applies, inspects and deletes a deployment's objects, through kubectl."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from kvferry_deploy.declared import DeclaredDeployment, Survey
from kvferry_deploy.kubernetes import manifests, names
from kvferry_deploy.kubernetes.names import Manifest
from kvferry_deploy.plan import ROUTER, Plan
from kvferry_deploy.programs import Command
from kvferry_deploy.refs import Fact, resolve
from kvferry_deploy.status import DeployError, ProcessStatus, State

SETS = "leaderworkersets.leaderworkerset.x-k8s.io"
MONITORS = "podmonitors.monitoring.coreos.com"
OTHER_KINDS = (
    "services",
    "configmaps",
    "secrets",
    "networkpolicies",
    "rolebindings",
    "roles",
    "serviceaccounts",
)


class KubernetesDeployment(DeclaredDeployment):
    def _create(self) -> None:
        self._move_to(self.plan)

    def stop(self) -> bool:
        was_running = self.is_running()
        # The router goes first, and finishes its open requests while the engines still run.
        for role in (ROUTER, None):
            self._delete(self._workload_kinds, role)
            self._delete(["pods"], role)  # This waits until they have gone.
        monitors = [MONITORS] * bool(self.plan.cluster.kubernetes.prometheus_namespace)
        self._delete([*OTHER_KINDS, *monitors], None)
        return was_running

    @contextmanager
    def reach(self, url: str) -> Iterator[str]:
        if "KUBERNETES_SERVICE_HOST" in os.environ:  # This is a pod.
            yield url
            return
        service, port = names.name(self.plan, ROUTER), self.plan.router.ports["HTTP"]
        forward = ["port-forward", "--address=127.0.0.1", f"service/{service}", f":{port}"]
        with self._kubectl(*forward).running() as line:
            if not (found := re.match(r"Forwarding from (\S+)", line)):
                raise DeployError(f"kubectl cannot forward a port to the router: {line}")
            yield f"http://{found[1]}"

    def _move_to(self, plan: Plan) -> None:
        wanted = [*self._secret(plan), *manifests.objects(plan)]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": wanted})
        apply = self._kubectl(
            "apply", "--server-side", "--force-conflicts", "--field-manager=kvferry"
        )
        Command([*apply.words, "--dry-run=server", "--filename=-"]).run(listed)  # All or nothing.
        Command([*apply.words, "--filename=-"]).run(listed)
        kept = {(item["kind"], item["metadata"]["name"]) for item in wanted}
        for item in self._get([*self._workload_kinds, "services"]):
            kind, name = item["kind"], item["metadata"]["name"]
            if (kind, name) not in kept and not item["metadata"].get("ownerReferences"):
                self._kubectl("delete", "--wait=false", f"{kind}/{name}").run()

    def _secret(self, plan: Plan) -> list[Manifest]:
        """A Secret that somebody else made is used as it is, and never changed or deleted."""
        name = names.name(plan, "secrets")
        reply = self._kubectl("get", f"secret/{name}", "--ignore-not-found", "--output=json").run()
        found = json.loads(reply or "{}")
        held = {
            key: base64.b64decode(value).decode() for key, value in found.get("data", {}).items()
        }
        values = self.store.issue_secrets(plan, held)
        if found and names.INSTANCE not in found["metadata"].get("labels", {}):
            if missing := sorted(values.keys() - held.keys()):
                raise DeployError(f"the Secret {name} lacks the keys {', '.join(missing)}.")
            return []
        data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
        return [names.manifest(plan, "v1", "Secret", name, data=data)]

    def _survey(self) -> Survey | None:
        items = self._get([*self._workload_kinds, "pods"])
        if not items:
            return None
        pods = [item for item in items if item["kind"] == "Pod"]
        processes = [process for pod in pods for process in _processes(pod)]
        processes.sort(key=lambda process: (process.role != ROUTER, process.name))
        workloads = [item for item in items if item["kind"] != "Pod"]
        num_pods = sum(map(_num_pods, workloads))
        return Survey(processes, len(pods) == num_pods and all(map(_is_rolled_out, workloads)))

    def _url(self) -> str:
        parts = (names.name(self.plan, ROUTER), self.plan.cluster.kubernetes.namespace)
        return resolve(self.plan.gateway.url, {Fact.ROUTER_ADDRESS: ".".join(filter(None, parts))})

    def _log_command(self, name: str, num_lines: int, follow: bool) -> Command:
        pod, _, container = name.partition("/")
        which = f"--container={container}" if container else "--all-containers"
        return self._kubectl("logs", pod, which, f"--tail={num_lines}", *["--follow"] * follow)

    @cached_property
    def _workload_kinds(self) -> list[str]:
        """A cluster need not have LeaderWorkerSet until a replica spans nodes."""
        has_sets = f"{SETS.partition('.')[2]}/v1" in self._kubectl("api-versions").run().split()
        return ["deployments", *[SETS] * has_sets]

    def _get(self, kinds: list[str]) -> list[Manifest]:
        ours = f"--selector={names.selector(names.labels(self.plan))}"
        return list(
            json.loads(self._kubectl("get", ",".join(kinds), ours, "--output=json").run())["items"]
        )

    def _delete(self, kinds: list[str], role: str | None) -> None:
        ours = f"--selector={names.selector(names.labels(self.plan, role))}"
        self._kubectl("delete", ",".join(kinds), ours, "--ignore-not-found").run()

    def _kubectl(self, *words: str) -> Command:
        site = self.plan.cluster.kubernetes
        given = {"context": site.context, "namespace": site.namespace}
        return Command(["kubectl", *(f"--{k}={v}" for k, v in given.items() if v), *words])


def _num_pods(workload: Manifest) -> int:
    spec = workload["spec"]
    return int(spec["replicas"] * spec.get("leaderWorkerTemplate", {}).get("size", 1))


def _is_rolled_out(workload: Manifest) -> bool:
    status, generation = workload.get("status", {}), workload["metadata"]["generation"]
    is_seen = status.get("observedGeneration", generation) == generation
    return bool(is_seen and status.get("updatedReplicas") == workload["spec"]["replicas"])


def _processes(pod: Manifest) -> Iterator[ProcessStatus]:
    metadata, containers = pod["metadata"], pod["spec"]["containers"]
    reports = {report["name"]: report for report in pod["status"].get("containerStatuses", ())}
    for container in containers:
        report = reports.get(container["name"], {})
        yield ProcessStatus(
            metadata["name"] + f"/{container['name']}" * (len(containers) > 1),
            metadata["labels"][names.COMPONENT],
            *_state(pod, report),
            host=pod["spec"].get("nodeName"),
            restarts=report.get("restartCount", 0),
        )


def _state(pod: Manifest, report: Manifest) -> tuple[State, str]:
    if "deletionTimestamp" in pod["metadata"]:
        return State.UPDATING, "draining"
    if report.get("ready"):
        return State.READY, ""
    state = report.get("state", {})
    if ended := state.get("terminated") or report.get("lastState", {}).get("terminated"):
        return State.FAILED, f"exited with code {ended['exitCode']} ({ended.get('reason')})"
    held_up = [state.get("waiting", {}), *pod["status"].get("conditions", ())]
    details = (item.get("message") or item.get("reason") for item in held_up)
    return State.STARTING, next(filter(None, details), "")
