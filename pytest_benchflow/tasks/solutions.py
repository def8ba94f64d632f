"""A task's stored solutions: wrong, partial or differently right work, with the reward that each should get.

Each is a folder `solutions/NAME/`. Loading a task never reads them, so a broken one harms only its own runs.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import file_error, read_text
from pytest_benchflow.tasks.detect import find_manifest
from pytest_benchflow.tasks.folder import TaskFolder
from pytest_benchflow.tasks.model import ResolvedStep, Task

SOLUTIONS_DIR = "solutions"
#: Holds the expected reward, and marks a folder as a stored solution.
REWARD_FILE = "reward.txt"
SCRIPT = "solve.sh"
#: Beside a `solve.sh`, the folder whose files reach the sandbox byte for byte.
FILES_DIR = "files"
STEPS_DIR = "steps"


@dataclass(frozen=True)
class StoredSolution:
    """One stored solution of a task."""

    folder: Path
    reward: float

    @classmethod
    def read(cls, task_path: Path, name: str) -> Self:
        """Read the solution of this name, or raise a `TaskError` that says what is wrong with it."""
        folder = TaskFolder(task_path).folder(f"{SOLUTIONS_DIR}/{name}")
        if folder is None:
            raise file_error(TaskError, task_path / SOLUTIONS_DIR / name, no_such_solution(task_path, name))
        file = folder.file(REWARD_FILE)
        if file is None:
            raise file_error(
                TaskError,
                folder.path / REWARD_FILE,
                "is missing. Write there the reward that this solution should get, such as 0.",
            )
        return cls(folder.path, _read_reward(file))

    def script_folders(self, task: Task) -> dict[str | None, Path]:
        """By the name of each step, the folder whose `solve.sh` does it. Raises where there is none."""
        own = TaskFolder(self.folder, task.path)
        steps = own.folder(STEPS_DIR) if task.steps else None
        names = [step.name for step in task.steps]
        for name in sorted(steps.entries) if steps else ():
            if steps and steps.folder(name) and not name.startswith("."):
                if name not in names:
                    problem = f"is no step of the task. Use one of: {', '.join(names)}."
                    raise file_error(TaskError, steps.path / name, problem)
                if not steps.file(f"{name}/{SCRIPT}"):
                    raise _no_script(steps.path / name)
        folders = {step.name: _script_folder(own, step) for step in task.resolved_steps}
        if not any(folder.is_relative_to(self.folder) for folder in folders.values()):
            raise _no_script(self.folder)
        return folders


def _script_folder(own: TaskFolder, step: ResolvedStep) -> Path:
    """The step's own folder in a stored solution, or else that solution's, or else the oracle's."""
    of_step = f"{STEPS_DIR}/{step.name}"
    if step.name and own.file(f"{of_step}/{SCRIPT}"):
        return own.path / of_step
    if own.file(SCRIPT):
        return own.path
    if step.solution_dir is None:
        raise _no_script(own.path / of_step if step.name else own.path)
    return step.solution_dir


def _no_script(folder: Path) -> Exception:
    return file_error(TaskError, folder / SCRIPT, "is missing. Add the script that does the work.")


def _read_reward(file: Path) -> float:
    """The one number in a file, in which `#` starts a comment."""
    lines = enumerate(read_text(file, TaskError).split("\n"), 1)
    values = [(number, text) for number, line in lines if (text := line.partition("#")[0].strip())]
    remedy = "Write one number, such as 0 or 0.5, and put # before any comment."
    if not values:
        raise file_error(TaskError, file, f"holds no reward. {remedy}")
    line, text = values[-1]
    if len(values) > 1:
        raise file_error(TaskError, file, f"holds more than a reward. {remedy}", line)
    try:
        reward = float(text)
    except ValueError:
        reward = math.nan
    if not math.isfinite(reward):
        raise file_error(TaskError, file, f"{text[:50]!r} is not a reward. {remedy}", line)
    return reward


def solution_names(task_path: Path) -> list[str]:
    """The names of a task's stored solutions, sorted, with those that have a script and lack a reward."""
    return sorted(
        folder.name
        for folder in _visible_entries(task_path / SOLUTIONS_DIR)
        if any(os.path.lexists(folder / name) for name in (REWARD_FILE, SCRIPT, STEPS_DIR))
    )


def no_such_solution(task_path: Path, name: str) -> str:
    """The sentences for a name that none of the task's stored solutions has."""
    names = solution_names(task_path)
    return f"The task has no stored solution {name!r}. It has {', '.join(names) or 'none'}."


def has_reward(folder: Path) -> bool:
    """Whether a folder in `solutions/` is marked as a stored solution. Any other is the task's own."""
    return os.path.lexists(folder / REWARD_FILE)


def is_stored_solution_path(path: Path) -> bool:
    """Whether `path` is some task's stored solution, or a task's `solutions/` that holds nothing else."""
    if path.parent.name == SOLUTIONS_DIR and has_reward(path) and find_manifest(path.parent.parent):
        return True
    if path.name == SOLUTIONS_DIR and path.is_dir() and find_manifest(path.parent):
        return all(has_reward(entry) or entry.name == "README.md" for entry in _visible_entries(path))
    return False


def _visible_entries(folder: Path) -> Iterator[Path]:
    try:
        return (entry for entry in list(folder.iterdir()) if not entry.name.startswith("."))
    except OSError:
        return iter(())
