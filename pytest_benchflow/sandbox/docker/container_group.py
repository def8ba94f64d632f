"""Starting and removing the containers that make up one sandbox."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pytest_benchflow.core.backend import Mount, SandboxSpec
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.core.names import slug
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.engine import AttachedProcess, Engine, EngineError, Json, uncancellable
from pytest_benchflow.sandbox.docker.images import PLATFORM_ARCH, arch_of
from pytest_benchflow.sandbox.docker.options import Options
from pytest_benchflow.sandbox.docker.volumes import shared_volume, volume_mount
from pytest_benchflow.sandbox.shim.binary import shim_binary

SHIM = f"{labels.HOME}/shim/shim"


async def remove_container(engine: Engine, container: str) -> None:
    """Return once it is gone, whoever began to remove it."""
    refusals = 0
    while True:
        try:
            await engine.call("DELETE", f"/containers/{container}", ignore=[404], force=1, v=1)
            return
        except EngineError as error:
            # 409 is a removal under way. Other refusals can come of a race with the container's own exit.
            refusals += error.status != 409
            if refusals > 3:
                raise
            await asyncio.sleep(0.02 + 0.3 * refusals)


class ContainerGroup:
    """One sandbox's place on an engine."""

    def __init__(self, engine: Engine, options: Options, spec: SandboxSpec) -> None:
        self.engine = engine
        self.options = options
        self.spec = spec
        self.id = f"{slug(spec.name.lower(), 'a-z0-9-', 32)}-{secrets.token_hex(5)}"
        self.labels = {labels.JOB: spec.job_id, labels.SANDBOX: self.id}
        self._started: dict[str, AttachedProcess | None] = {}

    async def mount(self, mount: Mount) -> Json:
        volume = await shared_volume(self.engine, mount, self.spec.image.ref, self.spec.job_id)
        return volume_mount(volume, mount.target)

    def cpus(self, wanted: float) -> float:
        """The engine refuses a limit above its own count, which limits nothing anyway."""
        return max(0.01, min(wanted, float(self.engine.info["NCPU"])))

    async def shim_mount(self) -> Json:
        """The engine's own architecture, which runs in emulated images too."""
        folder = (await shim_binary(arch_of(self.engine.info["Architecture"]))).parent
        return await self.mount(Mount(f"shim-{folder.name}", folder, SHIM.rpartition("/")[0]))

    async def start(
        self, role: str, mode: str, host: Json, env: list[str] | None = None
    ) -> tuple[str, AttachedProcess]:
        """A container that runs the shim in `mode`, and goes when the shim's input ends."""
        host = {**host, "Mounts": [await self.shim_mount(), *host.get("Mounts", ())]}
        name = f"benchflow-{self.id}" + (f"-{role}-{secrets.token_hex(3)}" if role else "")
        image = self.spec.image
        config = {
            "Image": image.ref,
            "Entrypoint": [SHIM],
            "Cmd": [mode],
            "User": "0:0",
            "Env": env,
            "Labels": self.labels,
            "Healthcheck": {"Test": ["NONE"]},
            **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
            "HostConfig": {"AutoRemove": True, "Init": False, "LogConfig": {"Type": "none"}, **host},
        }
        platform = f"linux/{PLATFORM_ARCH[image.arch]}" if image.emulated else None
        self._started[name] = None
        await uncancellable(
            self.engine.call("POST", "/containers/create", config, name=name, platform=platform)
        )
        self._started[name] = stream = await self.engine.attach(name)
        await uncancellable(self.engine.call("POST", f"/containers/{name}/start"))
        return name, stream

    async def remove(self, name: str) -> None:
        stream = self._started.get(name)
        if stream:
            stream.close()
        async with self.deadline():
            await remove_container(self.engine, name)
        self._started.pop(name, None)

    async def clear(self) -> None:
        """Remove what `start` made, last first. With their input closed they end even if that fails."""
        names = [*reversed(self._started)]
        self.hang_up()
        for name in names:
            await self.remove(name)

    def hang_up(self) -> None:
        for stream in filter(None, self._started.values()):
            stream.close()

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.options.teardown_sec):
                yield
        except TimeoutError:
            raise SandboxError(
                f"The engine did not remove the sandbox {self.id} in {self.options.teardown_sec:g} s. "
                "Run `pytest-benchflow clean` once it answers again.",
                kind="teardown",
            ) from None
