"""ACP's stream of chunks and partial tool reports, gathered into whole events."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_benchflow.agents.drivers.base import text_of
from pytest_benchflow.agents.drivers.channel import Json

#: Longer streamed text is written in several events, so that an endless stream cannot fill the memory.
MAX_HELD_CHARACTERS = 32 * 2**20
_EVENT_TYPES_OF_CHUNKS = {"agent_message_chunk": "message", "agent_thought_chunk": "thought"}


@dataclass
class _PartialToolCall:
    """What the reports so far have said about one tool call."""

    name: str
    time: float = field(default_factory=time.time)
    title: str = ""
    arguments: Any = None
    output: str = ""
    #: Codex and Pi send a shell's output only in `_meta`.
    terminal: str = ""
    recorded: bool = False


class UpdateCollector:
    """Joins an ACP agent's `session/update` notifications into whole events, and passes those to `emit`."""

    def __init__(self, emit: Callable[..., None]) -> None:
        #: The agent marked the turn as failed, though it will end it as usual.
        self.turn_failed = False
        self._emit = emit
        #: The event type and the message id of the text in `_chunks`.
        self._block: tuple[str, Any] = ("message", None)
        self._chunks: list[str] = []
        self._held_characters = 0
        self._open_calls: dict[str, _PartialToolCall] = {}
        self._finished_calls: set[str] = set()

    def begin(self) -> None:
        """Start a turn. What the agent said before it, such as a banner, is a notice and not its answer."""
        self._block = ("notice", None)
        self._flush()
        self.turn_failed = False

    def add(self, update: Json) -> None:
        """Take in one update. Kinds that we do not record are ignored."""
        kind = update["sessionUpdate"]
        if kind in _EVENT_TYPES_OF_CHUNKS:
            self._add_chunk(
                (_EVENT_TYPES_OF_CHUNKS[kind], update.get("messageId")), text_of(update["content"])
            )
        elif kind in ("tool_call", "tool_call_update"):
            self._add_tool_report(str(update["toolCallId"]), update)
        elif kind == "plan":
            self._flush()
            self._emit("notice", text=f"Plan:\n{text_of(update['entries'])}")
        elif kind == "session_info_update":
            status = (update.get("_meta") or {}).get("codex", {}).get("threadStatus", {})
            if status.get("type") == "systemError":
                self.turn_failed = True

    def finish(self) -> None:
        """End a turn: record the tool calls that never completed, and the text that is still held."""
        for call_id in self._open_calls:
            self._record_call(call_id)
        self._flush()

    def _add_chunk(self, block: tuple[str, Any], text: str) -> None:
        if block != self._block or self._held_characters > MAX_HELD_CHARACTERS:
            self._flush()
        self._block = block
        self._chunks.append(text)
        self._held_characters += len(text)

    def _flush(self) -> None:
        text = "".join(self._chunks)
        self._chunks = []
        self._held_characters = 0
        if text:
            self._emit(self._block[0], text=text)

    def _add_tool_report(self, call_id: str, update: Json) -> None:
        if update["sessionUpdate"] == "tool_call_update" and call_id in self._finished_calls:
            return
        meta = update.get("_meta") or {}
        if call_id not in self._open_calls:
            self._flush()
            self._finished_calls.discard(call_id)
            self._open_calls[call_id] = _PartialToolCall(
                str(update.get("name") or meta.get("tool_name") or update.get("kind") or "tool")
            )
        call = self._open_calls[call_id]
        call.title = update.get("title") or call.title
        call.arguments = update.get("rawInput") or call.arguments
        streamed = meta.get("terminal_output") or meta.get("terminal_output_delta") or {}
        call.terminal = (call.terminal + streamed.get("data", ""))[-MAX_HELD_CHARACTERS:]
        status = update.get("status")
        finished = status in ("completed", "failed")
        if call.recorded or finished:
            call.output = _tool_output(update) or call.output
        # A pending call's arguments may still be arriving.
        if finished or status == "in_progress":
            self._record_call(call_id)
        if finished:
            del self._open_calls[call_id]
            self._finished_calls.add(call_id)
            self._emit(
                "tool_result", call_id=call_id, text=call.terminal or call.output, is_error=status == "failed"
            )

    def _record_call(self, call_id: str) -> None:
        """Emit a call's `tool_call` event, unless that has been done."""
        call = self._open_calls[call_id]
        if not call.recorded:
            call.recorded = True
            arguments = (
                call.arguments
                if isinstance(call.arguments, dict)
                else {"input": call.arguments or call.title}
            )
            self._emit("tool_call", call_id=call_id, name=call.name, arguments=arguments, time=call.time)


def _tool_output(update: Json) -> str:
    """A tool report's output: its raw output if that is text, else its content, else the raw one as JSON."""
    raw = update.get("rawOutput")
    if isinstance(raw, str):
        return raw
    text = text_of(update.get("content"))
    if text:
        return text
    return json.dumps(raw) if raw else ""
