"""`LastingShell`, a shell in a sandbox that runs one command after another and keeps its state.

The shell reads a script from its stdin, to which each command adds two lines. The first runs the command
with `eval`. The second saves the shell's state in a file, and prints a random marker on stdout and stderr.
The shell reads that line only after the command has ended, so no output can hold the marker by accident.
If a command ends the shell, the next one gets a new shell that starts from the saved state.
"""

import asyncio
import re
import secrets
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from pytest_benchflow.core.errors import ConfigError, SandboxError
from pytest_benchflow.sandbox.commands import CappedOutput, LiveProcess, refusal_of
from pytest_benchflow.sandbox.live import ExecResult, LiveSandbox, ProcessInfo, SandboxFileError
from pytest_benchflow.sandbox.shim.channel import ERRORS, OUTPUT, decode, encode

#: How long a shell gets to give up a command, before it is killed with it.
_GIVE_UP_SEC = 2
_GIVE_UP_TRIES = 8
#: How long a new shell gets to take on the saved state, and to answer.
_START_SEC = 60
#: Between commands, output is read at this rate at most, so that `yes &` cannot take up the event loop.
_IDLE_BYTES_PER_SEC = 8 << 20
_MAX_STATE_BYTES = 16 << 20
#: SIGVTALRM, which no script has a use for, tells the shell to give up its command.
_GIVE_UP_SIGNAL = 26
_KILLED_EXIT_CODE = 137
_NO_SHELL_EXIT_CODE = 127
#: A marker is followed by a number of this many digits.
_DIGITS = 8

#: bash can leave the loop around a command, though not from a function or a sourced file. sh cannot tell.
_GIVE_UP = r"case ${BASH_VERSION:+bash}${FUNCNAME-}${BASH_SOURCE-} in bash) \break 9999;; *) \exit;; esac"
#: The commands that print the state as a script. Options come before functions, whose syntax may need them.
_PRINT_BASH_STATE = ("shopt -p", "declare -p", "declare -f", "alias -p", "set +o", "umask -p")
_PRINT_SH_STATE = ("set", "export -p", "set +o", "printf 'umask '", "umask")
#: The lines of that script which describe one shell process, or which would end the next one.
_NOT_RESTORED = re.compile(
    r"^(?:(?:declare -\S+ )?(?:BASH(?!_ENV\b|_XTRACEFD\b)(?:_\w+|OPTS|PID)?|COMP_WORDBREAKS|DIRSTACK|EPOCH\w+"
    r"|E?UID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|S?RANDOM|SHELLOPTS|_|_shell_status)(?:=.*)?"
    r"|set -o (?:errexit|noexec|onecmd))\n",
    re.MULTILINE,
)


@dataclass(frozen=True)
class ShellState:
    """What a shell had when it ended, for another to start from."""

    user: str | None
    #: Sets the variables, and in bash the functions and aliases too.
    script: str


class _MarkedOutput:
    """One of the shell's two output streams, which is cut into commands' outputs at the markers."""

    def __init__(self) -> None:
        #: The number that followed the awaited marker, once that has come.
        self.number: int | None = None
        self._marker: re.Pattern[bytes] | None = None
        self._marker_size = 0
        self._output = CappedOutput()
        self._after_marker = CappedOutput()
        #: The last bytes, which may be the start of the marker.
        self._held = b""

    def expect(self, marker: str) -> None:
        self._marker = re.compile(rf"{marker}(\d{{{_DIGITS}}})".encode())
        self._marker_size = len(marker) + _DIGITS

    def add(self, chunk: bytes) -> None:
        if self.number is not None:
            self._after_marker.add(chunk)
            return
        data = self._held + chunk
        if found := self._marker and self._marker.search(data):
            self.number, self._held = int(found[1]), b""
            self._output.add(data[: found.start()])
            self._after_marker.add(data[found.end() :])
        else:
            cut = max(0, len(data) - self._marker_size)
            self._output.add(data[:cut])
            self._held = data[cut:]

    def take(self) -> str:
        """Return the output up to the marker, or all of it if none came. What follows is the next one's."""
        self._output.add(self._held)
        text = str(self._output)
        self._output, self._after_marker = self._after_marker, CappedOutput()
        self.number, self._marker, self._held = None, None, b""
        return text


