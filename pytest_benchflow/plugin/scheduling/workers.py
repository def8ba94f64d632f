"""The xdist controller's care of its workers: stopping them fast, and clearing up after those that die."""

from __future__ import annotations

import json
import queue
import time
from collections import defaultdict
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.result import Fault, RolloutResult
from pytest_benchflow.plugin.channel import CHANNEL, Plugin, send
from pytest_benchflow.plugin.loop import STOP_TIMEOUT_SEC, LoopThread
from pytest_benchflow.plugin.reporting.explain import explain, properties
from pytest_benchflow.plugin.scheduling.xdist import take_over

if TYPE_CHECKING:
    from pytest_benchflow.plugin.controller import Controller
    from pytest_benchflow.plugin.reporting.results import PlannedItem


class Workers(Plugin):
    def __init__(self, controller: Controller) -> None:
        self._controller, self._config = controller, controller.config
        self._session: Any = self._config.pluginmanager.get_plugin("dsession")
        self._up: set[Any] = set()
        self._first = True
        #: The label and backends of each worker that has not swept up after itself.
        self._untidy: dict[Any, set[tuple[str, str]]] = defaultdict(set)
        self._running: dict[Any, set[str]] = defaultdict(set)
        self._sweeps: list[Future[Any]] = []

    @cached_property
    def _loop(self) -> LoopThread:
        return LoopThread()

    def adopt(self, node: Any, ids: list[str], job: tuple[str, str] | None) -> None:
        self._up.add(node)
        channel = node.workerinput[CHANNEL]
        channel.setcallback(partial(self._hear, node))
        send(channel, "job", job)
        if self._first:
            self._first = False
            self._controller.warn_of_memory(len(self._session.nodemanager.specs))
            if (
                ids
                and len(set(ids)) == len(ids)
                and all(nodeid in self._controller.tally.slots for nodeid in ids)
            ):
                take_over(self._session, partial(self._controller.backlog, list(ids)))

    def _hear(self, node: Any, message: str) -> None:
        kind, *rest = json.loads(message)
        if kind == "uses":
            self._untidy[node].add((rest[0], rest[1]))
        elif kind == "clean":
            self._untidy.pop(node, None)
        else:
            if kind in ("begin", "end"):
                (self._running[node].add if kind == "begin" else self._running[node].discard)(rest[0])
            self._controller.hear(kind, *rest)

    def _sweep(self, node: Any) -> None:
        for key in self._running.pop(node, ()):
            self._controller.hear("end", key)
        for label, sandbox in self._untidy.pop(node, ()):
            from pytest_benchflow.rollout.attempt import provider_for
            from pytest_benchflow.sandbox.sweep import sweep_job

            with suppress(BenchError):
                provider = provider_for(self._controller.settings.model_copy(update={"sandbox": sandbox}))
                self._sweeps.append(self._loop.start(sweep_job(provider, label)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self) -> Generator[None, None, None]:
        self._controller.interrupts.hold()
        yield
        self._controller.interrupts.release()

    def pytest_testnodedown(self, node: Any) -> None:
        __tracebackhide__ = True
        was_up = node in self._up
        self._up.discard(node)
        self._sweep(node)
        if was_up and getattr(node, "workeroutput", {}).get("exitstatus") == pytest.ExitCode.INTERRUPTED:
            # xdist would let the other workers finish rollouts that may take an hour.
            raise KeyboardInterrupt(f"worker {node.gateway.id} was interrupted")

    @pytest.hookimpl(trylast=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        """Report the lost rollout like any fault: a failed setup, then the teardown that JUnit waits for."""
        slot = self._controller.tally.slots.get(crashitem)
        if slot is None or not report.failed or crashitem in self._controller.tally.results:
            return
        result = self._lost(slot, str(report.longrepr))
        late = f"The xdist {report.longrepr}, after the rollout had been scored" if result.scored else None
        report.user_properties = properties(result)
        setup = pytest.TestReport(
            nodeid=crashitem,
            location=(report.location[0], 0, slot.title),
            keywords={},
            outcome="failed",
            longrepr=explain(result, late),
            when="setup",
            user_properties=report.user_properties,
            node=report.node,
            bench_result=result.model_dump_json(),
        )
        self._config.hook.pytest_runtest_logreport(report=setup)
        report.when, report.outcome, report.longrepr = "teardown", "passed", None

    def _lost(self, slot: PlannedItem, cause: str) -> RolloutResult:
        """Its score stands if it was stored. Its item is red either way, since it was never judged."""
        job, folder = self._controller.job, self._controller.folders.get(slot.nodeid)
        assert job is not None
        with suppress(BenchError):
            if folder and (stored := RolloutResult.read(job.path / folder)) and stored.scored:
                return stored
        message = f"The xdist {cause}. If memory ran out, run fewer at once. --bench-resume runs it again."
        return RolloutResult(
            **slot.model_dump(include=set(RolloutResult.model_fields) - {"image"}),
            outcome="errored",
            error=Fault(phase="rollout", kind="worker-crash", message=message, retryable=True),
            rollout_dir=job.path / (folder or ""),
        )

    def pytest_keyboard_interrupt(self) -> None:
        """xdist gives finalizers five seconds, and drops the reports that are still on their way."""
        self._controller.interrupts.stopping = True
        self._stop_all()
        deadline = time.monotonic() + STOP_TIMEOUT_SEC
        with suppress(KeyboardInterrupt):
            while self._up and time.monotonic() < deadline:
                with suppress(queue.Empty):
                    event, details = self._session.queue.get(timeout=0.25)
                    if event == "testreport":
                        self._session.worker_testreport(**details)
                    elif event in ("workerfinished", "errordown", "internal_error"):
                        self._up.discard(details["node"])

    def _stop_all(self) -> None:
        for node in self._up:
            send(node.workerinput[CHANNEL], "stop")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self._stop_all()
        try:
            return (yield)
        finally:
            for node in list(self._untidy):
                self._sweep(node)
            if self._sweeps:
                with suppress(KeyboardInterrupt):
                    for sweep in self._sweeps:
                        self._loop.first_of([sweep])
                    self._loop.close()
