"""Asks the router about processes, and takes them out of service. Standard library only.

As a program, it is a container's readiness probe (`ready`) and its hook before stopping (`retire`).
"""

import http.client
import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from kvferry_deploy import codec
from kvferry_deploy.plan import CONTROL_TOKEN, Launch
from kvferry_deploy.refs import Fact, Facts, resolve

CONTACT_FILE = "KVFERRY_CONTACT_FILE"
TIMEOUT_S = 5.0
POLL_S = 0.2

# The router's certificate names its public host, and not the address that the plan reaches it at.
_any_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_any_certificate.check_hostname, _any_certificate.verify_mode = False, ssl.CERT_NONE
_direct = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=_any_certificate)
)


@dataclass(frozen=True)
class Reply:
    status: int | None  # None: no answer.
    fields: dict[str, Any]

    @property
    def is_success(self) -> bool:
        return self.status == HTTPStatus.OK


def call(url: str, token: str = "", method: str = "GET", body: str | None = None) -> Reply:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    headers["Content-Type"] = "application/json"
    request = urllib.request.Request(url, body.encode() if body else None, headers, method=method)
    try:
        try:
            response = _direct.open(request, timeout=TIMEOUT_S)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            is_json = response.headers.get_content_type() == "application/json"
            content = response.read()
            said = json.loads(content) if is_json and content else {}
            return Reply(response.status, said if isinstance(said, dict) else {"items": said})
    except (OSError, ValueError, http.client.HTTPException):
        return Reply(None, {})


@dataclass(frozen=True)
class Contact:
    """The router's URLs for one run of a process. To drain it is to drain its whole replica."""

    incarnation: str
    ready_urls: tuple[str, ...]
    drain_urls: dict[str, str]  # By the URL of the record.
    drain_timeout_s: float

    @classmethod
    def of(cls, launch: Launch, facts: Facts) -> Self:
        drains = {
            resolve(admission.register_url, facts): resolve(admission.drain_url, facts)
            for admission in launch.replica_admissions
        }
        urls = tuple(resolve(url, facts) for url in launch.ready_urls)
        return cls(facts[Fact.INCARNATION], urls, drains, launch.drain_timeout_s)

    def why_not_ready(self, token: str) -> str:
        for reply in (call(url, token) for url in self.ready_urls):
            if reply.status is None:
                return "the router does not answer"
            if not reply.is_success:
                return str(reply.fields.get("reason") or f"the router answers {reply.status}")
        return ""

    def retire(self, token: str) -> None:
        """Let the replica's requests finish, and then have the router forget it."""
        # By now the name may belong to the replica's successor.
        ours = [
            record
            for record in self.drain_urls
            if call(record, token).fields.get("incarnation") == self.incarnation
        ]
        deadline = time.monotonic() + self.drain_timeout_s
        while time.monotonic() < deadline:
            replies = [call(self.drain_urls[record], token, "POST") for record in ours]
            if not any(reply.fields.get("load") for reply in replies):
                break
            time.sleep(POLL_S)
        for record in ours:
            call(record, token, "DELETE")


def main(action: str) -> str | None:
    path, token = Path(os.environ[CONTACT_FILE]), os.environ[CONTROL_TOKEN]
    if not path.exists():
        return "it has not started yet" if action == "ready" else None
    contact = codec.loads(Contact, path.read_text())
    if action == "ready":
        return contact.why_not_ready(token) or None
    contact.retire(token)
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