class _ShellProcess:
    """One running shell. Its own output goes nowhere, and its descriptors 8 and 9 lead to the host."""

    def __init__(self, sandbox: LiveSandbox, process: LiveProcess) -> None:
        self.state_file = f"/tmp/.shell-{secrets.token_hex(8)}"
        self.is_bash = False
        self._sandbox = sandbox
        self._process = process
        #: As the sandbox lists it. None until it has answered.
        self._identity: tuple[int, int] | None = None
        self._last_exit_code = 0
        self._streams = {OUTPUT: _MarkedOutput(), ERRORS: _MarkedOutput()}
        #: Clear from when a script is sent, until its markers have come or the shell has ended.
        self._idle = asyncio.Event()
        self._reader = asyncio.create_task(self._read())

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    async def set_up(self, state: ShellState | None) -> bool:
        """Ready a new shell for commands, with `state` if there is one. False if that ended the shell."""
        opening = f"exec 8>&1 9>&2 >/dev/null 2>&1; (umask 077; : >{self.state_file})"
        pid = await self._ask(f'{opening}; printf %s "${{BASH_VERSION:+is-bash}}" >&8', "$$")
        self.is_bash = self._take_output()[0].endswith("is-bash")
        self._identity = next((_identity(each) for each in await self._family() if each.pid == pid), None)
        # With `set -m` each job has a process group, so a script's `kill 0` spares earlier commands' servers.
        lines = ["set -m; shopt -s expand_aliases"] if self.is_bash else []
        if state:
            inherited = [
                name for name in ("HOME", *self._sandbox.env) if re.fullmatch(r"(?a)[^\W\d]\w*", name)
            ]
            lines += [
                f"command unset {' '.join(inherited)}",
                rf"\command eval {shlex.quote(_NOT_RESTORED.sub('', state.script))} </dev/null",
                r'\command set -- "${OLDPWD-}"; \command cd "$PWD" || \command cd .; OLDPWD=$1; \shift',
            ]
        lines += [rf"\command trap {shlex.quote(self._saving)} EXIT", self._saving]
        answer = await self._ask("\n".join(lines), "0")
        self._take_output()
        return answer is not None

    async def run(self, command: str, timeout_sec: float | None) -> ExecResult | None:
        """Run a command to its end or its time limit. None if the shell had ended before it."""
        earlier = {_identity(each) for each in await self._family()}
        if self.has_ended or self._identity not in earlier:
            return None
        last_status = rf"(\exit {self._last_exit_code}) && \:; " if self._last_exit_code else ""
        script = (
            rf"\command trap {shlex.quote(_GIVE_UP)} {_GIVE_UP_SIGNAL}; for _ in 1; do {last_status}"
            rf"\command eval {shlex.quote(command)} </dev/null >&8 2>&9 8>&- 9>&-; done"
            f"\n_shell_status=$?; \\command set +e; {self._saving}"
        )
        start = time.monotonic()
        # A task of its own, so that no cancellation leaves half of the script unsent.
        asking = asyncio.create_task(self._ask(script, '"$_shell_status"'))
        timed_out = False
        try:
            await asyncio.wait([asking], timeout=timeout_sec)
            if timed_out := not asking.done():
                await self._kill_command(asking, earlier)
            code = await asking
            if code is None:
                code = await self._process.wait()
        except asyncio.CancelledError:
            killing = asyncio.gather(self._kill_command(asking, earlier), return_exceptions=True)
            while not killing.done():  # A second cancellation must not leave the command running.
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([killing])
            raise
        finally:
            asking.cancel()
            stdout, stderr = self._take_output()
        self._last_exit_code = _KILLED_EXIT_CODE if timed_out else code
        return ExecResult(self._last_exit_code, stdout, stderr, timed_out, time.monotonic() - start)

    async def end(self) -> None:
        """Kill the shell alone. What it started runs on, and its output is thrown away from now on."""
        try:
            if self._identity is None:
                await self._process.kill()
            elif self._identity in map(_identity, await self._family()):
                await self._sandbox.kill([self._identity[0]], descendants=False)
        finally:
            self._process.abandon()
        await asyncio.wait([self._reader])

    @property
    def _saving(self) -> str:
        """The line that writes the state file. Each command opens it, so a DEBUG trap's output stays out."""
        first, *others = _PRINT_BASH_STATE if self.is_bash else _PRINT_SH_STATE
        appending = "".join(rf"; \command {each} >>{self.state_file}" for each in others)
        return rf"\command {first} >|{self.state_file}{appending}"

    async def _ask(self, script: str, number: str) -> int | None:
        """Run a script, and return the value of the word `number` after it. None if the shell ended."""
        marker = secrets.token_hex(16)
        for stream in self._streams.values():
            stream.expect(marker)
        printing = rf"\command printf {marker}%0{_DIGITS}d {number}"
        if not self.has_ended:
            self._idle.clear()
            ending = rf"{printing} >&8; {printing} >&9; \command unset _shell_status"
            await self._process.write(encode(f"{script}; {ending}\n"))
            await self._idle.wait()
        return self._streams[OUTPUT].number

    def _take_output(self) -> tuple[str, str]:
        return self._streams[OUTPUT].take(), self._streams[ERRORS].take()

    async def _read(self) -> None:
        """Read the output for as long as the shell lives, so that no background job blocks on writing."""
        try:
            with suppress(SandboxError):  # Whoever next asks the sandbox for anything gets the same error.
                while chunk := await self._process.read():
                    source, data = chunk
                    self._streams[source].add(data)
                    if self._idle.is_set():
                        await asyncio.sleep(len(data) / _IDLE_BYTES_PER_SEC)
                    elif all(stream.number is not None for stream in self._streams.values()):
                        self._idle.set()
        finally:
            self._idle.set()

    async def _kill_command(self, asking: asyncio.Task[int | None], earlier: set[tuple[int, int]]) -> None:
        """Kill all that the running command started, and have the shell skip the rest of the command.

        `earlier` are the processes from before the command. A shell that does not obey is killed too.
        """
        assert self._identity
        # The signal is lost on a shell that has not yet begun the command, so it is sent again and again.
        for _ in range(_GIVE_UP_TRIES):
            if _is_substituting(await self._family(), self._identity[0]) or asking.done():
                break
            await self._sandbox.kill([self._identity[0]], signal=_GIVE_UP_SIGNAL)
            await self._kill_started_since(earlier)
            await asyncio.wait([asking], timeout=_GIVE_UP_SEC / _GIVE_UP_TRIES)
        if not asking.done():
            await self.end()
        await self._kill_started_since(earlier)

    async def _kill_started_since(self, earlier: set[tuple[int, int]]) -> None:
        """Kill the processes that are not among `earlier`, and that no earlier background job started."""
        family = {each.pid: each for each in await self._family() if _identity(each) != self._identity}
        tops = [each for each in family.values() if each.parent not in family]
        if new := [each.pid for each in tops if _identity(each) not in earlier]:
            await self._sandbox.kill(new)

    async def _family(self) -> list[ProcessInfo]:
        """The shell and every process that descends from it, detached or not."""
        return [each for each in await self._sandbox.processes() if each.origin == self._process.id]


