"""Models of the Agent Trajectory Interchange Format (ATIF).

We write v1.7. The models are loose enough to read v1.0 to v1.8.
"""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import explain_invalid, read_text
from pytest_benchflow.core.result import MAX_RECORD_BYTES


class Part(BaseModel):
    """One piece of a message: text, or an image or sound that `source` points to."""

    type: str
    text: str | None = None
    source: dict[str, Any] | None = None


class ToolCall(BaseModel):
    """An agent's call of a tool."""

    tool_call_id: str
    function_name: str
    arguments: dict[str, Any] = {}


class Result(BaseModel):
    """What one tool call returned."""

    source_call_id: str | None = None
    content: str | list[Part] | None = None
    extra: dict[str, Any] | None = None


class Observation(BaseModel):
    """The results of the tool calls in one step."""

    results: list[Result] = []


class Metrics(BaseModel):
    """The tokens and cost of one step's model calls. `prompt_tokens` includes the cached ones."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None


class Step(BaseModel):
    """One entry in a trajectory: a prompt, a system notice, or an agent's reply with its tool calls."""

    step_id: int
    timestamp: datetime | None = None
    source: Literal["system", "user", "agent"]
    model_name: str | None = None
    message: str | list[Part] = ""
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None
    extra: dict[str, Any] | None = None

    @property
    def role(self) -> str:
        """The name of the role whose conversation holds this step."""
        return str((self.extra or {}).get("role", "agent"))


class AtifAgent(BaseModel):
    """The agent and model that produced a trajectory."""

    name: str
    version: str = "unknown"
    model_name: str | None = None
    tool_definitions: list[dict[str, Any]] | None = None


class FinalMetrics(BaseModel):
    """The totals of a whole trajectory."""

    total_prompt_tokens: int | None = None
    total_completion_tokens: int | None = None
    total_cached_tokens: int | None = None
    total_cost_usd: float | None = None
    total_steps: int | None = None


class Trajectory(BaseModel):
    """A rollout's whole conversation in ATIF, as stored in `trainer/atif.json`."""

    schema_version: str = Field("ATIF-v1.7", pattern=r"^ATIF-v1\.\d+$")
    session_id: str | None = None
    trajectory_id: str | None = None
    agent: AtifAgent
    steps: list[Step]
    final_metrics: FinalMetrics | None = None
    continued_trajectory_ref: str | None = None
    extra: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load an ATIF file, or raise `ConfigError` if it is not one."""
        try:
            return cls.model_validate_json(read_text(path, limit=MAX_RECORD_BYTES))
        except ValidationError as error:
            raise ConfigError(
                f"{path}: is not an ATIF v1 trajectory ({explain_invalid(error).splitlines()[0]}). "
                "Restore it from the run that wrote it."
            ) from None

    def events(self) -> Iterator[Event]:
        """Yield the conversation as `Event`s. An event's time is 0 until some step gives a timestamp."""
        time = 0.0
        for step in self.steps:
            if step.timestamp:
                time = step.timestamp.timestamp()
            for event in _events_of(step):
                event.time = time
                event.role = step.role
                yield event


def text_of(content: str | list[Part] | None) -> str:
    """The text of a message, with a placeholder for each image or sound."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(_text_of_part(part) for part in content)


def _text_of_part(part: Part) -> str:
    if part.type == "text":
        return part.text or ""
    path = (part.source or {}).get("path", "")
    return f"[{part.type}: {path}]"


def _events_of(step: Step) -> Iterator[Event]:
    if step.reasoning_content:
        yield Event(type="thought", text=step.reasoning_content)
    if text := text_of(step.message):
        if step.source == "agent":
            yield Event(type="message", text=text)
        elif step.source == "user":
            yield Event(type="prompt", text=text)
        else:
            yield Event(type="notice", text=text)
    for call in step.tool_calls or ():
        yield Event(
            type="tool_call", call_id=call.tool_call_id, name=call.function_name, arguments=call.arguments
        )
    results = step.observation.results if step.observation else []
    for result in results:
        failed = True if (result.extra or {}).get("is_error") else None
        yield Event(
            type="tool_result", call_id=result.source_call_id, text=text_of(result.content), is_error=failed
        )
