"""Sandboxes that are a compose project: the agent's `main`, and its sidecars."""

import asyncio
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path

from pytest_benchflow.core.backend import Image, ImageSpec, Mount, OutputSink, Sandbox
from pytest_benchflow.core.errors import SandboxError, SetupError, TaskError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.commands import compose_command, run
from pytest_benchflow.sandbox.docker.composefile import MAIN, read_project, write_project
from pytest_benchflow.sandbox.docker.container import Container, DockerSandbox
from pytest_benchflow.sandbox.docker.container_group import ContainerGroup
from pytest_benchflow.sandbox.docker.engine import Json, take_frame, uncancellable
from pytest_benchflow.sandbox.docker.gate import Gates, is_gated
from pytest_benchflow.sandbox.docker.images import PLATFORM_ARCH, Images, describe
from pytest_benchflow.sandbox.docker.layering import Fitting, Layout
from pytest_benchflow.sandbox.docker.leftovers import find_leftovers, list_containers, remove_leftover
from pytest_benchflow.sandbox.docker.networks import create_network
from pytest_benchflow.sandbox.docker.privileges import check_privileges
from pytest_benchflow.sandbox.docker.sidecars import make_images
from pytest_benchflow.sandbox.docker.timers import health_timers
from pytest_benchflow.sandbox.docker.volumes import copy_in, fill_volume

START_TIMEOUT_SEC = 1800
_SERVICE = "com.docker.compose.service"
# Sidecars do not end with our process as a lone container does. This removes them unless it is sent a line.
_JANITOR = """read -r _ && exit
for kind in 'container ls --all' 'network ls' 'volume ls'; do
    for id in $({docker} $kind --quiet --filter label={label}); do
        case $kind in
            container*) {docker} rm --force --volumes "$id";;
            *) {docker} ${{kind% ls}} rm "$id";;
        esac
    done
done"""


class Stack:
    """The containers, networks and volumes of one project."""

    def __init__(self, site: ContainerGroup, file: Path, log: OutputSink) -> None:
        self.site = site
        self.file = file
        self.containers: dict[str, Json] = {}
        self._log = log
        self._label = f"{labels.SANDBOX}={site.id}"
        script = _JANITOR.format(docker=shlex.join(site.engine.endpoint.command), label=self._label)
        quiet = subprocess.DEVNULL
        self._janitor = subprocess.Popen(
            ["sh", "-c", script], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )

    async def start(self, project: Json, layout: Layout) -> None:
        site, engine = self.site, self.site.engine
        offline = site.spec.network.mode == "no-network" and not is_gated(site.spec)
        for name, wanted in layout.networks.items():
            await create_network(site, name, wanted, offline=offline, log=self._log)
        for volume, folder in layout.folders.items():
            await uncancellable(
                engine.call("POST", "/volumes/create", {"Name": volume, "Labels": site.labels})
            )
            if folder:
                await fill_volume(engine, volume, folder, site.spec.image.ref, site.labels)
        if layout.files:
            await self._compose(project, "create")
            await self._inspect()
        for service, source, target in layout.files:
            for container in self._of(service):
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
        if found := self._of(service):
            return found[0]
        known = ", ".join(sorted({each["Config"]["Labels"][_SERVICE] for each in self.containers.values()}))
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
        near = self.first(MAIN)["NetworkSettings"]["Networks"]
        for each in self.containers.values():
            for _, joined in sorted(
                each["NetworkSettings"]["Networks"].items(), key=lambda n: n[0] not in near
            ):
                names = {each["Name"].lstrip("/"), each["Config"]["Hostname"], *(joined.get("Aliases") or ())}
                for name in names if joined.get("IPAddress") else ():
                    found.setdefault(name.lower(), []).append(IPv4Address(joined["IPAddress"]))
        return found

    async def lost_service(self) -> str | None:
        """One that ended well is not lost, nor one that its restart policy is bringing back."""
        for name, known in self.containers.items():
            service = known["Config"]["Labels"][_SERVICE]
            if service == MAIN or not known["State"]["Running"]:
                continue
            found = await self.site.engine.call("GET", f"/containers/{name}/json", ignore=[404])
            if not found:
                return f"{self.file}: service {service} was removed."
            if not found["State"]["Running"] and (code := found["State"]["ExitCode"]):
                return f"{self.file}: service {service} exited with code {code}.\n{await self._output(name)}"
        return None

    async def remove(self) -> None:
        engine, removed = self.site.engine, False
        try:
            await self.site.clear()
            async with self.site.deadline():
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
                await self.dismiss_janitor()
            elif self._janitor.stdin:
                self._janitor.stdin.close()

    async def dismiss_janitor(self) -> None:
        if self._janitor.stdin and not self._janitor.stdin.closed:
            await asyncio.to_thread(self._janitor.communicate, b"\n")

    def _of(self, service: str) -> list[Json]:
        return [
            each for each in self.containers.values() if each["Config"]["Labels"].get(_SERVICE) == service
        ]

    async def _compose(self, project: Json, *arguments: str) -> None:
        command = await compose_command(await self.site.engine.endpoint.docker())
        with scratch_folder() as empty:
            argv = [*command, "--ansi=never", f"--project-directory={empty}", "--file=-", *arguments]
            ended = await run(argv, self._log, stdin=write_project(project), timeout_sec=START_TIMEOUT_SEC)
        if ended.code != 0:
            await self._check_health()
            raise SandboxError(
                f"{self.file}: its services did not start. Correct this, or run again:\n{ended.tail}"
            )

    async def _inspect(self) -> None:
        engine = self.site.engine
        listed = sorted(await list_containers(engine, self._label), key=lambda each: each["Names"])
        self.containers = {
            each["Id"]: await engine.call("GET", f"/containers/{each['Id']}/json") for each in listed
        }

    async def _check_health(self) -> set[str]:
        """The health of the running services. A sidecar may end, if it ends well."""
        await self._inspect()
        states = set()
        for name, each in self.containers.items():
            state, service = each["State"], each["Config"]["Labels"][_SERVICE]
            health = (state.get("Health") or {}) if state["Running"] else {}
            states.add(health.get("Status", ""))
            if health.get("Status") == "unhealthy":
                said = "".join(check["Output"] for check in (health.get("Log") or ())[-1:])
                problem = f"failed its healthcheck ({said.strip()[-500:] or 'no output'})"
            elif state["Status"] == "exited" and (state["ExitCode"] or service == MAIN):
                problem = f"exited with code {state['ExitCode']}"
            else:
                continue
            raise SetupError(
                f"{self.file}: service {service} {problem}. Correct it.\n{await self._output(name)}"
            )
        return states

    async def _output(self, container: str) -> str:
        with suppress(SandboxError):
            path = f"/containers/{container}/logs"
            data = bytearray(await self.site.engine.call("GET", path, stdout=1, stderr=1, tail=30))
            if not self.containers[container]["Config"]["Tty"]:
                data = bytearray().join(frame[1] for frame in iter(lambda: take_frame(data), None))
            return data[-8192:].decode(errors="replace").rstrip()
        return ""


