"""Converting one rollout to a trace, whose spans follow OpenTelemetry's GenAI conventions."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_benchflow.core.events import Event
from pytest_benchflow.core.model_call import ModelCall, read_calls
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import RolloutResult, Usage
from pytest_benchflow.exports.agent_spans import read_agent_spans
from pytest_benchflow.exports.chats import Json

_SPAN_KIND_INTERNAL = 1
_SPAN_KIND_CLIENT = 3
_STATUS_ERROR = 2
_MAX_CONTENT_LENGTH = 64 * 1024
#: Our providers that the conventions name otherwise.
_PROVIDER_NAMES = {"google": "gcp.gemini", "gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}


@dataclass(frozen=True)
class _TraceBuilder:
    """A builder of the ids and spans of one rollout's trace.

    The ids are derived from the rollout, so that exporting it again gives the same trace.
    """

    result: RolloutResult
    #: Whether the spans include what was said.
    content: bool

    @property
    def id(self) -> str:
        return short_hash(f"{self.result.rollout_dir.name} {self.result.started_at.timestamp()}", 32)

    def span_id(self, key: str) -> str:
        return short_hash(f"{self.id} {key}", 16)

    def span(
        self,
        key: str,
        parent: str | None,
        name: str,
        times: Sequence[float],
        values: Json,
        error: str | None = None,
        kind: int = _SPAN_KIND_INTERNAL,
    ) -> Json:
        """A span from the earliest of `times` to the latest, with `values` as its attributes.

        `key` identifies the span within the trace, and `parent` is its parent's key.
        """
        return {
            "traceId": self.id,
            "spanId": self.span_id(key),
            **({"parentSpanId": self.span_id(parent)} if parent else {}),
            "name": name,
            "kind": kind,
            "startTimeUnixNano": _unix_nanoseconds(min(times)),
            "endTimeUnixNano": _unix_nanoseconds(max(times)),
            "attributes": attributes({**values, "error.type": error}),
            "status": {"code": _STATUS_ERROR, "message": error} if error else {},
        }

    def content_text(self, value: Any) -> str | None:
        """Something that was said, as clipped text for an attribute.

        It is None unless content was asked for, since the conventions leave it out by default.
        """
        if not self.content or value is None:
            return None
        if isinstance(value, str):
            return value[:_MAX_CONTENT_LENGTH]
        return json.dumps(_clipped(value), ensure_ascii=False)


def to_trace(result: RolloutResult, *, content: bool = False) -> Json:
    """A rollout as an OTLP export request.

    It has spans for the rollout, its agents and their model and tool calls, and the spans that the agents
    exported themselves. With `content`, they include what was said.
    """
    trace = _TraceBuilder(result, content)
    start = result.started_at.timestamp()
    events = [
        event if event.time else event.model_copy(update={"time": start}) for event in result.trajectory
    ]
    calls = read_calls(result.rollout_dir)
    event_roles = [event.role for event in events]
    call_roles = [call.role for call in calls if call.purpose == "agent"]
    roles = list(dict.fromkeys(event_roles + call_roles))
    parents = {role: trace.span_id(f"agent {role}") for role in roles}
    exported_by_agents, dropped = read_agent_spans(
        result.rollout_dir, trace.id, parents, trace.span_id("rollout")
    )
    spans = [
        _rollout_span(trace, dropped),
        *(_agent_span(trace, role, events, calls) for role in roles),
        *(_model_call_span(trace, index, call) for index, call in enumerate(calls)),
        *_tool_spans(trace, events),
    ]
    service = {"service.name": result.runner, "service.version": result.runner_version}
    scope = {"scope": {"name": "pytest-benchflow"}, "spans": spans}
    return {
        "resourceSpans": [
            {"resource": {"attributes": attributes(service)}, "scopeSpans": [scope]},
            *exported_by_agents,
        ]
    }


def attributes(values: Json) -> list[Json]:
    """The values as OTLP's typed attributes, without those that are None."""

    def typed(value: Any) -> Json:
        if isinstance(value, bool):
            return {"boolValue": value}
        if isinstance(value, int):
            return {"intValue": str(value)}
        return {"doubleValue": value} if isinstance(value, float) else {"stringValue": str(value)}

    return [{"key": key, "value": typed(value)} for key, value in values.items() if value is not None]


def _rollout_span(trace: _TraceBuilder, dropped: int) -> Json:
    """The root span. `dropped` is how many of the agents' own export requests were malformed."""
    result = trace.result
    start = result.started_at.timestamp()
    fields = ("task", "task_digest", "agent", "model", "variant", "trial", "outcome", "sandbox", "cost_usd")
    values = {
        **{f"benchflow.{name}": getattr(result, name) for name in fields},
        **{f"benchflow.timing.{phase}": seconds for phase, seconds in result.timing.items()},
        "benchflow.suspicious": result.suspicious,
        "benchflow.discarded_cost_usd": result.discarded_usage.cost_usd if result.discarded_usage else None,
        "benchflow.provider_wait_sec": result.provider_wait_sec or None,
        "benchflow.other_models": ",".join(result.other_models) or None,
        "benchflow.dropped_agent_spans": dropped or None,
        "gen_ai.conversation.id": result.rollout_dir.name,
        "gen_ai.evaluation.name": "reward",
        "gen_ai.evaluation.score.value": result.reward,
        "gen_ai.evaluation.score.label": result.outcome,
    }
    error = None
    if not result.scored:
        error = result.fault.kind if result.fault else result.outcome
    return trace.span(
        "rollout",
        None,
        f"rollout {result.task}",
        [start, start + result.timing.get("total", 0)],
        values,
        error,
    )


