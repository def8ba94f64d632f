"""Listing the steps by which the launcher builds a local sandbox, and takes it down again.

launch.c runs them.
"""

import os
import platform
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from pytest_benchflow.core.backend import Mount
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.sandbox.local.system import HOSTNAME, HostSystem, mount_table
from pytest_benchflow.sandbox.shim.connection import MOUNTS_FOLDER

#: An operation of launch.c, then its arguments. One whose name starts with "?" is allowed to fail.
LaunchStep = tuple[str | int | Path, ...]

# The flags of mount(2).
_READ_ONLY = 1
_NO_SETUID = 2
_NO_DEVICES = 4
_NO_EXEC = 8
_DATA_ONLY = _NO_SETUID | _NO_DEVICES | _NO_EXEC
# The flags of clone(2), each of which makes a namespace.
_NEW_MOUNTS = 1 << 17
_NEW_HOSTNAME = 1 << 26
_NEW_IPC = 1 << 27
_NEW_PIDS = 1 << 29
_NEW_NETWORK = 1 << 30

_UPPER_LAYER_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "f2fs", "tmpfs")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
#: The parts of /proc that are made read-only. Where root inside is the host's root too, it could otherwise
#: write to them without any capability.
_KERNEL_CONTROLS = (
    "sys",
    "sysrq-trigger",
    "irq",
    "bus",
    "fs",
    "acpi",
    "scsi",
    "driver",
    "asound",
    "dynamic_debug",
    "mtrr",
)
#: The parts of /proc that are covered with /dev/null.
_KERNEL_SECRETS = (
    "kcore",
    "keys",
    "kmsg",
    "timer_list",
    "kpagecount",
    "kpageflags",
    "kpagecgroup",
    "vmallocinfo",
)
#: Folders that are never masked, because programs need them.
_SYSTEM_FOLDER = re.compile(r"/(etc|usr(/local)?(/(s?bin|lib\w*|share|include))?)?")


@dataclass(frozen=True)
class LaunchPlan:
    """The description from which the launcher builds one sandbox."""

    system: HostSystem
    shim: Path
    #: The sandbox's own folder on the host. All that the sandbox writes lies in it.
    scratch: Path
    mounts: Sequence[Mount] = ()
    hidden: Sequence[Path] = ()
    own_network: bool = True
    max_processes: int = 4096
    #: An archive of an image's changes to start from, and one to save this sandbox's changes in.
    load: Path | None = None
    save: Path | None = None


def kernel_version() -> tuple[int, ...]:
    """Return the running kernel's major and minor version."""
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def as_arguments(steps: Sequence[LaunchStep]) -> list[str]:
    """Flatten steps into the launcher's arguments: each step's count of words, then the words."""
    arguments = []
    for step in steps:
        arguments.append(str(len(step)))
        arguments.extend(str(word) for word in step)
    return arguments


def launch_steps(plan: LaunchPlan) -> list[LaunchStep]:
    """Return every step of a sandbox's life: building it, serving it, saving it and removing it.

    The mount points and links (`scaffold`) are in memory. Only `state`, which holds what the sandbox writes,
    may be on disk.
    """
    scaffold = plan.scratch / "scaffold"
    state = plan.scratch / "state"
    inside = [*_overlay_steps(plan), *_start_steps(plan)]
    namespaces = _NEW_MOUNTS | _NEW_HOSTNAME | _NEW_IPC | _NEW_PIDS
    if plan.own_network:
        namespaces |= _NEW_NETWORK
    steps: list[LaunchStep] = [
        ("root",),
        ("mkdir", scaffold),
        ("mount", "tmpfs", scaffold, 0, "mode=755"),
        ("chdir", scaffold),
    ]
    if _disk_can_hold_upper_layer(plan):
        steps += [("mkdir", state), ("link", state, "state")]
    if plan.load:
        steps.append(("load", plan.load, "state/upper"))
    steps += [("clone", namespaces, len(inside)), *inside]
    if plan.save:
        steps.append(("?save", plan.save, "state/upper"))
    return [*steps, ("chdir", "/"), ("detach", scaffold), ("remove", state), ("remove", plan.scratch)]


def _disk_can_hold_upper_layer(plan: LaunchPlan) -> bool:
    """Whether the sandbox's folder can hold an overlay's writable layer. If not, memory holds it.

    A container's root cannot, nor a network share, nor a folder that is itself under one of the overlays.
    """
    table = mount_table()
    file_system = next((table[parent] for parent in plan.scratch.parents if parent in table), None)
    under_overlay = any(plan.scratch.is_relative_to(folder) for folder in plan.system.overlays)
    return file_system in _UPPER_LAYER_FILE_SYSTEMS and not under_overlay


