"""Images: built or pulled once for all workers, and carried between runs."""

import asyncio
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pytest_benchflow.core.backend import Image, ImageSpec, Mount, OutputSink, ProviderSettings
from pytest_benchflow.core.cache import cache_dir, locked
from pytest_benchflow.core.errors import BuildError, ConfigError, UnsupportedError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.context import context_hash
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.commands import CommandOutcome, command_env, run
from pytest_benchflow.sandbox.docker.engine import Engine, Json
from pytest_benchflow.sandbox.docker.proxy_and_ca import ca_mount, proxy_env, with_certificates
from pytest_benchflow.sandbox.docker.volumes import pack_archive

Arch = Literal["x86_64", "aarch64"]
_ARCHES: dict[str, Arch] = {"amd64": "x86_64", "x86_64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}
#: Each architecture as a platform such as `linux/amd64` names it.
PLATFORM_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@+-]*", re.A)
# Only names that mean nothing to the builder's client may enter its environment.
_SECRET_ARGUMENT = re.compile(r"--build-arg=(\w*(?:KEY|TOKEN|SECRET|PASSWORD))=(.*)", re.A | re.S)
# In its own default format, Podman ignores SHELL.
_BUILD_ENV = {"BUILDKIT_PROGRESS": "plain", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1", "BUILDAH_FORMAT": "docker"}
_NAMES_REGISTRY = re.compile(r"(localhost|[^/]*[.:][^/]*)/")
#: From this version of the API, an engine holds several platforms under one name, and can be asked for one.
_MULTI_PLATFORM_API = (1, 49)
#: The time limit for loading, saving or importing an image.
_COPY_TIMEOUT_SEC = 3600


def arch_of(platform: str) -> Arch:
    """The architecture in `linux/arm64/v8`, `amd64` and the like."""
    if arch := _ARCHES.get(platform.removeprefix("linux/").partition("/")[0]):
        return arch
    raise UnsupportedError(f"The platform {platform!r} is not supported. Use linux/amd64 or linux/arm64.")


def image_from_config(ref: str, config: Json, arch: Arch, emulated: bool) -> Image:
    """An `Image` from the `Config` of an image or a container."""
    env = {}
    for entry in config.get("Env") or ():
        name, _, value = entry.partition("=")
        env[name] = value
    entrypoint = tuple(filter(None, config.get("Entrypoint") or ()))
    return Image(
        ref, arch, config.get("User") or "root", config.get("WorkingDir") or "/", env, entrypoint, emulated
    )


class ImageStore:
    """The images of one engine. `command` gives the program that builds, pulls, saves and loads them."""

    def __init__(
        self,
        engine: Engine,
        settings: ProviderSettings,
        command: Callable[[], Awaitable[Sequence[str]]],
        builds: int | None,
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._command = command
        self._builds = builds
        #: How each compose file was asked to be built, for the images that wait until its sandbox starts.
        self.compose_specs: dict[Path, ImageSpec] = {}
        self._engine_key = short_hash(engine.endpoint.url)

    async def get(self, spec: ImageSpec, log: OutputSink, flags: Sequence[str] = ()) -> Image:
        """The image, made if need be. `flags` are further arguments of its build."""
        spec = replace(spec, platform=spec.platform or os.environ.get("DOCKER_DEFAULT_PLATFORM"))
        arch = arch_of(spec.platform) if spec.platform else None
        if arch:
            flags = [*flags, f"--platform=linux/{PLATFORM_ARCH[arch]}"]
        if name := spec.prebuilt:
            if not _REFERENCE.fullmatch(name):
                raise BuildError(f"{spec.name}: {name!r} is not an image's name. Correct it.")
            return await self._find_or_make(name, arch, log, lambda: self._pull(spec, name, flags, log))
        context = spec.context
        if context is None and spec.dockerfile:
            context = spec.dockerfile.parent
        if context is None:
            raise BuildError(f"{spec.name}: has no Dockerfile and names no image. Add one of them.")
        dockerfile = spec.dockerfile or context / "Dockerfile"
        ca = await ca_mount(self._settings.ca_bundle) if self._settings.ca_bundle else None
        extra = (self.arch, ca.key if ca else "", *flags)
        digest = await asyncio.to_thread(context_hash, context, dockerfile, *extra)
        tag = f"{labels.IMAGE_PREFIX}image:{digest[:32]}"
        flags = [*flags, "--tag", tag, str(context.absolute())]
        return await self._find_or_make(tag, arch, log, lambda: self._build(spec, dockerfile, flags, ca, log))

    @property
    def arch(self) -> Arch:
        """The engine's own architecture."""
        return arch_of(self._engine.info["Architecture"])

    async def find(self, name: str, arch: Arch | None = None) -> Image | None:
        """The image of this name if the engine has it, and has it for `arch` where that is given."""
        platform = None
        if arch and self._engine.version >= _MULTI_PLATFORM_API:
            platform = {"os": "linux", "architecture": PLATFORM_ARCH[arch]}
        found = await self._engine.call("GET", f"/images/{name}/json", ignore=[400, 404], platform=platform)
        if not found or not found["Architecture"]:
            return None
        image_arch = arch_of(found["Architecture"])
        if arch not in (None, image_arch):
            return None
        ref = (await self._engine.call("GET", f"/images/{name}/json"))["Id"] if platform else found["Id"]
        return image_from_config(ref, found.get("Config") or {}, image_arch, emulated=image_arch != self.arch)

    async def _find_or_make(
        self, name: str, arch: Arch | None, log: OutputSink, make: Callable[[], Awaitable[None]]
    ) -> Image:
        """The image from the engine, or else from the image cache, or else from `make`, run by one worker.

        An image that the image cache lacks is saved there.
        """
        key = short_hash(f"{name} {arch or self.arch}", 32)
        asked_at = time.time()
        cache_file = self._settings.image_cache / f"{key}.tar" if self._settings.image_cache else None
        if cache_file:
            # Its modification time tells a user's CI which files are still wanted.
            with suppress(OSError):
                os.utime(cache_file)
        image = await self.find(name, arch)
        if image and (cache_file is None or cache_file.exists()):
            return image
        async with locked(f"image-{self._engine_key}-{key}"):
            image = await self.find(name, arch)
            if not image and cache_file and cache_file.exists():
                await self._run("load", "--input", str(cache_file), log=log)
                image = await self.find(name, arch)
                if not image:
                    log(f"{cache_file} does not hold the image, and will be replaced.\n".encode())
                    with suppress(OSError):
                        cache_file.unlink()
            if not image:
                failure_file = cache_dir("failed-builds") / f"{self._engine_key}-{key}"
                await self._make_or_share_failure(failure_file, asked_at, make)
                image = await self.find(name, arch)
            if not image:
                raise BuildError(f"{name} is not an image for {arch or self.arch}. Change --bench-platform.")
            if cache_file and not cache_file.exists():
                await self._save(name, cache_file, log)
            return image

    async def _make_or_share_failure(
        self, failure_file: Path, asked_at: float, make: Callable[[], Awaitable[None]]
    ) -> None:
        """Run `make`, unless it has failed since `asked_at`: then raise that error again.

        So those who waited for a build that failed share its error, and do not each repeat it.
        """
        with suppress(OSError, ValueError):
            failed_at, message, kind, retryable = json.loads(failure_file.read_bytes())
            if asked_at < failed_at <= time.time():
                raise BuildError(message, kind=kind, retryable=retryable)
        try:
            async with self._slot():
                await make()
        except BuildError as error:
            # If the engine was lost, this raises instead: that is no fault of the Dockerfile.
            await self._engine.call("GET", "/_ping")
            failure_file.write_text(json.dumps([time.time(), str(error), error.kind, error.retryable]))
            raise
        failure_file.unlink(missing_ok=True)

    def _slot(self) -> AbstractAsyncContextManager[None]:
        """Hold one of the engine's build slots, which all processes share, waiting until one is free.

        The wait is no part of a build's time limit.
        """
        count = self._builds or min(8, max(2, self._engine.info["NCPU"] // 2))
        return locked(f"build-{self._engine_key}", slots=count)

    async def _run(
        self, *arguments: str, log: OutputSink, timeout_sec: float = _COPY_TIMEOUT_SEC, **env: str
    ) -> CommandOutcome:
        argv = [*await self._command(), *arguments]
        return await run(argv, log, env=command_env() | env, timeout_sec=timeout_sec)

    async def _pull(self, spec: ImageSpec, name: str, flags: Sequence[str], log: OutputSink) -> None:
        # Podman refuses to guess the registry, and tasks are written for Docker.
        full = f"docker.io/{name}" if self._engine.is_podman and not _NAMES_REGISTRY.match(name) else name
        outcome = await self._run("pull", *flags, full, log=log, timeout_sec=spec.timeout_sec)
        _raise_if_timed_out(outcome, spec, f"Pulling {name}")
        if outcome.code:
            raise BuildError(
                f"{spec.name}: the image {name} is not on the engine, and could not be pulled. "
                "Check its name, `docker login` and --bench-platform, or pass --bench-build to build the "
                f"task's Dockerfile.\n{outcome.tail}",
                kind="pull",
                retryable=True,
            )

    async def _build(
        self, spec: ImageSpec, dockerfile: Path, flags: Sequence[str], ca: Mount | None, log: OutputSink
    ) -> None:
        env = proxy_env() if self._engine.endpoint.behind_proxy else {}
        public_flags = []
        for flag in flags:
            if secret := _SECRET_ARGUMENT.fullmatch(flag):
                name, value = secret.groups()
                env[name] = value
            else:
                public_flags.append(flag)
        # A name with no value is read from the environment, which keeps passwords out of argv.
        arguments = ["build", "--force-rm", *(f"--build-arg={name}" for name in env)]
        arguments += public_flags
        env |= _BUILD_ENV | await self._buildkit_env()
        with scratch_folder() as folder:
            arch = arch_of(spec.platform) if spec.platform else self.arch
            used = await self._dockerfile_with_ca(dockerfile, ca, arch, folder, log) if ca else dockerfile
            file = f"--file={used.absolute()}"
            outcome = await self._run(*arguments, file, log=log, timeout_sec=spec.timeout_sec, **env)
        _raise_if_timed_out(outcome, spec, f"Building {dockerfile}")
        if outcome.code:
            raise BuildError(
                f"{dockerfile}: the build failed. Correct the step that ends this log:\n{outcome.tail}"
            )

    async def _buildkit_env(self) -> dict[str, str]:
        """The variable that turns BuildKit on, for a client whose `--version` text shows that it needs it.

        Clients before 23 must be told to use BuildKit. Later ones fail if they are told and buildx is
        missing.
        """
        version = (await run([(await self._command())[0], "--version"])).stdout
        is_old_client = re.match(rb"Docker version (19|20)\.", version)
        return {"DOCKER_BUILDKIT": os.environ.get("DOCKER_BUILDKIT", "1")} if is_old_client else {}

    async def _dockerfile_with_ca(
        self, dockerfile: Path, ca: Mount, arch: Arch, folder: Path, log: OutputSink
    ) -> Path:
        """Write a copy of the Dockerfile that trusts the user's certificates, and return its path.

        The certificates come from an image, so that `COPY .` finds nothing new in the context.
        """
        tag = f"{labels.IMAGE_PREFIX}certificates:{ca.key}-{arch}"
        if not await self.find(tag):
            with (folder / "ca.tar").open("wb") as file:
                pack_archive(ca.source, "ca", file)
            platform = [f"--platform=linux/{PLATFORM_ARCH[arch]}"] if arch != self.arch else []
            await self._run("import", *platform, str(folder / "ca.tar"), tag, log=log)
        (folder / "Dockerfile").write_text(with_certificates(read_text(dockerfile, BuildError), tag), "utf-8")
        with suppress(FileNotFoundError):
            shutil.copy(f"{dockerfile}.dockerignore", folder / "Dockerfile.dockerignore")
        return folder / "Dockerfile"

    async def _save(self, name: str, cache_file: Path, log: OutputSink) -> None:
        """Write an image to the image cache, atomically. If the engine cannot, that is only logged."""
        draft = cache_file.with_name(f".{secrets.token_hex(6)}.tmp")
        folder = cache_file.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"{folder}: cannot hold images ({error.strerror}). Give --bench-image-cache a folder."
            ) from None
        try:
            if (await self._run("save", "--output", str(draft), name, log=log)).code == 0:
                draft.replace(cache_file)
            else:
                log(f"The image could not be saved in {folder}. The run goes on without.\n".encode())
        finally:
            draft.unlink(missing_ok=True)


def _raise_if_timed_out(outcome: CommandOutcome, spec: ImageSpec, doing: str) -> None:
    if outcome.code is None:
        raise BuildError(
            f"{doing} took over {spec.timeout_sec:g} s, and was stopped. Raise the task's build_timeout_sec, "
            f"or pass --bench-build-timeout-multiplier.\n{outcome.tail}",
            kind="build-timeout",
        )
