"""Choosing among a job's tasks: by a list of names, by what changed in git, and by shard."""

import os
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text, write_atomically
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.config import EvaluationConfig


def select_tasks(folders: Sequence[Path], config: EvaluationConfig) -> list[Path]:
    """The task folders that the config selects, in their given order.

    It filters by `include_tasks` and `exclude_tasks`, then by `select`, then by `changed`, and last by
    `shard`.
    """
    chosen = list(folders)
    if config.include_tasks or config.exclude_tasks:
        chosen = _filter_by_name(chosen, config.include_tasks, config.exclude_tasks)
    if config.select:
        chosen = filter_by_list_file(chosen, config.select)
    if config.changed is not None:
        chosen = _filter_by_git_changes(chosen, config.changed, config.context_root)
    if config.shard is not None:
        chosen = _filter_by_shard(chosen, config.shard)
    return chosen


def parse_shard(text: str) -> tuple[int, int]:
    """Parse a shard such as `2/8` into its number, which starts at 1, and the count of shards."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ConfigError(f"--bench-shard: {text!r} is not a shard. Write 2/8 for the second of eight.")
    return int(match[1]), int(match[2])


def _filter_by_shard(folders: Sequence[Path], text: str) -> list[Path]:
    """The tasks that belong to the shard `text`.

    A shard gets whole tasks, so that each image is built on one machine. They are shared out in the order of
    their names rather than their paths, since each machine may have its checkout in another place.
    """
    number, count = parse_shard(text)
    by_name = sorted(set(folders), key=lambda folder: folder.absolute().parts[::-1])
    in_shard = set(by_name[number - 1 :: count])
    return [folder for folder in folders if folder in in_shard]


def _filter_by_name(
    folders: Sequence[Path], include: Collection[str], exclude: Collection[str]
) -> list[Path]:
    wanted = set(include or (folder.absolute().name for folder in folders)) - set(exclude)
    chosen = [folder for folder in folders if folder.absolute().name in wanted]
    if folders and not chosen:
        raise ConfigError(
            f"include_tasks and exclude_tasks leave none of these {len(folders)} tasks. Check the names."
        )
    return chosen


def filter_by_list_file(folders: Sequence[Path], file: Path) -> list[Path]:
    """The folders whose name, or the end of whose path, is a line of `file`."""
    lines = (line.strip() for line in read_text(file).split("\n"))
    names = {PurePosixPath(line).parts for line in lines if line and not line.startswith("#")}
    chosen = [folder for folder in folders if not names.isdisjoint(_path_endings(folder))]
    if folders and not chosen:
        raise ConfigError(
            f"{file}: names none of these {len(folders)} tasks. Write one task folder's name a line."
        )
    return chosen


def write_sound_list(file: Path, results: Iterable[RolloutResult], unfinished: Iterable[Path] = ()) -> int:
    """Write the names of the sound tasks to `file`, in the form that `select` reads, and return how many.

    A task is sound if its oracle passed, its `nop` failed and its other controls ended as expected. The tasks
    in `unfinished` are left out.
    """
    controls: dict[Path, list[RolloutResult]] = defaultdict(list)
    for result in results:
        if result.control and result.task_path:
            controls[Path(result.task_path)].append(result)
    unfinished_tasks = set(unfinished)
    all_tasks = {*controls, *unfinished_tasks}
    ending_counts = Counter(ending for folder in all_tasks for ending in _path_endings(folder))
    names = []
    for folder, control_results in controls.items():
        if folder not in unfinished_tasks and _is_sound(control_results):
            shortest_unique = next(ending for ending in _path_endings(folder) if ending_counts[ending] == 1)
            # A whole path begins with the part "/", which joining would double.
            names.append("/".join(shortest_unique).replace("//", "/"))
    names.sort()
    # Without "./", such a name would be read back as a comment, or lose its space.
    text = "".join(f"./{name}\n" if name.startswith(("#", " ")) else f"{name}\n" for name in names)
    try:
        write_atomically(file, text.encode("utf-8", "replace"))
    except OSError as error:
        raise ConfigError(f"{file}: cannot be written ({error.strerror}). Give another path.") from None
    return len(names)


def _is_sound(control_results: Sequence[RolloutResult]) -> bool:
    both_ran = {"oracle", "nop"} <= {result.agent for result in control_results}
    return both_ran and all(result.as_expected or result.survived for result in control_results)


def _path_endings(folder: Path) -> list[tuple[str, ...]]:
    """The last part of the folder's path, its last two parts, and so on up to the whole path."""
    parts = folder.absolute().parts
    return [parts[-length:] for length in range(1, len(parts) + 1)]


def _filter_by_git_changes(folders: Sequence[Path], ref: str, context_root: Path | None = None) -> list[Path]:
    """The tasks with a file that differs from where this branch left `ref`, committed or not."""
    resolved = {folder: folder.resolve() for folder in folders}
    tasks = set(resolved.values())
    files = [file for root in sorted(_repositories(tasks)) for file in _changed_files(root, ref)]
    if context_root:
        # Any task's build may copy from the shared context.
        shared = context_root.resolve()
        if any(shared in file.parents and tasks.isdisjoint(file.parents) for file in files):
            return list(folders)
    changed_folders = {parent for file in files for parent in file.parents}
    return [folder for folder in folders if resolved[folder] in changed_folders]


def _repositories(tasks: Collection[Path]) -> set[Path]:
    """The roots of the nearest git repository around each task."""
    places = {place for task in tasks for place in (task, *task.parents)}
    roots = {place for place in places if (place / ".git").exists()}
    nearest = set()
    for task in sorted(tasks):
        root = next((place for place in (task, *task.parents) if place in roots), None)
        if root is None:
            raise ConfigError(
                f"--bench-changed: {task} is in no git repository. Drop the option, or commit it."
            )
        nearest.add(root)
    return nearest


def _changed_files(root: Path, ref: str) -> list[Path]:
    """The files that differ from where this branch left `ref`.

    They include the untracked files that git does not ignore.
    """
    commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    try:
        base = _git(root, "merge-base", commit, "HEAD").strip()
    except ConfigError:
        # A shallow clone may hold both ends and nothing between them.
        base = commit
    names = _git(root, "diff", "--name-only", "--no-renames", "-z", base, "--")
    names += _git(root, "ls-files", "--others", "--exclude-standard", "-z")
    return [root / name for name in names.split("\0") if name]


def _git(root: Path, *arguments: str) -> str:
    """Run git in `root`, and return what it printed."""
    # Workers ask at the same moment, and must not fight over the index.
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    try:
        process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    except OSError as error:
        raise ConfigError(f"--bench-changed: git cannot be run ({error.strerror}). Install it.") from None
    if process.returncode:
        raise ConfigError(
            f"--bench-changed: `git {' '.join(arguments)}` failed in {root} "
            f"({process.stderr.decode(errors='replace').strip()}). "
            "Check the ref's name; in a shallow clone, fetch it first."
        )
    return os.fsdecode(process.stdout)
