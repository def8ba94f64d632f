"""The workspace as it was just before a verifier ran, so that what the verifier did can be taken back."""

import filecmp
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_benchflow.rewards.workspace.baseline import Workspace
from pytest_benchflow.rewards.workspace.changes import changed_paths
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, lstat, under
from pytest_benchflow.sandbox.records import Entry

#: Before each verifier, this much of what the agent changed is copied, smallest files first.
MAX_CHANGES_BYTES = 16 * 2**20
MAX_CHANGED_FILES = 2000
#: How many levels of the temporary folders are compared.
_TEMPORARY_DEPTH = 3
_VERIFIER_CACHES = {".pytest_cache", "__pycache__"}


@dataclass(frozen=True)
class Checkpoint:
    """A list of the workspace and the temporary folders, with copies of some of their files on the host.

    A roll-back writes only what differs, so running programs keep their working folders and open files.
    """

    workspace: Workspace
    entries: dict[str, Entry]
    copies: FileCopies
    #: The sandbox's clock when it was taken.
    taken_ns: int
    #: Whether it lists the folders that a scan of the workspace normally leaves out.
    lists_everything: bool
    #: What was in `/`, which grading always changes, so that a removal there can still be told.
    top_level: frozenset[str] = frozenset()

    @classmethod
    async def of_workspace(cls, workspace: Workspace, folder: Path) -> Self:
        """Copy the whole workspace into `folder`. The temporary folders are only listed."""
        files = await workspace.scan(everything=True)
        copies = await FileCopies.take(workspace.sandbox, files, folder)
        entries = await _scan_beside(workspace) | files
        return cls(workspace, entries, copies, await workspace.sandbox.clock_ns(), lists_everything=True)

    @classmethod
    async def of_changes(
        cls, workspace: Workspace, folder: Path, files: Mapping[str, Entry], since_ns: int
    ) -> Self:
        """Copy only what has changed since `since_ns`, within the limits. `files` is a fresh scan."""
        entries = await _scan_beside(workspace) | dict(files)
        changed = [path for path, entry in entries.items() if entry.ctime_ns >= since_ns]
        changed.sort(key=lambda path: entries[path].size)
        chosen, size = [], 0
        for path in changed[:MAX_CHANGED_FILES]:
            size += entries[path].size
            if size <= MAX_CHANGES_BYTES:
                chosen.append(path)
        copies = await FileCopies.take(workspace.sandbox, chosen, folder)
        top_level = frozenset(await lstat(workspace.sandbox, ["/"], depth=1))
        taken_ns = await workspace.sandbox.clock_ns()
        return cls(workspace, entries, copies, taken_ns, lists_everything=False, top_level=top_level)

    async def changed_since(self) -> dict[str, Entry | None]:
        """What is now at each listed place that differs from the checkpoint, shallowest first."""
        now = await _scan_beside(self.workspace) | await self.workspace.scan(everything=self.lists_everything)
        return {path: now.get(path) for path in changed_paths(self.entries, now)}

    async def roll_back(self, tests_dirs: Sequence[Path], *, others_running: bool) -> list[str]:
        """Undo the changes made since the checkpoint, and return the paths that were left alone.

        `others_running` says that other programs ran meanwhile, so a change may be theirs. Then only
        removals, the verifier's caches and copies of the files in `tests_dirs` are undone.
        """
        left = []
        for path, new in (await self.changed_since()).items():
            if new and others_running and not await self._left_by_verifier(path, new, tests_dirs):
                left.append(path)
            elif path not in self.entries:
                await self.workspace.sandbox.remove(path)
            elif not await self._restore(path) and not under(path, *TEMPORARY_FOLDERS):
                left.append(path)
        return left

    async def _left_by_verifier(self, path: str, entry: Entry, tests_dirs: Sequence[Path]) -> bool:
        """Whether a path is a new cache or temporary folder of pytest's, or a copy of one of the tests."""
        if path not in self.entries and ("/pytest-of-" in path or _VERIFIER_CACHES & set(path.split("/"))):
            return True
        if not entry.is_file or not entry.size:
            return False
        same_size: list[Path] = []
        for folder in tests_dirs:
            same_size += [
                file for file in folder.rglob("*") if file.is_file() and file.stat().st_size == entry.size
            ]
        copy = self.copies.file.with_suffix(".copy")
        if not same_size or not await self.workspace.sandbox.download(path, copy):
            return False
        return any(filecmp.cmp(copy, file, shallow=False) for file in same_size)

    async def _restore(self, path: str) -> bool:
        """Put back what was at a path, from its copy or else from the image. False where neither has it."""
        sandbox, entry = self.workspace.sandbox, self.entries[path]
        mode, owner = stat.S_IMODE(entry.mode), f"{entry.uid}:{entry.gid}"
        if entry.is_dir:
            await sandbox.make_dir(path, mode=mode, owner=owner, empty=True)
        elif path in self.copies.records:
            await self.copies.unpack(sandbox, [path])
        elif entry.link is not None:
            await sandbox.remove(path)
            await sandbox.symlink(entry.link, path, owner=owner)
        else:
            in_image = entry.is_file and not self.lists_everything
            data = await self.workspace.originals.read(path, entry) if in_image else None
            if data is None:
                return False
            await sandbox.remove(path)
            await sandbox.write_file(path, data, mode=mode, owner=owner)
        return True


async def _scan_beside(workspace: Workspace) -> dict[str, Entry]:
    """The top levels of the temporary folders, and the workspace's `.git` without its objects."""
    entries = await lstat(workspace.sandbox, TEMPORARY_FOLDERS, depth=_TEMPORARY_DEPTH)
    if workspace.root:
        entries |= await workspace.sandbox.scan([f"{workspace.root}/.git"], prune=[".git/objects"])
    return entries
