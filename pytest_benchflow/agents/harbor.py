"""Harbor's `BaseAgent` classes, run unchanged. Harbor itself comes from the user's environment."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.drivers.base import text_of
from pytest_benchflow.agents.host import HostConversation, HostSession, open_session
from pytest_benchflow.agents.protocol import AgentContext, AgentPlan, AgentSetup, Conversation, LibcProbe
from pytest_benchflow.agents.settings import endpoint_if_asked, refuse_settings
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image, Mount
from pytest_benchflow.core.errors import AgentInstallError, ConfigError
from pytest_benchflow.core.names import slug
from pytest_benchflow.core.registry import import_object
from pytest_benchflow.core.scratch import scratch_folder

SETUP_LIMIT_SEC = 360


@dataclass(frozen=True)
class HarborAgent:
    name: str
    source: Any
    control: bool = False
    expected: Literal["passed", "failed"] = "passed"
    uses_model: bool = True

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        refuse_settings(setup, self.name, effort=False, options=False)
        abilities = ("stdio", "streamable-http", "sse") if self.source.capabilities.mcp_servers else ()
        environment.check_mcp(setup, self.name, abilities)
        try:
            self.source.parse_options(_options(setup), environment.role_env(setup))
        except ValueError as error:
            raise ConfigError(f"The agent {self.name} refuses its options: {error}") from None
        return AgentPlan(endpoint=endpoint_if_asked(setup))

    async def mounts(self, setup: AgentSetup, image: Image, libc: LibcProbe) -> Sequence[Mount]:
        return ()

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        conversation = _HarborConversation(self.name, await open_session(setup, seat))
        try:
            await conversation.open(self.source, setup, seat)
        except BaseException:
            await conversation.close()
            raise
        return conversation


class _HarborConversation(HostConversation):
    async def open(self, source: Any, setup: AgentSetup, seat: AgentContext) -> None:
        self._setup, self._prompts, self._steps_seen = setup, 0, 0
        self._scratch = ExitStack()
        self._folder = self._scratch.enter_context(scratch_folder())
        self._logs = self._folder / "agent"
        self._logs.mkdir()
        # An installed agent calls its model from inside the sandbox, and keeps its trajectory there.
        inside = any(base.__name__ == "BaseInstalledAgent" for base in source.__mro__)
        self._writes_atif = source.capabilities.atif and not inside
        link = await environment.link_model(seat) if inside else self._session.model
        limit = setup.config.scaled("setup", SETUP_LIMIT_SEC)
        try:
            async with asyncio.timeout(limit):
                with self.blame(starting=True):
                    keywords = {**self._keywords(source, link), **_options(setup)}
                    self.agent = await asyncio.to_thread(source, **keywords)
                    self._environment = _environment(self._session, setup, self._folder)
                    await self.agent.setup(environment=self._environment)
        except TimeoutError:
            raise AgentInstallError(
                f"The agent {self._name} was not set up within {limit:g} s. "
                "Raise --bench-setup-timeout-multiplier."
            ) from None
        self._environment.recording = not self._writes_atif
        if inside and link:
            self._session.env |= link.env

    async def close(self) -> None:
        self._session._over = self._session._closed = True
        with self._scratch:
            await asyncio.to_thread(self._keep_logs)

    def _keywords(self, source: Any, link: environment.ModelLink | None) -> dict[str, Any]:
        server_config = import_object("harbor.models.task.config:MCPServerConfig")
        keywords: dict[str, Any] = {
            "logs_dir": self._logs,
            "model_name": None,
            "extra_env": {**(link.env if link else {}), **self._session.env},
        }
        if servers := environment.mcp_servers(self._setup):
            fields = set(server_config.model_fields)
            keywords["mcp_servers"] = [
                server_config(**server.model_dump(include=fields, exclude_defaults=True))
                for server in servers
            ]
        if self._session.skills_dir:
            keywords["skills_dir"] = self._session.skills_dir
        if link:
            # The prefix picks the agent's dialect, which the proxy translates where it must.
            prefix = (
                "anthropic"
                if (self._setup.role.model or "").startswith(("anthropic/", "claude"))
                else "openai"
            )
            keywords["model_name"] = f"{prefix}/{link.model}" if link.model else None
            if source.capabilities.base_url:
                keywords["base_url"] = link.url if prefix == "anthropic" else f"{link.url}/v1"
        return keywords

    async def _turn(self, text: str) -> str:
        self._prompts += 1
        run = self.agent.resume if self._prompts > 1 and self.agent.capabilities.resume else self.agent.run
        context = import_object("harbor.models.agent.context:AgentContext")()
        try:
            await run(instruction=text, environment=self._environment, context=context)
        finally:
            answer = self._record_trajectory()
        route = self._session._seat.route
        if route and not route.answered():
            self._setup.journal.note(
                f"The agent {self._name} made no call through the proxy, so no usage is recorded."
            )
        return answer

    def _record_trajectory(self) -> str:
        """The new steps of the agent's own ATIF file, as events. Returns its last message."""
        file, answer, record = self._logs / "trajectory.json", "", self._session.record
        steps = json.loads(file.read_bytes())["steps"] if self._writes_atif and file.is_file() else []
        # An agent that does not resume starts its file afresh at each prompt.
        start = self._steps_seen if self.agent.capabilities.resume else 0
        self._steps_seen = len(steps)
        for step in (step for step in steps[start:] if step.get("source") == "agent"):
            if step.get("reasoning_content"):
                record("thought", step["reasoning_content"])
            if message := text_of(step.get("message")):
                record("message", answer := message)
            call_id = None
            for call in step.get("tool_calls") or ():
                call_id = call["tool_call_id"]
                record("tool_call", call_id=call_id, name=call["function_name"], arguments=call["arguments"])
            for result in (step.get("observation") or {}).get("results") or ():
                source = result.get("source_call_id") or call_id
                record("tool_result" if source else "notice", text_of(result.get("content")), call_id=source)
        return answer

    def _keep_logs(self) -> None:
        """Through the journal, which redacts them."""
        for file in self._logs.rglob("*"):
            if file.is_file() and not file.is_symlink():
                name = Path(layout.AGENT_DIR, slug(self._session.role), file.relative_to(self._logs))
                with self._setup.journal.log(name, None) as log, file.open("rb") as source:
                    while chunk := source.read(2**20):
                        log(chunk)


