"""A stand-in for Docker daemons. Real Compose reads the files; `Container` runs the services."""

import json
import os
import shutil
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.deploy.rigs.containers import Container
from tests.deploy.rigs.programs import PATH, require, run

_CLIENT = """#!{python} -S
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect("{socket}")
    connection.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b"\\n")
    print(connection.makefile().read(), end="")
"""


def real_docker(folder):
    """Variables for the real client, with Compose and with no daemon to reach."""
    require("docker", "docker-compose")
    plugin = folder / "cli-plugins/docker-compose"
    if not plugin.exists():
        plugin.parent.mkdir(parents=True)
        plugin.symlink_to(shutil.which("docker-compose", path=PATH))
    return {"DOCKER_CONFIG": str(folder), "DOCKER_HOST": f"unix://{folder}/none", "PATH": PATH}


def services_of(file, env):
    """As Compose would hand them to a daemon, each with the `files` of its configs."""
    printed = run("docker", "compose", "--file", file, "config", "--format=json", env=env).stdout
    project = json.loads(printed.replace("$$", "$"))  # It escapes them again when it prints.
    for service in project["services"].values():
        configs = service["configs"]
        service["files"] = {
            c["target"]: project["configs"][c["source"]]["content"] for c in configs
        }
    return project["services"]


class Daemons:
    def __init__(self, folder, hosts):
        self.running, self.calls = {}, []  # The first by service: its container and its settings.
        self._folder, self._hosts, self._real = folder, hosts, real_docker(folder / "real")
        (folder / "hosts").write_text("127.0.0.1 localhost\n")

    def answer(self, words, env):
        self.calls.append(words)
        host = self._hosts[env["DOCKER_HOST"]]
        here = [name for name, (c, _) in list(self.running.items()) if c.host == host]
        match words:
            case ["ps", *_]:
                return "\n".join(here)
            case ["inspect", *names]:
                with ThreadPoolExecutor() as pool:
                    return json.dumps(list(pool.map(self._inspect, names)))
            case ["compose", "--file", file, verb, *rest]:
                names = [word for word in rest if not word.startswith("-")] or here
                return self._compose(host, file, verb, names, env)

    def _compose(self, host, file, verb, names, env):
        if verb == "logs":
            return self.running[names[0]][0].log.read_text()
        if verb == "up":
            services = services_of(file, env | self._real)
            self.running |= {name: self._start(host, services[name]) for name in names}
        if verb in ("stop", "down"):
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._stop, names))
        if verb in ("rm", "down"):
            for name in names:
                del self.running[name]
        return ""

    def _start(self, host, service):
        argv = [*service["entrypoint"], *service["command"]]
        env = {name: value for name, value in service["environment"].items() if value is not None}
        folder = self._folder / os.urandom(4).hex()
        return Container(folder, host, argv, env, service["files"]), service

    def _stop(self, name):
        container, service = self.running[name]
        container.stop(service.get("pre_stop", [{}])[0].get("command"), 30)

    def _inspect(self, name):
        container, service = self.running[name]
        container.restart_if_ended()
        is_healthy = container.succeeds(service["healthcheck"]["test"][1:])
        health = {"Status": "healthy" if is_healthy else "starting", "Log": []}
        return {
            "Config": {"Labels": {"com.docker.compose.service": name}},
            "RestartCount": container.restarts,
            "State": {"Status": "running", "ExitCode": 0, "Health": health},
        }


@contextmanager
def daemons(folder, hosts):
    """`hosts` are by their DOCKER_HOST. The stand-in's `env` leads `docker` to it."""
    stand_in = Daemons(folder, hosts)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(stand_in.answer(*json.loads(self.rfile.readline())).encode())

    (folder / "docker").write_text(_CLIENT.format(python=sys.executable, socket=folder / "s"))
    (folder / "docker").chmod(0o755)
    stand_in.env = {"PATH": f"{folder}:{PATH}"}
    with socketserver.ThreadingUnixStreamServer(str(folder / "s"), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield stand_in
        finally:
            server.shutdown()
