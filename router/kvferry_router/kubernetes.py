"""Follows a deployment's pods through the Kubernetes API.

The pods say which engines exist. An engine's launcher completes its record with what only the
running process knows, but cannot report its own end when its node vanishes.
"""

import asyncio
import contextlib
import json
import logging
import os
import ssl
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from string import Template
from typing import Any

import httpx

from kvferry_router.core.fleet import Fleet
from kvferry_router.errors import StartupError
from kvferry_router.record import EngineRecord

_log = logging.getLogger(__name__)
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
ENGINES = "kvferry/engines"  # For each pod of a replica, its engines' records by name.
_SET = "leaderworkerset.sigs.k8s.io"
_WATCH_S = 60  # Then the pods are listed again, so a silently dead connection costs no more.
_SLACK_S = 15
_FIRST_RETRY_S, _MAX_RETRY_S = 0.25, 5.0

Pod = dict[str, Any]


class Pods:
    """Brings the fleet in line with the pods, touching only the engines that they have named."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._pods: dict[str, Pod] = {}
        self._urls: dict[str, str] = {}  # Of the engines that the pods name.

    def replace_all(self, pods: list[Pod]) -> None:
        self._pods = {pod["metadata"]["name"]: pod for pod in pods}
        self._reconcile()

    def change(self, kind: str, pod: Pod) -> None:
        self._pods[pod["metadata"]["name"]] = pod
        if kind == "DELETED":
            del self._pods[pod["metadata"]["name"]]
        self._reconcile()

    def _reconcile(self) -> None:
        fleet, wanted = self._fleet, list(self._engines())
        urls = {name: record.url for name, record, _ in wanted}
        for name, url in self._urls.items() - urls.items():
            if (engine := fleet.engines.get(name)) and engine.record.url == url:
                fleet.remove(engine)
        for name, record, is_leaving in wanted:
            engine = fleet.engines.get(name)
            if engine and engine.record.url == record.url:
                if is_leaving and not engine.is_draining:
                    fleet.drain(engine)
            elif not is_leaving and self._urls.get(name) != record.url:
                fleet.register(name, record)
        self._urls = urls

    def _engines(self) -> Iterator[tuple[str, EngineRecord, bool]]:
        """Each engine, and whether any pod of its replica is being deleted."""
        replicas: dict[str, dict[int, Pod]] = {}
        for pod in filter(_runs_engines, self._pods.values()):
            replica, index = _place(pod["metadata"])
            replicas.setdefault(replica, {})[index] = pod
        for replica, members in replicas.items():
            is_leaving = any("deletionTimestamp" in pod["metadata"] for pod in members.values())
            try:
                yield from ((*engine, is_leaving) for engine in _records(replica, members))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                _log.warning("Ignored %s, whose %s cannot be read: %.200r", replica, ENGINES, error)


def _runs_engines(pod: Pod) -> bool:
    status = pod.get("status", {})
    is_placed = "podIP" in status and status.get("phase") not in ("Succeeded", "Failed")
    return is_placed and ENGINES in pod["metadata"].get("annotations", {})


def _place(metadata: dict[str, Any]) -> tuple[str, int]:
    """The pod's replica, and its index there."""
    labels = metadata.get("labels", {})
    name, group, worker = (
        labels.get(f"{_SET}/{k}") for k in ("name", "group-index", "worker-index")
    )
    if name and group and worker and worker.isdecimal():
        return f"{name}-{group}", int(worker)
    return metadata["name"], 0


def _records(replica: str, members: dict[int, Pod]) -> Iterator[tuple[str, EngineRecord]]:
    addresses = {f"ip_{index}": pod["status"]["podIP"] for index, pod in members.items()}
    for index, pod in members.items():
        ip = pod["status"]["podIP"]
        facts = addresses | {"replica": replica, "ip": ip, "host": f"[{ip}]" if ":" in ip else ip}
        template = Template(pod["metadata"]["annotations"][ENGINES])
        by_pod = json.loads(template.safe_substitute(facts))
        if len(members) == len(by_pod):  # A replica cannot start without all of its pods.
            yield from ((n, EngineRecord.model_validate(r)) for n, r in by_pod[index].items())


async def _watch_once(api: httpx.AsyncClient, selector: str, pods: Pods) -> None:
    path = f"/api/v1/namespaces/{_own('namespace')}/pods"
    headers = {"Authorization": f"Bearer {_own('token')}"}  # The kubelet replaces it now and then.
    query: dict[str, str | int] = {"labelSelector": selector}
    listing = (await api.get(path, params=query, headers=headers)).raise_for_status().json()
    pods.replace_all(listing["items"])
    version = listing["metadata"]["resourceVersion"]
    query |= {"watch": "true", "resourceVersion": version, "timeoutSeconds": _WATCH_S}
    async with api.stream("GET", path, params=query, headers=headers) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            event = json.loads(line)
            if event["type"] == "ERROR":  # Such as a version that the server has forgotten.
                return
            pods.change(event["type"], event["object"])


async def _keep_watching(api: httpx.AsyncClient, selector: str, pods: Pods) -> None:
    delay_s = _FIRST_RETRY_S
    while True:
        try:
            await _watch_once(api, selector, pods)
            delay_s = _FIRST_RETRY_S
        except (httpx.HTTPError, OSError, ValueError, KeyError) as error:
            _log.warning("Cannot watch the pods, and keeps the engines that it knows: %r", error)
            delay_s = min(2 * delay_s, _MAX_RETRY_S)
        await asyncio.sleep(delay_s)


def _own(name: str) -> str:
    return (ACCOUNT / name).read_text().strip()


@contextlib.asynccontextmanager
async def following(fleet: Fleet, selector: str) -> AsyncIterator[None]:
    try:
        host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
        trust = ssl.create_default_context(cadata=_own("ca.crt"))
    except (KeyError, OSError) as error:
        raise StartupError(
            f"kubernetes_selector works only in a pod that has a ServiceAccount: {error!r}"
        ) from None
    logging.getLogger("httpx").setLevel(logging.WARNING)
    url = httpx.URL(scheme="https", host=host, port=int(port))
    timeout = httpx.Timeout(_SLACK_S, read=_WATCH_S + _SLACK_S)
    async with httpx.AsyncClient(
        base_url=url, verify=trust, timeout=timeout, trust_env=False
    ) as api:
        task = asyncio.create_task(_keep_watching(api, selector, Pods(fleet)))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
