"""Cutting a conversation into turns, and keeping each turn's translation for the calls that follow.

An agent sends its whole conversation with every call, and only the end of it is new. A turn here is what the
model said and called, with everything that answered it, so it can be translated without its neighbours.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from pytest_benchflow.models.dialects.wire import Json, objects

_Result = TypeVar("_Result")
#: How many conversations of one route are kept apart: the main one, its subagents' and its side calls'.
_CONVERSATIONS = 8


class TurnCache:
    """The translations that one route's recent calls needed. They are shared, so nobody may edit them."""

    def __init__(self) -> None:
        #: For each place in a request, what recently stood there and its translation, the newest first.
        self._recent: dict[Hashable, list[tuple[Any, Any]]] = {}

    def translated(self, place: Hashable, source: Any, translate: Callable[[], _Result]) -> _Result:
        """The translation of `source`, which is made only if an equal one was not at `place` lately."""
        known: _Result
        for known_source, known in self._recent.get(place, ()):
            if known_source == source:
                return known
        return self._keep(place, source, translate())

    def translated_turns(
        self,
        place: Hashable,
        messages: list[Json],
        start: int,
        translate: Callable[[list[Json], int], list[Json]],
    ) -> list[Json]:
        """The translation of `messages` from `start` on. `translate` takes a turn and its position."""
        translated: list[Json] = []
        while start < len(messages):
            found = self._known_turn(place, messages, start)
            if found is None:
                end, is_whole = end_of_turn(messages, start)
                found = messages[start:end], translate(messages[start:end], start)
                if is_whole:
                    self._keep((place, start), *found)
            translated += found[1]
            start += len(found[0])
        return translated

    def _known_turn(self, place: Hashable, messages: list[Json], start: int) -> tuple[Any, Any] | None:
        """The turn at `start` and its translation, if it has stood there before."""
        for known in self._recent.get((place, start), ()):
            end = start + len(known[0])
            if messages[start:end] == known[0] and (end == len(messages) or _is_from_model(messages[end])):
                return known
        return None

    def _keep(self, place: Hashable, source: Any, result: _Result) -> _Result:
        # The list is replaced and never edited, since calls are translated in several threads.
        self._recent[place] = [(source, result), *self._recent.get(place, ())][:_CONVERSATIONS]
        return result


def end_of_turn(messages: list[Json], start: int) -> tuple[int, bool]:
    """Where the turn at `start` ends, and whether it is whole: answered, with a result for each call."""
    unanswered_calls = 0
    is_whole = False
    for index in range(start, len(messages)):
        from_model = _is_from_model(messages[index])
        if from_model and is_whole:
            return index, True
        unanswered_calls = max(0, unanswered_calls + sum(_calls_and_results(messages[index])))
        is_whole = not from_model and not unanswered_calls
    return len(messages), is_whole


def _is_from_model(message: Json) -> bool:
    if "role" in message:
        return message["role"] in ("assistant", "model")
    kind = str(message.get("type"))
    return kind == "reasoning" or kind.endswith("_call")


def _calls_and_results(message: Json) -> Iterator[int]:
    """A 1 for each call that the caller must answer, and a -1 for each result, in any dialect's message."""
    kind = str(message.get("type"))
    if message.get("role") == "tool" or kind.endswith("_output"):
        yield -1
    elif kind.endswith("_call") and message.get("call_id"):
        yield 1
    yield len(objects(message.get("tool_calls")))
    for part in objects(message.get("content") or message.get("parts")):
        if part.get("type") == "tool_use" or "functionCall" in part:
            yield 1
        elif part.get("type") == "tool_result" or "functionResponse" in part:
            yield -1
