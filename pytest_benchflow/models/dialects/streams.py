"""Streamed replies: cutting one into its events, joining those into a reply, and the reverse."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from pytest_benchflow.models.dialects.wire import Dialect, Json, objects, parse_object

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
#: In a chat stream, these arrive whole, and some servers repeat them in every piece.
_WHOLE = ("id", "role", "type", "name", "finish_reason", "stop_reason", "native_finish_reason", "format")
DONE: Json = {"type": "[DONE]"}


async def read_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[bytes, Json | None]]:
    """Each server-sent event as soon as it is whole: its bytes, and its data where that is an object."""
    held = bytearray()
    async for chunk in chunks:
        searched = max(0, len(held) - 3)
        held += chunk
        while end := _BLANK_LINE.search(held, searched):
            raw = bytes(held[: end.end()])
            del held[: len(raw)]
            searched = 0
            yield raw, _data(raw)
    if last := _data(bytes(held)):
        yield bytes(held) + b"\n\n", last


def _data(raw: bytes) -> Json | None:
    data = b"\n".join(line[5:] for line in raw.splitlines() if line.startswith(b"data:")).strip()
    return DONE if data == b"[DONE]" else parse_object(data.decode("utf-8", "replace"))


class Joiner:
    """Builds, from a stream's events, the reply that the same call would have had unstreamed."""

    def __init__(self, dialect: Dialect) -> None:
        self.reply: Json = {}
        #: The model has said all that it will. Its usage may be still to come.
        self.complete = False
        #: The event that reported an error.
        self.error: Json | None = None
        self._dialect = dialect
        self._calls: dict[tuple[Any, Any], Json] = {}
        self._arguments: dict[int, str] = {}

    def add(self, event: Json) -> None:
        kind = event.get("type")
        if event is DONE:
            self.complete = self.complete or (self._dialect == "chat" and bool(self.reply.get("choices")))
        elif kind == "response.failed":
            self.error = event.get("response") or event
        elif kind == "error" or event.get("error"):
            self.error = event
        else:
            getattr(self, f"_{self._dialect}")(event, kind)

    def _anthropic(self, event: Json, kind: str) -> None:
        blocks = self.reply.setdefault("content", [])
        if kind == "message_start":
            self.reply = {**event["message"], "content": []}
        elif kind == "content_block_start":
            blocks.append(dict(event["content_block"]))
        elif kind == "content_block_delta":
            delta, index = event["delta"], min(event["index"], len(blocks) - 1)
            if "partial_json" in delta:
                self._arguments[index] = self._arguments.get(index, "") + delta["partial_json"]
            elif "citation" in delta:
                _merge(blocks[index], {"citations": [delta["citation"]]})
            else:
                _merge(blocks[index], {key: value for key, value in delta.items() if key != "type"})
        elif kind == "message_delta":
            counts = {key: value for key, value in (event.get("usage") or {}).items() if value}
            self.reply |= {**event["delta"], "usage": (self.reply.get("usage") or {}) | counts}
        elif kind == "message_stop":
            self.complete = True
            for index, text in self._arguments.items():
                blocks[index]["input"] = parse_object(text) or blocks[index].get("input") or {}

    def _chat(self, event: Json, kind: str) -> None:
        self.reply |= {key: value for key, value in event.items() if value and key != "choices"}
        self.reply["object"] = "chat.completion"
        for piece in objects(event.get("choices")):
            choice = _slot(self.reply.setdefault("choices", []), piece.get("index") or 0)
            delta = dict(piece.get("delta") or {})
            message = choice.setdefault("message", {"role": "assistant", "content": None})
            for call in objects(delta.pop("tool_calls", None)):
                calls = message.setdefault("tool_calls", [])
                whole = self._call_for(calls, (choice["index"], call.get("index")), call.get("id"))
                _merge(whole, {key: value for key, value in call.items() if key != "index"})
            _merge(message, delta)
            _merge(choice, {key: value for key, value in piece.items() if key != "delta"})
            self.complete = self.complete or bool(piece.get("finish_reason"))

    def _call_for(self, calls: list[Json], place: tuple[Any, Any], call_id: str | None) -> Json:
        """The call that a piece continues. Some servers number all 0, so a new id is a new call."""
        call = self._calls.get(place)
        if call is None or (call_id and call.get("id") and call_id != call["id"]):
            call = self._calls[place] = {}
            calls.append(call)
        return call

    def _responses(self, event: Json, kind: str) -> None:
        if kind == "response.output_item.done":
            self.reply.setdefault("output", []).append(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self.complete = True
            # The endpoint for subscriptions leaves the items out of its last event.
            output = event["response"].get("output") or self.reply.get("output", [])
            self.reply = event["response"] | {"output": output}

    def _gemini(self, event: Json, kind: str) -> None:
        self.reply |= {key: value for key, value in event.items() if key != "candidates"}
        self.complete = self.complete or bool((event.get("promptFeedback") or {}).get("blockReason"))
        for piece in objects(event.get("candidates")):
            candidate = _slot(self.reply.setdefault("candidates", []), piece.get("index") or 0)
            candidate |= {key: value for key, value in piece.items() if key != "content"}
            parts = candidate.setdefault("content", {"role": "model", "parts": []})["parts"]
            for part in objects((piece.get("content") or {}).get("parts")):
                if parts and "text" in part and part.keys() == parts[-1].keys() <= {"text", "thought"}:
                    parts[-1]["text"] += part["text"]
                else:
                    parts.append(dict(part))
            self.complete = self.complete or bool(piece.get("finishReason"))


def _slot(items: list[Json], index: int) -> Json:
    found = next((item for item in items if item["index"] == index), None)
    if found is None:
        items.append(found := {"index": index})
    return found


def _merge(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        known = whole.get(key)
        if isinstance(value, dict):
            whole[key] = known or {}
            _merge(whole[key], value)
        elif isinstance(value, list):
            whole[key] = known or []
            whole[key] += value
        elif isinstance(value, str) and isinstance(known, str):
            whole[key] = (value or known) if key in _WHOLE else known + value
        elif value is not None or key not in whole:
            whole[key] = value


def events_of(dialect: Dialect, reply: Json) -> Iterator[Json]:
    """A whole reply as the events of a stream."""
    if dialect == "anthropic":
        yield from _anthropic_events(reply)
    elif dialect == "chat":
        yield from _chat_events(reply)
    elif dialect == "responses":
        for number, event in enumerate(_responses_events(reply)):
            yield event | {"sequence_number": number}
    else:
        yield reply


def _anthropic_events(reply: Json) -> Iterator[Json]:
    usage = reply.get("usage") or {}
    start: Json = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": reply | start}
    for index, block in enumerate(objects(reply.get("content"))):
        texts = [key for key in ("text", "thinking", "signature") if key in block]
        deltas: list[Json] = [{"type": f"{key}_delta", key: block[key]} for key in texts]
        empty: dict[str, Any] = dict.fromkeys(texts, "")
        if "input" in block:
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
            empty["input"] = {}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {key: reply.get(key) for key in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": stop, "usage": usage}
    yield {"type": "message_stop"}


def _chat_events(reply: Json) -> Iterator[Json]:
    head: Json = {key: reply[key] for key in ("id", "created", "model") if key in reply}
    head["object"] = "chat.completion.chunk"
    extras = {key: value for key, value in reply.items() if key not in ("choices", "usage")}
    for index, choice in enumerate(objects(reply.get("choices"))):
        delta = dict(choice.get("message") or {})
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(delta["tool_calls"])]
        rest = {key: value for key, value in choice.items() if key != "message"}
        yield extras | head | {"choices": [rest | {"index": index, "delta": delta, "finish_reason": None}]}
        yield head | {
            "choices": [{"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}]
        }
    if reply.get("usage"):
        yield head | {"choices": [], "usage": reply["usage"]}


def _responses_events(reply: Json) -> Iterator[Json]:
    yield {
        "type": "response.created",
        "response": reply | {"status": "in_progress", "output": [], "usage": None},
    }
    for index, item in enumerate(objects(reply.get("output"))):
        place = {"output_index": index, "item_id": item.get("id")}
        streamed = {"message": "content", "function_call": "arguments"}.get(item.get("type", ""))
        empty = {streamed: type(item[streamed])()} if streamed in item else {}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        if streamed == "arguments":
            yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **place, "arguments": item["arguments"]}
        for at, part in enumerate(objects(item.get("content")) if streamed == "content" else []):
            spot = place | {"content_index": at}
            yield {"type": "response.content_part.added", **spot, "part": part | {"text": ""}}
            if "text" in part:
                yield {"type": "response.output_text.delta", **spot, "delta": part["text"], "logprobs": []}
                yield {"type": "response.output_text.done", **spot, "text": part["text"], "logprobs": []}
            yield {"type": "response.content_part.done", **spot, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    ending = "incomplete" if reply.get("status") == "incomplete" else "completed"
    yield {"type": f"response.{ending}", "response": reply}
