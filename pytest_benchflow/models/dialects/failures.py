"""Why a model call failed: the `Failure` record, and how it is read from what an endpoint sent.

The codes, wordings and reasons for ending that tell one failure from another are in `reply_facts.toml`.
"""

from collections.abc import Mapping
from typing import Any

from pytest_benchflow.core.model_call import Failure as Failure, FailureKind as FailureKind
from pytest_benchflow.models.dialects import reply_facts
from pytest_benchflow.models.dialects.error_reports import (
    MAX_MESSAGE_LENGTH as MAX_MESSAGE_LENGTH,
    find_error,
    read_error,
)
from pytest_benchflow.models.dialects.reply_facts import Ending
from pytest_benchflow.models.dialects.retry_delays import limit_reset, retry_after as retry_after
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Dialect, Json, objects, parse_object

#: The codes of an error inside a 200 response that stand for the status 400. Any other stands for 500.
_BAD_REQUEST_CODES = {"invalid_request_error", "BadRequestError", "INVALID_ARGUMENT", "validationException"}
#: An empty reply to a shorter prompt than this is the endpoint's fault, and no sign of a full context.
_FULL_CONTEXT_TOKENS = 128_000
#: A reply has at least one of its dialect's fields, with a value of this type.
_REPLY_FIELDS: dict[Dialect, dict[str, type]] = {
    "anthropic": {"content": list, "stop_reason": str},
    "chat": {"choices": list},
    "responses": {"output": list, "incomplete_details": dict},
    "gemini": {"candidates": list, "promptFeedback": dict, "usageMetadata": dict},
}


def reports_error(dialect: Dialect, body: Any) -> bool:
    """Whether the parsed body of a 200 response is really an error, which `classify` can then read.

    Gateways pass on errors in the shapes of other dialects, so every shape counts in each `dialect`.
    """
    return any(map(find_error, [body] if isinstance(body, dict) else objects(body)))


def classify(
    status: int | None, body: Any, text: str = "", headers: Mapping[str, str] | None = None
) -> Failure:
    """The failure that an error response reports, by the first rule in `reply_facts.toml` that it matches.

    `status` is None for an error inside a 200 response, such as a stream. `body` is any parsed JSON, and
    `text` is the raw body, which is the message where `body` has nothing. `headers` has lower-case names.
    """
    headers = headers or {}
    error = read_error(body, text)
    status = status or error.status or (400 if error.codes & _BAD_REQUEST_CODES else 500)
    wait_sec = retry_after(headers, body or text)
    should_retry = headers.get("x-should-retry")
    codes = error.codes | {headers.get("x-amzn-errortype", "").partition(":")[0]}  # Bedrock's code is there.

    failure = Failure(
        kind="unavailable" if status >= 500 or should_retry == "true" else "request",
        message=error.message or "no message",
        retry_after_sec=wait_sec,
        final=should_retry == "false",
    )
    for rule in reply_facts.error_rules():
        ends_soon = wait_sec is not None and wait_sec < rule.unless_wait_under_sec
        if not ends_soon and rule.matches(status, codes, error.wording, headers):
            failure.kind, failure.busy = rule.kind, rule.busy
            failure.final |= rule.final
            break
    if failure.kind == "rate-limit" and wait_sec is None:
        failure.retry_after_sec = limit_reset(headers)
    return failure


def failure_in_reply(dialect: Dialect, reply: Json) -> Failure | None:
    """The failure that a complete reply shows, if any.

    A `refusal` or an `overflow` is the model's answer. A reply that the endpoint aborted is `cut`, and one
    that cannot be understood is `unavailable`: neither is an answer, and another attempt may bring one.
    """
    if find_error(reply):
        return classify(None, reply)
    reason, ending = _ending_of(dialect, reply)
    if ending == "refusal":
        return Failure(kind="refusal", message=f"The model declined to answer ({reason}).")
    if ending == "overflow" or (ending == "length" and dialect == "chat" and _had_no_room(reply)):
        return Failure(kind="overflow", message="The reply reached the end of the model's context.")
    if ending == "aborted":
        return Failure(kind="cut", message=f"it aborted the reply, giving the reason {reason!r}")
    if not any(isinstance(reply.get(key), kind) for key, kind in _REPLY_FIELDS[dialect].items()):
        has = f"it has only {', '.join(reply):.200}" if reply else "it is empty"
        return Failure(kind="unavailable", message=f"its reply is not in the {dialect} dialect: {has}")
    if dialect == "chat" and not objects(reply["choices"]):
        return Failure(kind="unavailable", message="its reply was empty")
    if reason in ("tool_calls", "tool_use") and not _calls_tools(dialect, reply):
        return Failure(kind="cut", message=f"its reply ended for the reason {reason!r}, and has no tool call")
    if ending is None and not _calls_tools(dialect, reply):
        message = f"its reply ended for the unknown reason {reason!r}, and so may not be whole"
        return Failure(kind="unavailable", message=message)
    return None


