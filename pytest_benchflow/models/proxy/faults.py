"""Whether a role's failed calls were the provider's fault, and whether to go on waiting."""

import time
from collections import defaultdict
from dataclasses import dataclass

from pytest_benchflow.core.errors import AgentError, BenchError, ProviderError
from pytest_benchflow.models.dialects.wire import ModelRequest
from pytest_benchflow.models.proxy.calls import Failure

#: Whether a call offers tools, and whether it asks for the chosen model. The conversation is the calls of
#: the highest rank seen, and the others, such as those for a title, are side calls.
Rank = tuple[bool, bool]
_SURELY_MAIN: Rank = (True, True)
#: So many failures in a row end the rollout where one alone proves too little.
_STRIKES = 3
#: Failures that waiting may cure, and those that it will not.
TRANSIENT = ("rate-limit", "unavailable", "cut")
_LASTING = ("auth", "quota", "not-found")
_EXPLANATIONS = {
    "auth": ("refused the key", "Check {key}."),
    "quota": ("says that the account's quota is spent", "Add credit or wait, then pass --bench-resume."),
    "not-found": ("has no such model or path", "Check --model, --bench-base-url and --bench-dialect."),
    "rate-limit": (
        "stayed over its rate limit",
        "Set --bench-max-inflight, or raise --bench-model-retry-sec.",
    ),
    "unavailable": ("gave no answer", "Check that it is up, or raise --bench-model-retry-sec."),
    "cut": ("broke off its answer", "Check the endpoint and the network, then pass --bench-resume."),
    "request": (
        "rejected the request",
        "--bench-sampling and --bench-extra-body can change or drop a field.",
    ),
}


@dataclass
class _Streak:
    """The failures of one rank since its last success."""

    since: float | None = None
    count: int = 0
    last: BenchError | None = None
    in_flight: int = 0
    ever_answered: bool = False


class FaultTracker:
    """The calls of one role."""

    def __init__(self, model: str | None, patience_sec: float) -> None:
        self._model = model
        self._patience_sec = patience_sec
        self._streaks: defaultdict[Rank, _Streak] = defaultdict(_Streak)
        self._unanswered_since: float | None = None
        self._heard = False
        self.answers = 0
        #: The conversation's last reply called tools, so its agent owes the model another call.
        self._unfinished = False
        self._side_fault: BenchError | None = None

    def busy(self) -> bool:
        return any(streak.in_flight for streak in self._streaks.values())

    def rank(self, with_tools: bool, model: str) -> Rank:
        return with_tools, model == self._model

    def begin(self, ask: ModelRequest) -> Rank:
        rank = self.rank(bool(ask.tools), ask.model)
        self._streaks[rank].in_flight += 1
        return rank

    def end(self, rank: Rank) -> None:
        self._streaks[rank].in_flight -= 1

    def sent(self) -> None:
        self._unanswered_since = self._unanswered_since or time.monotonic()

    def heard(self, rank: Rank) -> None:
        """A reply has begun, so if time runs out now, that is no longer the earlier failure's doing."""
        self._heard, self._streaks[rank].last = True, None

    def is_side(self, rank: Rank) -> bool:
        return rank < max(self._streaks)

    def ever_answered(self, rank: Rank) -> bool:
        return self._streaks[rank].ever_answered

    def answered(self, rank: Rank, with_calls: bool = False) -> None:
        self.answers += 1
        self._heard, self._side_fault = True, None
        if not self.is_side(rank):
            self._unfinished = with_calls
        self._forgive(rank)

    def _forgive(self, rank: Rank) -> None:
        self._streaks[rank] = _Streak(in_flight=self._streaks[rank].in_flight, ever_answered=True)

    def stumbled(self, rank: Rank, error: BenchError) -> float:
        """Note a failed attempt. Gives the seconds of patience that are left."""
        streak = self._streaks[rank]
        streak.since, streak.last = streak.since or time.monotonic(), error
        return streak.since + self._patience_sec - time.monotonic()

    def failed(self, rank: Rank, failure: Failure, error: BenchError, exhausted: bool) -> bool:
        """Note a failure that the caller sees. Gives whether the rollout must stop now."""
        self._heard = True
        if error.graded:
            self._forgive(rank)
            self._streaks[rank].last = error
            return False
        streak, out_of_patience = self._streaks[rank], self.stumbled(rank, error) <= 0
        streak.count += 1
        # A model that has answered exists, so its 404 is about something that the request named.
        final = exhausted or (
            failure.kind in _LASTING and not (failure.kind == "not-found" and streak.ever_answered)
        )
        if rank == _SURELY_MAIN and final:
            return True
        if self.is_side(rank) and failure.kind not in ("request", "not-found"):
            self._side_fault = error
        if self.is_side(rank) or streak.in_flight > 1:
            return False
        return streak.count >= _STRIKES and (final or out_of_patience)

    def unrecovered(self) -> BenchError | None:
        if not self._streaks:
            return None
        # An agent that stops in mid-work just after a side call failed needed that call, as for a summary.
        error = self._streaks[max(self._streaks)].last or (self._side_fault if self._unfinished else None)
        waited = time.monotonic() - (self._unanswered_since or time.monotonic())
        if error is None and not self._heard and waited > self._patience_sec:
            return ProviderError(f"The model's endpoint sent nothing in {waited:.0f} s. Check that it is up.")
        return error


def explain(failure: Failure, status: int | None, host: str, key: str) -> BenchError:
    """A failure as the error that it is, if nothing better follows."""
    if failure.kind == "overflow":
        return AgentError(
            f"The conversation outgrew the model's context: {failure.message}", kind="agent-overflow"
        )
    if failure.kind == "refusal":
        return AgentError(failure.message, kind="agent-refusal")
    what, remedy = _EXPLANATIONS[failure.kind]
    detail = f"HTTP {status}: {failure.message}" if status and status != 200 else failure.message
    return ProviderError(
        f"The model's endpoint at {host} {what} ({detail}). {remedy.format(key=key)}",
        retryable=failure.kind not in (*_LASTING, "request"),
    )
