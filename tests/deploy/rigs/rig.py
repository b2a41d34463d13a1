"""One deployment, driven through the command line as its user would."""

import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import httpx
import psutil

from tests.support.cli import free_port, kvferry, processes_using, spawn, wait_for

AWKWARD = "a b 'c' \"d\" $(POD_IP) ${HOME} $$ `e` \\n %j <own_address>\nEND_OF_PLAN\n語 "
SIM = {
    "name": "t",
    "model": "m",
    "hardware": "sim",
    "prefill": {},
    "decode": {"replicas": 2},
    "engine": {"chat-template": AWKWARD},
    "env": {"AWKWARD": AWKWARD},
    "ready_timeout": "4m",
}
MAX_LOAD_S = 240


def router_options():
    return {"port": free_port(), "local_prefill": "never"}


class Rig:
    def __init__(self, folder, topology, site, env=None):
        self.file, self.site_file = folder / "topology.yaml", folder / "site.yaml"
        self.state, self.topology, self.mark = folder / "state", topology, uuid.uuid4().hex
        self.env = (env or {}) | {"KVFERRY_STATE_DIR": str(self.state)}
        self.env["KVFERRY_SITE"] = str(self.site_file)
        self.site_file.write_text(json.dumps(site))
        self.write()

    def write(self, **changes):
        topology = self.topology | changes
        topology["env"] = topology.get("env", {}) | {"TEST_MARK": self.mark}
        self.file.write_text(json.dumps(topology, ensure_ascii=False))

    def run(self, command, *args):
        return kvferry(command, self.file, *args, env=self.env, timeout=560)

    def do(self, command, *args):
        result = self.run(command, *args)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def spawn(self, *args):
        return spawn("up", self.file, *args, env=self.env)

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def processes(self):
        return {process["name"]: process for process in self.status()["processes"]}

    def secret(self, name):
        path = self.state / self.topology["name"] / "secrets" / name
        return path.read_text() if path.exists() else "none"

    def client(self, secret="KVFERRY_API_KEY", url=None):
        return httpx.Client(
            base_url=url or self.status()["url"],
            headers={"Authorization": f"Bearer {self.secret(secret)}"},
            timeout=120,
            trust_env=False,
        )

    def records(self, url=None):
        with self.client("KVFERRY_CONTROL_TOKEN", url) as control:
            return {engine["name"]: engine for engine in control.get("/control/engines").json()}

    def engines(self, word=""):
        """The engines' own processes, on whichever host, that have this in their command."""
        return [
            process
            for process in self._marked()
            if "serve" in process.info["cmdline"] and word in " ".join(process.info["cmdline"])
        ]

    def kill_while_busy(self, name):
        (victim,) = self.engines(f"{name}-")
        with self.client("KVFERRY_CONTROL_TOKEN") as control:
            wait_for(lambda: control.get(f"/control/engines/{name}").json()["load"] > 1)
        victim.kill()

    def assert_values_arrived(self):
        assert self.engines()
        for engine in self.engines():
            assert {AWKWARD, f"--chat-template={AWKWARD}"} & set(engine.info["cmdline"])
            assert engine.info["environ"]["AWKWARD"] == AWKWARD
            assert not {"KVFERRY_CONTROL_TOKEN", "KVFERRY_API_KEY"} & set(engine.info["environ"])

    def leftovers(self):
        return [*self._marked(), *processes_using(self.state)]

    def _marked(self):
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_MARK") == self.mark
        ]


@contextmanager
def on(cluster, folder, topology, **site):
    """The test then runs on the cluster's first host."""
    rig = Rig(folder, topology, cluster.site | site, cluster.env)
    with cluster.hosts[0].entered() if cluster.hosts else nullcontext():
        try:
            yield rig
        finally:
            rig.run("down")


def read_until(process, text):
    lines = []
    while text not in "".join(lines):
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def complete(client, model="m", prompt=None):
    """A prompt that is new and long, so that it takes a handoff."""
    prompt = prompt or f"{uuid.uuid4()} " + "word " * 4000
    body = {"model": model, "prompt": prompt, "max_tokens": 4, "temperature": 0}
    reply = client.post("/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    return reply


def _streamed(client, body):
    text = ""
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        assert reply.status_code == 200, reply.read()
        for line in filter(None, reply.iter_lines()):
            if line == "data: [DONE]":
                return text
            assert '"error"' not in line, line
            choices = json.loads(line.removeprefix("data:"))["choices"]
            text += "".join(choice["text"] for choice in choices)
    raise AssertionError("the stream broke off")


@contextmanager
def under_load(client, num_clients=6):
    """Clients stream for the length of the block. Each answer must be whole, and the usual one."""
    stopping, deadline, answers = threading.Event(), time.monotonic() + MAX_LOAD_S, []

    def ask(number):
        prompt = f"{number} " + "word " * 400
        body = {"model": "m", "prompt": prompt, "max_tokens": 40, "temperature": 0}
        body["ignore_eos"] = True
        usual = _streamed(client, body)
        while not stopping.is_set() and time.monotonic() < deadline:
            answers.append(number)
            assert _streamed(client, body | {"cache_salt": uuid.uuid4().hex}) == usual

    with ThreadPoolExecutor(num_clients) as pool:
        asking = [pool.submit(ask, number) for number in range(num_clients)]
        try:
            wait_for(lambda: len(set(answers)) == num_clients or any(a.done() for a in asking))
            yield answers
        finally:
            stopping.set()
    for future in asking:
        future.result()


def counted(client, series):
    """The sum of the samples that start with `series`."""
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(series))
