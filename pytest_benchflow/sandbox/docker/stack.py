"""Sandboxes that are a compose project: the agent's `main`, and its sidecars."""

import asyncio
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path

from pytest_benchflow.core.backend import CrashedService, Image, ImageSpec, Mount, OutputSink, Sandbox
from pytest_benchflow.core.errors import SandboxError, SetupError, TaskError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.commands import TAIL_BYTES, TAIL_LINES, compose_command, run
from pytest_benchflow.sandbox.docker.compose_images import make_service_images
from pytest_benchflow.sandbox.docker.compose_rewrite import ProjectResources, ProjectRewriter
from pytest_benchflow.sandbox.docker.composefile import MAIN, read_project, write_project
from pytest_benchflow.sandbox.docker.container import Container, DockerSandbox
from pytest_benchflow.sandbox.docker.container_group import ContainerGroup
from pytest_benchflow.sandbox.docker.engine import Json, take_frame, uncancellable
from pytest_benchflow.sandbox.docker.gate import NetworkGates, is_always_offline
from pytest_benchflow.sandbox.docker.health_timers import health_timers
from pytest_benchflow.sandbox.docker.images import ImageStore, image_from_config
from pytest_benchflow.sandbox.docker.leftovers import find_leftovers, list_containers, remove_leftover
from pytest_benchflow.sandbox.docker.networks import create_network
from pytest_benchflow.sandbox.docker.platforms import platform_of
from pytest_benchflow.sandbox.docker.privileges import check_privileges
from pytest_benchflow.sandbox.docker.volumes import copy_in, fill_volume

START_TIMEOUT_SEC = 1800
_SERVICE_LABEL = "com.docker.compose.service"
#: The exit codes of `docker kill` and `docker stop`.
_ENDED_FROM_OUTSIDE = (137, 143)
#: How much of the end of a failed healthcheck's output is reported.
_HEALTH_OUTPUT_CHARS = 500
# Sidecars do not end with our process as a lone container does. This removes them unless it is sent a line.
_CLEANUP_SCRIPT = """read -r _ && exit
for kind in 'container ls --all' 'network ls' 'volume ls'; do
    for id in $({docker} $kind --quiet --filter label={label}); do
        case $kind in
            container*) {docker} rm --force --volumes "$id";;
            *) {docker} ${{kind% ls}} rm "$id";;
        esac
    done
done"""


