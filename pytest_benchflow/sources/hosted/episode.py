"""Reading the record that `vf-eval` writes of a rollout.

`vf-eval` exits with 0 even after a failed rollout, so only this record says how one went.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import BenchError, ProviderError, SandboxError, SetupError, VerifierError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import explain_invalid
from pytest_benchflow.core.reward_math import mean_reward, without_rounding_error
from pytest_benchflow.sources.reading import as_dict, as_dicts, as_text

#: Verifiers' error types that are never the model's doing.
_FAULTS: dict[str, type[BenchError]] = {
    "ProviderError": ProviderError,
    "SandboxError": SandboxError,
    "InterceptionError": SandboxError,
    "TunnelError": SandboxError,
}
_NO_FINITE_REWARD = "A reward function of the environment gave no finite number."


class EpisodeFailure(BaseModel):
    """An error that Verifiers recorded."""

    type: str = ""
    message: str = ""
    status_code: int | None = None


class _Reward(BaseModel):
    score: float | None = None
    weight: float = 1


class _Trace(BaseModel):
    """One conversation of an episode, with its rewards."""

    ok: bool = False
    errors: list[EpisodeFailure] = []
    stop_condition: str | None = None
    rewards: dict[str, _Reward | None] = {}
    metrics: dict[str, float | None] = {}
    nodes: list[dict[str, Any]] = []


class HostedEpisode(BaseModel):
    """The record that Verifiers keeps of one rollout."""

    ok: bool = False
    errors: list[EpisodeFailure] = []
    traces: list[_Trace] = []

    @property
    def failures(self) -> list[EpisodeFailure]:
        return [*(error for trace in self.traces for error in trace.errors), *self.errors]

    def events(self) -> Iterator[Event]:
        """The episode's messages as the events of a trajectory."""
        for trace in self.traces:
            for node in trace.nodes:
                yield from _message_events(as_dict(node.get("message")))

    def accept_provider_errors(self) -> None:
        """Let a trace's reward stand if its only failure is a call that the model itself made fail."""
        for trace in self.traces:
            if trace.rewards and {error.type for error in trace.errors} == {"ProviderError"}:
                trace.ok = True
        self.ok = not self.errors and all(trace.ok for trace in self.traces)

    def rewards(self, answered: bool) -> tuple[float, dict[str, float]]:
        """The episode's reward and its named rewards. Raises a `BenchError` if it failed or has none.

        A trace's reward is Verifiers' own, the weighted sum, and the episode's is the mean of those.
        `answered` says whether the model ever replied.
        """
        if not (self.ok and self.traces and all(trace.ok for trace in self.traces)):
            raise self._error(answered)
        named: dict[str, float] = {}
        totals = []
        for number, trace in enumerate(self.traces):
            weighted = []
            for name, reward in trace.rewards.items():
                if reward is None or reward.score is None:
                    raise VerifierError(_NO_FINITE_REWARD)
                score = reward.score or 0
                weighted.append(score * reward.weight)
                named[f"{name}_{number}" if number else name] = score
            total = sum(weighted)
            if not math.isfinite(total):
                raise VerifierError(_NO_FINITE_REWARD)
            if weighted:
                totals.append(without_rounding_error(total))
        if not totals:
            raise VerifierError("The environment gave no reward. Give its task a reward function.")
        mean = mean_reward(totals)
        return mean, {**named, "reward": mean}

    def _error(self, answered: bool) -> BenchError:
        """Our error for a failed episode, chosen by the type of its last failure."""
        failures = self.failures
        last = failures[-1] if failures else EpisodeFailure(type="Error", message="it gave no cause")
        error_class = _FAULTS.get(last.type, VerifierError if answered else SetupError)
        return error_class(f"The environment's rollout failed. {last.type}: {last.message[-2000:]}")


def _message_events(message: dict[str, Any]) -> Iterator[Event]:
    role = message.get("role")
    content = as_text(message.get("content"))
    if thought := as_text(message.get("reasoning_content")):
        yield Event(type="thought", text=thought)
    if role == "tool":
        yield Event(type="tool_result", text=content, call_id=as_text(message.get("tool_call_id")))
    elif content and role == "assistant":
        yield Event(type="message", text=content)
    elif content and role == "user":
        yield Event(type="prompt", text=content)
    elif content:
        yield Event(type="notice", text=content)
    for call in as_dicts(message.get("tool_calls")):
        yield Event(
            type="tool_call",
            call_id=as_text(call.get("id")),
            name=as_text(call.get("name")),
            arguments=as_dict(call.get("arguments")),
        )


def read_episode(file: Path) -> HostedEpisode | None:
    """The last episode in a JSON Lines file of `vf-eval`'s, or None if it is missing or empty."""
    lines = file.read_bytes().splitlines() if file.is_file() else []
    try:
        return HostedEpisode.model_validate_json(lines[-1]) if lines else None
    except ValidationError as error:
        problem = explain_invalid(error).splitlines()[0]
        raise VerifierError(f"vf-eval's {file.name} cannot be read ({problem}). Check its version.") from None
