"""Finds every fault that can be found without hardware, and compiles the plan if there is none."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kvferry.checks import (
    builds,
    flags,
    launch,
    layouts,
    models,
    own_connector,
    pair,
    placeholders,
    platforms,
    shapes,
    sites,
    transfer,
)
from kvferry.checks.registry import RULES, Stage, run
from kvferry.files.document import Document
from kvferry.files.site import Site
from kvferry.findings import Finding, InvalidInput
from kvferry.memory.budget import Budget, budget_of
from kvferry.planning.compiler import compile_plan
from kvferry.setup.loading import resolve
from kvferry.setup.types import Setup
from kvferry_deploy.plan import Plan
from kvferry_router.record import Role

__all__ = ["RULES", "Outcome", "check"]
_RULE_MODULES = (
    builds,
    flags,
    launch,
    layouts,
    models,
    own_connector,
    pair,
    platforms,
    shapes,
    sites,
    transfer,
)


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    setup: Setup | None = None
    plan: Plan | None = None  # Only when no finding is an error.
    budgets: dict[Role, Budget] = field(default_factory=dict)


def check(
    source: Document,
    site: Site | None = None,
    site_source: Document | None = None,
    port: int | None = None,
    running: Plan | None = None,
    replicas: Mapping[str, int] | None = None,
) -> Outcome:
    """The replicas of a `running` plan keep their places. `replicas` outranks the file's counts."""
    findings: list[Finding] = []
    setup = plan = None
    budgets: dict[Role, Budget] = {}

    def stop_on_error() -> None:
        if any(finding.severity == "error" for finding in findings):
            raise InvalidInput

    try:
        for document in filter(None, (source, site_source)):
            findings.extend(placeholders.find(document))
        stop_on_error()
        setup = resolve(source, site, site_source, findings)
        if port is not None:
            setup.topology.router.port = port
        for role, pool in setup.pools.items():
            setup.pools[role] = replace(pool, replicas=(replicas or {}).get(role, pool.replicas))
        findings.extend(run(Stage.VALUES, setup))
        stop_on_error()
        budgets = {r: b for r, pool in setup.pools.items() if (b := budget_of(setup, pool))}
        findings.extend(run(Stage.SETUP, setup))
        stop_on_error()
        compiled = compile_plan(setup, running)
        findings.extend(run(Stage.PLAN, setup, compiled))
        stop_on_error()
        plan = compiled
    except InvalidInput as invalid:
        findings.extend(invalid.findings)
    in_order = sorted(dict.fromkeys(findings), key=lambda finding: finding.at)
    return Outcome(in_order, setup, plan, budgets)
