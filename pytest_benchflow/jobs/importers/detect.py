"""Telling whose rollout a folder holds."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import explain_invalid, read_text
from pytest_benchflow.core.job import Planned
from pytest_benchflow.core.result import MAX_RECORD_BYTES, RolloutResult
from pytest_benchflow.jobs.importers import benchflow, harbor
from pytest_benchflow.jobs.importers.record import CONTROLS
from pytest_benchflow.jobs.statistics import Arm, arm_of


def read_rollout(folder: Path) -> RolloutResult | None:
    """The rollout in `folder`, whichever runner wrote it. None for a job, a review or any other folder."""
    record = _read_object(folder / layout.RESULT)
    try:
        if "trial_name" in record:
            return harbor.read_trial(folder, record)
        if "rollout_name" in record and record.get("purpose", "task") == "task":
            return benchflow.read_rollout(folder, record, _read_object(folder / layout.CONFIG))
    except ValidationError as error:
        raise ConfigError(
            f"{folder / layout.RESULT}: is not a result as Harbor or BenchFlow write them "
            f"({explain_invalid(error).splitlines()[0]}). Restore it, or move its folder out of the job."
        ) from None
    return RolloutResult.read(folder) if "outcome" in record else None


def as_trials(results: Sequence[RolloutResult]) -> list[RolloutResult]:
    """Number other runners' repeats as they began, without the faults that BenchFlow went on to retry."""
    trials: dict[tuple[str | None, Arm], list[RolloutResult]] = defaultdict(list)
    for result in sorted(results, key=lambda result: result.started_at):
        earlier = trials[result.task, arm_of(result)]
        if result.runner == "benchflow" and earlier and not earlier[-1].scored:
            result.attempt = earlier.pop().attempt + 1
        earlier.append(result)
        if result.runner in ("harbor", "benchflow"):
            result.trial = len(earlier)
    return sorted(
        (result for kept in trials.values() for result in kept), key=lambda result: result.rollout_dir
    )


def unfinished(job: Path, folders: Sequence[Path], results: Sequence[RolloutResult]) -> Iterator[Planned]:
    """The rollouts that were begun or promised, and left no result."""
    count, finished = len(results), {result.task for result in results}
    for folder in folders:
        config = {} if (folder / layout.RESULT).exists() else _read_object(folder / layout.CONFIG)
        # When BenchFlow resumes a job, it leaves the folder of the rollout that was cut short.
        cut_short = "task_path" in config and folder.name.rpartition("__")[0] not in finished
        if "trial_name" in config or (cut_short and config.get("purpose", "task") == "task"):
            agent, model = config.get("agent") or {}, config.get("model")
            if isinstance(table := agent, dict):
                agent, model = (
                    table.get("name") or table.get("import_path") or "oracle",
                    table.get("model_name"),
                )
            count += 1
            yield _planned(folder.name, str(agent), str(model) if model else None)
    # Harbor's job says how many trials it has, but not whose. With one agent that is no riddle.
    total, arms = (
        _read_object(job / layout.RESULT).get("n_total_trials"),
        {(r.agent, r.model) for r in results},
    )
    if isinstance(total, int) and len(arms) == 1:
        for number in range(count, min(total, count + 1_000_000)):
            yield _planned(f"not-started__{number + 1}", *next(iter(arms)))


def _planned(name: str, agent: str, model: str | None) -> Planned:
    control, task = agent in CONTROLS, name.rpartition("__")[0]
    return Planned(
        rollout=name,
        task=task,
        task_path=task,
        agent=agent,
        model=None if control else model,
        control=control,
    )


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        value = json.loads(read_text(path, limit=MAX_RECORD_BYTES))
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path}: is not valid JSON ({error}). Restore it, or move its folder out of the job."
        ) from None
    return value if isinstance(value, dict) else {}
