"""The fixtures. Every pytest run loads this file, so the work is imported when a fixture is used."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_benchflow.plugin import compat
from pytest_benchflow.plugin.activation import activate

if TYPE_CHECKING:
    from pytest_benchflow.core.backend import SandboxProvider
    from pytest_benchflow.core.result import RolloutResult
    from pytest_benchflow.plugin.blocking import Bench, BlockingSandbox
    from pytest_benchflow.plugin.items import BenchItem
    from pytest_benchflow.tasks.model import Task


def _item(request: pytest.FixtureRequest) -> BenchItem:
    """Return the task's item that asks for a fixture. An ordinary test that asks for it fails."""
    from pytest_benchflow.plugin.items import BenchItem

    if not isinstance(request.node, BenchItem):
        message = f"{request.fixturename} belongs to a task's item. An ordinary test calls bench.run(task)."
        pytest.fail(message, pytrace=False)
    return request.node


class ItemFixtures:
    """The fixtures that a task's item uses. A `conftest.py` above the task can override or wrap each."""

    @pytest.fixture
    def bench_task(self, request: pytest.FixtureRequest) -> Task:
        """The item's task, loaded."""
        item = _item(request)
        return activate(request.config).runner.load_task(item)

    @pytest.fixture
    def bench_agent(self, request: pytest.FixtureRequest) -> str:
        """The item's agent, as --agent takes it."""
        return _item(request).case.config.agent

    @pytest.fixture
    def bench_sandbox(self, request: pytest.FixtureRequest) -> SandboxProvider:
        """The backend that makes the item's sandbox."""
        return _item(request).provider()

    @pytest.fixture
    def bench_rollout(
        self,
        request: pytest.FixtureRequest,
        bench_task: Task,
        bench_agent: str,
        bench_sandbox: SandboxProvider,
    ) -> RolloutResult | None:
        """Runs the item's rollout and gives its result. Without a reward, the item is an error."""
        if request.config.getoption("setuponly", False):
            return None
        item = _item(request)
        inputs = item.configure_rollout(bench_task, bench_agent, bench_sandbox)
        return activate(request.config).runner.run_rollout(item, inputs)


def _open_bench(request: pytest.FixtureRequest) -> Bench:
    from pytest_benchflow.plugin.blocking import Bench

    bench = Bench(activate(request.config), request)
    request.addfinalizer(bench.close)
    return bench


class BenchFixture:
    """The plugin that holds the `bench` fixture, so that `add_fixtures` can leave it out."""

    @pytest.fixture
    def bench(self, request: pytest.FixtureRequest) -> Bench:
        """Blocking access to tasks: bench.open(task) gives a live sandbox, and bench.run(task) a result."""
        return _open_bench(request)


class SandboxFixture:
    """The plugin that holds the `sandbox` fixture, so that `add_fixtures` can leave it out."""

    @pytest.fixture
    def sandbox(self, request: pytest.FixtureRequest) -> Iterator[BlockingSandbox]:
        """A live sandbox of the task in the test's bench_task(path) mark."""
        mark = request.node.get_closest_marker("bench_task")
        if mark is None or len(mark.args) != 1:
            pytest.fail(
                "The sandbox fixture needs its task: add @pytest.mark.bench_task(PATH).", pytrace=False
            )
        yield _open_bench(request).open(*mark.args, **mark.kwargs)


def add_fixtures(session: pytest.Session) -> None:
    """Register `bench` and `sandbox`, each only if nothing else has its name, since both are common words."""
    for name, holder in (("bench", BenchFixture), ("sandbox", SandboxFixture)):
        if not compat.has_global_fixture(session, name):
            session.config.pluginmanager.register(holder(), f"benchflow-{name}")


def uses_fixtures(item: pytest.Item) -> bool:
    """Whether an ordinary test asks for our `bench` or `sandbox`, rather than for a namesake."""
    for name in ("bench", "sandbox"):
        function = compat.fixture_function(item, name)
        if function is not None and function.__module__ == __name__:
            return True
    return False
