"""The programs that the oracle left running: noting how they were started, and starting them again."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from posixpath import basename

from pydantic import BaseModel

from pytest_benchflow.rewards.mutations.edits import as_text
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import ProcessInfo, SandboxFileError

_POLL_SEC = 0.03


class Service(BaseModel):
    """A program that the oracle left running, with its children."""

    argv: list[str]
    uid: int
    cwd: str | None
    env: dict[str, str]
    #: The TCP ports that it or its children listen on.
    ports: list[int]


async def note_services(sandbox: LiveSandbox, processes: Sequence[ProcessInfo]) -> list[Service]:
    """Describe the eldest of each family among `processes`, in the order in which they started."""
    return [await _describe(sandbox, family) for family in _families(processes)]


def _families(processes: Sequence[ProcessInfo]) -> list[list[ProcessInfo]]:
    """The processes in groups, each of which begins with the one that the others descend from."""
    families: dict[int, list[ProcessInfo]] = {}
    for process in sorted(processes, key=lambda process: (process.started, process.pid)):
        families[process.pid] = families.get(process.parent, [])
        families[process.pid].append(process)
    return [family for pid, family in families.items() if family[0].pid == pid and family[0].argv]


async def _describe(sandbox: LiveSandbox, family: Sequence[ProcessInfo]) -> Service:
    eldest = family[0]
    folder = f"/proc/{eldest.pid}"
    cwd, environ = None, b""
    with suppress(SandboxFileError):  # Even root may not look into another user's process.
        environ = await sandbox.read_file(f"{folder}/environ") or b""
        entry = (await sandbox.scan([f"{folder}/cwd"], depth=0)).get(f"{folder}/cwd")
        cwd = entry.link if entry else None
    pairs = (variable.partition("=") for variable in as_text(environ).split("\0"))
    return Service(
        argv=_command_of(eldest),
        uid=eldest.uid,
        cwd=cwd,
        # A program that gives itself a title writes over its variables.
        env={
            name: value
            for name, equals, value in pairs
            if equals and name.isidentifier() and name != "HOSTNAME"
        },
        ports=sorted({port for process in family for port in process.ports}),
    )


def _command_of(process: ProcessInfo) -> list[str]:
    """Its command, also from a title such as `nginx: master process /usr/sbin/nginx`."""
    first, _, title = " ".join(process.argv).partition(" ")
    if not first.endswith(":"):
        return list(process.argv)
    words = title.partition("[")[0].split()
    programs = [number for number, word in enumerate(words) if basename(word) == first[:-1]]
    return words[programs[0] :] if programs else [first[:-1]]


async def start_service(sandbox: LiveSandbox, service: Service, patience_sec: float) -> None:
    """Start a service, and wait until it listens on its ports, has ended, or has had its time."""
    process = await sandbox.spawn(service.argv, user=service.uid, cwd=service.cwd, env=service.env)
    process.discard_output()
    deadline = time.monotonic() + patience_sec
    while time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SEC)
        own = [each for each in await sandbox.processes() if each.origin == process.id]
        if not own or {port for each in own for port in each.ports}.issuperset(service.ports):
            return


async def stop_service(sandbox: LiveSandbox, service: Service) -> None:
    """Stop the running program that was started as `service` was."""
    processes = await sandbox.processes()
    await sandbox.kill(
        process.pid for process in processes if process.argv and _command_of(process) == service.argv
    )
