"""JSON messages, one a line, over the standard streams of an agent's process."""

import json
import time
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pytest_benchflow.agents.leftovers import AgentState, end_agent
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.names import slug

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveProcess, LiveSandbox

MAX_MESSAGE_BYTES = 128 * 2**20
_LAST_OUTPUT_BYTES = 1000
_STDOUT = 1
_STDERR = 2
Json = dict[str, Any]


class JsonLineChannel:
    """Sends JSON objects to an agent's process, and receives those that it prints, one on each line.

    All its other output goes to the agent's log. The ACP SDK also uses this class as its transport.
    """

    def __init__(self, setup: AgentSetup, process: "LiveProcess") -> None:
        self.id = process.id
        self.last_activity = time.monotonic()
        self.exit_code: int | None = None
        #: Set where the sandbox, and not the agent, ended the stream.
        self.sandbox_error: BenchError | None = None
        #: Why there are no more messages, in words that follow the agent's name.
        self.end_reason = "closed its output"
        self._process = process
        self._logs = ExitStack()
        self._log = self._logs.enter_context(setup.journal.log(layout.AGENT_LOG, setup.role.name))
        self._message_log = self._logs.enter_context(
            setup.journal.log(f"{layout.AGENT_DIR}/{slug(setup.role.name)}.jsonl", None)
        )
        self._lines: deque[bytes] = deque()
        self._unfinished_line = bytearray()
        self._last_output = b""
        self._closed = False

    @property
    def last_output(self) -> str:
        """The end of what the agent wrote besides messages."""
        return self._last_output.decode("utf-8", "replace").strip()

    async def send(self, message: Json) -> None:
        """Send a message. If the agent has gone, this raises nothing: `receive` reports that."""
        try:
            await self._process.write(to_json(message))
        except OSError:
            pass
        except BenchError as error:
            self.sandbox_error = error

    async def receive(self) -> Json | None:
        """The next message, or None once there will be no more."""
        while self._lines or await self._read():
            if self._lines:
                message = self._parse(self._lines.popleft())
                if message is not None:
                    return message
        return None

    async def end(
        self, sandbox: "LiveSandbox", state: AgentState, helpers: Collection[int], n_background: int
    ) -> None:
        """End the process as `end_agent` does, and close its logs."""
        if not self._closed:
            self._closed = True
            with self._logs:
                await end_agent(
                    sandbox, self._process, state=state, helpers=helpers, n_background=n_background
                )

    async def close(self) -> None:
        """Do nothing. The ACP SDK calls this on its transport, and the driver has called `end` by then."""

    def log_output(self, data: bytes) -> None:
        """Write output that is not a message to the agent's log, and keep its end for error messages."""
        self._log(data)
        self._last_output = (self._last_output + data[-_LAST_OUTPUT_BYTES:])[-_LAST_OUTPUT_BYTES:]

    async def _read(self) -> bool:
        """Take in one chunk of the process's output. Returns False once there will be no more."""
        try:
            chunk = await self._process.read()
            if self._closed:
                return False
            if chunk is None and self._unfinished_line:
                chunk = (_STDOUT, b"\n")  # The last line may lack its newline.
            if chunk is None:
                code = await self._process.wait()
                self.exit_code = code
                self.end_reason = f"exited with code {code}"
                return False
        except BenchError as error:
            self.sandbox_error = error
            return False
        self.last_activity = time.monotonic()
        stream, data = chunk
        if stream == _STDERR:
            self.log_output(data)
            return True
        self._unfinished_line += data
        if b"\n" in data:
            *lines, rest = bytes(self._unfinished_line).split(b"\n")
            self._lines.extend(lines)
            self._unfinished_line = bytearray(rest)
        if len(self._unfinished_line) > MAX_MESSAGE_BYTES:
            self.end_reason = f"sent a message over the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
            self._unfinished_line.clear()
            return False
        return True

    def _parse(self, line: bytes) -> Json | None:
        """The message on a line, or None if it holds no JSON object. Either way the line is logged."""
        try:
            message = json.loads(line.decode("utf-8", "replace"))
        except (ValueError, RecursionError):
            message = None
        if isinstance(message, dict):
            self._message_log(line + b"\n")
            return message
        if line.strip():
            self.log_output(line + b"\n")
        return None
