"""A router and simulated engines in the test's own event loop, with a record of every leg.

async with Rig() as rig:
    prefill, decode = await rig.pair()
    reply = await rig.post(COMPLETIONS, {"prompt": "hi"})
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import time
import uuid
from unittest import mock

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from kvferry_engines.sim import server as sim
from kvferry_engines.sim.config import parse_args
from kvferry_engines.sim.faults import Faults
from kvferry_router import server
from kvferry_router.record import EngineRecord
from kvferry_router.settings import Settings
from tests.support.vllm import HOST, KV_ROLES, free_ports

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
APIS = (COMPLETIONS, CHAT, RESPONSES, MESSAGES)
TOKEN = "the-control-token"
CONTROL = {"Authorization": f"Bearer {TOKEN}"}
CONNECTORS = {
    "kvferry": {"kv_connector": "KvferryConnector"},
    "nixl": {"kv_connector": "NixlConnector"},
    "nixl-push": {"kv_connector": "NixlPushConnector"},
    "moriio": {"kv_connector": "MoRIIOConnector"},
    "moriio-read": {"kv_connector": "MoRIIOConnector"},
    "mooncake": {"kv_connector": "MooncakeConnectorV1"},
}
# Every request takes a handoff, and the engines see no others.
PLAIN_ROUTING = {"KVFERRY_LOCAL_PREFILL": "never", "KVFERRY_CANARY_INTERVAL": "0"}
_UNSCRIPTED = "x-unscripted"


def ask(path, text="hi", limit=8, **fields):
    """A request for `limit` tokens in the API at `path`."""
    turns = [{"role": "user", "content": text}]
    name = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(path)
    cap = "max_output_tokens" if path == RESPONSES else "max_tokens"
    body = {name: text} if name else {"messages": turns}
    return body | ({cap: limit} if limit else {}) | fields


def pin(**ranks):
    return CONTROL | {f"x-kvferry-{k.replace('_', '-')}": str(v) for k, v in ranks.items()}


async def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (await found if asyncio.iscoroutine(found := condition()) else found):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


@dataclasses.dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """The objects of a stream, or the one object of a whole reply."""
        if self.body.startswith(b"{"):
            return [self.json]
        return [json.loads(data) for data in re.findall(rb"(?m)^data: ?(\{.*)$", self.body)]

    @property
    def error(self):
        return next((event["error"] for event in self.events if event.get("error")), None)

    @property
    def is_complete(self):
        endings = rb"data: \[DONE\]|event: (message_stop|response\.(completed|incomplete))"
        has_ended = self.body.startswith(b"{") or re.search(endings, self.body)
        return self.status == 200 and not self.error and bool(has_ended)

    @property
    def text(self):
        return "".join(map(_text_of, self.events))


def _text_of(event):
    match event:
        case {"choices": [{"text": text} | {"delta": {"content": text}}, *_]}:
            return text or ""
        case {"choices": [{"message": {"content": text}}, *_]}:
            return text or ""
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            return text
        case {"content": [{"text": text}]} | {"output": [{"content": [{"text": text}]}]}:
            return text
    return ""


async def fetch(session, method, url, body=None, headers=None):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"} | (headers or {})
    async with session.request(method, url, data=data, headers=headers) as response:
        return Answer(response.status, response.headers, await response.read())


@dataclasses.dataclass
class Leg:
    """A generation request as an engine got it, and the ways in which a script can answer."""

    engine: "Sim"
    request: web.Request
    raw: bytes
    body: dict

    @property
    def headers(self):
        return self.request.headers

    @property
    def params(self):
        return self.body.get("kv_transfer_params")

    async def serve(self):
        """What the engine would have answered."""
        headers = {k: v for k, v in self.headers.items() if k.lower().startswith("x-")}
        return await self.engine.post(self.request.path, self.raw, headers | {_UNSCRIPTED: "1"})

    async def stream(self, pieces, then_die=False):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.request)
        for piece in pieces:
            await (piece() if callable(piece) else response.write(piece))
            await asyncio.sleep(0.001)
        if then_die:
            self.request.transport.close()
        return response


def split(stream):
    return re.findall(rb"(?s).*?\n\n", stream)


def once(script):
    """A script for the first leg that meets it, on whichever engine."""
    scripts = [script]

    async def run(leg):
        return await scripts.pop()(leg) if scripts else None

    return run


def dies_after(num_events):
    async def script(leg):
        return await leg.stream(split((await leg.serve()).body)[:num_events], then_die=True)

    return script


def answers(status):
    async def script(leg):
        return web.json_response({"error": {"message": "scripted", "code": status}}, status=status)

    return script


async def hangs(leg):
    await asyncio.Event().wait()


class Sim:
    """A simulated engine. `script(leg)` may answer in its place, or return None to let it."""

    def __init__(self, rig, name, role, connector, flags, env, extra):
        self.rig, self.name, self.role, self.connector = rig, name, role, connector
        self.port, self.side_port = free_ports(4), free_ports(8)
        self.url = f"http://{HOST}:{self.port}"
        self.faults, self.script, self.trial_script = Faults(), None, None
        self.legs, self.trials, self.num_open_legs = [], [], 0
        self.record = {}
        self._argv = ["serve", "m", f"--port={self.port}", *flags]
        self._env = {"KVFERRY_SIM_SPEED": "inf", "VLLM_NIXL_SIDE_CHANNEL_PORT": self.side_port}
        self._env |= env
        self._stack, self._transports = contextlib.AsyncExitStack(), set()
        if role in KV_ROLES:
            extra = {"notify_port": self.side_port, "read_mode": connector == "moriio-read"} | extra
            config = {"kv_role": KV_ROLES[role], "kv_connector_extra_config": extra}
            config |= CONNECTORS[connector] | {"kv_port": self.side_port}
            self._argv.append(f"--kv-transfer-config={json.dumps(config)}")

    async def start(self):
        with mock.patch.dict(os.environ, {k: str(v) for k, v in self._env.items()}):
            self.config = parse_args(self._argv)
        self.incarnation = uuid.uuid4().hex
        await self._stack.enter_async_context(sim.running(self.config, self.faults, [self._watch]))

    async def kill(self):
        for transport in self._transports:
            transport.abort()
        await self._stack.aclose()

    def register(self):
        """As a launcher would."""
        ranks = self.config.ranks
        record = {
            "role": self.role,
            "url": self.url,
            "incarnation": self.incarnation,
            "ranks": {"first": ranks.start, "count": len(ranks), "total": self.config.dp_size},
            "side_channel": {"host": HOST, "port": 6301, "notify_port": self.side_port},
            "dialect": {"connector": self.connector},
        }
        self.rig.gateway.fleet.register(self.name, EngineRecord(**record | self.record))

    @property
    def seen(self):
        """The router's view of this engine."""
        return self.rig.gateway.fleet.engines[self.name]

    async def post(self, path, body, headers=None):
        return await fetch(self.rig.session, "POST", self.url + path, body, headers)

    async def count(self, name):
        return (await fetch(self.rig.session, "GET", f"{self.url}/sim/state")).json.get(name, 0)

    @web.middleware
    async def _watch(self, request, handler):
        if request.path not in APIS or _UNSCRIPTED in request.headers:
            return await handler(request)
        raw = await request.read()
        leg = Leg(self, request, raw, {})
        with contextlib.suppress(ValueError, RecursionError):
            leg.body = json.loads(raw)
        is_trial = "kvferry-probe" in request.headers.get("x-request-id", "")
        (self.trials if is_trial else self.legs).append(leg)
        script, transport = self.trial_script if is_trial else self.script, request.transport
        self._transports |= {transport} - {None}
        self.num_open_legs += 1
        try:
            response = await script(leg) if script else None
            return await handler(request) if response is None else response
        finally:
            self.num_open_legs -= 1
            self._transports.discard(transport)


