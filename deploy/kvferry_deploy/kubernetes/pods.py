"""Pod templates. A pool's first replica stands for all of them: each pod has its own address."""

import json
import math
from dataclasses import replace

from kvferry_deploy import carrier, codec, containers, control, launcher
from kvferry_deploy.kubernetes import names
from kvferry_deploy.kubernetes.names import Manifest
from kvferry_deploy.plan import ROUTER, Group, Plan, Process
from kvferry_deploy.refs import Fact, Ref, Text, resolve

PROBE_PERIOD_S = 5
ROUTER_RESOURCES = {"requests": {"cpu": "1", "memory": "1Gi"}}


def specs(plan: Plan, group: Group) -> dict[str, str]:
    """The launchers' instructions, by the index of the pod and then of the container."""
    return {
        f"{node}-{position}.json": _spec(plan, group, process)
        for node in range(len(group.hosts))
        for position, process in enumerate(_on_node(group, node))
    }


def config_name(plan: Plan, part: str, data: dict[str, str]) -> str:
    """A new name for new content is what makes the pods roll."""
    return names.name(plan, f"{part}-{codec.digest(json.dumps(data))}")


def code() -> dict[str, str]:
    return {carrier.FILE_NAME: carrier.script()}


def template(plan: Plan, group: Group, node: int = 0) -> Manifest:
    """Node 1 stands for all of a replica's later nodes."""
    is_router = group.role == ROUTER
    volumes = _volumes(plan, group)
    mounts = [mount for _, mount in volumes]
    spec = {
        "containers": [
            _container(plan, group, process, position) | {"volumeMounts": mounts}
            for position, process in enumerate(_on_node(group, node))
        ],
        "volumes": [volume for volume, _ in volumes],
        "terminationGracePeriodSeconds": math.ceil(plan.drain_timeout_s + plan.stop_timeout_s),
        "shareProcessNamespace": True,  # Or nothing inside could end the engine, as pid 1.
        "enableServiceLinks": False,  # They would collide with the VLLM_ and KVFERRY_ variables.
        "automountServiceAccountToken": is_router,
    }
    metadata: Manifest = {
        "labels": names.labels(plan, group.role) | {names.GENERATION: names.generation(plan)}
    }
    site = plan.cluster.kubernetes
    if is_router:
        spec["serviceAccountName"] = names.name(plan, ROUTER)
        spec |= {key: value for key, value in site.pod.items() if key == "imagePullSecrets"}
    else:
        metadata["annotations"] = site.annotations | {names.ENGINES: _engine_records(group)}
        spec |= {
            k: spec[k] + v if isinstance(spec.get(k), list) else v for k, v in site.pod.items()
        }
    return {"metadata": metadata, "spec": spec}


def port_names(group: Group) -> dict[int, str]:
    """Of the HTTP servers, which have the same ports in each of a replica's pods."""
    ports = dict.fromkeys(port for process in group.processes for port in process.http_ports)
    return {port: "http" + f"-{index}" * bool(index) for index, port in enumerate(ports)}


def _on_node(group: Group, node: int) -> list[Process]:
    return [process for process in group.processes if process.node_index == node]


def _spec(plan: Plan, group: Group, process: Process) -> str:
    """A container sees only its own devices. Its pod is nowhere in particular."""
    own = replace(process, host="pod", devices=tuple(range(len(process.devices))))
    return codec.dumps(plan.launch(group, own))


def _container(plan: Plan, group: Group, process: Process, position: int) -> Manifest:
    is_set = len(group.hosts) > 1
    facts = {
        Fact.OWN_ADDRESS: "$(POD_IP)",
        Fact.LEADER_ADDRESS: "$(LWS_LEADER_ADDRESS)" if is_set else "$(POD_IP)",
        Fact.ROUTER_ADDRESS: "$(POD_IP)" if group.role == ROUTER else names.control_service(plan),
        Fact.REPLICA: names.name(plan, f"{group.role}-$(GROUP_INDEX)") if is_set else "$(POD_NAME)",
    }
    spec = f"{containers.SPECS_FOLDER}/{'$(LWS_WORKER_INDEX)' if is_set else 0}-{position}.json"
    container: Manifest = {
        "name": group.role + f"-{position}" * bool(position),
        "image": containers.container_of(plan).image,
        "command": [word.replace("$", "$$") for word in containers.in_image(plan)],
        "args": launcher.arguments(spec, facts),
        "env": _environment(plan, group, process),
        "resources": ROUTER_RESOURCES,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "readinessProbe": {
            "exec": {"command": containers.hook(plan, "ready")},
            "periodSeconds": PROBE_PERIOD_S,
            "timeoutSeconds": 2 * PROBE_PERIOD_S,
        },
    }
    if ports := process.http_ports:
        container["ports"] = [{"name": port_names(group)[p], "containerPort": p} for p in ports]
        container["startupProbe"] = {
            "httpGet": {"path": "/health", "port": ports[0]},
            "periodSeconds": PROBE_PERIOD_S,
            "timeoutSeconds": PROBE_PERIOD_S,
            "failureThreshold": math.ceil(plan.ready_timeout_s / PROBE_PERIOD_S),
        }
    return container if group.role == ROUTER else container | _engine_fields(plan, process)


