"""The names and labels of a deployment's objects."""

from typing import Any

from kvferry_deploy.plan import ROUTER, Group, Plan

INSTANCE = "app.kubernetes.io/instance"
COMPONENT = "app.kubernetes.io/component"
GENERATION = "kvferry/generation"
ENGINES = "kvferry/engines"  # The annotation that the router reads.
LWS_GROUP_INDEX = "leaderworkerset.sigs.k8s.io/group-index"

Manifest = dict[str, Any]


def name(plan: Plan, part: str) -> str:
    return f"{plan.slug}-{part}"


def generation(plan: Plan) -> str:
    return next(group.generation for group in plan.groups if group.role != ROUTER)


def control_service(plan: Plan) -> str:
    """Each generation has its own, so that engines of the last one cannot reach the new router."""
    return name(plan, f"control-{generation(plan)}")


def labels(plan: Plan, role: str | None = None) -> dict[str, str]:
    ours = {"app.kubernetes.io/name": "kvferry", INSTANCE: plan.slug}
    return ours | ({COMPONENT: role} if role else {})


def selector(wanted: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in wanted.items())


def pools(plan: Plan) -> dict[str, list[Group]]:
    found: dict[str, list[Group]] = {}
    for group in plan.groups:
        found.setdefault(group.role, []).append(group)
    return found


def manifest(
    plan: Plan, api: str, kind: str, own_name: str, role: str | None = None, **fields: Any
) -> Manifest:
    namespace = plan.cluster.kubernetes.namespace
    metadata = {"name": own_name, "labels": labels(plan, role)} | (
        {"namespace": namespace} if namespace else {}
    )
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}
