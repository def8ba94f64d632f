"""Keeping stored solutions out of an image that is built from `--bench-context-root`."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from pytest_benchflow.core.dockerfile import read_instructions
from pytest_benchflow.core.dockerignore import IgnoreRules
from pytest_benchflow.core.errors import BuildError, TaskError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.tasks.context import find_source, sources_of
from pytest_benchflow.tasks.solutions import SOLUTIONS_DIR, is_stored_solution_path


def without_stored_solutions(root: Path, dockerfile: Path, copy: Path, jobs_dir: Path) -> Path:
    """The folder to build from: `root`, or if the build would take any task's stored solutions, `copy`.

    That is then made, without them and without `jobs_dir`, which holds their work and keeps changing. Its
    files are hard links where the file system allows.
    """
    given, root = root, root.resolve()
    ours = (copy.resolve(), jobs_dir.resolve())
    rules = IgnoreRules.of(root, dockerfile)

    def is_unseen(path: Path) -> bool:
        name = path.relative_to(root).as_posix()
        return not rules.has_exceptions and name != ".dockerignore" and rules.ignores(name)

    def leave_out(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [
            path.name
            for path in paths
            if path in ours or is_unseen(path) or _is_special(path) or is_stored_solution_path(path)
        ]

    def reaches_one(source: Path) -> bool:
        if not source.is_relative_to(root) or (source != root and is_unseen(source)):
            return False
        if any(map(is_stored_solution_path, (source, *source.parents))):
            return True
        for folder, subfolders, _ in os.walk(source):
            subfolders[:] = [name for name in subfolders if not is_unseen(Path(folder, name))]
            candidates = subfolders if Path(folder).name == SOLUTIONS_DIR else ()
            if any(is_stored_solution_path(Path(folder, name)) for name in candidates):
                return True
        return False

    if not any(map(reaches_one, _sources(root, dockerfile))):
        return given
    try:
        shutil.copytree(root, copy, symlinks=True, ignore=leave_out, copy_function=_link_or_copy)
    except OSError as error:
        raise BuildError(
            f"{root}: cannot be copied without the tasks' stored solutions ({error!s:.300}). "
            f"Mend that, or list **/{SOLUTIONS_DIR} in its .dockerignore."
        ) from None
    return copy


def _sources(root: Path, dockerfile: Path) -> Iterator[Path]:
    for instruction in read_instructions(read_text(dockerfile, TaskError)):
        for source in sources_of(instruction):
            yield from (Path(os.path.realpath(root / name)) for name in find_source(root, source))


def _is_special(path: Path) -> bool:
    return not (path.is_symlink() or path.is_dir() or path.is_file())


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
