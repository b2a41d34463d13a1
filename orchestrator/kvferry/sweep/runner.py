"""Takes each cell through check, launch, gate, search and teardown, and keeps what it finds."""

import hashlib
import json
import re
import shutil
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import typer

from kvferry import checks
from kvferry.bench import BenchError, Endpoint, Targets, Workload
from kvferry.cli.launching import serving
from kvferry.files import editing
from kvferry.files.document import Document
from kvferry.files.site import Site
from kvferry.gate.running import before_opening, options_for
from kvferry.memory.budget import context_tokens, max_sequences
from kvferry.planning.report import describe
from kvferry.setup.types import Setup
from kvferry.sweep import page, results, simulation
from kvferry.sweep.cells import Cell
from kvferry.sweep.load import Load
from kvferry.sweep.options import SweepOptions
from kvferry.sweep.results import CellResult, SweepResult
from kvferry.sweep.search import find_knee
from kvferry.urls import free_port
from kvferry_deploy.deployment import named
from kvferry_deploy.plan import Plan
from kvferry_deploy.status import DeployError


@dataclass
class Job:
    cell: Cell
    result: CellResult
    file: Path
    setup: Setup | None = None  # As the user wrote it, even when its engines are simulated.

    def save(self) -> None:
        results.save(self.file, self.result)


