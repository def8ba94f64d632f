"""Finding and removing local sandboxes from any process, through the folder that each has on the host."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pytest_benchflow.core.backend import Leftover
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.sandbox.local.launcher import finish_launcher, start_launcher
from pytest_benchflow.sandbox.shim.binary import shim_binary
from pytest_benchflow.sandbox.shim.compiler import host_arch

_RECORD_FILE = "note.json"
# The fields of /proc/PID/stat, counted from the one after the program's name.
_STATE_FIELD = 0
_PARENT_FIELD = 1
_START_TIME_FIELD = 19


@dataclass(frozen=True)
class LauncherRecord:
    """The record in a sandbox's folder that says which job and which launcher process it belongs to."""

    job_id: str
    #: The launcher's process id, or 0 before it has started.
    launcher: int = 0
    #: When the launcher started, which tells it from a later process with its id.
    started: str | None = None
    kept: bool = False

    def save(self, scratch: Path) -> None:
        """Write the record into the sandbox's folder."""
        write_atomically(scratch / _RECORD_FILE, to_json(asdict(self)))

    @property
    def running(self) -> bool:
        """Whether the launcher is still alive."""
        return self.started is not None and started_at(self.launcher) == self.started


def sandboxes_folder() -> Path:
    """Return the folder that holds each local sandbox's own."""
    return cache_dir("local", "sandboxes").resolve()


def _read_record(scratch: Path) -> LauncherRecord | None:
    try:
        return LauncherRecord(**json.loads((scratch / _RECORD_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _stat_field(pid: int | str, field: int) -> str | None:
    """Return one field of a process's /proc/PID/stat, or None if the process is gone or a zombie."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return fields[field] if fields and fields[_STATE_FIELD] != "Z" else None


def started_at(pid: int) -> str | None:
    """Return when a living process started, in clock ticks since boot."""
    return _stat_field(pid, _START_TIME_FIELD)


def find_init_pid(launcher: int) -> int | None:
    """Return the host's id for the sandbox's process 1, which is the launcher's child."""
    pids = (path.name for path in Path("/proc").glob("[0-9]*"))
    return next((int(pid) for pid in pids if _stat_field(pid, _PARENT_FIELD) == str(launcher)), None)


def list_leftovers(job_id: str | None) -> list[Leftover]:
    """List the sandboxes that still have a folder, of one job or of all."""
    leftovers = []
    for scratch in sandboxes_folder().iterdir():
        record = _read_record(scratch)
        if record and job_id in (None, record.job_id):
            leftovers.append(Leftover(scratch.name, record.job_id, kept=record.kept and record.running))
    return leftovers


async def remove_sandbox(scratch: Path) -> None:
    """Kill the sandbox whose folder is `scratch`, and see that the folder is removed.

    Once process 1 is dead, the launcher removes the folder. If the launcher is dead too, a new one does.
    """
    record = _read_record(scratch)
    while record and record.running:
        if pid := await asyncio.to_thread(find_init_pid, record.launcher):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.02)
    if scratch.exists():
        # Its files may belong to ids that are ours only inside a user namespace.
        shim = await shim_binary(host_arch())
        launcher = await start_launcher(shim, [("root",), ("remove", scratch)])
        await finish_launcher(launcher)
