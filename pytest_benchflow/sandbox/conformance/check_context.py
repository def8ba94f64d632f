"""The object that each conformance check is given, and helpers for waiting in a check."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_benchflow.core.backend import Feature, Image, SandboxProvider, SandboxSpec
from pytest_benchflow.sandbox.live import LiveSandbox, ProcessInfo, start_sandbox

PATIENCE_SEC = 120


def unique_name() -> str:
    """Return a new name for a sandbox, a job or a folder."""
    return f"conformance-{secrets.token_hex(4)}"


@dataclass
class CheckContext:
    """What a conformance check works with: the backend, a running sandbox, and folders of its own."""

    provider: SandboxProvider
    image: Image
    #: All the checks share it.
    sandbox: LiveSandbox
    #: A new folder in the sandbox, for this check alone.
    folder: str
    #: A new folder on the host, for this check alone.
    host: Path

    def needs(self, feature: Feature) -> None:
        """Skip the check unless the backend declares `feature`."""
        if feature not in self.provider.capabilities.features:
            pytest.skip(f"the backend does not declare {feature}")

    async def sh(self, script: str, **options: Any) -> str:
        """Run a script in `folder`, assert that it succeeds, and return its stdout."""
        result = await self.sandbox.exec(f"set -e\n{script}", cwd=self.folder, **options)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    async def sleepers(self, seconds: str) -> list[ProcessInfo]:
        """Return the processes running `sleep SECONDS`. Each check marks its own with a different number."""
        return [process for process in await self.sandbox.processes() if process.argv == ("sleep", seconds)]

    async def await_sleepers(self, seconds: str, count: int) -> list[ProcessInfo]:
        """Wait until exactly `count` processes run `sleep SECONDS`, and return them."""

        async def started() -> bool:
            return len(await self.sleepers(seconds)) == count

        await eventually(started)
        return await self.sleepers(seconds)

    @asynccontextmanager
    async def fresh(self, **changes: Any) -> AsyncIterator[LiveSandbox]:
        """Yield another sandbox from the same image, with `changes` to its spec, and stop it afterwards."""
        spec = replace(SandboxSpec(unique_name(), self.image, unique_name(), lifetime_sec=900), **changes)
        sandbox = await start_sandbox(self.provider, spec, lambda _: None)
        try:
            yield sandbox
        finally:
            await sandbox.stop()


async def eventually(condition: Callable[[], Awaitable[object]]) -> None:
    """Wait until `condition` returns something true, or raise `TimeoutError` after `PATIENCE_SEC`."""
    async with asyncio.timeout(PATIENCE_SEC):
        while not await condition():
            await asyncio.sleep(0.02)
