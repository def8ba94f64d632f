"""A rollout's conversation and model calls as one ATIF trajectory."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core import atif, layout
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.core.result import RolloutResult, Usage


class _Call(BaseModel):
    """What a step needs of a line of `trajectory/llm.jsonl`. The bodies, which are large, are not kept."""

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
    return to_json(trajectory.model_dump(mode="json", exclude_none=True), indent=1)


def build_atif(result: RolloutResult) -> atif.Trajectory:
    steps = _steps(result.trajectory, result.fork.shared_events if result.fork else 0)
    calls = sorted(_read_calls(result.rollout_dir / layout.MODEL_CALLS), key=lambda call: call.started_at)
    for role in dict.fromkeys(call.role for call in calls):
        own = [s for s in steps if s.source == "agent" and s.role == role and not s.is_copied_context]
        _attach(own, [call for call in calls if call.role == role])
    if not steps:
        # The format has no empty trajectory.
        message = result.error or "The agent was not prompted."
        steps = [atif.Step(step_id=1, source="system", message=message, timestamp=result.started_at)]
    usage, name = result.usage, result.rollout_dir.name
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


def _steps(events: Iterable[Event], inherited: int) -> list[atif.Step]:
    """An agent's step runs from its first word to the results of the tools that it called."""
    steps: list[atif.Step] = []
    open_steps: dict[str, atif.Step] = {}
    callers: dict[tuple[str, str | None], atif.Step] = {}
    for index, event in enumerate(events):
        caller = callers.get((event.role, event.call_id)) if event.call_id else None
        if event.type == "tool_result" and (step := caller or open_steps.get(event.role)):
            _observe(step, event, event.call_id if caller else None)
            continue
        step = open_steps.get(event.role)
        spoken = event.type not in ("prompt", "notice")
        if not spoken or step is None or step.observation:
            step = atif.Step(
                step_id=len(steps) + 1,
                source="agent" if spoken else "user" if event.type == "prompt" else "system",
                timestamp=datetime.fromtimestamp(event.time, UTC) if event.time else None,
                is_copied_context=index < inherited or None,
                extra=None if event.role == "agent" else {"role": event.role},
            )
            steps.append(step)
            open_steps.pop(event.role, None)
        if spoken:
            open_steps[event.role] = step
        if event.type == "tool_call":
            callers[event.role, event.call_id] = step
        _add(step, event, index)
    return steps


def _add(step: atif.Step, event: Event, index: int) -> None:
    if event.type == "tool_call":
        call = atif.ToolCall(
            tool_call_id=event.call_id or f"call-{index}",
            function_name=event.name or "tool",
            arguments=event.arguments or {},
        )
        step.tool_calls = [*(step.tool_calls or ()), call]
    elif event.type == "tool_result":
        _observe(step, event, None)
    elif event.type == "thought":
        step.reasoning_content = "\n\n".join(filter(None, [step.reasoning_content, event.text]))
    else:
        step.message = "\n\n".join(filter(None, [atif.text_of(step.message), event.text]))


def _observe(step: atif.Step, event: Event, call_id: str | None) -> None:
    step.observation = step.observation or atif.Observation()
    extra = {"is_error": True} if event.is_error else None
    step.observation.results.append(atif.Result(source_call_id=call_id, content=event.text, extra=extra))


def _read_calls(path: Path) -> Iterator[_Call]:
    """The calls that carried the agents' conversations. Calls for a title or a judge belong to no step."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                call = _Call.model_validate_json(line)
            except ValidationError:
                # A crash cut it short. The totals come from the result, so they are still whole.
                continue
            if call.purpose == "agent" and not call.side and (call.usage or not call.error):
                yield call


def _attach(steps: Sequence[atif.Step], calls: Sequence[_Call]) -> None:
    """One call to each step where they are as many; else each call to the first step that began after it."""
    if not steps:
        return
    starts = [step.timestamp.timestamp() if step.timestamp else 0.0 for step in steps]
    shares: dict[int, list[_Call]] = defaultdict(list)
    for index, call in enumerate(calls):
        place = index if len(calls) == len(steps) else bisect_left(starts, call.started_at.timestamp())
        shares[min(place, len(steps) - 1)].append(call)
    for place, share in shares.items():
        step, usages = steps[place], [call.usage for call in share if call.usage]
        step.model_name, step.llm_call_count, step.metrics = share[-1].model, len(share), atif.Metrics()
        if usages:
            usage = sum(usages, Usage())
            step.metrics.prompt_tokens, step.metrics.completion_tokens = (
                usage.input_tokens,
                usage.output_tokens,
            )
            step.metrics.cached_tokens, step.metrics.cost_usd = usage.cache_read_tokens, usage.cost_usd
        if len(share) == 1:
            for name in ("prompt_token_ids", "completion_token_ids", "logprobs"):
                setattr(step.metrics, name, getattr(share[0], name))
