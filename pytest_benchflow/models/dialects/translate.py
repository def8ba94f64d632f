"""A call from one dialect into another, and its reply back.

llm-rosetta converts requests and reads replies. Its stream converters are not used: they give parallel tool
calls one index, and count cached tokens twice. Text is passed on as it comes, and tool calls once whole.
"""

import json
import logging
import re
import time
from dataclasses import replace
from typing import Any

from llm_rosetta import ConversionContext, get_converter_for_provider
from llm_rosetta.converters.base.helpers.system_message_hoist import hoist_late_system_messages_ir

from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects import failures, rosetta_fixes
from pytest_benchflow.models.dialects.replies import ModelTurn, ReplyToolCall, Stop, compose, new_id
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, objects

_NAMES: dict[Dialect, Any] = {
    "anthropic": "anthropic",
    "chat": "openai_chat",
    "responses": "openai_responses",
    "gemini": "google",
}
_SAMPLING = ("temperature", "top_p", "max_tokens", "stop_sequences")
#: Anthropic requires a limit, and the library's 4,096 would cut off long files.
_ANTHROPIC_MAX_TOKENS = 32_000
#: While a model thinks or writes a tool call, its caller hears nothing, and some give up after a minute.
_KEEP_ALIVE_SEC = 10

# It logs each repair of a conversation, which would otherwise reach the terminal.
logging.getLogger("llm_rosetta").addHandler(logging.NullHandler())


class Translation:
    """`thoughts` carries the model's reasoning from one call to the next, since the caller cannot."""

    def __init__(self, ask: ModelRequest, target: Dialect, thoughts: dict[str, Any] | None = None) -> None:
        self.ask, self.target = ask, target
        self._thoughts = {} if thoughts is None else thoughts

    def request(self, for_openai: bool = False) -> Json:
        try:
            tools = rosetta_fixes.functions(self.ask)
            context = ConversionContext(options={"output_format": "rest"})
            body, _ = _converter(self.target).request_to_provider(self._neutral(tools), context=context)
            body = rosetta_fixes.after(body, self.target, tools, self._thoughts)
        except Exception as cause:  # The library raises whatever its reading of the body runs into.
            raise UnsupportedError(
                f"A call could not be translated from {self.ask.dialect} into {self.target}: {cause!r:.300}. "
                f"Use an endpoint that speaks {self.ask.dialect}.",
                kind="translation",
            ) from None
        if "max_completion_tokens" in body and not for_openai:
            body["max_tokens"] = body.pop("max_completion_tokens")
        return body | ({"stream": True} if self.ask.stream and self.target != "gemini" else {})

    def response(self, reply: Json) -> Json:
        return compose(self.ask.dialect, self.turn(reply))

    def stream(self) -> "LiveText":
        return LiveText(self)

    def as_chat(self, reply: Json) -> Json:
        """A reply in the request's own dialect as a chat completion, with its reasoning."""
        turn, reasoning = _read(self.ask.dialect, reply, self.ask.model)
        completion = compose("chat", turn)
        completion["choices"][0]["message"] |= {"reasoning_content": reasoning} if reasoning else {}
        return completion

    def turn(self, reply: Json) -> ModelTurn:
        reply = _with_ids(self.target, reply, self._thoughts)
        self._thoughts |= rosetta_fixes.thoughts_in(self.target, reply)
        turn, _ = _read(self.target, reply, self.ask.model)
        return replace(turn, calls=tuple(map(self._as_offered, turn.calls)))

    def _as_offered(self, call: ReplyToolCall) -> ReplyToolCall:
        offered = filter(rosetta_fixes.run_by_caller, self.ask.tools)
        tool = next((tool for tool in offered if rosetta_fixes.flat_name(tool) == call.name), None)
        if tool is None:
            return call
        if rosetta_fixes.takes_text(tool) and isinstance(call.arguments, dict):
            call = replace(call, arguments=str(call.arguments.get(rosetta_fixes.FREE_TEXT, "")))
        return replace(call, name=tool.get("name", call.name), namespace=tool.get("namespace"))

    def _neutral(self, tools: list[Json]) -> Any:
        """The request in the library's own form, with only what every provider has."""
        whole = _converter(self.ask.dialect).request_from_provider(rosetta_fixes.before(self.ask))
        whole = hoist_late_system_messages_ir(whole)
        request: Json = {
            "model": self.ask.model,
            "messages": rosetta_fixes.plain_messages(whole["messages"], self.target),
        }
        # Claude Code's first line is for Anthropic's billing, and changes often enough to defeat caches.
        system = [part["text"] for part in whole.get("system_instruction") or []]
        if text := "\n\n".join(part for part in system if not part.startswith("x-anthropic-billing-header")):
            request["system_instruction"] = [{"type": "text", "text": text}]
        given = whole.get("generation") or {}
        request["generation"] = {name: given[name] for name in _SAMPLING if name in given}
        if self.target == "anthropic":
            request["generation"].setdefault("max_tokens", _ANTHROPIC_MAX_TOKENS)
        elif self.target == "responses":
            request["generation"].pop("stop_sequences", None)
        if effort := (whole.get("reasoning") or {}).get("effort"):
            request["reasoning"] = {"effort": effort}
        if "response_format" in whole and self.target != "anthropic":
            request["response_format"] = whole["response_format"]
        if tools:
            request |= {"tools": tools} | {key: whole[key] for key in ("tool_choice",) if key in whole}
        return request


