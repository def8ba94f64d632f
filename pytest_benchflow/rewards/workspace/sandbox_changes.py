"""`SandboxChanges`: all that the agent has changed, anywhere in its sandbox, found before the verifier runs.

A file's ctime, which nothing in a sandbox can set back, says whether it has changed. Removals are not looked
for: each changed folder is listed, and whatever else a fresh sandbox has there was removed.
"""

import re
import stat
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from posixpath import basename, dirname
from typing import Self

from pytest_benchflow.rewards.workspace.baseline import Workspace
from pytest_benchflow.rewards.workspace.paths import under
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, TooLargeError

MAX_CHANGED_PATHS = 250_000
#: So much of the task's own files is hashed, smallest first, to tell whether a later sandbox has the same.
_MAX_HASHED_FILES = 500
_MAX_HASHED_BYTES = 4 * 2**20
_DIGEST_CHARS = 8
#: The engine writes these anew for each sandbox.
ENGINE_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
#: The folders of downloads that nothing needs once they are installed.
_DOWNLOADS = re.compile(r"(/var/lib/apt/lists|/var/cache/apt|.*/\.cache/pip)/")


def download_folder_of(path: str) -> str | None:
    """The folder of package indexes or archives that a path lies in. A copy of a sandbox can do without."""
    found = _DOWNLOADS.match(path)
    return found[1] if found else None


async def folder_inodes(workspace: Workspace) -> dict[str, int]:
    """The inode of each folder that could be moved with its content, to be taken before the agent starts."""
    folders = await workspace.sandbox.scan_changes(0, prune=workspace.ignored_folders, only_folders=True)
    return {path: entry.inode for path, entry in folders.items()}


async def short_digests(
    sandbox: LiveSandbox, paths: Collection[str], before_ns: int = 2**63
) -> dict[str, str]:
    """The start of the SHA-256 of each of these files that exists, and was last changed before a time."""
    found = await sandbox.scan(paths, depth=0, digest=True) if paths else {}
    return {
        path: entry.digest[:_DIGEST_CHARS]
        for path, entry in found.items()
        if entry.digest and entry.ctime_ns < before_ns
    }


@dataclass(frozen=True)
class SandboxChanges:
    """How a sandbox differs from the one that the agent was given."""

    #: What was added or changed, in the order in which it was last written, after the folders.
    changed: dict[str, Entry]
    #: For each changed folder, the names in it that have not changed, each file with its size.
    unchanged: dict[str, dict[str, int | None]]
    #: Of some unchanged files that the workspace has, or that the task's set-up wrote.
    digests: dict[str, str]
    #: The folders of downloads in which something changed, and which `changed` leaves out.
    left_out: list[str]
    #: The Unix sockets that were made, which it leaves out too.
    sockets: list[str]

    @classmethod
    async def find(
        cls,
        workspace: Workspace,
        started_ns: int,
        inodes_before: Mapping[str, int],
        may_vary: Callable[[str], bool],
    ) -> Self:
        """Find the changes since `started_ns`, or raise `TooLargeError`.

        `inodes_before` is from `folder_inodes`. `may_vary` tells the files, such as logs, that need not be
        the same in each sandbox of a task.
        """
        sandbox, prune = workspace.sandbox, workspace.ignored_folders
        found = await sandbox.scan_changes(
            sandbox.opened_ns, prune=prune, with_listings=True, limit=MAX_CHANGED_PATHS
        )
        changed = {path: entry for path, entry in found.items() if entry.ctime_ns >= started_ns}
        # What lies in a folder that was moved keeps its old ctime.
        for folder in _moved_folders(found, changed, inodes_before, workspace.before):
            changed |= await sandbox.scan([folder], prune=prune)
            if len(changed) > MAX_CHANGED_PATHS:
                raise TooLargeError(f"The agent changed over {MAX_CHANGED_PATHS:,} files.")

        def is_steady(path: str, entry: Entry) -> bool:
            return entry.is_file and path not in ENGINE_FILES and not may_vary(path)

        unchanged: dict[str, dict[str, int | None]] = {"/": {}} if "/" in changed else {}
        own = {path: entry for path, entry in workspace.before.items() if path not in changed}
        for path, entry in found.items():
            if path in changed or path == "/" or stat.S_ISSOCK(entry.mode) or download_folder_of(path):
                continue
            if dirname(path) in changed:
                size = entry.size if is_steady(path, entry) else None
                unchanged.setdefault(dirname(path), {})[basename(path)] = size
            if entry.ctime_ns >= sandbox.opened_ns:
                own[path] = entry
        to_hash = _smallest(own, is_steady)
        left_out = set(filter(None, map(download_folder_of, changed)))
        kept = [
            (path, entry)
            for path, entry in changed.items()
            if path != "/" and not stat.S_ISSOCK(entry.mode) and not download_folder_of(path)
        ]
        ordered = dict(sorted(kept, key=lambda item: _writing_order(*item)))
        sockets = [path for path, entry in changed.items() if stat.S_ISSOCK(entry.mode)]
        digests = await short_digests(sandbox, to_hash, started_ns)
        return cls(ordered, unchanged, digests, sorted(left_out), sockets)

    def hard_links(self) -> dict[str, str]:
        """Each file that is another name for an earlier one, with that one's path."""
        first: dict[Entry, str] = {}
        names = {path: first.setdefault(entry, path) for path, entry in self.changed.items() if entry.is_file}
        return {path: earlier for path, earlier in names.items() if path != earlier}


def ends_an_install(path: str) -> bool:
    """Whether a path is the record that an installer writes last. Hardening doubts what is newer than it."""
    return path.endswith(".dist-info/RECORD")


def _writing_order(path: str, entry: Entry) -> tuple[int, bool, str]:
    return (-1 if entry.is_dir else entry.ctime_ns), ends_an_install(path), path


def _moved_folders(
    found: Mapping[str, Entry],
    changed: Mapping[str, Entry],
    inodes_before: Mapping[str, int],
    workspace_before: Mapping[str, Entry],
) -> list[str]:
    """The changed folders that hold something old, and that were not where they are before the agent."""
    inodes = {**{path: each.inode for path, each in workspace_before.items() if each.is_dir}, **inodes_before}
    known, listed = set(inodes.values()), set(map(dirname, inodes_before))
    moved: list[str] = []
    for folder in sorted({dirname(path) for path in found.keys() - changed.keys()} & changed.keys()):
        inode = changed[folder].inode
        is_new = folder not in inodes and dirname(folder) in listed
        if (is_new or (inode in known and inode != inodes.get(folder))) and not under(folder, *moved):
            moved.append(folder)
    return moved


def _smallest(files: Mapping[str, Entry], is_wanted: Callable[[str, Entry], bool]) -> list[str]:
    chosen, total = [], 0
    by_size = sorted(files, key=lambda path: files[path].size)
    for path in islice((path for path in by_size if is_wanted(path, files[path])), _MAX_HASHED_FILES):
        if (total := total + files[path].size) <= _MAX_HASHED_BYTES:
            chosen.append(path)
    return chosen
