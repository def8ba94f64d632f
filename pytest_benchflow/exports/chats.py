"""A rollout's conversation as OpenAI chat messages: from the proxy's log, or else from its trajectory."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_benchflow.core import atif
from pytest_benchflow.core.model_call import ModelCall, read_calls
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.rollout_files import read_trajectories
from pytest_benchflow.models.proxy.calls import as_chat

Json = dict[str, Any]
_TOKEN_FIELDS = ("prompt_token_ids", "completion_token_ids", "logprobs")


@dataclass(frozen=True)
class ChatExchange:
    """One reply of the model, and what it had been shown. Contents are text, and tool arguments JSON text."""

    index: int
    role: str
    prompt: list[Json]
    reply: Json
    tools: list[Json]
    #: `proxy` is what the model really saw. `atif` is put together from what the agent reported.
    source: str
    usage: Json | None = None
    #: Token ids and log probabilities, where they were recorded.
    tokens: Json = field(default_factory=dict)

    @property
    def messages(self) -> list[Json]:
        return [*self.prompt, self.reply]


def exchanges(result: RolloutResult) -> list[ChatExchange]:
    """The model's replies to the agent, without those to a judge, a simulated user or a side request.

    They come from the proxy's log, or from the trajectory if the log has none.
    """
    calls = [call for call in read_calls(result.rollout_dir) if call.purpose == "agent" and not call.side]
    logged = [exchange for index, call in enumerate(calls) if (exchange := _from_call(index, call))]
    if logged:
        return logged
    return [exchange for trajectory in read_trajectories(result) for exchange in _from_atif(trajectory)]


def conversations(all_exchanges: list[ChatExchange]) -> list[ChatExchange]:
    """The last exchange of each conversation: one for each role, subagent and compacted context.

    An exchange is the last if no later conversation has its reply in the prompt.
    """
    replies_in_later_prompts: set[tuple[str, str]] = set()
    last_exchanges = []
    for exchange in reversed(all_exchanges):
        if replies_in_later_prompts.isdisjoint(_reply_keys(exchange.role, exchange.reply)):
            last_exchanges.append(exchange)
            for message in exchange.prompt:
                replies_in_later_prompts |= _reply_keys(exchange.role, message)
    return last_exchanges[::-1]


def main_conversation(result: RolloutResult) -> ChatExchange | None:
    """The last exchange of the rollout's longest conversation, or None where the model never replied."""
    return max(conversations(exchanges(result)), key=lambda exchange: len(exchange.prompt), default=None)


def transcript(result: RolloutResult) -> Iterator[Json]:
    """Everything that was said, in order, as the agents reported it."""
    for trajectory in read_trajectories(result):
        for step in trajectory.steps:
            yield from step_messages(step)


def arguments_of(call: Json) -> Json:
    """A tool call's arguments as an object.

    If the model did not write a JSON object, its text is under `raw`.
    """
    text = call["function"]["arguments"]
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"raw": text}


def with_object_arguments(messages: list[Json]) -> list[Json]:
    """The messages, with each tool call's arguments as an object instead of JSON text."""

    def parsed(call: Json) -> Json:
        return {**call, "function": {**call["function"], "arguments": arguments_of(call)}}

    converted = []
    for message in messages:
        if "tool_calls" in message:
            message = {**message, "tool_calls": [parsed(call) for call in message["tool_calls"]]}
        converted.append(message)
    return converted


def _reply_keys(role: str, message: Json) -> set[tuple[str, str]]:
    """The keys by which a reply is recognised when it comes back in a later prompt.

    One is its content, and the others are its tool calls' ids. Agents rewrite ids or arguments, seldom both.
    """
    if message["role"] != "assistant":
        return set()
    calls = message.get("tool_calls", [])
    content = [message["content"].strip()]
    content += [[call["function"]["name"], arguments_of(call)] for call in calls]
    keys = [json.dumps(content, sort_keys=True)]
    keys += [call["id"] for call in calls if call["id"]]
    return {(role, key) for key in keys}