class ComposeStack:
    """The containers, networks and volumes of one project."""

    def __init__(self, group: ContainerGroup, file: Path, log: OutputSink) -> None:
        self.group = group
        self.file = file
        #: What the engine last said of each container, by its id.
        self.containers: dict[str, Json] = {}
        self._log = log
        self._label = f"{labels.SANDBOX}={group.id}"
        script = _CLEANUP_SCRIPT.format(docker=shlex.join(group.engine.endpoint.command), label=self._label)
        quiet = subprocess.DEVNULL
        self._cleanup_process = subprocess.Popen(
            ["sh", "-c", script], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )

    async def start(self, project: Json, resources: ProjectResources) -> None:
        """Make the project's networks and volumes, start its services, and wait until they are healthy."""
        group = self.group
        engine = group.engine
        offline = is_always_offline(group.spec)
        for name, wanted in resources.networks.items():
            await create_network(group, name, wanted, offline=offline, log=self._log)
        for volume, folder in resources.folders.items():
            await uncancellable(
                engine.call("POST", "/volumes/create", {"Name": volume, "Labels": group.labels})
            )
            if folder:
                await fill_volume(engine, volume, folder, group.spec.image.ref, group.labels)
        if resources.files:
            await self._compose(project, "create")
            await self._refresh_containers()
        for service, source, target in resources.files:
            for container in self._containers_of(service):
                await copy_in(engine, container["Id"], source, "/", target.lstrip("/"))
        try:
            async with health_timers(engine, self._label):
                await self._compose(project, "up", "--detach", "--no-recreate")
                async with asyncio.timeout(START_TIMEOUT_SEC):
                    while "starting" in await self._check_health():
                        await asyncio.sleep(0.25)
        except TimeoutError:
            raise SetupError(
                f"{self.file}: a service was not healthy in {START_TIMEOUT_SEC} s. Check it."
            ) from None

    def first(self, service: str) -> Json:
        """What the engine last said of a service's first container."""
        if found := self._containers_of(service):
            return found[0]
        known = ", ".join(
            sorted({each["Config"]["Labels"][_SERVICE_LABEL] for each in self.containers.values()})
        )
        raise TaskError(f"{self.file}: has no service {service!r}. Choose from: {known}.")

    def namespaces(self) -> list[str]:
        """One container for each network namespace, and that of `main` first."""
        modes = {name: each["HostConfig"]["NetworkMode"] for name, each in self.containers.items()}
        main = self.first(MAIN)["Id"]
        return [
            main,
            *(name for name, mode in modes.items() if name != main and not mode.startswith("container:")),
        ]

    def peers(self) -> dict[str, list[IPv4Address]]:
        """The addresses of each name of a service, those on a network of `main` first."""
        found: dict[str, list[IPv4Address]] = {}
        main_networks = self.first(MAIN)["NetworkSettings"]["Networks"]
        for container in self.containers.values():
            networks = container["NetworkSettings"]["Networks"]
            for network in sorted(networks, key=lambda name: name not in main_networks):
                joined = networks[network]
                if not joined.get("IPAddress"):
                    continue
                aliases = joined.get("Aliases") or ()
                for name in {container["Name"].lstrip("/"), container["Config"]["Hostname"], *aliases}:
                    found.setdefault(name.lower(), []).append(IPv4Address(joined["IPAddress"]))
        return found

    async def lost_service(self) -> str | None:
        """A message about a sidecar that has failed or gone since the start, if any has.

        One that exited with code 0 is not lost, nor one that its restart policy is bringing back.
        """
        for name, known in self.containers.items():
            service = known["Config"]["Labels"][_SERVICE_LABEL]
            if service == MAIN or not known["State"]["Running"]:
                continue
            found = await self.group.engine.call("GET", f"/containers/{name}/json", ignore=[404])
            if not found:
                return f"{self.file}: service {service} was removed."
            if not found["State"]["Running"] and (code := found["State"]["ExitCode"]):
                overloaded = found["State"].get("OOMKilled") and found["HostConfig"].get("Memory")
                ending = "ran out of memory, and exited" if overloaded else "exited"
                text = f"{self.file}: service {service} {ending} with code {code}.\n"
                text += await self._log_tail(name)
                return CrashedService(text) if overloaded or code not in _ENDED_FROM_OUTSIDE else text
        return None

    async def remove(self) -> None:
        """Remove the project's containers, then its networks and volumes.

        If that fails, the cleanup process is left to do it.
        """
        engine = self.group.engine
        removed = False
        try:
            await self.group.remove_all()
            async with self.group.teardown_deadline():
                found = await find_leftovers(engine, self._label)
                await asyncio.gather(
                    *(remove_leftover(engine, each) for each in found if each.kind == "sandbox")
                )
                await asyncio.gather(
                    *(remove_leftover(engine, each) for each in found if each.kind != "sandbox")
                )
            removed = True
        finally:
            if removed:
                await self.cancel_cleanup()
            elif self._cleanup_process.stdin:
                self._cleanup_process.stdin.close()

    async def cancel_cleanup(self) -> None:
        """End the cleanup process without its removing anything."""
        if self._cleanup_process.stdin and not self._cleanup_process.stdin.closed:
            await asyncio.to_thread(self._cleanup_process.communicate, b"\n")

    def _containers_of(self, service: str) -> list[Json]:
        return [
            each
            for each in self.containers.values()
            if each["Config"]["Labels"].get(_SERVICE_LABEL) == service
        ]

    async def _compose(self, project: Json, *arguments: str) -> None:
        """Run a Compose command on the project. If it fails, a service that is at fault is named."""
        command = await compose_command(await self.group.engine.endpoint.docker())
        with scratch_folder() as empty:
            argv = [*command, "--ansi=never", f"--project-directory={empty}", "--file=-", *arguments]
            outcome = await run(argv, self._log, stdin=write_project(project), timeout_sec=START_TIMEOUT_SEC)
        if outcome.code != 0:
            await self._check_health()
            raise SandboxError(
                f"{self.file}: its services did not start. Correct this, or run again:\n{outcome.tail}"
            )

    async def _refresh_containers(self) -> None:
        engine = self.group.engine
        listed = sorted(await list_containers(engine, self._label), key=lambda each: each["Names"])
        self.containers = {
            each["Id"]: await engine.call("GET", f"/containers/{each['Id']}/json") for each in listed
        }

    async def _check_health(self) -> set[str]:
        """The health statuses of the running services. Raises if one is unhealthy or has exited.

        A sidecar may exit, if it does so with code 0.
        """
        await self._refresh_containers()
        states = set()
        for name, each in self.containers.items():
            state = each["State"]
            service = each["Config"]["Labels"][_SERVICE_LABEL]
            health = (state.get("Health") or {}) if state["Running"] else {}
            states.add(health.get("Status", ""))
            if health.get("Status") == "unhealthy":
                check_output = "".join(check["Output"] for check in (health.get("Log") or ())[-1:])
                problem = (
                    f"failed its healthcheck ({check_output.strip()[-_HEALTH_OUTPUT_CHARS:] or 'no output'})"
                )
            elif state["Status"] == "exited" and (state["ExitCode"] or service == MAIN):
                problem = f"exited with code {state['ExitCode']}"
            else:
                continue
            raise SetupError(
                f"{self.file}: service {service} {problem}. Correct it.\n{await self._log_tail(name)}"
            )
        return states

    async def _log_tail(self, container: str) -> str:
        """The end of a container's log, or nothing if it cannot be read."""
        with suppress(SandboxError):
            path = f"/containers/{container}/logs"
            data = bytearray(await self.group.engine.call("GET", path, stdout=1, stderr=1, tail=TAIL_LINES))
            if not self.containers[container]["Config"]["Tty"]:
                frames, data = data, bytearray()
                while frame := take_frame(frames):
                    data += frame[1]
            return data[-TAIL_BYTES:].decode(errors="replace").rstrip()
        return ""


