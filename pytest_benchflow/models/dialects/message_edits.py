"""Edits that make a request's conversation fit a strict endpoint or chat template.

Each takes a request and returns its body with the edit made. None changes the request, and each returns the
body itself where there is nothing to do. Messages that need no change stay the same objects.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any

from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, objects, parse_object

#: The key of each dialect's list of messages.
MESSAGES_KEY: dict[Dialect, str] = {
    "anthropic": "messages",
    "chat": "messages",
    "responses": "input",
    "gemini": "contents",
}
SYSTEM_ROLES = ("system", "developer")
#: What a tool's result says in place of its pictures, where they follow in a user's message.
PICTURES_FOLLOW = "[The picture is in the next message.]"
PICTURES_HEADING = "Pictures from the tool results above:"

_PICTURE_LEFT_OUT = "[A picture was left out here, because this model cannot see pictures.]"
_PICTURE_TYPES = ("image", "image_url", "input_image")
#: The words of a message that is there only because the order of roles needs one.
_FILLER = {"assistant": "Noted.", "user": "Go on."}
#: The ids that every provider allows. Mistral's rule is the narrowest.
_SHORT_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


def messages_of(request: ModelRequest) -> list[Json]:
    """A request's own list of messages, or an empty one if that is not a list of objects."""
    messages = request.body.get(MESSAGES_KEY[request.dialect])
    if isinstance(messages, list) and all(type(message) is dict for message in messages):
        return messages
    return []


def with_messages(request: ModelRequest, messages: list[Json]) -> Json:
    """The request's body with these messages, or the body itself if they equal its own."""
    if messages == messages_of(request):
        return request.body
    return request.body | {MESSAGES_KEY[request.dialect]: messages}


def with_each_message(request: ModelRequest, edit: Callable[[Json], Json]) -> Json:
    """The request's body with each message as `edit` returns it."""
    return with_messages(request, [edit(message) for message in messages_of(request)])


# Roles


def developer_as_system(request: ModelRequest) -> Json:
    """Give messages of the role `developer` its older name, `system`."""
    return with_each_message(
        request,
        lambda message: message | {"role": "system"} if message.get("role") == "developer" else message,
    )


def one_system_message(request: ModelRequest) -> Json:
    """Join the leading system messages into one, and make each later one a user's message."""
    messages = messages_of(request)
    count = count_leading_system(messages)
    texts = [_text_of(message.get("content")) for message in messages[:count]]
    rest = [system_as_user(message, request.dialect) for message in messages[count:]]
    if not count:
        return with_messages(request, rest)
    if request.dialect == "chat":
        if count == 1 and messages[0]["role"] == "system":
            return with_messages(request, [messages[0], *rest])
        return with_messages(request, [{"role": "system", "content": "\n\n".join(texts)}, *rest])
    key = "instructions" if request.dialect == "responses" else "system"
    prompt = "\n\n".join(filter(None, [_text_of(request.body.get(key)), *texts]))
    return with_messages(request, rest) | {key: prompt}


def no_system_message(request: ModelRequest) -> Json:
    """Make every system message a user's message."""
    return with_each_message(request, lambda message: system_as_user(message, request.dialect))


def count_leading_system(messages: list[Json]) -> int:
    """How many system messages come before the first other one."""
    others = (index for index, message in enumerate(messages) if message.get("role") not in SYSTEM_ROLES)
    return next(others, len(messages))


def system_as_user(message: Json, dialect: Dialect) -> Json:
    """A system message as a user's, with its text in `<system>` tags. Any other is returned as it is."""
    if message.get("role") not in SYSTEM_ROLES:
        return message
    text = f"<system>\n{_text_of(message.get('content'))}\n</system>"
    pictures = [part for part in objects(message.get("content")) if _is_picture(part)]
    content = text if dialect == "chat" and not pictures else [text_part(dialect, text), *pictures]
    return {"role": "user", "content": content} | ({"type": "message"} if dialect == "responses" else {})


def assistant_after_tool(request: ModelRequest) -> Json:
    """Put a word of the assistant's between a tool's result and a user's message."""
    messages: list[Json] = []
    for message in messages_of(request):
        if messages and messages[-1].get("role") == "tool":
            message = system_as_user(message, "chat")
            if message.get("role") == "user":
                messages.append(_filler("assistant"))
        messages.append(message)
    return with_messages(request, messages)


