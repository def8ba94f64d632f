"""The plugin that `resume` adds to pytest, and to its workers: the run holds just what the job planned.

The plan is used in place of the options that first chose the rollouts. Those may choose others today, as
`--bench-changed` and `--lf` do, and no one run's options need cover a job that grew over several.
"""

import argparse
import os
import re
from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.job import JobRecord, Planned, job_path
from pytest_benchflow.core.names import abridged_list
from pytest_benchflow.jobs.plan import Matrix
from pytest_benchflow.plugin import activation, arguments
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.resuming.recording import MORE_AGENTS, MORE_TRIALS, UNRECORDED, arm_of
from pytest_benchflow.rollout.roles import ROLES

_SELECTING_OPTIONS: dict[str, tuple[str, object]] = {
    "include-task": ("include_tasks", []),
    "exclude-task": ("exclude_tasks", []),
    "select": ("select", None),
    "changed": ("changed", None),
    "shard": ("shard", None),
}
#: A control's name, which can name no code or file.
_CONTROL_NAME = re.compile(r"oracle|nop|(cheat|mutant|harmless|solution):[^/]+")
_PLAN: pytest.StashKey[list[Planned]] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bench-beyond-plan", action="append", default=[], help=argparse.SUPPRESS)
    parser.addoption(UNRECORDED, action="store_true", help=argparse.SUPPRESS)


def pytest_sessionstart(session: pytest.Session) -> None:
    """Widen the settings to the whole plan, wherever the user has not just set them."""
    config = session.config
    bench_session = activation.activate(config)
    if bench_session.refusal:
        return
    settings, given = bench_session.settings, arguments.from_command_line(config)
    try:
        plan = config.stash[_PLAN] = JobRecord.read(
            job_path(settings.jobs_dir, settings.job_name or "")
        ).planned
        for option, (key, default) in _SELECTING_OPTIONS.items():
            if option not in given:
                setattr(settings, key, default)
        if "trials" not in given:
            settings.trials = min(max((each.trial for each in plan), default=1), len(plan)) or 1
        cases = bench_session.matrix.cases_without_loading(Path(os.devnull), "", solved=True)
        controls = {each.agent for each in plan if each.control and _CONTROL_NAME.fullmatch(each.agent)}
        controls -= {case.agent for case in cases}
        if controls and MORE_AGENTS not in config.getoption("bench_beyond_plan"):
            implied = [ROLES] if settings.scenes else [case.agent for case in cases[:1] if case.control]
            settings.agents = [*(settings.agents or implied), *sorted(controls)]
        bench_session.matrix = Matrix(settings)
    except BenchError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Import no ordinary test, since none is part of a job."""
    return True if collection_path.suffix == ".py" and collection_path.is_file() else None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Keep the planned rollouts and those that the user adds, before any option narrows them."""
    plan = config.stash.get(_PLAN, [])
    rollouts = [item for item in items if isinstance(item, BenchItem)]
    kept, lost = _match(plan, rollouts)
    kept |= _added(rollouts, kept, config.getoption("bench_beyond_plan"))
    items[:] = [item for item in items if item in kept]
    if lost:
        note = f"This run leaves out {len(lost)} of the job's {len(plan)} rollouts: {abridged_list(lost)}."
        activation.activate(config).selection_notes.add([note])
    return (yield)


def _match(plan: Sequence[Planned], items: Sequence[BenchItem]) -> tuple[set[BenchItem], list[str]]:
    """The item of each planned rollout, and the names of those that have none."""
    namesakes = defaultdict(list)
    for item in items:
        namesakes[item.folder.absolute().name, *arm_of(item.case), _trial(item)].append(item)
    matched: set[BenchItem] = set()
    lost = []
    for entry in plan:
        path = Path(entry.task_path)
        candidates = namesakes[
            path.name, entry.agent, entry.model, entry.variant, entry.skill_mode, entry.trial
        ]
        if candidates:
            best = max(candidates, key=lambda item: _common_ending(item.folder.absolute(), path))
            candidates.remove(best)
            matched.add(best)
        else:
            lost.append(entry.rollout)
    return matched, lost


def _added(items: Sequence[BenchItem], planned: set[BenchItem], beyond: Sequence[str]) -> set[BenchItem]:
    """The items that the user's further trials, agents and paths add to the planned ones."""
    if not beyond:
        return set()
    paths = [each for each in beyond if each not in (MORE_TRIALS, MORE_AGENTS)]
    tasks = {item.folder for item in planned}
    trials = {(arm_of(item.case), _trial(item)) for item in planned}
    arms = {arm for arm, _ in trials}
    arms_of_tasks = {(item.folder, arm_of(item.case)) for item in planned}
    added = set()
    for item in items:
        arm = arm_of(item.case)
        is_new_arm = MORE_AGENTS in beyond and arm not in arms
        if any(map(item.folder.absolute().is_relative_to, paths)):
            is_added = is_new_arm or (arm, _trial(item)) in trials or (MORE_TRIALS in beyond and arm in arms)
        else:
            is_new_trial = MORE_TRIALS in beyond and (item.folder, arm) in arms_of_tasks
            is_added = is_new_trial or (is_new_arm and item.folder in tasks)
        if is_added:
            added.add(item)
    return added


def _trial(item: BenchItem) -> int:
    return int(item.case.changes.get("trial", item.case.template.trial))


def _common_ending(one: Path, other: Path) -> int:
    """How many last parts two paths share."""
    pairs = zip(reversed(one.parts), reversed(other.parts), strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(one.parts))
