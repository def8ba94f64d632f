"""Lowering a request's limit on the reply's length, where that limit is why the endpoint refused it.

A limit may be more than the model ever writes. And servers such as vLLM count it against the context, so
that they refuse a prompt which fits. A prompt that leaves too little room is a real overflow, which the agent
must see so that it can shorten its conversation.
"""

import re
from typing import NamedTuple

from pytest_benchflow.models.dialects.fields import LEAST_THINKING_BUDGET
from pytest_benchflow.models.dialects.message_edits import count_leading_system, messages_of
from pytest_benchflow.models.dialects.turn_cache import end_of_turn
from pytest_benchflow.models.dialects.wire import Json, ModelRequest
from pytest_benchflow.models.proxy.request_facts import request_facts
from pytest_benchflow.models.proxy.upstream_request import merged_fields

#: The names of the limit in every dialect.
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
#: The least room that is worth a call: enough for the summary with which an agent shortens its conversation.
_LEAST_ROOM = 4096
#: The same for a conversation's first call, where there is nothing to shorten.
_LEAST_FIRST_ROOM = 256


class _Room(NamedTuple):
    """The tokens that were left for a reply, in the conversation that has this opening and this length."""

    opening: list[Json]
    message_count: int
    tokens: int


class OutputLimit:
    """What one model's endpoint has said about how long a reply may be."""

    def __init__(self) -> None:
        self._most: int | None = None
        self._rooms: list[_Room] = []

    def apply(self, request: ModelRequest) -> Json:
        """The request's body with a limit that fits, or the body itself if its own does."""
        if self._most is None and not self._rooms:
            return request.body
        name, asked = _limit_of(request)
        limit = min(
            [self._most or asked, *(room.tokens for room in self._rooms if _continues(request, room))]
        )
        if limit >= asked:
            return request.body
        fields: Json = {name: limit}
        thinking = request.body.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        if isinstance(budget, int) and budget >= limit:  # Anthropic's API wants the budget below the limit.
            budget = max(LEAST_THINKING_BUDGET, limit // 2)
            fields["thinking"] = {"budget_tokens": budget} if budget < limit else None
        return merged_fields(
            request.body, {"generationConfig": fields} if request.dialect == "gemini" else fields
        )

    def learn(self, sent: ModelRequest, error: str, *, is_overflow: bool) -> str | None:
        """Find a lower limit that may cure an error. Returns what the proxy then does, if there is one."""
        wording = request_facts().output_limit
        name, asked = _limit_of(sent)
        if not asked or not re.search(wording.mentions, error, re.I):
            return None
        error = re.sub(r"(?<=\d\d),(?=\d{3}\b)", "", error)
        most = _number(wording.most, error)
        if most and most < asked:
            self._most = most
            return f"lowers {name} to {most}"
        window = _number(wording.window, error)
        # Anthropic's API requires a limit. In the others, one that is too large for no stated reason goes.
        must_guess = sent.dialect == "anthropic" and re.search(wording.too_large, error, re.I)
        if not window and not is_overflow and not must_guess:
            return None

        prompt = _number(wording.prompt, error) or max(0, _number(wording.total, error) - asked)
        messages = messages_of(sent)
        least = min(_LEAST_ROOM, window // 8 or _LEAST_ROOM)
        if end_of_turn(messages, 0)[0] == len(messages):
            least = _LEAST_FIRST_ROOM
        if window and prompt:
            # A quarter of the room is held back, so that the next few calls fit too.
            tokens = max(least, (window - prompt) * 3 // 4) if window - prompt >= least else asked
        else:
            tokens = max(least, min(asked, window or asked) // 2)
        self._rooms = [room for room in self._rooms if room.opening != _opening(messages)]
        if tokens >= asked:
            return None
        self._rooms.append(_Room(_opening(messages), len(messages), tokens))
        return f"lowers {name} to what the context has room for"


def _limit_of(request: ModelRequest) -> tuple[str, int]:
    """The name and the value of a request's limit. The value is 0 where it has none."""
    fields = request.body.get("generationConfig") if request.dialect == "gemini" else request.body
    for name in LIMIT_FIELDS:
        if isinstance(fields, dict) and isinstance(fields.get(name), int):
            return name, fields[name]
    return "", 0


def _opening(messages: list[Json]) -> list[Json]:
    """The first message after the system's, which changes when an agent replaces the rest with a summary."""
    return messages[count_leading_system(messages) :][:1]


def _continues(request: ModelRequest, room: _Room) -> bool:
    messages = messages_of(request)
    return len(messages) >= room.message_count and _opening(messages) == room.opening


def _number(patterns: tuple[str, ...], error: str) -> int:
    """The number that the first matching pattern captures, or 0."""
    matches = (re.search(pattern, error, re.I) for pattern in patterns)
    return next((int(match[1]) for match in matches if match), 0)
