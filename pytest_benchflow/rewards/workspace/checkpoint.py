"""Taking back what a verifier did to the workspace, so that the agent, or another attempt, can go on."""

import asyncio
import filecmp
import stat
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_benchflow.rewards.workspace.baseline import Workspace
from pytest_benchflow.rewards.workspace.changes import changed_paths
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.sandbox.records import Entry

_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")
#: How many levels of the temporary folders are compared.
_TEMPORARY_DEPTH = 3
_VERIFIER_CACHES = (".pytest_cache", "__pycache__")


@dataclass(frozen=True)
class Checkpoint:
    """A copy of the workspace from just before a verifier runs, to roll back to afterwards.

    Only what differs is written back, so running programs keep their working folders and open files. The
    temporary folders are listed but not copied, so there a roll-back only removes what is new.
    """

    workspace: Workspace
    archive: Path
    entries: dict[str, Entry]

    @classmethod
    async def take(cls, workspace: Workspace, archive: Path) -> Self:
        """Scan the workspace, and pack it into `archive` on the host."""
        entries = await _scan(workspace)
        await workspace.pack(archive)
        return cls(workspace, archive, entries)

    async def roll_back(self, tests_dirs: Sequence[Path], *, others_running: bool) -> list[str]:
        """Undo the changes made since the checkpoint, and return the paths that were left alone.

        `others_running` says that other programs ran meanwhile, so a change may be theirs. Then only
        removals, the verifier's caches and copies of the files in `tests_dirs` are undone.
        """
        sandbox = self.workspace.sandbox
        now = await _scan(self.workspace)
        left = []
        with await asyncio.to_thread(self._open) as tar:
            for path in changed_paths(self.entries, now):
                old, new = self.entries.get(path), now.get(path)
                if new and others_running and not await self._left_by_verifier(path, new, tests_dirs):
                    left.append(path)
                elif old is None:
                    await sandbox.remove(path)
                elif tar.contains(path):
                    await self._restore(tar, path, old)
        return left

    async def _left_by_verifier(self, path: str, entry: Entry, tests_dirs: Sequence[Path]) -> bool:
        """Whether a path is a new cache or temporary folder of pytest's, or a copy of one of the tests."""
        if path not in self.entries and (path.endswith(_VERIFIER_CACHES) or "/pytest-of-" in path):
            return True
        if not entry.is_file or not entry.size:
            return False
        same_size: list[Path] = []
        for folder in tests_dirs:
            same_size += [
                file for file in folder.rglob("*") if file.is_file() and file.stat().st_size == entry.size
            ]
        copy = self.archive.with_name("copy")
        if not same_size or not await self.workspace.sandbox.download(path, copy):
            return False
        return any(filecmp.cmp(copy, file, shallow=False) for file in same_size)

    async def _restore(self, tar: "_WorkspaceArchive", path: str, entry: Entry) -> None:
        sandbox = self.workspace.sandbox
        mode = stat.S_IMODE(entry.mode)
        owner = f"{entry.uid}:{entry.gid}"
        await sandbox.remove(path)
        if entry.is_dir:
            await sandbox.make_dir(path, mode=mode, owner=owner)
        elif entry.link is not None:
            await sandbox.symlink(entry.link, path)
        elif entry.is_file:
            await sandbox.write_file(path, await asyncio.to_thread(tar.read, path), mode=mode, owner=owner)

    def _open(self) -> "_WorkspaceArchive":
        return _WorkspaceArchive(self.archive, self.workspace.root)


class _WorkspaceArchive:
    """A packed workspace, read by the paths that its files had in the sandbox. A missing one is empty."""

    def __init__(self, archive: Path, root: str | None) -> None:
        self._tar = tarfile.open(archive) if archive.exists() else None  # noqa: SIM115
        self._members = {f"{root}/{each.name.removeprefix('./')}": each for each in self._tar or ()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tar:
            self._tar.close()

    def contains(self, path: str) -> bool:
        return path in self._members

    def read(self, path: str) -> bytes:
        file = self._tar.extractfile(self._members[path]) if self._tar else None
        return file.read() if file else b""


async def _scan(workspace: Workspace) -> dict[str, Entry]:
    """Everything in the workspace, and the top levels of the temporary folders."""
    temporary = await lstat(workspace.sandbox, _TEMPORARY_FOLDERS, depth=_TEMPORARY_DEPTH)
    return temporary | await workspace.scan(everything=True)
