"""The processes that an agent leaves running, and ending an agent so that its servers reach the verifier."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, Self

from pytest_benchflow.agents.protocol import BUNDLE_ROOT
from pytest_benchflow.sandbox.records import ProcessInfo, SandboxFileError

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveProcess, LiveSandbox

#: What an agent is doing when it is ended. One that is "finished" has no foreground command, so all that it
#: left is meant to stay. One that was "interrupted" is idle too, but may have left such a command running.
AgentState = Literal["finished", "interrupted", "working"]

_SIGSTOP = 19
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
#: The program that runs the scripts with which Codex's models call tools, as the kernel shortens its name.
_CODEX_SCRIPT_RUNNER = "codex-code-mode"
#: Programs that only pass on a server's output, as in `server | tee log`.
_OUTPUT_FILTERS = ("tee", "cat", "tail", "grep", "sed", "awk", "ts", "logger")
#: A line of a UDP table for a socket that has no peer, with its inode.
_UDP_LISTENER = re.compile(rb"^ *\d+: \S+ 0+:0000 07(?: +\S+){5} +(\d+)", re.MULTILINE)
#: The kernel's tables of sockets besides TCP's, and the line of a socket that waits for clients in each.
_SOCKET_TABLES = {
    "/proc/net/unix": re.compile(rb"^\S+ \S+ \S+ 00010000 \S+ \S+ +(\d+)", re.MULTILINE),
    "/proc/net/udp": _UDP_LISTENER,
    "/proc/net/udp6": _UDP_LISTENER,
}


class AgentProcesses:
    """The processes that descend from a running agent, sorted by what they are. Each set holds pids.

    `helpers` are the pids that it had before its first prompt, such as those of its MCP servers.
    """

    def __init__(
        self, processes: Iterable[ProcessInfo], helpers: Collection[int], listening_sockets: Collection[str]
    ) -> None:
        ordered = sorted(processes, key=lambda process: (process.started, process.pid))
        self._by_pid = {process.pid: process for process in ordered}
        first = {process.pid for process in ordered[:1]}
        #: The agent's own programs.
        self.programs = first | {p.pid for p in ordered if p.argv and p.argv[0].startswith(BUNDLE_ROOT)}
        #: Its programs and its helpers.
        self.own = self.programs | (self._by_pid.keys() & helpers)
        #: Those of them that can start commands while the agent is idle, and that no server needs.
        self.script_runners = {pid for pid in self.own if self._by_pid[pid].name == _CODEX_SCRIPT_RUNNER}
        #: All that it has started since.
        self.started = self._by_pid.keys() - self.own
        #: Those of them that have not detached themselves from it.
        self.attached = {pid for pid in self.started if self._ancestors(pid) & first}
        #: Those that wait for clients on a socket.
        self.listeners = {pid for pid in self.started if _listens(self._by_pid[pid], listening_sockets)}

    @classmethod
    async def of(cls, sandbox: "LiveSandbox", origin: int, helpers: Collection[int] = ()) -> Self:
        """List the processes of the agent whose `LiveProcess.id` is `origin`."""
        processes = [process for process in await sandbox.processes() if process.origin == origin]
        return cls(processes, helpers, await _listening_sockets(sandbox) if len(processes) > 1 else ())

    @property
    def servers(self) -> set[int]:
        """The listeners, with their workers, the programs that launched them and their output's filters."""
        workers = {pid for pid in self.started if self._ancestors(pid) & self.listeners}
        parents = self.launchers | {self._by_pid[pid].parent for pid in self.listeners | self.launchers}
        filters = {
            pid
            for pid in self.started
            if self._by_pid[pid].name in _OUTPUT_FILTERS and self._by_pid[pid].parent in parents
        }
        return self.listeners | workers | self.launchers | filters

    @property
    def launchers(self) -> set[int]:
        """The processes between the agent and a listener, such as a shell or `npm run`."""
        above = {ancestor for pid in self.listeners for ancestor in self._ancestors(pid)}
        return (above & self.started) - self.listeners

    @property
    def commands(self) -> set[int]:
        """The attached processes, less those, like MCP servers, that the agent talks to on stdio."""
        partners = {
            pid
            for pid in self.own | self.attached
            if pid not in self.programs and self._by_pid[pid].parent in self.programs
            if {0, 1} <= dict(self._by_pid[pid].streams).keys()
        }
        return {pid for pid in self.attached - partners if not self._ancestors(pid) & partners}

    def oldest_commands(self, count: int) -> set[int]:
        """The processes of the `count` commands that have been running longest."""
        commands = self.commands
        tops = [p.pid for p in self._by_pid.values() if p.pid in commands and p.parent in self.programs]
        oldest = set(tops[:count])
        return oldest | {pid for pid in commands if self._ancestors(pid) & oldest}

    def would_go_on(self, killed: Collection[int]) -> set[int]:
        """The launchers that could start further commands: shells, and the parents of `killed`."""
        parents = {self._by_pid[pid].parent for pid in killed}
        return {pid for pid in self.launchers if pid in parents or self._by_pid[pid].name in _SHELLS}

    def would_die_with_agent(self, pids: Iterable[int]) -> bool:
        """Whether one of these needs the agent, which holds the other end of its pipe, socket or terminal.

        Codex's commands always need it, since it has the kernel signal them when it exits.
        """
        agent_streams = [stream for pid in self.own for stream in self._by_pid[pid].streams]
        inherited = {target for pid in self.programs for fd, target in self._by_pid[pid].streams if fd <= 2}
        held = {target for _, target in agent_streams} - inherited
        parents = {process.parent for process in self._by_pid.values()}
        for pid in pids:
            process = self._by_pid[pid]
            if process.name in _SHELLS and pid not in parents:
                continue  # The idle shell that many agents keep open.
            if process.parent in self.own and self._by_pid[process.parent].name.startswith("codex"):
                return True
            for target in {target for fd, target in process.streams if fd <= 2} - inherited:
                # The two ends of a socket or a terminal have different names.
                if target in held or target.startswith("socket:"):
                    return True
                if target.startswith("/dev/pts/") and any(name.endswith("ptmx") for name in held):
                    return True
        return False

    def _ancestors(self, pid: int) -> set[int]:
        found: set[int] = set()
        while (pid := self._by_pid[pid].parent) in self._by_pid and pid not in found:
            found.add(pid)
        return found


