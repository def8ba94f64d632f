"""Running commands in a live sandbox, collecting their output, and listing and killing its processes."""

import asyncio
import re
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pytest_benchflow.core.backend import OutputSink
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.records import ExecResult, ProcessInfo
from pytest_benchflow.sandbox.shim.channel import ERRORS, OUTPUT, Channel, Stream
from pytest_benchflow.sandbox.shim.connection import ConnectedShim

#: Of each stream, `exec` keeps this much from the start, and as much from the end.
KEPT_BYTES = 1 << 20

#: A NUL would end an argument. Of the lone surrogates, only those that stand for a byte can be encoded.
_NOT_IN_A_COMMAND = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")

#: The shim describes each process in this many words.
_WORDS_PER_PROCESS = 8
#: How it gives each of a process's pipes, sockets and terminals.
_DESCRIPTOR = re.compile(r"(\d+)=(\S+)")
#: A listening socket's line in /proc/net/tcp, with its port in hex and its inode.
_LISTENER = re.compile(rb"^ *\d+: \w+:([0-9A-F]{4}) \S+ 0A(?: +\S+){5} +(\d+)", re.MULTILINE)
#: `struct watched` in shim.h.
_WATCHED = struct.Struct("<11q")


@dataclass(frozen=True)
class Writes:
    """The writes of one file while a watched command ran."""

    #: How often it was written and closed, or moved into place. It is 0 where its folder cannot be watched.
    count: int
    #: Whether the last one may be the doing of a detached process.
    last_is_in_doubt: bool
    #: Whether it was written again while a child of the command was seen to run.
    rewritten_beside_child: bool
    #: Whether it was removed or moved away, or another file was moved over it.
    replaced: bool


@dataclass(frozen=True)
class Watched:
    """What happened around a watched command. The times are the sandbox's, as in an `Entry`."""

    started_ns: int
    #: When the command had ended, and what it left had been killed.
    ended_ns: int
    #: Whether there was anything to kill.
    outlived: bool
    #: By the file's name.
    writes: dict[str, Writes]


@dataclass
class Watch:
    """A request that nothing outlive a command, and that the writes of two files in a folder be counted."""

    folder: str
    names: tuple[str, str]
    #: How long the readers of the command's pipes, as in `> >(tee log)`, get to finish after it has ended.
    grace_sec: float = 0
    #: Set once the command has ended. It stays None if the command's supervisor was killed.
    found: Watched | None = None


class LiveProcess:
    """A command that is running in a live sandbox, as `LiveSandbox.spawn` returns it.

    As with a pipe, the command blocks once a megabyte of its output lies unread.
    """

    def __init__(self, channel: Channel, stream: Stream) -> None:
        #: The `origin` of every process that the command starts.
        self.id = stream.id
        self._channel = channel
        self._stream = stream

    @property
    def has_exited(self) -> bool:
        """Whether the command is known to have ended, or was abandoned."""
        return self._stream.code is not None

    async def write(self, data: bytes) -> None:
        """Send bytes to the command's stdin. They are thrown away if the command has ended."""
        await self._stream.write(data)

    async def close_stdin(self) -> None:
        """Close the command's stdin."""
        await self._stream.close_stdin()

    async def read(self) -> tuple[int, bytes] | None:
        """Return the next chunk of output as `(1, stdout)` or `(2, stderr)`.

        It returns None once the command has exited, even if a daemon still holds its pipes.
        """
        return await self._stream.read()

    async def wait(self) -> int:
        """Wait for the command to exit, and return its exit code. A signal gives 128 plus its number."""
        code = await self._stream.wait()
        if code < 0:
            raise SandboxError(
                f"The sandbox {self._channel.name} could not start a command: it is out of processes, "
                f"files or memory (Linux's error {-code}).",
                kind="sandbox-full",
                retryable=False,
            )
        return code

    async def kill(self, background: bool = False) -> None:
        """Kill the command and its descendants, and wait until they are gone.

        With `background`, the processes that it detached are killed too.
        """
        await confirm_kill(self._channel, "kill-job", self.id, background)

    def abandon(self) -> None:
        """Let the command run on, with its stdin closed and its output thrown away."""
        self._stream.drop()

    def discard_output(self) -> None:
        """Let the command run on, with its stdin still open and its output thrown away."""

        async def read_to_end() -> None:
            with suppress(SandboxError):
                while await self.read():
                    pass

        self._channel.run(read_to_end())


async def confirm_kill(channel: Channel, operation: str, *arguments: str | int) -> None:
    """Send the shim a request to kill processes, and raise `SandboxError` if they survive it."""
    code, _, _ = await channel.ask(operation, *arguments)
    if code:
        raise SandboxError(
            f"Processes in the sandbox {channel.name} were still alive 30 s after being killed."
        )


def refusal_of(command: str | Sequence[str]) -> ExecResult | None:
    """The failed result of a command that no program can be given, or None for any other.

    A model can write such a command. To raise for it would turn the model's failure into a fault.
    """
    words = [command] if isinstance(command, str) else command
    if not any(_NOT_IN_A_COMMAND.search(str(word)) for word in words):
        return None
    return ExecResult(2, "", "The command holds a NUL character, or text that is not Unicode. Remove it.\n")