class Rig:
    async def __aenter__(self):
        self.engines, self.port = [], free_ports()
        self.url = f"http://{HOST}:{self.port}"
        self._router, self._reference = contextlib.AsyncExitStack(), None
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=120)
        self.session = aiohttp.ClientSession(connector=connector, timeout=timeout)
        return self

    async def __aexit__(self, *_):
        await self.session.close()
        await self.stop()
        for engine in filter(None, [*self.engines, self._reference]):
            await engine.kill()

    async def engine(self, role, *flags, connector="nixl", env=None, **extra_config):
        name = f"{role[0]}{sum(engine.role == role for engine in self.engines)}"
        self.engines.append(Sim(self, name, role, connector, flags, env or {}, extra_config))
        await self.engines[-1].start()
        return self.engines[-1]

    async def start(self, registers=True, **options):
        usual = {"port": self.port, "control_token": TOKEN, "shutdown_timeout": 0.1}
        with mock.patch.dict(os.environ, PLAIN_ROUTING):
            settings = Settings(**usual | options)
        self.gateway = await self._router.enter_async_context(server.running(settings))
        if registers:
            for engine in self.engines:
                engine.register()
            await self.ready()

    async def stop(self):
        await self._router.aclose()

    async def ready(self):
        await until(lambda: all(engine.seen.state == "ready" for engine in self.engines))

    async def admit(self, name, role, url, **record):
        """Adds an engine that the rig did not start."""
        answer = await self.control("PUT", f"/engines/{name}", {"role": role, "url": url} | record)
        assert answer.status == 200, answer.body

    async def all_proved(self):
        fleet = self.gateway.fleet
        try:
            await until(lambda: {e.state for e in fleet.engines.values()} == {"ready"}, 120)
        except AssertionError:
            raise AssertionError(fleet.why_unusable()) from None

    async def pair(self, *flags, connector="nixl", num_decodes=1, **options):
        """Starts a prefill engine, some decode engines and the router."""
        for role in ["prefill"] + ["decode"] * num_decodes:
            await self.engine(role, *flags, connector=connector)
        await self.start(**options)
        return self.engines

    async def alone(self, path, body):
        """What one engine answers without a router."""
        if self._reference is None:
            self._reference = Sim(self, "reference", "aggregated", None, (), {}, {})
            await self._reference.start()
        return await self._reference.post(path, body)

    async def post(self, path, body=None, headers=None):
        return await fetch(self.session, "POST", self.url + path, body, headers)

    async def get(self, path, headers=None):
        return await fetch(self.session, "GET", self.url + path, None, headers)

    async def control(self, method, path, body=None):
        return await fetch(self.session, method, f"{self.url}/control{path}", body, CONTROL)

    async def connect(self, path, body, num_sent_bytes=None, headers=""):
        """A bare connection with a request on it, or the start of one."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\n{headers}content-length: {len(data)}\r\n\r\n"
        reader, writer = await asyncio.open_connection(HOST, self.port)
        writer.write(head.encode() + data[:num_sent_bytes])
        return reader, writer

    async def metric(self, name, **labels):
        return metric_in((await self.get("/metrics")).body.decode(), name, **labels)

    async def settled(self):
        """Waits until the router holds nothing for any request, and no engine does."""

        async def is_idle():
            gauges = ("load", "active_requests", "queued_requests", "buffered_bytes")
            held = [await self.metric(f"kvferry_{name}") for name in gauges]
            held += [engine["load"] for engine in (await self.control("GET", "/engines")).json]
            for engine in self.engines:
                with contextlib.suppress(aiohttp.ClientConnectionError):  # It was killed.
                    held += [await engine.count(n) for n in ("leases", "running", "waiting")]
            return not any(held)

        await until(is_idle, timeout_s=20)  # Less than a lease, which would hide a leak.


def metric_in(page, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
