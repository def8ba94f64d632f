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
_DIAL = f"exec docker --host {_SOCKET} system dial-stdio 2>/dev/null"
_START = f"""dockerd-entrypoint.sh dockerd --host {_SOCKET} </dev/null >/tmp/engine.log 2>&1 &
until docker --host {_SOCKET} version >/dev/null 2>&1; do
    kill -0 $! 2>/dev/null || {{ tail -n 20 /tmp/engine.log; exit 1; }}
    sleep 0.1
done"""


@dataclass(frozen=True)
class MachineSpec(SandboxSpec):
    """A sandbox that needs a kernel of its own."""


class _InnerDocker(DockerProvider):
    _remedy = "Run again"

    def _endpoint(self) -> EngineEndpoint:
        return replace(super()._endpoint(), behind_proxy=False)


class Machine:
    """Each connection to the socket is one command in the sandbox, so the engine needs no open port."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        self._raw = cast(CloudSandbox, sandbox.raw)
        self._socket = ExitStack()
        self._connections: set[asyncio.Task[None]] = set()

    async def connect(self) -> DockerProvider:
        if not await self._raw.await_engine():
            started = await self._sandbox.exec(_START, user="root", timeout_sec=ENGINE_START_SEC)
            if started.exit_code:
                raise SandboxError(
                    f"The Docker engine in the sandbox {self._raw.id} did not start. Check "
                    f"--bench-sandbox-option engine-image.\n{started.stdout or 'It gave no answer.'}"
                )
        path = self._socket.enter_context(scratch_folder()) / "s"
        try:
            self._socket.callback((await asyncio.start_unix_server(self._accept, path)).close)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be a socket ({error}). Set TMPDIR to a short path.") from None
        docker = _InnerDocker(ProviderSettings({"host": f"unix://{path}"}))
        await docker.check()
        return docker

    async def capture(self) -> str:
        """The id of an image of its disk."""
        await self._sandbox.exec("sync", user="root")
        return await self._raw.capture()

    async def keep(self, enter: str) -> Sequence[str]:
        """Leave it up, with `enter` as a command in it."""
        await self._sandbox.write_file("/usr/local/bin/enter", f"#!/bin/sh\n{enter}\n".encode(), mode=0o755)
        self._close()
        return await self._sandbox.keep()

    async def stop(self) -> None:
        self._close()
        await self._sandbox.stop()

    def _close(self) -> None:
        self._socket.close()
        for task in self._connections:
            task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Whoever dialled sees the connection end, and reports it.
        with suppress(OSError, SandboxError):
            process = await self._sandbox.spawn(_DIAL, user="root")
            try:
                await splice(process, reader, writer)
            finally:
                process.abandon()