class ComposeSandbox(DockerSandbox):
    stack: Stack
    images: Mapping[str, Image]

    async def service(self, name: str) -> tuple[Sandbox, Image]:
        found = self.stack.first(name)
        image = _running(self.images[name], found)
        return Container(self.stack.site, found["Id"], image), image

    async def lost_service(self) -> str | None:
        return await self.stack.lost_service()

    async def stop_main(self) -> None:
        """Stopped and not removed, since a sidecar may share its volumes or namespaces."""
        Container.hang_up(self)
        engine = self.stack.site.engine
        await engine.call("POST", f"/containers/{self.name}/kill", ignore=[409])
        await engine.call("POST", f"/containers/{self.name}/wait")

    async def let_go(self) -> None:
        await super().let_go()
        await self.stack.dismiss_janitor()

    async def _clear(self) -> None:
        await self.stack.remove()


def _running(image: Image, container: Json) -> Image:
    return describe(image.ref, container["Config"], image.arch, image.emulated)


async def start_stack(
    site: ContainerGroup,
    gates: Gates,
    images: Images,
    mounts: Sequence[Mount],
    env: Mapping[str, str],
    log: OutputSink,
) -> ComposeSandbox:
    spec, file = site.spec, site.spec.compose
    assert file
    sizes = {"CPUS": f"{spec.cpus or 0:g}", "MEMORY": f"{spec.memory_mb or 0}M"}
    project = await read_project(file, {**spec.env, **sizes}, spec.allow, host_env())
    check_privileges(project, file, spec.allow)
    task = images.stacks.get(file) or ImageSpec(spec.name, compose=file)
    made = await make_images(images, project, task, spec.image, log)
    for name, service in project["services"].items():
        service["image"] = made[name].ref
        if made[name].emulated:
            service["platform"] = f"linux/{PLATFORM_ARCH[made[name].arch]}"
    user = project["services"][MAIN].get("user")
    layout = Fitting(site, project, file).fit(
        await site.shim_mount(), [await site.mount(m) for m in mounts], env
    )
    stack = Stack(site, file, log)
    try:
        await stack.start(project, layout)
        await gates.guard(stack.namespaces(), stack.peers())
        main = stack.first(MAIN)
        image, channel = _running(made[MAIN], main), None
        if layout.shim_first:
            image = replace(image, user=user or made[MAIN].user, entrypoint=made[MAIN].entrypoint)
            channel = await site.engine.attach(main["Id"])
    except BaseException:
        gates.close()
        with suppress(SandboxError):
            await uncancellable(stack.remove())
        raise
    sandbox = ComposeSandbox(site, main["Id"], image, channel, main["HostConfig"], gates)
    sandbox.stack, sandbox.images = stack, made
    return sandbox