def alternate_roles(request: ModelRequest) -> Json:
    """Make the user and the assistant take turns, not counting tool calls and their results."""
    messages: list[Json] = []
    expected = "user"
    for message in one_system_message(request).get("messages", []) if messages_of(request) else []:
        role = message.get("role")
        previous = messages[-1] if messages else {}
        if role in ("user", "assistant") and previous.get("role") == role and not previous.get("tool_calls"):
            content = _joined_content(previous.get("content"), message.get("content"))
            messages[-1] = previous | message | {"content": content}
            if message.get("tool_calls"):
                expected = "assistant"
            continue
        if role in ("user", "assistant"):
            if role != expected:
                messages.append(_filler(expected))
            expected = "user" if role == "assistant" and not message.get("tool_calls") else "assistant"
        messages.append(message)
    return with_messages(request, messages)


def _filler(role: str) -> Json:
    return {"role": role, "content": _FILLER[role]}


def _joined_content(first: Any, second: Any) -> Any:
    if not isinstance(first, list) and not isinstance(second, list):
        return "\n\n".join(str(text) for text in (first, second) if text)
    parts: list[Any] = []
    for content in filter(None, (first, second)):
        parts += content if isinstance(content, list) else [text_part("chat", content)]
    return parts


# Content


def string_content(request: ModelRequest) -> Json:
    """Make a string of content that is missing, or is a list of nothing but text."""

    def edit(message: Json) -> Json:
        content = message.get("content")
        if isinstance(content, str) or any(part.get("type") != "text" for part in objects(content)):
            return message
        return message | {"content": _text_of(content)}

    return with_each_message(request, edit)


def no_empty_messages(request: ModelRequest) -> Json:
    """Give a few words to each message that has neither text nor a call."""

    def edit(message: Json) -> Json:
        content = message.get("content")
        if message.get("tool_calls") or (content.strip() if isinstance(content, str) else content):
            return message
        return message | {"content": "(empty)"}

    return with_each_message(request, edit)


def cache_marks(request: ModelRequest) -> Json:
    """Mark the first message and the last, up to which Claude then caches, unless the caller marks any."""
    messages = list(messages_of(request))
    parts = (part for message in messages for part in (message, *objects(message.get("content"))))
    if not messages or "cache_control" in request.body or any("cache_control" in part for part in parts):
        return request.body
    for index in {0, len(messages) - 1}:
        content = messages[index].get("content")
        if (
            blocks := [text_part("chat", content)]
            if content and isinstance(content, str)
            else objects(content)
        ):
            blocks[-1] = blocks[-1] | {"cache_control": {"type": "ephemeral"}}
            messages[index] = messages[index] | {"content": blocks}
    return with_messages(request, messages)


def pictures_after_results(request: ModelRequest) -> Json:
    """Move the pictures in tools' results to a user's message after those results."""
    messages: list[Json] = []
    pictures: list[Json] = []
    originals = messages_of(request)
    for index, message in enumerate(originals, 1):
        found = [part for part in objects(message.get("content")) if _is_picture(part)]
        if found and message.get("role") == "tool":
            pictures += found
            message = message | {"content": _joined_content(_text_of(message["content"]), PICTURES_FOLLOW)}
        messages.append(message)
        if pictures and (index == len(originals) or originals[index].get("role") != "tool"):
            messages.append({"role": "user", "content": [text_part("chat", PICTURES_HEADING), *pictures]})
            pictures = []
    return with_messages(request, messages)


def no_pictures(request: ModelRequest) -> Json:
    """Replace each picture with a sentence that says so."""
    return _with_parts_as_text(request, lambda part: _PICTURE_LEFT_OUT if _is_picture(part) else None)


def tool_references_as_text(request: ModelRequest) -> Json:
    """Do without Anthropic's tool search: offer every tool at once, and say in words which were found."""
    body = _with_parts_as_text(request, tool_change_text)
    tools = objects(body.get("tools"))
    added = tools_defined_in(messages_of(request))
    if not added and not any("defer_loading" in tool for tool in tools):
        return body
    by_name = {tool.get("name"): tool for tool in tools + added}
    offered = [{key: tool[key] for key in tool if key != "defer_loading"} for tool in by_name.values()]
    return body | {"tools": offered}


