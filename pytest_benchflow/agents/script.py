"""Script agents: a program is run for each prompt, which it reads on stdin and answers on stdout."""

import asyncio
import hashlib
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pytest_benchflow.agents import environment, skills
from pytest_benchflow.agents.leftovers import end_agent
from pytest_benchflow.agents.protocol import AgentContext, AgentPlan, AgentSetup, Conversation, LibcProbe
from pytest_benchflow.agents.settings import endpoint_if_asked, refuse_settings
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image, Mount, OutputSink
from pytest_benchflow.core.errors import AgentError, AgentInstallError, BenchError, ConfigError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import clean_script, to_json

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveProcess

MAX_SCRIPT_BYTES = 256 * 2**20
#: The answer is at most this much of the end of stdout.
MAX_ANSWER_BYTES = 2**20
_INTERPRETERS = {".py": "python3", ".js": "node", ".mjs": "node", ".pl": "perl", ".rb": "ruby"}
_ELF = b"\x7fELF"
#: The kernel reads no more of a `#!` line than this.
_SHEBANG_BYTES = 256
#: The shell's exit codes for a program that is not executable, and for one that is not found.
_COULD_NOT_RUN = (126, 127)
_STDOUT = 1


async def require_programs(
    context: AgentContext, agent: str, programs: Sequence[str], env: Mapping[str, str]
) -> None:
    """Raise `AgentInstallError` unless the agent's user can find each program in the sandbox.

    A missing program would otherwise look like the agent's failure, and score 0.
    """
    for program in programs:
        probe = await context.sandbox.exec(
            ["/bin/sh", "-c", 'command -v "$0"', program], user=context.user, env=env
        )
        if probe.exit_code:
            raise AgentInstallError(
                f"The agent {agent} needs {program}, which the task's image lacks. "
                "Install it in the Dockerfile, or choose an agent that brings its own runtime."
            )


@dataclass(frozen=True)
class ScriptAgent:
    """An `Agent` that copies a script or a binary into the sandbox, and runs it once for each prompt."""

    name: str
    source: bytes
    control: bool = False
    expected: Literal["passed", "failed"] = "passed"
    #: Chooses the interpreter of a script that has no `#!` line. Without either, the shell runs it.
    suffix: str = ""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """The agent for `script:PATH`, named after the file."""
        try:
            if not path.is_file() or not 0 < path.stat().st_size <= MAX_SCRIPT_BYTES:
                raise ConfigError(
                    f"{path}: is not a script: it is missing, empty or over {MAX_SCRIPT_BYTES >> 20} MiB. "
                    "Give script: the path of a file on this machine."
                )
            suffix = path.suffix if path.suffix in _INTERPRETERS else ""
            return cls(path.stem, path.read_bytes(), suffix=suffix)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from None

    @property
    def uses_model(self) -> bool:
        return not self.control

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        if self.control:
            return AgentPlan()
        refuse_settings(setup, self.name)
        environment.role_env(setup)  # Raises now for a template that cannot be filled.
        environment.check_mcp(setup, self.name, ("stdio", "streamable-http", "sse"))
        version = f"sha256:{hashlib.sha256(self.source).hexdigest()[:12]}"
        return AgentPlan(version, endpoint_if_asked(setup))

    async def mounts(self, setup: AgentSetup, image: Image, libc: LibcProbe) -> Sequence[Mount]:
        return ()

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        context = seat
        home = await environment.make_home(setup, context)
        link = await environment.link_model(context)
        env = {
            **(link.env if link else {}),
            **environment.role_env(setup),
            **environment.link_env(setup, context, link),
        }
        if not self.control:
            env = {**await _deploy_skills_and_servers(setup, context, home), **env}
        source = self.source if self.source.startswith(_ELF) else clean_script(self.source)
        path = f"{home}/agent{self.suffix}"
        await context.sandbox.write_file(path, source, mode=0o755)
        argv: str | list[str]
        if source.startswith((b"#!", _ELF)):
            argv = [path]
            needs = _shebang_programs(source)
        elif self.suffix:
            argv = [_INTERPRETERS[self.suffix], path]
            needs = [_INTERPRETERS[self.suffix]]
        else:
            argv = shlex.quote(path)
            needs = []
        await require_programs(context, self.name, needs, env)
        return ScriptConversation(setup, context, f"The agent {self.name}", argv, env)


