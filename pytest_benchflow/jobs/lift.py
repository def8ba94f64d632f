"""Lift, which is what skills add.

Each arm that had skills is compared by task with the same arm without them.
"""

from collections.abc import Iterable, Iterator

from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.compare import MIN_TASKS_FOR_SIGNIFICANCE, Difference, paired_difference
from pytest_benchflow.jobs.statistics import split_by_arm
from pytest_benchflow.jobs.tables import printable


def lift_lines(results: Iterable[RolloutResult]) -> list[str]:
    """Lines that give the lift of each arm with skills. There are none unless the job also ran it without."""
    arms = split_by_arm(result for result in results if result.skill_mode)
    lines = []
    for arm, with_skills in arms.items():
        without_skills = arms.get(arm.model_copy(update={"skill_mode": "without"}))
        if without_skills and arm.skill_mode != "without":
            lines += [f"Lift of {arm.label} {finding}" for finding in _findings(without_skills, with_skills)]
    return [printable(line) for line in lines]


def _findings(without_skills: list[RolloutResult], with_skills: list[RolloutResult]) -> Iterator[str]:
    score = paired_difference(without_skills, with_skills)
    reward = paired_difference(without_skills, with_skills, "reward")
    if score is None:
        yield "is unknown: no task was scored in both arms"
        return
    yield f"in score: {_describe_lift(score, '.1%')}"
    if reward and (reward.a, reward.b) != (score.a, score.b):
        yield f"in reward: {_describe_lift(reward, '.3f')}"


def _describe_lift(lift: Difference, spec: str) -> str:
    """The lift in words, with its numbers in the format `spec`."""
    low, high = lift.interval
    if lift.significant:
        verdict = "more than noise"
    elif lift.tasks < MIN_TASKS_FOR_SIGNIFICANCE:
        verdict = "too few to tell"
    else:
        verdict = "within noise"
    noun = "tasks" if lift.tasks > 1 else "task"
    return (
        f"{lift.difference:+{spec}} (95% CI {low:+{spec}} to {high:+{spec}}), from {lift.a:{spec}} to "
        f"{lift.b:{spec}} on {lift.tasks} {noun}: {verdict}"
    )
