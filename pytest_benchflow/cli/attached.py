"""Running one command in a sandbox as if it ran here: on this process's stdin, stdout and stderr."""

import asyncio
import os
import select
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import suppress

from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.live import LiveProcess, LiveSandbox

_STDIN = 0
_CHUNK_BYTES = 2**16


async def run_attached(sandbox: LiveSandbox, command: str) -> int:
    """Run a command in the sandbox's shell, and return its exit code. Bytes pass unchanged both ways."""
    process = await sandbox.spawn(command)
    # A daemon, since nothing can interrupt its read of a stdin that stays open.
    threading.Thread(target=_send_stdin, args=(process, asyncio.get_running_loop()), daemon=True).start()
    while chunk := await process.read():
        stream, data = chunk
        target = (sys.stdout if stream == 1 else sys.stderr).buffer
        target.write(data)
        target.flush()
    return await process.wait()


def _send_stdin(process: LiveProcess, loop: asyncio.AbstractEventLoop) -> None:
    with suppress(SandboxError, CancelledError, RuntimeError):  # The command or the loop has ended.
        while (data := _read_stdin()) and not process.has_exited:
            asyncio.run_coroutine_threadsafe(process.write(data), loop).result()
        if not process.has_exited:
            asyncio.run_coroutine_threadsafe(process.close_stdin(), loop).result()


def _read_stdin() -> bytes:
    """The next bytes of stdin, or none at its end or where it is closed."""
    if sys.stdin is None:  # Then its number may be another file's.
        return b""
    try:
        select.select([_STDIN], [], [])
        return os.read(_STDIN, _CHUNK_BYTES)
    except OSError:
        return b""
