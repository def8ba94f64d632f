"""Building one ATIF trajectory from a rollout's events and model calls."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core import atif, layout
from pytest_benchflow.core.call_log import logged_lines
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.core.result import RolloutResult, Usage


class _LoggedCall(BaseModel):
    """The fields of a line of `trajectory/llm.jsonl` that a step needs. The large bodies are not kept."""

    role: str = "agent"
    purpose: str = "agent"
    side: bool = False
    model: str | None = None
    started_at: datetime
    usage: Usage | None = None
    error: object = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None


def write_atif(result: RolloutResult) -> None:
    """Write `trainer/atif.json` from the logs in the rollout's folder, which are already redacted."""
    write_atomically(result.rollout_dir / layout.ATIF, atif_json(build_atif(result)))


def atif_json(trajectory: atif.Trajectory) -> bytes:
    """Encode a trajectory as the bytes of `trainer/atif.json`."""
    return to_json(trajectory.model_dump(mode="json", exclude_none=True), indent=1)


def build_atif(result: RolloutResult) -> atif.Trajectory:
    """Build a rollout's trajectory from its result and the logs in its folder."""
    steps = _group_into_steps(result.trajectory, result.fork.shared_events if result.fork else 0)
    calls = sorted(_read_calls(result.rollout_dir), key=lambda call: call.started_at)
    agent_steps = [step for step in steps if step.source == "agent" and not step.is_copied_context]
    for role in dict.fromkeys(call.role for call in calls):
        role_steps = [step for step in agent_steps if step.role == role]
        _attach_calls(role_steps, [call for call in calls if call.role == role])
    if not steps:
        # The format has no empty trajectory.
        message = result.error or "The agent was not prompted."
        steps = [atif.Step(step_id=1, source="system", message=message, timestamp=result.started_at)]
    usage = result.usage
    name = result.rollout_dir.name
    version = next((role.agent_version for role in result.roles if role.agent_version), "unknown")
    return atif.Trajectory(
        session_id=name,
        trajectory_id=name,
        agent=atif.AtifAgent(name=result.agent, version=version, model_name=result.model),
        steps=steps,
        final_metrics=atif.FinalMetrics(
            total_prompt_tokens=usage.input_tokens if usage else None,
            total_completion_tokens=usage.output_tokens if usage else None,
            total_cached_tokens=usage.cache_read_tokens if usage else None,
            total_cost_usd=result.cost_usd,
            total_steps=len(steps),
        ),
        extra={
            "runner": result.runner,
            "task": result.task,
            "outcome": result.outcome,
            "reward": result.reward,
        },
    )


def _group_into_steps(events: Iterable[Event], n_inherited: int) -> list[atif.Step]:
    """Group events into ATIF steps. The first `n_inherited` events come from the rollout that was forked.

    An agent's step runs from its first word to the results of the tools that it called.
    """
    steps: list[atif.Step] = []
    # For each role, its agent's latest step, until a prompt or a notice closes it.
    open_steps: dict[str, atif.Step] = {}
    # The step that made each tool call, by role and call id.
    calling_steps: dict[tuple[str, str | None], atif.Step] = {}
    for index, event in enumerate(events):
        step = open_steps.get(event.role)
        if event.type == "tool_result":
            if event.call_id and (event.role, event.call_id) in calling_steps:
                _add_tool_result(calling_steps[event.role, event.call_id], event, event.call_id)
                continue
            if step is not None:
                _add_tool_result(step, event, None)
                continue
        source = _source_of(event)
        if source != "agent" or step is None or step.observation:
            step = atif.Step(
                step_id=len(steps) + 1,
                source=source,
                timestamp=datetime.fromtimestamp(event.time, UTC) if event.time else None,
                is_copied_context=True if index < n_inherited else None,
                extra=None if event.role == "agent" else {"role": event.role},
            )
            steps.append(step)
            open_steps.pop(event.role, None)
        if source == "agent":
            open_steps[event.role] = step
        if event.type == "tool_call":
            calling_steps[event.role, event.call_id] = step
        _add_to_step(step, event, index)
    return steps


def _source_of(event: Event) -> Literal["system", "user", "agent"]:
    if event.type == "prompt":
        return "user"
    if event.type == "notice":
        return "system"
    return "agent"


def _add_to_step(step: atif.Step, event: Event, index: int) -> None:
    if event.type == "tool_call":
        call = atif.ToolCall(
            tool_call_id=event.call_id or f"call-{index}",
            function_name=event.name or "tool",
            arguments=event.arguments or {},
        )
        step.tool_calls = [*(step.tool_calls or ()), call]
    elif event.type == "tool_result":
        _add_tool_result(step, event, None)
    elif event.type == "thought":
        step.reasoning_content = "\n\n".join(filter(None, [step.reasoning_content, event.text]))
    else:
        step.message = "\n\n".join(filter(None, [atif.text_of(step.message), event.text]))


def _add_tool_result(step: atif.Step, event: Event, call_id: str | None) -> None:
    step.observation = step.observation or atif.Observation()
    extra = {"is_error": True} if event.is_error else None
    step.observation.results.append(atif.Result(source_call_id=call_id, content=event.text, extra=extra))


def _read_calls(folder: Path) -> Iterator[_LoggedCall]:
    """Yield the model calls of the agents' conversations. Calls for a title or a judge belong to no step."""
    for line in logged_lines(folder):
        try:
            call = _LoggedCall.model_validate_json(line)
        except ValidationError:
            # A crash cut it short. The totals come from the result, so they are still whole.
            continue
        if call.purpose == "agent" and not call.side and (call.usage or not call.error):
            yield call


def _attach_calls(steps: Sequence[atif.Step], calls: Sequence[_LoggedCall]) -> None:
    """Record on each of a role's steps the model calls that produced it.

    Where there are as many calls as steps, they pair up in order. Otherwise each call goes to the first step
    that began after it.
    """
    if not steps:
        return
    starts = [step.timestamp.timestamp() if step.timestamp else 0.0 for step in steps]
    calls_by_step: dict[int, list[_LoggedCall]] = defaultdict(list)
    for index, call in enumerate(calls):
        position = index if len(calls) == len(steps) else bisect_left(starts, call.started_at.timestamp())
        calls_by_step[min(position, len(steps) - 1)].append(call)
    for position, step_calls in calls_by_step.items():
        step = steps[position]
        step.model_name = step_calls[-1].model
        step.llm_call_count = len(step_calls)
        step.metrics = _metrics_of(step_calls)


def _metrics_of(calls: Sequence[_LoggedCall]) -> atif.Metrics:
    metrics = atif.Metrics()
    if usages := [call.usage for call in calls if call.usage]:
        total = sum(usages, Usage())
        metrics.prompt_tokens = total.input_tokens
        metrics.completion_tokens = total.output_tokens
        metrics.cached_tokens = total.cache_read_tokens
        metrics.cost_usd = total.cost_usd
    if len(calls) == 1:
        metrics.prompt_token_ids = calls[0].prompt_token_ids
        metrics.completion_token_ids = calls[0].completion_token_ids
        metrics.logprobs = calls[0].logprobs
    return metrics
