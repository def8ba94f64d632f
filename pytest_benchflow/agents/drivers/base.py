"""The base class of drivers: turns, interrupts, and deciding whose fault a failure is."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self

from pytest_benchflow.agents.definition import AgentDefinition, LaunchSettings
from pytest_benchflow.agents.drivers.channel import Json, JsonLineChannel
from pytest_benchflow.agents.leftovers import AgentState
from pytest_benchflow.agents.protocol import AgentContext, AgentSetup
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import AgentError, AgentInstallError, BenchError, ProviderError
from pytest_benchflow.core.events import Event

#: How long an agent may take to come up, before the setup multiplier.
START_LIMIT_SEC = 300
#: How long an interrupted agent may still send before it is killed.
DRAIN_SEC = 3
#: What reading a message of an unforeseen shape can raise.
_MALFORMED_ERRORS = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


class Driver(ABC):
    """A `Conversation` with an agent's process that stays running between prompts.

    Each subclass speaks one protocol, and raises `ConnectionError` once the process is gone.
    """

    #: The protocol's name, for messages.
    protocol: ClassVar[str]

    def __init__(
        self,
        setup: AgentSetup,
        context: AgentContext,
        definition: AgentDefinition,
        launch: LaunchSettings,
        channel: JsonLineChannel,
    ) -> None:
        self._setup = setup
        self._context = context
        self._definition = definition
        self._launch = launch
        self._channel = channel
        self._label = f"The agent {definition.name}"
        self._answer = ""
        self._tool_used_this_turn = False
        #: It has used a tool or finished a turn.
        self._has_worked = False
        #: Decides what is kept when it is closed. Nothing is, of an agent that was never prompted.
        self._state: AgentState = "working"
        #: The processes that it had before its first prompt, such as its MCP servers.
        self._helpers: set[int] = set()

    @classmethod
    def launch(cls, setup: AgentSetup, home: str) -> LaunchSettings:
        """The launch settings that this protocol adds to the definition's."""
        return LaunchSettings()

    @classmethod
    async def start(
        cls, setup: AgentSetup, context: AgentContext, definition: AgentDefinition, launch: LaunchSettings
    ) -> Self:
        """Start the agent's process in the sandbox, and return once it has completed its handshake."""
        process = await context.sandbox.spawn(launch.args, user=context.user, env=launch.env)
        driver = cls(setup, context, definition, launch, JsonLineChannel(setup, process))
        limit = setup.config.scaled("setup", START_LIMIT_SEC)
        try:
            try:
                async with asyncio.timeout(limit):
                    with driver._translate_errors():
                        await driver._handshake()
            except TimeoutError:
                raise driver._fault(
                    f"did not answer in {cls.protocol} within {limit:g} s. Check its command, or raise "
                    "--bench-setup-timeout-multiplier"
                ) from None
            running = await context.sandbox.processes()
            driver._helpers.update(each.pid for each in running if each.origin == process.id)
        except BaseException:
            with suppress(BenchError):
                await driver.close()
            raise
        return driver

    @property
    def exit_code(self) -> int | None:
        return self._channel.exit_code

    @property
    def last_activity(self) -> float:
        return self._channel.last_activity

    async def prompt(self, text: str) -> str:
        self._answer = ""
        self._tool_used_this_turn = False
        self._state = "finished"
        turn = asyncio.create_task(self._turn(text))
        try:
            with self._translate_errors():
                await asyncio.shield(turn)
        except asyncio.CancelledError:
            self._state = "working"
            await self._stop_turn(turn)
            raise
        worked_through_proxy = self._context.route is not None and self._began_work
        if not (self._answer or self._tool_used_this_turn or worked_through_proxy):
            raise ProviderError(
                f"{self._label} ended its turn without a word, an action or an answered model call, as "
                f"agents do when their key or quota is refused. Check both, and see {layout.AGENT_LOG}.",
                kind="empty-turn",
            )
        self._has_worked = True
        return self._answer

    async def close(self) -> None:
        if self._context.route:
            self._context.route.revoke()  # An agent that has to stay for its servers must not work on.
        n_background = self._count_background_commands() if self._has_worked else 0
        await self._channel.end(self._context.sandbox, self._state, self._helpers, n_background)

    @abstractmethod
    async def _handshake(self) -> None:
        """Exchange the protocol's opening messages, so that the agent is ready for a prompt."""

    @abstractmethod
    async def _turn(self, text: str) -> None:
        """Send a prompt, and `_emit` what the agent reports until its turn ends."""

    @abstractmethod
    async def _interrupt(self) -> None:
        """Ask the agent to stop its turn."""

    def _has_busy_subagents(self) -> bool:
        """Whether the agent says that a subagent is at work, which its own turn's end does not rule out."""
        return False

    def _count_background_commands(self) -> int:
        """How many of its running commands the agent says are in the background, if it says so."""
        return 0

    async def _stop_turn(self, turn: asyncio.Task[None]) -> None:
        """Interrupt the agent, and wait a short while for its turn to end.

        An agent that ignores the interrupt, or whose subagent does, would work past its limit. It is ended.
        """
        try:
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(DRAIN_SEC):
                    await self._interrupt()
                    await asyncio.wait([turn])
            if turn.done() and not self._has_busy_subagents():
                self._state = "interrupted"
        finally:
            turn.cancel()
            await asyncio.gather(turn, return_exceptions=True)
        if self._state == "working":
            await self.close()

    def _emit(self, type: Any, **fields: Any) -> None:
        """Record an event, unless it is a blank message or thought. The last message is the answer."""
        event = Event(type=type, role=self._setup.role.name, **fields)
        if event.type in ("message", "thought") and not event.text.strip():
            return
        if event.type == "message":
            self._answer = event.text
        if event.type == "tool_call":
            self._tool_used_this_turn = True
            self._has_worked = True
        self._setup.journal.event(event)

    @property
    def _began_work(self) -> bool:
        """Whether the agent has used a tool, finished a turn or had a model call answered.

        A message alone proves nothing, since agents also report their errors in messages.
        """
        return self._has_worked or bool(self._context.route and self._context.route.answered())

    def _fault(self, what: str, *, provider: bool = False) -> BenchError:
        """The error to raise for a failure. `what` completes a sentence that starts with the agent's name.

        `provider` means that the agent blames its model's provider. That counts only without the proxy,
        which otherwise decides this itself. An agent that never began work is not graded.
        """
        message = f"{self._label} {what.rstrip('.')}."
        if self._channel.last_output:
            message += f" Its last output:\n{self._channel.last_output}"
        if provider and not self._context.route:
            return ProviderError(message)
        return AgentError(message) if self._began_work else AgentInstallError(message)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the end of the connection, or an answer of the wrong shape, into one of our errors."""
        try:
            yield
        except ConnectionError:
            self._state = "working"
            raise self._channel.sandbox_error or self._fault(self._channel.end_reason) from None
        except _MALFORMED_ERRORS as error:
            raise self._fault(f"sent an answer that is not {self.protocol} ({error!r:.200})") from None

    @contextmanager
    def _skip_if_malformed(self) -> Iterator[None]:
        """Log and skip a message of the wrong shape, so that one odd progress report costs no turn."""
        try:
            yield
        except _MALFORMED_ERRORS as error:
            self._channel.log_output(
                f"[A message that is not {self.protocol} was skipped: {error!r:.200}]\n".encode()
            )

    async def _receive(self) -> Json:
        """The agent's next message. Raises `ConnectionError` once there will be no more."""
        message = await self._channel.receive()
        if message is None:
            raise ConnectionError
        return message


def looks_like_command(prompt: str) -> bool:
    """Whether an agent could take a prompt for one of its own commands, such as `/model` or `/login`.

    Gemini CLI also takes `$` for the slash.
    """
    return prompt.lstrip().startswith(("/", "$"))


def text_of(content: Any) -> str:
    """The text of content blocks, however the protocol wraps them. Other media become `[their type]`."""
    if isinstance(content, list):
        texts = (text_of(block) for block in content)
        return "\n".join(text for text in texts if text)
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    for key in ("text", "content", "resource", "newText"):
        if key in content:
            return text_of(content[key])
    return "" if content.get("type") == "terminal" else f"[{content.get('type', 'data')}]"
