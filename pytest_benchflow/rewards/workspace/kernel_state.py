"""What a sandbox holds besides its files and processes. No archive has it, so a change is only noticed."""

import asyncio
from contextlib import suppress

from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.mount_table import SHARED_MEMORY
from pytest_benchflow.sandbox.records import SandboxFileError

#: Each thing, by its name in a message, with whatever tells whether it has changed.
KernelState = dict[str, object]

_TABLES = {
    "/proc/self/mounts": "the mounts",
    "/proc/sys/kernel/hostname": "the host name",
    "/proc/sysvipc/shm": "System V shared memory",
    "/proc/sysvipc/msg": "System V message queues",
    "/proc/sysvipc/sem": "System V semaphores",
}


async def read_kernel_state(sandbox: LiveSandbox) -> KernelState:
    """The kernel's tables, and what lies in `/dev`, which has the POSIX message queues too."""
    state: KernelState = {}

    async def read_table(path: str) -> None:
        with suppress(SandboxFileError):
            state[_TABLES[path]] = await sandbox.read_file(path, follow=True)

    async def list_devices() -> None:
        with suppress(SandboxFileError):
            for path, entry in (await sandbox.scan(["/dev"], prune=[SHARED_MEMORY, "/dev/pts"])).items():
                # A device's times change as it is used.
                written_ns = entry.ctime_ns if entry.is_file else None
                state[path] = entry.mode, entry.uid, entry.gid, entry.link, written_ns

    await asyncio.gather(list_devices(), *map(read_table, _TABLES))
    return state


def changed_kernel_state(before: KernelState, after: KernelState) -> list[str]:
    """The names of the things that differ."""
    return [name for name in before.keys() | after.keys() if before.get(name) != after.get(name)]
