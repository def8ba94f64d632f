"""Reading stored jobs: ours, Harbor's and BenchFlow's."""

import gc
import os
import shlex
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord, Planned
from pytest_benchflow.core.records import read_record
from pytest_benchflow.core.result import FORMAT_VERSION, MAX_RECORD_BYTES, RolloutResult

#: How many objects may be made between two garbage collections, in `fewer_collections`.
_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000


@dataclass(frozen=True)
class StoredJob:
    """A job as read from its folder: the results of its finished rollouts, and what it planned to run.

    Other runners store no plan, so for their jobs `planned` holds only the rollouts that left no result.
    """

    path: Path
    results: list[RolloutResult]
    planned: list[Planned]
    shard: str | None = None
    #: The records of the controls that did not apply to their tasks. They are in neither list above.
    skipped: list[RolloutResult] = field(default_factory=list)
    #: Whether it ended with rollouts left to run, since its gates were settled.
    stopped_early: bool = False
    #: Why each result that was left out could not be read, by the name of its folder.
    damaged: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.absolute().name


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Collect garbage seldom during the block.

    A large job is a million objects with no cycle, which Python would search again and again as it is read.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def read_results(path: str | Path) -> list[RolloutResult]:
    """Read the results of a job's finished rollouts. `path` is as for `read_job`."""
    return read_job(path).results


def read_job(path: str | Path, *, skip_damaged: bool = False) -> StoredJob:
    """Read a job of ours, Harbor's or BenchFlow's.

    `path` is a job's folder, one rollout's folder, or a folder of jobs, which stands for the job created
    last, with a warning if it holds others. A result that cannot be read is refused, since a score without it
    would be wrong. With `skip_damaged` it is left out instead, and the job's `damaged` says why.
    """
    folder = Path(path)
    if folder.name in (layout.JOB, layout.RESULT) and folder.is_file():
        folder = folder.parent
    try:
        job = _read_folder(folder, skip_damaged) or _read_last_created_job(folder, skip_damaged)
    except OSError as error:
        raise ConfigError(
            f"{error.filename or folder}: cannot be read ({error.strerror}). Give the folder of a job."
        ) from None
    if job is None:
        raise ConfigError(
            f"{folder}: holds no rollouts. Give the folder of a job of pytest-benchflow, Harbor or BenchFlow."
        )
    return job


def read_plain_result(folder: Path, model: type[RolloutResult] = RolloutResult) -> RolloutResult | None:
    """Read a result as this release writes it, in half the time of `RolloutResult.read`.

    None for any other file, which is that reader's to bring up to date or to refuse.
    """
    try:
        path = f"{folder}/{layout.RESULT}"
        size = os.stat(path).st_size  # noqa: PTH116
        if not 0 < size <= MAX_RECORD_BYTES:  # A pipe or a device has no size, and must not be opened.
            return None
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            result = model.model_validate_json(file.read(size))
    except (OSError, ValueError):
        return None
    result.rollout_dir = folder
    # Earlier releases wrote neither of these keys.
    is_current = result.schema_version == FORMAT_VERSION and "discarded_usage" in result.model_fields_set
    return (
        result
        if is_current and all("severity" in each.model_fields_set for each in result.findings)
        else None
    )


def read_skipped(rollout_folders: Iterable[Path]) -> list[RolloutResult]:
    """Read the record of each of these rollouts that was skipped, as a control that did not apply."""
    return [
        read_record(folder / layout.SKIPPED, RolloutResult).model_copy(update={"rollout_dir": folder})
        for folder in rollout_folders
        if (folder / layout.SKIPPED).is_file() and not (folder / layout.RESULT).exists()
    ]


