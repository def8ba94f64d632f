"""The part of the `check` command that finds mistakes in a task's scoring before an agent is run."""

from collections.abc import Iterator

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.files import ConfigFileError, TaskFileError
from pytest_benchflow.rewards.rubrics.rubric_file import load_rubric_toml
from pytest_benchflow.rewards.verifier.aggregate import read_policy
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.problems import TaskProblem


def check_scoring(task: Task) -> Iterator[TaskProblem]:
    """Yield a problem for a bad aggregate policy, and raise `TaskError` for a judge's bad rubric file."""
    try:
        read_policy(task.aggregate_policy)
    except VerifierError as error:
        yield TaskProblem("error", task.manifest, None, str(error))
    if task.strategy and task.strategy.type == "llm-judge" and task.strategy.rubric:
        try:
            load_rubric_toml(task.strategy.rubric)
        except ConfigFileError as error:
            raise TaskFileError(str(error), error.problems) from None
