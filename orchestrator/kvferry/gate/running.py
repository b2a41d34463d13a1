"""Runs a gate: on its own, or between an engine's start and its first client."""

import asyncio
from collections.abc import Callable

import typer

from kvferry.gate import gsm8k, page
from kvferry.gate.examiner import Examiner, Say
from kvferry.gate.options import GateOptions, Kind
from kvferry.gate.quizzes import CacheQuiz, NeedleQuiz
from kvferry.gate.result import Result
from kvferry.gate.server import GateError, connected
from kvferry.setup.types import Setup
from kvferry.urls import Access
from kvferry_deploy.status import DeployError
from kvferry_engines import witness


def _to_stderr(line: str) -> None:
    typer.echo(line, err=True)


async def examine(access: Access, options: GateOptions, say: Say = _to_stderr) -> Result:
    async with connected(access, options.timeout) as server:
        await server.wait_until_ready(options.ready_timeout, options.model)
        if options.kind == "gsm8k":
            return await gsm8k.run(server, access.api_key, options)
        quiz = (CacheQuiz if options.kind == "cache" else NeedleQuiz)(server, options)
        return await Examiner(server, quiz, options, say).run()


def options_for(setup: Setup, kind: Kind | None = None) -> GateOptions:
    """The topology's, or else the gate that suits its model."""
    options = setup.topology.gate or GateOptions()
    if kind is None and "kind" not in options.model_fields_set:
        kind = "cache" if setup.model.name in witness.NAMES else "needle"
    dataset = options.dataset and setup.source.parent / options.dataset.expanduser()
    return options.model_copy(update={"kind": kind or options.kind, "dataset": dataset})


def before_opening(
    options: GateOptions, keep: Callable[[Result], None] = lambda _: None
) -> Callable[[str, str | None], None]:
    """For a router that is held shut, and so takes only its control token."""

    def gate(url: str, token: str | None) -> None:
        try:
            result = asyncio.run(examine(Access(url, token, token), options))
        except GateError as error:
            raise DeployError(f"the gate could not run: {error}") from None
        keep(result)
        if not result.ok:
            raise DeployError(f"the gate kept the router shut. {page.conclusion(result)}")
        _to_stderr(f"Gate: {page.conclusion(result)}")

    return gate
