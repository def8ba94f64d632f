"""Translating a call from the caller's dialect into the endpoint's, and its reply back.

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
from pytest_benchflow.models.dialects.replies import ModelTurn, ReplyToolCall, StopReason, build_reply, new_id
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, objects

#: The library's name for each dialect.
_CONVERTER_NAMES: dict[Dialect, Any] = {
    "anthropic": "anthropic",
    "chat": "openai_chat",
    "responses": "openai_responses",
    "gemini": "google",
}
_PORTABLE_SAMPLING = ("temperature", "top_p", "max_tokens", "stop_sequences")
#: The ids of tool calls that every dialect allows.
_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
#: Anthropic requires a limit, and the library's 4,096 would cut off long files.
_ANTHROPIC_MAX_TOKENS = 32_000
#: While a model thinks or writes a tool call its caller gets no text, and some give up after a minute. So
#: an empty piece of text is sent this often.
_KEEP_ALIVE_SEC = 10

# The library logs each repair of a conversation, which would otherwise reach the terminal.
logging.getLogger("llm_rosetta").addHandler(logging.NullHandler())


class Translation:
    """The translation of one request into the `target` dialect, and of its reply back into the request's.

    `reasoning_by_call` is shared by the calls of a conversation. It carries the model's reasoning from one
    to the next, since the caller's dialect cannot.
    """

    def __init__(
        self, request: ModelRequest, target: Dialect, reasoning_by_call: dict[str, Any] | None = None
    ) -> None:
        self.request = request
        self.target = target
        self._reasoning_by_call = {} if reasoning_by_call is None else reasoning_by_call

    def request_body(self, for_openai: bool = False) -> Json:
        """The request's body in the target dialect. Only OpenAI itself is sent `max_completion_tokens`."""
        try:
            functions = rosetta_fixes.caller_functions(self.request)
            context = ConversionContext(options={"output_format": "rest"})
            neutral = self._neutral_request(functions)
            converted, _ = _converter(self.target).request_to_provider(neutral, context=context)
            body: Json = converted
            rosetta_fixes.fix_library_output(body, self.target, functions, self._reasoning_by_call)
        except Exception as cause:  # The library raises whatever its reading of the body runs into.
            raise UnsupportedError(
                f"A call could not be translated from {self.request.dialect} into {self.target}: "
                f"{cause!r:.300}. Use an endpoint that speaks {self.request.dialect}.",
                kind="translation",
            ) from None
        if "max_completion_tokens" in body and not for_openai:
            body["max_tokens"] = body.pop("max_completion_tokens")
        if self.request.stream and self.target != "gemini":  # Gemini asks for a stream in the URL.
            body["stream"] = True
        return body

    def reply_for_caller(self, reply: Json) -> Json:
        """The endpoint's complete reply in the caller's dialect."""
        return build_reply(self.request.dialect, self.read_turn(reply))

    def stream_translator(self) -> "StreamTranslator":
        """A translator for the endpoint's reply as it streams in."""
        return StreamTranslator(self)

    def reply_as_chat(self, reply: Json) -> Json:
        """A reply in the request's own dialect as a chat completion, with its reasoning."""
        turn, reasoning = _parse_reply(self.request.dialect, reply, self.request.model)
        completion = build_reply("chat", turn)
        if reasoning:
            completion["choices"][0]["message"]["reasoning_content"] = reasoning
        return completion

    def read_turn(self, reply: Json) -> ModelTurn:
        """The turn in the endpoint's reply. The reply's reasoning is kept for the next request."""
        reply = _with_portable_ids(self.target, reply, set(self._reasoning_by_call))
        self._reasoning_by_call |= rosetta_fixes.reasoning_in(self.target, reply)
        turn, _ = _parse_reply(self.target, reply, self.request.model)
        return replace(turn, calls=tuple(map(self._restore_tool_call, turn.calls)))

    def _restore_tool_call(self, call: ReplyToolCall) -> ReplyToolCall:
        """A call with the name, namespace and form of input that the caller gave its tool."""
        for tool in self.request.tools:
            if rosetta_fixes.is_run_by_caller(tool) and rosetta_fixes.flat_name(tool) == call.name:
                if rosetta_fixes.takes_free_text(tool) and isinstance(call.arguments, dict):
                    text = call.arguments.get(rosetta_fixes.FREE_TEXT_ARGUMENT, "")
                    call = replace(call, arguments=str(text))
                return replace(call, name=tool.get("name", call.name), namespace=tool.get("namespace"))
        return call

    def _neutral_request(self, functions: list[Json]) -> Json:
        """The request in the library's own form, with only what every provider has."""
        body = rosetta_fixes.prepare_for_library(self.request)
        parsed = hoist_late_system_messages_ir(_converter(self.request.dialect).request_from_provider(body))
        neutral: Json = {
            "model": self.request.model,
            "messages": rosetta_fixes.portable_messages(parsed["messages"], self.target),
        }
        # Claude Code's first line is for Anthropic's billing, and changes often enough to defeat caches.
        texts = [part["text"] for part in parsed.get("system_instruction") or []]
        system = "\n\n".join(text for text in texts if not text.startswith("x-anthropic-billing-header"))
        if system:
            neutral["system_instruction"] = [{"type": "text", "text": system}]
        sampling = parsed.get("generation") or {}
        neutral["generation"] = {name: sampling[name] for name in _PORTABLE_SAMPLING if name in sampling}
        if self.target == "anthropic":
            neutral["generation"].setdefault("max_tokens", _ANTHROPIC_MAX_TOKENS)
        elif self.target == "responses":
            neutral["generation"].pop("stop_sequences", None)
        if effort := (parsed.get("reasoning") or {}).get("effort"):
            neutral["reasoning"] = {"effort": effort}
        if "response_format" in parsed and self.target != "anthropic":
            neutral["response_format"] = parsed["response_format"]
        if functions:
            neutral["tools"] = functions
            if "tool_choice" in parsed:
                neutral["tool_choice"] = parsed["tool_choice"]
        return neutral


