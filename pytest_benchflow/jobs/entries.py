"""The entries of `job.json`: making one for a case, and recognising it in a later run."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.job import JobRecord, Planned
from pytest_benchflow.core.names import slug
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.tasks.digest import task_digest


def follow_checkout(record: JobRecord, job: Path, cases: list[Case]) -> None:
    """Point entries at the tasks that this run finds in another checkout, even if the old one is still there.

    That is a task which has moved as the job's folder did, or else one of the same name and the same files.
    """
    present = {str(case.task_path.absolute()) for case in cases}
    planned = {entry.task_path for entry in record.planned}
    new_by_name = defaultdict(list)
    for path in present - planned:
        new_by_name[Path(path).name].append(path)
    moves = {}
    for old in sorted(planned - present):
        if candidates := new_by_name[Path(old).name]:
            with_job = record.place and os.path.normpath(job / os.path.relpath(old, record.place))
            same = [new for new in candidates if new == with_job]
            same = same or [new for new in candidates if _are_copies(old, new)]
            if same:
                moves[old] = min(same)
                candidates.remove(moves[old])
    for entry in record.planned:
        entry.task_path = moves.get(entry.task_path, entry.task_path)
    record.place = str(job)


def _are_copies(one: str, other: str) -> bool:
    with suppress(TaskError):
        return task_digest(one) == task_digest(other)
    return False


def recognised_by(entry: Planned) -> tuple[str, str, int]:
    """What a rollout is recognised by in a later run: its task's folder name, its settings and its trial."""
    return entry.task_path.rpartition("/")[2], entry.fingerprint, entry.trial


def named_by(entry: Planned) -> tuple[object, ...]:
    """What tells a rollout from the others of its job by names alone, without its settings."""
    return entry.task, entry.agent, entry.model, entry.variant, entry.skill_mode, entry.trial


def entry_of_same_task(candidates: list[Planned], task_path: str) -> Planned | None:
    """The candidate that was planned for `task_path`, or else one whose task is no longer where it was.

    A task that has moved is still the same task, unless the old place also still holds one.
    """
    for entry in candidates:
        if entry.task_path == task_path:
            return entry
    return next((entry for entry in candidates if not Path(entry.task_path).exists()), None)


def planned_entry(case: Case, fingerprint: str) -> Planned:
    """A new entry for a case."""
    config = case.config
    path = config.task_path.absolute()
    return Planned(
        rollout=f"{slug(path.name)}__{slug(case.name, 'A-Za-z0-9._+-', 100)}",
        task=case.task,
        task_path=str(path),
        agent=case.agent,
        model=config.model,
        variant=config.variant,
        skill_mode=config.skill_mode,
        trial=config.trial,
        control=case.control,
        expected=case.expected,
        fingerprint=fingerprint,
    )
