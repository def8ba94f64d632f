"""Host agents: Python code that runs in this process, and acts on the sandbox through a `HostSession`."""

import asyncio
import inspect
import time
import traceback
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from pytest_benchflow.agents import environment, skills
from pytest_benchflow.agents.protocol import (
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
from pytest_benchflow.sandbox.records import ExecResult, SandboxFileError

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveSandbox

#: How long a cancelled agent may take to stop.
DRAIN_SEC = 3


class HostSession:
    """A host agent's access to its sandbox, model and trajectory: `session` in `prompt(text, session)`."""

    def __init__(
        self, setup: AgentSetup, context: AgentContext, skills_dir: str | None, home: str = ""
    ) -> None:
        #: The proxy's `url`, `token` and `model`, or None where no model was given.
        self.model = environment.ModelLink.at(context.route.port, context.route) if context.route else None
        #: The user to run commands as, or None for the image's user.
        self.user = context.user
        #: The name of the agent's role.
        self.role = setup.role.name
        #: The role's environment variables.
        self.env = environment.role_env(setup)
        #: The folder in the sandbox that holds the agent's skills, or None without skills.
        self.skills_dir = skills_dir
        #: The task's MCP servers, by name, in the usual `mcpServers` form.
        self.mcp_servers = environment.mcp_json(setup)["mcpServers"]
        self._setup = setup
        self._context = context
        self._home = home
        self._last_activity = time.monotonic()
        self._used_sandbox = False
        self._time_is_up = False
        self._closed = False
        self._command_count = 0

    @property
    def sandbox(self) -> "LiveSandbox":
        """The running sandbox. Raises `AgentError` once the turn is cancelled or the conversation closed."""
        if self._time_is_up:
            raise AgentError("The agent's time is over, and it may no longer use the sandbox.")
        self._last_activity = time.monotonic()
        self._used_sandbox = True
        return self._context.sandbox

    def record(self, type: Any, text: str = "", **fields: Any) -> None:
        """Add an event to the trajectory. `type` and `fields` are those of `Event`."""
        self._last_activity = time.monotonic()
        if not self._closed:
            self._setup.journal.event(Event(type=type, role=self.role, text=text, **fields))

    async def shell(self, command: str, *, timeout_sec: float | None = None) -> ExecResult:
        """Run a command as the agent's user, and record it in the trajectory as a tool call."""
        self._command_count += 1
        call_id = f"shell-{self._command_count}"
        self.record("tool_call", call_id=call_id, name="shell", arguments={"command": command})
        result = await self.sandbox.exec(
            command, user=self.user, env=self.env, timeout_sec=timeout_sec, on_output=self._on_output
        )
        self.record(
            "tool_result", result.stdout + result.stderr, call_id=call_id, is_error=result.exit_code != 0
        )
        return result

    def _on_output(self, _: bytes) -> None:
        self._last_activity = time.monotonic()

    def _close(self) -> None:
        """Refuse the sandbox and drop events from now on, in case the agent left a task running."""
        self._time_is_up = True
        self._closed = True


class HostConversation:
    """A conversation with an instance of a host agent's class. It turns what that raises into our errors."""

    exit_code = None

    def __init__(self, name: str, session: HostSession) -> None:
        self._name = name
        self._session = session
        #: The instance of the agent's class, once it has been made.
        self.agent: Any = None

    @property
    def last_activity(self) -> float:
        return self._session._last_activity

    async def prompt(self, text: str) -> str:
        self._session._time_is_up = False
        turn = asyncio.ensure_future(self._guarded(self._turn(text)))
        try:
            return await asyncio.shield(turn)
        except asyncio.CancelledError:
            self._session._time_is_up = True
            turn.cancel()
            turn.add_done_callback(_discard_exception)
            await asyncio.wait([turn], timeout=DRAIN_SEC)
            raise

    async def close(self) -> None:
        self._session._close()
        if close := getattr(self.agent, "close", None):
            with self.translate_errors():
                closing = close()
                if inspect.isawaitable(closing):
                    await closing

    async def _turn(self, text: str) -> str:
        answer = str(await self.agent.prompt(text, self._session) or "")
        if answer:
            self._session.record("message", answer)
        return answer

    async def _guarded(self, turn: Awaitable[str]) -> str:
        """Await the turn, and translate its errors inside its own task.

        A `SystemExit` that left the task would stop the event loop, which other rollouts share.
        """
        with self.translate_errors():
            return await turn

    @contextmanager
    def translate_errors(self, *, starting: bool = False) -> Iterator[None]:
        """Log the traceback of what the agent's code raises, and raise one of our errors in its place.

        That is an `AgentError`, which is graded, if the agent has used the sandbox or had a model call
        answered. Until then, and always while `starting`, it is an `AgentInstallError`.
        """
        session = self._session
        try:
            yield
        except (Exception, SystemExit) as error:
            # Our own errors, such as a lost sandbox, pass through. But a bad path is the agent's mistake.
            if isinstance(error, BenchError) and not isinstance(error, SandboxFileError):
                raise
            with session._setup.journal.log(layout.AGENT_LOG, session.role) as log:
                log(traceback.format_exc().encode("utf-8", "replace"))
            route = session._context.route
            began_work = not starting and (session._used_sandbox or (route is not None and route.answered()))
            error_class = AgentError if began_work else AgentInstallError
            raise error_class(
                f"The agent {self._name} raised {type(error).__name__}: {error!s:.1000}\n"
                f"Its traceback is in {layout.AGENT_LOG}."
            ) from None


def _discard_exception(turn: asyncio.Future[str]) -> None:
    """Retrieve an abandoned turn's exception, so that asyncio does not log it as never retrieved."""
    if not turn.cancelled():
        turn.exception()


@dataclass(frozen=True)
class HostAgent:
    """An `Agent` made from a class that has `async def prompt(self, text, session)`.

    Each conversation gets its own instance of the class, with the agent's options as keyword arguments. An
    object with that method, or a function of `text` and `session`, serves every conversation as it is.
    """

    name: str
    #: The class, object or function.
    source: Any
    control: bool = False
    expected: Literal["passed", "failed"] = "passed"
    uses_model: bool = True

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        is_class = isinstance(self.source, type)
        refuse_settings(setup, self.name, takes_effort=is_class, takes_options=is_class)
        if is_class:
            self._keywords(setup)
        environment.role_env(setup)  # Raises now for a template that cannot be filled.
        environment.check_mcp(setup, self.name, getattr(self.source, "mcp", ()))
        version = getattr(self.source, "version", None)
        return AgentPlan(version if isinstance(version, str) else None, endpoint_if_asked(setup))

    async def mounts(self, setup: AgentSetup, image: Image, libc: LibcProbe) -> Sequence[Mount]:
        return ()

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        context = seat
        conversation = HostConversation(self.name, await open_session(setup, context))
        if isinstance(self.source, type):
            with conversation.translate_errors(starting=True):
                conversation.agent = self.source(**self._keywords(setup))
        else:  # Without its `close`, since other conversations use it too.
            conversation.agent = SimpleNamespace(prompt=getattr(self.source, "prompt", self.source))
        return conversation

    def _keywords(self, setup: AgentSetup) -> dict[str, Any]:
        """The options and the effort, checked against the constructor's signature and converted for it."""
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
            name: self._converted(name, value, signature.parameters.get(name))
            for name, value in keywords.items()
        }

    def _converted(self, name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
        """An option's value in its parameter's annotated type, since the command line gives only text."""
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


async def open_session(setup: AgentSetup, context: AgentContext) -> HostSession:
    """Make the agent's home in the sandbox, deploy its skills there, and return its session."""
    home = await environment.make_home(setup, context)
    skills_dir = f"{home}/skills"
    has_skills = await skills.deploy(setup, context, skills_dir)
    return HostSession(setup, context, skills_dir if has_skills else None, home)