class StreamTranslator:
    """A translator of the events of the endpoint's stream into events in the caller's dialect.

    For each piece of text it builds a whole reply that holds only that text, cuts the reply into events, and
    sends the one with the text. Everything else, such as tool calls and usage, waits for `finish`.
    """

    def __init__(self, translation: Translation) -> None:
        self._translation = translation
        self._dialect = translation.request.dialect
        #: Gives all the events one id.
        self._empty_turn = ModelTurn(translation.request.model, "")
        self._sent_texts: list[str] = []
        self._last_sent_at = time.monotonic()
        self._next_sequence_number = 0

    def add(self, event: Json) -> list[Json]:
        """The events to send to the caller now for one of the endpoint's, which may be none."""
        text = _text_in(self._translation.target, event)
        if not text and time.monotonic() - self._last_sent_at < _KEEP_ALIVE_SEC:
            return []
        events = self._events_for(replace(self._empty_turn, text=text))
        text_index = _index_of_text_event(events)
        text_event = events[text_index]
        # Gemini's reply is a single event, which must not say yet that it has ended.
        text_event.pop("usageMetadata", None)
        for candidate in text_event.get("candidates", []):
            del candidate["finishReason"]
        if self._sent_texts:
            self._drop_chat_role(text_event)
            to_send = [text_event]
        else:
            to_send = events[: text_index + 1]  # With the events that open the stream.
        self._sent_texts.append(text)
        self._last_sent_at = time.monotonic()
        return self._numbered(to_send)

    def finish(self, reply: Json) -> tuple[list[Json], Json]:
        """The events still to send once the reply is complete, and that reply in the caller's dialect."""
        turn = replace(self._translation.read_turn(reply), id=self._empty_turn.id)
        caller_reply = build_reply(self._dialect, turn)
        if not self._sent_texts:
            events = self._events_for(turn)
        elif self._dialect in ("anthropic", "responses"):
            # These dialects open and close a block of text, so go on from just after the text.
            events = self._events_for(replace(turn, text="".join(self._sent_texts)))
            events = events[_index_of_text_event(events) + 1 :]
        else:
            events = self._events_for(replace(turn, text=None))
            self._drop_chat_role(events[0])
        return self._numbered(events), caller_reply

    def _events_for(self, turn: ModelTurn) -> list[Json]:
        return list(events_of(self._dialect, build_reply(self._dialect, turn)))

    def _drop_chat_role(self, event: Json) -> None:
        """Chat clients join every string in a stream's deltas, so only the first may have the role."""
        if self._dialect == "chat":
            del event["choices"][0]["delta"]["role"]

    def _numbered(self, events: list[Json]) -> list[Json]:
        """The events with the running numbers that Responses, alone of the dialects, gives them."""
        if self._dialect == "responses":
            numbered = enumerate(events, self._next_sequence_number)
            events = [event | {"sequence_number": number} for number, event in numbered]
            self._next_sequence_number += len(events)
        return events