async def _deploy_skills_and_servers(setup: AgentSetup, context: AgentContext, home: str) -> dict[str, str]:
    """Put the skills and the list of MCP servers in `home`, and return the variables that say where."""
    env = {"BENCHFLOW_AGENT_HOME": home, "BENCHFLOW_ROLE": setup.role.name}
    if await skills.deploy(setup, context, f"{home}/skills"):
        env["BENCHFLOW_SKILLS_DIR"] = f"{home}/skills"
    if setup.task.environment.mcp_servers:
        env["BENCHFLOW_MCP_CONFIG"] = f"{home}/mcp.json"
        await context.sandbox.write_file(f"{home}/mcp.json", to_json(environment.mcp_json(setup)))
    return env


def _shebang_programs(source: bytes) -> list[str]:
    """The interpreter that a `#!` line names, directly or through `env`, as a list of one or none."""
    if not source.startswith(b"#!"):
        return []
    first_line = source[:_SHEBANG_BYTES].removeprefix(b"#!").partition(b"\n")[0]
    words = first_line.decode("utf-8", "replace").split()
    if words and words[0].endswith("/env"):
        return [word for word in words[1:] if not word.startswith("-") and "=" not in word][:1]
    return words[:1]


class ScriptConversation:
    """A conversation with a program that starts afresh for each prompt."""

    def __init__(
        self,
        setup: AgentSetup,
        context: AgentContext,
        label: str,
        argv: str | Sequence[str],
        env: Mapping[str, str],
    ) -> None:
        self.exit_code: int | None = None
        self.last_activity = time.monotonic()
        self._setup = setup
        self._context = context
        #: How error messages name the program.
        self._label = label
        self._argv = argv
        self._env = env
        self._process: LiveProcess | None = None
        self._stdout = bytearray()
        #: Where a subclass wants the output too, besides the agent's log.
        self._second_log: OutputSink | None = None

    async def prompt(self, text: str) -> str:
        self.exit_code = None
        self.last_activity = time.monotonic()
        self._stdout.clear()
        self._process = process = await self._context.sandbox.spawn(
            self._argv, user=self._context.user, env=self._env
        )
        sending = asyncio.create_task(_send_prompt(process, text))
        try:
            await self._read_output(process)
            self.exit_code = await process.wait()
            self._process = None
        finally:
            sending.cancel()
            if answer := self._stdout.decode("utf-8", "replace").strip():
                event = Event(type="message", role=self._setup.role.name, text=answer)
                self._setup.journal.event(event, show=False)
            await self._stop()
        if self.exit_code:
            route = self._context.route
            never_ran = self.exit_code in _COULD_NOT_RUN and route is not None and not route.answered()
            error_class = AgentInstallError if never_ran else AgentError
            raise error_class(f"{self._label} exited with code {self.exit_code}. See {layout.AGENT_LOG}.")
        return answer

    async def close(self) -> None:
        await self._stop()

    async def _stop(self) -> None:
        """End the program if it is still running, and keep its servers."""
        if self._process:
            if self._context.route:
                self._context.route.revoke()  # What is kept as a server could be the agent itself.
            await end_agent(self._context.sandbox, self._process, state="working")
            self._process = None

    async def _read_output(self, process: "LiveProcess") -> None:
        """Log the program's output until it ends, and keep the end of its stdout as the answer."""
        with self._setup.journal.log(layout.AGENT_LOG, self._setup.role.name) as log:
            while chunk := await process.read():
                stream, data = chunk
                self.last_activity = time.monotonic()
                log(data)
                if self._second_log:
                    self._second_log(data)
                if stream == _STDOUT:
                    self._stdout += data
                    del self._stdout[:-MAX_ANSWER_BYTES]


async def _send_prompt(process: "LiveProcess", text: str) -> None:
    """Write the prompt to the program's stdin, and close that.

    Errors are ignored: a program need not read its prompt, and a lost sandbox also shows when we read.
    """
    with suppress(OSError, BenchError):
        if text:
            await process.write(text.encode("utf-8", "replace"))
        await process.close_stdin()