async def end_agent(
    sandbox: "LiveSandbox",
    process: "LiveProcess",
    *,
    state: AgentState,
    helpers: Collection[int] = (),
    n_background: int = 0,
) -> None:
    """End an agent, and keep what it left running: everything if it finished, and otherwise its servers.

    Detached processes always stay, and so do the `n_background` commands that it says are in the background.
    They are its oldest, since a foreground command holds up the next.

    Where what is kept would die with the agent, the agent stays as well: idle or, if it was still working,
    frozen. It goes when the sandbox does.
    """
    stays = False
    try:
        if not process.has_exited:
            stays = await _spare_leftovers(sandbox, process, state, helpers, n_background)
    finally:
        if stays:
            process.discard_output()
        else:
            process.abandon()
            await process.kill()


async def _spare_leftovers(
    sandbox: "LiveSandbox",
    process: "LiveProcess",
    state: AgentState,
    helpers: Collection[int],
    n_background: int,
) -> bool:
    """Put what should stay out of reach of the kill of the agent's tree, or return True to forgo that kill.

    Killing only the agent's own programs orphans the rest, which the later kill then misses.
    """
    found = await AgentProcesses.of(sandbox, process.id, helpers)
    if process.has_exited:
        return False
    if found.script_runners:
        await sandbox.kill(found.script_runners, signal=_SIGSTOP)
    if state == "finished":
        if found.would_die_with_agent(found.started):
            return True
        if found.started or found.own != found.programs:
            await sandbox.kill(found.programs, descendants=False)
        return False
    if not found.listeners and not n_background:
        return False
    if state == "working":
        await sandbox.kill(found.own, signal=_SIGSTOP)
        found = await AgentProcesses.of(sandbox, process.id, helpers)  # It may have started more meanwhile.
    background = found.oldest_commands(n_background)
    kept = found.servers | background
    stays = found.would_die_with_agent(kept)
    if not stays:
        await sandbox.kill(found.own, descendants=False)
    foreground = found.attached - kept
    # This comes after the agent's end, at which the kernel would hang up on a group with a stopped member.
    await sandbox.kill(found.would_go_on(foreground) & (found.attached - background), signal=_SIGSTOP)
    await sandbox.kill(foreground)
    return stays


async def cpu_ticks(sandbox: "LiveSandbox", pids: Iterable[int]) -> int:
    """The processor time of these processes and their ended children, in hundredths of a second."""
    total = 0
    for pid in pids:
        fields = (await _read_kernel_file(sandbox, f"/proc/{pid}/stat")).rpartition(b")")[2].split()
        total += sum(int(field) for field in fields[11:15] if field.isdigit())
    return total


def _listens(process: ProcessInfo, listening_sockets: Collection[str]) -> bool:
    return bool(process.ports) or any(target in listening_sockets for _, target in process.streams)


async def _listening_sockets(sandbox: "LiveSandbox") -> set[str]:
    """The Unix and UDP sockets that wait for clients, named as in `ProcessInfo.streams`."""
    return {
        f"socket:[{inode.decode()}]"
        for path, line in _SOCKET_TABLES.items()
        for inode in line.findall(await _read_kernel_file(sandbox, path))
    }


async def _read_kernel_file(sandbox: "LiveSandbox", path: str) -> bytes:
    """A file under /proc. It is empty if its process has ended, or the sandbox's kernel lacks it."""
    with suppress(SandboxFileError):
        return await sandbox.read_file(path, follow=True) or b""
    return b""
