"""Streamed replies: joining events into a reply, and cutting a reply into events."""

import json
from collections.abc import Iterator

from pytest_benchflow.models.dialects.error_reports import find_error
from pytest_benchflow.models.dialects.reply_builders import BUILDERS
from pytest_benchflow.models.dialects.sse import DONE
from pytest_benchflow.models.dialects.wire import Dialect, Json, objects


class StreamJoiner:
    """A collector of a stream's events, which builds the reply that the call would have had unstreamed."""

    def __init__(self, dialect: Dialect) -> None:
        #: The model has said all that it will. Its usage may be still to come.
        self.complete = False
        #: The event that reported an error.
        self.error: Json | None = None
        #: The model has begun to say something. Until then, a failed stream can be sent again unseen.
        self.has_content = False
        self._builder = BUILDERS[dialect]()

    @property
    def reply(self) -> Json:
        """As much of the reply as has come. Reading it joins the text, so do not read it at every event."""
        return self._builder.build()

    def add(self, event: Json) -> None:
        """Take the stream's next event, which is not changed.

        An event that is not in the dialect may raise `LookupError`, `TypeError` or `AttributeError`.
        """
        builder = self._builder
        if event is DONE:
            builder.add_done()
        elif find_error(event):
            self.error = event
            builder.add_error(event)
        else:
            builder.add(event)
        if self.error is None:
            self.complete = builder.complete
            self.has_content = builder.has_content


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
