"""Stand-ins for the kubelet, cluster DNS and the LeaderWorkerSet controller, in one namespace.

Each pod gets a network namespace, and its commands run as a kubelet would expand them.
"""

import base64
import copy
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx

from tests.deploy.rigs.containers import Container
from tests.deploy.rigs.kubernetes import PORT

SET = "leaderworkerset.sigs.k8s.io"
POLL_S, READY_PROBE_S = 0.5, 10.0


def expand(text, env):
    """`$(NAME)` is a variable that is set, and `$$` is a dollar."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


class Kubelet:
    def __init__(self, server, namespace, folder):
        self.containers = {}  # By pod.
        self.router_host = server.network.add_host()  # Every Service leads here.
        self.stopping = threading.Event()
        self._server, self._namespace, self._folder = server, namespace, folder
        self._core = f"/api/v1/namespaces/{namespace}"
        self._sets = f"/apis/leaderworkerset.x-k8s.io/v1/namespaces/{namespace}/leaderworkersets"
        self._hosts, self._lives = {}, {}
        folder.mkdir()

    def serve(self):
        with ThreadPoolExecutor(32) as pool:
            while not self.stopping.wait(POLL_S):
                with suppress(httpx.HTTPError):  # A test may have stopped the API server.
                    pods = self._get(f"{self._core}/pods")["items"]
                    self._keep_sets(pods)
                    pods = [pod for pod in pods if pod["spec"]["schedulerName"] != "nobody"]
                    new = [pod for pod in pods if pod["metadata"]["uid"] not in self._lives]
                    for pod in new:
                        self._hosts[pod["metadata"]["name"]] = self._host_for(pod)
                    if new:
                        self._write_names()
                    self._lives |= {p["metadata"]["uid"]: pool.submit(self._live, p) for p in new}
        for life in self._lives.values():
            life.result()

    def _host_for(self, pod):
        is_router = pod["spec"]["containers"][0]["name"] == "router"
        return self.router_host if is_router else self._server.network.add_host()

    def _write_names(self):
        services = [
            item["metadata"]["name"] for item in self._get(f"{self._core}/services")["items"]
        ]
        lines = ["127.0.0.1 localhost", *(f"{self.router_host.address} {s}" for s in services)]
        lines += [f"{host.address} {name}.pods" for name, host in self._hosts.items()]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")

    def _keep_sets(self, pods):
        wanted = {}
        for item in self._get(self._sets)["items"]:
            wanted |= {pod["metadata"]["name"]: pod for pod in _pods_of(item)}
            status = {"status": {"updatedReplicas": item["spec"]["replicas"]}}
            self._patch(f"{self._sets}/{item['metadata']['name']}/status", status)
        found = {p["metadata"]["name"] for p in pods if f"{SET}/name" in p["metadata"]["labels"]}
        for name in wanted.keys() - found:
            self._server.http.post(f"{self._core}/pods", json=wanted[name]).raise_for_status()
        for name in found - wanted.keys():
            self._server.http.delete(f"{self._core}/pods/{name}")

    def _live(self, pod):
        name, specs = pod["metadata"]["name"], pod["spec"]["containers"]
        path = f"{self._core}/pods/{name}"
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        self._server.http.post(f"{path}/binding", json=binding)
        self._patch(f"{path}/status", {"status": {"podIP": self._hosts[name].address}})
        containers = self.containers[name] = [self._start(pod, spec) for spec in specs]
        reports = [{"name": s["name"], "ready": False, "image": "", "imageID": ""} for s in specs]
        probed_s, is_wanted = 0.0, True
        while is_wanted and not self.stopping.wait(POLL_S):
            is_due = time.monotonic() > probed_s + READY_PROBE_S
            for spec, container, report in zip(specs, containers, reports, strict=True):
                if (code := container.restart_if_ended()) is not None:
                    report |= {"ready": False, "lastState": {"terminated": {"exitCode": code}}}
                if is_due or not report["ready"]:
                    report["ready"] = container.succeeds(spec["readinessProbe"]["exec"]["command"])
                    probed_s = time.monotonic()
                report["restartCount"] = container.restarts
            ready = {"type": "Ready", "status": str(all(report["ready"] for report in reports))}
            status = {"phase": "Running", "conditions": [ready], "containerStatuses": reports}
            with suppress(httpx.TransportError):
                reply = self._patch(f"{path}/status", {"status": status})
                is_deleted = "deletionTimestamp" in reply.json().get("metadata", {})
                is_wanted = reply.status_code != 404 and not is_deleted
        for spec, container in zip(specs, containers, strict=True):
            hook = spec.get("lifecycle", {}).get("preStop", {}).get("exec", {}).get("command")
            container.stop(None if is_wanted else hook, 30)
        only_it = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        self._server.http.request("DELETE", path, json=only_it)

    def _start(self, pod, spec):
        host = self._hosts[pod["metadata"]["name"]]
        env = {"KUBERNETES_SERVICE_HOST": self._server.host.address}
        env["KUBERNETES_SERVICE_PORT"] = str(PORT)
        for variable in spec["env"]:
            if (value := self._value(pod, host, variable, env)) is not None:
                env[variable["name"]] = value
        argv = [expand(word, env) for word in (*spec["command"], *spec["args"])]
        folder = self._folder / f"{pod['metadata']['uid']}-{spec['name']}"
        return Container(folder, host, argv, env, dict(self._files(pod, spec)))

    def _value(self, pod, host, variable, env):
        source, metadata = variable.get("valueFrom", {}), pod["metadata"]
        if secret := source.get("secretKeyRef"):
            data = self._get(f"{self._core}/secrets/{secret['name']}")["data"]
            assert secret["key"] in data or secret.get("optional")
            return base64.b64decode(data.get(secret["key"], "")).decode() or None
        if "fieldRef" in source:
            fields = {f"metadata.labels['{key}']": v for key, v in metadata["labels"].items()}
            fields |= {"status.podIP": host.address, "metadata.name": metadata["name"]}
            return fields[source["fieldRef"]["fieldPath"]]
        return expand(variable["value"], env)

    def _files(self, pod, spec):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in spec["volumeMounts"]:
            volume, data = volumes[mount["name"]], {}
            if "configMap" in volume:
                data = self._get(f"{self._core}/configmaps/{volume['configMap']['name']}")["data"]
            elif "projected" in volume:  # The API server adds this one, for the ServiceAccount.
                account = f"{self._core}/serviceaccounts/{pod['spec']['serviceAccountName']}"
                issued = self._server.http.post(f"{account}/token", json={"spec": {}}).json()
                data = {"token": issued["status"]["token"], "namespace": self._namespace}
                data["ca.crt"] = self._server.certificate.read_text()
            folder = mount["mountPath"].removeprefix("/var")
            yield from ((f"{folder}/{name}", text) for name, text in data.items())

    def _get(self, path):
        return self._server.http.get(path).raise_for_status().json()

    def _patch(self, path, change):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self._server.http.patch(path, json=change, headers=headers)


def _pods_of(item):
    """With the names, labels and variables that the LeaderWorkerSet controller gives."""
    name, templates = item["metadata"]["name"], item["spec"]["leaderWorkerTemplate"]
    for group in range(item["spec"]["replicas"]):
        for worker in range(templates["size"]):
            pod = copy.deepcopy(templates["workerTemplate" if worker else "leaderTemplate"])
            pod["metadata"]["name"] = f"{name}-{group}" + f"-{worker}" * bool(worker)
            labels = {"name": name, "group-index": group, "worker-index": worker}
            pod["metadata"]["labels"] |= {f"{SET}/{k}": str(v) for k, v in labels.items()}
            given = {
                "LWS_LEADER_ADDRESS": f"{name}-{group}.pods",
                "LWS_GROUP_SIZE": str(templates["size"]),
                "LWS_WORKER_INDEX": str(worker),
            }
            for container in pod["spec"]["containers"]:
                container["env"][:0] = [{"name": k, "value": v} for k, v in given.items()]
            yield pod


@contextmanager
def kubelet(server, namespace, folder):
    """To be entered on the API server's host."""
    running = Kubelet(server, namespace, folder)
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(running.serve)
        try:
            yield running
        finally:
            running.stopping.set()
            serving.result()
