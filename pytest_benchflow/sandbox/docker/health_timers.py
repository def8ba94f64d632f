"""Healthchecks on a Podman that has no systemd, whose timers would otherwise run them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.docker.engine import Engine
from pytest_benchflow.sandbox.docker.leftovers import list_containers

_DEFAULT_INTERVAL_NS = 30 * 10**9


@asynccontextmanager
async def health_timers(engine: Engine, label: str) -> AsyncIterator[None]:
    """During the block, run the healthchecks of the containers with `label`, if the engine will not."""
    needed = engine.endpoint.url == "podman" and not Path("/run/systemd/system").is_dir()
    checking = asyncio.create_task(_run_healthchecks(engine, label)) if needed else None
    try:
        yield
    finally:
        if checking:
            checking.cancel()


async def _run_healthchecks(engine: Engine, label: str) -> None:
    """Run each container's healthcheck at its own interval, until cancelled."""
    next_check: dict[str, float] = {}
    while True:
        # A container may end at any moment, and whoever waits for its health reports that.
        with suppress(SandboxError):
            for container in await list_containers(engine, label):
                name = container["Id"]
                if container["State"] == "running" and next_check.get(name, 0) <= time.monotonic():
                    config = (await engine.call("GET", f"/containers/{name}/json"))["Config"]
                    interval = (config.get("Healthcheck") or {}).get("Interval") or _DEFAULT_INTERVAL_NS
                    next_check[name] = time.monotonic() + interval / 1e9
                    await engine.call("GET", f"/libpod/containers/{name}/healthcheck", ignore=[404, 409])
        await asyncio.sleep(0.25)
