"""A hosted sandbox that runs a Docker engine, and the socket on this machine that leads to it."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import cast

from pytest_benchflow.core.backend import ProviderSettings, SandboxSpec
from pytest_benchflow.core.errors import ConfigError, SandboxError
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.cloud.sandbox import ENGINE_START_SEC, CloudSandbox
from pytest_benchflow.sandbox.docker.endpoint import EngineEndpoint
from pytest_benchflow.sandbox.docker.provider import DockerProvider
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.relay import splice

_SOCKET = "unix:///var/run/docker.sock"
_DIAL_SCRIPT = f"exec docker --host {_SOCKET} system dial-stdio 2>/dev/null"
_START_SCRIPT = f"""dockerd-entrypoint.sh dockerd --host {_SOCKET} </dev/null >/tmp/engine.log 2>&1 &
until docker --host {_SOCKET} version >/dev/null 2>&1; do
    kill -0 $! 2>/dev/null || {{ tail -n 20 /tmp/engine.log; exit 1; }}
    sleep 0.1
done"""


@dataclass(frozen=True)
class MachineSpec(SandboxSpec):
    """The spec of a sandbox that is to run an engine, and so needs a kernel of its own."""


class _InnerDocker(DockerProvider):
    """The `docker` backend for a machine's engine, to which this host's proxy variables do not apply."""

    _remedy = "Run again"

    def _endpoint(self) -> EngineEndpoint:
        return replace(super()._endpoint(), behind_proxy=False)


class EngineMachine:
    """A hosted sandbox that runs a Docker engine, reached through a socket on this machine.

    Each connection to the socket is one command in the sandbox, so the engine needs no open port.
    """

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        self._raw = cast(CloudSandbox, sandbox.raw)
        self._socket = ExitStack()
        self._connections: set[asyncio.Task[None]] = set()

    async def connect(self) -> DockerProvider:
        """Wait for the engine or start it, open the socket, and return a `docker` backend that uses it."""
        if not await self._raw.await_engine():
            started = await self._sandbox.exec(_START_SCRIPT, user="root", timeout_sec=ENGINE_START_SEC)
            if started.exit_code:
                raise SandboxError(
                    f"The Docker engine in the sandbox {self._raw.id} did not start. Check "
                    f"--bench-sandbox-option engine-image.\n{started.stdout or 'It gave no answer.'}"
                )
        path = self._socket.enter_context(scratch_folder()) / "s"
        try:
            server = await asyncio.start_unix_server(self._accept, path)
            self._socket.callback(server.close)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be a socket ({error}). Set TMPDIR to a short path.") from None
        docker = _InnerDocker(ProviderSettings({"host": f"unix://{path}"}))
        await docker.check()
        return docker

    async def capture(self) -> str:
        """Make an image of the machine's disk, and return its id."""
        await self._sandbox.exec("sync", user="root")
        return await self._raw.capture()

    async def keep(self, enter: str) -> Sequence[str]:
        """Leave the machine up, and return the command that opens a shell on it.

        There, the command `enter` runs the shell text given here.
        """
        await self._sandbox.write_file("/usr/local/bin/enter", f"#!/bin/sh\n{enter}\n".encode(), mode=0o755)
        self._close()
        return await self._sandbox.keep()

    async def stop(self) -> None:
        """Close the socket and delete the machine."""
        self._close()
        await self._sandbox.stop()

    def _close(self) -> None:
        self._socket.close()
        for task in self._connections:
            task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._forward(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Join one connection on our socket to the engine's socket in the machine."""
        # Whoever dialled sees the connection end, and reports it.
        with suppress(OSError, SandboxError):
            process = await self._sandbox.spawn(_DIAL_SCRIPT, user="root")
            try:
                await splice(process, reader, writer)
            finally:
                process.abandon()
