"""The lines that say where one score mixes versions of a file or of the model's weights."""

from collections import defaultdict
from collections.abc import Iterable

from pytest_benchflow.core.identity import IMAGE_PREFIX, TASK_PREFIX
from pytest_benchflow.core.names import abridged_list
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.statistics import split_by_arm

#: The inputs that are the same for all of an arm's tasks, unless a hook chooses them for each.
_SAME_FOR_ALL_TASKS = ("skill ", "agent_version")


def mixed_input_lines(results: Iterable[RolloutResult]) -> list[str]:
    """A line for each arm whose scored rollouts met several versions of a skill, agent, task or policy."""
    lines = []
    for arm, arm_results in split_by_arm(results).items():
        versions: dict[tuple[str, str], set[object]] = defaultdict(set)
        for result in arm_results:
            identity = result.identity if result.scored else None
            for name, value in (identity.agent | identity.grading).items() if identity else ():
                if name.startswith((TASK_PREFIX, IMAGE_PREFIX)):
                    versions[f"{name} of {result.task}", result.task_path or ""].add(str(value))
                elif name == "agent" or name.startswith(_SAME_FOR_ALL_TASKS):
                    versions[name, ""].add(str(value))
        if mixed := sorted(name for (name, _), values in versions.items() if len(values) > 1):
            lines.append(
                f"The score of {arm.label} mixes versions of {abridged_list(mixed)}. "
                "For a score of the present ones, start a job with --bench-reuse."
            )
        if len(steps := {result.policy_step for result in arm_results if result.scored}) > 1:
            lines.append(f"The score of {arm.label} pools {len(steps)} policy steps.")
    return lines
