"""Writes jobs out in the shape of each API, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from kvferry_engines.sim.config import Config
from kvferry_engines.sim.rank import Job
from kvferry_engines.sim.request import Request

Json = dict[str, Any]
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
_DONE = b"data: [DONE]\n\n"


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def _named(name: str, **data: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), _event({"type": name, **data}))


class Replies(ABC):
    id_prefix: str

    def __init__(self, config: Config, request: Request, jobs: list[Job]) -> None:
        self.config, self.request, self.jobs = config, request, jobs
        self.identity = {"id": jobs[0].request_id, "model": config.model_names[0]}
        self.created = int(time.time())

    @staticmethod
    def error(status: int, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "Error")
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> bytes:
        """What is sent before the engine has done any work."""
        return b""

    @abstractmethod
    def token(self, index: int, text: str) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, message: str) -> bytes: ...


class Completions(Replies):
    id_prefix = "cmpl-"
    kind = chunk_kind = "text_completion"

    def whole(self) -> Json:
        choices = [self._choice(i, job.text, job.output) for i, job in enumerate(self.jobs)]
        body = self._envelope(self.kind, choices, self.jobs[0])
        return body | {"usage": self._usage(), "kv_transfer_params": self.jobs[0].ticket}

    def token(self, index: int, text: str) -> bytes:
        job = self.jobs[index]
        choice = self._choice(index, text, job.output[job.num_sent :])
        chunk = self._envelope(self.chunk_kind, [choice], None)
        return _event(chunk | {"kv_transfer_params": job.ticket})

    def closing(self) -> bytes:
        if not (self.request.stream_options and self.request.stream_options.include_usage):
            return _DONE
        return _event(self._envelope(self.chunk_kind, [], None) | {"usage": self._usage()}) + _DONE

    def failure(self, message: str) -> bytes:
        return _event(self.error(500, message)) + _DONE

    def _envelope(self, kind: str, choices: list[Json], prompt_of: Job | None) -> Json:
        return self.identity | {"object": kind, "created": self.created, "choices": choices}

    def _ids(self, tokens: Any) -> Any:
        return tokens if self.request.return_token_ids else None

    def _choice(self, index: int, text: str, tokens: list[int]) -> Json:
        job = self.jobs[index]
        return {
            "index": index,
            **self._content(job, text, is_first=len(tokens) == len(job.output)),
            "logprobs": None,
            "finish_reason": job.finish_reason,
            "stop_reason": job.stop_reason,
            "token_ids": self._ids(tokens),
        }

    def _content(self, job: Job, text: str, is_first: bool) -> Json:
        return {"text": text, "prompt_token_ids": self._ids(job.prompt if is_first else None)}

    def _usage(self) -> Json:
        num_in = sum(len(job.prompt) for job in self.jobs[:: self.request.n or 1])
        num_out = sum(len(job.output) for job in self.jobs)
        details = {"cached_tokens": self.jobs[0].num_cached_tokens}
        return {
            "prompt_tokens": num_in,
            "total_tokens": num_in + num_out,
            "completion_tokens": num_out,
            "prompt_tokens_details": details if self.config.reports_cached_tokens else None,
        }


class Chat(Completions):
    id_prefix = "chatcmpl-"
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def token(self, index: int, text: str) -> bytes:
        is_first = len(self.jobs[index].output) == 1
        return (self._role(index) if is_first else b"") + super().token(index, text)

    def failure(self, message: str) -> bytes:
        # vLLM announces the role before it looks at why the request finished.
        return (b"" if self.jobs[0].output else self._role(0)) + super().failure(message)

    def _role(self, index: int) -> bytes:
        delta = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return _event(self._envelope(self.chunk_kind, [choice], self.jobs[index]))

    def _envelope(self, kind: str, choices: list[Json], prompt_of: Job | None) -> Json:
        prompt = {"prompt_token_ids": self._ids(prompt_of.prompt)} if prompt_of else {}
        return super()._envelope(kind, choices, None) | prompt

    def _content(self, job: Job, text: str, is_first: bool) -> Json:
        if self.request.stream:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}


class Messages(Replies):
    id_prefix = "chatcmpl-"

    @staticmethod
    def error(status: int, message: str) -> Json:
        kind = {400: "invalid_request_error", 404: "not_found_error"}.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def whole(self) -> Json:
        job = self.jobs[0]
        ticket = {"kv_transfer_params": job.ticket} if job.ticket else {}
        return self._message([{"type": "text", "text": job.text}]) | self._ending() | ticket

    def token(self, index: int, text: str) -> bytes:
        delta = _named("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
        if len(self.jobs[0].output) > 1:
            return delta
        block = _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
        return _named("message_start", message=self._message([])) + block + delta

    def closing(self) -> bytes:
        ending = _named("message_delta", delta=self._ending(), usage=self._usage())
        return _named("content_block_stop", index=0) + ending + _named("message_stop")

    def failure(self, message: str) -> bytes:
        return _named("error", error=self.error(500, message)["error"])

    def _message(self, content: list[Json]) -> Json:
        fields = {"type": "message", "role": "assistant", "content": content}
        return self.identity | fields | {"usage": self._usage()}

    def _ending(self) -> Json:
        job = self.jobs[0]
        if job.stop_reason:
            return {"stop_reason": "stop_sequence", "stop_sequence": job.stop_reason}
        return {"stop_reason": "max_tokens" if job.finish_reason == "length" else "end_turn"}

    def _usage(self) -> Json:
        job = self.jobs[0]
        usage = {"input_tokens": len(job.prompt), "output_tokens": len(job.output)}
        if self.config.reports_cached_tokens:
            usage["input_tokens"] -= job.num_cached_tokens
            usage["cache_read_input_tokens"] = job.num_cached_tokens
        return usage


class Responses(Replies):
    id_prefix = "resp_"
    _sequence_number = -1

    def whole(self) -> Json:
        job = self.jobs[0]
        part = {"type": "output_text", "text": job.text, "annotations": []}
        item = {"id": "msg_0", "type": "message", "role": "assistant", "content": [part]}
        status = {None: "in_progress", "length": "incomplete"}.get(job.finish_reason, "completed")
        usage = {
            "input_tokens": len(job.prompt),
            "input_tokens_details": {"cached_tokens": job.num_cached_tokens},
            "output_tokens": len(job.output),
            "total_tokens": len(job.prompt) + len(job.output),
        }
        return self.identity | {
            "object": "response",
            "created_at": self.created,
            "status": status,
            "output": [item | {"status": status}] if job.output else [],
            "usage": usage if job.output else None,
            "kv_transfer_params": job.ticket,
        }

    def opening(self) -> bytes:
        names = ("created", "in_progress")
        return b"".join(self._numbered(f"response.{name}", response=self.whole()) for name in names)

    def token(self, index: int, text: str) -> bytes:
        place = {"item_id": "msg_0", "output_index": 0, "content_index": 0}
        return self._numbered("response.output_text.delta", **place, delta=text, logprobs=[])

    def closing(self) -> bytes:
        response = self.whole()
        return self._numbered(f"response.{response['status']}", response=response)

    def failure(self, message: str) -> bytes:
        return _event(self.error(500, message))

    def _numbered(self, name: str, **data: Any) -> bytes:
        self._sequence_number += 1
        return _named(name, sequence_number=self._sequence_number, **data)
