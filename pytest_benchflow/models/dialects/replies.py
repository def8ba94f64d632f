"""Building the reply that each dialect's own servers would give for a model's turn."""

import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects.wire import TOOL_SEARCH, Dialect, Json

StopReason = Literal["end", "length", "refusal"]


def new_id(prefix: str = "") -> str:
    """A random id for a reply or a tool call."""
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class ReplyToolCall:
    """A model's call to a tool, in no particular dialect."""

    name: str
    #: A string for a tool that takes free text. Only Responses has such tools, and namespaces.
    arguments: Json | str
    id: str = field(default_factory=lambda: new_id("call_"))
    namespace: str | None = None


@dataclass(frozen=True)
class ModelTurn:
    """What a model said and called in one reply, in no particular dialect."""

    model: str
    text: str | None = None
    calls: tuple[ReplyToolCall, ...] = ()
    stop: StopReason = "end"
    usage: Usage = field(default_factory=Usage)
    id: str = field(default_factory=new_id)


def build_reply(dialect: Dialect, turn: ModelTurn) -> Json:
    """A turn as a complete reply in `dialect`."""
    if dialect == "anthropic":
        return _anthropic_reply(turn)
    if dialect == "chat":
        return _chat_reply(turn)
    if dialect == "responses":
        return _responses_reply(turn)
    return _gemini_reply(turn)


def _anthropic_reply(turn: ModelTurn) -> Json:
    content: list[Json] = [] if turn.text is None else [{"type": "text", "text": turn.text}]
    content += [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in turn.calls
    ]
    used = turn.usage
    usage = {
        "input_tokens": max(0, used.input_tokens - used.cache_read_tokens - used.cache_write_tokens),
        "cache_read_input_tokens": used.cache_read_tokens,
        "cache_creation_input_tokens": used.cache_write_tokens,
        "output_tokens": used.output_tokens,
    }
    stop_reasons = {
        "end": "tool_use" if turn.calls else "end_turn",
        "length": "max_tokens",
        "refusal": "refusal",
    }
    return {
        "id": f"msg_{turn.id}",
        "type": "message",
        "role": "assistant",
        "model": turn.model,
        "content": content,
        "stop_reason": stop_reasons[turn.stop],
        "stop_sequence": None,
        "usage": usage,
    }


def _chat_reply(turn: ModelTurn) -> Json:
    message: Json = {"role": "assistant", "content": turn.text or ""}
    if turn.calls and not turn.text:
        message["content"] = None
    for call in turn.calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    usage = {
        "prompt_tokens": turn.usage.input_tokens,
        "prompt_tokens_details": {"cached_tokens": turn.usage.cache_read_tokens},
        "completion_tokens": turn.usage.output_tokens,
        "total_tokens": turn.usage.total_tokens,
    }
    finish_reasons = {
        "end": "tool_calls" if turn.calls else "stop",
        "length": "length",
        "refusal": "content_filter",
    }
    return {
        "id": f"chatcmpl-{turn.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": turn.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reasons[turn.stop]}],
        "usage": usage,
    }


def _responses_reply(turn: ModelTurn) -> Json:
    output: list[Json] = []
    if turn.text is not None or turn.stop == "refusal":
        content: list[Json] = [{"type": "output_text", "text": turn.text or "", "annotations": []}]
        if turn.stop == "refusal":
            content.append({"type": "refusal", "refusal": "The model declined."})
        output.append({"type": "message", "id": f"msg_{turn.id}", "role": "assistant", "content": content})
    output += [_responses_call_item(call) for call in turn.calls]
    usage = {
        "input_tokens": turn.usage.input_tokens,
        "input_tokens_details": {"cached_tokens": turn.usage.cache_read_tokens},
        "output_tokens": turn.usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": turn.usage.total_tokens,
    }
    head: Json = {
        "id": f"resp_{turn.id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
    }
    if turn.stop == "length":
        head |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return head | {
        "model": turn.model,
        "output": [item | {"status": "completed"} for item in output],
        "usage": usage,
    }


def _responses_call_item(call: ReplyToolCall) -> Json:
    if call.name == TOOL_SEARCH:
        search = {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
        return search | {"id": new_id("ts_"), "call_id": call.id}
    item = {"id": new_id("fc_"), "call_id": call.id, "name": call.name}
    if call.namespace:
        item["namespace"] = call.namespace
    if isinstance(call.arguments, str):
        return item | {"type": "custom_tool_call", "input": call.arguments}
    return item | {"type": "function_call", "arguments": json.dumps(call.arguments, ensure_ascii=False)}


def _gemini_reply(turn: ModelTurn) -> Json:
    parts: list[Json] = []
    if turn.text or not turn.calls:
        parts.append({"text": turn.text or ""})
    parts += [
        {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}} for call in turn.calls
    ]
    usage = {
        "promptTokenCount": turn.usage.input_tokens,
        "cachedContentTokenCount": turn.usage.cache_read_tokens,
        "candidatesTokenCount": turn.usage.output_tokens,
        "totalTokenCount": turn.usage.total_tokens,
    }
    finish_reasons = {"end": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}
    content = {"role": "model", "parts": parts}
    candidate = {"index": 0, "content": content, "finishReason": finish_reasons[turn.stop]}
    return {
        "candidates": [candidate],
        "usageMetadata": usage,
        "modelVersion": turn.model,
        "responseId": turn.id,
    }
