"""Why a model call failed: the `Failure` record, and how it is read from what an endpoint sent.

Codes and statuses are used wherever a provider gives them. This is also the one module that reads the wording
of providers' errors, in `_kind_from_wording` and `first_field_named`, for the cases that have no code.
"""

import re
import time
from collections.abc import Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from pytest_benchflow.models.dialects.wire import Dialect, Json, objects

FailureKind = Literal[
    "auth",
    "quota",
    "not-found",
    "rate-limit",
    "unavailable",
    "cut",  # The reply broke off.
    "request",  # The endpoint rejected the request for a reason that has no kind of its own.
    "overflow",  # The conversation is too long for the model.
    "refusal",  # The model, or its provider's filter, declined to answer.
    "cancelled",
]


class Failure(BaseModel):
    """The reason that a call brought no whole reply. `cancelled` is the caller hanging up."""

    kind: FailureKind
    message: str

    # What the endpoint said about trying again. The proxy acts on these, and the log leaves them out.
    #: The seconds that it asked us to wait.
    retry_after_sec: float | None = Field(None, exclude=True)
    #: It said that the same request will fail again, whatever the kind.
    final: bool = Field(False, exclude=True)
    #: It said that it is there but cannot serve yet: it is overloaded, or is loading the model.
    busy: bool = Field(False, exclude=True)


MAX_MESSAGE_LENGTH = 1000

_CODES_BY_KIND: dict[FailureKind, tuple[str, ...]] = {
    "overflow": (
        "context_length_exceeded",
        "exceed_context_size_error",
        "request_too_large",
        "string_above_max_length",
    ),
    "refusal": ("content_filter", "content_policy_violation", "invalid_prompt", "cyber_policy"),
    "quota": ("insufficient_quota", "billing_error", "usage_limit_reached", "usage_not_included"),
    "auth": ("authentication_error", "invalid_api_key", "permission_error", "API_KEY_INVALID"),
    "not-found": ("model_not_found",),
    "rate-limit": ("rate_limit_error", "rate_limit_exceeded", "throttlingException"),
}
_KIND_BY_STATUS: dict[int, FailureKind] = {
    **dict.fromkeys((401, 403, 407), "auth"),
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405, 410, 501), "not-found"),
    **dict.fromkeys((408, 409), "unavailable"),
    402: "quota",
    413: "overflow",
    429: "rate-limit",
}
#: The reasons for ending a reply that mean a refusal, in every dialect.
_REFUSALS = {"refusal", "content_filter", "SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "RECITATION"}

#: Anthropic, Gemini, Bedrock and vLLM have no code for an overflow.
_OVERFLOW_WORDING = re.compile(
    r"(prompt|input) is too long|context (length|window|size|limit)|maximum (model|prompt) length"
    r"|input token count.*exceeds|exceeded model token limit",
    re.I,
)
#: Anthropic has no code for an empty account.
_NO_CREDIT_WORDING = "credit balance is too low"
#: How errors speak of a request's field, where that is not simply by its name.
_FIELD_WORDING = {
    **dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "max_output_tokens"), r"max_?\w*tokens|in the completion"
    ),
    "reasoning_effort": "reasoning",
    "output_config": "effort",
    "thinkingConfig": "thinking",
}


def reports_error(dialect: Dialect, body: Any) -> bool:
    """Whether the parsed body of a 200 response is really an error, which `classify` can then read."""
    if isinstance(body, list):
        return any(reports_error(dialect, item) for item in objects(body))
    if not isinstance(body, dict):
        return False
    minimax_status = body.get("base_resp")
    return bool(
        body.get("error")
        or "error" in (body.get("object"), body.get("type"))
        or (isinstance(minimax_status, dict) and minimax_status.get("status_code"))
        or (dialect == "responses" and body.get("status") == "failed")
    )


