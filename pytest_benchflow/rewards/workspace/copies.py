"""Copying files out of a sandbox into a rollout's folder: redacted, capped, and never as links."""

import asyncio
import errno
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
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
_CHUNK = 2**20
_AT_ONCE = 16
#: A file that is left out for one of these would be scored as the agent's failure to deliver it.
_HOST_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass
class Copy:
    """How a saved tree differs from the sandbox's. Paths are relative, and "." is the tree itself."""

    root: Entry | None = None
    links: dict[str, str] = field(default_factory=dict)
    redacted: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def excluded(relative: str, patterns: Sequence[str]) -> bool:
    """tar's rule: a pattern may match any run of whole path components."""
    if not patterns:
        return False
    parts = PurePosixPath(relative).parts
    runs = ["/".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 1, len(parts) + 1)]
    return any(
        fnmatchcase(run, pattern.removeprefix("./").rstrip("/")) for pattern in patterns for run in runs
    )


async def save_tree(
    sandbox: LiveSandbox, source: str, target: Path, redactor: Redactor, exclude: Sequence[str] = ()
) -> Copy:
    """Save a file or folder. Small files go first, so a huge one cannot crowd out a report."""
    entries = await sandbox.scan([source])
    copy = Copy(entries.get(source))
    files: list[tuple[str, str, Entry]] = []
    room = MAX_TREE_BYTES
    for path, entry in sorted(entries.items(), key=lambda item: item[1].size):
        name = path[len(source) :].lstrip("/") or "."
        if excluded(name, exclude) or (name == "." and entry.is_dir):
            continue
        if entry.link is not None:
            copy.links[name] = entry.link
        elif ".." in name.split("/") or len(files) >= MAX_TREE_FILES:
            copy.left_out.append(name)
        elif entry.is_dir or (entry.is_file and entry.size <= min(room, MAX_FILE_BYTES)):
            files.append((path, name, entry))
            room -= entry.size
        else:
            copy.left_out.append(name)

    async def save(path: str, name: str, entry: Entry) -> None:
        safe = redactor.text(name)
        try:
            if await _save(sandbox, path, entry, target / safe, redactor) or safe != name:
                copy.redacted.append(name)
        except (SandboxFileError, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) in _HOST_FAULTS:
                raise
            copy.left_out.append(name)

    for start in range(0, len(files), _AT_ONCE):
        await asyncio.gather(*(save(*file) for file in files[start : start + _AT_ONCE]))
    return copy


async def _save(sandbox: LiveSandbox, path: str, entry: Entry, target: Path, redactor: Redactor) -> bool:
    """Whether a secret was taken out."""
    (target if entry.is_dir else target.parent).mkdir(parents=True, exist_ok=True)
    if entry.is_dir:
        return False
    if entry.size < _CHUNK:
        data = await sandbox.read_file(path, 4 * _CHUNK) or b""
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


def copy_redacted(reader: IO[bytes], writer: IO[bytes], redactor: Redactor) -> bool:
    """Copy a stream, and say whether a secret was taken out."""
    held, changed = b"", False
    while chunk := reader.read(_CHUNK):
        data = held + chunk
        safe, held = redactor.split(data)
        changed = changed or safe + held != data
        writer.write(safe)
    writer.write(held)
    return changed
