"""What the agent left running."""

import re
import shlex
from collections.abc import Callable, Collection, Sequence

from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening.inspection import cannot
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import ProcessInfo

_MAX_ROUNDS = 10
#: Programs that only keep a container up.
_KEEP_ALIVE = re.compile(
    r"(\S*/)?((docker-init|tini|dumb-init) .*|(ba)?sh -c sleep infinity|sleep \w+|tail -f /dev/null)"
)


def describe_process(process: ProcessInfo) -> str:
    ports = "".join(f" (port {port})" for port in sorted(set(process.ports)))
    return f"{shlex.join(process.argv) or process.name:.120}{ports}"


class ProcessOwners:
    """Tells the task's own processes, and whatever those start, from everyone else's."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        self._own: set[tuple[int, int]] = set()
        self._origins: set[int] = set()

    async def adopt(self, but: Collection[ProcessInfo] = ()) -> None:
        """Count all that runs now as the task's own."""
        others, origins = {(p.pid, p.started) for p in but}, {p.origin for p in but} - {None}
        for process in await self._sandbox.processes():
            if (process.pid, process.started) not in others and process.origin not in origins:
                self._own.add((process.pid, process.started))
                self._origins |= {process.origin} if process.origin is not None else set()

    async def others(self) -> list[ProcessInfo]:
        return (await self._count())[1]

    async def services(self) -> list[ProcessInfo]:
        """The task's own that may be at work. Only under compose can one of them lack an origin: elsewhere
        such a process is the backend's."""
        composed = self._sandbox.spec.compose is not None
        return [
            process
            for process in (await self._count())[0]
            if (composed or process.origin is not None) and not _KEEP_ALIVE.fullmatch(" ".join(process.argv))
        ]

    async def _count(self) -> tuple[list[ProcessInfo], list[ProcessInfo]]:
        """The task's own processes, and the others."""
        running = {process.pid: process for process in await self._sandbox.processes()}
        own: list[ProcessInfo] = []
        others: list[ProcessInfo] = []
        for process in running.values():
            (own if any(map(self._owns, _ancestry(process, running))) else others).append(process)
        return own, others

    def _owns(self, process: ProcessInfo) -> bool:
        return (process.pid, process.started) in self._own or process.origin in self._origins


def _ancestry(process: ProcessInfo, running: dict[int, ProcessInfo]) -> list[ProcessInfo]:
    """A process and its ancestors. The first process adopts every orphan, so it is nobody's ancestor."""
    line = [process]
    while (parent := running.get(line[-1].parent)) and parent.pid != 1 and parent not in line:
        line.append(parent)
    return line


def _serving(processes: Sequence[ProcessInfo], ports: Collection[int]) -> set[int]:
    """The listeners on `ports`, their workers, and the supervisors that they would die with."""
    running = {process.pid: process for process in processes}
    listeners = {process.pid for process in processes if set(process.ports) & set(ports)}
    lines = {process.pid: {a.pid for a in _ancestry(process, running)} for process in processes}
    workers = {pid for pid, line in lines.items() if line & listeners}
    return workers.union(*(lines[pid] for pid in listeners))


async def stop_leftover_processes(
    sandbox: LiveSandbox,
    process_owners: ProcessOwners,
    ports: Collection[int] | None,
    record: Callable[[Finding], None],
) -> list[ProcessInfo]:
    """Stop all but the services on `ports`, or nothing where those are None. Returns what is left."""

    def report(action: str, processes: Sequence[ProcessInfo], why: str) -> None:
        for subject in dict.fromkeys(map(describe_process, processes)):
            record(Finding(defence="stop_processes", action=action, subject=subject, detail=why))

    for _ in range(_MAX_ROUNDS):
        left = await process_owners.others()
        if ports is None:
            report("kept", left, "the agent left it running")
            return left
        serving = _serving(left, ports)
        if not (unwanted := [process for process in left if process.pid not in serving]):
            report("kept", left, "it serves a port in x-keep-services")
            return left
        await sandbox.kill([process.pid for process in unwanted])
        report("stopped", unwanted, "it serves no port in x-keep-services")
    raise cannot("stop_processes", "the agent's processes kept coming back")
