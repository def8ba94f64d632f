"""Agents that are one program run: the prompt goes to its stdin, and its stdout is the answer."""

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
from pytest_benchflow.agents.protocol import AgentContext, AgentPlan, AgentSetup, Conversation, LibcProbe
from pytest_benchflow.agents.settings import endpoint_if_asked, refuse_settings
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image, Mount, OutputSink
from pytest_benchflow.core.errors import AgentError, AgentInstallError, BenchError, ConfigError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.scripts import clean_script

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveProcess

MAX_SCRIPT_BYTES = 256 * 2**20
#: The answer is at most this much of the end of stdout.
MAX_ANSWER_BYTES = 2**20
_INTERPRETERS = {".py": "python3", ".js": "node", ".mjs": "node", ".pl": "perl", ".rb": "ruby"}
_ELF = b"\x7fELF"


async def require_programs(
    seat: AgentContext, agent: str, programs: Sequence[str], env: Mapping[str, str]
) -> None:
    """A missing program would otherwise look like the agent's failure, and score 0."""
    for program in programs:
        probe = await seat.sandbox.exec(
            ["/bin/sh", "-c", 'command -v "$0"', program], user=seat.user, env=env
        )
        if probe.exit_code:
            raise AgentInstallError(
                f"The agent {agent} needs {program}, which the task's image lacks. "
                "Install it in the Dockerfile, or choose an agent that brings its own runtime."
            )


@dataclass(frozen=True)
class ScriptAgent:
    """A script that runs in the sandbox, once for each prompt."""

    name: str
    source: bytes
    control: bool = False
    expected: Literal["passed", "failed"] = "passed"
    suffix: str = ""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            if not path.is_file() or not 0 < path.stat().st_size <= MAX_SCRIPT_BYTES:
                raise ConfigError(
                    f"{path}: is not a script: it is missing, empty or over {MAX_SCRIPT_BYTES >> 20} MiB. "
                    "Give script: the path of a file on this machine."
                )
            return cls(
                path.stem, path.read_bytes(), suffix=path.suffix if path.suffix in _INTERPRETERS else ""
            )
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from None

    @property
    def uses_model(self) -> bool:
        return not self.control

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        if self.control:
            return AgentPlan()
        refuse_settings(setup, self.name)
        environment.role_env(setup)
        environment.check_mcp(setup, self.name, ("stdio", "streamable-http", "sse"))
        return AgentPlan(f"sha256:{hashlib.sha256(self.source).hexdigest()[:12]}", endpoint_if_asked(setup))

    async def mounts(self, setup: AgentSetup, image: Image, libc: LibcProbe) -> Sequence[Mount]:
        return ()

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        home = await environment.make_home(setup, seat)
        link = await environment.link_model(seat)
        env = {
            **(link.env if link else {}),
            **environment.role_env(setup),
            **environment.link_env(setup, seat, link),
        }
        if not self.control:
            env = {**await generic_env(setup, seat, home), **env}
        source = self.source if self.source.startswith(_ELF) else clean_script(self.source)
        path = f"{home}/agent{self.suffix}"
        await seat.sandbox.write_file(path, source, mode=0o755)
        argv: str | list[str]
        if source.startswith((b"#!", _ELF)):
            argv, needs = [path], _interpreter(source)
        elif self.suffix:
            argv, needs = [_INTERPRETERS[self.suffix], path], [_INTERPRETERS[self.suffix]]
        else:
            argv, needs = shlex.quote(path), []
        await require_programs(seat, self.name, needs, env)
        return ScriptRun(setup, seat, f"The agent {self.name}", argv, env)


async def generic_env(setup: AgentSetup, seat: AgentContext, home: str) -> dict[str, str]:
    """Deploy the skills and the MCP servers' list for a program that we know nothing of, and say where."""
    env = {"BENCHFLOW_AGENT_HOME": home, "BENCHFLOW_ROLE": setup.role.name}
    if await skills.deploy(setup, seat, f"{home}/skills"):
        env["BENCHFLOW_SKILLS_DIR"] = f"{home}/skills"
    if setup.task.environment.mcp_servers:
        env["BENCHFLOW_MCP_CONFIG"] = f"{home}/mcp.json"
        await seat.sandbox.write_file(f"{home}/mcp.json", to_json(environment.mcp_json(setup)))
    return env


def _interpreter(source: bytes) -> list[str]:
    words = (
        source[2:256].partition(b"\n")[0].decode("utf-8", "replace").split() if source[:2] == b"#!" else []
    )
    if words and words[0].endswith("/env"):
        return [word for word in words[1:] if not word.startswith("-") and "=" not in word][:1]
    return words[:1]


class ScriptRun:
    """A conversation with a program that starts afresh for each prompt."""

    def __init__(
        self,
        setup: AgentSetup,
        seat: AgentContext,
        label: str,
        argv: str | Sequence[str],
        env: Mapping[str, str],
    ) -> None:
        self.exit_code: int | None = None
        self.last_activity = time.monotonic()
        self._setup, self._seat, self._label, self._argv, self._env = setup, seat, label, argv, env
        self._process: LiveProcess | None = None
        self._stdout = bytearray()
        self._copy: OutputSink | None = None

    async def prompt(self, text: str) -> str:
        self.exit_code, self.last_activity = None, time.monotonic()
        self._stdout.clear()
        self._process = process = await self._seat.sandbox.spawn(
            self._argv, user=self._seat.user, env=self._env
        )
        feeding = asyncio.create_task(_feed(process, text))
        try:
            await self._record(process)
            self.exit_code = await process.wait()
            self._process = None
        finally:
            feeding.cancel()
            if answer := self._stdout.decode("utf-8", "replace").strip():
                event = Event(type="message", role=self._setup.role.name, text=answer)
                self._setup.journal.event(event, show=False)
            await self._stop()
        if self.exit_code:
            route = self._seat.route
            # Those are the shell's codes for a program that could not be run.
            never_ran = self.exit_code in (126, 127) and route and not route.answered()
            raise (AgentInstallError if never_ran else AgentError)(
                f"{self._label} exited with code {self.exit_code}. See {layout.AGENT_LOG}."
            )
        return answer

    async def close(self) -> None:
        await self._stop()

    async def _stop(self) -> None:
        if self._process:
            self._process.abandon()
            await self._process.kill()
            self._process = None

    async def _record(self, process: "LiveProcess") -> None:
        with self._setup.journal.log(layout.AGENT_LOG, self._setup.role.name) as log:
            while chunk := await process.read():
                stream, data = chunk
                self.last_activity = time.monotonic()
                log(data)
                if self._copy:
                    self._copy(data)
                if stream == 1:
                    self._stdout += data
                    del self._stdout[:-MAX_ANSWER_BYTES]


async def _feed(process: "LiveProcess", text: str) -> None:
    """A program need not read its prompt, and a lost sandbox also shows on the reading side."""
    with suppress(OSError, BenchError):
        if text:
            await process.write(text.encode("utf-8", "replace"))
        await process.close_stdin()