def _engine_fields(plan: Plan, process: Process) -> Manifest:
    container = containers.container_of(plan)
    resources = dict(plan.cluster.kubernetes.resources)
    if container.resource and process.devices:
        resources[container.resource] = str(len(process.devices))
    # A limit on the CPU would throttle the engine's busy loops.
    limits = {name: amount for name, amount in resources.items() if name != "cpu"}
    return {
        "resources": {"requests": resources, "limits": limits},
        # Never privileged: such a container would see the devices of its neighbours too.
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "lifecycle": {"preStop": {"exec": {"command": containers.hook(plan, "retire")}}},
    }


def _environment(plan: Plan, group: Group, process: Process) -> list[Manifest]:
    fields = {"POD_IP": "status.podIP", "POD_NAME": "metadata.name"}
    if len(group.hosts) > 1:
        fields["GROUP_INDEX"] = f"metadata.labels['{names.LWS_GROUP_INDEX}']"
    values = {control.CONTACT_FILE: containers.CONTACT_PATH}
    if group.role == ROUTER:
        watched = names.labels(plan) | {names.GENERATION: names.generation(plan)}
        values["KVFERRY_KUBERNETES_SELECTOR"] = names.selector(watched)
    return [
        *({"name": name, "value": value} for name, value in values.items()),
        *(
            {"name": n, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for n, path in fields.items()
        ),
        *(
            {"name": name, "valueFrom": {"secretKeyRef": _secret_key(plan, process, name)}}
            for name in containers.passed_secrets(process)
        ),
    ]


def _secret_key(plan: Plan, process: Process, key: str) -> Manifest:
    reference: Manifest = {"name": names.name(plan, "secrets"), "key": key}
    return reference | ({} if key in containers.secret_names(process) else {"optional": True})


def _volumes(plan: Plan, group: Group) -> list[tuple[Manifest, Manifest]]:
    """Each volume, and its mount."""
    own_specs = config_name(plan, group.role, specs(plan, group))
    wanted: list[tuple[str, Manifest, str, bool]] = [
        (
            "code",
            {"configMap": {"name": config_name(plan, "code", code())}},
            containers.CODE_FOLDER,
            True,
        ),
        ("specs", {"configMap": {"name": own_specs}}, containers.SPECS_FOLDER, True),
    ]
    if group.role != ROUTER:
        wanted.append(("shm", {"emptyDir": {"medium": "Memory"}}, "/dev/shm", False))
        for index, mount in enumerate(containers.mounts(plan, group)):
            on_host = {"path": mount.source}
            claim = {"persistentVolumeClaim": {"claimName": mount.source}}
            source = claim if mount.is_claim else {"hostPath": on_host}
            wanted.append((f"mount-{index}", source, mount.path, mount.read_only))
    return [
        ({"name": name, **source}, {"name": name, "mountPath": path, "readOnly": read_only})
        for name, source, path, read_only in wanted
    ]


def _engine_records(group: Group) -> str:
    """For each pod of a replica, its engines' records by name, with holes for the router."""
    pods = [
        {
            _for_router(admission.name, process): json.loads(_for_router(admission.record, process))
            | {"incarnation": "", "engine_id": None}
            for process in _on_node(group, node)
            for admission in process.admissions
        }
        for node in range(len(group.hosts))
    ]
    return json.dumps(pods, separators=(",", ":"))


def _for_router(text: Text, process: Process) -> str:
    def fill(part: str | Ref) -> str | Ref:
        if isinstance(part, str):
            return part.replace("$", "$$")
        if part.fact is Fact.NODE_ADDRESSES:
            return f"${{ip_{part.plus}}}"
        if part.fact is Fact.OWN_ADDRESS:
            return "${host}" if part.in_url else "${ip}"
        return part

    facts = {Fact.REPLICA: "${replica}", Fact.NODE_INDEX: str(process.node_index)}
    return resolve(map(fill, text), facts)
