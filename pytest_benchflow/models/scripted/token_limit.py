"""A limit on tokens by the minute, which all callers of a scripted server share."""

import math
import time
from datetime import UTC, datetime, timedelta

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.models.dialects.wire import Dialect
from pytest_benchflow.models.scripted.provider_errors import LimitReached

MAX_TOKENS_PER_MINUTE = 10**12


class TokenLimit:
    """An allowance of tokens that starts full and refills steadily, as Anthropic's and OpenAI's do."""

    def __init__(self, tokens_per_minute: int) -> None:
        if not 1 <= tokens_per_minute <= MAX_TOKENS_PER_MINUTE:
            raise ConfigError(
                f"{tokens_per_minute} tokens per minute is out of range. Give a limit such as 100000."
            )
        self._limit = tokens_per_minute
        self._per_second = tokens_per_minute / 60
        #: When the allowance will be full again.
        self._full_at = time.monotonic()

    def take(self, tokens: int) -> LimitReached | None:
        """Spend tokens on a call, or else say how long it must wait.

        A call that is larger than the limit goes through once the allowance is full, and overdraws it.
        """
        used = self._seconds_to_full() * self._per_second
        lacking = used + min(tokens, self._limit) - self._limit
        if lacking > 0:
            return LimitReached(lacking / self._per_second, self._limit, math.ceil(used), tokens)
        self._full_at = time.monotonic() + (used + tokens) / self._per_second
        return None

    def headers(self, dialect: Dialect) -> dict[str, str]:
        """The headers in which the dialect's maker reports the allowance."""
        seconds = self._seconds_to_full()
        remaining = str(max(0, math.floor(self._limit - seconds * self._per_second)))
        if dialect == "gemini":
            return {}
        if dialect == "anthropic":
            reset = datetime.now(UTC) + timedelta(seconds=math.ceil(seconds))
            return {
                "anthropic-ratelimit-tokens-limit": str(self._limit),
                "anthropic-ratelimit-tokens-remaining": remaining,
                "anthropic-ratelimit-tokens-reset": f"{reset:%Y-%m-%dT%H:%M:%SZ}",
            }
        return {
            "x-ratelimit-limit-tokens": str(self._limit),
            "x-ratelimit-remaining-tokens": remaining,
            "x-ratelimit-reset-tokens": f"{seconds:.3f}s",
        }

    def _seconds_to_full(self) -> float:
        return max(0, self._full_at - time.monotonic())
