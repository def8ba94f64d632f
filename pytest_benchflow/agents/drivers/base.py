"""What all conversations with a long-lived agent share: turns, interrupts, and whose fault an end is."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self

from pytest_benchflow.agents.definition import Definition, LaunchSettings
from pytest_benchflow.agents.drivers.channel import Json, JsonLineChannel
from pytest_benchflow.agents.protocol import BUNDLE_ROOT, AgentContext, AgentSetup
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import AgentError, AgentInstallError, BenchError, ProviderError
from pytest_benchflow.core.events import Event

#: How long an agent may take to come up, before the setup multiplier.
START_LIMIT_SEC = 300
#: How long an interrupted agent may still send before it is killed.
DRAIN_SEC = 3
#: What reading a message of an unforeseen shape can raise.
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


class Driver(ABC):
    """A `Conversation`. Subclasses speak one protocol, and raise `ConnectionError` once the agent is gone."""

    protocol: ClassVar[str]

    def __init__(
        self,
        setup: AgentSetup,
        seat: AgentContext,
        definition: Definition,
        launch: LaunchSettings,
        channel: JsonLineChannel,
    ) -> None:
        self._setup, self._seat, self._definition, self._launch, self._channel = (
            setup,
            seat,
            definition,
            launch,
            channel,
        )
        self._label = f"The agent {definition.name}"
        self._answer = ""
        self._acted = False
        self._worked = False
        self._idle = False

    @classmethod
    def launch(cls, setup: AgentSetup, home: str) -> LaunchSettings:
        """What the protocol adds to the definition's launch."""
        return LaunchSettings()

    @classmethod
    async def start(
        cls, setup: AgentSetup, seat: AgentContext, definition: Definition, launch: LaunchSettings
    ) -> Self:
        process = await seat.sandbox.spawn(launch.args, user=seat.user, env=launch.env)
        driver = cls(setup, seat, definition, launch, JsonLineChannel(setup, process))
        limit = setup.config.scaled("setup", START_LIMIT_SEC)
        try:
            try:
                async with asyncio.timeout(limit):
                    with driver._blame():
                        await driver._open()
            except TimeoutError:
                raise driver._fault(
                    f"did not answer in {cls.protocol} within {limit:g} s. Check its command, or raise "
                    "--bench-setup-timeout-multiplier"
                ) from None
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
        self._answer, self._acted, self._idle = "", False, True
        turn = asyncio.create_task(self._turn(text))
        try:
            with self._blame():
                await asyncio.shield(turn)
        except asyncio.CancelledError:
            self._idle = False
            await self._drain(turn)
            raise
        if not (self._answer or self._acted or (self._seat.route and self._got_going)):
            raise ProviderError(
                f"{self._label} ended its turn without a word, an action or an answered model call, as "
                f"agents do when their key or quota is refused. Check both, and see {layout.AGENT_LOG}.",
                kind="empty-turn",
            )
        self._worked = True
        return self._answer

    async def close(self) -> None:
        try:
            if self._idle:
                self._idle = False
                await self._leave_services()
        finally:
            await self._channel.close()

    async def _leave_services(self) -> None:
        """Between turns an agent has no foreground command, so its children are services.

        Many agents keep one shell open, under which even `nohup server &` stays a descendant. Killing the
        agent's own programs first orphans such services, which the kill of its tree then misses.
        """
        sandbox = self._seat.sandbox
        family = [process for process in await sandbox.processes() if process.origin == self._channel.id]
        family.sort(key=lambda process: (process.started, process.pid))
        own = [
            each.pid for each in family if each is family[0] or "".join(each.argv[:1]).startswith(BUNDLE_ROOT)
        ]
        if len(own) < len(family) and self._channel.exit_code is None:
            await sandbox.kill(own, descendants=False)

    @abstractmethod
    async def _open(self) -> None:
        """Shake hands, so that the agent is ready for a prompt."""

    @abstractmethod
    async def _turn(self, text: str) -> None: ...

    @abstractmethod
    async def _interrupt(self) -> None: ...

    async def _drain(self, turn: asyncio.Task[None]) -> None:
        """An agent that ignores the interrupt would go on working past its limit, so it is killed."""
        try:
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(DRAIN_SEC):
                    await self._interrupt()
                    await asyncio.wait([turn])
            if not turn.done():
                await self.close()
        finally:
            turn.cancel()
            await asyncio.gather(turn, return_exceptions=True)

    def _emit(self, type: Any, **fields: Any) -> None:
        event = Event(type=type, role=self._setup.role.name, **fields)
        if event.type in ("message", "thought") and not event.text.strip():
            return
        if event.type == "message":
            self._answer = event.text
        if event.type == "tool_call":
            self._acted = self._worked = True
        self._setup.journal.event(event)

    @property
    def _got_going(self) -> bool:
        """Messages prove nothing, since agents also report their errors in them."""
        return self._worked or bool(self._seat.route and self._seat.route.answered())

    def _fault(self, what: str, *, provider: bool = False) -> BenchError:
        """An agent that never got going is not graded. Behind the proxy, that alone blames the provider."""
        complaints = f" Its last output:\n{self._channel.complaints}" if self._channel.complaints else ""
        message = f"{self._label} {what.rstrip('.')}.{complaints}"
        if provider and not self._seat.route:
            return ProviderError(message)
        return AgentError(message) if self._got_going else AgentInstallError(message)

    @contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            self._idle = False
            raise self._channel.lost or self._fault(self._channel.ending) from None
        except MALFORMED as error:
            raise self._fault(f"sent an answer that is not {self.protocol} ({error!r:.200})") from None

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        """One odd progress report must not cost an agent its turn."""
        try:
            yield
        except MALFORMED as error:
            self._channel.complain(
                f"[A message that is not {self.protocol} was skipped: {error!r:.200}]\n".encode()
            )

    async def _next(self) -> Json:
        message = await self._channel.receive()
        if message is None:
            raise ConnectionError
        return message


def text_of(content: Any) -> str:
    """The text of content blocks, however the protocol wraps them. Other media are named."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    for key in ("text", "content", "resource", "newText"):
        if key in content:
            return text_of(content[key])
    return "" if content.get("type") == "terminal" else f"[{content.get('type', 'data')}]"
