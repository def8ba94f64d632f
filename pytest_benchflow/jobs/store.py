"""A job's folder: naming it, planning its rollouts, and refusing to resume it with other settings."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Self

from filelock import FileLock

from pytest_benchflow.core import layout
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.config import Conditions, RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord, Planned, job_path, new_job_id, new_job_name
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.redact import is_secret
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.sandbox.sweep import is_alive
from pytest_benchflow.tasks.digest import task_digest

_RESUME_ADVICE = "Resume with what the job was run with, or name a new job with --bench-job."


def jobs_by_last_run(jobs_dir: Path) -> list[Path]:
    """The folders of our jobs in `jobs_dir`, beginning with the one that ran last.

    Every run rewrites `job.json`, so an old job that was resumed comes before a newer one that was not.
    """
    records = sorted(jobs_dir.glob(f"*/{layout.JOB}"), key=lambda path: path.stat().st_mtime, reverse=True)
    return [record.parent for record in records]


class JobFolder:
    """A job's folder, as one run of the job uses it.

    It gives each case a rollout folder, and finds its result. `id` labels the run's sandboxes, and is new
    for each run.
    """

    def __init__(self, path: Path, id: str) -> None:
        self.path = path
        self.id = id
        #: The name of each case's folder, by the task's path and the case's name.
        self._rollout_names: dict[tuple[Path, str], str] = {}

    @classmethod
    def choose(cls, config: EvaluationConfig) -> Self:
        """Choose the folder of a new job, or find the job to resume. Nothing is written until `plan`."""
        if config.resume and not config.job_name:
            jobs = jobs_by_last_run(config.jobs_dir)
            if not jobs:
                raise ConfigError(f"{config.jobs_dir}: holds no job to resume. Check --bench-jobs-dir.")
            return cls(jobs[0].absolute(), new_job_id())
        path = job_path(config.jobs_dir, config.job_name or new_job_name())
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            if not (path / layout.JOB).is_file():
                raise ConfigError(f"{path}: exists and is not a job. Name another with --bench-job.")
            if not config.resume:
                raise ConfigError(
                    f"{path}: this job exists. "
                    "Pass --bench-resume to finish it, or name another with --bench-job."
                )
        return cls(path, new_job_id())

    def plan(self, cases: Iterable[Case], shard: str | None = None) -> None:
        """Give each case its folder, and write `job.json`. Each worker calls this with the same cases."""
        cases = [case for case in cases if not case.skip]
        # Two characters of the hash keep the number of lock files small. Jobs that share one merely wait.
        lock_name = f"job-{short_hash(str(self.path), 2)}.lock"
        try:
            with FileLock(cache_dir("locks") / lock_name):
                exists = (self.path / layout.JOB).is_file()
                record = JobRecord.read(self.path) if exists else JobRecord(name=self.path.name, shard=shard)
                resuming = exists and record.run_id != self.id
                if resuming and record.run_id and is_alive(record.run_id):
                    raise ConfigError(
                        f"{self.path}: this job is still running. Wait for it, or stop it first."
                    )
                already_planned = len(record.planned)
                self._assign_folders(record, cases, resuming)
                if resuming:  # What an earlier run met says nothing of the endpoint or the machine today.
                    for status in self.path.glob(layout.ENDPOINT_STATUS):
                        status.unlink()
                    shutil.rmtree(self.path / layout.CONTROLS_DIR, ignore_errors=True)
                if record.run_id != self.id or len(record.planned) > already_planned:
                    record.run_id = self.id
                    record.write(self.path)
        except OSError as error:
            raise ConfigError(
                f"{self.path}: cannot be written ({error.strerror}). Free it, or change --bench-jobs-dir."
            ) from None

    def config_for(self, case: Case) -> RolloutConfig:
        """The config that runs a planned case in its folder of this job."""
        name = self._rollout_names[case.task_path, case.name]
        return case.changed(jobs_dir=self.path.parent, job_name=self.path.name, rollout_name=name).config

    def stored_result(self, case: Case) -> RolloutResult | None:
        """The case's result from an earlier run, or None where it has none."""
        return RolloutResult.read(self.path / self._rollout_names[case.task_path, case.name])

    def _assign_folders(self, record: JobRecord, cases: list[Case], resuming: bool) -> None:
        """Match each case to its entry in `record`, or add a new entry, and remember the entry's folder."""
        taken_names = {entry.rollout.lower() for entry in record.planned}
        fingerprints = {entry.fingerprint for entry in record.planned}
        unclaimed: dict[tuple[str, str, int], list[Planned]] = defaultdict(list)
        for entry in record.planned:
            unclaimed[_identity(entry)].append(entry)
        digest = cache(task_digest)
        for case in cases:
            entry = _planned_entry(case)
            if resuming and fingerprints and fingerprints.isdisjoint(_fingerprints_to_resume(case, entry)):
                raise ConfigError(f"{self.path}: never ran {case.name} with these settings. {_RESUME_ADVICE}")
            candidates = unclaimed[_identity(entry)]
            if earlier := _entry_of_same_task(candidates, entry.task_path):
                candidates.remove(earlier)
                earlier.task_path, earlier.expected = entry.task_path, entry.expected
                entry = earlier
            else:
                if entry.rollout.lower() in taken_names:
                    entry.rollout += f"__{short_hash(entry.task_path + case.name)}"
                taken_names.add(entry.rollout.lower())
                record.planned.append(entry)
            self._rollout_names[case.task_path, case.name] = entry.rollout
            if resuming:
                self._refuse_changed_task(case, digest)

    def _refuse_changed_task(self, case: Case, digest: Callable[[Path, Path | None], str]) -> None:
        result = self.stored_result(case)
        path = case.task_path
        if result is None or result.outcome == "errored" or result.task_digest is None:
            return
        if digest(path, case.config.context_root) != result.task_digest:
            raise ConfigError(
                f"{path}: has changed since {self.path} ran it. "
                f"After fixing a verifier, use `pytest-benchflow regrade`. Otherwise: {_RESUME_ADVICE}"
            )


