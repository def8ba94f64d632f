"""Reading how long an endpoint wants us to wait before the next attempt."""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from pytest_benchflow.models.dialects.error_reports import read_error
from pytest_benchflow.models.dialects.wire import objects

_NUMBER = r"\d{1,15}(?:\.\d+)?"
_UNIT = r"milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|h|days?|d"
#: One term of a duration such as `1m3.5s` or `2 minutes`.
_TERM = re.compile(rf"({_NUMBER}) ?({_UNIT})(?![a-z])", re.I)
_DURATION = rf"(?:{_NUMBER} ?(?:{_UNIT})(?![a-z]),? ?)+"
_ADVICE = re.compile(rf"(?:(?:try again|retry) (?:in|after)|please wait(?: for)?) ~?({_DURATION})", re.I)
_SECONDS_BY_INITIAL = {"s": 1, "m": 60, "h": 3600, "d": 86400}

#: OpenAI, Azure and Groq write `x-ratelimit-reset-tokens`, and Anthropic `anthropic-ratelimit-tokens-reset`.
_RESET_HEADER = re.compile(r"(x-)?ratelimit-reset(-.+)?|anthropic-ratelimit-(?!unified).+-reset")
#: A limit resets when all of it is free again. There is room for one request much sooner.
_MAX_RESET_SEC = 60.0
#: A number above this is a time since 1970 and not a delay. A thousand times as much is in milliseconds.
_EPOCH_FLOOR = 1e9


def retry_after(headers: Mapping[str, str], body: Any) -> float | None:
    """The seconds that the endpoint asked us to wait: in a header, a field of its error, or its message."""
    milliseconds = headers.get("retry-after-ms", headers.get("x-ms-retry-after-ms", "")).strip()
    if re.fullmatch(_NUMBER, milliseconds):
        return float(milliseconds) / 1000
    error = read_error(body)
    advice = _ADVICE.search(error.wording)
    stated = [
        headers.get("retry-after"),
        *(detail.get("retryDelay") for detail in objects(error.fields.get("details"))),
        error.fields.get("resets_in_seconds"),
        advice and advice[1],
    ]
    return next((seconds for value in stated if (seconds := _seconds(str(value))) is not None), None)


def limit_reset(headers: Mapping[str, str]) -> float | None:
    """The seconds until the rate limits that a response's headers show as spent have room again."""
    delays = [
        _seconds(value)
        for name, value in headers.items()
        if _RESET_HEADER.fullmatch(name) and headers.get(name.replace("reset", "remaining"), "0") == "0"
    ]
    longest = max(filter(None, delays), default=None)
    return longest and min(longest, _MAX_RESET_SEC)


def _seconds(text: str) -> float | None:
    """The delay in a number of seconds, a duration with units, or a time in any of the usual forms."""
    text = text.strip()
    if re.fullmatch(_DURATION, text, re.I):
        return sum(float(number) * _unit_sec(unit.lower()) for number, unit in _TERM.findall(text))
    if re.fullmatch(_NUMBER, text):
        number = float(text)
        if number < _EPOCH_FLOOR:
            return number
        return _seconds_until(number / 1000 if number > 1000 * _EPOCH_FLOOR else number)
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        try:
            moment = parse(text)
            return _seconds_until(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
        except (ValueError, OverflowError):
            continue
    return None


def _unit_sec(unit: str) -> float:
    return 0.001 if unit.startswith(("ms", "milli")) else _SECONDS_BY_INITIAL[unit[0]]


def _seconds_until(timestamp: float) -> float:
    return max(0.0, timestamp - time.time())
