"""This process's part in a run that has tasks in it.

A run has one `Controller`, which names the job and reports on it, and a `Runner` wherever items run. Under
xdist they talk over a channel. Without it they share the process, and the same messages are plain calls.
"""

from __future__ import annotations

import json
import platform
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.jobs.plan import Matrix
from pytest_benchflow.jobs.selection import select_tasks
from pytest_benchflow.plugin import channel
from pytest_benchflow.plugin.collection.paths import collection_arguments
from pytest_benchflow.plugin.collection.task_summary import TaskSummaryCache
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.settings import load_settings, progress_interval
from pytest_benchflow.plugin.signals import Interrupts

if TYPE_CHECKING:
    from pytest_benchflow.plugin.controller import Controller
    from pytest_benchflow.plugin.runner import Runner

_ARGUMENTS = "benchflow_arguments"


class BenchSession(channel.Plugin):
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.workerinput: dict[str, Any] = getattr(config, "workerinput", {})
        self.outlines = TaskSummaryCache()
        self.markers: dict[str, pytest.MarkDecorator] = {}
        #: Why nothing may run. It is raised after collection, where pytest would show a traceback for it.
        self.refusal: str | None = None
        self.interrupts = Interrupts(worker=bool(self.workerinput))
        self._passed_over = 0
        config.add_cleanup(self.interrupts.close)
        config.pluginmanager.register(self, "benchflow-run")
        try:
            self.settings = load_settings(config)
            self.progress_sec = progress_interval(config)
            self.matrix = Matrix(self.settings)
        except BenchError as error:
            self.refusal = str(error)

    @cached_property
    def runner(self) -> Runner:
        from pytest_benchflow.plugin.runner import Runner

        runner = Runner(self)
        self.config.pluginmanager.register(runner, "benchflow-runner")
        return runner

    @cached_property
    def controller(self) -> Controller:
        from pytest_benchflow.plugin.controller import Controller

        self._refuse()
        controller = Controller(self)
        self.config.pluginmanager.register(controller, "benchflow-controller")
        return controller

    def start(self) -> None:
        """Refuse bad settings, and add the run file's tasks and the datasets to what pytest collects."""
        if self.workerinput:
            self.config.args = self.workerinput.get(_ARGUMENTS, self.config.args)
            return
        self._refuse()
        try:
            self.config.args = collection_arguments(self.config, self.settings)
        except BenchError as error:
            raise pytest.UsageError(str(error)) from None

    def collected(self, session: pytest.Session) -> None:
        self.outlines.save()
        items = [item for item in session.items if isinstance(item, BenchItem)]
        if not self.workerinput:
            self._refuse()
        if self.config.getoption("collectonly"):
            for item in {item.path: item for item in items}.values():
                item.show_warnings()
            return
        plan = {
            "slots": [item.slot() for item in items],
            "passed_over": self._passed_over,
            "refusal": self.refusal,
            "host": platform.node(),
        }
        if not self.workerinput:
            self.runner.connect(self.controller.accept(plan))
            return
        if not self.refusal:
            self.runner.listen(self.workerinput[channel.CHANNEL])
        channel.send(self.workerinput[channel.CHANNEL], plan)

    def adopt(self, node: Any, ids: list[str], message: str) -> None:
        """In the xdist controller: a worker has collected."""
        (plan,) = json.loads(message)
        self.refusal = self.refusal or plan["refusal"]
        self._refuse()
        if plan["slots"] and plan["host"] != platform.node():
            raise pytest.UsageError(
                f"The worker {node.gateway.id} is on {plan['host']}, away from the job's folder. "
                "Use -n with a remote --sandbox, or give each machine a --bench-shard."
            )
        self.controller.adopt(node, ids, plan)

    def tell(self, *message: Any) -> None:
        """From a runner to the controller. Any thread may call this."""
        if self.workerinput:
            channel.send(self.workerinput[channel.CHANNEL], *message)
        else:
            self.controller.hear(*message)

    def _refuse(self) -> None:
        if self.refusal:
            raise pytest.UsageError(self.refusal)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A dataset is resolved once, so that all workers see one version of it."""
        node.workerinput[_ARGUMENTS] = list(self.config.args)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """Before `-k` and `--lf`, so that a task's shard does not depend on them."""
        if not self.refusal:
            try:
                self._require_agent(items)
                self._select(items)
            except BenchError as error:
                self.refusal = str(error)
        return (yield)

    def _require_agent(self, items: list[pytest.Item]) -> None:
        """The oracle, which is the default, must not pass in the place of an agent that was not named."""
        settings = self.settings
        if settings.agents or settings.variants or settings.controls or settings.audit:
            return
        option = "--model" if settings.models else "--bench-prompt" if settings.prompts else None
        # A hook or a hosted environment may have brought an agent.
        if option and {item.case.agent for item in items if isinstance(item, BenchItem)} == {"oracle"}:
            raise ConfigError(
                f"{option}: no agent is named, so only the tasks' own solutions would run. "
                "Add one, as in --agent claude, or --agent oracle if that is meant."
            )

    def _select(self, items: list[pytest.Item]) -> None:
        folders = list(dict.fromkeys(item.folder for item in items if isinstance(item, BenchItem)))
        chosen = set(select_tasks(folders, self.settings))
        if len(chosen) == len(folders):
            return
        dropped = {item: None for item in items if isinstance(item, BenchItem) and item.folder not in chosen}
        items[:] = [item for item in items if item not in dropped]
        self.config.hook.pytest_deselected(items=list(dropped))
        self._passed_over = 0 if chosen else len(folders)
