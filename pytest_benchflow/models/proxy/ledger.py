"""The limits that workers share through files: a job's spending, and the calls in flight to an endpoint."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from pytest_benchflow.core import layout
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import JobCapError
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import FORMAT_VERSION

#: The pause between looks for a free slot doubles from the first of these to the second.
_FIRST_POLL_SEC = 0.005
_MAX_POLL_SEC = 0.1
#: Each look tries at most this many slots, chosen at random.
_SLOTS_TRIED_PER_POLL = 32


class Spending(BaseModel):
    """`ledger.json`: all that a job with a cap has spent, in every attempt and every resumed run."""

    schema_version: int = FORMAT_VERSION
    cost_usd: float = 0.0
    tokens: int = 0


def read_ledger(job_dir: Path) -> Spending:
    """What a job has spent so far, which is nothing if it has no ledger yet."""
    file = job_dir / layout.LEDGER
    try:
        return Spending.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return Spending()
    except ValidationError:
        raise JobCapError(
            f"{file}: is damaged, so the job's cap cannot be kept. Delete it to count from 0."
        ) from None


def add_to_ledger(job_dir: Path, cost_usd: float, tokens: int) -> None:
    """Add to what a job has spent. It blocks while another worker writes."""
    with FileLock(cache_dir("locks") / f"ledger-{short_hash(str(job_dir.resolve()), 16)}.lock"):
        spent = read_ledger(job_dir)
        total = Spending(cost_usd=spent.cost_usd + cost_usd, tokens=spent.tokens + tokens)
        write_atomically(job_dir / layout.LEDGER, to_json(total.model_dump()))


@asynccontextmanager
async def in_flight_slot(host: str, slots: int | None) -> AsyncIterator[None]:
    """Wait for one of the `slots` calls that may be in flight to `host`, and hold it. None is no limit.

    Each slot is a file lock, so a worker that dies frees its own.
    """
    if slots is None:
        yield
        return
    folder = cache_dir("locks", f"inflight-{short_hash(host)}")
    pause_sec = _FIRST_POLL_SEC
    while (lock := _lock_free_slot(folder, slots)) is None:
        await asyncio.sleep(pause_sec)
        pause_sec = min(pause_sec * 2, _MAX_POLL_SEC)
    try:
        yield
    finally:
        lock.release()


def _lock_free_slot(folder: Path, slots: int) -> FileLock | None:
    for slot in random.sample(range(slots), min(slots, _SLOTS_TRIED_PER_POLL)):
        lock = FileLock(folder / f"{slot}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return lock
    return None