class LiveText:
    """Turns the endpoint's events into the caller's."""

    def __init__(self, translation: Translation) -> None:
        self._translation, self._dialect = translation, translation.ask.dialect
        self._draft = ModelTurn(translation.ask.model, "")
        self._text: list[str] = []
        self._spoke_at = time.monotonic()
        self._count = 0

    def add(self, event: Json) -> list[Json]:
        text = _text_in(self._translation.target, event)
        if not text and time.monotonic() - self._spoke_at < _KEEP_ALIVE_SEC:
            return []
        events = list(events_of(self._dialect, compose(self._dialect, replace(self._draft, text=text))))
        last = _text_event(events)
        piece = {key: value for key, value in events[last].items() if key != "usageMetadata"}
        for candidate in piece.get("candidates", []):
            del candidate["finishReason"]
        for choice in piece.get("choices", []) if self._text else []:
            del choice["delta"]["role"]
        opening = [] if self._text else events[:last]
        self._text.append(text)
        self._spoke_at = time.monotonic()
        return self._numbered([*opening, piece])

    def finish(self, reply: Json) -> tuple[list[Json], Json]:
        """The events that are still owed, and all that the caller then has."""
        turn = replace(self._translation.turn(reply), id=self._draft.id)
        whole = compose(self._dialect, turn)
        in_blocks = self._dialect in ("anthropic", "responses")
        if self._text:
            turn = replace(turn, text="".join(self._text) if in_blocks else None)
        events = list(events_of(self._dialect, compose(self._dialect, turn)))
        if self._text and self._dialect == "chat":
            # Clients join every text in a delta, the role among them.
            del events[0]["choices"][0]["delta"]["role"]
        return self._numbered(
            events[_text_event(events) + 1 :] if self._text and in_blocks else events
        ), whole

    def _numbered(self, events: list[Json]) -> list[Json]:
        if self._dialect == "responses":
            events = [event | {"sequence_number": at} for at, event in enumerate(events, self._count)]
            self._count += len(events)
        return events


def _text_event(events: list[Json]) -> int:
    """Where the text is, among the events of a composed reply."""
    kinds = ("content_block_delta", "response.output_text.delta", None)
    return next(at for at, event in enumerate(events) if event.get("type") in kinds)


def _text_in(dialect: Dialect, event: Json) -> str:
    if dialect == "gemini":
        return "".join(
            part.get("text", "") for part in rosetta_fixes.gemini_parts(event) if not part.get("thought")
        )
    if dialect == "chat":
        text = next(((each.get("delta") or {}).get("content") for each in objects(event.get("choices"))), "")
    elif dialect == "anthropic":
        text = (event.get("delta") or {}).get("text")
    else:
        text = event.get("delta") if event.get("type") == "response.output_text.delta" else ""
    return text if isinstance(text, str) else ""


def _converter(dialect: Dialect) -> Any:
    return get_converter_for_provider(_NAMES[dialect])


def _with_ids(dialect: Dialect, reply: Json, taken: dict[str, Any]) -> Json:
    """A copy in which each tool call has an id of its own that every dialect allows."""
    copy: Json = json.loads(json.dumps(reply))
    calls = [part["functionCall"] for part in rosetta_fixes.gemini_parts(copy) if "functionCall" in part]
    for choice in objects(copy.get("choices"))[:1]:
        calls += objects(choice["message"].get("tool_calls"))
    seen = set(taken)
    for call in calls:
        if not call.get("id") or call["id"] in seen:
            call["id"] = new_id("call_")
        elif not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call["id"]):
            call |= {"id": new_id("call_"), rosetta_fixes.GIVEN_ID: call["id"]}
        seen.add(call["id"])
        if dialect == "chat":
            call["type"] = "function"
    return copy


def _as_object(arguments: Any) -> Json:
    """Weak models write arguments that are no object. The agent's tool then tells them so."""
    return arguments if isinstance(arguments, dict) else {"raw_arguments": json.dumps(arguments)}


def _read(dialect: Dialect, reply: Json, model: str) -> tuple[ModelTurn, str]:
    """A reply's turn, and the reasoning before it."""
    choices = _converter(dialect).response_from_provider(reply).get("choices") or []
    choices = choices if dialect == "responses" else choices[:1]
    parts = [part for choice in choices for part in (choice.get("message") or {}).get("content") or []]
    text, reasoning = ("".join(part.get(key) or "" for part in parts) for key in ("text", "reasoning"))
    calls = tuple(
        ReplyToolCall(part["tool_name"], _as_object(part["tool_input"]), part["tool_call_id"])
        for part in parts
        if part["type"] == "tool_call"
    )
    failure = failures.stopped_by(dialect, reply)
    cut_short = failure or any(choice["finish_reason"]["reason"] == "length" for choice in choices)
    stop: Stop = "refusal" if failure and failure.kind == "refusal" else "length" if cut_short else "end"
    return ModelTurn(model, text or None, calls, stop, usage_of(dialect, reply) or Usage()), reasoning
