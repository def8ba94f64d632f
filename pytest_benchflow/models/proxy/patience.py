"""How long a failing model call is tried again."""

from pytest_benchflow.core.config import DEFAULT_MODEL_RETRY_SEC
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.proxy.endpoint_status import EndpointStatus
from pytest_benchflow.models.proxy.faults import ACCOUNT_REFUSED, TRANSIENT

#: For an endpoint that has answered in this job, or that says when to come back.
PATIENCE_SEC = 600.0
#: For one that has never answered but says that it is busy: a limit by the minute has passed by then.
_BUSY_FROM_THE_START_SEC = 75.0
#: For one that has never answered, and so is more likely a wrong address than an outage.
_UNPROVEN_SEC = DEFAULT_MODEL_RETRY_SEC
#: For a key or an account that is refused after it has worked, which is at times the provider's slip.
_REFUSED_ACCOUNT_SEC = 5.0
#: For a rate limit through which other calls keep getting.
_CONTENDED_SEC = 3600.0
#: However short the user's patience, a Retry-After of up to so long is waited out, for so many attempts.
_ALWAYS_HONOURED_SEC = 60.0
_ATTEMPTS_WITH_RETRY_AFTER = 3


class Patience:
    """The rules for retrying the calls to one model. `retry_sec` is `--bench-model-retry-sec`."""

    def __init__(self, status: EndpointStatus, retry_sec: float) -> None:
        self._status = status
        #: The user's own limit, which replaces those above.
        self._user_sec = None if retry_sec == DEFAULT_MODEL_RETRY_SEC else retry_sec

    def limit_sec(self, failure: Failure | None, failing_for_sec: float, *, has_answered: bool) -> float:
        """How long failures like this may go on. `has_answered` is whether the caller has had an answer."""
        kind = failure.kind if failure else "unavailable"
        has_answered = has_answered or self._status.has_proved_itself()
        if kind in ACCOUNT_REFUSED:
            limit_sec = _REFUSED_ACCOUNT_SEC if has_answered else 0
            return limit_sec if self._user_sec is None else min(limit_sec, self._user_sec)
        if self._user_sec is not None:
            return self._user_sec
        if kind not in TRANSIENT:
            return _UNPROVEN_SEC
        if kind == "rate-limit" and (since_answer_sec := self._status.seconds_since_answer()) is not None:
            # The time counts from the last answer that any call had, if that was after this one first failed.
            return min(PATIENCE_SEC + max(0, failing_for_sec - since_answer_sec), _CONTENDED_SEC)
        if has_answered or (failure and failure.retry_after_sec):
            return PATIENCE_SEC
        is_busy = kind == "rate-limit" or (failure and failure.busy)
        return _BUSY_FROM_THE_START_SEC if is_busy else _UNPROVEN_SEC

    def fails_alone(self, failure: Failure, failing_for_sec: float) -> bool:
        """Whether a call has kept failing while others were answered, so that it is no outage."""
        since_answer_sec = self._status.seconds_since_answer(any_model=True)
        if failure.kind == "rate-limit" or since_answer_sec is None:
            return False
        return failing_for_sec > max(_UNPROVEN_SEC, since_answer_sec)


def may_retry(failure: Failure, attempts: int, seconds_left: float) -> bool:
    """Whether a call that has failed `attempts` times gets another."""
    asked_sec = failure.retry_after_sec or 0
    if asked_sec > _ALWAYS_HONOURED_SEC or failure.kind in ACCOUNT_REFUSED:
        return asked_sec < seconds_left
    return seconds_left > 0 or (asked_sec > 0 and attempts < _ATTEMPTS_WITH_RETRY_AFTER)
