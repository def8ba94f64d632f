"""Starting and removing the containers that make up one sandbox."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pytest_benchflow.core.backend import Mount, SandboxSpec
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.core.names import slug
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.engine import AttachedProcess, Engine, EngineError, Json, uncancellable
from pytest_benchflow.sandbox.docker.options import DockerOptions
from pytest_benchflow.sandbox.docker.platforms import PLATFORM_ARCH, arch_of
from pytest_benchflow.sandbox.docker.volumes import shared_volume, volume_mount
from pytest_benchflow.sandbox.shim.binary import shim_binary

SHIM = f"{labels.MOUNTS_FOLDER}/shim/shim"
#: The status with which the engine refuses to remove a container whose removal is under way.
_REMOVAL_UNDER_WAY = 409
_MAX_REFUSALS = 3
#: After this long, a container that has not removed itself is removed by force.
_OWN_REMOVAL_SEC = 2
#: The engine refuses a lower CPU limit.
_MIN_CPUS = 0.01


async def remove_container(engine: Engine, container: str) -> None:
    """Remove a container, and return once it is gone, even if someone else began the removal."""
    refusals, pause_sec = 0, 0.02
    while True:
        try:
            await engine.call("DELETE", f"/containers/{container}", ignore=[404], force=1, v=1)
            return
        except EngineError as error:
            # Other refusals can come of a race with the container's own exit.
            if error.status != _REMOVAL_UNDER_WAY:
                refusals += 1
            if refusals > _MAX_REFUSALS:
                raise
            await asyncio.sleep(pause_sec + 0.3 * refusals)
            pause_sec = min(2 * pause_sec, 0.5)


class ContainerGroup:
    """The containers that we start for one sandbox, and the id and labels that all its parts share.

    They are the agent's container, its siblings and its network gates. Compose starts a project's services.
    """

    def __init__(self, engine: Engine, options: DockerOptions, spec: SandboxSpec) -> None:
        self.engine = engine
        self.options = options
        self.spec = spec
        self.id = f"{slug(spec.name.lower(), 'a-z0-9-', 32)}-{secrets.token_hex(5)}"
        self.labels = {labels.JOB: spec.job_id, labels.SANDBOX: self.id}
        #: Each container's name, with its stream once we are attached to it.
        self._started: dict[str, AttachedProcess | None] = {}

    async def mount(self, mount: Mount) -> Json:
        """The engine's description of a read-only mount, whose volume is filled if need be."""
        volume = await shared_volume(self.engine, mount, self.spec.image.ref, self.spec.job_id)
        return volume_mount(volume, mount.target)

    def clamp_cpus(self, wanted: float) -> float:
        """The nearest CPU limit that the engine accepts. One above its CPU count limits nothing anyway."""
        return max(_MIN_CPUS, min(wanted, float(self.engine.info["NCPU"])))

    async def shim_mount(self) -> Json:
        """The mount of the shim. It is built for the engine's architecture, to run in emulated images too."""
        folder = (await shim_binary(arch_of(self.engine.info["Architecture"]))).parent
        return await self.mount(Mount(f"shim-{folder.name}", folder, SHIM.rpartition("/")[0]))

    async def start(
        self, role: str, mode: str, host_config: Json, env: list[str] | None = None
    ) -> tuple[str, AttachedProcess]:
        """Start a container that runs the shim in `mode`, and return its name and its stream.

        The container removes itself when the shim's input ends. `role` goes into its name, and is empty for
        the agent's own container.
        """
        host_config = {**host_config, "Mounts": [await self.shim_mount(), *host_config.get("Mounts", ())]}
        name = f"benchflow-{self.id}"
        if role:
            name += f"-{role}-{secrets.token_hex(3)}"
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
            "HostConfig": {"AutoRemove": True, "Init": False, "LogConfig": {"Type": "none"}, **host_config},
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
        """Close a container's stream and remove it, within the teardown deadline."""
        stream = self._started.get(name)
        async with self.teardown_deadline():
            if stream:
                stream.close()
                await self._wait_for_own_removal(name)
            await remove_container(self.engine, name)
        self._started.pop(name, None)

    async def _wait_for_own_removal(self, name: str) -> None:
        """Give a container whose input has ended a moment to go, which costs the engine less than a kill."""
        with suppress(TimeoutError, SandboxError):
            async with asyncio.timeout(min(_OWN_REMOVAL_SEC, self.options.teardown_sec / 2)):
                await self.engine.call("POST", f"/containers/{name}/wait", condition="removed")

    async def remove_all(self) -> None:
        """Remove all that `start` made, last first.

        Their input is closed beforehand, so they end even if the removal fails.
        """
        names = [*reversed(self._started)]
        self.close_streams()
        for name in names:
            await self.remove(name)

    def close_streams(self) -> None:
        """Close the stream of each container, which makes its shim exit."""
        for stream in filter(None, self._started.values()):
            stream.close()

    @asynccontextmanager
    async def teardown_deadline(self) -> AsyncIterator[None]:
        """Limit the block to the `teardown-sec` option, and raise a `SandboxError` after that."""
        try:
            async with asyncio.timeout(self.options.teardown_sec):
                yield
        except TimeoutError:
            raise SandboxError(
                f"The engine did not remove the sandbox {self.id} in {self.options.teardown_sec:g} s. "
                "Run `pytest-benchflow clean` once it answers again.",
                kind="teardown",
            ) from None
