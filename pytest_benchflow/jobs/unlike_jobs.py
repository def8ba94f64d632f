"""Refusing to merge jobs that were run with different inputs, and naming those."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from pathlib import Path, PurePath

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.identity import (
    Identity,
    InputChange,
    describe_changes,
    input_changes,
    settings_of,
    task_changes,
)
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.reading import StoredJob
from pytest_benchflow.jobs.statistics import Arm, arm_of
from pytest_benchflow.rollout.identity import STORED_SOLUTION, value_inputs


@dataclass
class _ArmInJob:
    """What one job holds of one arm."""

    job: Path
    #: The settings that were planned, by their fingerprint. An earlier release stored only the fingerprint.
    planned: dict[str, Identity | None] = field(default_factory=dict)
    results: list[RolloutResult] = field(default_factory=list)


def refuse_unlike_jobs(jobs: Sequence[StoredJob], records: Sequence[JobRecord]) -> None:
    """Raise if two jobs ran different versions of a task, or ran one arm with different settings."""
    _refuse_other_versions(jobs)
    arms: dict[Arm, dict[Path, _ArmInJob]] = defaultdict(dict)
    for job, record in zip(jobs, records, strict=True):
        results = {result.rollout_dir.name: result for result in job.results}
        for entry in job.planned:
            in_job = arms[arm_of(entry)].setdefault(job.path, _ArmInJob(job.path))
            in_job.planned[entry.fingerprint] = record.settings.get(entry.fingerprint)
            in_job.results += [results[entry.rollout]] if entry.rollout in results else []
    for arm, by_job in arms.items():
        for one, other in combinations(by_job.values(), 2):
            changes = _planned_changes(one, other)
            if changes is not None or (changes := _changes_by_hooks(one, other)):
                detail = f": {describe_changes(changes)}" if changes else ""
                raise ConfigError(
                    f"{one.job} and {other.job} ran {arm.label} with different settings{detail}. "
                    "Run the shards alike; `compare` shows what differed."
                )


def _refuse_other_versions(jobs: Sequence[StoredJob]) -> None:
    """A task is known by its place, and in another checkout by its name and its files."""
    first_of_task: dict[object, tuple[Path, RolloutResult]] = {}
    for job in jobs:
        for result in job.results:
            if not (result.task_digest and result.task_path):
                continue
            for key in (result.task_path, (result.task, result.task_digest)):
                first_job, first = first_of_task.setdefault(key, (job.path, result))
                if first_job == job.path:
                    continue
                if (detail := _version_difference(first, result)) is not None:
                    raise ConfigError(
                        f"{first_job} and {job.path} ran different versions of "
                        f"{PurePath(result.task_path).name}{detail}. "
                        "Run the shards from one commit, or use `compare`."
                    )


def _version_difference(one: RolloutResult, other: RolloutResult) -> str | None:
    """The end of a sentence on how the task differed between two results, or None if it did not."""
    if one.identity and other.identity:
        changes = task_changes(one.identity, other.identity)
        return f": {describe_changes(changes)}" if changes else None
    return "" if one.task_digest != other.task_digest else None


def _planned_changes(one: _ArmInJob, other: _ArmInJob) -> list[InputChange] | None:
    """How the planned settings differ: None if they do not, and an empty list if it is not known how."""
    if not one.planned.keys().isdisjoint(other.planned):
        return None
    known = [[each for each in side.planned.values() if each] for side in (one, other)]
    if all(known):
        return min((input_changes(a, b) for a, b in product(*known)), key=len) or None
    if not (one.results and other.results):
        return []
    before, after = (_stored_values(side.results[0]) for side in (one, other))
    # Two earlier jobs may also differ in a script, and any two may in a port alone.
    return input_changes(before, after) or (None if any(known) or _differ_in_place(one, other) else [])


def _stored_values(result: RolloutResult) -> Identity:
    identity = value_inputs(result.overrides | {"sandbox": result.sandbox}, is_control=result.control)
    return identity | Identity(agent={"agent_version": [role.agent_version for role in result.roles] or None})


def _differ_in_place(one: _ArmInJob, other: _ArmInJob) -> bool:
    return one.results[0].overrides != other.results[0].overrides


def _changes_by_hooks(one: _ArmInJob, other: _ArmInJob) -> list[InputChange]:
    """The inputs that are the same throughout each job, and differ between the two.

    A hook may give each task its own, so two jobs of one task each say nothing unless it is the same task.
    """
    sides = [[result for result in side.results if result.identity] for side in (one, other)]
    tasks = [{result.task for result in side} for side in sides]
    if not all(sides) or (tasks[0] != tasks[1] and max(map(len, tasks)) == 1):
        return []
    identities = [[settings_of(result.identity) for result in side if result.identity] for side in sides]
    varying = {
        change.name for first, *rest in identities for each in rest for change in input_changes(first, each)
    }
    return input_changes(identities[0][0], identities[1][0], {*varying, STORED_SOLUTION})
