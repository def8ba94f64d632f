"""A skill's `evals/evals.json` as pytest collectors: one for each case, with and without the skill."""

from typing import Any

import pytest

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.jobs.plan import Matrix
from pytest_benchflow.plugin.channel import activate
from pytest_benchflow.plugin.collection.task_summary import TaskSummary
from pytest_benchflow.plugin.collection.tasks import TaskFile
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.reporting.explain import plain
from pytest_benchflow.sources.skill_evals import EvalTask, eval_tasks
from pytest_benchflow.tasks.load import load_task


class EvalsFile(TaskFile):
    def collect(self) -> list[Any]:
        run = activate(self.config)
        if run.refusal:
            return []
        try:
            tasks = eval_tasks(self.path)
        except BenchError as error:
            self.mark(TaskSummary(self.name))
            return [Unreadable.from_parent(self, name="load", problem=str(error))]
        given = run.settings.skill_mode
        modes = run.settings.skill_modes or ([given] if given else ["with", "without"])
        matrix = Matrix(run.settings.model_copy(update={"skill_modes": modes}))
        return [EvalCase.from_parent(self, name=task.case, task=task, matrix=matrix) for task in tasks]


class EvalCase(pytest.Collector):
    parent: EvalsFile

    def __init__(self, *, task: EvalTask, matrix: Matrix, **node: Any) -> None:
        super().__init__(**node)
        self._task, self._matrix, self.hooks = task, matrix, self.parent.hooks

    def collect(self) -> list[BenchItem]:
        folder, task = self._task.folder, load_task(self._task.folder)
        outline = TaskSummary.of(task)
        self.parent.mark(outline)
        items: list[BenchItem] = []
        for case in self._matrix.cases(folder, task):
            judged = case.changed(rubric=case.config.rubric or self._task.rubric)
            items.append(EvalItem.of(self, judged, outline))  # type: ignore[arg-type]
        return items


class EvalItem(BenchItem):
    @property
    def title(self) -> str:
        return plain(f"{self.folder.name}::{self.name}")


class Unreadable(pytest.Item):
    """An error of its own, where one in collection would stop every other test."""

    def __init__(self, *, problem: str, **node: Any) -> None:
        super().__init__(**node)
        self._problem = problem

    def setup(self) -> None:
        pytest.fail(plain(self._problem), pytrace=False)

    def runtest(self) -> None:
        self.setup()

    def reportinfo(self) -> tuple[str, int, str]:
        return plain(str(self.path)), 0, self.name
