"""Compose files. Each holds kvferry and its processes' instructions, so it needs no other file."""

import math
import re
from dataclasses import replace
from typing import Any

from kvferry_deploy import carrier, codec, containers, control, launcher, monitoring
from kvferry_deploy.documents import to_yaml
from kvferry_deploy.plan import ROUTER, STATE_FILE, Group, Plan, Process
from kvferry_deploy.refs import Fact

CODE = "kvferry"


def project(plan: Plan) -> str:
    return f"kvferry-{plan.slug}"


def render(plan: Plan) -> dict[str, str]:
    files = {f"compose.{host}.yaml": compose_file(plan, host) for host in plan.hosts}
    known = with_addresses(plan)
    placed = [(g, p, known.known_addresses(g, p)) for g in plan.groups for p in g.processes]
    return files | {monitoring.TARGETS_FILE: monitoring.scrape_targets(plan.name, placed)}


def with_addresses(plan: Plan) -> Plan:
    """A host without an address goes by its name, and a lone unnamed one by loopback."""
    is_alone = not plan.cluster.hosts and len(plan.hosts) == 1
    names = {host: "127.0.0.1" if is_alone else host for host in plan.hosts}
    return replace(plan, addresses=names | plan.addresses)


def compose_file(plan: Plan, host: str) -> str:
    members = [(g, process) for g in plan.groups for process in g.processes if process.host == host]
    specs = {process.name: codec.dumps(plan.launch(group, process)) for group, process in members}
    document = {
        "name": project(plan),
        "services": {process.name: _service(plan, group, process) for group, process in members},
        "configs": {
            name: {"content": _literal(text)}
            for name, text in (specs | {CODE: carrier.script()}).items()
        },
    }
    secrets = {name for _, process in members for name in containers.secret_names(process)}
    heading = (
        f"# {plan.name} on {host}. Export, the same on all hosts: {' '.join(sorted(secrets))}\n"
    )
    return heading + to_yaml(document)


def _service(plan: Plan, group: Group, process: Process) -> dict[str, Any]:
    spec = f"{containers.SPECS_FOLDER}/{process.name}.json"
    facts = _overridable(plan).known_addresses(group, process)
    facts.pop(Fact.NODE_ADDRESSES)  # The launchers tell each other, with the names resolved.
    volumes = [
        {"type": "bind", "source": m.source, "target": m.path, "read_only": m.read_only}
        | {"bind": {"create_host_path": not m.read_only}}
        for m in containers.mounts(plan, group)
    ]
    launch = plan.launch(group, process)
    service = {
        "image": containers.container_of(plan).image,
        "entrypoint": containers.in_image(plan),
        "environment": {control.CONTACT_FILE: containers.CONTACT_PATH}
        | ({STATE_FILE: containers.ROUTER_STATE_PATH} if group.role == ROUTER else {})
        | dict.fromkeys(containers.passed_secrets(process)),
        "configs": [
            {"source": CODE, "target": containers.in_image(plan)[1]},
            {"source": process.name, "target": spec},
        ],
        "volumes": volumes,
        **containers.docker_settings(plan, group),
        # Compose replaces a container when its labels change, but not when its configs do.
        "labels": {"kvferry.revision": codec.digest(codec.dumps(launch) + carrier.script())},
        "restart": "unless-stopped",
        "stop_grace_period": f"{math.ceil(plan.stop_timeout_s)}s",
        "healthcheck": {
            "test": ["CMD", *containers.hook(plan, "ready")],
            "interval": "5s",
            "start_period": f"{math.ceil(plan.ready_timeout_s)}s",
        },
    }
    if group.role != ROUTER:
        service["pre_stop"] = [{"command": containers.hook(plan, "retire")}]
    return {"command": launcher.arguments(spec, facts), **_literal(service)}


def _overridable(plan: Plan) -> Plan:
    """Where no site names the hosts, a variable such as KVFERRY_NODE_0 gives each its address."""
    addresses = with_addresses(plan).addresses
    if not plan.cluster.hosts:
        addresses = {
            host: f"${{KVFERRY_{re.sub(r'[^A-Z0-9]', '_', host.upper())}:-{address}}}"
            for host, address in addresses.items()
        }
    return replace(plan, addresses=addresses)


def _literal(value: Any) -> Any:
    """Compose expands `$NAME` in every string."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