def _read_folder(folder: Path, skip_damaged: bool) -> StoredJob | None:
    """Read `folder` as a job of ours, as a single rollout, or as a folder of any runner's rollouts."""
    damaged: dict[str, str] = {}

    def read_with(reader: Callable[[Path], RolloutResult | None], rollout: Path) -> RolloutResult | None:
        try:
            return reader(rollout)
        except (ConfigError, OSError) as error:
            if not skip_damaged:
                raise
            damaged[rollout.name] = str(error)
            return None

    if (folder / layout.JOB).is_file():
        read = {
            child: read_plain_result(child) or read_with(RolloutResult.read, child)
            for child in _subfolders(folder)
        }
        results = [result for result in read.values() if result]
        skipped = read_skipped(child for child, result in read.items() if not result)
        record = JobRecord.read(folder)
        finished = {result.rollout_dir.name for result in results}
        planned = [
            entry
            for entry in record.planned
            if entry.rollout in finished or not (folder / entry.rollout / layout.SKIPPED).exists()
        ]
        _number_unplanned_trials(results, record.planned)
        return StoredJob(folder, results, planned, record.shard, skipped, bool(record.stopped_early), damaged)
    from pytest_benchflow.jobs.importers import detect

    if result := read_with(detect.read_rollout, folder):
        return StoredJob(folder, [result], [])
    subfolders = _subfolders(folder)
    children = [child for child in subfolders if not (child / layout.JOB).exists()]
    results = [result for child in children if (result := read_with(detect.read_rollout, child))]
    if not results:
        if damaged:
            raise ConfigError(next(iter(damaged.values())))
        return None
    _warn_of_unread_jobs(folder, "the rollouts that lie beside them", len(subfolders) - len(children))
    results = detect.number_trials(results)
    unfinished: list[Planned] = []
    # A Harbor job has a `result.json` of its own, which says how many trials never started.
    with suppress(ConfigError) if folder.name in damaged else nullcontext():
        unfinished.extend(detect.infer_unfinished(folder, children, results))
    return StoredJob(folder, results, unfinished, damaged=damaged)


def _read_last_created_job(jobs_dir: Path, skip_damaged: bool) -> StoredJob | None:
    """Read the job in `jobs_dir` that was created last, passing over folders that are not jobs.

    Resuming an older job does not make it the last created. For that order, see `store.jobs_by_last_run`.
    """
    folders = iter(sorted(_subfolders(jobs_dir), key=_creation_time, reverse=True))
    for folder in folders:
        if job := _read_folder(folder, skip_damaged):
            _warn_of_unread_jobs(jobs_dir, f"the newest, {folder.name!r}", sum(map(_is_job, folders)))
            return job
    return None


def _is_job(folder: Path) -> bool:
    """Whether a folder holds a job of any runner, going by its files' names alone."""
    return os.path.isfile(folder / layout.JOB) or any(folder.glob(f"*/{layout.RESULT}"))  # noqa: PTH113


def _warn_of_unread_jobs(jobs_dir: Path, what_was_read: str, count: int) -> None:
    """Say that `count` jobs in a folder were not read, if any, and how to read them."""
    if not count:
        return
    folder = shlex.quote(str(jobs_dir))
    text = (
        f"{jobs_dir}: Left out {count} job{'s' * (count > 1)} in this folder, and read only {what_was_read}. "
        f"Name a job's own folder to choose it. To read them all, give {folder}/* to a command that takes "
        f"several jobs, or join ours into one: pytest-benchflow merge {folder} --output ALL"
    )
    warnings.warn(text, stacklevel=1)


def _number_unplanned_trials(results: list[RolloutResult], planned: list[Planned]) -> None:
    """Number the repeats of a task that were started one by one from Python, in the order that they began.

    Each was stored as trial 1, since it could not know of the others. A number that was given stays.
    """
    planned_names = {entry.rollout for entry in planned}
    unnumbered = [
        each
        for each in results
        if each.trial == 1 and not each.fork and each.rollout_dir.name not in planned_names
    ]
    if not unnumbered:
        return
    from pytest_benchflow.jobs.statistics import arm_of

    unnumbered_ids = set(map(id, unnumbered))
    taken = {(each.task, arm_of(each), each.trial) for each in results if id(each) not in unnumbered_ids}
    last: dict[object, int] = defaultdict(int)
    for result in sorted(unnumbered, key=lambda result: result.started_at):
        key = result.task, arm_of(result)
        last[key] += 1
        while (*key, last[key]) in taken:
            last[key] += 1
        result.trial = last[key]


def _creation_time(folder: Path) -> float:
    """When a job was created. Without a `job.json`, the time that its folder was modified stands in."""
    if (folder / layout.JOB).is_file():
        return JobRecord.read(folder).created_at.timestamp()
    return folder.stat().st_mtime


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if not entry.name.startswith(".") and entry.is_dir())
    return [folder / name for name in names]
