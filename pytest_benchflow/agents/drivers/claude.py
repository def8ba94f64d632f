"""Claude Code's own protocol: `claude -p` with streamed JSON in and out."""

import asyncio
import uuid

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.definition import LaunchSettings
from pytest_benchflow.agents.drivers.base import Driver, text_of
from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core.errors import AgentError, AgentInstallError, SetupError

#: The kind of error for each reason for which Claude Code ends a turn by its own doing.
_OWN_ENDS = {
    "error_max_turns": "agent-cap",
    "error_max_budget_usd": "agent-cap",
    "refusal": "agent-refusal",
    "prompt_too_long": "agent-overflow",
    "blocking_limit": "agent-overflow",
}
#: Background work whose end starts another turn. A background shell may be a service, and never end.
_DELEGATED = ("local_agent", "local_workflow")
#: How long to wait after a result for the next turn, where Claude Code does not say that it is idle.
SETTLE_SEC = 5


class ClaudeDriver(Driver):
    protocol = "Claude Code's protocol"

    @classmethod
    def launch(cls, setup: AgentSetup, home: str) -> LaunchSettings:
        if not setup.task.environment.mcp_servers:
            return LaunchSettings()
        return LaunchSettings(
            args=(f"--mcp-config={home}/mcp.json",), files={"mcp.json": environment.mcp_json(setup)}
        )

    async def _open(self) -> None:
        self._delegated: set[str] = set()
        self._in_turn = False
        #: None with a release that does not report it.
        self._state: str | None = None
        await self._control("initialize")
        while (await self._next()).get("type") != "control_response":
            pass

    async def _interrupt(self) -> None:
        self._delegated.clear()
        await self._control("interrupt")

    async def _control(self, subtype: str) -> None:
        await self._channel.send(
            {"type": "control_request", "request_id": subtype, "request": {"subtype": subtype}}
        )

    async def _turn(self, text: str) -> None:
        """A prompt is over once it has a result and no further turn is owed."""
        prompt_id, answered = str(uuid.uuid4()), False
        await self._channel.send(
            {"type": "user", "uuid": prompt_id, "message": {"role": "user", "content": text}}
        )
        while True:
            settling = answered and not self._delegated and not self._in_turn
            if settling and self._state in (None, "idle"):
                return
            try:
                async with asyncio.timeout(SETTLE_SEC if settling else None):
                    message = await self._next()
            except TimeoutError:
                return
            if message.get("type") == "result":
                self._in_turn = False
                # A background command's end starts a turn of its own, with a result that is not ours.
                answers = (message.get("user_message_uuid"), *(message.get("user_message_uuids") or ()))
                answered |= prompt_id in answers or self._state is None
                self._judge(message)
            with self._tolerant():
                if message.get("type") == "system":
                    self._on_system(message)
                elif message.get("type") in ("assistant", "user"):
                    self._on_content(message)

    def _on_system(self, message: Json) -> None:
        subtype = message.get("subtype")
        if subtype == "init":
            self._in_turn = True
            if not self._got_going:
                self._check_start(message)
        elif subtype == "session_state_changed":
            self._state = message["state"]
        elif subtype == "api_retry":
            self._emit("notice", text=f"Retrying a model call: {message.get('error')}")
        elif subtype == "compact_boundary":
            self._emit("notice", text="The context was compacted.")
        elif subtype == "task_started" and message.get("task_type") in _DELEGATED:
            self._delegated.add(message["task_id"])
        elif subtype == "task_notification":
            self._delegated.discard(message["task_id"])

    def _check_start(self, init: Json) -> None:
        if init["permissionMode"] != "bypassPermissions":
            raise AgentInstallError(
                f"{self._label} started in the permission mode {init['permissionMode']}, which would deny "
                "its commands. Remove the Claude Code settings that forbid bypassPermissions from the image."
            )
        declared = {server.name for server in self._setup.task.environment.mcp_servers}
        for server in init.get("mcp_servers", ()):
            if server["name"] in declared and server["status"] in ("failed", "needs-auth"):
                raise SetupError(
                    f"{self._label} could not connect to the task's MCP server {server['name']!r}. "
                    "Check the server's command or URL, and that it is up before the agent starts."
                )

    def _on_content(self, message: Json) -> None:
        content = message["message"]["content"]
        own = message["type"] == "assistant"
        aside = message.get("is_api_error_message") or message.get("parent_tool_use_id")
        for block in content if isinstance(content, list) else ():
            if block["type"] == "text" and own:
                self._emit("notice" if aside else "message", text=block["text"])
            elif block["type"] == "thinking":
                self._emit("thought", text=block["thinking"])
            elif block["type"].endswith("tool_use"):
                self._emit("tool_call", call_id=block["id"], name=block["name"], arguments=block["input"])
            elif block["type"].endswith("tool_result"):
                text, failed = text_of(block.get("content")), bool(block.get("is_error"))
                self._emit("tool_result", call_id=block["tool_use_id"], text=text, is_error=failed)

    def _judge(self, result: Json) -> None:
        """A failed model call ends with the subtype `success`, so that alone says nothing."""
        if denied := sorted(
            {str(denial.get("tool_name")) for denial in result.get("permission_denials") or ()}
        ):
            self._setup.journal.note(f"{self._label} was denied the use of: {', '.join(denied)}.")
        detail = result.get("result") or text_of(result.get("errors"))
        for reason in (result.get(key) for key in ("subtype", "stop_reason", "terminal_reason")):
            if reason in _OWN_ENDS:
                raise AgentError(f"{self._label} stopped ({reason}): {detail:.1000}", kind=_OWN_ENDS[reason])
        if result.get("is_error"):
            raise self._fault(
                f"failed: {detail:.1000}", provider=result.get("terminal_reason") == "api_error"
            )
