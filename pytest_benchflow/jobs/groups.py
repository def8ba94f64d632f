"""Collecting rollouts for a trainer: a group of them for each task, yielded as each group finishes."""

import warnings
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from pytest_benchflow.core import reward_math
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.core.token_sequences import TokenSequence
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.evaluation import Evaluation


@dataclass(frozen=True)
class RolloutGroup:
    """One policy's rollouts of one task. Each list has an entry for each rollout, in the order of trials."""

    task: str
    #: The training step or version of the model's weights, where the caller named one.
    policy_step: int | str | None
    results: list[RolloutResult] = field(repr=False)

    @property
    def rewards(self) -> list[float | None]:
        """The rewards, with None and never 0 for a rollout that met a fault."""
        return [result.reward for result in self.results]

    @property
    def mask(self) -> list[bool]:
        """True for each rollout that has a reward, and so can be trained on."""
        return [result.scored for result in self.results]

    @property
    def advantages(self) -> list[float | None]:
        """Each reward less the mean of the group's rewards, with None for a rollout that met a fault."""
        return reward_math.advantages(self.rewards)

    @property
    def suspicious(self) -> list[bool]:
        """True for each cheat, whose reward is 0, and for each pass that is marked for review."""
        return [result.suspicious for result in self.results]

    def token_sequences(self) -> list[list[TokenSequence]]:
        """Each rollout's token sequences. A rollout that met a fault has none."""
        return [result.token_sequences() if result.scored else [] for result in self.results]


async def rollout_groups(
    tasks: str | PathLike[str] | Iterable[str | PathLike[str]] = (), *, group_size: int = 8, **settings: Any
) -> AsyncGenerator[RolloutGroup, None]:
    """Run `group_size` rollouts of each task as one job, and yield each task's group as soon as it is whole.

    `tasks` are tasks or folders of them. `settings` are the fields of `EvaluationConfig`, such as `agent`,
    `model`, `base_url`, `token_ids`, `policy_step` and `concurrency`. Closing the iterator stops the rest.
    """
    if "trials" in settings:
        raise ConfigError("trials: a group has `group_size` rollouts. Give that in its place.")
    if isinstance(group_size, bool) or not isinstance(group_size, int) or group_size < 1:
        raise ConfigError(f"group_size: should be a whole number of at least 1 (got {group_size!r}).")
    paths = [tasks] if isinstance(tasks, str | PathLike) else list(tasks)
    if len({Path(path).absolute() for path in paths}) < len(paths):
        warnings.warn("A task that is listed twice gives one group. Draw without replacement.", stacklevel=1)
    evaluation = Evaluation(config=EvaluationConfig(tasks=paths, trials=group_size, **settings))

    group_of: dict[str, object] = {}
    sizes: Counter[object] = Counter()
    unfinished: dict[object, list[RolloutResult]] = defaultdict(list)
    async with aclosing(evaluation.stream()) as results:
        async for result in results:
            if not group_of:
                group_of = _planned_groups(result.rollout_dir.parent)
                sizes.update(group_of.values())
            key = group_of[result.rollout_dir.name]
            unfinished[key].append(result)
            if len(unfinished[key]) == sizes[key]:
                yield _finished_group(unfinished.pop(key))
    # A resumed job may have planned more than this call ran.
    for rest in unfinished.values():
        yield _finished_group(rest)


def _planned_groups(job_dir: Path) -> dict[str, object]:
    """For each rollout's folder, a value that the trials of one task by one policy share."""
    return {
        each.rollout: (
            each.task_path,
            each.agent,
            each.model,
            each.variant,
            each.skill_mode,
            each.fingerprint,
        )
        for each in JobRecord.read(job_dir).planned
    }


def _finished_group(results: list[RolloutResult]) -> RolloutGroup:
    """The group of these rollouts. It warns where none has a reward, since a trainer would learn nothing."""
    first, *_ = results = sorted(results, key=lambda result: result.trial)
    group = RolloutGroup(first.task, first.policy_step, results)
    if not any(group.mask):
        warnings.warn(
            f"Every rollout of {first.task} met a fault, and is masked: {first.error}", stacklevel=1
        )
    return group