@dataclass
class Sweep:
    name: str
    options: SweepOptions
    folder: Path
    site: Site | None = None
    site_source: Document | None = None
    trace: Workload | None = None
    speed: float | None = None  # Set to simulate the engines.
    jobs: list[Job] = field(default_factory=list)

    def add(self, cell: Cell, retries_failed: bool) -> None:
        """Checks a cell, and takes up what an earlier run with the same settings left of it."""
        topology = editing.dump(cell.source.root)
        result = CellResult(name=cell.name, topology=topology)
        self.jobs.append(job := Job(cell, result, self._file(cell)))
        outcome = checks.check(cell.source, self.site, self.site_source)
        errors = [str(finding) for finding in outcome.findings if finding.severity == "error"]
        if outcome.setup and outcome.plan:
            job.setup = outcome.setup
            _fill_in(result, outcome.setup, outcome.plan, is_simulated=bool(self.speed))
            errors += filter(None, [self._misfit(cell, outcome.setup)])
        if errors:
            result.status, result.reason = "refused", "\n".join(errors)
        elif job.file.exists():
            kept = results.load(job.file, CellResult)
            if not (retries_failed and kept.status == "failed"):
                job.result = kept
                kept.name = cell.name

    def run(self) -> None:
        self._stop_leftovers()
        for number, job in enumerate(self.jobs, 1):
            heading = f"Cell {number} of {len(self.jobs)}, {job.cell.name}"
            if job.result.status == "pending":
                _say(heading)
                self._run(job)
                job.save()
            _say(f"{heading}: {job.result.status}: {job.result.reason}")
            self.write()

    def result(self) -> SweepResult:
        cells = [job.result for job in self.jobs]
        return SweepResult(name=self.name, kvferry=version("kvferry"), cells=cells)

    def write(self) -> None:
        results.save(self.folder / results.FILE_NAME, self.result())
        page.write(self.folder / "sweep.html", self.result())

    def _file(self, cell: Cell) -> Path:
        method = self.options.model_dump(
            mode="json", exclude={"matrix", "cells"}, exclude_defaults=True
        )
        site = self.site_source and self.site_source.root.plain()
        settings = [cell.source.root.plain(), cell.concurrency, method, site, self.speed]
        return self.folder / "cells" / f"{_digest(json.dumps(settings, sort_keys=True))}.json"

    @property
    def _deployment_name(self) -> str:
        """Of this sweep alone, so that it never stops anything else."""
        return f"{self.name[:20]}-sweep-{_digest(str(self.folder.resolve()))[:8]}"

    def _stop_leftovers(self) -> None:
        """A scheduler keeps a killed sweep's engines running."""
        if deployment := named(self._deployment_name):
            deployment.stop()

    def _limit(self, setup: Setup) -> int:
        """Beyond the decoders' seats, a point would measure a queue."""
        pool = setup.pools.get("decode") or setup.pools["aggregated"]
        return max_sequences(setup, pool) * pool.dp * pool.replicas

    def _misfit(self, cell: Cell, setup: Setup) -> str | None:
        if (asked := max(cell.concurrency, default=0)) > self._limit(setup):
            return (
                f"concurrency {asked} is more than max-num-seqs x DP x replicas, which is "
                f"{self._limit(setup)}. Lower it, or raise `max-num-seqs`."
            )
        needed = 0 if self.trace else self.options.input_tokens + self.options.output_tokens
        for pool in setup.pools.values():
            if needed > (context := context_tokens(setup, pool) or needed):
                return f"a request has {needed} tokens, and {pool.role}'s context is {context}."
        return None

    def _run(self, job: Job) -> None:
        try:
            self._serve_and_search(job)
            job.result.status = "done"
        except (DeployError, BenchError, OSError) as error:
            job.result.status, job.result.reason = "failed", str(error)
            deployment = named(self._deployment_name)
            if deployment and (logs := deployment.store.log("any").parent).exists():
                slug = re.sub(r"[^\w.=-]+", "-", job.cell.name).strip(".")[:60]
                kept = self.folder / "logs" / f"{slug}-{job.file.stem[:6]}"
                shutil.copytree(logs, kept, dirs_exist_ok=True)
                job.result.reason += f" The logs are in {kept}."

    def _serve_and_search(self, job: Job) -> None:
        assert job.setup
        setup, plan = self._launchable(job.setup)
        gate = before_opening(options_for(job.setup), job.result.keep_gate)
        with serving(setup, plan, gate if self.options.gate else None) as served:
            has_tokenizer = all("tokenizer" in pool.traits for pool in setup.pools.values())
            api = "completions" if has_tokenizer else "token-ids"
            endpoint = Endpoint(served.url, served.api_key, api=api)  # type: ignore[arg-type]
            router = job.setup.topology.router
            targets = Targets.of(router.ttft_slo, router.tpot_slo)
            load = Load(endpoint, self.options, targets, self.trace, self.speed or 1.0)
            load.warm_up()
            self._search(job, load)

    def _launchable(self, setup: Setup) -> tuple[Setup, Plan]:
        source = simulation.simulated(setup, self.speed) if self.speed else setup.document
        site, site_source = (None, None) if self.speed else (self.site, self.site_source)
        site = site or Site()
        root = editing.put(source.root, ["name"], editing.node_of(self._deployment_name))
        port = free_port() if site.target == "local" else None
        outcome = checks.check(replace(source, root=root), site, site_source, port)
        if outcome.setup is None or outcome.plan is None:
            raise DeployError("\n".join(map(str, outcome.findings)))
        return outcome.setup, outcome.plan

    def _search(self, job: Job, load: Load) -> None:
        result, options = job.result, self.options

        def measure(concurrency: int) -> float | None:
            if concurrency not in (point.concurrency for point in result.points):
                result.points.append(load.measure(concurrency))
                result.points.sort(key=lambda point: point.concurrency)
                job.save()
            point = next(point for point in result.points if point.concurrency == concurrency)
            verdict = "passes" if point.passed else "misses"
            _say(f"  concurrency {concurrency}: {point.tokens_per_s:,.0f} tokens/s, {verdict}")
            return point.tokens_per_s if point.passed else None

        if pinned := job.cell.concurrency:
            passed = {c: rate for c in pinned if (rate := measure(c)) is not None}
            result.best_concurrency = max(passed, key=passed.__getitem__, default=None)
            result.reason = "its concurrency is pinned"
            return
        assert job.setup
        limit = min(self._limit(job.setup), options.max_concurrency or 1 << 16)
        knee = find_knee(measure, options.step, limit, options.min_gain)
        result.best_concurrency, result.reason = knee.concurrency, knee.reason


def _fill_in(result: CellResult, setup: Setup, plan: Plan, is_simulated: bool) -> None:
    pools = list(setup.pools.values())
    result.model, result.hardware = setup.model.name, setup.hardware.name
    result.image, result.plan = setup.image_name, describe(plan)
    result.shape = " + ".join(f"{pool.replicas} x {pool.shape}" for pool in pools)
    result.dies = sum(pool.replicas * pool.devices_per_replica for pool in pools)
    result.dies = -(-result.dies // setup.engines_per_device)
    result.cards = -(-result.dies // setup.hardware.dies_per_card)
    result.speculation = pools[-1].speculation
    if is_simulated or setup.platform.name == "sim":
        result.simulation = simulation.describe(setup)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def _say(line: str) -> None:
    typer.echo(line, err=True)
