"""The cache folder that all workers and jobs of one user share, and the locks that guard it."""

import asyncio
import os
import random
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

_FIRST_PAUSE_SEC = 0.005
_LONGEST_PAUSE_SEC = 0.1
#: Of a lock with many slots, a waiter tries only so many between two pauses.
_SLOTS_TRIED_AT_ONCE = 32


def cache_dir(*parts: str) -> Path:
    """Return a folder in the cache, making it if needed. `PYTEST_BENCHFLOW_CACHE` moves the cache."""
    root = os.environ.get("PYTEST_BENCHFLOW_CACHE") or user_cache_path("pytest-benchflow")
    folder = Path(root, *parts).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@asynccontextmanager
async def locked(name: str, slots: int | None = None) -> AsyncIterator[None]:
    """Hold the lock `name` against other coroutines and processes, without blocking the event loop.

    With `slots`, that many may hold it at once. A lock is freed if its holder dies.
    """
    folder = cache_dir("locks")
    pause_sec = _FIRST_PAUSE_SEC
    while (lock := _try_to_lock(folder, name, slots)) is None:
        await asyncio.sleep(pause_sec)
        pause_sec = min(pause_sec * 2, _LONGEST_PAUSE_SEC)
    try:
        yield
    finally:
        lock.release()


def _try_to_lock(folder: Path, name: str, slots: int | None) -> FileLock | None:
    """Take the lock's file, or that of a free slot, without waiting. None if all that it tried are held."""
    if slots is None:
        stems = [name]
    else:
        stems = [f"{name}-{slot}" for slot in random.sample(range(slots), min(slots, _SLOTS_TRIED_AT_ONCE))]
    for stem in stems:
        lock = FileLock(folder / f"{stem}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return lock
    return None


async def cached_folder(kind: str, key: str, fill: Callable[[Path], Awaitable[None]]) -> Path:
    """Return the cache folder `kind/key`, calling `fill` to make its content if it does not exist yet.

    One caller fills it while the others wait. The folder appears whole or not at all.
    """
    folder = cache_dir(kind) / key
    if not folder.is_dir():
        async with locked(f"{kind}-{key}"):
            if not folder.is_dir():
                draft = folder.with_name(f".{key}.draft")
                await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
                draft.mkdir()
                await fill(draft)
                draft.rename(folder)
    return folder
