"""The SHA-256 of a file, which is read only once for as long as it stays as it is."""

import hashlib
import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash

#: The hash of a file of this size is also kept in the cache folder, for the other workers.
_SHARED_FROM_BYTES = 2**20
_REMEMBERED_FILES = 200_000
#: A file that changed this lately may change again with no change to its times: within a tick of the kernel's
#: clock, or on a file system that keeps whole seconds, within two of those.
_TICK_NS = 20 * 10**6
_COARSE_TICK_NS = 2 * 10**9


def file_hash(path: str | os.PathLike[str]) -> bytes:
    """The hash of a file's bytes. Any write changes a file's ctime, and so has it read again."""
    name = os.fspath(path)
    status = os.stat(name)  # noqa: PTH116
    tick_ns = _TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    if time.time_ns() - status.st_ctime_ns < tick_ns:
        return _read_hash(name)
    version = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return _hash_of_version(name, status.st_size, version)


@lru_cache(maxsize=_REMEMBERED_FILES)
def _hash_of_version(name: str, size: int, version: tuple[int, ...]) -> bytes:
    if size >= _SHARED_FROM_BYTES:
        with suppress(OSError):  # The cache folder cannot be written.
            return _shared_hash(name, repr((size, version)).encode())
    return _read_hash(name)


def _shared_hash(name: str, version: bytes) -> bytes:
    """The hash that another process has stored for this version of the file, or else a new one."""
    key = short_hash(os.path.realpath(name), 32)
    record = cache_dir("file-hashes") / key
    # Two characters of the key keep the number of lock files small.
    with FileLock(cache_dir("locks") / f"file-hash-{key[:2]}.lock"):
        stored = record.read_bytes() if record.is_file() else b""
        if stored.startswith(version):
            return stored.removeprefix(version)
        digest = _read_hash(name)
        write_atomically(record, version + digest)
        return digest


def _read_hash(name: str) -> bytes:
    with Path(name).open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").digest()
