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
#: How long a command gets to end after each signal.
_STOP_WAIT_SEC = 5
#: Left out of a command's environment: it names its engine and platform itself, and builds into that engine.
_IGNORED_VARIABLES = (
    "BUILDX_BUILDER",
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "DOCKER_TLS",
    "DOCKER_TLS_VERIFY",
    "DOCKER_DEFAULT_PLATFORM",
)

#: The words that start Compose, once they have been found.
_compose_program: list[str] = []


@dataclass(frozen=True)
class CommandOutcome:
    """The result of a command: its exit code, the last lines of its output, and its stdout if kept."""

    #: None after a timeout.
    code: int | None
    tail: str
    stdout: bytes


def command_env() -> dict[str, str]:
    """Our environment, without the variables that would redirect `docker` or configure Compose."""
    return {
        k: v for k, v in os.environ.items() if k not in _IGNORED_VARIABLES and not k.startswith("COMPOSE_")
    }


async def run(
    argv: Sequence[str],
    log: OutputSink | None = None,
    *,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout_sec: float | None = None,
) -> CommandOutcome:
    """Run a command until it ends or times out. It is stopped if the caller is cancelled.

    With a `log`, all output goes there. Without one, stdout is returned, and the tail is of stderr alone.
    """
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

    def record_output(data: bytes) -> None:
        tail.extend(data)
        del tail[:-TAIL_BYTES]
        if log:
            log(data)

    async def pump(reader: asyncio.StreamReader, sink: OutputSink) -> None:
        while data := await reader.read(2**16):
            sink(data)

    code = None
    on_stdout = record_output if log else stdout.extend
    try:
        guard = _interrupt_if_we_die(process.pid) if log else nullcontext()
        with suppress(TimeoutError), guard:
            async with asyncio.timeout(timeout_sec):
                process.stdin.write(stdin)
                process.stdin.close()
                await asyncio.gather(pump(process.stdout, on_stdout), pump(process.stderr, record_output))
                code = await process.wait()
    finally:
        if code is None:
            await uncancellable(_stop_process_group(process))
    lines = tail.decode(errors="replace").rstrip().splitlines()[-TAIL_LINES:]
    return CommandOutcome(code, "\n".join(lines), bytes(stdout))


@contextmanager
def _interrupt_if_we_die(group: int) -> Iterator[None]:
    """Interrupt the process group if this process is killed meanwhile.

    A build that prints nothing would otherwise go on without a limit. The guard is a shell that waits for the
    end of its input, which comes when we die.
    """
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


async def _stop_process_group(process: asyncio.subprocess.Process) -> None:
    """Stop a command, with SIGINT first: on that signal a client tells its builder to stop the build."""
    for stop_signal in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, TimeoutError):
            os.killpg(process.pid, stop_signal)
            await asyncio.wait_for(process.wait(), _STOP_WAIT_SEC)


async def compose_command(docker: Sequence[str] = ("docker",)) -> list[str]:
    """The command that runs Compose 2 or later against the engine that `docker` reaches.

    Compose may be a plugin or a program of its own.
    """
    if not _compose_program:
        for command in (["docker", "compose"], ["docker-compose"]):
            if shutil.which(command[0]):
                outcome = await run([*command, "version", "--short"])
                if outcome.code == 0 and not outcome.stdout.startswith(b"1."):
                    _compose_program[:] = command
                    break
        else:
            raise UnsupportedError(
                "This task has a compose file. Install Docker Compose 2 or later to run it."
            )
    return [_compose_program[0], *docker[1:], *_compose_program[1:]]
