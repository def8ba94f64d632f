"""Sandboxes that are one container."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_benchflow.core.backend import Image, Mount, Network, Process, Sandbox, SandboxSpec
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.container_group import SHIM, ContainerGroup
from pytest_benchflow.sandbox.docker.engine import AttachedProcess, EngineError, Json, uncancellable
from pytest_benchflow.sandbox.docker.gate import NetworkGates, is_always_offline, is_gated
from pytest_benchflow.sandbox.shim.handover import SIBLING_CAPABILITIES

#: What a sibling takes over from the settings of the container that it joins.
_SIBLING_INHERITS = (
    "NanoCpus",
    "Memory",
    "MemorySwap",
    "PidsLimit",
    "Ulimits",
    "Devices",
    "DeviceRequests",
    "CapDrop",
)
#: The engine refuses a lower memory limit.
_MIN_MEMORY_MB = 6


class Container:
    """A running container with the shim in it."""

    def __init__(
        self, group: ContainerGroup, name: str, image: Image, channel: AttachedProcess | None = None
    ) -> None:
        #: What the container really runs with, which can differ from the image that was asked for.
        self.image = image
        self.name = name
        self._group = group
        self._channel = channel
        self._streams = [channel] if channel else []

    async def shim(self) -> Process:
        """The shim's streams: those of the container's first process, or else of a new one."""
        return self._channel or await self.spawn([SHIM, "serve"])

    async def spawn(self, argv: Sequence[str]) -> Process:
        stream = await self._group.engine.execute(self.name, list(argv))
        self._streams = [stream, *(each for each in self._streams if not each.closed)]
        return stream

    async def stop(self) -> None:
        self.close_streams()
        await uncancellable(self._group.remove(self.name))

    def close_streams(self) -> None:
        """Close our streams to the container. A shim that is its first process then exits."""
        for stream in self._streams:
            stream.close()


class DockerSandbox(Container):
    """The container that the agent works in. `host_config` is its `HostConfig` in the engine's API."""

    def __init__(
        self,
        group: ContainerGroup,
        name: str,
        image: Image,
        channel: AttachedProcess | None,
        host_config: Json,
        gates: NetworkGates,
    ) -> None:
        super().__init__(group, name, image, channel)
        self._host_config = host_config
        self._gates = gates
        self._ended = False

    async def set_network(self, network: Network) -> None:
        await self._gates.apply(network)

    async def sibling(self) -> Sandbox:
        """Start a container in this one's process and network namespaces, whose shim may mount."""
        main = f"container:{self.name}"
        host_config = {
            key: self._host_config[key]
            for key in (*_SIBLING_INHERITS, "Privileged")
            if self._host_config.get(key)
        }
        host_config["PidMode"] = main
        host_config["NetworkMode"] = main
        if self._host_config.get("IpcMode") == "shareable":
            host_config["IpcMode"] = main
        host_config["CapAdd"] = sorted({*SIBLING_CAPABILITIES, *(self._host_config.get("CapAdd") or ())})
        host_config["SecurityOpt"] = ["apparmor=unconfined", "label=disable"]
        name, channel = await self._group.start("view", "serve", host_config, _env_list(self.image.env))
        return Container(self._group, name, self.image, channel)

    async def keep(self) -> Sequence[str]:
        """Rename the container to mark it as kept, and return the command that opens a shell in it."""
        kept_name = f"{labels.KEPT_PREFIX}{self._group.id}"
        await self._group.engine.call("POST", f"/containers/{self.name}/rename", name=kept_name)
        await self.release()
        spec = self._group.spec
        user_and_workdir = ["--user", self.image.user, "--workdir", spec.workdir or self.image.workdir]
        shell = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
        return [*self._group.engine.endpoint.command, "exec", "-it", *user_and_workdir, kept_name, *shell]

    async def release(self) -> None:
        """Close our connections, and give up the sandbox: `stop` will not remove it."""
        self._ended = True
        self.close_streams()
        self._group.close_streams()

    async def stop(self) -> None:
        if not self._ended:
            self.close_streams()
            await uncancellable(self._remove_all())
            self._ended = True

    def close_streams(self) -> None:
        self._gates.close()
        super().close_streams()

    async def _remove_all(self) -> None:
        await self._group.remove_all()


