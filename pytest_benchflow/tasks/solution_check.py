"""The rule of `check` for a task's stored solutions."""

from collections.abc import Iterator

from pytest_benchflow.core.files import TaskFileError, clean_script
from pytest_benchflow.tasks.check import check_bash_syntax
from pytest_benchflow.tasks.folder import links_out
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.problems import Level, TaskProblem
from pytest_benchflow.tasks.solutions import (
    REWARD_FILE,
    SCRIPT,
    SOLUTIONS_DIR,
    StoredSolution,
    has_reward,
    solution_names,
)


def check_stored_solutions(task: Task) -> Iterator[TaskProblem]:
    """Find what would keep each stored solution from running, or would show it to an agent."""
    parent = task.path / SOLUTIONS_DIR
    for name in solution_names(task.path):
        if not name.isprintable():
            yield TaskProblem("error", parent / name, None, "has a name that cannot be printed. Rename it.")
        try:
            yield from _check_solution(task, StoredSolution.read(task.path, name))
        except TaskFileError as error:
            # Without a reward, the folder may be something of the task's own.
            level: Level = "error" if has_reward(parent / name) else "note"
            yield from (TaskProblem(level, each.path, each.line, each.message) for each in error.problems)
    for script in parent.glob("*.sh"):
        problem = f"is never run. Move it to {SOLUTIONS_DIR}/NAME/{SCRIPT}, and add a {REWARD_FILE} there."
        yield TaskProblem("note", script, None, problem)


def _check_solution(task: Task, solution: StoredSolution) -> Iterator[TaskProblem]:
    for folder in dict.fromkeys(solution.script_folders(task).values()):
        if folder.is_relative_to(solution.folder):
            yield from check_bash_syntax(folder / SCRIPT, clean_script((folder / SCRIPT).read_bytes()))
            for link in links_out(folder):
                problem = f"is a link out of {folder.name}/, and is not uploaded. Put a copy in its place."
                yield TaskProblem("error", link, None, problem)
    for step in task.resolved_steps:
        for folder in filter(None, (task.context_dir, *step.tests_dirs, step.solution_dir, step.workdir_dir)):
            own, shared = solution.folder.resolve(), folder.resolve()
            if own.is_relative_to(shared) or shared.is_relative_to(own):
                problem = f"overlaps {folder.name}/, which other rollouts get. Keep the two folders apart."
                yield TaskProblem("error", solution.folder, None, problem)
