"""`--bench-concurrency`: many rollouts at once on one loop, each reported as an ordinary item when it ends.

pytest sets up one item at a time. So an item is first set up unseen, which starts its rollout under its
marks, fixtures and hooks. When the rollout has ended, the item is run in the usual way and finds its result.
"""

import warnings
from concurrent.futures import Future
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from pytest_benchflow.core.open_files import allow_open_files, rollouts_within
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.plugin.controller import Controller
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.runner import Runner


def run_overlapped(session: pytest.Session, runner: Runner, controller: Controller) -> bool | None:
    items = [item for item in session.items if isinstance(item, BenchItem)]
    broken = session.testsfailed and not session.config.getoption("continue_on_collection_errors")
    if not items or broken or session.config.getoption("setuponly", False):
        return None
    at_once = _concurrency(items, controller)
    controller.warn_of_memory(at_once)

    others = [item for item in session.items if not isinstance(item, BenchItem)]
    for item, following in zip(others, [*others[1:], session], strict=False):
        _report(item, following)
        _raise_if_stopping(session)

    backlog = controller.backlog([item.nodeid for item in items])
    running: dict[Future[RolloutResult], BenchItem] = {}
    try:
        while backlog or running:
            while backlog and len(running) < at_once:
                index = backlog.take()
                if future := _start(items[index], runner):
                    running[future] = items[index]
                else:
                    backlog.built(index)
                    _report(items[index], session, last=not backlog and not running)
                    _raise_if_stopping(session)
            for future in runner.loop.first_of(running) if running else ():
                controller.interrupts.hold()
                _report(running.pop(future), session, last=not backlog and not running)
                _raise_if_stopping(session)
    except (KeyboardInterrupt, session.Failed):
        runner.loop.cancel(running)
        for future, item in running.items():
            if future.done() and not future.exception():
                _report(item, session)
        raise
    return True


def _concurrency(items: list[BenchItem], controller: Controller) -> int:
    """An agent whose connection is refused for want of a file would lose its task."""
    wanted, limit = min(controller.settings.concurrency, len(items)), allow_open_files()
    room = rollouts_within(limit, models=not all(item.case.control for item in items))
    if room < wanted:
        text = f"warning: the limit of {limit} open files holds {room} rollouts at once, not {wanted}."
        controller.progress.say([f"{text} Raise `ulimit -Hn` for more."])
    return min(room, wanted)


def _start(item: BenchItem, runner: Runner) -> Future[RolloutResult] | None:
    runner.starting_ahead = True
    try:
        # Its warnings are shown when its turn comes.
        with warnings.catch_warnings(record=True):
            runtestprotocol(item, log=False, nextitem=item.session)  # type: ignore[arg-type]
    finally:
        runner.starting_ahead = False
    return item.pending


def _report(item: pytest.Item, following: Any, *, last: bool = False) -> None:
    item.config.hook.pytest_runtest_protocol(item=item, nextitem=None if last else following)


def _raise_if_stopping(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
