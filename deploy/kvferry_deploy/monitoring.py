"""Tells Prometheus where a deployment's processes are. Standard library only."""

import json
from collections.abc import Iterable
from urllib.parse import urlsplit

from kvferry_deploy.plan import Group, Process
from kvferry_deploy.refs import Facts, resolve

TARGETS_FILE = "prometheus-targets.json"


def scrape_targets(deployment: str, placed: Iterable[tuple[Group, Process, Facts]]) -> str:
    """A file for `file_sd_configs`."""
    entries = []
    for group, process, facts in placed:
        if process.health_url:
            url = urlsplit(resolve(process.health_url, facts))
            host = url.netloc.rpartition(":")[0]
            labels = {"deployment": deployment, "pool": group.role, "process": process.name}
            targets = [f"{host}:{port}" for port in process.http_ports]
            entries.append({"targets": targets, "labels": {"__scheme__": url.scheme} | labels})
    return json.dumps(entries, indent=2) + "\n"
