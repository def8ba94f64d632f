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
from pydantic import BaseModel, TypeAdapter, ValidationError

from pytest_benchflow.core import layout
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
#: An endpoint that has failed for this long is taken to be gone, so that later rollouts do not wait for it.
_GONE_AFTER_SEC = 1800
#: A longer Retry-After may concern one request alone, so other calls then ask for themselves.
_LONGEST_SHARED_WAIT_SEC = 60


class _SharedStatus(BaseModel):
    """What the workers know of one model. Times are seconds since the epoch."""

    answered_at: float = 0
    #: The kind of the last failure, or None if the endpoint has answered since.
    cause: str | None = None
    failing_since: float = 0
    last_failure_at: float = 0
    resume_at: float = 0


#: The content of the file that they share, by the model's name.
_STATUS_FILE = TypeAdapter(dict[str, _SharedStatus])


def pause_after(failing_for_sec: float) -> float:
    """How long to pause before the next try, when failures have lasted so long."""
    return min(max(failing_for_sec, _SHORTEST_PAUSE_SEC), _LONGEST_PAUSE_SEC) * random.uniform(0.8, 1.2)


class EndpointStatus:
    """The status of one model at one host, kept in a hidden file in `folder`. Rate limits are by model."""

    def __init__(self, folder: Path, host: str, model: str) -> None:
        self._file = folder.absolute() / layout.ENDPOINT_STATUS.replace("*", short_hash(host, 12))
        self._model = model

    def seconds_since_answer(self, *, any_model: bool = False) -> float | None:
        """How long ago a worker had an answer from the model, or `any_model` at its host. None if never."""
        statuses = self._read_all().values() if any_model else [self._read()]
        answered_at = max((status.answered_at for status in statuses), default=0)
        return time.time() - answered_at if answered_at else None

    def has_proved_itself(self) -> bool:
        """Whether the host has answered in this job, and the model has not long been failing since."""
        status = self._read()
        if status.cause and status.last_failure_at - status.failing_since > _GONE_AFTER_SEC:
            return False
        return self.seconds_since_answer(any_model=True) is not None

    def on_answer(self, sent_at: float) -> None:
        """Record an answer to a call sent at `sent_at`. One sent before the last failure ends no pause."""
        status = self._read()
        if status.cause or time.time() - status.answered_at > _ANSWER_PRECISION_SEC:
            with self._editing() as status:
                status.answered_at = time.time()
                if sent_at > status.last_failure_at:
                    status.cause = None

    def on_failure(self, cause: str, retry_after_sec: float) -> None:
        """Pause every worker's calls, for as long as the endpoint asked, up to a limit."""
        with self._editing() as status:
            now = time.time()
            if status.cause is None:
                status.failing_since = status.resume_at = now
            pause_sec = min(retry_after_sec, _LONGEST_SHARED_WAIT_SEC) or pause_after(
                now - status.failing_since
            )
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
        return self._read_all().get(self._model) or _SharedStatus()

    def _read_all(self) -> dict[str, _SharedStatus]:
        try:
            return _STATUS_FILE.validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return {}

    @contextmanager
    def _editing(self) -> Iterator[_SharedStatus]:
        """Read the status, and write it back after the block. Other workers wait, for a moment at most."""
        with FileLock(cache_dir("locks") / "endpoint-status.lock"):
            statuses = self._read_all()
            yield statuses.setdefault(self._model, _SharedStatus())
            write_atomically(self._file, to_json(_STATUS_FILE.dump_python(statuses)))
