"""The hooks of every pytest run. Until a task turns up, they need the standard library alone."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytest

from pytest_benchflow.plugin import arguments, fixtures, gc_tuning, hookspecs, recognise
from pytest_benchflow.plugin.channel import CHANNEL, RUN, activate
from pytest_benchflow.plugin.options import SOURCES


class JobDirectory(pytest.Directory):
    """A job's folder holds Python that agents wrote, and nothing to collect."""

    def collect(self) -> list[pytest.Item]:
        return []


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    pluginmanager.register(fixtures.ItemFixtures(), "benchflow-fixtures")


def pytest_addoption(parser: pytest.Parser) -> None:
    arguments.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    arguments.drop_short_values(early_config, args)
    recognise.shield_initial_conftests(early_config)
    try:
        return (yield)
    finally:
        if arguments.uses_short_forms(args):
            arguments.add_short_forms(parser, args)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "bench: a rollout of an agent benchmark task")
    config.addinivalue_line("markers", "bench_task(path, **settings): the task of the sandbox fixture")


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart(session: pytest.Session) -> Generator[None, None, None]:
    config = session.config
    if not config.getoption("pyargs"):
        recognise.refuse_inner_paths(config)
    # Bad values are refused here, before xdist starts its workers.
    if arguments.from_command_line(config) or arguments.from_ini(config, SOURCES):
        activate(config).start()
    yield
    fixtures.add_fixtures(session)


@pytest.hookimpl(wrapper=True)
def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> Generator[None, Any, Any]:
    with (
        recognise.without_default_norecursedirs(config)
        if recognise.recognise(collection_path)
        else nullcontext()
    ):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if found := recognise.recognise(path):
        gc_tuning.begin_loading(parent.config)
        from pytest_benchflow.plugin.collection.tasks import TaskDirectory

        recognise.shield(parent.config, path)
        return TaskDirectory.of(parent, found)
    if recognise.is_job(path):
        recognise.shield(parent.config, path)
        return JobDirectory.from_parent(parent, path=path)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if RUN in session.config.stash or any(map(fixtures.uses_fixtures, session.items)):
        activate(session.config).collected(session)
    gc_tuning.end_loading()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput[CHANNEL] = node.gateway.newchannel()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: list[str]) -> None:
    """The controller collects nothing. A worker that found tasks has said so by now."""
    channel = node.workerinput[CHANNEL]
    try:
        plan = channel.receive(timeout=0)
    except (channel.TimeoutError, EOFError):
        return
    activate(node.config).adopt(node, ids, plan)
    gc_tuning.end_loading()
