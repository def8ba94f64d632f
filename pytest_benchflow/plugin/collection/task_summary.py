"""What collection needs of a task, remembered between runs. A rollout always loads the task anew."""

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from pytest_benchflow import __version__
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import Task

#: A folder with fewer tasks than this loads faster than it is worth remembering.
MIN_REMEMBERED = 50
#: A file this young could change again without its timestamp showing it.
SETTLED_SEC = 2
#: What an agent without a time limit is taken to be allowed, for ordering.
UNLIMITED_SEC = 3600

_MARKED_KEYS = {"tags": "tag", "category": "category", "difficulty": "difficulty"}
#: Beside the manifest, what an outline depends on. A folder's timestamp shows what came into it or left.
_WITNESSES = ("", "/solution", "/oracle")


class TaskSummary(NamedTuple):
    name: str
    solved: bool = True
    markers: tuple[str, ...] = ()
    prebuilt: str | None = None
    agent_sec: float = 0
    verifier_sec: float = 0
    memory_mb: int = 0
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(
            task.name,
            all(step.solution_dir for step in task.resolved_steps),
            marker_names(task.metadata),
            task.environment.docker_image,
            sum(step.agent.timeout_sec or UNLIMITED_SEC for step in task.resolved_steps),
            sum(step.verifier.timeout_sec for step in task.resolved_steps),
            task.environment.memory_mb or 0,
            tuple(task.warnings),
        )


def marker_names(metadata: dict[str, Any]) -> tuple[str, ...]:
    """`tag_X`, `category_X` and `difficulty_X`, in lower case, with `_` for what `-m` cannot spell."""
    names = []
    for key, prefix in _MARKED_KEYS.items():
        values = metadata.get(key)
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str | int | float) and str(value).strip():
                word = str(value).strip().lower().replace("+", "p").replace("#", "sharp")
                names.append(prefix + "_" + re.sub(r"\W+", "_", word))
    return tuple(dict.fromkeys(names))


def try_load(folder: Path) -> Task | None:
    """A task that does not load is still collected, and each of its items reports why."""
    try:
        return load_task(folder)
    except TaskError:
        return None


class TaskSummaryCache:
    """One file in the cache for each folder of tasks. Where that fails, the tasks are just loaded."""

    def __init__(self) -> None:
        self._known: dict[str, dict[str, Any]] = {}
        self._changed: set[str] = set()

    def get(self, folder: Path, manifest_name: str) -> TaskSummary:
        parent, name = os.path.split(folder)
        if parent not in self._known:
            self._known[parent] = _read(parent)
        stamp = _stamp(str(folder), manifest_name)
        with suppress(KeyError, TypeError, ValueError):
            stored_stamp, fields = self._known[parent][name]
            if stored_stamp == stamp:
                return TaskSummary(*fields)
        task = try_load(folder)
        outline = TaskSummary.of(task) if task else TaskSummary(name)
        # Steps and the `benchflow` table can put the solution where no witness looks.
        if task and not task.steps and not task.benchflow and max(stamp) / 1e9 < time.time() - SETTLED_SEC:
            self._known[parent][name] = [stamp, outline]
            self._changed.add(parent)
        return outline

    def save(self) -> None:
        for parent in self._changed:
            if len(self._known[parent]) >= MIN_REMEMBERED:
                with suppress(OSError):
                    write_atomically(_file(parent), json.dumps(self._known[parent]).encode())
        self._known.clear()
        self._changed.clear()


def _file(parent: str) -> Path:
    return cache_dir("outlines") / f"{short_hash(f'{__version__} {TaskSummary._fields} {parent}', 24)}.json"


def _read(parent: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(known) if isinstance(known := json.loads(_file(parent).read_bytes()), dict) else {}
    return {}


def _stamp(folder: str, manifest_name: str) -> list[int]:
    """Change times, which unlike modification times no copy or checkout can carry over."""
    stamp = []
    for name in (f"/{manifest_name}", *_WITNESSES):
        try:
            stamp.append(os.stat(folder + name).st_ctime_ns)  # noqa: PTH116 - pathlib would double its cost
        except OSError:
            stamp.append(0)
    return stamp
