"""Running a program on the host as a `Process`, for backends that reach their sandbox through one."""

import asyncio
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

_CHUNK = 1 << 18


class HostProcess:
    """A program running on the host, with the methods of a `Process`.

    It needs no task, thread or transport, so it costs little, and can outlive the event loop without a
    warning.
    """

    def __init__(self, popen: "subprocess.Popen[bytes]") -> None:
        assert popen.stdin and popen.stdout and popen.stderr
        self.pid = popen.pid
        self._popen = popen
        self._stdin = popen.stdin
        self._outputs = {1: popen.stdout, 2: popen.stderr}
        self._waiters: dict[IO[bytes], set[asyncio.Future[None]]] = {}
        for pipe in (self._stdin, *self._outputs.values()):
            os.set_blocking(pipe.fileno(), False)

    async def write(self, data: bytes) -> None:
        """Send bytes to the program's stdin. Nothing is sent once `close_stdin` has been called."""
        rest = memoryview(data)
        while rest and not self._stdin.closed:
            try:
                rest = rest[os.write(self._stdin.fileno(), rest) :]
            except BlockingIOError:
                await self._wait_until_ready([self._stdin])

    async def close_stdin(self) -> None:
        """Close the program's stdin."""
        self._close(self._stdin)

    async def read(self) -> tuple[int, bytes] | None:
        """Return the next chunk of output as `(1, stdout)` or `(2, stderr)`, or None at the end."""
        while self._outputs:
            await self._wait_until_ready(list(self._outputs.values()))
            for number, pipe in list(self._outputs.items()):
                with suppress(BlockingIOError):
                    if data := os.read(pipe.fileno(), _CHUNK):
                        return number, data
                    self._close(self._outputs.pop(number))
        return None

    async def wait(self) -> int:
        """Wait for the program to exit, and return its exit code. A signal gives minus its number."""
        pause = 0.001
        while (code := self._popen.poll()) is None:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.1)
        return code

    def close(self) -> None:
        """Close our end of every pipe. The program is not killed."""
        self._close(self._stdin)
        while self._outputs:
            self._close(self._outputs.popitem()[1])

    def _close(self, pipe: IO[bytes]) -> None:
        self._unwatch(pipe)
        pipe.close()

    def _unwatch(self, pipe: IO[bytes]) -> None:
        """Take a pipe off the event loop, and wake whatever waits for it."""
        for waiter in self._waiters.pop(pipe, ()):
            loop = waiter.get_loop()
            if pipe is self._stdin:
                loop.remove_writer(pipe.fileno())
            else:
                loop.remove_reader(pipe.fileno())
            if not waiter.done():
                waiter.set_result(None)

    async def _wait_until_ready(self, pipes: list[IO[bytes]]) -> None:
        """Wait until one of `pipes` can be used without blocking, or is closed."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        for pipe in pipes:
            self._waiters.setdefault(pipe, set()).add(waiter)
            if pipe is self._stdin:
                loop.add_writer(pipe.fileno(), self._unwatch, pipe)
            else:
                loop.add_reader(pipe.fileno(), self._unwatch, pipe)
        try:
            await waiter
        finally:
            for pipe in pipes:
                if self._waiters.get(pipe) == {waiter}:
                    self._unwatch(pipe)
                self._waiters.get(pipe, set()).discard(waiter)


def start_subprocess(argv: Sequence[str], env: dict[str, str] | None = None) -> HostProcess:
    """Start a program on the host, with pipes for its three streams, and return it as a `Process`.

    It runs in a session of its own, so that Ctrl-C reaches only this process, which decides when the program
    ends.
    """
    pipe = subprocess.PIPE
    return HostProcess(
        subprocess.Popen(
            argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
    )
