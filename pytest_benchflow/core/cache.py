"""The cache folder that all workers and jobs of one user share, and the locks that guard it."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path


def cache_dir(*parts: str) -> Path:
    """Return a folder in the cache, making it if needed. `PYTEST_BENCHFLOW_CACHE` moves the cache."""
    root = os.environ.get("PYTEST_BENCHFLOW_CACHE") or user_cache_path("pytest-benchflow")
    folder = Path(root, *parts).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@asynccontextmanager
async def locked(name: str) -> AsyncIterator[None]:
    """Hold the lock `name` against other coroutines and processes, without blocking the event loop.

    The lock is freed if its holder dies.
    """
    lock = FileLock(cache_dir("locks") / f"{name}.lock", thread_local=False)
    pause = 0.005
    while True:
        try:
            lock.acquire(blocking=False)
            break
        except Timeout:
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.2)
    try:
        yield
    finally:
        lock.release()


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
