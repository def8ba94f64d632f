"""Finding a rollout's recording in a folder, also among those of other tasks with the same folder name.

The first task to be recorded has `NAME.jsonl`, and any other `NAME@HASH.jsonl`.
Each says which task it is of.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.models.dialects.wire import parse_object
from pytest_benchflow.tasks.digest import task_digest


@dataclass(frozen=True)
class RecordingKey:
    """What tells a rollout's recording from the others in a folder."""

    #: The task's folder name, the agent, the model and the trial.
    name: str
    #: The task's folder, by which two tasks of one name are told apart.
    task_path: Path | None = None

    @cached_property
    def task_digest(self) -> str | None:
        """None where the task is no folder, as a hosted environment is not."""
        with suppress(TaskError):
            return task_digest(self.task_path) if self.task_path else None
        return None


class RecordedTask(BaseModel):
    """The task that a recording is of."""

    #: Its folder, from the top of the project.
    path: str
    digest: str


class _Likeness(NamedTuple):
    """How surely a recording is of a given task. The surest sorts last."""

    #: How many parts of the recorded path lead to the task, if that is more than a namesake's would.
    matching_parts: int = 0
    same_content: bool = False
    #: It names no task, as an earlier release's, or one that is no longer where it was.
    unclaimed: bool = False


def recorded_task(folder: Path, key: RecordingKey) -> RecordedTask | None:
    """What a new recording in `folder` says of its task."""
    if not (key.task_path and key.task_digest):
        return None
    task = _normal(key.task_path)
    return RecordedTask(path=task.relative_to(_project_of(task, folder)).as_posix(), digest=key.task_digest)


def recording_path(folder: Path, key: RecordingKey) -> Path:
    """The file in `folder` that a replay reads. It does not exist if the task has no recording."""
    likenesses = {file: _likeness(_task_in(file), folder, key) for file in _namesakes(folder, key)}
    found = [file for file, likeness in likenesses.items() if any(likeness)]
    return max(found, key=likenesses.__getitem__) if found else _free_path(folder, key)


def store_recording(draft: Path, folder: Path, key: RecordingKey) -> None:
    """Make `draft` the task's recording, in place of an earlier one of its own but never of a namesake's."""
    lock = short_hash(f"{os.path.realpath(folder)}/{key.name}", 2)
    with FileLock(cache_dir("locks") / f"recording-{lock}.lock"):
        tasks = {file: _task_in(file) for file in _namesakes(folder, key)}
        likenesses = {file: _likeness(task, folder, key) for file, task in tasks.items()}
        own = [
            file
            for file, each in likenesses.items()
            if each.matching_parts or (each.unclaimed and (each.same_content or tasks[file] is None))
        ]
        draft.replace(max(own, key=likenesses.__getitem__) if own else _free_path(folder, key))


def _stem(key: RecordingKey) -> str:
    return slug(key.name, limit=150)


def _namesakes(folder: Path, key: RecordingKey) -> list[Path]:
    files = [folder / f"{_stem(key)}.jsonl", *sorted(folder.glob(f"{_stem(key)}@*.jsonl"))]
    return [file for file in files if file.is_file()]


def _free_path(folder: Path, key: RecordingKey) -> Path:
    path = folder / f"{_stem(key)}.jsonl"
    task = recorded_task(folder, key)
    while task and path.exists():
        path = folder / f"{_stem(key)}@{short_hash(task.path + path.name)}.jsonl"
    return path


def _task_in(recording: Path) -> RecordedTask | None:
    with suppress(OSError, ValueError), recording.open("rb") as file:
        first_call = parse_object(file.readline().removeprefix(b"\xef\xbb\xbf")) or {}
        return RecordedTask.model_validate(first_call.get("task"))
    return None


def _likeness(recorded: RecordedTask | None, folder: Path, key: RecordingKey) -> _Likeness:
    """Look for the recorded path around the task's folder, and then for ever shorter ends of that path.

    So a recording follows its task when the checkout moves, and a neighbour of the same name keeps its own.
    """
    if recorded is None or key.task_path is None:
        return _Likeness(unclaimed=True)
    task, parts = _normal(key.task_path), PurePosixPath(recorded.path).parts
    same_content = recorded.digest == key.task_digest
    starts = [_project_of(task, folder), *task.parents]
    for length in range(len(parts), 0, -1):
        places = (start.joinpath(*parts[-length:]) for start in starts)
        place = next((each for each in places if os.path.isdir(each)), None)  # noqa: PTH112
        if place == task and (length > 1 or len(parts) == 1):
            return _Likeness(length, same_content)
        if place:
            return _Likeness(0, same_content, unclaimed=place == task)
    return _Likeness(0, same_content, unclaimed=True)


def _project_of(task: Path, folder: Path) -> Path:
    """The git checkout that the run is in, or else the folder above the task, the run and the recordings."""
    here = Path.cwd()
    checkout = next((each for each in (here, *here.parents) if (each / ".git").exists()), None)
    if checkout and checkout in task.parents:
        return checkout
    return Path(os.path.commonpath([task.parent, here, _normal(folder)]))


def _normal(path: Path) -> Path:
    """The absolute path without `..`. Links stay, as they may be what gives a task its name."""
    return Path(os.path.abspath(path))  # noqa: PTH100
