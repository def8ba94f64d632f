"""The limits that workers share through files: a job's spending, and the calls in flight to an endpoint."""

from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from pytest_benchflow.core import layout
from pytest_benchflow.core.cache import cache_dir, locked
from pytest_benchflow.core.errors import JobCapError
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import FORMAT_VERSION


class Spending(BaseModel):
    """The content of `ledger.json`: all that a job with a cap has spent, in every attempt and resumed run."""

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


def in_flight_slot(host: str, slots: int | None) -> AbstractAsyncContextManager[None]:
    """Wait for one of the `slots` calls that may be in flight to `host`, and hold it. None is no limit."""
    return nullcontext() if slots is None else locked(f"inflight-{short_hash(host)}", slots)
