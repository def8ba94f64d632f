"""Giving a Chat Completions endpoint back the reasoning and the signatures that an agent left out.

An agent returns them only to providers that it knows, and behind the proxy it cannot tell which it has.
"""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_benchflow.models.dialects.message_edits import messages_of, with_each_message, with_messages
from pytest_benchflow.models.dialects.reply_reader import chat_message
from pytest_benchflow.models.dialects.wire import Json, ModelRequest, objects

#: What Gemini accepts in place of the signature of a call that it did not make.
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"


class ChatReasoning:
    """What came with each of an endpoint's replies. The methods that take a request return its edited body.

    Some servers use a call's id again in every turn, so each key has a list of values, the oldest first.
    """

    def __init__(self) -> None:
        #: A reply's fields of reasoning, by the id of its first call or else by its text.
        self._reasoning: dict[str, list[Json]] = {}
        #: A call's `extra_content`, which holds Gemini's signature, by the call's id.
        self._signatures: dict[str, list[Any]] = {}

    def keep(self, reply: Json) -> None:
        """Remember what came with a reply."""
        message = chat_message(reply)
        if fields := reasoning_fields(message):
            self._reasoning.setdefault(_message_key(message), []).append(fields)
        for call in objects(message.get("tool_calls")):
            if call.get("extra_content"):
                self._signatures.setdefault(str(call.get("id")), []).append(call["extra_content"])

    def return_reasoning(self, request: ModelRequest) -> Json:
        """Put each of the assistant's messages' own reasoning back in it."""
        if not self._reasoning:
            return request.body
        take = _newest_first(self._reasoning)
        messages = []
        for message in reversed(messages_of(request)):
            if message.get("role") == "assistant" and (fields := take(_message_key(message))):
                message = message | {key: value for key, value in fields.items() if not message.get(key)}
            messages.append(message)
        return with_messages(request, messages[::-1])

    def return_signatures(self, request: ModelRequest) -> Json:
        """Put each call's own signature back in it."""
        if not self._signatures:
            return request.body
        take = _newest_first(self._signatures)
        messages = []
        for message in reversed(messages_of(request)):
            if calls := objects(message.get("tool_calls")):
                for index, call in enumerate(calls):
                    if (signature := take(str(call.get("id")))) and not call.get("extra_content"):
                        calls[index] = call | {"extra_content": signature}
                message = message | {"tool_calls": calls}
            messages.append(message)
        return with_messages(request, messages[::-1])


def _newest_first(values: dict[str, list[Any]]) -> Callable[[str], Any]:
    """A function that gives a key's newest value, then the one before at each call, and in the end None."""
    readers: dict[str, Iterator[Any]] = {}
    return lambda key: next(readers.setdefault(key, reversed(values.get(key, []))), None)


def reasoning_fields(message: Json) -> Json:
    """The fields of a chat message that hold reasoning, under whatever names its server uses."""
    return {key: value for key, value in message.items() if key.startswith("reasoning") and value}


def blank_reasoning(request: ModelRequest) -> Json:
    """Give a space as reasoning to the assistant's messages that have none. Kimi refuses an empty string."""

    def edit(message: Json) -> Json:
        if message.get("role") != "assistant" or message.get("reasoning_content"):
            return message
        return message | {"reasoning_content": " "}

    return with_each_message(request, edit)


def placeholder_signatures(request: ModelRequest) -> Json:
    """Give Gemini's placeholder to each turn's first call, if it has no signature."""

    def edit(message: Json) -> Json:
        calls = objects(message.get("tool_calls"))
        if not calls or calls[0].get("extra_content"):
            return message
        signature = {"extra_content": {"google": {"thought_signature": PLACEHOLDER_SIGNATURE}}}
        return message | {"tool_calls": [calls[0] | signature, *calls[1:]]}

    return with_each_message(request, edit)


def _message_key(message: Json) -> str:
    if calls := objects(message.get("tool_calls")):
        return str(calls[0].get("id"))
    content = message.get("content")
    text = (
        content if isinstance(content, str) else "".join(str(part.get("text")) for part in objects(content))
    )
    return text.strip()
