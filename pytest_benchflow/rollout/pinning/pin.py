"""Putting a rollout's work into its task as a stored solution."""

import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.redact import MARK, Redactor
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rewards.workspace.saved import list_briefly
from pytest_benchflow.rollout.pinning.script import write_work
from pytest_benchflow.rollout.pinning.work import StepWork, read_work, saved_workspace
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.solutions import FILES_DIR, REWARD_FILE, SOLUTIONS_DIR, STEPS_DIR
from pytest_benchflow.tasks.write import new_folder, put_file

#: Files that have git take the copies as they are, whatever the repository ignores or converts.
_GIT_FILES = {".gitignore": f"!**/{FILES_DIR}/**\n", ".gitattributes": f"**/{FILES_DIR}/** -text\n"}


@dataclass(frozen=True)
class Pinned:
    """A stored solution that was just written."""

    folder: Path
    n_changes: int
    #: Sentences on the work that it lacks, and on what it may lack.
    missing: list[str]
    doubts: list[str]


def pin_rollout(
    result: RolloutResult, task: Task, name: str, reward: float, whole: Sequence[str] = ()
) -> Pinned:
    """Write the rollout's work to the task's `solutions/NAME/`, which appears only once it is complete.

    The paths in `whole` are taken entire from the saved workspace.
    """
    folder = task.path / SOLUTIONS_DIR / name
    if not folder.resolve().is_relative_to(task.path.resolve()):
        raise ConfigError(f"{folder}: is behind a link out of the task. Put a folder in the link's place.")
    if folder.exists():
        raise ConfigError(f"{folder}: already exists. Remove it, or choose another --name.")
    redactor = Redactor()
    redactor.add_env(host_env())
    redactor.add_own_names(str(task.path))
    works = {
        step: _without_secrets(work, redactor) for step, work in _read_steps(result, task, whole).items()
    }
    who = "+".join(filter(None, (result.agent, result.model)))
    got = "no reward" if result.reward is None else f"reward {result.reward:g}"
    with new_folder(folder) as draft:
        put_file(draft, REWARD_FILE, f"{reward!r}".removesuffix(".0") + "\n")
        for step, work in works.items():
            comments = [f"The work of {who}, pinned from a rollout that got {got}.", *work.missing]
            write_work(draft / STEPS_DIR / step if step else draft, work, [*map(redactor.sentence, comments)])
        if any(draft.rglob(FILES_DIR)):
            for file, text in _GIT_FILES.items():
                put_file(draft, file, text)
    return Pinned(
        folder,
        sum(len(work.changes) for work in works.values()),
        list(dict.fromkeys(redactor.sentence(line) for work in works.values() for line in work.missing)),
        list(dict.fromkeys(redactor.sentence(line) for work in works.values() for line in work.doubts)),
    )


def _read_steps(result: RolloutResult, task: Task, whole: Sequence[str]) -> dict[str | None, StepWork]:
    """The work of each step. One that the rollout never reached has none, so that the oracle's is not run."""
    folder = result.rollout_dir
    if [record.name for record in result.steps] != [step.name for step in task.steps]:
        raise ConfigError(f"{task.manifest}: its steps are not those of {folder}. Give its --task.")
    if whole and not saved_workspace(folder):
        raise ConfigError(
            f"{folder}: its workspace was not saved, and --include takes from that. "
            "Run with --bench-save-workspace."
        )
    unreached = {record.name for record in result.steps[1:] if not record.reached}
    try:
        return {
            step.name: StepWork() if step.name in unreached else read_work(folder, step.name, whole)
            for step in task.resolved_steps
        }
    except (EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        raise ConfigError(f"{folder}: what it stored cannot be read ({error}). Copy it again.") from None


def _without_secrets(work: StepWork, redactor: Redactor) -> StepWork:
    """The work without this machine's secrets. The rollout has already taken out those that it knew."""
    changes = {
        redactor.name(path): replace(
            change, data=redactor.data(change.data), target=redactor.name(change.target)
        )
        for path, change in work.changes.items()
    }
    missing = list(work.missing)
    if marked := [
        path for path, each in changes.items() if MARK in path + each.target or MARK.encode() in each.data
    ]:
        missing.append(f"{MARK} stands for a secret in {list_briefly(marked)}. Put a made-up value there.")
    return replace(work, changes=changes, missing=missing)
