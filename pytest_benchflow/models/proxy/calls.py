"""A logged model call of any dialect, in the form of Chat Completions."""

from typing import Any, NamedTuple

from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.models.dialects.wire import ModelRequest


class CallAsChat(NamedTuple):
    """A call in the form of OpenAI's Chat Completions. Tool arguments are JSON strings."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    #: The assistant's message, or None for a failed call.
    reply: dict[str, Any] | None


def as_chat(call: ModelCall) -> CallAsChat:
    """A call of any dialect in the form of Chat Completions."""
    request = call.request
    response = call.response if call.ok else None
    if call.dialect != "chat":
        from pytest_benchflow.models.dialects.translate import Translation

        original = ModelRequest(call.dialect, "generate", call.model, stream=False, body=request)
        translation = Translation(original, "chat")
        request = translation.request_body()
        if response:
            response = translation.reply_as_chat(response)
    choices = (response or {}).get("choices") or [{}]
    return CallAsChat(request.get("messages") or [], request.get("tools") or [], choices[0].get("message"))
