"""The pytest item of one rollout.

The rollout runs in a fixture, so that a fault is a JUnit `<error>`. The body holds the reward against the
threshold, so that a low one is a `<failure>`.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pytest

from pytest_benchflow.core.backend import SandboxProvider
from pytest_benchflow.core.errors import BenchError, TaskError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.plugin.channel import activate
from pytest_benchflow.plugin.collection.task_summary import TaskSummary
from pytest_benchflow.plugin.reporting.explain import explain, plain, properties
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import Task

if TYPE_CHECKING:
    from pytest_benchflow.jobs.store import JobFolder
    from pytest_benchflow.plugin.collection.tasks import TaskFile
    from pytest_benchflow.rollout.attempt import CallerContext

_FIXTURES = pytest.StashKey[Any]()


class TaskWarning(pytest.PytestWarning):
    """A task loaded, with something in it that its author should look at."""


def _body(request: pytest.FixtureRequest, bench_rollout: RolloutResult) -> None:
    request.node.judge(bench_rollout)


class BenchItem(pytest.Function):
    parent: TaskFile
    case: Case
    outline: TaskSummary
    #: The rollout, where it was started ahead of the item's turn.
    pending: Future[RolloutResult] | None = None
    #: From the end of the rollout to the end of the item.
    result: RolloutResult | None = None
    #: Why the whole run must stop.
    refusal: str | None = None

    @classmethod
    def of(cls, parent: TaskFile, case: Case, outline: TaskSummary) -> Self:
        # Working out an item's fixtures is slow, and the answer is the same for all tasks of a folder.
        shared = parent.listchain()[-3].stash
        known = shared.get(_FIXTURES, None)
        info = known and replace(known, names_closure=list(known.names_closure))
        item = cls.from_parent(parent, name=case.name, callobj=_body, fixtureinfo=info)
        if known is None:
            shared[_FIXTURES] = replace(item._fixtureinfo, names_closure=list(item.fixturenames))
        item.case, item.outline = case, outline
        if case.skip:
            item.add_marker(pytest.mark.skip(reason=case.skip))
        return item

    @property
    def folder(self) -> Path:
        return self.case.task_path

    @property
    def title(self) -> str:
        return plain(f"{self.path.parent.name}::{self.name}")

    @property
    def planned(self) -> bool:
        """False for an item that a mark is already known to skip."""
        conditions = [condition for mark in self.iter_markers("skipif") for condition in mark.args]
        return not self.get_closest_marker("skip") and not any(condition is True for condition in conditions)

    def reportinfo(self) -> tuple[str, int, str]:
        return plain(str(self.path)), 0, self.title

    def slot(self) -> dict[str, Any]:
        """What the controller knows of this item: see `tally.Slot`."""
        case, config, outline = self.case, self.case.config, self.outline
        return {
            "nodeid": self.nodeid,
            "title": self.title,
            "rollout": self.nodeid,
            "task": case.task,
            "task_path": str(self.folder),
            "agent": case.agent,
            "control": case.control,
            "expected": case.expected,
            "skipped": not self.planned,
            **{key: getattr(config, key) for key in ("model", "variant", "skill_mode", "trial", "sandbox")},
            "image": (not config.build and outline.prebuilt) or str(self.folder),
            "limit_sec": config.scaled("agent", config.agent_timeout_sec or outline.agent_sec)
            + config.scaled("verifier", outline.verifier_sec),
            "memory_mb": config.memory_mb or outline.memory_mb,
        }

    def show_warnings(self) -> None:
        """For `--collect-only`, which has no item to fail where warnings are errors."""
        with suppress(TaskWarning):
            self._warn(self.outline.warnings)

    def _warn(self, texts: Iterable[str]) -> None:
        for text in texts:
            warnings.warn_explicit(TaskWarning(plain(text)), None, plain(str(self.path)), 1)

    def load(self) -> Task:
        try:
            task = load_task(self.folder)
            self._warn(task.warnings)
        except (TaskError, TaskWarning) as error:
            problem = error
        else:
            return task
        if isinstance(problem, TaskWarning):
            raise _failure(f"TaskWarning: {problem}")
        if not self.config.getoption("setuponly", False):
            # This starts nothing. It puts the fault on record in the job.
            self._await(self.case)
        raise _failure(str(problem))

    def provider(self) -> SandboxProvider:
        return activate(self.config).runner.provider(self.case.config)

    def roll_out(self, task: Task, agent: str, provider: SandboxProvider) -> RolloutResult:
        config = self.case.config
        tables = {name: copy.copy(value) for name, value in config if isinstance(value, dict | list)}
        config = config.model_copy(update={**tables, "agent": agent})
        replaced = provider is not self.provider()
        if replaced:
            config.sandbox = provider.name
        if self.pending is None:
            self.parent.hooks.pytest_bench_configure_rollout(item=self, task=task, rollout=config)
        case = replace(self.case, template=config, changes={})
        return self._await(case, task, provider if replaced else None)

    async def execute(self, job: JobFolder, case: Case, caller: CallerContext) -> RolloutResult:
        """On the runner's loop."""
        from pytest_benchflow.jobs.execute import run_case

        return await run_case(job, case, caller)

    def _await(
        self, case: Case, task: Task | None = None, provider: SandboxProvider | None = None
    ) -> RolloutResult:
        runner = activate(self.config).runner
        self.refusal = runner.open_job(self.session)
        if self.refusal:
            raise _failure(self.refusal)
        if self.pending is None:
            self.pending = runner.start(self, case, task, provider)
        if runner.starting_ahead:
            pytest.skip("started")
        pending, self.pending = self.pending, None
        try:
            result = self.result = runner.result(pending)
        except BenchError as error:
            problem = str(error)
        else:
            activate(self.config).interrupts.hold()
            ours = dict(properties(result))
            self.user_properties[:] = [*ours.items(), *(p for p in self.user_properties if p[0] not in ours)]
            if result.scored:
                return result
            problem = explain(result)
        raise _failure(problem)

    def judge(self, result: RolloutResult) -> None:
        if not result.scored:
            raise _failure(explain(result))
        verdict = self.parent.hooks.pytest_bench_verdict(item=self, result=result)
        if verdict is None and result.outcome != result.expected:
            raise _failure(explain(result))
        if verdict is not None and verdict is not True:
            raise _failure(explain(result, verdict or "pytest_bench_verdict refused this rollout"))


def _failure(message: str) -> BaseException:
    """Never raised inside an `except`, where pytest would print the chain of causes."""
    return pytest.fail.Exception(plain(message), pytrace=False)
