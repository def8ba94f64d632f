"""Comparing the state that a replay made with what is known of the one that the agent first left.

No reward enters the comparison.
"""

import re
from collections.abc import Collection
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.records import read_record
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rewards.workspace.changed_files import listed_name
from pytest_benchflow.rewards.workspace.changes import Changes, FileChange
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, under
from pytest_benchflow.rewards.workspace.saved import SavedWork, list_briefly
from pytest_benchflow.rewards.workspace.work_archive import read_index
from pytest_benchflow.rollout.path_kinds import is_by_product, may_be_from_package
from pytest_benchflow.rollout.regraded_result import UnfaithfulError
from pytest_benchflow.tasks.model import Task

#: A word with a digit in it may be a version, a time or a hash, which another run spells otherwise.
_VARYING_WORD = re.compile(r"[A-Za-z]*\d[A-Za-z\d]*")
#: An index serves newer packages by now, but an install that lacks more than this share has failed.
_MAX_SHARE_OF_PACKAGES_LOST = 0.2
#: From this one on, the kernel chooses the ports.
_FIRST_RANDOM_PORT = 32768


def compare_states(stored: RolloutResult, rebuilt: RolloutResult, task: Task) -> list[str]:
    """Raise where the replay has not done what the agent did, and return a phrase for each lesser difference.

    This blocks.
    """
    instruction = "\n".join(step.instruction for step in task.resolved_steps)
    differences: list[str] = []
    for step in task.resolved_steps:
        name = Path(layout.STEPS_DIR, step.name, layout.CHANGES) if step.name else Path(layout.CHANGES)
        files = [each.rollout_dir / name for each in (stored, rebuilt)]
        if all(file.is_file() for file in files):
            old, new = (read_record(file, Changes) for file in files)
            differences += _compare_workspaces(old, new, instruction)
    old_work, new_work = (saved_work(each.rollout_dir) for each in (stored, rebuilt))
    if old_work and new_work and old_work.step == new_work.step:
        if silent := [
            port for port in old_work.ports if port not in new_work.ports and port < _FIRST_RANDOM_PORT
        ]:
            raise _unfaithful(f"nothing listens on port {silent[0]}, as the agent's service did")
        old_paths = read_index(stored.rollout_dir / layout.WORK, old_work).paths
        new_paths = read_index(rebuilt.rollout_dir / layout.WORK, new_work).paths
        differences += _compare_paths(old_paths, new_paths, instruction)
    if _left_processes(stored) and not _left_processes(rebuilt) and not (old_work and old_work.ports):
        differences.append("the agent had left processes running, and the replay left none")
    if rebuilt.continued:
        differences += [sentence.rstrip(".") for sentence in rebuilt.continued.tolerated]
    return differences


def _compare_workspaces(old: Changes, new: Changes, instruction: str) -> list[str]:
    def work_in(changes: Changes) -> dict[str, FileChange]:
        paths = {f"{changes.workspace}/{each.path}": each for each in changes.files}
        return {path: each for path, each in paths.items() if not is_by_product(path, instruction)}

    before, after = work_in(old), work_in(new)
    if not (old.omitted or new.omitted):
        for change in ("added", "changed", "removed"):
            were, are = ([path for path in each if each[path].change == change] for each in (before, after))
            if lost := without_match(were, are):
                raise _unfaithful(f"the agent had {change} {list_briefly(lost)}, and the replay has not")
            if extra := without_match(are, were):
                raise _unfaithful(f"the replay has {change} {list_briefly(extra)}, and the agent had not")
    unlike = [path for path in before if after.get(path) != before[path]]
    return [f"the replay wrote {list_briefly(unlike)} otherwise"] if unlike else []


def _compare_paths(old: list[str], new: list[str], instruction: str) -> list[str]:
    """Compare the lists of all the files that were written, anywhere in the sandbox."""

    def lasts(path: str) -> bool:
        is_temporary = under(path, *TEMPORARY_FOLDERS, "/dev/shm") and path not in instruction
        return not (
            is_temporary or "/.git/" in path or "/.cache/" in path or is_by_product(path, instruction)
        )

    old = [path for path in old if lasts(path)]
    lost = without_match(old, new)
    own = [path for path in lost if not may_be_from_package(path) or path in instruction]
    n_installed = sum(map(may_be_from_package, old))
    names = listed_name(list_briefly(own or lost))
    if own or len(lost) > _MAX_SHARE_OF_PACKAGES_LOST * n_installed:
        raise _unfaithful(f"the agent had written {names}, and the replay has not")
    return [f"the replay's packages lack {names}"] if lost else []


def without_match(paths: Collection[str], others: Collection[str]) -> list[str]:
    """The paths for which `others` has none that is alike, but for words that vary from run to run."""
    unmatched: dict[str, int] = {}
    for path in set(others).difference(paths):
        shape = _VARYING_WORD.sub("0", path)
        unmatched[shape] = unmatched.get(shape, 0) + 1
    left = []
    for path in sorted(set(paths).difference(others)):
        shape = _VARYING_WORD.sub("0", path)
        unmatched[shape] = unmatched.get(shape, 0) - 1
        if unmatched[shape] < 0:
            left.append(path)
    return left


def saved_work(folder: Path) -> SavedWork | None:
    """The record of the archive of changes in a rollout's folder, if it has one."""
    has_both = (folder / layout.WORK).is_file() and (folder / layout.WORK_RECORD).is_file()
    return read_record(folder / layout.WORK_RECORD, SavedWork) if has_both else None


def _left_processes(result: RolloutResult) -> bool:
    return any((each.defence, each.action) == ("stop_processes", "kept") for each in result.findings)


def _unfaithful(difference: str) -> UnfaithfulError:
    return UnfaithfulError(f"Its replay made another state: {difference}. Run the rollout again.")