def _from_call(index: int, call: ModelCall) -> ChatExchange | None:
    """The exchange in a logged model call, or None where the call failed or has no reply."""
    chat = as_chat(call) if call.ok else None
    if not chat or not chat.reply:
        return None
    tokens = {name: value for name in _TOKEN_FIELDS if (value := getattr(call, name)) is not None}
    usage = call.usage.model_dump(include={"input_tokens", "output_tokens"}) if call.usage else None
    reply = _normalise_message({**chat.reply, "role": "assistant"})
    return ChatExchange(
        index,
        call.role,
        list(map(_normalise_message, chat.messages)),
        reply,
        chat.tools,
        "proxy",
        usage,
        tokens,
    )


def _normalise_message(message: Json) -> Json:
    """The message with the keys that chat templates know, and one type for each, as columnar readers need."""
    role = message.get("role", "user")
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(map(_part_text, content))
    normalised = {"role": "system" if role == "developer" else role, "content": str(content)}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(reasoning, str):
        normalised["reasoning_content"] = reasoning
    if message.get("tool_calls"):
        normalised["tool_calls"] = [_normalise_tool_call(call) for call in message["tool_calls"]]
    if role == "tool":
        normalised["tool_call_id"] = message.get("tool_call_id") or ""
    return normalised


def _normalise_tool_call(call: Json) -> Json:
    """A call to a function or to a custom tool, as a function call."""
    body = call.get("function") or call.get("custom") or {}
    return _tool_call(call.get("id"), body.get("name"), body.get("arguments", body.get("input", "")))


def _part_text(part: Any) -> str:
    return str(part.get("text", f"[{part.get('type')}]") if isinstance(part, dict) else part)


def _tool_call(call_id: str | None, name: str | None, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id or "", "type": "function", "function": {"name": name or "", "arguments": text}}


def _from_atif(trajectory: atif.Trajectory) -> Iterator[ChatExchange]:
    """An exchange for each reply in a trajectory, whose prompt is its role's messages up to then."""
    histories: dict[str, list[Json]] = defaultdict(list)
    tools = trajectory.agent.tool_definitions or []
    index = 0
    for step in trajectory.steps:
        history = histories[step.role]
        messages = list(step_messages(step))
        if step.source == "system" and history:
            # A notice in mid-conversation comes from the runner, and the model never saw it.
            continue
        if messages and messages[0]["role"] == "assistant" and history and not step.is_copied_context:
            metrics = step.metrics or atif.Metrics()
            counts = {"input_tokens": metrics.prompt_tokens, "output_tokens": metrics.completion_tokens}
            tokens = metrics.model_dump(include=set(_TOKEN_FIELDS), exclude_none=True)
            usage = counts if any(counts.values()) else None
            yield ChatExchange(index, step.role, list(history), messages[0], tools, "atif", usage, tokens)
            index += 1
        history += messages


def step_messages(step: atif.Step) -> Iterator[Json]:
    """One ATIF step as chat messages: what was said, and then each result that was observed.

    A result that names no tool call answers the next call that has no result. If there is none, it becomes a
    user message.
    """
    calls = [
        _tool_call(call.tool_call_id, call.function_name, call.arguments) for call in step.tool_calls or ()
    ]
    message = {
        "role": "assistant" if step.source == "agent" else step.source,
        "content": atif.text_of(step.message),
        "reasoning_content": step.reasoning_content,
        "tool_calls": calls,
    }
    if message["content"] or calls or step.reasoning_content:
        yield _normalise_message(message)
    results = step.observation.results if step.observation else []
    answered_ids = {result.source_call_id for result in results}
    unanswered_ids = (call["id"] for call in calls if call["id"] not in answered_ids)
    for result in results:
        call_id = result.source_call_id or next(unanswered_ids, None)
        yield _normalise_message(
            {
                "role": "tool" if call_id else "user",
                "content": atif.text_of(result.content),
                "tool_call_id": call_id,
            }
        )
