"""Running items' rollouts: in each xdist worker, or else in the one process."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_benchflow.core.backend import SandboxProvider
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.job import new_job_id
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.jobs.store import JobFolder
from pytest_benchflow.plugin.channel import Plugin
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.loop import LoopThread
from pytest_benchflow.plugin.reporting.progress import Watcher
from pytest_benchflow.rollout.attempt import CallerContext, provider_for
from pytest_benchflow.sandbox.sweep import SWEEP_PATIENCE_SEC, hold_job, sweep_dead, sweep_job
from pytest_benchflow.tasks.model import Task

if TYPE_CHECKING:
    from pytest_benchflow.plugin.session import BenchSession


class Runner(Plugin):
    def __init__(self, run: BenchSession) -> None:
        self._run = run
        #: Labels this process's sandboxes, so that a crashed worker's can be told from the others'.
        self.label = new_job_id()
        #: True while `overlap` sets items up only to start their rollouts.
        self.starting_ahead = False
        self._job: JobFolder | None = None
        self._named = threading.Event()
        self._opened = False
        self._refusal: str | None = None
        self._providers: list[SandboxProvider] = []
        self._sweeps: list[Future[Any]] = []
        self._repeat: pytest.Item | None = None
        self._holds = ExitStack()

    @cached_property
    def loop(self) -> LoopThread:
        self._holds.enter_context(hold_job(self.label))
        return LoopThread()

    def connect(self, job: tuple[str, str] | None) -> None:
        """Take the job's folder and id from the controller."""
        self._job = JobFolder(Path(job[0]), job[1]) if job else None
        self._named.set()

    def listen(self, channel: Any) -> None:
        """In a worker. When the controller dies the channel ends, and the worker stops too."""

        def hear(message: str | None) -> None:
            kind, *rest = json.loads(message) if message else ["stop"]
            if kind == "job":
                self.connect(*rest)
            else:
                self._run.interrupts.request()

        channel.setcallback(hear, endmarker=None)

    def provider(self, config: RunSettings) -> SandboxProvider:
        try:
            return provider_for(config)
        except BenchError as error:
            problem = str(error)
        pytest.fail(problem, pytrace=False)

    def open_job(self, session: pytest.Session) -> str | None:
        """Make the job's folder, now that a rollout really runs. Returns any reason to stop the run."""
        if not self._opened:
            self._named.wait()
            assert self._job is not None
            self._opened = True
            try:
                self._holds.enter_context(hold_job(self._job.id))
                cases = [item.case for item in session.items if isinstance(item, BenchItem) and item.planned]
                self._job.plan(cases, shard=self._run.settings.shard)
            except BenchError as error:
                self._refusal = str(error)
            except OSError as error:
                self._refusal = (
                    f"{error.filename}: {error.strerror}. Mend that, or set PYTEST_BENCHFLOW_CACHE."
                )
        return self._refusal

    def start(
        self, item: BenchItem, case: Case, task: Task | None, provider: SandboxProvider | None
    ) -> Future[RolloutResult]:
        job = self._job
        assert job is not None
        watcher = self.watch(
            item.nodeid, item.title, case.config, provider, job.config_for(case).rollout_name
        )

        async def roll_out() -> RolloutResult:
            with watcher:
                try:
                    return await item.execute(job, case, CallerContext(self.label, watcher, task, provider))
                except asyncio.CancelledError:
                    # A rollout that was already graded stores its result before it gives way.
                    if (stored := job.stored(case)) and stored.scored:
                        return stored
                    raise

        return self.loop.start(roll_out())

    def result(self, rollout: Future[RolloutResult]) -> RolloutResult:
        """Wait for it. One that ends in spite of an interrupt is reported before the run stops."""
        try:
            return self.loop.result(rollout)
        except KeyboardInterrupt as interrupt:
            if not rollout.done() or rollout.exception():
                raise
            self._run.interrupts.postpone(interrupt)
            return rollout.result()

    def watch(
        self,
        key: str,
        title: str,
        config: RunSettings,
        provider: SandboxProvider | None = None,
        folder: str | None = None,
    ) -> Watcher:
        """The observer of a rollout that is about to start. Its backend is noted for sweeping."""
        with suppress(BenchError):
            provider = provider or provider_for(config)
        if provider and provider not in self._providers:
            self._providers.append(provider)
            self._run.tell("uses", self.label, config.sandbox)
            run_id = self._run.workerinput.get("testrunuid")
            self._sweeps.append(self.loop.start(sweep_dead(provider, run_id)))
        return Watcher(
            self._run.tell, key, title, folder, live=self._run.config.getoption("capture", "no") == "no"
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        settings = self._run.settings
        if (
            self._run.workerinput
            or "concurrency" not in settings.model_fields_set
            or settings.concurrency == 1
        ):
            return None
        from pytest_benchflow.plugin.scheduling.overlap import run_overlapped

        return run_overlapped(session, self, self._run.controller)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """The worker's half of `schedule.OneAtATime`: an item that was sent twice runs once."""
        if not isinstance(item, BenchItem):
            # An ordinary test may have raised a signal of its own, and caught it.
            self._run.interrupts.stopping = False
        if item is self._repeat:
            self._repeat = None
            return True
        if item is not nextitem:
            return None
        # What comes next is not known yet. With the session in its place, session fixtures stay up.
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=item.session)
        self._repeat = item
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not isinstance(item, BenchItem):
            return report
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash and call.excinfo and isinstance(call.excinfo.value, pytest.fail.Exception):
            crash.message = str(call.excinfo.value).partition("\n")[0]
        if item.refusal:
            report.bench_refusal = item.refusal  # type: ignore[attr-defined]
        if item.result and call.when == "setup":
            report.bench_result = to_json(item.result.model_dump(mode="python")).decode()  # type: ignore[attr-defined]
        if item.result:
            _move_duration(report, item.result)
        if call.when == "teardown":
            item.result = None
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logfinish(self) -> Generator[None, None, None]:
        yield
        self._run.interrupts.release()

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_forget(self, item: pytest.Item) -> Generator[None, object, object]:
        """A worker's terminal shows nothing, and yet would keep each report that the controller was sent."""
        done = yield
        if self._run.workerinput and isinstance(item, BenchItem):
            item.user_properties.clear()
            terminal = item.config.pluginmanager.get_plugin("terminalreporter")
            for kept in terminal.stats.values() if terminal else ():
                while kept and isinstance(kept[-1], pytest.TestReport) and kept[-1].nodeid == item.nodeid:
                    kept.pop()
        return done

    def pytest_keyboard_interrupt(self) -> None:
        self._run.interrupts.stopping = True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        """Around the last finalizers, which may still need the loop."""
        hurried = self._run.interrupts.stopping
        if self._run.workerinput:
            self._run.interrupts.stopping = True
        try:
            return (yield)
        finally:
            with self._holds, suppress(KeyboardInterrupt):
                if "loop" in vars(self):
                    self._stop(hurried)

    def _stop(self, hurried: bool) -> None:
        async def sweep() -> None:
            await asyncio.gather(*(sweep_job(provider, self.label) for provider in self._providers))

        self.loop.cancel(self.loop.unfinished() - set(self._sweeps))
        self.loop.call(sweep())
        self._run.tell("clean", self.label)
        wait(self._sweeps, 0 if hurried else SWEEP_PATIENCE_SEC)
        self.loop.close()


def _move_duration(report: pytest.TestReport, result: RolloutResult) -> None:
    """The rollout's own time is the item's, also when it was resumed or ran alongside others."""
    seconds = result.timing.get("total", 0)
    if report.when == "setup":
        report.duration = (
            max(0, report.duration - seconds) if report.passed else max(report.duration, seconds)
        )
    elif report.when == "call":
        report.duration += seconds
