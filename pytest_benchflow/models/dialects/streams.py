"""Streamed replies: joining events into a reply, and cutting a reply into events."""

import json
from collections.abc import Iterator
from typing import Any

from pytest_benchflow.models.dialects.sse import DONE
from pytest_benchflow.models.dialects.wire import Dialect, Json, objects, parse_object

#: Strings that arrive whole, and that some servers repeat in every piece. Other strings come in parts.
_WHOLE_FIELDS = (
    "id",
    "role",
    "type",
    "name",
    "finish_reason",
    "stop_reason",
    "native_finish_reason",
    "format",
)


class StreamJoiner:
    """A collector of a stream's events, which builds the reply that the call would have had unstreamed."""

    def __init__(self, dialect: Dialect) -> None:
        self.reply: Json = {}
        #: The model has said all that it will. Its usage may be still to come.
        self.complete = False
        #: The event that reported an error.
        self.error: Json | None = None
        #: The model has begun to say something. Until then, a failed stream can be sent again unseen.
        self.has_content = False
        self._dialect = dialect
        #: Chat: the tool call that is being built at each choice's index and call's index.
        self._open_calls: dict[tuple[Any, Any], Json] = {}
        #: Anthropic: the JSON text so far of each tool call's input, by its block's index.
        self._partial_inputs: dict[int, str] = {}

    def add(self, event: Json) -> None:
        """Take the stream's next event, and update `reply`, `complete` and `error`."""
        kind = event.get("type")
        if event is DONE:
            if self._dialect == "chat" and self.reply.get("choices"):
                self.complete = True
        elif kind == "response.failed":
            self.error = event.get("response") or event
        elif kind == "error" or event.get("error"):
            self.error = event
        elif self._dialect == "anthropic":
            self._add_anthropic(event)
        elif self._dialect == "chat":
            self._add_chat(event)
        elif self._dialect == "responses":
            self._add_responses(event)
        else:
            self._add_gemini(event)
        if not self.has_content and not self.error:
            self.has_content = kind not in (
                "message_start",
                "ping",
                "response.created",
                "response.in_progress",
            )

    def _add_anthropic(self, event: Json) -> None:
        kind = event.get("type")
        blocks = self.reply.setdefault("content", [])
        if kind == "message_start":
            self.reply = {**event["message"], "content": []}
        elif kind == "content_block_start":
            blocks.append(dict(event["content_block"]))
        elif kind == "content_block_delta":
            delta = event["delta"]
            index = min(event["index"], len(blocks) - 1)
            if "partial_json" in delta:
                self._partial_inputs[index] = self._partial_inputs.get(index, "") + delta["partial_json"]
            elif "citation" in delta:
                _merge(blocks[index], {"citations": [delta["citation"]]})
            else:
                _merge(blocks[index], {key: value for key, value in delta.items() if key != "type"})
        elif kind == "message_delta":
            counts = {key: value for key, value in (event.get("usage") or {}).items() if value}
            self.reply |= {**event["delta"], "usage": (self.reply.get("usage") or {}) | counts}
        elif kind == "message_stop":
            self.complete = True
            for index, text in self._partial_inputs.items():
                blocks[index]["input"] = parse_object(text) or blocks[index].get("input") or {}

    def _add_chat(self, event: Json) -> None:
        self.reply |= {key: value for key, value in event.items() if value and key != "choices"}
        self.reply["object"] = "chat.completion"
        for piece in objects(event.get("choices")):
            choice = _item_with_index(self.reply.setdefault("choices", []), piece.get("index") or 0)
            delta = dict(piece.get("delta") or {})
            message = choice.setdefault("message", {"role": "assistant", "content": None})
            for call_piece in objects(delta.pop("tool_calls", None)):
                call = self._call_for(message.setdefault("tool_calls", []), choice["index"], call_piece)
                _merge(call, {key: value for key, value in call_piece.items() if key != "index"})
            _merge(message, delta)
            _merge(choice, {key: value for key, value in piece.items() if key != "delta"})
            if piece.get("finish_reason"):
                self.complete = True

    def _call_for(self, calls: list[Json], choice_index: Any, piece: Json) -> Json:
        """The tool call that a piece continues, or a new one, which is added to `calls`.

        Some servers give every call the index 0, so a new id also starts a new call.
        """
        key = (choice_index, piece.get("index"))
        call = self._open_calls.get(key)
        if call is None or (piece.get("id") and call.get("id") and piece["id"] != call["id"]):
            call = self._open_calls[key] = {}
            calls.append(call)
        return call

    def _add_responses(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_item.done":
            self.reply.setdefault("output", []).append(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self.complete = True
            # The endpoint for subscriptions leaves the items out of its last event.
            output = event["response"].get("output") or self.reply.get("output", [])
            self.reply = event["response"] | {"output": output}

    def _add_gemini(self, event: Json) -> None:
        self.reply |= {key: value for key, value in event.items() if key != "candidates"}
        if not self.complete and (event.get("promptFeedback") or {}).get("blockReason"):
            self.complete = True
        for piece in objects(event.get("candidates")):
            candidate = _item_with_index(self.reply.setdefault("candidates", []), piece.get("index") or 0)
            candidate |= {key: value for key, value in piece.items() if key != "content"}
            parts = candidate.setdefault("content", {"role": "model", "parts": []})["parts"]
            for part in objects((piece.get("content") or {}).get("parts")):
                if parts and _continues_text(parts[-1], part):
                    parts[-1]["text"] += part["text"]
                else:
                    parts.append(dict(part))
            if piece.get("finishReason"):
                self.complete = True


def _continues_text(previous: Json, part: Json) -> bool:
    """Whether two Gemini parts are both bare text, or both bare reasoning."""
    return "text" in part and part.keys() == previous.keys() and part.keys() <= {"text", "thought"}


def _item_with_index(items: list[Json], index: int) -> Json:
    """The choice or candidate that has `index`. It is added if it is new."""
    for item in items:
        if item["index"] == index:
            return item
    items.append({"index": index})
    return items[-1]


def _merge(whole: Json, piece: Json) -> None:
    """Add a piece to an object in place: objects are merged, and lists and most strings are extended."""
    for key, value in piece.items():
        known = whole.get(key)
        if isinstance(value, dict):
            whole[key] = known or {}
            _merge(whole[key], value)
        elif isinstance(value, list):
            whole[key] = known or []
            whole[key] += value
        elif isinstance(value, str) and isinstance(known, str):
            if key not in _WHOLE_FIELDS:
                whole[key] = known + value
            elif value:
                whole[key] = value
        elif value is not None or key not in whole:
            whole[key] = value


def events_of(dialect: Dialect, reply: Json) -> Iterator[Json]:
    """Cut a complete reply into the events that would have streamed it."""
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
        text_keys = [key for key in ("text", "thinking", "signature") if key in block]
        deltas: list[Json] = [{"type": f"{key}_delta", key: block[key]} for key in text_keys]
        empty: Json = dict.fromkeys(text_keys, "")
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
            delta["tool_calls"] = [
                call | {"index": number} for number, call in enumerate(delta["tool_calls"])
            ]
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
        yield from _responses_item_events(index, item)
    ending = "incomplete" if reply.get("status") == "incomplete" else "completed"
    yield {"type": f"response.{ending}", "response": reply}


def _responses_item_events(index: int, item: Json) -> Iterator[Json]:
    """The events of one output item. A message's content and a call's arguments follow the item's start."""
    added = {"type": "response.output_item.added", "output_index": index}
    item_ids = {"output_index": index, "item_id": item.get("id")}
    if item.get("type") == "function_call":
        arguments = item["arguments"]
        yield added | {"item": _emptied(item, "arguments")}
        yield {"type": "response.function_call_arguments.delta", **item_ids, "delta": arguments}
        yield {"type": "response.function_call_arguments.done", **item_ids, "arguments": arguments}
    elif item.get("type") == "message" and "content" in item:
        yield added | {"item": _emptied(item, "content")}
        for content_index, part in enumerate(objects(item["content"])):
            ids = item_ids | {"content_index": content_index}
            yield {"type": "response.content_part.added", **ids, "part": part | {"text": ""}}
            if "text" in part:
                yield {"type": "response.output_text.delta", **ids, "delta": part["text"], "logprobs": []}
                yield {"type": "response.output_text.done", **ids, "text": part["text"], "logprobs": []}
            yield {"type": "response.content_part.done", **ids, "part": part}
    else:
        yield added | {"item": item}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _emptied(item: Json, key: str) -> Json:
    """A copy of `item` in which the value at `key` is an empty one of the same type."""
    return item | {key: type(item[key])()}
