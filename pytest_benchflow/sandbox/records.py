"""The records that a live sandbox's methods return, and the errors of its file operations."""

import stat
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_benchflow.core.errors import SandboxError

#: Linux's number for "File too large".
_EFBIG = 27


class SandboxFileError(SandboxError):
    """An error raised when a file operation fails in a sandbox that is still up.

    `errno` is Linux's number for the cause.
    """

    kind = "sandbox-file"
    retryable = False

    def __init__(self, message: str, errno: int) -> None:
        super().__init__(message)
        self.errno = errno


class TooLargeError(SandboxFileError):
    """An error raised when a file or a tree in the sandbox is over the caller's limit."""

    def __init__(self, message: str) -> None:
        super().__init__(message, _EFBIG)


@dataclass(frozen=True)
class ExecResult:
    """The exit code and output of a command that has ended.

    Of a long output, the start and the end are kept. A signal gives an exit code of 128 plus its number.
    """

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False
    elapsed_sec: float = field(default=0.0, compare=False)

    @property
    def return_code(self) -> int:
        """Another name for `exit_code`."""
        return self.exit_code


@dataclass(frozen=True)
class User:
    """A user account in a sandbox. `groups` holds the ids of its supplementary groups."""

    name: str
    uid: int
    gid: int
    home: str
    groups: tuple[int, ...] = ()


@dataclass(frozen=True)
class ProcessInfo:
    """One living process in a sandbox, as `LiveSandbox.processes` lists it."""

    pid: int
    parent: int
    uid: int
    name: str
    argv: tuple[str, ...]
    #: When it started, in clock ticks since boot. This tells it from a later process with the same `pid`.
    started: int
    #: The TCP ports that it listens on.
    ports: tuple[int, ...]
    #: The `LiveProcess.id` that it descends from, however it detached. None where that is unknown.
    origin: int | None
    #: Its pipes, sockets and terminals: each descriptor's number, and a name such as `pipe:[4711]`.
    streams: tuple[tuple[int, str], ...] = field(default=(), compare=False, repr=False)


class Entry(NamedTuple):
    """The status of one file, folder or link, as `LiveSandbox.scan` reports it.

    Nothing in a sandbox can set `ctime_ns` back, so it shows a change that `mtime_ns` may hide.
    """

    mode: int
    uid: int
    gid: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    #: A link's target.
    link: str | None = None
    #: A regular file's SHA-256 in hex, where it was asked for.
    digest: str | None = None

    @property
    def is_link(self) -> bool:
        """Whether it is a symbolic link."""
        return stat.S_ISLNK(self.mode)

    @property
    def is_dir(self) -> bool:
        """Whether it is a folder."""
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        """Whether it is a regular file."""
        return stat.S_ISREG(self.mode)
