"""Tells Prometheus where a deployment's processes are. Standard library only."""

import json
from collections.abc import Iterable
from urllib.parse import urlsplit

TARGETS_FILE = "prometheus-targets.json"


def scrape_targets(deployment: str, servers: Iterable[tuple[str, str, str]]) -> str:
    """A file for `file_sd_configs`, from the role, the name and any URL of each HTTP server."""
    entries = [
        {
            "targets": [urlsplit(url).netloc],
            "labels": {
                "__scheme__": urlsplit(url).scheme,
                "deployment": deployment,
                "pool": role,
                "process": name,
            },
        }
        for role, name, url in servers
    ]
    return json.dumps(entries, indent=2) + "\n"
