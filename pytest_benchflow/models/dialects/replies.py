"""A model's turn as the reply that each dialect's own servers would give."""

import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects.wire import TOOL_SEARCH, Dialect, Json

Stop = Literal["end", "length", "refusal"]


def new_id(prefix: str = "") -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class ReplyToolCall:
    name: str
    #: Text for a tool that takes free text, which only Responses has, as it alone has namespaces.
    arguments: Json | str
    id: str = field(default_factory=lambda: new_id("call_"))
    namespace: str | None = None


@dataclass(frozen=True)
class ModelTurn:
    model: str
    text: str | None = None
    calls: tuple[ReplyToolCall, ...] = ()
    stop: Stop = "end"
    usage: Usage = field(default_factory=Usage)
    id: str = field(default_factory=new_id)


def compose(dialect: Dialect, turn: ModelTurn) -> Json:
    return {"anthropic": _anthropic, "chat": _chat, "responses": _responses, "gemini": _gemini}[dialect](turn)


def _anthropic(turn: ModelTurn) -> Json:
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
    stop = {"end": "tool_use" if turn.calls else "end_turn", "length": "max_tokens", "refusal": "refusal"}
    head = {"id": f"msg_{turn.id}", "type": "message", "role": "assistant", "model": turn.model}
    return head | {"content": content, "stop_reason": stop[turn.stop], "stop_sequence": None, "usage": usage}


def _chat(turn: ModelTurn) -> Json:
    message: Json = {"role": "assistant", "content": turn.text or (None if turn.calls else "")}
    for call in turn.calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    usage = {
        "prompt_tokens": turn.usage.input_tokens,
        "prompt_tokens_details": {"cached_tokens": turn.usage.cache_read_tokens},
        "completion_tokens": turn.usage.output_tokens,
        "total_tokens": turn.usage.total_tokens,
    }
    stop = {"end": "tool_calls" if turn.calls else "stop", "length": "length", "refusal": "content_filter"}
    head = {"id": f"chatcmpl-{turn.id}", "object": "chat.completion", "created": int(time.time())}
    choice = {"index": 0, "message": message, "finish_reason": stop[turn.stop]}
    return head | {"model": turn.model, "choices": [choice], "usage": usage}


def _responses(turn: ModelTurn) -> Json:
    output: list[Json] = []
    if turn.text is not None or turn.stop == "refusal":
        content: list[Json] = [{"type": "output_text", "text": turn.text or "", "annotations": []}]
        content += [{"type": "refusal", "refusal": "The model declined."}] if turn.stop == "refusal" else []
        output.append({"type": "message", "id": f"msg_{turn.id}", "role": "assistant", "content": content})
    for call in turn.calls:
        item = {"id": new_id("fc_"), "call_id": call.id, "name": call.name}
        item |= {"namespace": call.namespace} if call.namespace else {}
        if call.name == TOOL_SEARCH:
            search = {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
            output.append(search | {"id": new_id("ts_"), "call_id": call.id})
        elif isinstance(call.arguments, str):
            output.append(item | {"type": "custom_tool_call", "input": call.arguments})
        else:
            output.append(
                item | {"type": "function_call", "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            )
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


def _gemini(turn: ModelTurn) -> Json:
    parts: list[Json] = [{"text": turn.text or ""}] if turn.text or not turn.calls else []
    parts += [
        {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}} for call in turn.calls
    ]
    usage = {
        "promptTokenCount": turn.usage.input_tokens,
        "cachedContentTokenCount": turn.usage.cache_read_tokens,
        "candidatesTokenCount": turn.usage.output_tokens,
        "totalTokenCount": turn.usage.total_tokens,
    }
    stop = {"end": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}[turn.stop]
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}, "finishReason": stop}
    return {
        "candidates": [candidate],
        "usageMetadata": usage,
        "modelVersion": turn.model,
        "responseId": turn.id,
    }
