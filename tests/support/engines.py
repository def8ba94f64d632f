"""Helpers for tests that use a container backend directly, without a rollout."""

import asyncio
import secrets
from contextlib import asynccontextmanager, suppress

from pytest_benchflow.core.backend import ImageSpec, ProviderSettings, SandboxSpec
from pytest_benchflow.sandbox.live import start_sandbox
from pytest_benchflow.sandbox.registry import get_provider
from pytest_benchflow.sandbox.sweep import hold_job
from tests.support.images import BASE_IMAGE


def unique():
    """A name for a job, container or label that no other test has."""
    return f"test-{secrets.token_hex(5)}"


def quiet(_):
    """A log that discards its output."""
    pass


def provider_with(name="docker", *, ca_bundle=None, image_cache=None, **options):
    """The backend of this name, with these `--bench-sandbox-option` keys."""
    return get_provider(name, ProviderSettings(options, ca_bundle, image_cache))


@asynccontextmanager
async def running(provider=None, image=BASE_IMAGE, **settings):
    """A sandbox of a job of its own, which must have left nothing behind at the end."""
    provider = provider or provider_with()
    job = unique()
    wanted = image if isinstance(image, ImageSpec) else ImageSpec("test", prebuilt=image)
    spec = SandboxSpec(
        "My Task", await provider.build(wanted, quiet), job, compose=wanted.compose, **settings
    )
    with hold_job(job):
        try:
            sandbox = await start_sandbox(provider, spec, quiet)
            try:
                yield sandbox
            finally:
                await sandbox.stop()
        finally:
            assert await provider.list(job) == []


async def output(sandbox, script):
    """The stripped stdout of a script, which must succeed."""
    result = await sandbox.exec(script, timeout_sec=120)
    assert result.exit_code == 0, result
    return result.stdout.strip()


async def start_long_command(sandbox):
    """The task of an `exec` that will not end by itself, once its command is known to be running."""
    started = asyncio.Event()
    command = asyncio.create_task(sandbox.exec("echo up; sleep 999", on_output=lambda _: started.set()))
    await until(lambda: started.is_set() or command.done())
    assert not command.done(), command.result()
    return command


async def until(condition):
    """Wait for a function, sync or async, to give something true."""
    async with asyncio.timeout(120):
        while True:
            value = condition()
            if asyncio.iscoroutine(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.1)


async def is_gone(provider, job):
    """Whether the backend holds nothing of the job."""
    return not await provider.list(job)


def write_files(folder, files):
    """Write texts or bytes under `folder`, by relative path, and return the folder."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


class Relay:
    """Forwards connections to a Unix socket. They can be cut without touching what is behind it."""

    def __init__(self, target):
        self._target = target
        self._writers = set()

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_unix_connection(self._target)
        self._writers |= {writer, far_writer}
        await asyncio.gather(_pipe(reader, far_writer), _pipe(far_reader, writer), return_exceptions=True)
        for each in (writer, far_writer):
            each.close()
            self._writers.discard(each)

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()


class PausingRelay:
    """Forwards requests to an engine's socket, and withholds its answer to the first that has `text`.

    `paused` is set once the engine has answered that request. The answer goes on when `resume` is set.
    """

    def __init__(self, target, text):
        self._target = target
        self._text = text.encode()
        self.paused = asyncio.Event()
        self.resume = asyncio.Event()

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_unix_connection(self._target)
        request_line = await reader.readline()
        far_writer.write(request_line)

        async def pass_on_answer():
            status_line = await far_reader.readline()
            if self._text in request_line and not self.paused.is_set():
                self.paused.set()
                await self.resume.wait()
            writer.write(status_line)
            await _pipe(far_reader, writer)

        await asyncio.gather(_pipe(reader, far_writer), pass_on_answer(), return_exceptions=True)
        writer.close()
        far_writer.close()


async def _pipe(reader, writer):
    try:
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    finally:
        with suppress(OSError):
            writer.write_eof()