def _env_list(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]


async def start_container(
    group: ContainerGroup, gates: NetworkGates, mounts: Sequence[Mount], env: Mapping[str, str]
) -> DockerSandbox:
    """Start a sandbox of one container, with its network limited as its spec asks.

    The shim is the first process, so a sandbox costs one create, one start and one remove.
    """
    spec = group.spec
    offline = is_always_offline(spec)
    # The firewall would be put on the network's owner, which may be the host.
    if is_gated(spec) and (group.options.network or "").partition(":")[0] in ("host", "container", "ns"):
        raise UnsupportedError(
            f"{spec.name}: its network cannot be limited on the shared network {group.options.network!r}. "
            "Drop --bench-sandbox-option network."
        )
    host_config = {
        "Mounts": [await group.mount(mount) for mount in mounts],
        "NetworkMode": "none" if offline else group.options.network or "bridge",
        "Dns": [str(group.options.dns)] if group.options.dns and not offline else [],
        "IpcMode": "shareable",
        # Raw sockets would pass under the firewall.
        "CapDrop": ["NET_RAW"] if is_gated(spec) else [],
        **resource_limits(group),
    }
    try:
        name, channel = await group.start("", "serve", host_config, _env_list(env))
    except EngineError as error:
        if spec.gpus:
            raise UnsupportedError(
                f"{spec.name}: could not start with {spec.gpus} GPU(s). {error}. Install the NVIDIA "
                "Container Toolkit on the engine's machine, or pass --bench-gpus=0."
            ) from None
        raise
    await gates.guard([name])
    return DockerSandbox(
        group, name, replace(spec.image, env={**spec.image.env, **env}), channel, host_config, gates
    )


def resource_limits(group: ContainerGroup) -> Json:
    """The sandbox's limits as a `HostConfig` has them, less those that this engine cannot enforce."""
    spec = group.spec
    info = group.engine.info
    host_config: Json = {}
    if info.get("PidsLimit"):
        host_config["PidsLimit"] = group.options.pids_limit
    if spec.cpus and info.get("CpuCfsQuota"):
        host_config["NanoCpus"] = round(group.clamp_cpus(spec.cpus) * 1e9)
    if spec.memory_mb and info.get("MemoryLimit"):
        host_config["Memory"] = max(spec.memory_mb, _MIN_MEMORY_MB) * 2**20
    if spec.storage_mb and can_limit_storage(info):
        host_config["StorageOpt"] = {"size": f"{spec.storage_mb}m"}
    if spec.gpus:
        host_config["DeviceRequests"] = [{"Count": spec.gpus, "Capabilities": [["gpu"]]}]
    return host_config


def can_limit_storage(info: Json) -> bool:
    """Whether the storage driver of the engine with this `info` can limit a container's disk."""
    return info.get("Driver") in ("btrfs", "zfs")


async def check_gpu_types(sandbox: Sandbox, spec: SandboxSpec) -> None:
    """Raise unless the sandbox has a GPU of a type that `spec` asks for.

    An engine cannot be asked for a type of GPU, so this looks at what it gave.
    """
    if not (spec.gpus and spec.gpu_types):
        return
    process = await sandbox.spawn(["nvidia-smi", "--list-gpus"])
    listing = b""
    while chunk := await process.read():
        listing += chunk[1]
    found = listing.decode(errors="replace").strip()
    if not any(kind.lower() in found.lower() for kind in spec.gpu_types):
        raise UnsupportedError(
            f"{spec.name}: needs a GPU of type {' or '.join(spec.gpu_types)}, and the engine has: {found}. "
            "Run it on another host."
        )
