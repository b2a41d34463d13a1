"""Ties together the launchers of one replica where no supervisor does. Standard library only.

Each follower holds a connection to the leader. Over it they agree on the replica's incarnation and
addresses, and when any connection breaks, every launcher ends its process.
"""

import contextlib
import hmac
import json
import socket
import time
from typing import Any

from kvferry_deploy import network
from kvferry_deploy.refs import Fact, Facts

RETRY_S = 0.5
GREETING_TIMEOUT_S = 5.0
MAX_MESSAGE_BYTES = 1 << 16
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 6}

Tied = tuple[list[socket.socket], Facts]


def lead(port: int, num_followers: int, token: str, facts: Facts) -> Tied:
    followers: dict[str, socket.socket] = {}
    addresses = {0: facts[Fact.OWN_ADDRESS]}
    with network.listen(facts[Fact.OWN_ADDRESS], port) as listener:
        while len(followers) < num_followers:
            connection, _ = listener.accept()
            connection.settimeout(GREETING_TIMEOUT_S)
            greeting = _receive(connection)
            if hmac.compare_digest(
                str(greeting.get("proof")).encode(), _proof(token, facts).encode()
            ):
                followers[greeting["name"]] = _held(connection)  # One that restarted counts once.
                addresses[int(greeting["node_index"])] = greeting["address"]
            else:
                connection.close()
    shared = {
        Fact.INCARNATION: facts[Fact.INCARNATION],
        Fact.LEADER_ADDRESS: addresses[0],
        Fact.NODE_ADDRESSES: ",".join(address for _, address in sorted(addresses.items())),
    }
    for connection in followers.values():
        _send(connection, shared)
    return list(followers.values()), shared


def follow(port: int, name: str, token: str, facts: Facts) -> Tied:
    """The leader may not listen yet, and its name may not resolve yet."""
    greeting = {
        "proof": _proof(token, facts),
        "name": name,
        "node_index": facts[Fact.NODE_INDEX],
        "address": facts[Fact.OWN_ADDRESS],
    }
    leader = facts[Fact.LEADER_ADDRESS], port
    while True:
        with contextlib.suppress(OSError):
            connection = _held(socket.create_connection(leader, GREETING_TIMEOUT_S))
            _send(connection, greeting)
            if shared := _receive(connection):
                return [connection], {Fact(fact): value for fact, value in shared.items()}
            connection.close()
        time.sleep(RETRY_S)


def _proof(token: str, facts: Facts) -> str:
    """Only a member can give this, so a port scan neither joins a replica nor ends it."""
    return hmac.digest(token.encode(), facts[Fact.REPLICA].encode(), "sha256").hex()


def _send(connection: socket.socket, message: dict[Any, str]) -> None:
    with contextlib.suppress(OSError):  # A broken connection is noticed when it is next read.
        connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> dict[str, str]:
    with (
        contextlib.suppress(OSError, ValueError, TypeError, RecursionError),
        connection.makefile("rb") as stream,
    ):
        return dict(json.loads(stream.readline(MAX_MESSAGE_BYTES)))
    return {}


def _held(connection: socket.socket) -> socket.socket:
    """A host that vanishes closes nothing, so the kernel has to ask."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEP_ALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection
