"""An OpenAI-compatible server whose answers a test writes."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CHARS_PER_TOKEN = 3


def codes_in(prompt):
    return ", ".join(re.findall(r"\b\d{6}\b", prompt))


@contextlib.contextmanager
def answering(answer, model="m", max_model_len=131072, unready_polls=0):
    """`answer(prompt, body)` gives the message, or a status. Yields the URL and the requests."""
    bodies, polls = [], iter(range(unready_polls))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/v1/models" or next(polls, None) is not None:
                return self.reply(503, {})
            return self.reply(200, {"data": [{"id": model, "max_model_len": max_model_len}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body)
            prompt = body.get("prompt") or body["messages"][0]["content"]
            message = answer(prompt, body)
            if isinstance(message, int):
                return self.reply(message, {"error": {"message": "scripted"}})
            choice = {"index": 0, "finish_reason": "stop"}
            choice |= {"text": message} if isinstance(message, str) else {"message": message}
            usage = {"prompt_tokens": len(prompt) // CHARS_PER_TOKEN}
            return self.reply(200, {"choices": [choice], "usage": usage})

        def reply(self, status, body):
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()
