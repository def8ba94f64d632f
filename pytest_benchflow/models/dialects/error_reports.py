"""Finding the error in a body or an event, in any of the shapes that endpoints give it."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pytest_benchflow.models.dialects.wire import Json, objects

MAX_MESSAGE_LENGTH = 1000
#: How much of the end of a longer message is kept.
_TAIL_LENGTH = 300

_MESSAGE_KEYS = ("message", "Message", "msg", "status_msg", "detail")
_CODE_KEYS = ("code", "type", "status", "error_code", "error_type", "reason", "quotaId", "__type")
#: The keys under which an error keeps more codes.
_DETAIL_KEYS = ("details", "violations", "metadata", "innererror", "inner_error")
#: A body or an event that has none of these keys, and is not marked as an error by its type, holds no error.
_ERROR_KEYS = frozenset({"error", "errors", "base_resp", "x_groq", "success", "status", *_MESSAGE_KEYS})
#: Keys that only a reply or an ordinary event has.
_REPLY_KEYS = frozenset({"type", "choices", "candidates", "content", "output"})
#: Where a message starts to quote the request or the model's output, whose words say nothing of the error.
_QUOTATION = re.compile(r"""['"]input['"]: |input_value=|raw='|last read: |parse input at pos """)


@dataclass(frozen=True)
class ErrorReport:
    """What an endpoint said in an error, whatever shape it came in."""

    #: The error's own object, without what was wrapped round it.
    fields: Json
    message: str
    #: The part of the message that is the endpoint's own words.
    wording: str
    #: Its codes, types and reasons, and those of its details.
    codes: frozenset[str]
    #: The HTTP status that it names, as errors inside a 200 response often do.
    status: int | None


def find_error(body: Json) -> Json | None:
    """The error's own object, if a body or an event reports one. Every event of a stream is put to this."""
    if not _ERROR_KEYS.isdisjoint(body) and (error := _error_in_fields(body)):
        return error
    if body.get("type") in ("error", "response.error") or body.get("object") == "error":
        return body
    if type(choices := body.get("choices")) is list:
        for choice in choices:
            if type(choice) is dict and "error" in choice and (error := _as_error(choice["error"], {})):
                return error
    elif type(response := body.get("response")) is dict:
        failed = {"status": "failed"} if body.get("type") == "response.failed" else {}
        return _error_in_fields(response | failed)
    return None


def _error_in_fields(body: Json) -> Json | None:
    if error := _as_error(body.get("error") or next(iter(objects(body.get("errors"))), None), body):
        return error
    minimax, groq = body.get("base_resp"), body.get("x_groq")
    if isinstance(minimax, dict) and minimax.get("status_code"):
        # Its numbers mean other things at other providers, so they are marked.
        return minimax | {"code": f"base_resp:{minimax['status_code']}"}
    if isinstance(groq, dict) and groq.get("error"):
        return _as_error(groq["error"], {})
    if body.get("status") == "failed" and "type" not in body:
        return {"message": "it marked its response as failed, and gave no reason"}
    is_bare_message = _REPLY_KEYS.isdisjoint(body) and any(
        isinstance(body.get(key), str) and body[key] for key in _MESSAGE_KEYS
    )
    return body if is_bare_message or body.get("success") is False else None


def _as_error(value: Any, outer: Json) -> Json | None:
    """The value of an `error` key as an object. A mere string has its codes beside it, in `outer`."""
    if isinstance(value, dict):
        return value if any(value.values()) else None
    if not value:
        return None
    if message := outer.get("message"):
        return outer | {"message": message if value is True else f"{value}: {message}", "reason": value}
    return outer | {"message": value}


def read_error(body: Any, text: str = "") -> ErrorReport:
    """The error in any parsed JSON. `text` is the raw body, which is the message if `body` has nothing."""
    if items := objects(body):  # Google's endpoints wrap an error in a list.
        body = next(filter(find_error, items), items[0])
    fields = (find_error(body) or body) if isinstance(body, dict) else {}
    said = next((fields[key] for key in _MESSAGE_KEYS if fields.get(key)), None)
    message = str(said or fields or (body if isinstance(body, str) else "") or text)
    codes = _codes_in(fields)

    # A gateway passes on its provider's error as text: OpenRouter beside its message, and others as it.
    metadata = fields.get("metadata")
    if raw := isinstance(metadata, dict) and metadata.get("raw"):
        inner = read_error(_parsed(raw) or raw)
        message, codes = f"{message}: {inner.message}", codes | inner.codes
    elif isinstance(said, dict | str) and (wrapped := _parsed(said)):
        inner = read_error(wrapped)
        message, codes, fields = inner.message, codes | inner.codes, fields | inner.fields
    if isinstance(param := fields.get("param"), str) and " " in param:  # Xiaomi gives the cause there.
        message = f"{message}: {param}"

    message = " ".join(message.split())
    wording = _QUOTATION.split(message[:MAX_MESSAGE_LENGTH], maxsplit=1)[0]
    if len(message) > MAX_MESSAGE_LENGTH:  # llama.cpp puts the cause after a long trace.
        message = f"{message[: MAX_MESSAGE_LENGTH - _TAIL_LENGTH - 5]} ... {message[-_TAIL_LENGTH:]}"
    return ErrorReport(fields, message, wording, frozenset(codes), _status_in(fields))


def _parsed(value: Any) -> Any:
    """A JSON object or list, or the one that a text holds. Anything else gives None."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict | list) else None


def _codes_in(fields: Json) -> set[str]:
    codes = {str(fields[key]) for key in _CODE_KEYS if isinstance(fields.get(key), str | int)}
    for key in _DETAIL_KEYS:
        details = fields.get(key)
        for detail in [details] if isinstance(details, dict) else objects(details):
            codes |= _codes_in(detail)
    return codes


def _status_in(fields: Json) -> int | None:
    for key in ("code", "status_code", "http_code", "status"):
        if re.fullmatch(r"[45][0-9][0-9]", str(fields.get(key))):
            return int(fields[key])
    return None
