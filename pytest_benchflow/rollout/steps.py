"""A task's steps: the one that is under way, and one reward from the rewards of all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_benchflow.core.result import Isolation
from pytest_benchflow.core.reward_math import mean_reward, reaches
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.verifier_sandbox import VerifierSandbox
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.tasks.model import ResolvedStep


@dataclass(frozen=True)
class StepContext:
    """A step that is set up in a sandbox, ready for the agent. `phases.enter_step` makes it."""

    step: ResolvedStep
    sandbox: LiveSandbox
    #: The user that the agent runs as. None is the image's.
    user: str | None
    grader: Grader
    #: The same sandbox, with the record of how it was before the agent, which grading needs.
    verifier_sandbox: VerifierSandbox
    isolation: Isolation


def reaches_min_reward(step: ResolvedStep, rewards: Mapping[str, float]) -> bool:
    """Whether a step's rewards let the rollout go on to the next step."""
    if step.min_reward is None:
        return True
    minimums = step.min_reward if isinstance(step.min_reward, dict) else {"reward": step.min_reward}
    return all(name in rewards and reaches(rewards[name], minimum) for name, minimum in minimums.items())


def combine_rewards(
    context: RolloutContext, step_rewards: Sequence[dict[str, float]]
) -> tuple[float, dict[str, float]]:
    """The rollout's reward and named rewards, from those of the steps that were graded.

    A step that was not reached earns nothing.
    """
    steps = context.task.resolved_steps
    if len(steps) == 1:
        return step_rewards[0]["reward"], step_rewards[0]
    n_missed = len(steps) - len(step_rewards)
    if n_missed:
        context.journal.note(
            f"The run was aborted after step {steps[len(step_rewards) - 1].name!r}, which was below its "
            f"min_reward. The {n_missed} of {len(steps)} steps that were not reached count as 0; "
            f"the mean of the others is {mean_reward([rewards['reward'] for rewards in step_rewards]):g}."
        )
    counted = [*step_rewards, *({} for _ in range(n_missed))]
    if context.task.multi_step_reward_strategy == "final":
        counted = counted[-1:]
    names = ["reward", *(name for rewards in step_rewards for name in rewards)]
    combined = {name: mean_reward([rewards.get(name, 0) for rewards in counted]) for name in names}
    return combined["reward"], combined
