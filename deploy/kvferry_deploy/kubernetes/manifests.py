"""Every object of a deployment, but for its Secret."""

from collections.abc import Iterator

from kvferry_deploy import containers
from kvferry_deploy.documents import to_yaml
from kvferry_deploy.kubernetes import names, pods
from kvferry_deploy.kubernetes.names import Manifest, manifest
from kvferry_deploy.plan import ROUTER, Group, Plan

RBAC = "rbac.authorization.k8s.io"


def render(plan: Plan) -> dict[str, str]:
    keys = sorted({name for process in plan.processes for name in containers.secret_names(process)})
    heading = f"# Needs a Secret {names.name(plan, 'secrets')} with the keys {', '.join(keys)}.\n"
    code, *rest = objects(plan)
    return {
        f"{plan.slug}.yaml": heading + to_yaml(*rest),
        f"{plan.slug}-code.yaml": "# Apply with `kubectl apply --server-side`.\n" + to_yaml(code),
    }


def objects(plan: Plan) -> list[Manifest]:
    found = [_config(plan, "code", pods.code()), *_access(plan), *_services(plan), _policy(plan)]
    for role, groups in names.pools(plan).items():
        found += [_config(plan, role, pods.specs(plan, groups[0])), _workload(plan, groups)]
    return found + [_monitor(plan)] * bool(plan.cluster.kubernetes.prometheus_namespace)


def _config(plan: Plan, part: str, data: dict[str, str]) -> Manifest:
    return manifest(
        plan, "v1", "ConfigMap", pods.config_name(plan, part, data), immutable=True, data=data
    )


def _access(plan: Plan) -> Iterator[Manifest]:
    name = names.name(plan, ROUTER)
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    yield manifest(plan, "v1", "ServiceAccount", name)
    yield manifest(plan, f"{RBAC}/v1", "Role", name, rules=[rule])
    yield manifest(
        plan,
        f"{RBAC}/v1",
        "RoleBinding",
        name,
        roleRef={"apiGroup": RBAC, "kind": "Role", "name": name},
        subjects=[{"kind": "ServiceAccount", "name": name}],
    )


def _services(plan: Plan) -> Iterator[Manifest]:
    router = names.labels(plan, ROUTER)
    ports = [{"name": use.lower(), "port": port} for use, port in plan.router.ports.items()]
    yield manifest(
        plan, "v1", "Service", names.name(plan, ROUTER), spec={"selector": router, "ports": ports}
    )
    # Engines have to reach the router before it is ready, since they are what makes it so.
    control = {
        "selector": router | {names.GENERATION: names.generation(plan)},
        "ports": ports[:1],
        "publishNotReadyAddresses": True,
    }
    yield manifest(plan, "v1", "Service", names.control_service(plan), spec=control)


def _policy(plan: Plan) -> Manifest:
    """An engine's ports ask for no key, so only the deployment's own pods may reach them."""
    not_router = {"key": names.COMPONENT, "operator": "NotIn", "values": [ROUTER]}
    ingress: list[Manifest] = [{"from": [{"podSelector": {"matchLabels": names.labels(plan)}}]}]
    if namespace := plan.cluster.kubernetes.prometheus_namespace:
        source = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
        ingress.append({"from": [source], "ports": [{"port": p} for p in _http_ports(plan)]})
    spec = {
        "podSelector": {"matchLabels": names.labels(plan), "matchExpressions": [not_router]},
        "policyTypes": ["Ingress"],
        "ingress": ingress,
    }
    return manifest(
        plan, "networking.k8s.io/v1", "NetworkPolicy", names.name(plan, "engines"), spec=spec
    )


def _http_ports(plan: Plan) -> list[str]:
    return sorted({name for group in plan.groups for name in pods.port_names(group).values()})


def _workload(plan: Plan, groups: list[Group]) -> Manifest:
    first, name = groups[0], names.name(plan, groups[0].role)
    one_by_one = {"maxSurge": 0, "maxUnavailable": 1}  # A surge would wait for spare devices.
    if len(first.hosts) > 1:
        templates = {
            "size": len(first.hosts),
            "restartPolicy": "RecreateGroupOnPodRestart",
            "leaderTemplate": pods.template(plan, first),
            "workerTemplate": pods.template(plan, first, node=1),
        }
        spec = {
            "replicas": len(groups),
            "startupPolicy": "LeaderCreated",
            "rolloutStrategy": {"type": "RollingUpdate", "rollingUpdateConfiguration": one_by_one},
            "leaderWorkerTemplate": templates,
        }
        return manifest(
            plan, "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, first.role, spec=spec
        )
    rolling = {"type": "RollingUpdate", "rollingUpdate": one_by_one}
    spec = {
        "replicas": len(groups),
        "selector": {"matchLabels": names.labels(plan, first.role)},
        "strategy": {"type": "Recreate"}
        if first.role == ROUTER
        else rolling,  # One router at a time.
        "progressDeadlineSeconds": round(plan.ready_timeout_s + plan.drain_timeout_s) + 600,
        "template": pods.template(plan, first),
    }
    return manifest(plan, "apps/v1", "Deployment", name, first.role, spec=spec)


def _monitor(plan: Plan) -> Manifest:
    """It gives the series the same labels as the other targets do."""
    relabelings = [
        {"targetLabel": "deployment", "replacement": plan.name},
        {
            "targetLabel": "pool",
            "sourceLabels": ["__meta_kubernetes_pod_label_app_kubernetes_io_component"],
        },
        {"targetLabel": "process", "sourceLabels": ["__meta_kubernetes_pod_name"]},
    ]
    spec = {
        "selector": {"matchLabels": names.labels(plan)},
        "podMetricsEndpoints": [
            {"port": port, "path": "/metrics", "relabelings": relabelings}
            for port in _http_ports(plan)
        ],
    }
    return manifest(plan, "monitoring.coreos.com/v1", "PodMonitor", plan.slug, spec=spec)
