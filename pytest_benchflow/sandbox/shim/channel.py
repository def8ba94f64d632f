"""The host's end of the shim's stdin and stdout, over which many streams travel in frames.

Each stream may have only a window of unread bytes in flight, so that one cannot hold up the others. No byte
that comes from the sandbox is trusted.
"""

import asyncio
import itertools
import struct
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress

from pytest_benchflow.core.backend import Process
from pytest_benchflow.core.errors import ConfigError, SandboxError

#: The kinds of frame, as shim.h numbers them. OUTPUT is 1 and ERRORS is 2, like stdout and stderr.
REQUEST, OUTPUT, ERRORS, EXIT, CREDIT, INPUT, INPUT_END, DROP, CONNECT, WATCHED = range(10)
#: How many bytes a stream may send before the other end gives it more credit.
WINDOW = 1 << 20
#: The largest payload of a frame of data.
CHUNK = 1 << 16
#: What a frame of output costs beyond its size, so that tiny frames cannot fill memory either.
FRAME_COST = 128
MAX_REQUEST = 4 << 20
#: The most unread output of one stream. It is above the window because the shim sends two things without
#: waiting for credit: what a command's pipes held when it exited, and the process table.
MAX_BUFFERED = 64 << 20
MAX_CONNECTIONS = 1024
#: The time limit on requests that the shim answers without forking. A kill may take it 30 s.
ANSWER_SEC = 120

#: A frame's stream id, kind and payload size.
_HEADER = struct.Struct("<III")
_NUMBER = struct.Struct("<i")
_KILLED_EXIT_CODE = 137
_STDERR_TAIL_BYTES = 2000
#: The host numbers its requests below this, and the shim numbers its connections from it on.
_FIRST_CONNECTION_ID = 1 << 31
_request_counter = itertools.count()


def encode(word: object) -> bytes:
    """Encode one word of a request. A boolean becomes 0 or 1."""
    if isinstance(word, bool):
        word = int(word)
    return str(word).encode("utf-8", "surrogateescape")


def decode(word: bytes | bytearray) -> str:
    """Decode a word from the shim, so that `encode` gives the same bytes back."""
    return word.decode("utf-8", "surrogateescape")


class Stream:
    """One request to the shim, or one relayed connection, with the methods of a `Process`.

    A negative exit code is minus the number of a Linux error.
    """

    def __init__(self, channel: "Channel", id: int, operation: str) -> None:
        self.id = id
        self.operation = operation
        self.code: int | None = None
        #: What the supervisor of a watched command found. It comes just before the exit code.
        self.watched = b""
        self._channel = channel
        self._chunks: deque[tuple[int, bytes]] = deque()
        #: The cost of the output that has not been read yet.
        self._buffered = 0
        #: The cost of the output that was read since the shim was last given credit.
        self._consumed = 0
        #: How many bytes of input may still be sent.
        self._credit = WINDOW
        self._changed = asyncio.Event()

    async def write(self, data: bytes) -> None:
        """Send input, waiting for credit as needed. What comes after the stream's end is thrown away."""
        rest = memoryview(data)
        while rest:
            await self._wait_until(lambda: self._credit > 0 or not self._is_open)
            if not self._is_open:
                return
            size = min(len(rest), self._credit, CHUNK)
            self._credit -= size
            self._channel.send(self.id, INPUT, rest[:size])
            rest = rest[size:]

    async def close_stdin(self) -> None:
        self._channel.send(self.id, INPUT_END)

    async def read(self) -> tuple[int, bytes] | None:
        await self._wait_until(lambda: bool(self._chunks) or self.code is not None)
        if not self._chunks:
            return None
        chunk = self._chunks.popleft()
        cost = len(chunk[1]) + FRAME_COST
        self._buffered -= cost
        self._consumed += cost
        if self._consumed >= WINDOW // 4:
            self._channel.send(self.id, CREDIT, _NUMBER.pack(self._consumed))
            self._consumed = 0
        return chunk

    async def wait(self) -> int:
        await self._wait_until(lambda: self.code is not None)
        assert self.code is not None
        return self.code

    def drop(self) -> None:
        """Stop receiving from the stream. A command runs on, and any other request or connection ends."""
        if self._channel.streams.pop(self.id, None):
            self._channel.send(self.id, DROP)
            if self.code is None:
                self.code = _KILLED_EXIT_CODE
            self._changed.set()

    @property
    def _is_open(self) -> bool:
        return self.id in self._channel.streams

    async def _wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self._channel.check()
            self._changed.clear()
            await self._changed.wait()

    def _receive(self, kind: int, payload: bytes) -> None:
        """Take one frame from the shim, and raise `ValueError` if the shim could not have sent it."""
        if kind in (OUTPUT, ERRORS):
            self._chunks.append((kind, payload))
            self._buffered += len(payload) + FRAME_COST
        elif kind == CREDIT:
            self._credit = min(WINDOW, self._credit + _NUMBER.unpack(payload)[0])
        elif kind == WATCHED:
            self.watched = payload
        elif kind == EXIT:
            self.code = _NUMBER.unpack(payload)[0]
            # A connection whose other end has finished sending can still be written to, so it stays.
            if self.id < _FIRST_CONNECTION_ID:
                del self._channel.streams[self.id]
        if kind not in (OUTPUT, ERRORS, CREDIT, WATCHED, EXIT) or self._buffered > MAX_BUFFERED:
            raise ValueError
        self._changed.set()


