"""Reading why a call failed, from its status and its error's code."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from pytest_benchflow.models.dialects.wire import Dialect, Json, objects
from pytest_benchflow.models.proxy.calls import Failure, FailureKind

_CODES: dict[FailureKind, tuple[str, ...]] = {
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
_STATUSES: dict[int, FailureKind] = {
    **dict.fromkeys((401, 403, 407), "auth"),
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405, 410, 501), "not-found"),
    **dict.fromkeys((408, 409), "unavailable"),
    402: "quota",
    413: "overflow",
    429: "rate-limit",
}
#: Anthropic, Gemini, Bedrock and vLLM give an overflow, and Anthropic an empty account, no code of its own.
_OVERFLOW = re.compile(
    r"(prompt|input) is too long|context (length|window|size|limit)|maximum (model|prompt) length"
    r"|input token count.*exceeds|exceeded model token limit",
    re.I,
)
_NO_CREDIT = "credit balance is too low"
_REFUSALS = {"refusal", "content_filter", "SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "RECITATION"}


def classify(status: int | None, body: Json | None, text: str = "") -> Failure:
    """The failure that an error's body reports. `status` is None for an error inside a stream."""
    error: Any = (body or {}).get("error") or body or {}
    error = error if isinstance(error, dict) else {"message": error}
    message = " ".join(str(error.get("message") or error.get("detail") or body or text).split())[:1000]
    reasons = [detail.get("reason") for detail in objects(error.get("details"))]
    codes = {str(code) for code in (error.get("code"), error.get("type"), *reasons)}
    if status is None:
        invalid = 400 if "invalid_request_error" in codes else 500
        status = error["code"] if isinstance(error.get("code"), int) and error["code"] >= 400 else invalid
    kind = next((kind for kind, known in _CODES.items() if codes.intersection(known)), _STATUSES.get(status))
    if kind is None and _OVERFLOW.search(message) and status <= 500:
        kind = "overflow"
    elif kind is None:
        kind = "unavailable" if status >= 500 else "quota" if _NO_CREDIT in message else "request"
    return Failure(kind=kind, message=message or "no message")


def stopped_by(dialect: Dialect, reply: Json) -> Failure | None:
    """The refusal or overflow that a whole reply reports."""
    if reply.get("stop_reason") == "model_context_window_exceeded":
        return Failure(kind="overflow", message="The reply reached the end of the model's context.")
    choices = objects(reply.get("choices") or reply.get("candidates"))[:1]
    reasons = {
        "anthropic": [reply.get("stop_reason")],
        "chat": [
            ((c.get("message") or {}).get("refusal") and "refusal") or c.get("finish_reason") for c in choices
        ],
        "responses": [
            (reply.get("incomplete_details") or {}).get("reason"),
            *(
                part.get("type")
                for item in objects(reply.get("output"))
                for part in objects(item.get("content"))
            ),
        ],
        "gemini": [
            (reply.get("promptFeedback") or {}).get("blockReason") and "BLOCKLIST",
            *(choice.get("finishReason") for choice in choices),
        ],
    }[dialect]
    reason = next((reason for reason in reasons if reason in _REFUSALS), None)
    return Failure(kind="refusal", message=f"The model declined to answer ({reason}).") if reason else None


def retry_after(headers: Mapping[str, str], body: Json | None) -> float | None:
    """The seconds that the endpoint asked us to wait. Gemini says so in the body."""
    error = (body or {}).get("error")
    details = objects(error.get("details")) if isinstance(error, dict) else []
    delay = next((str(detail["retryDelay"]).rstrip("s") for detail in details if "retryDelay" in detail), "")
    text = headers.get("retry-after", delay).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    try:
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    except ValueError:
        return None
