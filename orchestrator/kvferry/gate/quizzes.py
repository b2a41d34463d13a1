"""What to ask at a length, and how to mark the answer."""

import random
import re
import secrets
from abc import ABC, abstractmethod

from kvferry.gate.options import GateOptions
from kvferry.gate.result import Trial
from kvferry.gate.server import GateError, Reply, Route, Server
from kvferry_router import needles

_EXCERPT_CHARS = 300


class Quiz(ABC):
    default_lengths: tuple[int, ...]
    shortest_tokens = 1
    answer_tokens: int

    def __init__(self, server: Server, options: GateOptions) -> None:
        self._server, self._options = server, options

    def lengths(self) -> list[int]:
        """Those asked for, or the default ones as far as the context has room."""
        limit, asked = self._server.max_model_len, self._options.lengths
        longest = self._longest_tokens(limit) if limit else 1 << 62
        if asked and asked[0] < self.shortest_tokens:
            raise GateError(f"these prompts need at least {self.shortest_tokens} tokens.")
        if (asked[-1] if asked else self.shortest_tokens) > longest:
            raise GateError(
                f"the context of {limit} tokens holds prompts of up to {max(longest, 0)}, beside "
                f"an answer of {self.answer_tokens}. Lower --lengths or --max-tokens."
            )
        return asked or sorted({min(length, longest) for length in self.default_lengths})

    def _longest_tokens(self, context_tokens: int) -> int:
        return context_tokens - self.answer_tokens

    async def prepare(self) -> None:  # noqa: B027 (only some quizzes need it)
        """Learns what it needs of the server."""

    @abstractmethod
    async def ask(self, length: int, seed: int, pin: Route | None) -> Trial: ...


def _trial(seed: int, reply: Reply, score: float | None) -> Trial:
    return Trial(
        seed=seed,
        score=score,
        prompt_tokens=reply.prompt_tokens,
        prefill=reply.route and reply.route.prefill,
        decode=reply.route.decode if reply.route else None,
        detail=(reply.failure or reply.text or "")[:_EXCERPT_CHARS] if score != 1 else "",
    )


class NeedleQuiz(Quiz):
    # The longest is three prefill chunks at vLLM's largest default, where some faults begin.
    default_lengths = (2000, 8000, 20_000, 35_000)
    _SAMPLE_CHARS = 1500

    def __init__(self, server: Server, options: GateOptions) -> None:
        super().__init__(server, options)
        # Some models think whatever they are told, so the answer needs room for that.
        self.answer_tokens = options.max_tokens or min(2048, (server.max_model_len or 8192) // 4)
        self.shortest_tokens = 100 + 25 * options.needles
        self._chars_per_token = 4.0
        self._extras = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}

    def _longest_tokens(self, context_tokens: int) -> int:
        """A length is reached by estimate, to within a few percent."""
        return int(0.95 * (context_tokens - self.answer_tokens))

    async def prepare(self) -> None:
        sample = needles.haystack(self._SAMPLE_CHARS, [], random.Random(0))
        if (await self._chat(sample, 1, None)).status in (400, 422):
            extras, self._extras = self._extras, {}  # Not every server takes template switches.
            if (await self._chat(sample, 1, None)).failure:
                self._extras = extras

    async def ask(self, length: int, seed: int, pin: Route | None) -> Trial:
        rng = random.Random(f"{length} {seed}")
        hidden = needles.hide(needles.spread(self._options.needles, rng), rng)
        question = needles.question(hidden)
        text = needles.haystack(int(length * self._chars_per_token) - len(question), hidden, rng)
        reply = await self._chat(f"{text}\n\n{question}", self.answer_tokens, pin)
        if reply.text is None:
            return _trial(seed, reply, None)
        found = [needle for needle in hidden if needle.is_in(reply.text)]
        trial = _trial(seed, reply, len(found) / len(hidden))
        trial.found_depths = [round(needle.depth, 3) for needle in found]
        trial.missed_depths = [round(n.depth, 3) for n in hidden if n not in found]
        trial.is_cut_off = reply.is_cut_off
        return trial

    async def _chat(self, text: str, max_tokens: int, pin: Route | None) -> Reply:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
        reply = await self._server.ask("/v1/chat/completions", body | self._extras, pin)
        # No tokenizer is beyond these bounds, and a server that counts wrongly must not lead us.
        if reply.prompt_tokens and 0.5 < (ratio := len(text) / reply.prompt_tokens) < 8:
            self._chars_per_token = ratio
        return reply


class CacheQuiz(Quiz):
    """A witness model answers with the share of wrong rows in its cache. A byte is a token."""

    default_lengths = (2, 63, 64, 65, 129, 255, 257, 1500, 5000)
    answer_tokens = 3

    async def ask(self, length: int, seed: int, pin: Route | None) -> Trial:
        body = {"prompt": secrets.token_urlsafe(length)[:length], "max_tokens": self.answer_tokens}
        reply = await self._server.ask("/v1/completions", body, pin)
        if reply.text is None:
            return _trial(seed, reply, None)
        if not re.fullmatch(r"( ?\d+%)+", reply.text):
            raise GateError(
                f"{self._server.model} does not answer as a witness model does. "
                "--kind cache needs `model: witness-glm` or `witness-v4`."
            )
        return _trial(seed, reply, 1 - max(map(int, re.findall(r"\d+", reply.text))) / 100)
