"""One reward from the rewards of a task's steps."""

from collections.abc import Sequence
from statistics import fmean

from pytest_benchflow.core.journal import Journal
from pytest_benchflow.rollout.grading import Grade
from pytest_benchflow.tasks.model import ResolvedStep, Task


def clears(stage: ResolvedStep, grade: Grade) -> bool:
    """Whether the run goes on after this step."""
    if stage.min_reward is None:
        return True
    bars = stage.min_reward if isinstance(stage.min_reward, dict) else {"reward": stage.min_reward}
    rewards = {**grade.rewards, "reward": grade.reward}
    return all(name in rewards and rewards[name] >= bar for name, bar in bars.items())


def combine(task: Task, grades: Sequence[Grade], journal: Journal) -> tuple[float, dict[str, float]]:
    """The reward and the named rewards. A step that was not reached earns nothing."""
    if len(task.resolved_steps) == 1:
        return grades[0].reward, grades[0].rewards
    names = dict.fromkeys(name for grade in grades for name in grade.rewards)
    earned = [{**grade.rewards, "reward": grade.reward} for grade in grades]
    missed = len(task.resolved_steps) - len(grades)
    if missed:
        last = task.resolved_steps[len(grades) - 1]
        journal.note(
            f"The run was aborted after step {last.name!r}, which was below its "
            f"min_reward. The {missed} of {len(task.resolved_steps)} steps that were not reached count as 0; "
            f"the mean of the others is {fmean(grade.reward for grade in grades):g}."
        )
    steps = earned + [{}] * missed
    counted = steps[-1:] if task.multi_step_reward_strategy == "final" else steps
    rewards = {name: fmean(step.get(name, 0) for step in counted) for name in ("reward", *names)}
    return rewards["reward"], rewards
