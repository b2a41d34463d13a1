"""Small messages over ZeroMQ. Nothing that arrives can stop a server."""

import contextlib
import logging
import threading
from collections.abc import Callable

import msgspec
import zmq

from kvferry_connectors.messages import Message, Question, Reply

logger = logging.getLogger("vllm.kvferry")  # Under vLLM's logger, to share its handlers.
MAX_MESSAGE_BYTES = 32 << 20
TICK_MS = 100


def address(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _socket(kind: int, where: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.setsockopt(zmq.IPV6, "[" in where)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    return socket


def _send(socket: zmq.Socket[bytes], *route: bytes, message: Message) -> None:
    with contextlib.suppress(zmq.Again):  # The peer is gone. Whoever waits will time out.
        socket.send_multipart([*route, msgspec.msgpack.encode(message)], zmq.NOBLOCK)


class Server:
    def __init__(self, host: str, port: int | str = "*") -> None:
        self._socket = _socket(zmq.ROUTER, address(host, port))
        try:
            self._socket.bind(address(host, port))
        except zmq.ZMQError as error:
            self._socket.close()
            raise OSError(
                f"kvferry cannot listen on {host}:{port} ({error}). Set "
                "VLLM_NIXL_SIDE_CHANNEL_HOST to an address of this machine, and "
                "VLLM_NIXL_SIDE_CHANNEL_PORT to a free port."
            ) from error
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._closing = threading.Event()

    def start(
        self,
        handle: Callable[[bytes, Question], None],
        tick: Callable[[], None] = lambda: None,
        set_up: Callable[[], None] = lambda: None,
    ) -> None:
        """In a new thread: `handle(sender, question)` for each, and `tick` when none is waiting."""

        def serve() -> None:
            decoder = msgspec.msgpack.Decoder(Question)
            set_up()
            while not self._closing.is_set():
                try:
                    if self._socket.poll(TICK_MS):
                        sender, *_, body = self._socket.recv_multipart()
                        handle(sender, decoder.decode(body))
                    if not self._socket.poll(0):
                        tick()
                except Exception as error:
                    logger.warning("kvferry ignored a side-channel message: %r", error)
            self._socket.close()

        self._thread = threading.Thread(target=serve, name="kvferry-side-channel", daemon=True)
        self._thread.start()

    def reply(self, sender: bytes, message: Reply) -> None:
        """Only from the server's own thread."""
        _send(self._socket, sender, message=message)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()


class Client:
    """Never blocks. For one thread."""

    def __init__(self, where: str, queue_until_connected: bool = False) -> None:
        self.address = where
        self._socket = _socket(zmq.DEALER, where)
        self._socket.setsockopt(zmq.IMMEDIATE, not queue_until_connected)
        self._decoder = msgspec.msgpack.Decoder(Reply)
        self._replies: dict[int, Reply | None] = {}
        try:
            self._socket.connect(where)
        except zmq.ZMQError:
            self.close()
            raise

    def is_connected(self) -> bool:
        return bool(self._events() & zmq.POLLOUT)

    def send(self, message: Question) -> None:
        _send(self._socket, message=message)

    def ask(self, message: Question) -> None:
        """Send, and keep the reply until `forget`."""
        self._replies[message.id] = None
        self.send(message)

    def reply_to(self, question_id: int) -> Reply | None:
        while self._events() & zmq.POLLIN:
            with contextlib.suppress(msgspec.DecodeError):
                reply = self._decoder.decode(self._socket.recv())
                if reply.id in self._replies:
                    self._replies[reply.id] = reply
        return self._replies[question_id]

    def forget(self, question_id: int) -> None:
        self._replies.pop(question_id, None)

    def close(self) -> None:
        self._socket.close()

    def _events(self) -> int:
        return int(self._socket.getsockopt(zmq.EVENTS))
