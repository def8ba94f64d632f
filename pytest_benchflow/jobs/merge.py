"""Joining the shards of a suite into one job."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path, PurePath

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord, Planned
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import RolloutResult, write_result
from pytest_benchflow.jobs.output import new_folder
from pytest_benchflow.jobs.reading import StoredJob, read_job
from pytest_benchflow.jobs.statistics import Arm, arm_of


@dataclass(frozen=True)
class _Entry:
    """A rollout of one of the jobs: planned, finished or both."""

    job: Path
    name: str
    slot: Planned | None
    result: RolloutResult | None

    @property
    def task_path(self) -> str:
        return self.slot.task_path if self.slot else (self.result and self.result.task_path) or ""

    @property
    def digest(self) -> str | None:
        return self.result.task_digest if self.result else None

    @property
    def progress(self) -> int:
        return 0 if self.result is None else {"errored": 1, "unscored": 2}.get(self.result.outcome, 3)


def merge_jobs(paths: Sequence[str | Path], target: Path, *, partial: bool = False) -> StoredJob:
    """Copy the jobs' rollouts into the new job `target`. Unless `partial`, every shard must be there."""
    jobs = [read_job(folder) for folder in _job_folders(paths)]
    records = [JobRecord.read(job.path) for job in jobs]
    if not partial:
        _refuse_missing_shards(records)
    entries = [entry for job in jobs for entry in _entries(job)]
    _refuse_mixed(entries)
    chosen: dict[str, _Entry] = {}
    for entry in entries:
        name = entry.name
        if (rival := chosen.get(name.lower())) and _different_tasks(rival, entry):
            name = f"{name}__{short_hash(entry.task_path)}"
        rival = chosen.get(name.lower())
        chosen[name.lower()] = _further(rival, entry) if rival else entry
    with new_folder(target, apart_from=[job.path for job in jobs]) as draft:
        record = JobRecord(name=target.absolute().name, created_at=min(each.created_at for each in records))
        for key, entry in chosen.items():
            name = entry.name + key[len(entry.name) :]
            if entry.slot:
                record.planned.append(entry.slot.model_copy(update={"rollout": name}))
            if entry.result:
                shutil.copytree(entry.result.rollout_dir, draft / name, symlinks=True)
                moved = entry.result.model_copy(update={"rollout_dir": target.absolute() / name})
                write_result(moved, draft / name)
        record.write(draft)
    return read_job(target)


def _job_folders(paths: Sequence[str | Path]) -> list[Path]:
    """Each path is a job, or holds jobs one or two levels down, as downloaded CI artifacts do."""
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        records = next(
            filter(None, (sorted(path.glob("*/" * depth + layout.JOB)) for depth in range(3))), None
        )
        if not records:
            raise ConfigError(f"{path}: holds no {layout.JOB}. Give the folders of jobs of pytest-benchflow.")
        folders.update({record.parent.resolve(): record.parent for record in records})
    return list(folders.values())


def _entries(job: StoredJob) -> Iterator[_Entry]:
    results = {result.rollout_dir.name: result for result in job.results}
    for slot in job.planned:
        yield _Entry(job.path, slot.rollout, slot, results.pop(slot.rollout, None))
    yield from (_Entry(job.path, name, None, result) for name, result in results.items())


def _refuse_missing_shards(records: Sequence[JobRecord]) -> None:
    """A missing shard's rollouts would not count as planned, which would flatter the score."""
    splits: dict[int, dict[int, list[set[Arm]]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        index, _, count = (record.shard or "").partition("/")
        if index.strip().isdecimal() and count.strip().isdecimal():
            splits[int(count)][int(index)].append({arm_of(slot) for slot in record.planned})
    for total, shards in splits.items():
        _refuse_gap(set(shards), total)
        for arm in _run_apart(shards.values()):
            # A shard without tasks has none for any arm.
            held = {index for index, jobs in shards.items() if any(arm in job or not job for job in jobs)}
            _refuse_gap(held, total, f" for {arm.label}")


def _run_apart(shards: Iterable[list[set[Arm]]]) -> list[Arm]:
    """The arms that were given jobs of their own, as by a CI matrix of agents and shards."""
    apart = {arm for jobs in shards for one, other in permutations(jobs, 2) if other for arm in one - other}
    return sorted(apart, key=lambda arm: arm.label)


def _refuse_gap(indexes: set[int], total: int, whose: str = "") -> None:
    if absent := next((number for number in range(1, total + 1) if number not in indexes), None):
        raise ConfigError(
            f"{total - len(indexes)} of {total} shards are missing{whose}, first {absent}/{total}. "
            "Add their jobs, or pass --partial to merge without them."
        )


def _refuse_mixed(entries: Sequence[_Entry]) -> None:
    settings: dict[Arm, dict[Path, set[str]]] = defaultdict(lambda: defaultdict(set))
    versions: dict[str, _Entry] = {}
    for entry in entries:
        if entry.slot:
            settings[arm_of(entry.slot)][entry.job].add(entry.slot.fingerprint)
        first = versions.setdefault(entry.task_path, entry) if entry.digest and entry.task_path else entry
        if first.digest != entry.digest and first.job != entry.job:
            raise ConfigError(
                f"{first.job} and {entry.job} ran different versions of {PurePath(entry.task_path).name}. "
                "Run the shards from one commit, or use `compare`."
            )
    for arm, by_job in settings.items():
        (job, fingerprints), *others = by_job.items()
        if other := next((other for other, theirs in others if not theirs & fingerprints), None):
            raise ConfigError(
                f"{job} and {other} ran {arm.label} with different settings. "
                "Run the shards alike; `compare` shows what differed."
            )


def _different_tasks(one: _Entry, other: _Entry) -> bool:
    """Two tasks can share a folder's name, and two machines can hold one task in different places."""
    return one.task_path != other.task_path and (one.digest is None or one.digest != other.digest)


def _further(one: _Entry, other: _Entry) -> _Entry:
    """A shard that was run again may mend a fault, but never gives an agent a second attempt."""
    starts = {entry.result.started_at for entry in (one, other) if entry.result and entry.progress > 1}
    if len(starts) > 1:
        raise ConfigError(
            f"{one.job} and {other.job} both ran the agent for {one.name}. Leave one out: "
            "merging is for jobs that split a suite, and --bench-trials repeats one."
        )
    return max(one, other, key=lambda entry: entry.progress)
