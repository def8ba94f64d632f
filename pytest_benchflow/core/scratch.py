"""Temporary folders that are cleaned up even after a run is killed.

Each is locked while it is in use. So one that nobody has locked was left by a killed process, and a later
process removes it.
"""

import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "benchflow-scratch-"
_OPEN_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a new temporary folder, and remove it afterwards.

    A process's first call also removes the folders that killed processes left.
    """
    _sweep_once()
    while True:
        with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
            try:
                lock = os.open(name, _OPEN_FOLDER_FLAGS)
            except FileNotFoundError:
                continue
            try:
                # Another process's sweep may have removed the folder before it was locked: then try again.
                # On a file system without locks, no sweep removes anything.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_SH)
                if Path(name).is_dir():
                    yield Path(name)
                    return
            finally:
                os.close(lock)


def sweep_scratch(*, dry_run: bool = False) -> list[Path]:
    """Remove this user's abandoned folders, and return them."""
    abandoned = []
    for folder in sorted(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        with suppress(OSError):
            lock = os.open(folder, _OPEN_FOLDER_FLAGS)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if not dry_run:
                        shutil.rmtree(folder)
                    abandoned.append(folder)
            finally:
                os.close(lock)
    return abandoned


_sweep_once = functools.cache(sweep_scratch)
