"""The `docker` backend."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import get_args

from pytest_benchflow.core.backend import (
    Capabilities,
    Feature,
    Image,
    ImageSpec,
    Leftover,
    OutputSink,
    ProviderSettings,
    SandboxSpec,
)
from pytest_benchflow.core.errors import SandboxError, UnsupportedError
from pytest_benchflow.sandbox.docker import labels, leftovers
from pytest_benchflow.sandbox.docker.container import (
    DockerSandbox,
    check_gpu_types,
    limits_storage,
    start_container,
)
from pytest_benchflow.sandbox.docker.container_group import ContainerGroup
from pytest_benchflow.sandbox.docker.corporate import CA_ENV, ca_mount, proxy_env
from pytest_benchflow.sandbox.docker.endpoint import EngineEndpoint, find_endpoint
from pytest_benchflow.sandbox.docker.engine import Engine, uncancellable
from pytest_benchflow.sandbox.docker.gate import Gates
from pytest_benchflow.sandbox.docker.images import Images
from pytest_benchflow.sandbox.docker.options import Options


class DockerProvider:
    """Sandboxes on one engine."""

    name = "docker"
    _remedy = "Start Docker, and check that `docker info` works for you"

    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._options = Options.of(settings)
        self._resolvers = [str(self._options.dns)] if self._options.dns else []

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self._endpoint())

    @functools.cached_property
    def _images(self) -> Images:
        return Images(self.engine, self._settings, self._builder, self._options.builds)

    def _endpoint(self) -> EngineEndpoint:
        return find_endpoint(self._options.host, self._options)

    async def _builder(self) -> Sequence[str]:
        return await self.engine.endpoint.docker()

    @property
    def capabilities(self) -> Capabilities:
        """Exact once `check` has asked the engine which limits it can enforce."""
        info = self.engine.info if "engine" in vars(self) else {}
        able = {"cpus": info.get("CpuCfsQuota"), "memory": info.get("MemoryLimit")} if info else {}
        able["storage"] = limits_storage(info)
        return Capabilities(frozenset(each for each in get_args(Feature) if able.get(each, True)))

    async def check(self) -> None:
        try:
            await self.engine.connect()
        except SandboxError as error:
            raise SandboxError(
                f"No engine answers at {self.engine.endpoint.url} ({error.__cause__ or error}). "
                f"{self._remedy}, or pass --sandbox local, which needs no engine.",
                kind="no-engine",
                retryable=not isinstance(error.__cause__, FileNotFoundError | PermissionError),
            ) from None
        if self.engine.info["OSType"] != "linux":
            raise UnsupportedError("The engine runs Windows containers. Switch it to Linux containers.")

    async def build(self, spec: ImageSpec, log: OutputSink) -> Image:
        await self.check()
        if spec.compose:
            from pytest_benchflow.sandbox.docker.sidecars import build_stack

            return await build_stack(self._images, spec, log)
        return await self._images.get(spec, log)

    async def create(self, spec: SandboxSpec, log: OutputSink) -> DockerSandbox:
        await self.check()
        site = ContainerGroup(self.engine, self._options, spec)
        gates = Gates(site, self._resolvers)
        mounts = [*spec.mounts]
        modes = {each.mode for each in (spec.network, *spec.later_networks)}
        # A proxy reaches every host, so it would undo a list of them.
        proxied = self.engine.endpoint.behind_proxy and modes - {"no-network"} == {"public"}
        env = proxy_env() if proxied else {}
        if self._settings.ca_bundle:
            mounts.append(await ca_mount(self._settings.ca_bundle))
            env |= CA_ENV
        sandbox: DockerSandbox | None = None
        try:
            if spec.compose:
                from pytest_benchflow.sandbox.docker.stack import start_stack

                sandbox = await start_stack(site, gates, self._images, mounts, env, log)
            else:
                sandbox = await start_container(site, gates, mounts, env)
            await check_gpu_types(sandbox, spec)
            return sandbox
        except BaseException:
            gates.close()
            with suppress(SandboxError):
                await uncancellable(sandbox.stop() if sandbox else site.clear())
            raise

    async def list(self, job_id: str | None = None) -> Sequence[Leftover]:
        await self.check()
        return await leftovers.find_leftovers(self.engine, f"{labels.JOB}={job_id}" if job_id else labels.JOB)

    async def list_cached(self) -> Sequence[Leftover]:
        await self.check()
        return await leftovers.find_cached(self.engine)

    async def abandoned(self, leftover: Leftover) -> bool:
        return await leftovers.is_abandoned(self.engine, leftover)

    async def remove(self, leftover: Leftover) -> None:
        await self.check()
        await leftovers.remove_leftover(self.engine, leftover)
