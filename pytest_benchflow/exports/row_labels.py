"""The fields that label a rollout's training rows, among them its group and its advantage in that group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.core.reward_math import advantages
from pytest_benchflow.exports.chats import Json
from pytest_benchflow.jobs.statistics import split_by_arm, split_by_task

_POOLED_JOBS = (
    "Some groups have rollouts of several jobs, which name the same agent, model and policy step, or none. "
    "If the model's weights differed between those jobs, pass --per-job (per_job=True)."
)


def labelled_rollouts(
    results: Sequence[RolloutResult], *, per_job: bool, notes: list[str]
) -> Iterator[tuple[RolloutResult, Json]]:
    """Each rollout, with the fields that label all of its rows. A group's rollouts come together.

    `notes` gains a warning where a group may hold several policies.
    """
    # A column has one type, so beside a named version each step is text.
    steps_are_text = any(isinstance(result.policy_step, str) for result in results)
    for task, group_id, group in _groups(results, per_job):
        step = group[0].policy_step
        jobs = {_job_of(result) for result in group if result.scored and not result.control}
        if len(jobs) > 1 and _POOLED_JOBS not in notes:
            notes.append(_POOLED_JOBS)
        for result, advantage in zip(group, advantages([each.reward for each in group]), strict=True):
            labels = {
                "task_name": task,
                "agent": result.agent,
                "model": result.model,
                "policy_step": str(step) if steps_are_text and step is not None else step,
                "reward": result.reward,
                "rollout": result.rollout_dir.name,
                "group_id": group_id,
                "advantage": advantage,
                "suspicious": result.suspicious,
            }
            yield result, labels


def _groups(
    results: Sequence[RolloutResult], per_job: bool
) -> Iterator[tuple[str, str, list[RolloutResult]]]:
    """Each group, after its task and its id. A group is one arm's trials of one task at one policy step."""
    job_labels = _job_labels(results) if per_job else {}
    for task, same_task in split_by_task(results).items():
        groups: dict[str, list[RolloutResult]] = defaultdict(list)
        for arm, same_arm in split_by_arm(same_task).items():
            for result in same_arm:
                parts = [task, arm.label]
                if result.policy_step is not None:
                    parts.append(f"step {result.policy_step}")
                if per_job:
                    parts.append(job_labels[_job_of(result)])
                groups["::".join(parts)].append(result)
        yield from ((task, group_id, group) for group_id, group in groups.items())


def _job_labels(results: Sequence[RolloutResult]) -> dict[Path, str]:
    """Each job's name, or its whole path where two jobs have one name."""
    jobs = {_job_of(result) for result in results}
    names_differ = len({job.name for job in jobs}) == len(jobs)
    return {job: job.name if names_differ else str(job) for job in jobs}


def _job_of(result: RolloutResult) -> Path:
    return result.rollout_dir.resolve().parent
