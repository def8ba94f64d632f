"""A skill's `evals/evals.json` as pytest collectors: one for each case, with and without the skill."""

from typing import Any

import pytest

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.jobs.plan import Matrix
from pytest_benchflow.plugin.activation import activate
from pytest_benchflow.plugin.collection.tasks import TaskFile
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.reporting.explain import printable
from pytest_benchflow.plugin.task_summary import TaskSummary
from pytest_benchflow.sources.skill_evals import EvalTask, eval_tasks
from pytest_benchflow.tasks.load import load_task


class EvalsFile(TaskFile):
    """The collector of a skill's `evals.json`, which makes a task of each eval case."""

    def collect(self) -> list[Any]:
        bench_session = activate(self.config)
        if bench_session.refusal:
            return []
        try:
            tasks = eval_tasks(self.path)
        except BenchError as error:
            self.add_task_markers(TaskSummary(self.name))
            return [UnreadableEvalsItem.from_parent(self, name="load", problem=str(error))]
        if bench_session.settings.skill_modes:
            modes = bench_session.settings.skill_modes
        elif bench_session.settings.skill_mode:
            modes = [bench_session.settings.skill_mode]
        else:
            modes = ["with", "without"]
        matrix = Matrix(bench_session.settings.model_copy(update={"skill_modes": modes}))
        return [EvalCase.from_parent(self, name=task.case, task=task, matrix=matrix) for task in tasks]


class EvalCase(pytest.Collector):
    """The collector of one eval case, which makes an item for each agent, model, skill mode and trial."""

    parent: EvalsFile

    def __init__(self, *, task: EvalTask, matrix: Matrix, **node: Any) -> None:
        super().__init__(**node)
        self._task = task
        self._matrix = matrix
        self.hooks = self.parent.hooks

    def collect(self) -> list[BenchItem]:
        folder = self._task.folder
        task = load_task(folder)
        summary = TaskSummary.from_task(task)
        self.parent.add_task_markers(summary)
        items: list[BenchItem] = []
        for case in self._matrix.cases(folder, task):
            case_with_rubric = case.changed(rubric=case.config.rubric or self._task.rubric)
            items.append(EvalItem.from_case(self, case_with_rubric, summary))
        return items


class EvalItem(BenchItem):
    """The item of an eval case. Its title names the case's own task, since all cases share `evals/`."""

    @property
    def title(self) -> str:
        return printable(f"{self.folder.name}::{self.name}")


class UnreadableEvalsItem(pytest.Item):
    """The item that reports an unreadable `evals.json`. A collection error would stop every other test."""

    def __init__(self, *, problem: str, **node: Any) -> None:
        super().__init__(**node)
        self._problem = problem

    def setup(self) -> None:
        pytest.fail(printable(self._problem), pytrace=False)

    def runtest(self) -> None:
        self.setup()

    def reportinfo(self) -> tuple[str, int, str]:
        return printable(str(self.path)), 0, self.name
