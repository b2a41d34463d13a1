"""Starts real vLLM engines on the CPU platform, on free loopback ports.

with running(Spec(role="prefill"), Spec(role="decode")) as (prefill, decode):
    reply = hand_off(prefill, decode, "The ferry leaves at", max_tokens=8)
"""

import collections
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NIXL = {"kv_connector": "NixlConnector"}
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# Those given before these are bound by now, or free again.
_given_ports = collections.deque(maxlen=1000)


def free_ports(count=1):
    """The first of `count` free ports in a row.

    They lie below the ephemeral range: an engine binds them long after it starts, and by then
    one of its own connections could have taken an ephemeral port.
    """
    while True:
        first = random.SystemRandom().randrange(20000, 32000)
        ports = set(range(first, first + count))
        if not ports.isdisjoint(_given_ports):
            continue
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server((HOST, port)).close()
            _given_ports.extend(ports)
            return first


@dataclass(frozen=True)
class Spec:
    model: str = DEMO_MODEL
    role: str = "aggregated"  # Or prefill, or decode.
    flags: tuple = ()
    connector: dict = field(default_factory=NIXL.copy)  # --kv-transfer-config, less kv_role.
    env: dict = field(default_factory=dict)


class Engine:
    def __init__(self, spec, port=None, side_port=None):
        self.spec = spec
        self.port = port or free_ports()
        self.side_port = side_port or free_ports(8)  # One for each DP rank.
        self.url = f"http://{HOST}:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", spec.model]
        command += [f"--host={HOST}", f"--port={self.port}", *spec.flags]
        if spec.role in KV_ROLES:
            config = spec.connector | {"kv_role": KV_ROLES[spec.role]}
            command.append(f"--kv-transfer-config={json.dumps(config)}")
        env = {
            "KVFERRY_CPU": "1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.side_port),
        }
        with tempfile.NamedTemporaryFile(prefix=f"vllm-{spec.role}-", delete=False) as log:
            self.log = Path(log.name)
            self.process = subprocess.Popen(
                command,
                env=os.environ | env | spec.env,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Its pid then names a group that holds its workers.
            )

    def log_tail(self):
        return self.log.read_text(errors="replace")[-8000:]

    def wait_until_up(self, timeout_s=500):
        deadline = time.monotonic() + timeout_s
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return
            time.sleep(0.25)
        raise RuntimeError(f"The engine did not start. {self.log} ends:\n{self.log_tail()}")

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self):
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.http.close()

    def post(self, prompt, max_tokens=1, rank=None, **fields):
        """A greedy completion's HTTP response."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        body |= {"return_token_ids": True, **fields}
        return self.http.post("/v1/completions", json=body, headers=headers)

    def complete(self, prompt, max_tokens=1, **fields):
        response = self.post(prompt, max_tokens, **fields)
        assert response.is_success, f"{response.text}\n{self.log_tail()}"
        return response.json()

    def prefill(self, prompt, **fields):
        """The first leg of a pull handoff: the params to give the decode engine."""
        reply = self.complete(prompt, kv_transfer_params={"do_remote_decode": True}, **fields)
        return reply["kv_transfer_params"]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def transferred_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


@contextlib.contextmanager
def running(*specs):
    """Start the engines side by side. Their logs are kept only if something fails."""
    with contextlib.ExitStack() as stack:
        engines = []
        for spec in specs:
            engines.append(Engine(spec))
            stack.callback(engines[-1].stop)
        for engine in engines:
            engine.wait_until_up()
        yield engines
    for engine in engines:
        engine.log.unlink()


def hand_off(prefill, decode, prompt, max_tokens=1, **fields):
    params = prefill.prefill(prompt)
    return decode.complete(prompt, max_tokens, kv_transfer_params=params, **fields)
