"""Agents that are Python classes on the host. They act through the sandbox that they are handed."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
import time
import traceback
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from pytest_benchflow.agents import environment, skills
from pytest_benchflow.agents.protocol import (
    Agent,
    AgentContext,
    AgentPlan,
    AgentSetup,
    Conversation,
    LibcProbe,
)
from pytest_benchflow.agents.settings import endpoint_if_asked, refuse_settings
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image, Mount
from pytest_benchflow.core.errors import (
    AgentError,
    AgentInstallError,
    BenchError,
    ConfigError,
    UnsupportedError,
)
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.registry import import_object
from pytest_benchflow.sandbox.records import ExecResult, SandboxFileError

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveSandbox

#: How long a cancelled agent may take to stop.
DRAIN_SEC = 3


class HostSession:
    """What a host agent's `prompt(text, session)` is handed."""

    def __init__(self, setup: AgentSetup, seat: AgentContext, skills_dir: str | None) -> None:
        #: The proxy's `url`, `token` and `model`, or None where no model was given.
        self.model = environment.ModelLink.at(seat.route.port, seat.route) if seat.route else None
        #: The user to act as. None is the image's.
        self.user = seat.user
        self.role = setup.role.name
        self.env = environment.role_env(setup)
        #: A folder in the sandbox, or None without skills.
        self.skills_dir = skills_dir
        self.mcp_servers = environment.mcp_json(setup)["mcpServers"]
        self._setup, self._seat = setup, seat
        self._heard = time.monotonic()
        self._acted = self._over = self._closed = False
        self._commands = 0

    @property
    def sandbox(self) -> "LiveSandbox":
        if self._over:
            raise AgentError("The agent's time is over, and it may no longer use the sandbox.")
        self._heard, self._acted = time.monotonic(), True
        return self._seat.sandbox

    def record(self, type: Any, text: str = "", **fields: Any) -> None:
        """Add an event to the trajectory: see `Event`."""
        self._heard = time.monotonic()
        if not self._closed:
            self._setup.journal.event(Event(type=type, role=self.role, text=text, **fields))

    async def shell(self, command: str, *, timeout_sec: float | None = None) -> ExecResult:
        """Run a command as the agent's user, and record it as a tool's use."""
        self._commands += 1
        call_id = f"shell-{self._commands}"
        self.record("tool_call", call_id=call_id, name="shell", arguments={"command": command})
        result = await self.sandbox.exec(
            command, user=self.user, env=self.env, timeout_sec=timeout_sec, on_output=self._hear
        )
        self.record(
            "tool_result", result.stdout + result.stderr, call_id=call_id, is_error=result.exit_code != 0
        )
        return result

    def _hear(self, _: bytes) -> None:
        self._heard = time.monotonic()


class HostConversation:
    """Runs foreign code, and turns what that raises into our errors."""

    exit_code = None

    def __init__(self, name: str, session: HostSession) -> None:
        self._name, self._session = name, session
        self.agent: Any = None

    @property
    def last_activity(self) -> float:
        return self._session._heard

    async def prompt(self, text: str) -> str:
        self._session._over = False
        turn = asyncio.ensure_future(self._guarded(self._turn(text)))
        try:
            return await asyncio.shield(turn)
        except asyncio.CancelledError:
            self._session._over = True
            turn.cancel()
            turn.add_done_callback(lambda _: turn.cancelled() or turn.exception())
            await asyncio.wait([turn], timeout=DRAIN_SEC)
            raise

    async def close(self) -> None:
        self._session._over = self._session._closed = True
        if close := getattr(self.agent, "close", None):
            with self.blame():
                if inspect.isawaitable(closing := close()):
                    await closing

    async def _turn(self, text: str) -> str:
        answer = str(await self.agent.prompt(text, self._session) or "")
        if answer:
            self._session.record("message", answer)
        return answer

    async def _guarded(self, turn: Awaitable[str]) -> str:
        """Inside the task, since a `SystemExit` that left it would end the loop of every rollout."""
        with self.blame():
            return await turn

    @contextmanager
    def blame(self, *, starting: bool = False) -> Iterator[None]:
        session = self._session
        try:
            yield
        except (Exception, SystemExit) as error:
            # A file that is not there is the agent's mistake, unlike a sandbox that is not there.
            if isinstance(error, BenchError) and not isinstance(error, SandboxFileError):
                raise
            with session._setup.journal.log(layout.AGENT_LOG, session.role) as log:
                log(traceback.format_exc().encode("utf-8", "replace"))
            route = session._seat.route
            going = not starting and (session._acted or (route and route.answered()))
            raise (AgentError if going else AgentInstallError)(
                f"The agent {self._name} raised {type(error).__name__}: {error!s:.1000}\n"
                f"Its traceback is in {layout.AGENT_LOG}."
            ) from None