def _identity(process: ProcessInfo) -> tuple[int, int]:
    """A process's pid and start time, since a pid can be used again."""
    return process.pid, process.started


def _is_substituting(family: list[ProcessInfo], shell_pid: int) -> bool:
    """Whether the shell is reading the output of a `$(...)`, from a pipe that it opened for this command.

    If only that were killed, the shell would run the command around it, as in `rm -r "$(slow)/"`.
    """
    shell = next((each for each in family if each.pid == shell_pid), None)
    pipes = [name for _, name in shell.streams if name.startswith("pipe:")] if shell else []
    return len(set(pipes)) > 3  # Those of its stdin, stdout and stderr.


class LastingShell:
    """A shell that keeps its folder, variables, functions and background jobs from one command to the next.

    It is bash, or sh where the sandbox has none, and starts at the first command. `state` is what an earlier
    one left, and is used if that had the same user.
    """

    def __init__(self, sandbox: LiveSandbox, user: str | None, state: ShellState | None = None) -> None:
        self._sandbox = sandbox
        self._user = user
        self._state = state if state and state.user == user else None
        self._shell: _ShellProcess | None = None
        self._one_at_a_time = asyncio.Lock()
        self._is_closed = False

    async def run(self, command: str, timeout_sec: float | None) -> ExecResult:
        """Run a command after those that came before it. If the shell ends, the result's stderr says so."""
        if refusal := refusal_of(command):
            return refusal
        async with self._one_at_a_time:
            note = ""
            result = await self._shell.run(command, timeout_sec) if self._shell else None
            if result is None:
                note = await self._retire()
                self._shell = await self._start()
                result = await self._shell.run(command, timeout_sec) if self._shell else None
            if result is None:  # An earlier command may be to blame, so the work must still be graded.
                return ExecResult(_NO_SHELL_EXIT_CODE, "", "The sandbox has no bash or sh that starts.\n")
            if self._shell and self._shell.has_ended and not self._is_closed:
                note = await self._retire()
            gap = "\n" if note and result.stderr and not result.stderr.endswith("\n") else ""
            return replace(result, stderr=result.stderr + gap + note)

    async def close(self) -> ShellState | None:
        """End the shell and return its state. Only what the commands made stays in the sandbox."""
        self._is_closed = True
        if self._shell:
            await self._shell.end()
        async with self._one_at_a_time:
            await self._retire()
        return self._state

    async def _start(self) -> _ShellProcess | None:
        """Start a shell from the saved state, or from nothing if that state ends a shell or holds it up.

        None where no shell starts at all.
        """
        for state in dict.fromkeys([self._state, None]):
            self._require_open()
            # Text runs in bash or else in sh, whose name is then `$0`. The folder may have been removed.
            opening = f'cd {shlex.quote(self._sandbox.workdir)} 2>/dev/null; unset OLDPWD; exec "$0"'
            shell = _ShellProcess(self._sandbox, await self._sandbox.spawn(opening, user=self._user, cwd="/"))
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_START_SEC):
                        if await shell.set_up(state):
                            self._require_open()
                            return shell
            except BaseException:
                with suppress(SandboxError):
                    await self._remove(shell)
                raise
            await self._remove(shell)
        return None

    async def _retire(self) -> str:
        """Take the state from the present shell, remove the shell, and return the line that says so."""
        shell = self._shell
        if shell is None:
            return ""
        saved = None
        with suppress(SandboxFileError):
            saved = await self._sandbox.read_file(shell.state_file, _MAX_STATE_BYTES)
        await self._remove(shell)
        self._shell = None
        self._state = ShellState(self._user, decode(saved)) if saved else None
        if not saved:
            return "[The shell ended, and was restarted. Its working folder and variables are lost.]\n"
        kept = "folder, variables and functions" if shell.is_bash else "folder and variables"
        return (
            f"[The shell ended, and was restarted with its last saved {kept}. "
            "Earlier background jobs run on, but `jobs` and `wait` no longer know them.]\n"
        )

    async def _remove(self, shell: _ShellProcess) -> None:
        await shell.end()
        with suppress(SandboxFileError):
            await self._sandbox.remove(shell.state_file)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ConfigError("The shell has ended, since its step is being graded. Await that first.")
