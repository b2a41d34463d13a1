"""A server's URL as people type it, and the keys that go with it."""

import os
import socket
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN
from kvferry_deploy.status import DeployError


@dataclass(frozen=True)
class Access:
    url: str  # Without `/v1`.
    api_key: str | None = field(default=None, repr=False)
    control_token: str | None = field(default=None, repr=False)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def base_url(typed: str) -> str:
    url = typed.strip() if "://" in typed else f"http://{typed.strip()}"
    url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it needs a host, as in http://127.0.0.1:8000")
    if parts.username or parts.query:  # They would end up in reports.
        raise ValueError(f"it has a password or a query; give a key as {API_KEY}")
    return url


def access_to(typed: str) -> Access:
    """The keys are those of the variables, or else of this account's deployment at that URL."""
    url = base_url(typed)
    keys = _kept_secrets(url) | {name: value for name, value in os.environ.items() if value}
    api_key = keys.get(API_KEY, "").split(",")[0].strip()
    return Access(url, api_key or None, keys.get(CONTROL_TOKEN))


def _kept_secrets(url: str) -> dict[str, str]:
    from kvferry_deploy.deployment import named
    from kvferry_deploy.store import state_root

    url = url.replace("://localhost:", "://127.0.0.1:")
    for folder in state_root().glob("*/"):
        try:
            found = named(folder.name)
            is_near = found and urlsplit(url).port in found.plan.router.ports.values()
            if found and is_near and found.is_running() and found.status().url == url:
                return found.store.kept_secrets()
        except DeployError:
            continue
    return {}
