"""Finds every fault that can be found without hardware, and compiles the plan if there is none."""

from dataclasses import dataclass

from kvferry.checks import flags, launch, shapes
from kvferry.checks.registry import RULES, Stage, run
from kvferry.files.document import Document
from kvferry.files.site import Site
from kvferry.findings import Finding, InvalidInput
from kvferry.planning.compiler import compile_plan
from kvferry.setup.loading import resolve
from kvferry.setup.types import Setup
from kvferry_deploy.plan import Plan

__all__ = ["RULES", "Outcome", "check", "flags", "launch", "shapes"]


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    setup: Setup | None = None
    plan: Plan | None = None  # Only when no finding is an error.


def check(
    source: Document,
    site: Site | None = None,
    site_source: Document | None = None,
    port: int | None = None,
) -> Outcome:
    findings: list[Finding] = []
    setup = plan = None

    def stop_on_error() -> None:
        if any(finding.severity == "error" for finding in findings):
            raise InvalidInput

    try:
        setup = resolve(source, site, site_source, findings)
        if port is not None:
            setup.topology.router.port = port
        for stage in (Stage.VALUES, Stage.SETUP):
            findings.extend(run(stage, setup))
            stop_on_error()
        compiled = compile_plan(setup)
        findings.extend(run(Stage.PLAN, setup, compiled))
        stop_on_error()
        plan = compiled
    except InvalidInput as invalid:
        findings.extend(invalid.findings)
    return Outcome(sorted(dict.fromkeys(findings), key=lambda finding: finding.at), setup, plan)