def _paths_to_mask(plan: LaunchPlan) -> list[Path]:
    """Return the private paths that lie inside a folder that the sandbox sees, without nested ones."""
    shown = (Path("/etc"), *plan.system.overlays)
    wanted = {path.resolve() for path in (Path.home(), Path.cwd(), cache_dir(), *plan.hidden)}
    inside = {
        path
        for path in wanted
        if any(top in path.parents for top in shown) and not _SYSTEM_FOLDER.fullmatch(str(path))
    }
    return sorted(path for path in inside if inside.isdisjoint(path.parents))


def _overlay_steps(plan: LaunchPlan) -> Iterator[LaunchStep]:
    """Yield the steps that mount the sandbox's root, and an overlay on each host folder that shows in it.

    Layers are named through links, since a mount's options cannot hold every path.
    """
    yield "link", plan.system.base, "base"
    yield "mkdir", "root"
    for path in _paths_to_mask(plan):
        yield "mkdir", f"mask{path.parent}"
        yield "whiteout", f"mask{path}"
    for number, folder in enumerate((Path("/"), *plan.system.overlays)):
        upper = f"state/upper/{quote(os.fsencode(folder), safe='')}"
        work = f"state/work{number}"
        lowers = {f"mask{number}": f"mask{folder}", f"base{number}": f"base{folder}"}
        if number > 0:  # The host's own root is no layer.
            lowers[f"host{number}"] = str(folder)
        yield "mkdir", upper
        yield "mkdir", work
        yield "mkdir", f"mask{folder}"
        for name, target in lowers.items():
            yield "link", target, name
        # `volatile` avoids the sync of the host's whole disk that would end each sandbox.
        options = f"lowerdir={':'.join(lowers)},upperdir={upper},workdir={work},userxattr,volatile"
        yield "mount", "overlay", f"root{folder}", 0, options


def _start_steps(plan: LaunchPlan) -> Iterator[LaunchStep]:
    """Yield the steps that enter the new root, mount /proc, /dev and our folders, and start the shim.

    The mounts come after the pivot, when a link that the image planted can lead nowhere on the host.
    """
    host = f"/.host-{secrets.token_hex(8)}"
    yield "pivot", "root", host[1:]
    yield "mount", "proc", "/proc", _DATA_ONLY, ""
    yield "mount", "tmpfs", "/dev", _NO_SETUID, "mode=755,size=64m"
    for name in _DEVICES:
        yield "bind", f"{host}/dev/{name}", f"/dev/{name}"
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        yield "link", f"/proc/self/fd/{number}", f"/dev/{name}"
    yield "link", "/proc/self/fd", "/dev/fd"
    yield "link", "pts/ptmx", "/dev/ptmx"
    yield "mkdir", "/dev/pts"
    yield "mkdir", "/dev/shm"
    yield "mount", "devpts", "/dev/pts", _NO_SETUID | _NO_EXEC, "newinstance,ptmxmode=666,mode=620"
    yield "mount", "tmpfs", "/dev/shm", _NO_SETUID | _NO_DEVICES, "mode=1777"
    yield "hostname", HOSTNAME
    if plan.own_network:
        yield ("loopback",)
        yield "?write", "/proc/sys/net/ipv4/ip_unprivileged_port_start", 0
        yield "?mount", "sysfs", "/sys", _DATA_ONLY | _READ_ONLY, ""
        yield "?mount", "tmpfs", "/sys/firmware", _DATA_ONLY | _READ_ONLY, ""
    if kernel_version() >= (6, 14):  # Before it, this setting is the whole machine's.
        yield "?write", "/proc/sys/kernel/pid_max", plan.max_processes
    if kernel_version() >= (5, 14):  # Before it, the user's processes outside would count.
        yield "?processes", plan.max_processes
    for name in _KERNEL_CONTROLS:
        if Path("/proc", name).exists():
            yield "bind", f"/proc/{name}", f"/proc/{name}"  # Every "bind" is read-only.
    for name in _KERNEL_SECRETS:
        if Path("/proc", name).exists():
            yield "bind", "/dev/null", f"/proc/{name}"
    for file in plan.system.files:
        yield "?bind", f"{host}{file}", file
    for mount in (*plan.mounts, Mount("shim", plan.shim.parent, f"{MOUNTS_FOLDER}/shim")):
        yield "bind", f"{host}{mount.source.resolve()}", mount.target
    yield "detach", host
    yield "rmdir", host
    yield ("ready",)
    yield "serve", f"{MOUNTS_FOLDER}/shim/shim"
