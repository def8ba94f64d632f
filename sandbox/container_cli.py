"""A whole sandbox backend, as another package would write it: containers through a Docker-like command.

Put this file in a package, and declare it:

    [project.entry-points."pytest_benchflow.sandboxes"]
    container-cli = "container_cli:ContainerCli"

Then `pytest tasks --sandbox container-cli` uses it. `--bench-sandbox-option program=NAME` picks the command.
"""

import asyncio
import json
import secrets
import shutil
from collections.abc import Sequence

from pytest_benchflow import (
    BenchError,
    BuildError,
    Capabilities,
    ConfigError,
    Image,
    ImageSpec,
    Leftover,
    OutputSink,
    Process,
    ProviderSettings,
    SandboxError,
    SandboxSpec,
    context_hash,
    start_subprocess,
)

LABEL = "container-cli.job"


async def run(*argv: str, fault: type[BenchError] = SandboxError, log: OutputSink | None = None) -> str:
    """What a command prints. Its failure is a typed error, and so a fault and never a reward of 0."""
    process, output = start_subprocess(argv), {1: b"", 2: b""}
    try:
        while chunk := await process.read():
            output[chunk[0]] += chunk[1]
            if log:
                log(chunk[1])
    finally:
        process.close()
    if await process.wait():
        raise fault(f"`{argv[0]} {argv[1]}` failed: {output[2][-2000:].decode(errors='replace')}")
    return output[1].decode()


class Container:
    """Two methods are enough. Users, timeouts, files and the model relay are built on them."""

    def __init__(self, program: str, name: str) -> None:
        self._program, self._name = program, name

    async def spawn(self, argv: Sequence[str]) -> Process:
        return start_subprocess([self._program, "exec", "--interactive", "--user=0", self._name, *argv])

    async def stop(self) -> None:
        await run(self._program, "rm", "--force", "--volumes", self._name)


class ContainerCli:
    name = "container-cli"
    #: Preflight refuses, by name, a task that needs anything else.
    capabilities = Capabilities(frozenset({"prebuilt", "users", "cpus", "memory", "no-network"}))

    def __init__(self, settings: ProviderSettings) -> None:
        self._program = settings.options.get("program", "docker")

    async def check(self) -> None:
        if not shutil.which(self._program):
            raise ConfigError(f"{self._program} is not installed. Install it, or set the option `program`.")
        await run(self._program, "version")

    async def build(self, spec: ImageSpec, log: OutputSink) -> Image:
        if spec.prebuilt:
            name, making = spec.prebuilt, ["pull", "--", spec.prebuilt]
        else:
            assert spec.context and spec.dockerfile
            digest = await asyncio.to_thread(context_hash, spec.context, spec.dockerfile)
            name = f"localhost/container-cli:{digest[:32]}"
            making = ["build", f"--tag={name}", f"--file={spec.dockerfile}", "--", str(spec.context)]
        try:
            return await self._inspect(name)
        except SandboxError:
            pass
        try:
            await asyncio.wait_for(run(self._program, *making, fault=BuildError, log=log), spec.timeout_sec)
        except TimeoutError:
            raise BuildError(f"{spec.name}: the build took too long. Raise build_timeout_sec.") from None
        return await self._inspect(name)

    async def _inspect(self, name: str) -> Image:
        (found,) = json.loads(await run(self._program, "image", "inspect", "--", name))
        config = found["Config"]
        return Image(
            ref=found["Id"],
            arch="aarch64" if found["Architecture"] == "arm64" else "x86_64",
            user=config.get("User") or "root",
            workdir=config.get("WorkingDir") or "/",
            env=dict(entry.split("=", 1) for entry in config.get("Env") or ()),
        )

    async def create(self, spec: SandboxSpec, log: OutputSink) -> Container:
        name = f"container-cli-{secrets.token_hex(6)}"
        options = [f"--name={name}", f"--label={LABEL}={spec.job_id}"]
        options += [f"--volume={mount.source}:{mount.target}:ro" for mount in spec.mounts]
        options += [f"--cpus={spec.cpus}"] if spec.cpus else []
        options += [f"--memory={spec.memory_mb}m"] if spec.memory_mb else []
        options += ["--network=none"] if spec.network.mode == "no-network" else []
        container = Container(self._program, name)
        try:
            # The image's ENTRYPOINT runs first, with these as its arguments.
            await run(
                self._program, "run", "--detach", *options, spec.image.ref, "sh", "-c", "sleep infinity"
            )
        except BaseException:
            await container.stop()
            raise
        return container

    async def list(self, job_id: str | None = None) -> Sequence[Leftover]:
        wanted = f"--filter=label={LABEL}={job_id}" if job_id else f"--filter=label={LABEL}"
        lines = await run(
            self._program, "ps", "--all", wanted, f'--format={{{{.ID}}}} {{{{.Label "{LABEL}"}}}}'
        )
        return [Leftover(id, job) for id, _, job in (line.partition(" ") for line in lines.splitlines())]

    async def remove(self, leftover: Leftover) -> None:
        await Container(self._program, leftover.id).stop()
