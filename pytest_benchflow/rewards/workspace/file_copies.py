"""`FileCopies`: chosen paths of a sandbox, kept on the host, to be put into that sandbox or another."""

import asyncio
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Self

from pytest_benchflow.rewards.workspace.paths import lstat, path_prefixes
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.shim.trees import (
    EMPTY_FIRST,
    HARD_LINK,
    TreeRecord,
    copy_content,
    read_records,
)

#: Sockets and devices cannot be made again.
COPIED_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


@dataclass(frozen=True)
class FileCopies:
    """Some paths as they were at one moment, with owners, modes and times. A folder is without content."""

    file: Path
    #: For each path that existed, its record and where its content starts in `file`. Parents come first.
    records: dict[str, tuple[TreeRecord, int]]
    #: The paths at which there was nothing.
    absent: frozenset[str]
    #: The folders above those that did not exist either.
    absent_folders: frozenset[str]

    @classmethod
    async def take(cls, sandbox: LiveSandbox, paths: Iterable[str], folder: Path) -> Self:
        """Copy these absolute paths into a new file in `folder`, on the host."""
        wanted = sorted(set(paths))
        with NamedTemporaryFile(dir=folder, delete=False) as file:
            await sandbox.get_records(wanted, file.file)
            records = await asyncio.to_thread(_index, file.file)
        absent = frozenset(wanted) - records.keys()
        above = {parent for path in absent for parent in path_prefixes(path)[:-1]}
        absent_folders = frozenset(above - (await lstat(sandbox, above)).keys())
        return cls(Path(file.name), records, absent, absent_folders)

    @classmethod
    def reopen(cls, file: Path, absent: Iterable[str], absent_folders: Iterable[str]) -> Self:
        """The copies that `take` wrote to `file`, perhaps in another process. This blocks."""
        with file.open("rb") as source:
            return cls(file, _index(source), frozenset(absent), frozenset(absent_folders))

    def content(self, path: str) -> bytes | None:
        """The bytes of a regular file, or None where the path held none. This blocks."""
        record, start = self.records.get(path, (None, 0))
        if record and record.flags & HARD_LINK:
            record, start = self.records[record.link]
        if record is None or not stat.S_ISREG(record.mode):
            return None
        with self.file.open("rb") as source:
            source.seek(start)
            return source.read(record.size)

    async def unpack(self, sandbox: LiveSandbox, only: Collection[str] | None = None) -> None:
        """Make the paths, or `only` some of them, in a sandbox what they were."""
        wanted = self.absent | self.records.keys() if only is None else set(only)
        removed = self.absent & wanted
        for path in sorted(await lstat(sandbox, removed)):
            await sandbox.remove(path)
        # An empty folder can still change what a program does: Python takes it for a package.
        emptied = self.absent_folders & {parent for path in removed for parent in path_prefixes(path)}
        for folder in sorted(emptied, reverse=True):
            if len(await lstat(sandbox, [folder], depth=1)) == 1:
                await sandbox.remove(folder)
        await sandbox.put_records("/", lambda target: self._write(wanted, target))

    def _write(self, wanted: Collection[str], target: IO[bytes]) -> None:
        with self.file.open("rb") as source:
            for path, (record, start) in self.records.items():
                if path not in wanted or stat.S_IFMT(record.mode) not in COPIED_TYPES:
                    continue
                if record.flags & HARD_LINK and record.link not in wanted:
                    twin, start = self.records[record.link]
                    record = replace(twin, path=path)
                if not stat.S_ISDIR(record.mode):
                    record = replace(record, flags=record.flags | EMPTY_FIRST)
                target.write(bytes(record))
                source.seek(start)
                copy_content(source, target, record.size)


def _index(file: IO[bytes]) -> dict[str, tuple[TreeRecord, int]]:
    return {record.path: (record, file.tell()) for record in read_records(file)}
