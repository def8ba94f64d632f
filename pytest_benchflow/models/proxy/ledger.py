"""What workers share through files: a job's spending, and an endpoint's places for calls in flight."""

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


class Spending(BaseModel):
    """`ledger.json`: all that a job with a cap has spent, in every attempt and every resumed run."""

    schema_version: int = FORMAT_VERSION
    cost_usd: float = 0.0
    tokens: int = 0


def read_ledger(job_dir: Path) -> Spending:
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
    """It blocks while another worker writes."""
    with FileLock(cache_dir("locks") / f"ledger-{short_hash(str(job_dir.resolve()), 16)}.lock"):
        spent = read_ledger(job_dir)
        total = Spending(cost_usd=spent.cost_usd + cost_usd, tokens=spent.tokens + tokens)
        write_atomically(job_dir / layout.LEDGER, to_json(total.model_dump()))


@asynccontextmanager
async def place_in_flight(host: str, places: int | None) -> AsyncIterator[None]:
    """Hold one of an endpoint's places. Each is a lock, so a worker that dies frees its own."""
    if places is None:
        yield
        return
    folder, pause = cache_dir("locks", f"inflight-{short_hash(host)}"), 0.005
    while (lock := _free_place(folder, places)) is None:
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.1)
    try:
        yield
    finally:
        lock.release()


def _free_place(folder: Path, places: int) -> FileLock | None:
    for place in random.sample(range(places), min(places, 32)):
        lock = FileLock(folder / f"{place}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return lock
    return None