def tool_change_text(part: Json) -> str | None:
    """The meaning, in words, of one of Anthropic's parts that offer or withdraw a tool. None for others."""
    if part.get("type") not in ("tool_reference", "tool_addition", "tool_removal"):
        return None
    tool = part.get("tool") or part
    name = (tool.get("definition") or tool).get("name") or tool.get("tool_name")
    return f"The tool {name} {'is withdrawn' if part['type'] == 'tool_removal' else 'is ready to be called'}."


def tools_defined_in(messages: list[Json]) -> list[Json]:
    """The tools that an Anthropic conversation's system messages define."""
    contents = (message.get("content") for message in messages if message.get("role") == "system")
    tools = [part.get("tool") for content in contents for part in objects(content)]
    return objects([tool.get("definition") for tool in objects(tools)])


def _with_parts_as_text(request: ModelRequest, text_for: Callable[[Json], str | None]) -> Json:
    """The body with text in place of each part for which `text_for` has some, even in a tool's result."""

    def edit(holder: Any) -> Any:
        if not isinstance(holder, dict):
            return holder
        if text := text_for(holder):
            return text_part(request.dialect, text)
        for key in ("content", "parts", "output"):
            if isinstance(parts := holder.get(key), list) and (edited := list(map(edit, parts))) != parts:
                return holder | {key: edited}
        return holder

    return with_each_message(request, edit)


def text_part(dialect: Dialect, text: str) -> Json:
    """A part of a user's message that holds text."""
    if dialect == "gemini":
        return {"text": text}
    return {"type": "input_text" if dialect == "responses" else "text", "text": text}


def _is_picture(part: Json) -> bool:
    inline = part.get("inlineData")
    is_inline_picture = isinstance(inline, dict) and str(inline.get("mimeType")).startswith("image/")
    return is_inline_picture or part.get("type") in _PICTURE_TYPES


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = (tool_change_text(part) or part.get("text") for part in objects(content))
    return "\n\n".join(text for text in texts if text and isinstance(text, str))


# Tool calls


def named_results(request: ModelRequest) -> Json:
    """Give each tool's result the name of the tool that was called."""
    names = {}

    def edit(message: Json) -> Json:
        for call in objects(message.get("tool_calls")):
            if isinstance(function := call.get("function"), dict):
                names[str(call.get("id"))] = function.get("name")
        name = names.get(str(message.get("tool_call_id")))
        return message | {"name": name} if name and not message.get("name") else message

    return with_each_message(request, edit)


def object_arguments(request: ModelRequest) -> Json:
    """Put an empty object in place of a tool call's arguments that are not a JSON object."""

    def mended(call: Any) -> Any:
        match call:
            case {"function": {"arguments": str(text)} as function} if parse_object(text) is None:
                return call | {"function": function | {"arguments": "{}"}}
        return call

    def edit(message: Json) -> Json:
        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(mended, calls))} if isinstance(calls, list) else message

    return with_each_message(request, edit)


def short_call_ids(request: ModelRequest) -> Json:
    """Give each tool call an id of nine letters and digits, which is the same in every request."""

    def shortened(holder: Any, key: str) -> Any:
        call_id = holder.get(key) if isinstance(holder, dict) else None
        if not isinstance(call_id, str) or _SHORT_CALL_ID.fullmatch(call_id):
            return holder
        return holder | {key: hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]}

    def edit(message: Json) -> Json:
        if isinstance(calls := message.get("tool_calls"), list):
            return message | {"tool_calls": [shortened(call, "id") for call in calls]}
        if request.dialect == "anthropic" and (parts := objects(message.get("content"))):
            keys = ("id" if part.get("type") == "tool_use" else "tool_use_id" for part in parts)
            return message | {"content": list(map(shortened, parts, keys))}
        edited: Json = shortened(message, "call_id" if request.dialect == "responses" else "tool_call_id")
        return edited

    return with_each_message(request, edit)
