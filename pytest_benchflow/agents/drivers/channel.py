"""JSON messages, one a line, over the standard streams of an agent's process."""

import json
import time
from collections import deque
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.names import slug

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveProcess

MAX_MESSAGE_BYTES = 128 * 2**20
Json = dict[str, Any]


class JsonLineChannel:
    """Also a transport for the ACP SDK. All that is not a message goes to the agent's log."""

    def __init__(self, setup: AgentSetup, process: "LiveProcess") -> None:
        self.id = process.id
        self.last_activity = time.monotonic()
        self.exit_code: int | None = None
        #: Set where the sandbox, and not the agent, ended the stream.
        self.lost: BenchError | None = None
        self.ending = "closed its output"
        self._process = process
        self._logs = ExitStack()
        self._log = self._logs.enter_context(setup.journal.log(layout.AGENT_LOG, setup.role.name))
        self._wire = self._logs.enter_context(
            setup.journal.log(f"{layout.AGENT_DIR}/{slug(setup.role.name)}.jsonl", None)
        )
        self._lines: deque[bytes] = deque()
        self._partial = bytearray()
        self._complaints = b""
        self._closed = False

    @property
    def complaints(self) -> str:
        """The end of what the agent wrote besides messages."""
        return self._complaints.decode("utf-8", "replace").strip()

    async def send(self, message: Json) -> None:
        """Writing to an agent that has gone is not an error here: `receive` tells how it went."""
        try:
            await self._process.write(to_json(message))
        except OSError:
            pass
        except BenchError as error:
            self.lost = error

    async def receive(self) -> Json | None:
        """The next message, or None once there will be no more."""
        while self._lines or await self._read():
            if self._lines and (message := self._parse(self._lines.popleft())) is not None:
                return message
        return None

    async def close(self) -> None:
        """End the process and its foreground commands."""
        if not self._closed:
            self._closed = True
            with self._logs:
                self._process.abandon()
                await self._process.kill()

    def complain(self, data: bytes) -> None:
        self._log(data)
        self._complaints = (self._complaints + data[-1000:])[-1000:]

    async def _read(self) -> bool:
        try:
            chunk = await self._process.read()
            if chunk is None and self._partial:
                chunk = (1, b"\n")
            if chunk is None:
                code = await self._process.wait()
                self.exit_code, self.ending = None if self._closed else code, f"exited with code {code}"
                return False
        except BenchError as error:
            self.lost = error
            return False
        self.last_activity = time.monotonic()
        stream, data = chunk
        if stream == 2:
            self.complain(data)
            return True
        self._partial += data
        if b"\n" in data:
            *lines, rest = bytes(self._partial).split(b"\n")
            self._lines.extend(lines)
            self._partial = bytearray(rest)
        if len(self._partial) > MAX_MESSAGE_BYTES:
            self.ending = f"sent a message over the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
            self._partial.clear()
            return False
        return True

    def _parse(self, line: bytes) -> Json | None:
        try:
            message = json.loads(line.decode("utf-8", "replace"))
        except (ValueError, RecursionError):
            message = None
        if isinstance(message, dict):
            self._wire(line + b"\n")
            return message
        if line.strip():
            self.complain(line + b"\n")
        return None
