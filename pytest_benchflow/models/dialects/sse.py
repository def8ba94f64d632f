"""Reading server-sent events, the form in which every dialect streams a reply."""

import re

from pytest_benchflow.models.dialects.wire import Json, parse_object

#: Stands for the `[DONE]` that ends a chat stream. Compare with `is`.
DONE: Json = {"type": "[DONE]"}
#: Stands for data that starts as a JSON object and is none, so that part of the reply is lost.
UNREADABLE: Json = {"type": "[UNREADABLE]"}

_BLANK_LINE = re.compile(rb"\n\r?\n")
#: Nearly every event: perhaps a name, and then one line of JSON.
_PLAIN_EVENT = re.compile(rb"(?:event: (?!error).*\n)?data: ?(\{.*)\n\r?\n")
_DATA_LINE = re.compile(r"\ndata:(.*)")
#: llama.cpp has sent its errors in a field of this name, in place of `data`.
_ERROR_LINE = re.compile(r"\nerror:(.*)")
_NAMED_ERROR = re.compile(r"\nevent: ?error\r?\n")
_FIRST_FIELD = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|error)?:")
#: `starts_as_events` needs this many bytes after any white space.
BYTES_TO_RECOGNISE = len(b"\xef\xbb\xbfevent:")


def starts_as_events(body: bytes) -> bool:
    """Whether a body is a stream of events. Its content type cannot say, since endpoints get that wrong."""
    return _FIRST_FIELD.match(body) is not None


class EventReader:
    """A splitter of a stream's bytes into events.

    Each event comes as its own bytes and its JSON object. One that has no object, such as a comment that
    keeps the connection alive, has None.
    """

    def __init__(self) -> None:
        self._held = bytearray()

    def read(self, chunk: bytes) -> list[tuple[bytes, Json | None]]:
        """The events that `chunk` completes. An empty chunk is the stream's end, and completes the last."""
        held = self._held
        search_from = max(0, len(held) - 2)  # A blank line may span two chunks.
        held += chunk
        events = []
        start = 0
        while blank_line := _BLANK_LINE.search(held, search_from):
            search_from = blank_line.end()
            raw = bytes(held[start:search_from])
            events.append((raw, _object_in(raw)))
            start = search_from
        del held[:start]
        if held and not chunk:
            events.append((bytes(held), _object_in(bytes(held))))
        return events


def _object_in(raw_event: bytes) -> Json | None:
    if (plain := _PLAIN_EVENT.fullmatch(raw_event)) and (event := parse_object(plain[1])):
        return event
    lines = "\n" + raw_event.decode("utf-8", "replace").removeprefix("\ufeff")
    data = "\n".join(_DATA_LINE.findall(lines)).strip()
    if "error" in lines:
        if not data and (error_line := _ERROR_LINE.search(lines)):
            return {"error": parse_object(error_line[1]) or error_line[1]}
        if _NAMED_ERROR.search(lines):
            event = parse_object(data) or {"message": data}
            return event if "error" in event or "type" in event else {"error": event}
    if data.startswith("{"):
        parsed = parse_object(data)
        return UNREADABLE if parsed is None else parsed
    return DONE if data == "[DONE]" else None