def _index_of_text_event(events: list[Json]) -> int:
    """Which of a built reply's events holds its text: the first, in dialects whose events have no type."""
    text_types = ("content_block_delta", "response.output_text.delta", None)
    return next(index for index, event in enumerate(events) if event.get("type") in text_types)


def _text_in(dialect: Dialect, event: Json) -> str:
    """The text that an event adds to the reply, without reasoning."""
    if dialect == "gemini":
        return "".join(
            part.get("text", "") for part in rosetta_fixes.gemini_parts(event) if not part.get("thought")
        )
    text = None
    if dialect == "chat":
        if choices := objects(event.get("choices")):
            text = (choices[0].get("delta") or {}).get("content")
    elif dialect == "anthropic":
        text = (event.get("delta") or {}).get("text")
    elif event.get("type") == "response.output_text.delta":
        text = event.get("delta")
    return text if isinstance(text, str) else ""


def _converter(dialect: Dialect) -> Any:
    return get_converter_for_provider(_CONVERTER_NAMES[dialect])


def _with_portable_ids(dialect: Dialect, reply: Json, used_ids: set[str]) -> Json:
    """A copy of a reply in which each tool call has an id of its own that every dialect allows."""
    copy: Json = json.loads(json.dumps(reply))
    calls = [part["functionCall"] for part in rosetta_fixes.gemini_parts(copy) if "functionCall" in part]
    if choices := objects(copy.get("choices")):
        calls += objects(choices[0]["message"].get("tool_calls"))
    for call in calls:
        if not call.get("id") or call["id"] in used_ids:
            call["id"] = new_id("call_")
        elif not _PORTABLE_CALL_ID.fullmatch(call["id"]):
            call[rosetta_fixes.ORIGINAL_ID_KEY] = call["id"]
            call["id"] = new_id("call_")
        used_ids.add(call["id"])
        if dialect == "chat":
            call["type"] = "function"
    return copy


def _as_object(arguments: Any) -> Json:
    """A call's arguments as an object. Weak models write other values, which the agent's tool rejects."""
    return arguments if isinstance(arguments, dict) else {"raw_arguments": json.dumps(arguments)}


def _parse_reply(dialect: Dialect, reply: Json, model: str) -> tuple[ModelTurn, str]:
    """A reply's turn, and the text of the reasoning before it."""
    choices = _converter(dialect).response_from_provider(reply).get("choices") or []
    if dialect != "responses":
        choices = choices[:1]
    parts: list[Json] = []
    for choice in choices:
        parts += (choice.get("message") or {}).get("content") or []
    text = "".join(part.get("text") or "" for part in parts)
    reasoning = "".join(part.get("reasoning") or "" for part in parts)
    calls = tuple(
        ReplyToolCall(part["tool_name"], _as_object(part["tool_input"]), part["tool_call_id"])
        for part in parts
        if part["type"] == "tool_call"
    )
    failure = failures.failure_in_reply(dialect, reply)
    stop: StopReason = "end"
    if failure and failure.kind == "refusal":
        stop = "refusal"
    elif failure or any(choice["finish_reason"]["reason"] == "length" for choice in choices):
        stop = "length"
    return ModelTurn(model, text or None, calls, stop, usage_of(dialect, reply) or Usage()), reasoning