def classify(
    status: int | None, body: Any, text: str = "", headers: Mapping[str, str] | None = None
) -> Failure:
    """The failure that an error response reports, going by its code, then its status, then its wording.

    `status` is None for an error inside a 200 response, such as a stream. `text` is the raw body, which
    becomes the message where `body` has nothing.
    """
    body = body if isinstance(body, dict) else None
    headers = headers or {}
    error: Any = (body or {}).get("error") or body or {}
    if not isinstance(error, dict):
        error = {"message": error}
    full_message = str(error.get("message") or error.get("detail") or body or text)
    message = " ".join(full_message.split())[:MAX_MESSAGE_LENGTH]
    reasons = [detail.get("reason") for detail in objects(error.get("details"))]
    codes = {str(code) for code in (error.get("code"), error.get("type"), *reasons)}
    if status is None:
        status = _implied_status(error, codes)
    kind = _kind_from_codes(codes) or _KIND_BY_STATUS.get(status) or _kind_from_wording(message, status)
    if kind is None:
        kind = "unavailable" if status >= 500 else "request"
    return Failure(
        kind=kind,
        message=message or "no message",
        retry_after_sec=retry_after(headers, body),
        final=headers.get("x-should-retry") == "false",
        busy=status == 529 or "overloaded_error" in codes,
    )


def _implied_status(error: Json, codes: set[str]) -> int:
    code = error.get("code")
    if isinstance(code, int) and code >= 400:
        return code
    return 400 if "invalid_request_error" in codes else 500


def _kind_from_codes(codes: set[str]) -> FailureKind | None:
    for kind, known_codes in _CODES_BY_KIND.items():
        if codes.intersection(known_codes):
            return kind
    return None


def _kind_from_wording(message: str, status: int) -> FailureKind | None:
    """The kind of an error for which its provider has no code, so that only its text can tell."""
    if status <= 500 and _OVERFLOW_WORDING.search(message):
        return "overflow"
    if status < 500 and _NO_CREDIT_WORDING in message:
        return "quota"
    return None


def first_field_named(message: str, fields: Iterable[str]) -> str | None:
    """Which of a request's `fields` an error's text names first. Endpoints share no code for a bad field."""
    positions = {}
    for name in fields:
        if match := re.search(_FIELD_WORDING.get(name, name), message, re.I):
            positions[name] = match.start()
    return min(positions, key=lambda name: positions[name], default=None)


def failure_in_reply(dialect: Dialect, reply: Json) -> Failure | None:
    """The refusal or overflow that a complete reply gives as its reason for ending, if any."""
    if reply.get("stop_reason") == "model_context_window_exceeded":
        return Failure(kind="overflow", message="The reply reached the end of the model's context.")
    for reason in _stop_reasons(reply)[dialect]:
        if reason in _REFUSALS:
            return Failure(kind="refusal", message=f"The model declined to answer ({reason}).")
    return None


def _stop_reasons(reply: Json) -> dict[Dialect, list[Any]]:
    """The values in a reply that may say that it is a refusal, as each dialect would read them."""
    chat: list[Any] = []
    gemini: list[Any] = []
    if (reply.get("promptFeedback") or {}).get("blockReason"):
        gemini.append("BLOCKLIST")
    for choice in objects(reply.get("choices") or reply.get("candidates"))[:1]:
        refused = (choice.get("message") or {}).get("refusal")
        chat.append("refusal" if refused else choice.get("finish_reason"))
        gemini.append(choice.get("finishReason"))
    responses = [(reply.get("incomplete_details") or {}).get("reason")]
    for item in objects(reply.get("output")):
        responses += [part.get("type") for part in objects(item.get("content"))]
    return {"anthropic": [reply.get("stop_reason")], "chat": chat, "responses": responses, "gemini": gemini}


def retry_after(headers: Mapping[str, str], body: Json | None) -> float | None:
    """The seconds that the endpoint asked us to wait: in its Retry-After header or, for Gemini, its body."""
    text = headers.get("retry-after", _gemini_retry_delay(body)).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    try:
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    except ValueError:
        return None


def _gemini_retry_delay(body: Json | None) -> str:
    error = (body or {}).get("error")
    if isinstance(error, dict):
        for detail in objects(error.get("details")):
            if "retryDelay" in detail:
                return str(detail["retryDelay"]).rstrip("s")
    return ""
