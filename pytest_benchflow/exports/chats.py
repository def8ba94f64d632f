"""A rollout's conversation as OpenAI chat messages: from the proxy's log, or else from its trajectory."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_benchflow.core import atif
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.reading import trajectories
from pytest_benchflow.models.proxy.calls import ModelCall, as_chat, read_calls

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
    """The model's replies to the agent, without those to a judge, a simulated user or a side request."""
    calls = [call for call in read_calls(result.rollout_dir) if call.purpose == "agent" and not call.side]
    logged = [exchange for index, call in enumerate(calls) if (exchange := _from_call(index, call))]
    return logged or [exchange for each in trajectories(result) for exchange in _from_atif(each)]


def conversations(all_exchanges: list[ChatExchange]) -> list[ChatExchange]:
    """The exchanges that no later one repeats: one for each role, subagent and compacted context."""
    repeated: set[tuple[str, str]] = set()
    last = []
    for exchange in reversed(all_exchanges):
        if not repeated & _marks(exchange.role, exchange.reply):
            last.append(exchange)
            for message in exchange.prompt:
                repeated |= _marks(exchange.role, message)
    return last[::-1]


def main_conversation(result: RolloutResult) -> ChatExchange | None:
    return max(conversations(exchanges(result)), key=lambda exchange: len(exchange.prompt), default=None)


def transcript(result: RolloutResult) -> Iterator[Json]:
    """Everything that was said, in order, as the agents reported it."""
    for trajectory in trajectories(result):
        for step in trajectory.steps:
            yield from step_messages(step)


def arguments_of(call: Json) -> Json:
    """A tool call's arguments as an object. What a model wrote that is none stays under `raw`."""
    text = call["function"]["arguments"]
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"raw": text}


def with_object_arguments(messages: list[Json]) -> list[Json]:
    def parsed(call: Json) -> Json:
        return {**call, "function": {**call["function"], "arguments": arguments_of(call)}}

    return [
        {**m, "tool_calls": list(map(parsed, m["tool_calls"]))} if "tool_calls" in m else m for m in messages
    ]


def _marks(role: str, message: Json) -> set[tuple[str, str]]:
    """How a reply is known when it comes back as history. Agents rewrite ids or arguments, seldom both."""
    if message["role"] != "assistant":
        return set()
    calls = message.get("tool_calls", [])
    said = [message["content"].strip(), *([call["function"]["name"], arguments_of(call)] for call in calls)]
    return {(role, mark) for mark in (json.dumps(said, sort_keys=True), *(c["id"] for c in calls)) if mark}


def _from_call(index: int, call: ModelCall) -> ChatExchange | None:
    chat = as_chat(call) if call.ok else None
    if not chat or not chat.reply:
        return None
    tokens = {name: value for name in _TOKEN_FIELDS if (value := getattr(call, name)) is not None}
    usage = call.usage.model_dump(include={"input_tokens", "output_tokens"}) if call.usage else None
    reply = _plain({**chat.reply, "role": "assistant"})
    return ChatExchange(
        index, call.role, list(map(_plain, chat.messages)), reply, chat.tools, "proxy", usage, tokens
    )


def _plain(message: Json) -> Json:
    """The message with the keys that chat templates know, and one type for each, as columnar readers need."""
    role, content = message.get("role", "user"), message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(map(_part_text, content))
    plain = {"role": "system" if role == "developer" else role, "content": str(content)}
    if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str):
        plain["reasoning_content"] = reasoning
    if message.get("tool_calls"):
        plain["tool_calls"] = [
            _tool_call(call.get("id"), body.get("name"), body.get("arguments", body.get("input", "")))
            for call in message["tool_calls"]
            for body in [call.get("function") or call.get("custom") or {}]
        ]
    if role == "tool":
        plain["tool_call_id"] = message.get("tool_call_id") or ""
    return plain


def _part_text(part: Any) -> str:
    return str(part.get("text", f"[{part.get('type')}]") if isinstance(part, dict) else part)


def _tool_call(call_id: str | None, name: str | None, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id or "", "type": "function", "function": {"name": name or "", "arguments": text}}


def _from_atif(trajectory: atif.Trajectory) -> Iterator[ChatExchange]:
    histories: dict[str, list[Json]] = defaultdict(list)
    tools, index = trajectory.agent.tool_definitions or [], 0
    for step in trajectory.steps:
        history, messages = histories[step.role], list(step_messages(step))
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
        yield _plain(message)
    results = step.observation.results if step.observation else []
    named = {result.source_call_id for result in results}
    unanswered = (call["id"] for call in calls if call["id"] not in named)
    for result in results:
        call_id = result.source_call_id or next(unanswered, None)
        yield _plain(
            {
                "role": "tool" if call_id else "user",
                "content": atif.text_of(result.content),
                "tool_call_id": call_id,
            }
        )
