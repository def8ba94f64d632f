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
_CHUNKS = {"agent_message_chunk": "message", "agent_thought_chunk": "thought"}


@dataclass
class _PartialToolCall:
    name: str
    time: float = field(default_factory=time.time)
    title: str = ""
    arguments: Any = None
    output: str = ""
    #: Codex and Pi send a shell's output only in `_meta`.
    terminal: str = ""
    announced: bool = False


class Updates:
    def __init__(self, emit: Callable[..., None]) -> None:
        #: The agent marked the turn as failed, though it will end it as usual.
        self.broken = False
        self._emit = emit
        self._block: tuple[str, Any] = ("message", None)
        self._chunks: list[str] = []
        self._held = 0
        self._calls: dict[str, _PartialToolCall] = {}
        self._finished: set[str] = set()

    def begin(self) -> None:
        """What an agent says before it is asked, such as a banner, is not its answer."""
        self._block = ("notice", None)
        self._flush()
        self.broken = False

    def add(self, update: Json) -> None:
        kind = update["sessionUpdate"]
        if kind in _CHUNKS:
            self._add_chunk((_CHUNKS[kind], update.get("messageId")), text_of(update["content"]))
        elif kind in ("tool_call", "tool_call_update"):
            self._add_tool_report(str(update["toolCallId"]), update)
        elif kind == "plan":
            self._flush()
            self._emit("notice", text=f"Plan:\n{text_of(update['entries'])}")
        elif kind == "session_info_update":
            status = (update.get("_meta") or {}).get("codex", {}).get("threadStatus", {})
            self.broken |= status.get("type") == "systemError"

    def finish(self) -> None:
        for call_id in self._calls:
            self._announce(call_id)
        self._flush()

    def _add_chunk(self, block: tuple[str, Any], text: str) -> None:
        if block != self._block or self._held > MAX_HELD_CHARACTERS:
            self._flush()
        self._block = block
        self._chunks.append(text)
        self._held += len(text)

    def _flush(self) -> None:
        text = "".join(self._chunks)
        self._chunks, self._held = [], 0
        if text:
            self._emit(self._block[0], text=text)

    def _add_tool_report(self, call_id: str, update: Json) -> None:
        if update["sessionUpdate"] == "tool_call_update" and call_id in self._finished:
            return
        meta = update.get("_meta") or {}
        if call_id not in self._calls:
            self._flush()
            self._finished.discard(call_id)
            self._calls[call_id] = _PartialToolCall(
                str(update.get("name") or meta.get("tool_name") or update.get("kind") or "tool")
            )
        call = self._calls[call_id]
        call.title = update.get("title") or call.title
        call.arguments = update.get("rawInput") or call.arguments
        streamed = meta.get("terminal_output") or meta.get("terminal_output_delta") or {}
        call.terminal = (call.terminal + streamed.get("data", ""))[-MAX_HELD_CHARACTERS:]
        status, raw = update.get("status"), update.get("rawOutput")
        if call.announced or status in ("completed", "failed"):
            plain = raw if isinstance(raw, str) else text_of(update.get("content"))
            call.output = plain or (json.dumps(raw) if raw else call.output)
        # A pending call's arguments may still be arriving.
        if status in ("in_progress", "completed", "failed"):
            self._announce(call_id)
        if status in ("completed", "failed"):
            del self._calls[call_id]
            self._finished.add(call_id)
            self._emit(
                "tool_result", call_id=call_id, text=call.terminal or call.output, is_error=status == "failed"
            )

    def _announce(self, call_id: str) -> None:
        call = self._calls[call_id]
        if not call.announced:
            call.announced = True
            arguments = (
                call.arguments
                if isinstance(call.arguments, dict)
                else {"input": call.arguments or call.title}
            )
            self._emit("tool_call", call_id=call_id, name=call.name, arguments=arguments, time=call.time)
