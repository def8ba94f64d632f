"""Finding that a model call has stalled: the endpoint holds the connection, and the reply does not come.

A model that thinks in silence looks the same, and a call that is stopped is paid for again. So the limits are
generous, and they double with each stall.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

#: However short the agent's time limit, a call may be silent for this long.
_LEAST_SILENCE_SEC = 30
#: Stands in for the time limit of a caller that has none.
_UNLIMITED_SEC = 3600
#: A reply that is not streamed is silent until it is whole, so it gets this many times as long.
_UNSTREAMED_FACTOR = 3
_LEAST_TRIES = 3


@dataclass
class StallLimits:
    """The limits on the silence of one caller's calls. None is longer than the agent's own time limit."""

    #: `--bench-model-stall-sec`.
    first_limit_sec: float
    agent_limit_sec: float | None
    # These count from the last answer.
    _stalls: int = 0
    _stalled_sec: float = 0

    @property
    def longest_sec(self) -> float:
        """A call that has no content for this long would have used up the agent's time in any case."""
        return max(self.agent_limit_sec or _UNLIMITED_SEC, _LEAST_SILENCE_SEC)

    @property
    def exhausted(self) -> bool:
        """Whether calls have stalled for so long that another try is pointless."""
        return self._stalls >= _LEAST_TRIES and self._stalled_sec >= 2 * self.longest_sec

    def silence_sec(self, streamed: bool) -> float:
        """How long the next attempt may go without a byte."""
        limit_sec: float = self.first_limit_sec * 2**self._stalls
        return min(limit_sec if streamed else limit_sec * _UNSTREAMED_FACTOR, self.longest_sec)

    def on_stall(self, seconds: float) -> None:
        self._stalls += 1
        self._stalled_sec += seconds

    def on_answer(self) -> None:
        self._stalls = 0
        self._stalled_sec = 0


class StallTimer:
    """The watch over one attempt's silences. Whoever reads the reply calls `on_bytes` and `on_content`."""

    def __init__(self, silence_sec: float, no_content_sec: float) -> None:
        self._silence_sec = silence_sec
        self._no_content_sec = no_content_sec
        self.last_content_at = self._last_bytes_at = time.monotonic()
        #: The longest that the attempt has gone without content.
        self.longest_gap_sec = 0.0
        self._scope = asyncio.timeout(None)
        self._next_check: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Run a block, and raise `TimeoutError` from it once the attempt has stalled."""
        async with self._scope:
            self._check()
            try:
                yield
            finally:
                self._cancel_check()

    def on_bytes(self) -> None:
        """The endpoint sent something, if only to keep the connection alive."""
        self._last_bytes_at = time.monotonic()

    def on_content(self) -> None:
        """The bytes that came last were part of the reply."""
        gap_sec = self._last_bytes_at - self.last_content_at
        if gap_sec > self.longest_gap_sec:
            self.longest_gap_sec = gap_sec
        self.last_content_at = self._last_bytes_at

    def expect_end(self, within_sec: float) -> None:
        """Wait only so long for the end of a stream that has given its whole reply, or an error."""
        self._no_content_sec = time.monotonic() - self.last_content_at + within_sec
        self._check()

    def _check(self) -> None:
        """End the block, or look again when it next could be due. Moving a timer for each chunk is slow."""
        self._cancel_check()
        due_at = min(self._last_bytes_at + self._silence_sec, self.last_content_at + self._no_content_sec)
        loop = asyncio.get_running_loop()
        if due_at > time.monotonic():
            self._next_check = loop.call_later(due_at - time.monotonic(), self._check)
        elif not self._scope.expired():
            self._scope.reschedule(loop.time())

    def _cancel_check(self) -> None:
        if self._next_check:
            self._next_check.cancel()
