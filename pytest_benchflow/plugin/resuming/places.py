"""Finding a job's checkout and its tasks again, after either has moved."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job_start import JobStart
from pytest_benchflow.tasks.detect import find_manifest

#: So many of a job's tasks are looked for in each folder that may be its checkout.
_TASKS_TRIED = 20


def from_folder(folder: Path, path: str | Path) -> Path:
    """The absolute path, without `..`, of one that starts at `folder`."""
    return Path(os.path.normpath(folder / path))


def find_start_folder(job: Path, start: JobStart, task_paths: Sequence[str]) -> Path | None:
    """The folder that pytest was started in, as it is called now.

    It has moved with the job, or stayed where it was, or else is the current folder or one above that.
    """
    beside_job = from_folder(job.resolve(), start.folder)
    candidates = [beside_job, *map(Path, reversed(start.places)), Path.cwd(), *Path.cwd().parents]
    existing = [folder for folder in candidates if folder.is_absolute() and folder.is_dir()]
    for folder in existing:
        for path in task_paths[:_TASKS_TRIED]:
            if any(map(find_manifest, _moved_with(folder, start.places, path)[:1])):
                return folder
    # The tasks are a dataset's, or lie outside the checkout.
    return next((folder for folder in existing if folder in candidates[: len(start.places) + 1]), None)


def find_task(folder: Path, places: Iterable[str], path: str) -> Path | None:
    """Where a task is now that was at `path` when the checkout, now in `folder`, was in one of `places`."""
    return next(filter(find_manifest, [*_moved_with(folder, places, path), Path(path)]), None)


def tasks_are_gone(job: Path, task_path: str) -> ConfigError:
    """The error for a job whose checkout cannot be found."""
    return ConfigError(f"{job}: its tasks, such as {task_path!r}, are gone. Run this in their checkout.")


def _moved_with(folder: Path, places: Iterable[str], path: str) -> list[Path]:
    ways = [os.path.relpath(path or "/", place or "/") for place in reversed([*places])]
    return [from_folder(folder, way) for way in sorted(ways, key=lambda way: Path(way).parts.count(".."))]
