"""A task's manifest as a pytest collector: one item for each agent, model, skill mode and trial."""

from functools import cached_property
from typing import Any

import pytest

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.plan import Matrix
from pytest_benchflow.plugin import compat
from pytest_benchflow.plugin.activation import activate
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.settings import overlay
from pytest_benchflow.plugin.task_sources import dataset_of
from pytest_benchflow.plugin.task_summary import TaskSummary, try_load
from pytest_benchflow.tasks.model import Task


class TaskFile(compat.NonPythonModule):
    """The collector of a task's manifest, which makes an item for each of the task's cases.

    It is a `Module` because module-scoped fixtures need one.
    """

    def module_name(self) -> str:
        return f"benchflow_task_{short_hash(str(self.path))}"

    @cached_property
    def hooks(self) -> Any:
        """The hooks of plugins and of the conftests above the task.

        A task outside the rootdir gets the rootdir's conftests.
        """
        outside = self.nodeid.startswith("../")
        return self.session.gethookproxy(self.config.rootpath) if outside else self.ihook

    def collect(self) -> list[BenchItem]:
        bench_session = activate(self.config)
        if bench_session.refusal:
            return []
        folder = self.path.parent
        dataset = dataset_of(folder)
        if dataset:
            folder = folder.resolve()
        # Only the matrix hook needs the whole task. Without it, a cached summary is enough.
        has_matrix_hook = self.config.hook.pytest_bench_matrix.get_hookimpls()
        task = try_load(folder) if has_matrix_hook else None
        if task:
            summary = TaskSummary.from_task(task)
        else:
            summary = bench_session.task_summaries.get(folder, self.path.name)
        try:
            matrix = self._matrix(task) if task else bench_session.matrix
        except BenchError as error:
            bench_session.refusal = f"pytest_bench_matrix, for {self.path}: {error}"
            return []
        self.add_task_markers(summary)
        cases = matrix.cases_without_loading(folder, summary.name, summary.solved, dataset)
        return [BenchItem.from_case(self, case, summary) for case in cases]

    def add_task_markers(self, summary: TaskSummary) -> None:
        """Mark the task's items with `bench`, and with the markers from its metadata."""
        for name in ("bench", *summary.markers):
            self.add_marker(self._marker(name))

    def _matrix(self, task: Task) -> Matrix:
        """Return the task's matrix, with the changes that `pytest_bench_matrix` hooks make for it."""
        bench_session = activate(self.config)
        settings = bench_session.settings
        for changes in reversed(self.hooks.pytest_bench_matrix(task=task, settings=settings)):
            if not isinstance(changes, dict):
                raise ConfigError(f"returned a {type(changes).__name__}. Return a dict of settings, or None.")
            settings = overlay(settings, EvaluationConfig(**changes).anchored(self.config.rootpath))
        return bench_session.matrix if settings is bench_session.settings else Matrix(settings)

    def _marker(self, name: str) -> pytest.MarkDecorator:
        """Return the marker of this name, and register it the first time."""
        markers = activate(self.config).markers
        if name not in markers:
            if name != "bench":
                self.config.addinivalue_line("markers", f"{name}: from a task's metadata")
            markers[name] = compat.make_marker(name)
        return markers[name]