class _Environment:
    """The abstract half of Harbor's `BaseEnvironment`, over our sandbox."""

    session: HostSession
    recording = False
    default_user: str | int | None
    _merge_env: Any
    _calls = 0

    @staticmethod
    def type() -> str:
        return "pytest-benchflow"

    @property
    def capabilities(self) -> Any:
        return import_object("harbor.environments.capabilities:EnvironmentCapabilities")()

    def _validate_definition(self) -> None:
        pass

    async def start(self, force_build: bool) -> None:
        """The rollout owns the sandbox."""

    async def stop(self, delete: bool) -> None:
        """The rollout owns the sandbox."""

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        session, user = self.session, self.default_user if user is None else user
        self._calls += 1
        call_id = f"exec-{self._calls}"
        if self.recording:
            session.record("tool_call", call_id=call_id, name="exec", arguments={"command": command})
        result = await session.sandbox.exec(
            command,
            cwd=cwd,
            env={**(self._merge_env(env) or {}), **session.env},
            timeout_sec=timeout_sec,
            user=None if user is None else str(user),
            on_output=session._hear,
        )
        if self.recording:
            session.record(
                "tool_result", result.stdout + result.stderr, call_id=call_id, is_error=result.exit_code != 0
            )
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        answer = import_object("harbor.environments.base:ExecResult")
        return answer(
            stdout=result.stdout or None, stderr=result.stderr or None, return_code=result.exit_code
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.session.sandbox.upload(Path(source_path), str(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        if not await self.session.sandbox.download(str(source_path), Path(target_path)):
            raise FileNotFoundError(source_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)


def _environment(session: HostSession, setup: AgentSetup, folder: Path) -> Any:
    base = import_object("harbor.environments.base:BaseEnvironment")
    adapter = type("SandboxEnvironment", (_Environment, base), {"session": session})(
        environment_dir=folder,
        environment_name=setup.task.name,
        session_id=folder.name,
        trial_paths=import_object("harbor.models.trial.paths:TrialPaths")(trial_dir=folder),
        task_env_config=import_object("harbor.models.task.config:EnvironmentConfig")(),
    )
    adapter.default_user = session.user
    return adapter


def _options(setup: AgentSetup) -> dict[str, Any]:
    effort = setup.role.reasoning_effort
    return {**setup.config.agent_options, **({"reasoning_effort": effort} if effort else {})}
