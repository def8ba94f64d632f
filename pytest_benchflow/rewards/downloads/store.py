"""The verifiers' downloads on the host. These functions block, so call them in a thread.

A `Listing` names what one tool downloaded for one verifier. Contents are stored by their SHA-256, so tasks
share the space for equal files, and none can change another's. Whoever writes must hold the lock `LOCK`.
"""

import hashlib
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.sandbox.shim.trees import HARD_LINK, TreeRecord, copy_content, read_records

LOCK = "verifier-cache"
#: Above this, the listings that were used longest ago are dropped.
MAX_TOTAL_BYTES = 5 * 2**30
#: An older listing is dropped, since more and more of it is out of date.
MAX_AGE_SEC = 7 * 24 * 3600
_CHUNK = 2**20


class DamagedCacheError(Exception):
    """A stored file is missing, or is not what was stored."""


class CachedFile(BaseModel):
    """One downloaded file, or a link to one."""

    #: Below the tool's folder, with a slash in front.
    path: str
    mode: int
    mtime_ns: int
    size: int = 0
    #: The SHA-256 of a file, or else the target of a link.
    digest: str = ""
    link: str = ""


class Listing(BaseModel):
    """What one tool downloaded for one verifier."""

    files: list[CachedFile]
    #: The controls whose downloads it holds.
    filled_by: list[str]
    #: When the first of those ran, as `time.time` gives it.
    created_at: float


def read_listing(name: str) -> Listing | None:
    """The listing of that name, or None where it is missing, damaged or too old. It counts as a use."""
    path = _listings_dir() / name
    listing = _parse(path)
    if listing:
        with suppress(OSError):
            path.touch()
    return listing


def write_listing(name: str, listing: Listing) -> None:
    """Store a listing whose contents are stored, and bring the cache back within its limits."""
    text = listing.model_dump_json().encode()
    write_atomically(_listings_dir() / name, _sha256(text).encode() + b"\n" + text)
    _prune()


def drop_listings(prefix: str) -> None:
    """Forget the listings whose names start so."""
    for path in _listings_dir().glob(f"{prefix}*"):
        path.unlink(missing_ok=True)


def store_contents(records: IO[bytes]) -> list[CachedFile]:
    """Store the contents of the files among a sandbox's records, and describe the files and the links."""
    files: dict[str, CachedFile] = {}
    for record in read_records(records):
        file = CachedFile(path=record.path, mode=record.mode, mtime_ns=record.mtime_ns)
        if record.flags & HARD_LINK:
            if first := files.get(record.link):
                files[record.path] = first.model_copy(update={"path": record.path})
        elif stat.S_ISLNK(record.mode):
            files[record.path] = file.model_copy(update={"link": record.link})
        elif stat.S_ISREG(record.mode):
            digest = _store_content(records, record.size)
            files[record.path] = file.model_copy(update={"size": record.size, "digest": digest})
    return list(files.values())


def read_content(file: CachedFile) -> bytes:
    """The bytes of a stored file."""
    return b"".join(_checked_chunks(_contents_dir(), file))


def write_records(files: Iterable[CachedFile], target: IO[bytes], uid: int, gid: int) -> None:
    """Write these files, and the folders above them, as records for a sandbox. Each content is checked."""
    contents = _contents_dir()
    folders: set[str] = set()
    for file in files:
        names = file.path.split("/")
        for depth in range(1, len(names)):
            if (folder := "/".join(names[:depth])) not in folders:
                folders.add(folder)
                target.write(bytes(TreeRecord(folder, stat.S_IFDIR | 0o755, file.mtime_ns, uid, gid)))
        target.write(bytes(TreeRecord(file.path, file.mode, file.mtime_ns, uid, gid, file.size, file.link)))
        if file.digest:
            target.writelines(_checked_chunks(contents, file))


def stored_bytes() -> int:
    """The size of the whole cache."""
    return sum(path.stat().st_size for path in (*_contents_dir().iterdir(), *_listings_dir().iterdir()))


def remove_everything() -> None:
    """Empty the cache."""
    shutil.rmtree(_listings_dir())
    shutil.rmtree(_contents_dir())


def _listings_dir() -> Path:
    return cache_dir("verifier-downloads", "listings")


def _contents_dir() -> Path:
    return cache_dir("verifier-downloads", "contents")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _parse(path: Path) -> Listing | None:
    try:
        checksum, _, text = path.read_bytes().partition(b"\n")
        if checksum != _sha256(text).encode():
            return None
        listing = Listing.model_validate_json(text)
    except (OSError, ValidationError):
        return None
    return listing if time.time() - listing.created_at < MAX_AGE_SEC else None


def _store_content(source: IO[bytes], size: int) -> str:
    """Store the next `size` bytes, and return their digest. This also mends a damaged copy."""
    draft = _contents_dir() / "draft"
    with draft.open("w+b") as target:
        copy_content(source, target, size)
        target.seek(0)
        digest = hashlib.file_digest(target, "sha256").hexdigest()
    draft.replace(draft.with_name(digest))
    return digest


def _checked_chunks(contents: Path, file: CachedFile) -> Iterator[bytes]:
    path, digest = contents / file.digest, hashlib.sha256()
    try:
        source = path.open("rb")
    except OSError as cause:
        raise DamagedCacheError(f"{path}: cannot be read ({cause.strerror}).") from None
    with source:
        while chunk := source.read(_CHUNK):
            digest.update(chunk)
            yield chunk
    if digest.hexdigest() != file.digest:
        raise DamagedCacheError(f"{path}: has changed since it was stored.")


def _prune() -> None:
    """Keep the listings that were used last, as far as they fit, and the contents that they name."""
    used_at = {}
    for path in _listings_dir().iterdir():
        with suppress(OSError):
            used_at[path] = path.stat().st_mtime_ns
    kept: set[str] = set()
    total = 0
    for path in sorted(used_at, key=used_at.__getitem__, reverse=True):
        listing = _parse(path)
        new = {file.digest: file.size for file in listing.files if file.digest not in kept} if listing else {}
        if listing and total + sum(new.values()) <= MAX_TOTAL_BYTES:
            kept.update(new)
            total += sum(new.values())
        else:
            path.unlink(missing_ok=True)
    for path in _contents_dir().iterdir():
        if path.name not in kept:
            path.unlink(missing_ok=True)
