"""The Agent Trajectory Interchange Format: v1.7 as we write it, loose enough to read v1.0 to v1.8."""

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
    type: str
    text: str | None = None
    source: dict[str, Any] | None = None


class ToolCall(BaseModel):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any] = {}


class Result(BaseModel):
    source_call_id: str | None = None
    content: str | list[Part] | None = None
    extra: dict[str, Any] | None = None


class Observation(BaseModel):
    results: list[Result] = []


class Metrics(BaseModel):
    """`prompt_tokens` includes the cached ones."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None


class Step(BaseModel):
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
        return str((self.extra or {}).get("role", "agent"))


class AtifAgent(BaseModel):
    name: str
    version: str = "unknown"
    model_name: str | None = None
    tool_definitions: list[dict[str, Any]] | None = None


class FinalMetrics(BaseModel):
    total_prompt_tokens: int | None = None
    total_completion_tokens: int | None = None
    total_cached_tokens: int | None = None
    total_cost_usd: float | None = None
    total_steps: int | None = None


class Trajectory(BaseModel):
    """`trainer/atif.json`."""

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
        try:
            return cls.model_validate_json(read_text(path, limit=MAX_RECORD_BYTES))
        except ValidationError as error:
            raise ConfigError(
                f"{path}: is not an ATIF v1 trajectory ({explain_invalid(error).splitlines()[0]}). "
                "Restore it from the run that wrote it."
            ) from None

    def events(self) -> Iterator[Event]:
        """The conversation in our own shape. An event's time is 0 where no step has given one yet."""
        time = 0.0
        for step in self.steps:
            time = step.timestamp.timestamp() if step.timestamp else time
            for event in _events(step):
                event.time, event.role = time, step.role
                yield event


def text_of(content: str | list[Part] | None) -> str:
    """The text of a message, with a placeholder for each image or sound."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(
        (part.text or "") if part.type == "text" else f"[{part.type}: {(part.source or {}).get('path', '')}]"
        for part in content
    )


def _events(step: Step) -> Iterator[Event]:
    if step.reasoning_content:
        yield Event(type="thought", text=step.reasoning_content)
    if text := text_of(step.message):
        agent = step.source == "agent"
        yield Event(type="message" if agent else "prompt" if step.source == "user" else "notice", text=text)
    for call in step.tool_calls or ():
        yield Event(
            type="tool_call", call_id=call.tool_call_id, name=call.function_name, arguments=call.arguments
        )
    for result in step.observation.results if step.observation else ():
        failed = bool((result.extra or {}).get("is_error")) or None
        yield Event(
            type="tool_result", call_id=result.source_call_id, text=text_of(result.content), is_error=failed
        )
