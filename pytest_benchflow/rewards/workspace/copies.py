"""Copying files out of a sandbox into a rollout's folder: redacted, capped, and never as links."""

import asyncio
import errno
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations
from pathlib import Path, PurePosixPath
from typing import IO

from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

MAX_FILE_BYTES = 256 * 2**20
MAX_TREE_BYTES = 2**30
MAX_TREE_FILES = 20_000
#: A larger file passes through the disk, not through memory.
_CHUNK_BYTES = 2**20
_FILES_AT_ONCE = 16
#: Errors that are the host's fault, and so are raised. Leaving the file out instead would be scored as the
#: agent's failure to deliver it.
_HOST_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass
class SavedTree:
    """The differences between a saved tree and the sandbox's. Paths are relative, and "." is the tree."""

    #: What was at the source's path. None where nothing was.
    root: Entry | None = None
    #: The status in the sandbox of each file and folder that was saved, by the name of its copy.
    entries: dict[str, Entry] = field(default_factory=dict)
    #: Links and their targets, which are not made on the host.
    links: dict[str, str] = field(default_factory=dict)
    #: Files with a secret taken out of their content or name.
    redacted: list[str] = field(default_factory=list)
    #: Files that were over a limit, were not regular files, or could not be copied.
    left_out: list[str] = field(default_factory=list)


def is_excluded(relative: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern excludes the path. As in tar, it may match any run of whole path components."""
    if not patterns:
        return False
    parts = PurePosixPath(relative).parts
    for pattern in patterns:
        bare_pattern = pattern.removeprefix("./").rstrip("/")
        for start, end in combinations(range(len(parts) + 1), 2):
            if fnmatchcase("/".join(parts[start:end]), bare_pattern):
                return True
    return False


async def save_tree(
    sandbox: LiveSandbox, source: str, target: Path, redactor: Redactor, exclude: Sequence[str] = ()
) -> SavedTree:
    """Copy a file or folder from the sandbox to `target`, and return how the copy differs.

    Small files go first, so a huge one cannot crowd out a report.
    """
    entries = await sandbox.scan([source])
    copy = SavedTree(entries.get(source))
    files: list[tuple[str, str, Entry]] = []
    bytes_left = MAX_TREE_BYTES
    for path, entry in sorted(entries.items(), key=lambda item: item[1].size):
        name = path[len(source) :].lstrip("/") or "."
        if is_excluded(name, exclude) or (name == "." and entry.is_dir):
            continue
        if entry.link is not None:
            copy.links[name] = entry.link
        elif ".." in name.split("/") or len(files) >= MAX_TREE_FILES:
            copy.left_out.append(name)
        elif entry.is_dir or (entry.is_file and entry.size <= min(bytes_left, MAX_FILE_BYTES)):
            files.append((path, name, entry))
            bytes_left -= entry.size
        else:
            copy.left_out.append(name)

    async def save(path: str, name: str, entry: Entry) -> None:
        safe_name = redactor.name(name)
        try:
            had_secret = await _save_entry(sandbox, path, entry, target / safe_name, redactor)
            copy.entries[safe_name] = entry
            if had_secret or safe_name != name:
                copy.redacted.append(name)
        except (SandboxFileError, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) in _HOST_FAULTS:
                raise
            copy.left_out.append(name)

    for start in range(0, len(files), _FILES_AT_ONCE):
        await asyncio.gather(*(save(*file) for file in files[start : start + _FILES_AT_ONCE]))
    return copy


async def _save_entry(
    sandbox: LiveSandbox, path: str, entry: Entry, target: Path, redactor: Redactor
) -> bool:
    """Copy one file or make one folder, and return whether a secret was taken out."""
    if entry.is_dir:
        target.mkdir(parents=True, exist_ok=True)
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    if entry.size < _CHUNK_BYTES:
        # The limit leaves room for a file that has grown since the scan.
        data = await sandbox.read_file(path, 4 * _CHUNK_BYTES) or b""
        safe = redactor.data(data)
        target.write_bytes(safe)
        changed = safe != data
    else:
        with scratch_folder() as folder:
            raw = folder / "file"
            await sandbox.download(path, raw, limit=MAX_FILE_BYTES)
            if raw.is_symlink() or not raw.is_file():
                raise SandboxFileError(f"{path} is no longer a file.", errno.ENOENT)
            with raw.open("rb") as reader, target.open("wb") as writer:
                changed = await asyncio.to_thread(copy_redacted, reader, writer, redactor)
    target.chmod(0o755 if entry.mode & stat.S_IXUSR else 0o644)
    return changed


def copy_redacted(reader: IO[bytes], writer: IO[bytes], redactor: Redactor, size: int = 2**63) -> bool:
    """Copy a stream, or its next `size` bytes, without its secrets, and return whether it had any."""
    # The end of a chunk is held back where it may be the start of a secret.
    held = b""
    changed = False
    while chunk := reader.read(min(size, _CHUNK_BYTES)):
        size -= len(chunk)
        data = held + chunk
        safe, held = redactor.split(data)
        changed = changed or safe + held != data
        writer.write(safe)
    writer.write(held)
    return changed
