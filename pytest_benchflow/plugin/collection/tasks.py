"""A task's folder and manifest as pytest collectors."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import pytest

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.registry import import_object
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.plan import Matrix
from pytest_benchflow.plugin.channel import activate
from pytest_benchflow.plugin.collection.paths import dataset_of
from pytest_benchflow.plugin.collection.task_summary import TaskSummary, try_load
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.recognise import Found
from pytest_benchflow.plugin.reporting.explain import plain
from pytest_benchflow.plugin.settings import overlay
from pytest_benchflow.tasks.model import Task


def _nodeid(config: pytest.Config, path: Path) -> str:
    """Outside the rootdir pytest would give two tasks one id. xdist dies of an id that is not UTF-8."""
    text, root = str(path), f"{config.rootpath}{os.sep}"
    relative = text.removeprefix(root) if text.startswith(root) else os.path.relpath(text, root)
    return relative.encode("utf-8", "backslashreplace").decode().replace("::", ":%3A")


class TaskDirectory(pytest.Directory):
    """Holds the manifest and nothing else, so pytest never looks at the task's other files."""

    found: Found

    @classmethod
    def of(cls, parent: pytest.Collector, found: Found) -> Self:
        path = found.manifest.parent
        node = cls.from_parent(parent, path=path, name=plain(path.name), nodeid=_nodeid(parent.config, path))
        node.found = found
        # The task adds no conftest to its parent's, which pytest would find out by searching all the way up.
        conftests = getattr(parent.config.pluginmanager, "_dirpath2confmods", {})
        if parent.path in conftests and parent.path == path.parent:
            conftests.setdefault(path, list(conftests[parent.path]))
        return node

    def collect(self) -> Iterator[pytest.Collector]:
        path = self.found.manifest
        collector = import_object(self.found.collector)
        yield collector.from_parent(self, path=path, name=path.name, nodeid=_nodeid(self.config, path))


class TaskFile(pytest.Module):
    """A manifest. It is a `Module` because module-scoped fixtures need one."""

    def _getobj(self) -> ModuleType:
        module = ModuleType(f"benchflow_task_{short_hash(str(self.path))}")
        module.__file__ = str(self.path)
        return module

    @cached_property
    def hooks(self) -> Any:
        """Those of the conftests above the task. A task outside the rootdir gets the rootdir's."""
        outside = self.nodeid.startswith("../")
        return self.session.gethookproxy(self.config.rootpath) if outside else self.ihook

    def collect(self) -> list[BenchItem]:
        run = activate(self.config)
        if run.refusal:
            return []
        folder = self.path.parent
        dataset = dataset_of(folder)
        if dataset:
            folder = folder.resolve()
        task = try_load(folder) if self.config.hook.pytest_bench_matrix.get_hookimpls() else None
        outline = TaskSummary.of(task) if task else run.outlines.get(folder, self.path.name)
        try:
            matrix = self._matrix(task) if task else run.matrix
        except BenchError as error:
            run.refusal = f"pytest_bench_matrix, for {self.path}: {error}"
            return []
        self.mark(outline)
        cases = matrix.stamp(folder, outline.name, outline.solved, dataset)
        return [BenchItem.of(self, case, outline) for case in cases]

    def mark(self, outline: TaskSummary) -> None:
        for name in ("bench", *outline.markers):
            self.add_marker(self._marker(name))

    def _matrix(self, task: Task) -> Matrix:
        run = activate(self.config)
        settings = run.settings
        for changes in reversed(self.hooks.pytest_bench_matrix(task=task, settings=settings)):
            if not isinstance(changes, dict):
                raise ConfigError(f"returned a {type(changes).__name__}. Return a dict of settings, or None.")
            settings = overlay(settings, EvaluationConfig(**changes).anchored(self.config.rootpath))
        return run.matrix if settings is run.settings else Matrix(settings)

    def _marker(self, name: str) -> pytest.MarkDecorator:
        markers = activate(self.config).markers
        if name not in markers:
            if name != "bench":
                self.config.addinivalue_line("markers", f"{name}: from a task's metadata")
            # `pytest.mark` reads the whole list again for each new name, and a corpus has thousands.
            markers[name] = pytest.MarkDecorator(pytest.Mark(name, (), {}, _ispytest=True), _ispytest=True)
        return markers[name]
