"""Sandboxes that are one container."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_benchflow.core.backend import Image, Mount, Network, Process, Sandbox, SandboxSpec
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.container_group import SHIM, ContainerGroup
from pytest_benchflow.sandbox.docker.engine import AttachedProcess, EngineError, Json, uncancellable
from pytest_benchflow.sandbox.docker.gate import Gates, is_gated
from pytest_benchflow.sandbox.shim.handover import SIBLING_CAPABILITIES

#: What a sibling takes over from the settings of the container that it joins.
_SHARED = ("NanoCpus", "Memory", "MemorySwap", "PidsLimit", "Ulimits", "Devices", "DeviceRequests", "CapDrop")


class Container:
    """A running container with the shim in it."""

    def __init__(
        self, site: ContainerGroup, name: str, image: Image, channel: AttachedProcess | None = None
    ) -> None:
        #: What the container really runs with, which can differ from the image that was asked for.
        self.image = image
        self.name = name
        self._site = site
        self._channel = channel
        self._streams = [channel] if channel else []

    async def shim(self) -> Process:
        return self._channel or await self.spawn([SHIM, "serve"])

    async def spawn(self, argv: Sequence[str]) -> Process:
        stream = await self._site.engine.execute(self.name, list(argv))
        self._streams = [stream, *(each for each in self._streams if not each.closed)]
        return stream

    async def stop(self) -> None:
        self.hang_up()
        await uncancellable(self._site.remove(self.name))

    def hang_up(self) -> None:
        for stream in self._streams:
            stream.close()


class DockerSandbox(Container):
    """The container that the agent works in. `host` is its `HostConfig`."""

    def __init__(
        self,
        site: ContainerGroup,
        name: str,
        image: Image,
        channel: AttachedProcess | None,
        host: Json,
        gates: Gates,
    ) -> None:
        super().__init__(site, name, image, channel)
        self._host = host
        self._gates = gates
        self._ended = False

    async def set_network(self, network: Network) -> None:
        await self._gates.apply(network)

    async def sibling(self) -> Sandbox:
        main, own = f"container:{self.name}", self._host
        host = {
            **{key: own[key] for key in (*_SHARED, "Privileged") if own.get(key)},
            "PidMode": main,
            "NetworkMode": main,
            **({"IpcMode": main} if own.get("IpcMode") == "shareable" else {}),
            "CapAdd": sorted({*SIBLING_CAPABILITIES, *(own.get("CapAdd") or ())}),
            "SecurityOpt": ["apparmor=unconfined", "label=disable"],
        }
        name, channel = await self._site.start("view", "serve", host, as_list(self.image.env))
        return Container(self._site, name, self.image, channel)

    async def keep(self) -> Sequence[str]:
        kept = f"{labels.KEPT_PREFIX}{self._site.id}"
        await self._site.engine.call("POST", f"/containers/{self.name}/rename", name=kept)
        await self.let_go()
        spec = self._site.spec
        place = ["--user", self.image.user, "--workdir", spec.workdir or self.image.workdir]
        shell = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
        return [*self._site.engine.endpoint.command, "exec", "-it", *place, kept, *shell]

    async def let_go(self) -> None:
        """Close our connections, and never remove it."""
        self._ended = True
        self.hang_up()
        self._site.hang_up()

    async def stop(self) -> None:
        if not self._ended:
            self.hang_up()
            await uncancellable(self._clear())
            self._ended = True

    def hang_up(self) -> None:
        self._gates.close()
        super().hang_up()

    async def _clear(self) -> None:
        await self._site.clear()


def as_list(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]


async def start_container(
    site: ContainerGroup, gates: Gates, mounts: Sequence[Mount], env: Mapping[str, str]
) -> DockerSandbox:
    """The shim is the first process, so a sandbox costs one create, one start and one remove."""
    spec = site.spec
    offline = spec.network.mode == "no-network" and not is_gated(spec)
    # The firewall would be put on the network's owner, which may be the host.
    if is_gated(spec) and (site.options.network or "").partition(":")[0] in ("host", "container", "ns"):
        raise UnsupportedError(
            f"{spec.name}: its network cannot be limited on the shared network {site.options.network!r}. "
            "Drop --bench-sandbox-option network."
        )
    host = {
        "Mounts": [await site.mount(mount) for mount in mounts],
        "NetworkMode": "none" if offline else site.options.network or "bridge",
        "Dns": [str(site.options.dns)] if site.options.dns and not offline else [],
        "IpcMode": "shareable",
        # Raw sockets would pass under the firewall.
        "CapDrop": ["NET_RAW"] if is_gated(spec) else [],
        **limits(site),
    }
    try:
        name, channel = await site.start("", "serve", host, as_list(env))
    except EngineError as error:
        if spec.gpus:
            raise UnsupportedError(
                f"{spec.name}: could not start with {spec.gpus} GPU(s). {error}. Install the NVIDIA "
                "Container Toolkit on the engine's machine, or pass --bench-gpus=0."
            ) from None
        raise
    await gates.guard([name])
    return DockerSandbox(site, name, replace(spec.image, env={**spec.image.env, **env}), channel, host, gates)


def limits(site: ContainerGroup) -> Json:
    """The sandbox's limits as a `HostConfig` has them, less those that this engine cannot enforce."""
    spec, able = site.spec, site.engine.info
    host: Json = {"PidsLimit": site.options.pids_limit} if able.get("PidsLimit") else {}
    if spec.cpus and able.get("CpuCfsQuota"):
        host["NanoCpus"] = round(site.cpus(spec.cpus) * 1e9)
    if spec.memory_mb and able.get("MemoryLimit"):
        host["Memory"] = max(spec.memory_mb, 6) * 2**20
    if spec.storage_mb and limits_storage(able):
        host["StorageOpt"] = {"size": f"{spec.storage_mb}m"}
    if spec.gpus:
        host["DeviceRequests"] = [{"Count": spec.gpus, "Capabilities": [["gpu"]]}]
    return host


def limits_storage(info: Json) -> bool:
    return info.get("Driver") in ("btrfs", "zfs")


async def check_gpu_types(sandbox: Sandbox, spec: SandboxSpec) -> None:
    """An engine cannot be asked for a kind of GPU, so look at what it gave."""
    if not (spec.gpus and spec.gpu_types):
        return
    process, listing = await sandbox.spawn(["nvidia-smi", "--list-gpus"]), b""
    while chunk := await process.read():
        listing += chunk[1]
    found = listing.decode(errors="replace").strip()
    if not any(kind.lower() in found.lower() for kind in spec.gpu_types):
        raise UnsupportedError(
            f"{spec.name}: needs a GPU of type {' or '.join(spec.gpu_types)}, and the engine has: {found}. "
            "Run it on another host."
        )
