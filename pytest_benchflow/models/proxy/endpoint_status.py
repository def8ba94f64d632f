"""What a job's workers know together of one endpoint: when it last answered, and when to call it again.

After a failure, every call to the endpoint pauses. Then they go one at a time until one is answered, so that
sixteen workers load a busy endpoint hardly more than one does.
"""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.core.names import short_hash

#: The pause after a failure is as long as the failures have lasted, within these bounds.
_SHORTEST_PAUSE_SEC = 0.25
_LONGEST_PAUSE_SEC = 15
#: The time between two calls that find out whether the endpoint is back.
_TRIAL_GAP_SEC = 0.5
#: How often a paused call looks whether another has been answered.
_POLL_SEC = 0.25
#: The time of the last answer is written only this often.
_ANSWER_PRECISION_SEC = 2
#: An older answer says nothing of the endpoint, as when a job is resumed on the next day.
_ANSWER_LIFETIME_SEC = 1800


class _SharedStatus(BaseModel):
    """The content of the file that the workers share. Times are seconds since the epoch."""

    answered_at: float = 0
    #: The kind of the last failure, or None if the endpoint has answered since.
    cause: str | None = None
    failing_since: float = 0
    last_failure_at: float = 0
    resume_at: float = 0


def pause_after(failing_for_sec: float) -> float:
    """How long to pause before the next try, when failures have lasted so long."""
    return min(max(failing_for_sec, _SHORTEST_PAUSE_SEC), _LONGEST_PAUSE_SEC) * random.uniform(0.8, 1.2)


class EndpointStatus:
    """The status of one model at one host, kept in a hidden file in `folder`. Rate limits are by model."""

    def __init__(self, folder: Path, host: str, model: str) -> None:
        self._file = folder.absolute() / f".endpoint-{short_hash(f'{host} {model}', 12)}.json"

    def seconds_since_answer(self) -> float | None:
        """How long ago any worker had an answer, or None if none has."""
        seconds = time.time() - self._read().answered_at
        return seconds if seconds < _ANSWER_LIFETIME_SEC else None

    def on_answer(self, sent_at: float) -> None:
        """Record an answer to a call sent at `sent_at`. One sent before the last failure ends no pause."""
        status = self._read()
        if status.cause or time.time() - status.answered_at > _ANSWER_PRECISION_SEC:
            with self._editing() as status:
                status.answered_at = time.time()
                if sent_at > status.last_failure_at:
                    status.cause = None

    def on_failure(self, cause: str, retry_after_sec: float) -> None:
        """Pause every worker's calls, for at least as long as the endpoint asked."""
        with self._editing() as status:
            now = time.time()
            if status.cause is None:
                status.failing_since = status.resume_at = now
            pause_sec = retry_after_sec or pause_after(now - status.failing_since)
            status.cause = cause
            status.last_failure_at = now
            status.resume_at = max(status.resume_at, now + pause_sec)

    def cause_of_pause(self) -> str | None:
        """The kind of failure for which calls are pausing, or None if they may be sent at once."""
        return self._read().cause

    async def wait_for_turn(self, limit_sec: float) -> None:
        """Wait until the endpoint has answered again or it is this call's turn to try it, within a limit."""
        give_up_at = time.time() + limit_sec
        while (status := self._read()).cause and (now := time.time()) < give_up_at:
            if now >= status.resume_at and self._take_turn():
                return
            await asyncio.sleep(min(status.resume_at - now, give_up_at - now, _POLL_SEC))

    def _take_turn(self) -> bool:
        with self._editing() as status:
            is_free = time.time() >= status.resume_at
            if is_free:
                status.resume_at = time.time() + _TRIAL_GAP_SEC
        return is_free

    def _read(self) -> _SharedStatus:
        try:
            return _SharedStatus.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return _SharedStatus()

    @contextmanager
    def _editing(self) -> Iterator[_SharedStatus]:
        """Read the status, and write it back after the block. Other workers wait, for a moment at most."""
        with FileLock(cache_dir("locks") / "endpoint-status.lock"):
            status = self._read()
            yield status
            write_atomically(self._file, to_json(status.model_dump()))
