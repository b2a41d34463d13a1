"""A plan as people and programs read it."""

from typing import Any

from kvferry_deploy.plan import Group, Plan, Process
from kvferry_deploy.refs import resolve


def describe(plan: Plan) -> dict[str, Any]:
    """What the plan has settled is filled in; the rest reads `<own_address>` and so on."""
    return {
        "name": plan.name,
        "url": resolve(plan.gateway.url, plan.known_addresses(plan.groups[0], plan.router)),
        "image": plan.container.image if plan.container else None,
        "ready_timeout_s": plan.ready_timeout_s,
        "processes": [_process(plan, g, process) for g in plan.groups for process in g.processes],
    }


def _process(plan: Plan, group: Group, process: Process) -> dict[str, Any]:
    facts = process.settled_facts | plan.known_addresses(group, process)
    return {
        "name": process.name,
        "role": group.role,
        "group": group.name,
        "host": process.host,
        "argv": [resolve(word, facts) for word in process.argv],
        "setup": [[resolve(word, facts) for word in words] for words in process.setup],
        "env": {k: resolve(v, facts) for k, v in process.env.items() if v is not None},
        "unset": [name for name, value in process.env.items() if value is None],
        "ports": list(process.ports.values()),
        "devices": list(process.devices),
    }
