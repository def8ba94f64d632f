"""What collection needs of a task, cached between runs. A rollout always loads the task anew."""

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

#: A folder with fewer tasks than this loads faster than it is worth caching.
MIN_TASKS_TO_CACHE = 50
#: A file this young could change again without its timestamp showing it.
MIN_AGE_SEC = 2
#: What an agent without a time limit is taken to be allowed, for ordering.
UNLIMITED_SEC = 3600

_MARKER_PREFIXES = {"tags": "tag", "category": "category", "difficulty": "difficulty"}
#: Beside the manifest, the folders that a summary depends on, as suffixes of the task's path.
#: A folder's timestamp shows what came into it or left.
_WATCHED_FOLDERS = ("", "/solution", "/oracle")


class TaskSummary(NamedTuple):
    """The few facts about a task that are needed to collect, mark and order its items.

    The names of the fields are part of the cache's key.
    """

    name: str
    #: Whether every step has a solution.
    solved: bool = True
    markers: tuple[str, ...] = ()
    #: The prebuilt image that the task names.
    prebuilt: str | None = None
    #: Time limits, summed over the steps.
    agent_sec: float = 0
    verifier_sec: float = 0
    memory_mb: int = 0
    warnings: tuple[str, ...] = ()
    #: Whether it names its own agents, which `--agent roles` runs.
    pins_roles: bool = False

    @classmethod
    def from_task(cls, task: Task) -> Self:
        """Summarise a loaded task."""
        steps = task.resolved_steps
        return cls(
            name=task.name,
            solved=all(step.solution_dir for step in steps),
            markers=marker_names(task.metadata),
            prebuilt=task.environment.docker_image,
            agent_sec=sum(step.agent.timeout_sec or UNLIMITED_SEC for step in steps),
            verifier_sec=sum(step.verifier.timeout_sec for step in steps),
            memory_mb=task.environment.memory_mb or 0,
            warnings=tuple(task.warnings),
            pins_roles=bool(task.roles or task.scenes),
        )


def marker_names(metadata: dict[str, Any]) -> tuple[str, ...]:
    """Return a task's markers: `tag_X`, `category_X` and `difficulty_X`.

    They are in lower case, with `_` for what `-m` cannot spell.
    """
    names = []
    for key, prefix in _MARKER_PREFIXES.items():
        values = metadata.get(key)
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str | int | float) and str(value).strip():
                word = str(value).strip().lower().replace("+", "p").replace("#", "sharp")
                names.append(prefix + "_" + re.sub(r"\W+", "_", word))
    return tuple(dict.fromkeys(names))


def try_load(folder: Path) -> Task | None:
    """Return the task, or None if it does not load. It is still collected, and each item reports why."""
    try:
        return load_task(folder)
    except TaskError:
        return None


class TaskSummaryCache:
    """A cache of the summaries from earlier runs, with one file for each folder of tasks.

    Where a file cannot be read or written, the tasks are just loaded.
    """

    def __init__(self) -> None:
        #: By folder of tasks, then by task's folder name: its change times and its summary.
        self._known: dict[str, dict[str, Any]] = {}
        self._changed: set[str] = set()

    def get(self, folder: Path, manifest_name: str) -> TaskSummary:
        """Return the task's summary: from the cache if its files are unchanged, or else by loading it."""
        parent, name = os.path.split(folder)
        if parent not in self._known:
            self._known[parent] = _read_cache(parent)
        times = _change_times(str(folder), manifest_name)
        with suppress(KeyError, TypeError, ValueError):
            stored_times, fields = self._known[parent][name]
            if stored_times == times:
                return TaskSummary(*fields)
        task = try_load(folder)
        if task is None:
            return TaskSummary(name)
        summary = TaskSummary.from_task(task)
        # Steps and the `benchflow` table can put the solution in a folder that is not watched.
        solution_is_watched = not task.steps and not task.benchflow
        last_change_sec = max(times) / 1e9
        if solution_is_watched and last_change_sec < time.time() - MIN_AGE_SEC:
            self._known[parent][name] = [times, summary]
            self._changed.add(parent)
        return summary

    def save(self) -> None:
        """Write the cache files that have changed, and free the memory."""
        for parent in self._changed:
            if len(self._known[parent]) >= MIN_TASKS_TO_CACHE:
                with suppress(OSError):
                    write_atomically(_cache_file(parent), json.dumps(self._known[parent]).encode())
        self._known.clear()
        self._changed.clear()


def _cache_file(parent: str) -> Path:
    key = short_hash(f"{__version__} {TaskSummary._fields} {parent}", 24)
    return cache_dir("task-summaries") / f"{key}.json"


def _read_cache(parent: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        known = json.loads(_cache_file(parent).read_bytes())
        if isinstance(known, dict):
            return known
    return {}


def _change_times(folder: str, manifest_name: str) -> list[int]:
    """Return the change times of the manifest and the watched folders, with 0 for one that is missing.

    Unlike modification times, no copy or checkout can carry these over.
    """
    times = []
    for name in (f"/{manifest_name}", *_WATCHED_FOLDERS):
        try:
            times.append(os.stat(folder + name).st_ctime_ns)  # noqa: PTH116 - pathlib would double its cost
        except OSError:
            times.append(0)
    return times
