"""The pauses between the attempts at one model call, and the record of the time that they take."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from pytest_benchflow.core import layout
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.proxy import ledger
from pytest_benchflow.models.proxy.call_attempt import CallAttempt
from pytest_benchflow.models.proxy.endpoint_status import EndpointStatus, pause_after
from pytest_benchflow.models.proxy.faults import TRANSIENT, CallRank
from pytest_benchflow.models.proxy.patience import Patience, may_retry
from pytest_benchflow.models.proxy.route_state import RouteState

#: A call that has been silent for this long may turn out to have stalled.
_SUSPECT_SILENCE_SEC = 2
#: A silence in a call that is answered counts as a wait where it is this much longer than the reply explains,
#: at so many tokens a second.
_UNEXPLAINED_SILENCE_SEC = 10
_SLOW_TOKENS_PER_SEC = 20
#: A shorter pause before the first attempt is not worth recording.
_NEGLIGIBLE_SEC = 0.05
#: A call is given up after so many replies that were aborted or unreadable, since each is paid for.
_MAX_DISCARDED_REPLIES = 8
#: An endpoint that has never sent anything gets only so many tries.
_TRIES_IF_ALWAYS_SILENT = 2


class Retries:
    """The timing of one call's attempts: when to make the next, when to stop, and what counts as a wait.

    `caller_timeout_sec` is how long the caller says that it waits for a response, if it says.
    """

    def __init__(
        self, route: RouteState, rank: CallRank, status: EndpointStatus, caller_timeout_sec: float | None
    ) -> None:
        #: The call has been paused, or has failed, so some of its time has not been the model's.
        self.was_delayed = False
        #: The retries were left to the caller, which would not have waited for the next.
        self.left_to_caller = False
        self._started_at = time.monotonic()
        # A caller with a timeout is kept waiting for half of it, which leaves the other half for a reply.
        timeouts = [each for each in (caller_timeout_sec, route.hung_up_after_sec) if each]
        self._hold_until = self._started_at + min(timeouts, default=math.inf) / 2
        self._route = route
        self._rank = rank
        self._status = status
        self._patience = Patience(status, route.config.model_retry_sec)
        self._failing_since = route.faults.failing_since(rank)
        self._main_calls_before = route.faults.main_call_count
        self._began_beside_main = route.faults.higher_call_in_flight(rank)
        #: The attempt under way, or None during a pause.
        self._attempt: CallAttempt | None = None
        #: Calls of its rank have already been failing for longer than they are waited for.
        self._is_futile = self._failing_since is not None and self.seconds_left(None) <= 0
        self._has_told_user = False
        self._discarded_replies = 0
        self._sent_at = 0.0

    async def wait_for_turn(self) -> None:
        """Pause before the first attempt, if other calls have found the endpoint failing."""
        if cause := self._status.cause_of_pause():
            start = time.monotonic()
            self._tell_user(cause)
            try:
                await self._status.wait_for_turn(min(self.seconds_left(None), self._hold_until - start))
            finally:
                self._record_delay(cause, start)

    @asynccontextmanager
    async def in_flight_slot(self, host: str) -> AsyncIterator[None]:
        """Wait until `--bench-max-inflight` lets another call go to `host`, and count it for a block."""
        async with AsyncExitStack() as stack:
            start = time.monotonic()
            try:
                await stack.enter_async_context(ledger.in_flight_slot(host, self._route.config.max_inflight))
            finally:
                self._record_delay("queue", start)
            yield

    def on_attempt_start(self, attempt: CallAttempt) -> None:
        self._attempt = attempt
        self._sent_at = time.time()

    def on_content(self) -> None:
        """Tell the job's other workers that the endpoint answers."""
        self._status.on_answer(self._sent_at)

    def on_reply(self, output_tokens: int) -> None:
        """Record the part of an answered attempt's longest silence that its thinking does not explain."""
        assert self._attempt
        self._route.stalls.on_answer()
        unexplained_sec = self._attempt.timer.longest_gap_sec - output_tokens / _SLOW_TOKENS_PER_SEC
        if unexplained_sec > _UNEXPLAINED_SILENCE_SEC:
            self._record("stall", time.monotonic() - unexplained_sec)

    def on_attempt_failed(self, failure: Failure, *, stalled: bool) -> None:
        """Record an attempt that the provider failed, all of whose time is lost."""
        assert self._attempt
        started_at = self._attempt.started_at
        self._discarded_replies += self._attempt.got_whole_reply
        self._attempt = None
        self.was_delayed = True
        self._failing_since = self._failing_since or time.monotonic()
        if stalled:
            self._route.stalls.on_stall(time.monotonic() - started_at)
        self._record("stall" if stalled else failure.kind, started_at, is_failure=True)

    async def pause_for_retry(self, failure: Failure, attempts: int, *, stalled: bool) -> bool:
        """Pause until the next attempt. Returns False, at once, where there is to be none."""
        if stalled:
            if attempts >= _TRIES_IF_ALWAYS_SILENT and not self._endpoint_has_answered():
                return False
            return self._route.config.model_retry_sec != 0 and not self._route.stalls.exhausted
        seconds_left = self.seconds_left(failure)
        # An agent can do without most side calls, and must not be kept waiting for one that will never pass.
        is_side_call = self._route.faults.is_side_call(self._rank)
        if is_side_call and self._patience.fails_alone(failure, self._failing_for_sec):
            return False
        if failure.final or self._discarded_replies >= _MAX_DISCARDED_REPLIES:
            return False
        if not may_retry(failure, attempts, seconds_left):
            return False

        asked_sec = failure.retry_after_sec or 0
        start = time.monotonic()
        if failure.kind in TRANSIENT:
            self._status.on_failure(failure.kind, asked_sec)
        pause_sec = asked_sec or min(seconds_left, pause_after(self._failing_for_sec))
        if start + pause_sec > self._hold_until:
            self.left_to_caller = True
            return False
        self._tell_user(failure.kind)
        try:
            await asyncio.sleep(pause_sec)
            hold_sec = self._hold_until - time.monotonic()
            await self._status.wait_for_turn(min(self.seconds_left(failure), hold_sec))
        finally:
            self._record(failure.kind, start)
        return True

    def on_hang_up(self) -> None:
        """Learn how long the caller waits, from its giving up on a call that was being delayed."""
        waited_sec = time.monotonic() - self._started_at
        if self.was_delayed and waited_sec > _SUSPECT_SILENCE_SEC and self._holds_up_caller():
            self._route.hung_up_after_sec = waited_sec

    def on_failure_passed_on(self, failure: Failure) -> None:
        if failure.kind in TRANSIENT and self._holds_up_caller():
            self._route.waits.on_failure_passed_on(failure.kind)

    def seconds_left(self, failure: Failure | None) -> float:
        """How much longer failures like this may go on. It is negative once the time is over."""
        has_answered = self._route.faults.ever_answered(self._rank)
        failing_for_sec = self._failing_for_sec
        return self._patience.limit_sec(failure, failing_for_sec, has_answered=has_answered) - failing_for_sec

    def is_held_up(self, overdue_sec: float) -> bool:
        """Whether the time by which the caller is past its limit may yet prove a wait for the provider."""
        attempt = self._attempt
        if not self._holds_up_caller():
            return False
        if attempt is None or (self.was_delayed and not attempt.has_content):
            return True
        if not self._endpoint_has_answered():
            return False  # Nothing suggests that it ever will.
        silent_sec = time.monotonic() - attempt.timer.last_content_at
        earlier_silence_sec = attempt.timer.longest_gap_sec
        return silent_sec > _SUSPECT_SILENCE_SEC or earlier_silence_sec > max(
            _UNEXPLAINED_SILENCE_SEC, overdue_sec
        )

    @property
    def _failing_for_sec(self) -> float:
        return time.monotonic() - self._failing_since if self._failing_since else 0

    def _endpoint_has_answered(self) -> bool:
        return self._route.faults.reached_model() or self._status.has_proved_itself()

    def _holds_up_caller(self) -> bool:
        """Whether the caller is waiting for this call. It is not for a side call, if its main one goes on."""
        faults = self._route.faults
        if not faults.is_side_call(self._rank):
            return True
        if self._is_futile:
            return False
        return not self._began_beside_main and faults.main_call_count == self._main_calls_before

    def _tell_user(self, cause: str) -> None:
        """Say once, in the agent's log and its live output, why nothing is happening."""
        route = self._route
        if not self._has_told_user and route.purpose == "agent" and self._holds_up_caller():
            self._has_told_user = True
            with route.journal.log(layout.AGENT_LOG, route.role) as log:
                log(f"[The proxy is waiting for the model's provider: {cause}]\n".encode())

    def _record_delay(self, cause: str, start: float) -> None:
        if time.monotonic() - start > _NEGLIGIBLE_SEC:
            self.was_delayed = True
            self._record(cause, start)

    def _record(self, cause: str, start: float, *, is_failure: bool = False) -> None:
        if self._holds_up_caller():
            self._route.waits.add(cause, start, is_failure=is_failure)
