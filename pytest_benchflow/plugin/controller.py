"""Naming the job, hearing from the runners, and giving the summary and the exit code."""

from __future__ import annotations

import os
from collections.abc import Generator
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.lift import lift_lines
from pytest_benchflow.jobs.order import Backlog, PlannedWork, past_durations
from pytest_benchflow.jobs.statistics import summarise
from pytest_benchflow.jobs.store import JobFolder
from pytest_benchflow.jobs.tables import summary_lines
from pytest_benchflow.plugin.channel import Plugin
from pytest_benchflow.plugin.reporting.explain import plain
from pytest_benchflow.plugin.reporting.outputs import write_outputs
from pytest_benchflow.plugin.reporting.progress import Progress
from pytest_benchflow.plugin.reporting.results import PlannedItem, SessionResults

if TYPE_CHECKING:
    from pytest_benchflow.plugin.scheduling.workers import Workers
    from pytest_benchflow.plugin.session import BenchSession

#: The backends whose sandboxes take this machine's memory.
_ON_THIS_HOST = ("docker", "podman", "local")
_BEFORE_IMAGE = ("preflight", "build")


class Controller(Plugin):
    def __init__(self, run: BenchSession) -> None:
        self.config, self.settings, self.interrupts = run.config, run.settings, run.interrupts
        self.tally = SessionResults([])
        self.job: JobFolder | None = None
        #: The folder of each rollout that has begun, by node id.
        self.folders: dict[str, str] = {}
        self.progress = Progress(run.config, run.progress_sec, self._count)
        self._began = datetime.now(UTC)
        self._accepted = False
        self._passed_over = 0
        self._baseline: list[RolloutResult] | None = None
        self._backlog: Backlog | None = None
        self._positions: dict[str, int] = {}
        self._closing: list[tuple[bool, str]] = []
        run.config.add_cleanup(self.progress.close)

    @cached_property
    def workers(self) -> Workers:
        from pytest_benchflow.plugin.scheduling.workers import Workers

        workers = Workers(self)
        self.config.pluginmanager.register(workers, "benchflow-workers")
        return workers

    def accept(self, plan: dict[str, Any]) -> tuple[str, str] | None:
        """Take the first runner's plan, and name the job. Returns its folder and id."""
        if not self._accepted:
            self._accepted, self._passed_over = True, plan["passed_over"]
            self.tally = SessionResults(PlannedItem(**slot) for slot in plan["slots"])
            if self.tally.slots:
                self._name_job()
        return (str(self.job.path), self.job.id) if self.job else None

    def adopt(self, node: Any, ids: list[str], plan: dict[str, Any]) -> None:
        self.workers.adopt(node, ids, self.accept(plan))

    def _name_job(self) -> None:
        try:
            self.job = JobFolder.choose(self.settings)
            if self.settings.baseline:
                from pytest_benchflow.jobs.reading import read_results

                self._baseline = read_results(self.settings.baseline)
        except BenchError as error:
            raise pytest.UsageError(str(error)) from None

    def backlog(self, nodeids: list[str]) -> Backlog:
        """These items, longest first. `--ff` and `--nf` keep the order that they gave."""
        slots = [self.tally.slots[nodeid] for nodeid in nodeids]
        ordered = self.config.getoption("failedfirst", False) or self.config.getoption("newfirst", False)
        works = [
            PlannedWork(slot.task, slot.agent, slot.image, 0 if ordered else slot.limit_sec) for slot in slots
        ]
        self._positions = {nodeid: index for index, nodeid in enumerate(nodeids)}
        self._backlog = Backlog(works, {} if ordered else past_durations(self.settings.jobs_dir))
        return self._backlog

    def warn_of_memory(self, at_once: int) -> None:
        slots = [slot for slot in self.tally.unfinished() if slot.sandbox in _ON_THIS_HOST]
        largest = sorted((slot.memory_mb for slot in slots), reverse=True)[:at_once]
        host_mb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2**20
        if len(largest) > 1 and sum(largest) > host_mb:
            text = (
                f"warning: {len(largest)} sandboxes at once may take {sum(largest):,} MB, and this machine "
                f"has {host_mb:,} MB. An agent that is killed for memory loses its task. Run fewer at once."
            )
            self.progress.say([text])

    def hear(self, kind: str, key: str, *rest: Any) -> None:
        """A runner's message, on whichever thread carried it."""
        if kind in ("uses", "clean"):
            # Only a worker can die and leave its sandboxes to the controller.
            return
        if kind == "begin":
            title, self.folders[key] = rest
            self.progress.begin(key, title)
        else:
            getattr(self.progress, kind)(key, *rest)
        built = kind == "end" or (kind == "phase" and rest[0] not in _BEFORE_IMAGE)
        if built and self._backlog is not None and key in self._positions:
            self._backlog.built(self._positions[key])

    def _count(self) -> str:
        planned = sum(not slot.skipped for slot in self.tally.slots.values())
        return f"{len(self.tally.results)} of {planned} done, " if planned else ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if refusal := getattr(report, "bench_refusal", None):
            raise pytest.UsageError(refusal)
        if result := self.tally.add(report):
            self.config.hook.pytest_bench_result(config=self.config, nodeid=report.nodeid, result=result)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """After the workers have gone, and before the terminal's summary."""
        yield
        self.progress.close()
        status = session.exitstatus
        if status == pytest.ExitCode.NO_TESTS_COLLECTED and self._passed_over:
            self._closing.append(
                (True, f"None of the {self._passed_over} tasks is changed or in this shard.")
            )
            session.exitstatus = pytest.ExitCode.OK
        if self.config.getoption("setuponly", False) or status == pytest.ExitCode.USAGE_ERROR:
            return
        if self.settings.shard and self._accepted and session.exitstatus == pytest.ExitCode.OK:
            self._record_empty_shard(session)
        if self.job is None:
            return
        ended = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self.config.hook.pytest_bench_job_finished(
            config=self.config, results=list(self.tally.results.values())
        )
        if self.tally.results:
            self._closing += write_outputs(self.settings, self.tally, self.job.path, interrupted=not ended)
        verdict = self.tally.judge(self.settings, self._baseline, session.testsfailed) if ended else None
        if verdict:
            self._closing += [(True, note) for note in verdict.notes] + [
                (False, why) for why in verdict.problems
            ]
            if verdict.ok:
                self._closing.append((True, "The job passed its gates."))
                session.exitstatus = pytest.ExitCode.OK
        if ended and not all(good for good, _ in self._closing):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _record_empty_shard(self, session: pytest.Session) -> None:
        """Without a job, `merge` could not tell a shard that had nothing to run from one that was lost."""
        if self.folders or self.tally.unfinished():
            return
        try:
            (self.job or JobFolder.choose(self.settings)).plan([], self.settings.shard)
        except BenchError as error:
            self._closing.append((False, str(error)))
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = list(self._closing)
        if self.job and self.folders:
            unfinished = self.tally.unfinished()
            table = summary_lines(summarise(self.tally.results.values(), unfinished))
            table += lift_lines(self.tally.results.values())
            lines = [*((True, line) for line in table), (True, f"Job: {self.job.path}"), *lines]
            if self.settings.resume:
                kept = sum(each.started_at < self._began for each in self.tally.results.values())
                ran = len(self.tally.results) - kept
                lines.append(
                    (True, f"Resumed {self.job.path.name}: {kept} from earlier runs, {ran} run now.")
                )
            if unfinished:
                again = f"--bench-resume --bench-job={self.job.path.name}"
                lines.append((True, f"{len(unfinished)} did not finish. To go on, run again with: {again}"))
        if lines:
            terminalreporter.write_sep("=", "benchflow")
        for good, line in lines:
            terminalreporter.write_line(plain(line), red=not good)