def _identity(entry: Planned) -> tuple[str, str, int]:
    """What a rollout is recognised by in a later run: its task's folder name, its settings and its trial."""
    return Path(entry.task_path).name, entry.fingerprint, entry.trial


def _entry_of_same_task(candidates: list[Planned], task_path: str) -> Planned | None:
    """The candidate that was planned for `task_path`, or else one whose task is no longer where it was.

    A task that has moved is still the same task, unless the old place also still holds one.
    """
    for entry in candidates:
        if entry.task_path == task_path:
            return entry
    return next((entry for entry in candidates if not Path(entry.task_path).exists()), None)


def _planned_entry(case: Case) -> Planned:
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
        fingerprint=_fingerprint(case),
    )


def _fingerprints_to_resume(case: Case, entry: Planned) -> Iterator[str]:
    """Those of which a job must have one to run the case. A job with controls takes more of them."""
    yield entry.fingerprint
    if case.control and case.agent not in ("oracle", "nop"):
        for agent in ("nop", "mutant:1"):
            yield _fingerprint(replace(case.changed(agent=agent), agent=agent))


def _fingerprint(case: Case) -> str:
    """A hash of the case's agent, model, prompts and conditions, which a resumed job must match.

    Only settings that differ from their defaults count, so that a release can add one.
    """
    config = case.config
    names = {*Conditions.model_fields, "model", "variant", "prompts", "scenes"}
    values = config.model_dump(mode="json", include=names, exclude_defaults=True)
    # A key that was rotated is the same configuration.
    values["agent_env"] = {
        name: value for name, value in config.agent_env.items() if not is_secret(name, value)
    }
    if config.rubric is not None:
        values["rubric"] = Path(config.rubric).name if isinstance(config.rubric, str | Path) else True
    file = Path(config.agent.removeprefix("script:"))
    agent_is_file = config.agent.startswith("script:") or config.agent.endswith(".toml")
    if agent_is_file and file.is_file():
        values["agent"] = [case.agent, hashlib.sha256(file.read_bytes()).hexdigest()]
    elif ":" in config.agent:
        values["agent"] = config.agent
    else:
        values["agent"] = case.agent
    return short_hash(json.dumps(values, sort_keys=True), 16)
