"""The order in which a job's rollouts start, so that parallel ones end together."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean, median

from pytest_benchflow.core import layout

#: Reading earlier jobs stops after this many results, newest job first.
MAX_REMEMBERED = 5000

Durations = Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class PlannedWork:
    """What ordering needs to know of a rollout."""

    task: str
    agent: str
    #: Equal for rollouts that wait on one build.
    image: str
    limit_sec: float


def past_durations(jobs_dir: Path) -> Durations:
    """Mean seconds of each task and agent, in the newest job that scored it. Damaged files are skipped."""
    newest: dict[tuple[str, str], str] = {}
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for job, file in islice(_result_files(jobs_dir), MAX_REMEMBERED):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            result = json.loads(file.read_bytes())
            key = (str(result["task"]), str(result["agent"]))
            took = float(result["timing"]["total"]) - float(result["timing"].get("build", 0))
            if result["reward"] is not None and took >= 0 and newest.setdefault(key, job) == job:
                seconds[key].append(took)
    return {key: fmean(values) for key, values in seconds.items()}


def _result_files(jobs_dir: Path) -> Iterator[tuple[str, Path]]:
    with suppress(OSError):
        for record in sorted(jobs_dir.glob(f"*/{layout.JOB}"), key=os.path.getmtime, reverse=True):
            yield from ((record.parent.name, file) for file in record.parent.glob(f"*/{layout.RESULT}"))


def estimate(works: Sequence[PlannedWork], past: Durations) -> list[float]:
    """Seconds for each: what it took before, or else the share of its limit that its agent tends to use."""
    used: dict[str, list[float]] = defaultdict(list)
    for work in works:
        if (work.task, work.agent) in past and work.limit_sec:
            used[work.agent].append(past[work.task, work.agent] / work.limit_sec)
    share = {agent: median(shares) for agent, shares in used.items()}
    return [past.get((work.task, work.agent), work.limit_sec * share.get(work.agent, 1)) for work in works]


class Backlog:
    """Hands out indices into `works`, longest first.

    A rollout whose image another is still building would only wait, so it is held back while others can run.
    """

    def __init__(self, works: Sequence[PlannedWork], past: Durations) -> None:
        seconds = estimate(works, past)
        known = {task for task, _ in past}
        self._works = works
        self._waiting = deque(sorted(range(len(works)), key=lambda index: -seconds[index]))
        self._built = {work.image for work in works if work.task in known}
        self._building: set[str] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    def take(self) -> int:
        free = (
            at for at, index in enumerate(self._waiting) if self._works[index].image not in self._building
        )
        position = next(free, 0)
        index = self._waiting[position]
        del self._waiting[position]
        if self._works[index].image not in self._built:
            self._building.add(self._works[index].image)
        return index

    def built(self, index: int) -> None:
        """The rollout has got past its build, or has ended."""
        self._built.add(self._works[index].image)
        self._building.discard(self._works[index].image)

    def put_back(self, index: int) -> None:
        self._waiting.appendleft(index)