class ComposeSandbox(DockerSandbox):
    """The `main` service of a compose project, with access to its sidecars."""

    stack: ComposeStack
    images: Mapping[str, Image]

    async def service(self, name: str) -> tuple[Sandbox, Image]:
        found = self.stack.first(name)
        image = _as_running(self.images[name], found)
        return Container(self.stack.group, found["Id"], image), image

    async def lost_service(self) -> str | None:
        return await self.stack.lost_service()

    async def stop_main(self) -> None:
        """Stop `main`. It is not removed, since a sidecar may share its volumes or namespaces."""
        Container.close_streams(self)
        engine = self.stack.group.engine
        await engine.call("POST", f"/containers/{self.name}/kill", ignore=[409])
        await engine.call("POST", f"/containers/{self.name}/wait")

    async def release(self) -> None:
        await super().release()
        await self.stack.cancel_cleanup()

    async def _remove_all(self) -> None:
        await self.stack.remove()


def _as_running(image: Image, container: Json) -> Image:
    """The image with the user, folder and variables that this container really has."""
    return image_from_config(image.ref, container["Config"], image.arch, image.emulated)


async def start_stack(
    group: ContainerGroup,
    gates: NetworkGates,
    images: ImageStore,
    mounts: Sequence[Mount],
    env: Mapping[str, str],
    log: OutputSink,
) -> ComposeSandbox:
    """Start a sandbox that is a compose project. If that fails, all that was made for it is removed."""
    spec = group.spec
    file = spec.compose
    assert file
    sizes = {"CPUS": f"{spec.cpus or 0:g}", "MEMORY": f"{spec.memory_mb or 0}M"}
    project = await read_project(file, {**spec.env, **sizes}, spec.allow, host_env())
    check_privileges(project, file, spec.allow)
    task = images.compose_specs.get(file) or ImageSpec(spec.name, compose=file)
    service_images = await make_service_images(images, project, task, spec.image, log)
    for name, service in project["services"].items():
        service["image"] = service_images[name].ref
        if service_images[name].emulated:
            service["platform"] = platform_of(service_images[name].arch)
    user = project["services"][MAIN].get("user")
    shim_mount = await group.shim_mount()
    volume_mounts = [await group.mount(mount) for mount in mounts]
    resources = ProjectRewriter(group, project, file).rewrite(shim_mount, volume_mounts, env)
    stack = ComposeStack(group, file, log)
    try:
        await stack.start(project, resources)
        await gates.guard(stack.namespaces(), stack.peers())
        main = stack.first(MAIN)
        image = _as_running(service_images[MAIN], main)
        channel = None
        if resources.shim_first:
            image = replace(
                image, user=user or service_images[MAIN].user, entrypoint=service_images[MAIN].entrypoint
            )
            channel = await group.engine.attach(main["Id"])
    except BaseException:
        gates.close()
        with suppress(SandboxError):
            await uncancellable(stack.remove())
        raise
    sandbox = ComposeSandbox(group, main["Id"], image, channel, main["HostConfig"], gates)
    sandbox.stack = stack
    sandbox.images = service_images
    return sandbox