class Channel:
    """The connection to one shim, which carries all of its streams. `name` is the sandbox's, for errors."""

    def __init__(self, process: Process, name: str) -> None:
        self.name = name
        self.streams: dict[int, Stream] = {}
        #: For the id of each "listen" request, the function that is given its connections.
        self.listeners: dict[int, Callable[[Stream], None]] = {}
        self._process = process
        self._loss_reason: str | None = None
        self._outgoing: list[bytes | memoryview] = []
        self._frames_queued = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self.run(self._read_frames())
        self.run(self._write_frames())

    def run(self, work: Coroutine[None, None, None]) -> None:
        """Run `work` in the background, and cancel it if the channel fails."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def check(self) -> None:
        """Raise `SandboxError` if the channel has failed."""
        if self._loss_reason is not None:
            raise SandboxError(f"The sandbox {self.name} {self._loss_reason}")

    def send(self, id: int, kind: int, payload: bytes | memoryview = b"") -> None:
        """Queue a whole frame, so that no cancellation can leave half of one in the pipe."""
        if self._loss_reason is None:
            self._outgoing += (_HEADER.pack(id, kind, len(payload)), payload)
            self._frames_queued.set()

    def open(self, operation: str, *words: object) -> Stream:
        """Send the shim a request, and return the stream on which it is answered."""
        self.check()
        request = b"".join(encode(word) + b"\0" for word in (operation, *words))
        if request.count(0) != len(words) + 1:
            raise ConfigError("A command, path or variable for the sandbox holds a NUL character. Remove it.")
        if len(request) > MAX_REQUEST:
            raise ConfigError(
                "A command and its variables are over the limit of 4 MiB. Pass the bulk in a file."
            )
        request_id = next(_request_counter) % (_FIRST_CONNECTION_ID - 1) + 1
        stream = Stream(self, request_id, operation)
        self.streams[stream.id] = stream
        self.send(stream.id, REQUEST, request)
        return stream

    async def ask(self, operation: str, *words: object) -> tuple[int, list[str], bytes]:
        """Send a request that the shim answers without forking, and return its `answer`."""
        return await self.answer(self.open(operation, *words))

    async def answer(self, stream: Stream) -> tuple[int, list[str], bytes]:
        """Wait for a request's end, and return its code, the words of its output and its stderr.

        An answer that is too slow or too long fails the channel.
        """
        output = {OUTPUT: bytearray(), ERRORS: bytearray()}
        try:
            async with asyncio.timeout(ANSWER_SEC):
                while chunk := await stream.read():
                    source, data = chunk
                    output[source] += data
                    if len(output[source]) > MAX_BUFFERED:
                        self.fail("sent an answer without end.")
                        break
        except TimeoutError:
            self.fail(f"did not answer for {ANSWER_SEC} s. Check the machine's load.")
        return await stream.wait(), decode(output[OUTPUT]).split("\0")[:-1], bytes(output[ERRORS])

    def fail(self, reason: str) -> None:
        """Close the channel. Whatever uses it from now on gets a `SandboxError` that ends in `reason`."""
        if self._loss_reason is None:
            self._loss_reason = reason
            self._outgoing.clear()
            for stream in self.streams.values():
                stream._changed.set()
            for task in self._tasks:
                task.cancel()

    async def _write_frames(self) -> None:
        with suppress(OSError, SandboxError):
            while True:
                await self._frames_queued.wait()
                self._frames_queued.clear()
                data = b"".join(self._outgoing)
                self._outgoing = []
                await self._process.write(data)
        # Give the reader time to report the loss first, since it has the shim's stderr to explain it with.
        await asyncio.sleep(2)
        self.fail("was lost: it takes no more input.")

    async def _read_frames(self) -> None:
        pending = bytearray()
        stderr_tail = b""
        try:
            while chunk := await self._process.read():
                source, data = chunk
                if source == ERRORS:
                    stderr_tail = (stderr_tail + data)[-_STDERR_TAIL_BYTES:]
                else:
                    pending += data
                    self._dispatch_frames(pending)
            cause = stderr_tail.decode(errors="replace").strip() or "it was killed, or ran out of memory"
        except (ValueError, struct.error):
            cause = "it sent bytes that are not the shim's"
        except Exception as error:  # A backend's transport may raise anything.
            cause = str(error) or type(error).__name__
        self.fail(f"was lost: {cause.rstrip('.')}.")

    def _dispatch_frames(self, pending: bytearray) -> None:
        """Remove each whole frame from the start of `pending`, and pass it to its stream."""
        while len(pending) >= _HEADER.size:
            id, kind, size = _HEADER.unpack_from(pending)
            if size > CHUNK:
                raise ValueError
            end = _HEADER.size + size
            if len(pending) < end:
                return
            payload = bytes(pending[_HEADER.size : end])
            del pending[:end]
            if kind == CONNECT:
                self._accept_connection(id, _NUMBER.unpack(payload)[0])
            elif stream := self.streams.get(id):
                stream._receive(kind, payload)

    def _accept_connection(self, id: int, listener: int) -> None:
        if id < _FIRST_CONNECTION_ID or id in self.streams:
            raise ValueError
        stream = self.streams[id] = Stream(self, id, "connection")
        if listener in self.listeners and len(self.streams) <= MAX_CONNECTIONS:
            self.listeners[listener](stream)
        else:
            stream.drop()