def _agent_span(trace: _TraceBuilder, role: str, events: Sequence[Event], calls: Sequence[ModelCall]) -> Json:
    """The span of one role's agent, which covers that role's events and model calls."""
    result = trace.result
    role_events = [event for event in events if event.role == role]
    role_calls = [call for call in calls if call.role == role and call.purpose == "agent"]
    # Where the role has no record, the rollout's own agent and model stand in.
    record = next((record for record in result.roles if record.name == role), result)
    if usages := [call.usage for call in role_calls if call.usage]:
        usage: Usage | None = sum(usages, Usage())
    elif len(result.roles) <= 1:
        usage = result.usage
    else:
        usage = None
    prompts = _messages(role_events, "prompt", {"role": "user"})
    replies = _messages(role_events, "message", {"role": "assistant", "finish_reason": "stop"})
    values = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": record.agent,
        "gen_ai.provider.name": _provider_name(role_calls[0]) if role_calls else None,
        "gen_ai.request.model": record.model,
        "gen_ai.conversation.id": result.rollout_dir.name,
        "benchflow.role": role,
        **_usage_attributes(usage),
        "gen_ai.input.messages": trace.content_text(prompts),
        "gen_ai.output.messages": trace.content_text(replies),
    }
    times = [event.time for event in role_events]
    for call in role_calls:
        times += _start_and_end(call)
    error = result.agent_fault.kind if result.agent_fault else None
    return trace.span(f"agent {role}", "rollout", f"invoke_agent {record.agent}", times, values, error)


def _model_call_span(trace: _TraceBuilder, index: int, call: ModelCall) -> Json:
    response = call.response or {}
    values = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _provider_name(call),
        "gen_ai.request.model": call.model,
        "gen_ai.response.model": response.get("model") or response.get("modelVersion"),
        "gen_ai.response.id": response.get("id") or response.get("responseId"),
        "gen_ai.conversation.id": trace.result.rollout_dir.name,
        "benchflow.purpose": call.purpose,
        **_usage_attributes(call.usage),
    }
    parent = f"agent {call.role}" if call.purpose == "agent" else "rollout"
    return trace.span(
        f"call {index}",
        parent,
        f"chat {call.model}",
        _start_and_end(call),
        values,
        error=call.error.kind if call.error else None,
        kind=_SPAN_KIND_CLIENT,
    )


def _tool_spans(trace: _TraceBuilder, events: Sequence[Event]) -> Iterator[Json]:
    """A span for each tool call, from the call to its result."""
    answers: dict[tuple[str, str | None], Event] = {}
    # Backwards, so that a call meets the nearest result after it even where an id is used twice.
    for index, event in reversed(list(enumerate(events))):
        if event.type == "tool_result":
            answers[event.role, event.call_id] = event
        elif event.type == "tool_call":
            answer = answers.pop((event.role, event.call_id), None)
            values = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": event.name,
                "gen_ai.tool.call.id": event.call_id,
                "gen_ai.tool.call.arguments": trace.content_text(event.arguments),
                "gen_ai.tool.call.result": trace.content_text(answer.text if answer else None),
            }
            times = [event.time, answer.time] if answer else [event.time]
            error = "tool_error" if answer and answer.is_error else None
            yield trace.span(
                f"tool {index}", f"agent {event.role}", f"execute_tool {event.name}", times, values, error
            )


def _provider_name(call: ModelCall) -> str:
    return _PROVIDER_NAMES.get(call.provider, call.provider)


def _unix_nanoseconds(seconds: float) -> str:
    """A time as OTLP/JSON writes it. It is rounded to microseconds, beyond which a float is not exact."""
    microseconds = round(seconds * 1e6)
    return str(microseconds * 1000)


def _start_and_end(call: ModelCall) -> tuple[float, float]:
    return call.started_at.timestamp(), call.started_at.timestamp() + call.duration_sec


def _usage_attributes(usage: Usage | None) -> Json:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "benchflow.cost_usd": usage.cost_usd,
    }


def _messages(events: Sequence[Event], kind: str, message_fields: Json) -> list[Json]:
    """The events of one type as the conventions' messages, each with `message_fields` added."""
    return [
        {**message_fields, "parts": [{"type": "text", "content": event.text}]}
        for event in events
        if event.type == kind
    ]


def _clipped(value: Any) -> Any:
    """A JSON value with every string in it cut to the limit on content."""
    if isinstance(value, dict):
        return {key: _clipped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_clipped, value))
    return value[:_MAX_CONTENT_LENGTH] if isinstance(value, str) else value
