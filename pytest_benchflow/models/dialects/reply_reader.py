"""Reading a whole reply of any dialect into a `ModelTurn`, which is the reverse of `replies.py`."""

import json
from dataclasses import dataclass, field
from typing import Any

from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.replies import ModelTurn, ReplyToolCall, StopReason, new_id
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Dialect, Json, objects

#: The keys under which Chat Completions servers put reasoning. Some send the same text under two.
_CHAT_REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_text")
#: Parts that only report what the provider did itself, so that the caller has nothing to do about them.
_PROVIDERS_OWN_WORK = (
    "server_tool_use",
    "mcp_tool_use",
    "tool_result",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "mcp_call",
    "mcp_list_tools",
    "reference",
    "executableCode",
    "codeExecutionResult",
)
#: The keys that describe a Gemini part, and are not its content.
_GEMINI_PART_NOTES = {"thought", "thoughtSignature", "thought_signature", "partMetadata"}


@dataclass
class ReplyContent:
    """What a reply holds, sorted by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[ReplyToolCall] = field(default_factory=list)
    #: The names of the parts that are of no kind known here.
    unknown: list[str] = field(default_factory=list)

    def add_parts(self, parts: Any) -> None:
        """Add a string or a list of typed parts, which is the content of every dialect but Gemini."""
        for part in parts if isinstance(parts, list) else [parts]:
            if isinstance(part, str):
                self.text += part
            elif isinstance(part, dict):
                self._add_part(part)
            elif part is not None:
                self.unknown.append(f"{part!r:.40}")

    def _add_part(self, part: Json) -> None:
        kind = str(part.get("type"))
        if kind in ("text", "output_text") and isinstance(part.get("text", ""), str):
            self.text += part.get("text", "")
        elif kind in ("thinking", "redacted_thinking", "reasoning"):
            keys = ("thinking", "text", "content", "summary")
            self.reasoning += _plain_text(next((part[key] for key in keys if part.get(key)), ""))
        elif kind == "message":
            self.add_parts(part.get("content"))
        elif kind == "tool_use":
            self.add_call(part, part.get("input"), part.get("id"))
        elif kind == "function_call":
            self.add_call(part, part.get("arguments"), part.get("call_id"))
        elif kind == "custom_tool_call":
            self.add_call(part, {"input": part.get("input")}, part.get("call_id"))
        elif kind != "refusal" and not kind.endswith(_PROVIDERS_OWN_WORK):
            self.unknown.append(kind)

    def add_call(self, function: Any, arguments: Any, call_id: Any) -> None:
        """Add a call. `function` is the object that has the tool's name."""
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            self.calls.append(
                ReplyToolCall(function["name"], _as_object(arguments), call_id or new_id("call_"))
            )
        else:
            self.unknown.append("a tool call with no name")


def read_content(dialect: Dialect, reply: Json) -> ReplyContent:
    """The content of a reply, or of its first choice where it has several."""
    content = ReplyContent()
    if dialect == "anthropic":
        content.add_parts(reply.get("content"))
    elif dialect == "responses":
        content.add_parts(reply.get("output"))
    elif dialect == "chat":
        _read_chat(chat_message(reply), content)
    else:
        _read_gemini(gemini_parts(reply), content)
    return content


def turn_of(dialect: Dialect, reply: Json, content: ReplyContent, model: str) -> ModelTurn:
    """A reply's turn: its content, why it ended and what it used."""
    failure = failures.failure_in_reply(dialect, reply)
    stop: StopReason = "end"
    if failure and failure.kind == "refusal":
        stop = "refusal"
    elif failure or failures.hit_output_limit(dialect, reply):
        stop = "length"
    return ModelTurn(
        model, content.text or None, tuple(content.calls), stop, usage_of(dialect, reply) or Usage()
    )


def chat_message(reply: Json) -> Json:
    """The message of a chat completion's first choice."""
    choices = objects(reply.get("choices"))
    message = choices[0].get("message") if choices else None
    return message if isinstance(message, dict) else {}


def gemini_parts(reply: Json) -> list[Json]:
    """The parts of a Gemini reply's first candidate."""
    candidates = objects(reply.get("candidates"))
    if not candidates:
        return []
    return objects((candidates[0].get("content") or {}).get("parts"))


def _read_chat(message: Json, content: ReplyContent) -> None:
    content.reasoning = _plain_text(
        next((message[key] for key in _CHAT_REASONING_KEYS if message.get(key)), "")
    )
    content.add_parts(message.get("content"))
    calls = message.get("tool_calls") or []
    if not calls and message.get("function_call"):  # The form from before `tool_calls`.
        calls = [{"function": message["function_call"]}]
    if calls != objects(calls):
        content.unknown.append("tool_calls that are not a list of objects")
    for call in objects(calls):
        if isinstance(custom := call.get("custom"), dict):
            content.add_call(custom, {"input": custom.get("input")}, call.get("id"))
        else:
            function = call.get("function")
            arguments = function.get("arguments") if isinstance(function, dict) else None
            content.add_call(function, arguments, call.get("id"))
    content.unknown += [key for key in ("audio", "images") if message.get(key)]


def _read_gemini(parts: list[Json], content: ReplyContent) -> None:
    for part in parts:
        if isinstance(call := part.get("functionCall"), dict):
            content.add_call(call, call.get("args"), call.get("id"))
        elif part.get("thought"):
            content.reasoning += _plain_text(part.get("text"))
        elif isinstance(part.get("text"), str):
            content.text += part["text"]
        else:
            content.unknown += sorted(part.keys() - _GEMINI_PART_NOTES - set(_PROVIDERS_OWN_WORK))


def _plain_text(value: Any) -> str:
    """A string, or the joined text of a list of parts."""
    return (
        value if isinstance(value, str) else "".join(str(part.get("text") or "") for part in objects(value))
    )


def _as_object(arguments: Any) -> Json:
    """A call's arguments as an object. Weak models write other things, which the agent's tool rejects."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments) if arguments.strip() else None
        except (ValueError, RecursionError):
            return {"raw_arguments": arguments}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"raw_arguments": json.dumps(arguments)}
