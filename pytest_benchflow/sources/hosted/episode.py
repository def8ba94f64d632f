"""What `vf-eval` wrote. It exits 0 after a failed rollout, so only this says how one went."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import BenchError, ProviderError, SandboxError, SetupError, VerifierError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import explain_invalid
from pytest_benchflow.sources.reading import table, tables, text

#: Verifiers' error types that are never the model's doing.
_FAULTS: dict[str, type[BenchError]] = {
    "ProviderError": ProviderError,
    "SandboxError": SandboxError,
    "InterceptionError": SandboxError,
    "TunnelError": SandboxError,
}


class EpisodeFailure(BaseModel):
    type: str = ""
    message: str = ""
    status_code: int | None = None


class _Reward(BaseModel):
    score: float | None = None
    weight: float = 1


class _Trace(BaseModel):
    ok: bool = False
    errors: list[EpisodeFailure] = []
    stop_condition: str | None = None
    rewards: dict[str, _Reward | None] = {}
    metrics: dict[str, float | None] = {}
    nodes: list[dict[str, Any]] = []


class Episode(BaseModel):
    ok: bool = False
    errors: list[EpisodeFailure] = []
    traces: list[_Trace] = []

    @property
    def failures(self) -> list[EpisodeFailure]:
        return [*(error for trace in self.traces for error in trace.errors), *self.errors]

    def events(self) -> Iterator[Event]:
        for message in (table(node.get("message")) for trace in self.traces for node in trace.nodes):
            role, said = message.get("role"), text(message.get("content"))
            if thought := text(message.get("reasoning_content")):
                yield Event(type="thought", text=thought)
            if role == "tool":
                yield Event(type="tool_result", text=said, call_id=text(message.get("tool_call_id")))
            elif said:
                yield Event(
                    type="message" if role == "assistant" else "prompt" if role == "user" else "notice",
                    text=said,
                )
            for call in tables(message.get("tool_calls")):
                arguments = table(call.get("arguments"))
                yield Event(
                    type="tool_call",
                    call_id=text(call.get("id")),
                    name=text(call.get("name")),
                    arguments=arguments,
                )

    def rewards(self, answered: bool) -> tuple[float, dict[str, float]]:
        """Verifiers' own reward, the weighted sum. `answered` says whether the model ever replied."""
        if not (self.ok and self.traces and all(trace.ok for trace in self.traces)):
            last = (
                self.failures[-1]
                if self.failures
                else EpisodeFailure(type="Error", message="it gave no cause")
            )
            kind = _FAULTS.get(last.type, VerifierError if answered else SetupError)
            raise kind(f"The environment's rollout failed. {last.type}: {last.message[-2000:]}")
        named: dict[str, float] = {}
        totals = []
        for number, trace in enumerate(self.traces):
            parts = {name: each for name, each in trace.rewards.items() if each and each.score is not None}
            total = sum((each.score or 0) * each.weight for each in parts.values())
            if len(parts) < len(trace.rewards) or not math.isfinite(total):
                raise VerifierError("A reward function of the environment gave no finite number.")
            totals += [round(total, 12)] if parts else []
            named |= {f"{name}_{number}" if number else name: each.score or 0 for name, each in parts.items()}
        if not totals:
            raise VerifierError("The environment gave no reward. Give its task a reward function.")
        return fmean(totals), {**named, "reward": fmean(totals)}


def read_episode(file: Path) -> Episode | None:
    lines = file.read_bytes().splitlines() if file.is_file() else []
    try:
        return Episode.model_validate_json(lines[-1]) if lines else None
    except ValidationError as error:
        problem = explain_invalid(error).splitlines()[0]
        raise VerifierError(f"vf-eval's {file.name} cannot be read ({problem}). Check its version.") from None
