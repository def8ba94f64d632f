"""A request or a reply as a flat list of who said what, whatever its dialect.

It reads any JSON without complaint, since agents invent kinds of content faster than libraries learn them.
"""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, objects, parse_object

Kind = Literal["system", "user", "assistant", "call", "result"]
_KINDS: dict[str, Kind] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
}


class TranscriptPart(NamedTuple):
    kind: Kind
    text: str


def outline(ask: ModelRequest) -> list[TranscriptPart]:
    body = ask.body
    system = _text(body.get("system") or body.get("instructions") or body.get("systemInstruction"))
    messages = body.get("messages") or body.get("input") or body.get("contents")
    messages = [{"content": messages}] if isinstance(messages, str) else objects(messages)
    parts = [TranscriptPart("system", system), *(part for message in messages for part in _parts(message))]
    return [part for part in parts if part.text or part.kind == "result"]


def outline_reply(dialect: Dialect, reply: Json) -> list[TranscriptPart]:
    """What the model said and called, without its thoughts."""
    if dialect in ("chat", "gemini"):
        choices = objects(reply.get("choices") or reply.get("candidates"))[:1]
        messages = objects([choice.get("message") or choice.get("content") for choice in choices])
    else:
        messages = [reply] if dialect == "anthropic" else objects(reply.get("output"))
    return [part for message in messages for part in _parts(message | {"role": "assistant"}) if part.text]


def _parts(message: Json) -> Iterator[TranscriptPart]:
    item = str(message.get("type", ""))
    if item.endswith("_output") or message.get("role") == "tool":
        yield TranscriptPart("result", _text(message.get("output", message.get("content"))))
    elif item.endswith("_call"):
        yield _call(
            message.get("name", item), message.get("arguments", message.get("input", message.get("action")))
        )
    elif item != "reasoning":
        kind = _KINDS.get(str(message.get("role")), "user")
        content = message.get("content", message.get("parts"))
        for block in [{"text": content}] if isinstance(content, str) else objects(content):
            yield _block(kind, block)
        for call in objects([call.get("function") for call in objects(message.get("tool_calls"))]):
            yield _call(call.get("name"), call.get("arguments"))


def _block(kind: Kind, block: Json) -> TranscriptPart:
    if block.get("type") == "tool_use":
        return _call(block.get("name"), block.get("input"))
    if block.get("type") == "tool_result":
        return TranscriptPart("result", _text(block.get("content")))
    if isinstance(call := block.get("functionCall"), dict):
        return _call(call.get("name"), call.get("args"))
    if isinstance(result := block.get("functionResponse"), dict):
        return TranscriptPart("result", json.dumps(result.get("response"), ensure_ascii=False))
    return TranscriptPart(kind, "" if block.get("thought") else _text(block))


def _call(name: Any, arguments: Any) -> TranscriptPart:
    value = (parse_object(arguments) or arguments) if isinstance(arguments, str) else arguments
    return TranscriptPart("call", f"{name} {json.dumps(value, sort_keys=True, ensure_ascii=False)}")


def _text(content: Any, depth: int = 4) -> str:
    if isinstance(content, list) and depth:
        return "\n".join(text for item in content if (text := _text(item, depth - 1)))
    if isinstance(content, dict) and depth:
        return _text(content.get("text", content.get("parts")), depth - 1)
    return content if isinstance(content, str) else ""
