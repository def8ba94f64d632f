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
from pytest_benchflow.rewards.workspace.changes import differing
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.sandbox.records import Entry

_TEMPORARY = ("/tmp", "/var/tmp")
_VERIFIER_CACHES = (".pytest_cache", "__pycache__")


@dataclass(frozen=True)
class Checkpoint:
    """Only what differs is written back, so running programs keep their working folders and open files."""

    workspace: Workspace
    archive: Path
    entries: dict[str, Entry]

    @classmethod
    async def take(cls, workspace: Workspace, archive: Path) -> Self:
        entries = await _scan(workspace)
        await workspace.pack(archive)
        return cls(workspace, archive, entries)

    async def roll_back(self, tests_dirs: Sequence[Path], *, busy: bool) -> list[str]:
        """Where other programs were `busy` meanwhile, a change may be theirs. Then only removals and
        copies of the tests are taken back. Returns the paths that were left as they are."""
        sandbox, now = self.workspace.sandbox, await _scan(self.workspace)
        left = []
        with await asyncio.to_thread(self._open) as tar:
            for path in differing(self.entries, now):
                old, new = self.entries.get(path), now.get(path)
                if new and busy and not await self._is_verifiers(path, new, tests_dirs):
                    left.append(path)
                elif old is None:
                    await sandbox.remove(path)
                elif tar.inside(path):
                    await self._restore(tar, path, old)
        return left

    async def _is_verifiers(self, path: str, entry: Entry, tests_dirs: Sequence[Path]) -> bool:
        if path not in self.entries and (path.endswith(_VERIFIER_CACHES) or "/pytest-of-" in path):
            return True
        files = (file for folder in tests_dirs for file in folder.rglob("*") if file.is_file())
        twins = [file for file in files if entry.is_file and entry.size and file.stat().st_size == entry.size]
        copy = self.archive.with_name("copy")
        if not twins or not await self.workspace.sandbox.download(path, copy):
            return False
        return any(filecmp.cmp(copy, twin, shallow=False) for twin in twins)

    async def _restore(self, tar: "_Archive", path: str, entry: Entry) -> None:
        sandbox, mode, owner = self.workspace.sandbox, stat.S_IMODE(entry.mode), f"{entry.uid}:{entry.gid}"
        await sandbox.remove(path)
        if entry.is_dir:
            await sandbox.make_dir(path, mode=mode, owner=owner)
        elif entry.link is not None:
            await sandbox.symlink(entry.link, path)
        elif entry.is_file:
            await sandbox.write_file(path, await asyncio.to_thread(tar.read, path), mode=mode, owner=owner)

    def _open(self) -> "_Archive":
        return _Archive(self.archive, self.workspace.root)


class _Archive:
    """A packed workspace, by the paths that its files had."""

    def __init__(self, archive: Path, root: str | None) -> None:
        self._tar = tarfile.open(archive) if archive.exists() else None  # noqa: SIM115
        self._members = {f"{root}/{each.name.removeprefix('./')}": each for each in self._tar or ()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tar:
            self._tar.close()

    def inside(self, path: str) -> bool:
        return path in self._members

    def read(self, path: str) -> bytes:
        file = self._tar.extractfile(self._members[path]) if self._tar else None
        return file.read() if file else b""


async def _scan(workspace: Workspace) -> dict[str, Entry]:
    temporary = await lstat(workspace.sandbox, _TEMPORARY, depth=3)
    return temporary | await workspace.scan(everything=True)
