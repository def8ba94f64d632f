"""Reading stored jobs: ours, Harbor's and BenchFlow's."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.atif import Trajectory
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord, Planned
from pytest_benchflow.core.result import RolloutResult


@dataclass(frozen=True)
class StoredJob:
    path: Path
    results: list[RolloutResult]
    planned: list[Planned]
    shard: str | None = None

    @property
    def name(self) -> str:
        return self.path.absolute().name


def read_results(path: str | Path) -> list[RolloutResult]:
    """The finished rollouts of a job."""
    return read_job(path).results


def read_job(path: str | Path) -> StoredJob:
    """A job's folder, one rollout's, or a folder of jobs, which stands for its newest."""
    folder = Path(path)
    if folder.name in (layout.JOB, layout.RESULT) and folder.is_file():
        folder = folder.parent
    try:
        job = _read(folder) or next(filter(None, map(_read, _newest_first(folder))), None)
    except OSError as error:
        raise ConfigError(
            f"{error.filename or folder}: cannot be read ({error.strerror}). Give the folder of a job."
        ) from None
    if job is None:
        raise ConfigError(
            f"{folder}: holds no rollouts. Give the folder of a job of pytest-benchflow, Harbor or BenchFlow."
        )
    return job


def own_file(folder: Path, name: str | Path) -> Path | None:
    """A rollout's regular file. An agent may have left a link there, which must not lead to the host's."""
    path = folder / name
    return path if path.is_file() and path.resolve().is_relative_to(folder.resolve()) else None


def verifier_logs(result: RolloutResult) -> list[Path]:
    names = [
        layout.VERIFIER_LOG,
        *(f"{layout.STEPS_DIR}/{step.name}/{layout.VERIFIER_LOG}" for step in result.steps),
    ]
    return [path for name in names if (path := own_file(result.rollout_dir, name))]


def trajectories(result: RolloutResult) -> list[Trajectory]:
    """A rollout's stored ATIF: one file, or from Harbor one for each step and continuation."""
    places = [Path(), *(Path(layout.STEPS_DIR, step.name) for step in result.steps)]
    # In a rollout of ours, `agent/` holds whatever the agent put there.
    names = [layout.ATIF] if (result.rollout_dir / layout.ATIF).exists() else ["agent/trajectory.json"]
    found: dict[Path, Trajectory] = {}
    for name in (place / name for place in places for name in names):
        while (file := own_file(result.rollout_dir, name)) and file.resolve() not in found:
            found[file.resolve()] = trajectory = Trajectory.read(file)
            name = name.parent / (trajectory.continued_trajectory_ref or name.name)
    return list(found.values())


def _read(folder: Path) -> StoredJob | None:
    if (folder / layout.JOB).is_file():
        results = [result for child in _folders(folder) if (result := RolloutResult.read(child))]
        record = JobRecord.read(folder)
        return StoredJob(folder, results, record.planned, record.shard)
    from pytest_benchflow.jobs.importers import detect

    if result := detect.read_rollout(folder):
        return StoredJob(folder, [result], [])
    children = [child for child in _folders(folder) if not (child / layout.JOB).exists()]
    results = [result for child in children if (result := detect.read_rollout(child))]
    if not results:
        return None
    results = detect.as_trials(results)
    return StoredJob(folder, results, list(detect.unfinished(folder, children, results)))


def _folders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not child.name.startswith(".") and child.is_dir())


def _newest_first(folder: Path) -> Iterator[Path]:
    def age(child: Path) -> float:
        record = child / layout.JOB
        return JobRecord.read(child).created_at.timestamp() if record.is_file() else child.stat().st_mtime

    yield from sorted(_folders(folder), key=age, reverse=True)