def has_finish_reason(chat_reply: Json) -> bool:
    """Whether a chat reply says why it ended. Some servers never do, and others not when they break off."""
    return bool(_first(chat_reply, "choices").get("finish_reason"))


def has_whole_tool_calls(chat_reply: Json) -> bool:
    """Whether a chat reply calls tools, and the arguments of each call are whole."""
    calls = objects(_field(_first(chat_reply, "choices"), "message").get("tool_calls"))
    arguments = [_field(call, "function").get("arguments") for call in calls]
    return bool(calls) and all(
        not isinstance(each, str) or parse_object(each) is not None for each in arguments
    )


def hit_output_limit(dialect: Dialect, reply: Json) -> bool:
    """Whether a reply ended because it had reached a limit on its length."""
    return _ending_of(dialect, reply)[1] in ("length", "overflow")


def _ending_of(dialect: Dialect, reply: Json) -> tuple[str, Ending | None]:
    """A reply's reason for ending, and what that means. The meaning is None if the reason is unknown."""
    if dialect == "anthropic":
        # A whole Messages reply always has a reason. vLLM leaves it null when it aborts one.
        reason = reply.get("stop_reason", "")
        return ("null", None) if reason is None else _look_up(reason)
    if dialect == "gemini":
        if blocked := _field(reply, "promptFeedback").get("blockReason"):
            return f"{blocked!s:.100}", "refusal"
        return _look_up(_first(reply, "candidates").get("finishReason"))
    if dialect == "responses":
        parts = [part for item in objects(reply.get("output")) for part in objects(item.get("content"))]
        if any(part.get("type") == "refusal" for part in parts):
            return _look_up("refusal")
        return _look_up(_field(reply, "incomplete_details").get("reason") or reply.get("status"))
    choice = _first(reply, "choices")
    if _field(choice, "message").get("refusal"):
        return _look_up("refusal")
    # OpenRouter turns its providers' reasons into a few of its own, and gives the original too.
    native = _look_up(choice.get("native_finish_reason"))
    return _look_up(choice.get("finish_reason")) if native[1] in (None, "normal") else native


def _look_up(value: Any) -> tuple[str, Ending | None]:
    """A reason as text, and its meaning. Gemini's chat endpoint puts a detail after a colon."""
    reason = f"{value or ''!s:.100}"
    return reason, reply_facts.endings().get(reason.partition(":")[0].strip().lower())


def _had_no_room(reply: Json) -> bool:
    """Whether a chat reply stopped before its first token, as Xiaomi's do when the context is full."""
    message = _field(_first(reply, "choices"), "message")
    usage = usage_of("chat", reply)
    said_nothing = not any(value for key, value in message.items() if key != "role")
    if not said_nothing or usage is None or usage.output_tokens:
        return False
    return usage.input_tokens >= _FULL_CONTEXT_TOKENS


def _calls_tools(dialect: Dialect, reply: Json) -> bool:
    if dialect == "anthropic":
        return any(block.get("type") == "tool_use" for block in objects(reply.get("content")))
    if dialect == "responses":
        return any("call_id" in item for item in objects(reply.get("output")))
    if dialect == "gemini":
        parts = _field(_first(reply, "candidates"), "content").get("parts")
        return any("functionCall" in part for part in objects(parts))
    message = _field(_first(reply, "choices"), "message")
    return bool(message.get("tool_calls") or message.get("function_call"))


def _field(owner: Json, key: str) -> Json:
    """The object under a key, or an empty one where there is none."""
    value = owner.get(key)
    return value if isinstance(value, dict) else {}


def _first(owner: Json, key: str) -> Json:
    """The first object in the list under a key, or an empty one where there is none."""
    return next(iter(objects(owner.get(key))), {})
