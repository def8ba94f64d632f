"""`work.tar.gz`: all that the agent changed in its sandbox, with an index as its first member.

Its members' names start at `/`. These functions block, so call them in a thread.
"""

import hashlib
import io
import json
import stat
import tarfile
import threading
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.rewards.workspace.file_copies import COPIED_TYPES, FileCopies
from pytest_benchflow.rewards.workspace.saved import SavedWork, add_redacted
from pytest_benchflow.sandbox.shim.trees import HARD_LINK, is_inside, tar_to_records, to_tar_member

#: The folder is ours in every sandbox, so no work lies in it.
INDEX = "/.benchflow/index.json"
_MAX_INDEX_BYTES = 256 * 2**20


class WorkIndex(BaseModel):
    """What the archive says besides its files. `SandboxChanges` explains `unchanged` and `digests`."""

    #: The files and links that the agent added or changed, also where the archive had no room for them.
    paths: list[str] = []
    unchanged: dict[str, dict[str, int | None]] = {}
    digests: dict[str, str] = {}


class _StoppableReader(io.BufferedReader):
    """A file that can no longer be read once `stop` is set, so that an interrupt need not wait."""

    def __init__(self, file: Path, stop: threading.Event) -> None:
        super().__init__(io.FileIO(file))
        self._stop = stop

    def read(self, size: int | None = -1, /) -> bytes:
        if self._stop.is_set():
            raise InterruptedError
        return super().read(size)


def write_archive(
    target: Path,
    index: WorkIndex,
    copies: FileCopies | None,
    order: Mapping[str, str | None],
    redactor: Redactor,
    stop: threading.Event,
) -> list[str]:
    """Write the archive without secrets, and return the files that held one. `stop` makes it raise.

    `order` lists the paths, each with the earlier one to which it is a hard link, if any.
    """
    name = redactor.name
    listing = {
        "paths": [name(path) for path in index.paths],
        "unchanged": {
            name(folder): {name(child): size for child, size in children.items()}
            for folder, children in index.unchanged.items()
        },
        "digests": {path: digest for path, digest in index.digests.items() if name(path) == path},
    }
    data = json.dumps(listing, separators=(",", ":")).encode()
    redacted = []
    with tarfile.open(target, "w:gz", compresslevel=1) as tar:
        member = tarfile.TarInfo(INDEX[1:])
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
        if copies is None:
            return []
        with _StoppableReader(copies.file, stop) as source:
            for path, twin in order.items():
                record, start = copies.records.get(twin or path, (None, 0))
                if record is None or stat.S_IFMT(record.mode) not in COPIED_TYPES:
                    continue
                if twin:
                    record = replace(record, path=path, link=twin, flags=HARD_LINK)
                source.seek(start)
                if add_redacted(tar, to_tar_member(record), source, redactor):
                    redacted.append(path)
                tar.getmembers().clear()  # Otherwise tarfile keeps every member in memory.
    return redacted


def sha256_of(archive: Path) -> str:
    with archive.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_index(archive: Path, saved: SavedWork) -> WorkIndex:
    """Read the index of the archive that `saved` describes, or raise if that is damaged."""
    try:
        if sha256_of(archive) != saved.sha256:
            raise ValueError("it is not the file that was saved")
        with tarfile.open(archive, "r:gz") as tar:
            member = tar.next()
            is_index = member and member.name == INDEX[1:] and member.size <= _MAX_INDEX_BYTES
            content = tar.extractfile(member) if member and is_index and member.isreg() else None
            if content is None:
                raise ValueError("it has no index")
            index = WorkIndex.model_validate(json.loads(content.read()))
        if not all(path == "/" or (path and is_inside(path)) for path in (*index.unchanged, *index.digests)):
            raise ValueError("its index holds what is no path")
    except (OSError, EOFError, ValueError, RecursionError, tarfile.TarError, zlib.error) as cause:
        raise _damaged(archive, str(cause).partition("\n")[0]) from None
    return index


def read_files(archive: Path, saved: SavedWork, folder: Path) -> FileCopies:
    """The archive's files, in one new file in `folder`. None of them is made on the host."""
    file = folder / "work"
    try:
        with file.open("wb") as target:
            tar_to_records(archive, target, replace_root=False, limit=saved.bytes + _MAX_INDEX_BYTES)
        copies = FileCopies.reopen(file, (), ())
    except (ConfigError, ValueError):
        raise _damaged(archive, "it holds what cannot be unpacked safely") from None
    records = copies.records
    for record, _ in records.values():
        if not record.path or (record.flags & HARD_LINK and record.link not in records):
            raise _damaged(archive, f"its member {record.path[1:]!r} leads nowhere")
    records.pop(INDEX, None)
    return copies


def _damaged(archive: Path, cause: str) -> ConfigError:
    message = f"{archive}: is damaged ({cause}). Restore it, or run the rollout again."
    return ConfigError(message, kind="unfaithful")