@dataclass(frozen=True)
class HostAgent:
    """Each conversation gets its own instance of `source`, whose keywords are the agent's options."""

    name: str
    source: type
    control: bool = False
    expected: Literal["passed", "failed"] = "passed"
    uses_model: bool = True

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        refuse_settings(setup, self.name, effort=False, options=False)
        self._keywords(setup)
        environment.role_env(setup)
        environment.check_mcp(setup, self.name, getattr(self.source, "mcp", ()))
        version = getattr(self.source, "version", None)
        return AgentPlan(version if isinstance(version, str) else None, endpoint_if_asked(setup))

    async def mounts(self, setup: AgentSetup, image: Image, libc: LibcProbe) -> Sequence[Mount]:
        return ()

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        conversation = HostConversation(self.name, await open_session(setup, seat))
        with conversation.blame(starting=True):
            conversation.agent = self.source(**self._keywords(setup))
        return conversation

    def _keywords(self, setup: AgentSetup) -> dict[str, Any]:
        keywords = dict(setup.config.agent_options)
        if setup.role.reasoning_effort:
            keywords["effort"] = setup.role.reasoning_effort
        try:
            signature = inspect.signature(self.source, eval_str=True)
        except NameError:
            signature = inspect.signature(self.source)
        try:
            signature.bind(**keywords)
        except TypeError as error:
            raise UnsupportedError(
                f"The agent {self.name} cannot be made with these options ({error}). "
                f"--bench-agent-option and --bench-effort must fit {self.source.__name__}{signature}."
            ) from None
        return {
            name: self._typed(name, value, signature.parameters.get(name)) for name, value in keywords.items()
        }

    def _typed(self, name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
        """The command line gives text, whatever the constructor wants."""
        if parameter is None or parameter.annotation is parameter.empty:
            return value
        try:
            return TypeAdapter(parameter.annotation).validate_python(value)
        except PydanticUserError:
            return value
        except ValidationError as error:
            raise ConfigError(
                f"The agent {self.name} does not take {name}={value!r:.80}. {error.errors()[0]['msg']}."
            ) from None


async def open_session(setup: AgentSetup, seat: AgentContext) -> HostSession:
    folder = f"{await environment.make_home(setup, seat)}/skills"
    return HostSession(setup, seat, folder if await skills.deploy(setup, seat, folder) else None)


def agent_from_class(name: str, source: type) -> Agent:
    if any(base.__module__ == "harbor.agents.base" for base in source.__mro__):
        from pytest_benchflow.agents.harbor import HarborAgent

        return HarborAgent(name, source)
    if inspect.iscoroutinefunction(getattr(source, "prompt", None)):
        return HostAgent(name, source)
    if hasattr(source, "preflight") and isinstance(agent := source(), Agent):
        return agent
    raise ConfigError(
        f"{source.__module__}.{source.__name__} is not an agent. "
        "Give it `async def prompt(self, text, session)`."
    )


def import_class(reference: str) -> Any:
    """What `MODULE:CLASS` or `FILE.py:CLASS` names. A module may also be in the current folder."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ConfigError(
            f"python:{reference} names no class. Write python:MODULE:CLASS or python:FILE.py:CLASS."
        )
    try:
        top = module.partition(".")[0]
        if (
            not module.endswith(".py")
            and not importlib.util.find_spec(top)
            and str(Path.cwd()) not in sys.path
        ):
            sys.path.append(str(Path.cwd()))
        return import_object(reference)
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"python:{reference} cannot be imported ({type(error).__name__}: {error}). "
            "Check the names, and install what it needs beside pytest."
        ) from None