class CappedOutput:
    """A buffer for one output stream, which keeps `KEPT_BYTES` of its start and as much of its end."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._dropped = 0

    def add(self, chunk: bytes) -> None:
        self._data += chunk
        if len(self._data) > 3 * KEPT_BYTES:
            self._trim()

    def _trim(self) -> None:
        self._dropped += max(0, len(self._data) - 2 * KEPT_BYTES)
        del self._data[KEPT_BYTES:-KEPT_BYTES]

    def __str__(self) -> str:
        self._trim()
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        return (self._data[:KEPT_BYTES] + gap + self._data[KEPT_BYTES:]).decode(errors="replace")


async def run_to_end(
    process: LiveProcess, stdin: bytes, timeout_sec: float | None, on_output: OutputSink | None
) -> ExecResult:
    """Feed a command its stdin, collect its output and wait for it to exit.

    A timeout, a cancellation or an error kills everything that the command started.
    """
    output = {OUTPUT: CappedOutput(), ERRORS: CappedOutput()}
    start = time.monotonic()

    async def feed() -> None:
        with suppress(SandboxError):  # `collect` meets the same error, and raises it.
            await process.write(stdin)
            await process.close_stdin()

    async def collect() -> None:
        while chunk := await process.read():
            source, data = chunk
            output[source].add(data)
            if on_output:
                on_output(data)

    feeder = asyncio.create_task(feed())
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_sec) as limit:
                await collect()
        if limit.expired():
            await process.kill(background=True)
            await collect()
        code = await process.wait()
        return ExecResult(
            code, str(output[OUTPUT]), str(output[ERRORS]), limit.expired(), time.monotonic() - start
        )
    except BaseException:
        with suppress(Exception):
            await process.kill(background=True)
            await collect()
        raise
    finally:
        feeder.cancel()
        process.abandon()


async def end_watch(process: LiveProcess, watch: Watch) -> None:
    """Set what the watch of an ended command found, and make sure that all which it left is gone."""
    if len(process._stream.watched) != _WATCHED.size:
        return
    started_ns, ended_ns, outlived, *files = _WATCHED.unpack(process._stream.watched)
    writes = {
        name: Writes(count, *map(bool, flags))
        for name, (count, *flags) in zip(watch.names, (files[:4], files[4:]), strict=True)
    }
    watch.found = Watched(started_ns, ended_ns, bool(outlived), writes)
    if outlived:
        await process.kill(background=True)


async def list_processes(shim: ConnectedShim) -> list[ProcessInfo]:
    """Return every living process in the sandbox, except the shim and those that work for it."""
    streams = shim.channel.streams.items()
    file_operations = {id for id, stream in streams if stream.operation not in ("spawn", "watch")}
    _, words, listeners = await shim.channel.ask("processes")
    ports = {f"socket:[{inode.decode()}]": int(port, 16) for port, inode in _LISTENER.findall(listeners)}
    try:
        rows = [
            _read_row(words[start : start + _WORDS_PER_PROCESS], ports)
            for start in range(0, len(words), _WORDS_PER_PROCESS)
        ]
    except ValueError:
        raise SandboxError(
            f"The sandbox {shim.channel.name} sent a process table that is not the shim's."
        ) from None
    parents = {process.pid: process.parent for process, _ in rows}
    origins = {process.pid: process.origin for process, _ in rows if process.origin}

    def origin(pid: int) -> int | None:
        """The origin of the nearest ancestor that has one. It is remembered for those on the way."""
        trail: set[int] = set()
        while pid in parents and pid not in origins and pid not in trail:
            trail.add(pid)
            pid = parents[pid]
        origins.update(dict.fromkeys(trail, origins.get(pid, 0)))
        return origins.get(pid) or None

    return [
        replace(process, origin=origin(process.pid))
        for process, supervises in rows
        if process.pid != shim.pid and not supervises and process.origin not in file_operations
    ]


def _read_row(words: list[str], ports: dict[str, int]) -> tuple[ProcessInfo, bool]:
    """Parse one process, and say whether it is only the shim's supervisor of a command.

    Its `origin` is 0 unless it is the top process of a request to the shim. `ports` is keyed by socket.
    """
    pid, parent, uid, started, packed_origin = map(int, words[:5])
    name, arguments, descriptors = words[5:]
    # processes.c sends the request's id doubled, plus one for a supervisor.
    origin, supervisor_bit = divmod(packed_origin, 2)
    argv = tuple(arguments.rstrip("\x1f").split("\x1f")) if arguments else ()
    streams = tuple((int(fd), target) for fd, target in _DESCRIPTOR.findall(descriptors))
    listening = tuple(sorted({ports[target] for _, target in streams if target in ports}))
    name = name.removesuffix("\n")
    process = ProcessInfo(pid, parent, uid, name, argv, started, listening, origin, streams)
    return process, supervisor_bit == 1
