"""Running the `docker` and `podman` commands."""

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from pytest_benchflow.core.backend import OutputSink
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.sandbox.docker.engine import uncancellable

TAIL_BYTES = 8192
TAIL_LINES = 30
#: Every command names its engine and platform itself, and builds into that engine.
_OVERRULED = (
    "BUILDX_BUILDER",
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "DOCKER_TLS",
    "DOCKER_TLS_VERIFY",
    "DOCKER_DEFAULT_PLATFORM",
)

_compose: list[str] = []


@dataclass(frozen=True)
class Ended:
    #: None after a timeout.
    code: int | None
    tail: str
    stdout: bytes


def command_env() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k not in _OVERRULED and not k.startswith("COMPOSE_")}


async def run(
    argv: Sequence[str],
    log: OutputSink | None = None,
    *,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout_sec: float | None = None,
) -> Ended:
    """Run to the end. With no `log`, stdout is returned, and the tail is of stderr alone."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env or command_env(), start_new_session=True
        )
    except (FileNotFoundError, PermissionError):
        raise UnsupportedError(
            f"The `{argv[0]}` command is not on PATH. Install it, or pass --sandbox local."
        ) from None
    assert process.stdin and process.stdout and process.stderr
    tail, stdout = bytearray(), bytearray()

    def show(data: bytes) -> None:
        tail.extend(data)
        del tail[:-TAIL_BYTES]
        if log:
            log(data)

    async def pump(reader: asyncio.StreamReader, sink: OutputSink) -> None:
        while data := await reader.read(2**16):
            sink(data)

    code = None
    try:
        with suppress(TimeoutError), _ending_with_us(process.pid) if log else nullcontext():
            async with asyncio.timeout(timeout_sec):
                process.stdin.write(stdin)
                process.stdin.close()
                await asyncio.gather(
                    pump(process.stdout, show if log else stdout.extend), pump(process.stderr, show)
                )
                code = await process.wait()
    finally:
        if code is None:
            await uncancellable(_end(process))
    lines = tail.decode(errors="replace").rstrip().splitlines()[-TAIL_LINES:]
    return Ended(code, "\n".join(lines), bytes(stdout))


@contextmanager
def _ending_with_us(group: int) -> Iterator[None]:
    """If we are killed, a silent build would go on without a limit. The end of its input wakes this guard."""
    guard = subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || kill -s INT -- "-$0"', str(group)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        guard.kill()
        guard.communicate()


async def _end(process: asyncio.subprocess.Process) -> None:
    """Interrupt first: that is when a client tells its builder to stop the running step."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, TimeoutError):
            os.killpg(process.pid, number)
            await asyncio.wait_for(process.wait(), 5)


async def compose_command(docker: Sequence[str] = ("docker",)) -> list[str]:
    """Compose 2 or later, as a plugin or a program of its own, for the engine that `docker` reaches."""
    if not _compose:
        for command in (["docker", "compose"], ["docker-compose"]):
            if shutil.which(command[0]):
                ended = await run([*command, "version", "--short"])
                if ended.code == 0 and not ended.stdout.startswith(b"1."):
                    _compose[:] = command
                    break
        else:
            raise UnsupportedError(
                "This task has a compose file. Install Docker Compose 2 or later to run it."
            )
    return [_compose[0], *docker[1:], *_compose[1:]]
