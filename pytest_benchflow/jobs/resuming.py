"""Refusing to resume a job with other inputs than it was run with, and naming those that differ."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_benchflow.core.errors import ConfigError, TaskError
from pytest_benchflow.core.identity import (
    Identity,
    InputChange,
    describe_changes,
    identity_digest,
    input_changes,
    task_changes,
)
from pytest_benchflow.core.job import JobRecord, Planned
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.jobs.without_identity import old_fingerprint, stored_settings, with_stored_values
from pytest_benchflow.rollout.identity import settings_identity
from pytest_benchflow.tasks.identity import solution_inputs, task_identity
from pytest_benchflow.tasks.load import load_task

#: The settings in which the cases of one arm differ from each other.
_OWN_TO_EACH_CASE = ("task_path", "dataset", "trial", "rubric")


class ResumeRefusedError(ConfigError):
    """A job cannot be resumed, because something that goes into its rollouts has changed."""

    def __init__(self, job: Path, problem: str) -> None:
        super().__init__(
            f"{problem} Resume with what the job was run with, or start a new job that takes from it what "
            f"still holds: --bench-reuse={job}"
        )


class ArmSettings:
    """The identity and fingerprint of a case's settings, worked out once for all tasks and trials."""

    def __init__(self) -> None:
        #: Each value also holds the case, whose template's `id` is in the key.
        self._known: dict[tuple[int, str], tuple[Identity, str, Case]] = {}

    def of(self, case: Case) -> tuple[Identity, str]:
        shared = {name: value for name, value in case.changes.items() if name not in _OWN_TO_EACH_CASE}
        key = (id(case.template), repr(shared))
        if key not in self._known:
            config = case.template.model_copy(update=shared)
            identity = settings_identity(config)
            fingerprint = short_hash(f"{identity_digest(identity)} {config.variant} {config.skill_mode}", 16)
            self._known[key] = (identity, fingerprint, case)
        return self._known[key][:2]


def refuse_other_settings(job: Path, record: JobRecord, cases: Iterable[Case], arms: ArmSettings) -> None:
    """Raise unless the job has run each case's settings. A job with controls takes more of them.

    The entries that an earlier release planned get today's fingerprints.
    """
    old_entries = [entry for entry in record.planned if entry.fingerprint not in record.settings]
    arm_cases = {arms.of(case)[1]: case for case in cases}
    if not record.planned:
        return
    for case in arm_cases.values():
        alternatives = [case]
        if case.control and case.agent not in ("oracle", "nop"):
            alternatives += [replace(case.changed(agent=name), agent=name) for name in ("nop", "mutant:1")]
        for each in alternatives:
            if arms.of(each)[1] in record.settings or _adopt_old_entries(
                job, record, old_entries, each, arms
            ):
                break
        else:
            changes = _changes_from_nearest_arm(job, record, case, arms.of(case)[0])
            detail = f": {describe_changes(changes)}" if changes else ""
            raise ResumeRefusedError(job, f"{job}: never ran {case.name} with these settings{detail}.")


def _adopt_old_entries(
    job: Path, record: JobRecord, old_entries: list[Planned], case: Case, arms: ArmSettings
) -> bool:
    """Give the case's fingerprint to any entries that an earlier release planned with its settings."""
    if not old_entries:
        return False
    identity, fingerprint = arms.of(case)
    wanted = {old_fingerprint(case)}
    for settings in _old_settings(job, (entry for entry in old_entries if _is_same_arm(entry, case))):
        if not input_changes(with_stored_values(identity, settings, is_control=case.control), identity):
            wanted.add(old_fingerprint(case, settings))
    adopted = [entry for entry in old_entries if entry.fingerprint in wanted]
    for entry in adopted:
        entry.fingerprint = fingerprint
        record.settings[fingerprint] = identity
    return bool(adopted)


def _old_settings(job: Path, entries: Iterable[Planned]) -> Iterator[dict[str, object]]:
    """The stored settings of one rollout for each fingerprint among the entries."""
    seen = set()
    for entry in entries:
        if entry.fingerprint not in seen and (settings := stored_settings(job / entry.rollout)):
            seen.add(entry.fingerprint)
            yield settings


def _is_same_arm(entry: Planned, case: Case) -> bool:
    return entry.variant == case.template.variant and (bool(entry.variant) or entry.agent == case.agent)


def _changes_from_nearest_arm(job: Path, record: JobRecord, case: Case, now: Identity) -> list[InputChange]:
    """How the case's settings differ from those of the job's that are most like them."""
    entries = [entry for entry in record.planned if _is_same_arm(entry, case)]
    entries = (
        entries or [entry for entry in record.planned if entry.control == case.control] or record.planned
    )
    earlier = [record.settings[each] for each in {e.fingerprint for e in entries} & record.settings.keys()]
    old_entries = (entry for entry in entries if entry.fingerprint not in record.settings)
    for settings in _old_settings(job, old_entries):
        earlier.append(with_stored_values(now, settings, is_control=case.control))
    changes = min((input_changes(each, now) for each in earlier), key=lambda c: (len(c), str(c)), default=[])
    if entries[0].variant != case.template.variant:
        changes.insert(0, InputChange("agent", "variant", entries[0].variant, case.template.variant))
    return changes


def refuse_changed_task(
    job: Path, folder: Path, context_roots: Collection[Path | None], outdated: Collection[RolloutResult]
) -> None:
    """Raise if what has changed in a task since it gave these results went into one of them.

    An unscored rollout is graded again, so its grading may have changed.
    """
    versions = []
    with suppress(TaskError):
        if outdated:
            task = load_task(folder)
            solution = Identity(agent=solution_inputs(task))
            versions = [task_identity(task, root) | solution for root in context_roots]
    for result in outdated:
        known = [task_changes(result.identity, now) for now in versions if result.identity]
        changes = min(known, key=len, default=[])
        if not known or any(change.part == "agent" or result.scored for change in changes):
            detail = f": {describe_changes(changes)}" if changes else ""
            raise ResumeRefusedError(job, f"{folder}: has changed since {job} ran it{detail}.")
