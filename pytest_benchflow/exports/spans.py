"""One rollout as spans under OpenTelemetry's GenAI conventions."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_benchflow.core.events import Event
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import RolloutResult, Usage
from pytest_benchflow.exports.agent_spans import joined_spans
from pytest_benchflow.exports.chats import Json
from pytest_benchflow.models.proxy.calls import ModelCall, read_calls

_INTERNAL, _CLIENT = 1, 3
_ERROR = 2
_MAX_CONTENT = 64 * 1024
#: Our providers that the conventions name otherwise.
_PROVIDERS = {"google": "gcp.gemini", "gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}


@dataclass(frozen=True)
class _TraceBuilder:
    """Ids follow from the rollout, so that exporting it again gives the same trace."""

    result: RolloutResult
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
    ) -> Json:
        return {
            "traceId": self.id,
            "spanId": self.span_id(key),
            **({"parentSpanId": self.span_id(parent)} if parent else {}),
            "name": name,
            "kind": _CLIENT if key.startswith("call") else _INTERNAL,
            "startTimeUnixNano": str(round(min(times) * 1e6) * 1000),
            "endTimeUnixNano": str(round(max(times) * 1e6) * 1000),
            "attributes": attributes({**values, "error.type": error}),
            "status": {"code": _ERROR, "message": error} if error else {},
        }

    def text(self, value: Any) -> str | None:
        """The conventions leave what was said out of a trace unless it is asked for."""
        if not self.content or value is None:
            return None
        return (
            value[:_MAX_CONTENT]
            if isinstance(value, str)
            else json.dumps(_clipped(value), ensure_ascii=False)
        )


def to_trace(result: RolloutResult, *, content: bool = False) -> Json:
    """An OTLP export request: the rollout, its agents, their model and tool calls, and their own spans."""
    trace, start = _TraceBuilder(result, content), result.started_at.timestamp()
    events = [
        event if event.time else event.model_copy(update={"time": start}) for event in result.trajectory
    ]
    calls = read_calls(result.rollout_dir)
    roles = list(dict.fromkeys([*(e.role for e in events), *(c.role for c in calls if c.purpose == "agent")]))
    parents = {role: trace.span_id(f"agent {role}") for role in roles}
    theirs, dropped = joined_spans(result.rollout_dir, trace.id, parents, trace.span_id("rollout"))
    spans = [
        _root(trace, dropped),
        *(_agent(trace, role, events, calls) for role in roles),
        *(_chat(trace, index, call) for index, call in enumerate(calls)),
        *_tools(trace, events),
    ]
    service = {"service.name": result.runner, "service.version": result.runner_version}
    scope = {"scope": {"name": "pytest-benchflow"}, "spans": spans}
    return {
        "resourceSpans": [{"resource": {"attributes": attributes(service)}, "scopeSpans": [scope]}, *theirs]
    }


def attributes(values: Json) -> list[Json]:
    def typed(value: Any) -> Json:
        if isinstance(value, bool):
            return {"boolValue": value}
        if isinstance(value, int):
            return {"intValue": str(value)}
        return {"doubleValue": value} if isinstance(value, float) else {"stringValue": str(value)}

    return [{"key": key, "value": typed(value)} for key, value in values.items() if value is not None]


def _root(trace: _TraceBuilder, dropped: int) -> Json:
    result, start = trace.result, trace.result.started_at.timestamp()
    own = ("task", "task_digest", "agent", "model", "variant", "trial", "outcome", "sandbox", "cost_usd")
    values = {
        **{f"benchflow.{name}": getattr(result, name) for name in own},
        **{f"benchflow.timing.{phase}": seconds for phase, seconds in result.timing.items()},
        "benchflow.dropped_agent_spans": dropped or None,
        "gen_ai.conversation.id": result.rollout_dir.name,
        "gen_ai.evaluation.name": "reward",
        "gen_ai.evaluation.score.value": result.reward,
        "gen_ai.evaluation.score.label": result.outcome,
    }
    error = None if result.scored else result.fault.kind if result.fault else result.outcome
    return trace.span(
        "rollout",
        None,
        f"rollout {result.task}",
        [start, start + result.timing.get("total", 0)],
        values,
        error,
    )


def _agent(trace: _TraceBuilder, role: str, events: Sequence[Event], calls: Sequence[ModelCall]) -> Json:
    result = trace.result
    said = [event for event in events if event.role == role]
    own = [call for call in calls if call.role == role and call.purpose == "agent"]
    record = next((record for record in result.roles if record.name == role), result)
    usages = [call.usage for call in own if call.usage]
    values = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": record.agent,
        "gen_ai.provider.name": _PROVIDERS.get(own[0].provider, own[0].provider) if own else None,
        "gen_ai.request.model": record.model,
        "gen_ai.conversation.id": result.rollout_dir.name,
        "benchflow.role": role,
        **_usage(sum(usages, Usage()) if usages else result.usage if len(result.roles) < 2 else None),
        "gen_ai.input.messages": trace.text(_messages(said, "prompt", {"role": "user"})),
        "gen_ai.output.messages": trace.text(
            _messages(said, "message", {"role": "assistant", "finish_reason": "stop"})
        ),
    }
    times = [*(event.time for event in said), *(time for call in own for time in _times(call))]
    error = result.agent_fault.kind if result.agent_fault else None
    return trace.span(f"agent {role}", "rollout", f"invoke_agent {record.agent}", times, values, error)


def _chat(trace: _TraceBuilder, index: int, call: ModelCall) -> Json:
    response = call.response or {}
    values = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(call.provider, call.provider),
        "gen_ai.request.model": call.model,
        "gen_ai.response.model": response.get("model") or response.get("modelVersion"),
        "gen_ai.response.id": response.get("id") or response.get("responseId"),
        "gen_ai.conversation.id": trace.result.rollout_dir.name,
        "benchflow.purpose": call.purpose,
        **_usage(call.usage),
    }
    parent = f"agent {call.role}" if call.purpose == "agent" else "rollout"
    return trace.span(
        f"call {index}",
        parent,
        f"chat {call.model}",
        _times(call),
        values,
        call.error.kind if call.error else None,
    )


def _tools(trace: _TraceBuilder, events: Sequence[Event]) -> Iterator[Json]:
    answers: dict[tuple[str, str | None], Event] = {}
    for index, event in reversed(list(enumerate(events))):
        if event.type == "tool_result":
            answers[event.role, event.call_id] = event
        elif event.type == "tool_call":
            answer = answers.pop((event.role, event.call_id), None)
            values = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": event.name,
                "gen_ai.tool.call.id": event.call_id,
                "gen_ai.tool.call.arguments": trace.text(event.arguments),
                "gen_ai.tool.call.result": trace.text(answer.text if answer else None),
            }
            times, error = (
                [event.time, (answer or event).time],
                "tool_error" if answer and answer.is_error else None,
            )
            yield trace.span(
                f"tool {index}", f"agent {event.role}", f"execute_tool {event.name}", times, values, error
            )


def _times(call: ModelCall) -> tuple[float, float]:
    return call.started_at.timestamp(), call.started_at.timestamp() + call.duration_sec


def _usage(usage: Usage | None) -> Json:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "benchflow.cost_usd": usage.cost_usd,
    }


def _messages(events: Sequence[Event], kind: str, about: Json) -> list[Json]:
    return [
        {**about, "parts": [{"type": "text", "content": event.text}]}
        for event in events
        if event.type == kind
    ]


def _clipped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _clipped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_clipped, value))
    return value[:_MAX_CONTENT] if isinstance(value, str) else value
