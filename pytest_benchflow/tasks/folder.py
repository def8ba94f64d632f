"""Reading a task's folder. Links out of the task are refused, since they would expose the host."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import file_error, read_text
from pytest_benchflow.tasks.detect import find_manifest


def may_link(task: Path, target: Path) -> bool:
    """Whether a link in `task` may lead to the real path `target`.

    It may lead to the task's own files, or to those of a task beside it that are not hidden.
    """
    task_folder = Path(os.path.realpath(task))
    if target.is_relative_to(task_folder):
        return True
    if not target.is_relative_to(task_folder.parent):
        return False
    parts = target.relative_to(task_folder.parent).parts
    if not parts or any(part.startswith(".") for part in parts):
        return False
    return find_manifest(task_folder.parent / parts[0]) is not None


def links_out(folder: Path, ignores: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """The links that lead out of `folder`. An upload refuses them, as they would break in the sandbox."""
    real_folder = os.path.realpath(folder)
    for link in filter(Path.is_symlink, folder.rglob("*")):
        if not Path(os.path.realpath(link)).is_relative_to(real_folder) and not ignores(link):
            yield link


class TaskFolder:
    """A task's folder, or a folder inside it, whose look-ups refuse broken links and links to the host.

    `root` is the task's folder. The entries are listed once, so that most look-ups need no system call.
    """

    def __init__(self, path: Path, root: Path | None = None) -> None:
        self.path = path
        self.root = root or path
        try:
            with os.scandir(path) as entries:
                self.entries = {entry.name: entry for entry in entries}
        except OSError as error:
            raise file_error(
                TaskError, path, f"cannot be read ({error.strerror}). Check its permissions."
            ) from None

    def file(self, name: str) -> Path | None:
        """The regular file at this relative path, or None."""
        parent, _, last = name.rpartition("/")
        if parent:
            folder = self.folder(parent)
            return folder.file(last) if folder else None
        entry = self._checked_entry(name)
        return self.path / name if entry and entry.is_file() else None

    def folder(self, name: str) -> "TaskFolder | None":
        """The folder at this relative path, or None."""
        first, _, rest = name.partition("/")
        if first in ("", "."):
            return self.folder(rest) if rest else self
        entry = self._checked_entry(first)
        if not (entry and entry.is_dir()):
            return None
        child = TaskFolder(self.path / first, self.root)
        return child.folder(rest) if rest else child

    def text(self, name: str) -> str | None:
        """The text of the file at this relative path, or None."""
        path = self.file(name)
        return read_text(path, TaskError) if path else None

    def _checked_entry(self, name: str) -> os.DirEntry[str] | None:
        entry = self.entries.get(name)
        if entry and entry.is_symlink():
            target = Path(os.path.realpath(entry.path))
            if not may_link(self.root, target):
                raise file_error(
                    TaskError,
                    self.path / name,
                    f"is a link to {target}, outside the task. Put a copy in its place.",
                )
            if not os.access(target, os.F_OK):
                raise file_error(
                    TaskError, self.path / name, "is a link that leads nowhere. Put the file in its place."
                )
        return entry
