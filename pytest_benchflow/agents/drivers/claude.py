"""The driver for Claude Code's own protocol: `claude -p` with streamed JSON in and out."""

import asyncio
import uuid

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.definition import LaunchSettings
from pytest_benchflow.agents.drivers.base import Driver, text_of
from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core.errors import AgentError, AgentInstallError, SetupError

#: The kind of error for each reason for which Claude Code ends a turn by its own doing.
_ERROR_KINDS = {
    "error_max_turns": "agent-cap",
    "error_max_budget_usd": "agent-cap",
    "refusal": "agent-refusal",
    "prompt_too_long": "agent-overflow",
    "blocking_limit": "agent-overflow",
}
#: Background work whose end starts another turn. A background shell may be a service, and never end.
_SUBAGENT_TASK_TYPES = ("local_agent", "local_workflow")
#: How long to wait after a result for the next turn, where Claude Code does not say that it is idle.
NEXT_TURN_WAIT_SEC = 5


class ClaudeDriver(Driver):
    """A conversation with Claude Code."""

    protocol = "Claude Code's protocol"

    @classmethod
    def launch(cls, setup: AgentSetup, home: str) -> LaunchSettings:
        if not setup.task.environment.mcp_servers:
            return LaunchSettings()
        return LaunchSettings(
            args=(f"--mcp-config={home}/mcp.json",), files={"mcp.json": environment.mcp_json(setup)}
        )

    async def _handshake(self) -> None:
        self._running_subagents: set[str] = set()
        self._in_turn = False
        #: Such as "idle". It stays None with a release that does not report it.
        self._session_state: str | None = None
        await self._send_control_request("initialize")
        while (await self._receive()).get("type") != "control_response":
            pass

    async def _interrupt(self) -> None:
        self._running_subagents.clear()
        await self._send_control_request("interrupt")

    async def _send_control_request(self, subtype: str) -> None:
        await self._channel.send(
            {"type": "control_request", "request_id": subtype, "request": {"subtype": subtype}}
        )

    async def _turn(self, text: str) -> None:
        """Send a prompt, and read until it has its result and no subagent will start a further turn."""
        prompt_id = str(uuid.uuid4())
        answered = False
        await self._channel.send(
            {"type": "user", "uuid": prompt_id, "message": {"role": "user", "content": text}}
        )
        while True:
            may_be_over = answered and not self._running_subagents and not self._in_turn
            if may_be_over and self._session_state in (None, "idle"):
                return
            try:
                async with asyncio.timeout(NEXT_TURN_WAIT_SEC if may_be_over else None):
                    message = await self._receive()
            except TimeoutError:
                return
            if message.get("type") == "result":
                self._in_turn = False
                # A background command's end starts a turn of its own, with a result that is not ours.
                answered_ids = (message.get("user_message_uuid"), *(message.get("user_message_uuids") or ()))
                if prompt_id in answered_ids or self._session_state is None:
                    answered = True
                self._raise_if_failed(message)
            with self._skip_if_malformed():
                if message.get("type") == "system":
                    self._on_system(message)
                elif message.get("type") in ("assistant", "user"):
                    self._on_content(message)

    def _on_system(self, message: Json) -> None:
        subtype = message.get("subtype")
        if subtype == "init":
            self._in_turn = True
            if not self._began_work:
                self._check_start(message)
        elif subtype == "session_state_changed":
            self._session_state = message["state"]
        elif subtype == "api_retry":
            self._emit("notice", text=f"Retrying a model call: {message.get('error')}")
        elif subtype == "compact_boundary":
            self._emit("notice", text="The context was compacted.")
        elif subtype == "task_started" and message.get("task_type") in _SUBAGENT_TASK_TYPES:
            self._running_subagents.add(message["task_id"])
        elif subtype == "task_notification":
            self._running_subagents.discard(message["task_id"])

    def _check_start(self, init: Json) -> None:
        """Raise if Claude Code would deny its commands, or could not reach an MCP server of the task's."""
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
        from_assistant = message["type"] == "assistant"
        # A report of a failed model call, or a subagent's text, is not the agent's answer.
        is_notice = message.get("is_api_error_message") or message.get("parent_tool_use_id")
        if not isinstance(content, list):
            return
        for block in content:
            if block["type"] == "text" and from_assistant:
                self._emit("notice" if is_notice else "message", text=block["text"])
            elif block["type"] == "thinking":
                self._emit("thought", text=block["thinking"])
            elif block["type"].endswith("tool_use"):
                self._emit("tool_call", call_id=block["id"], name=block["name"], arguments=block["input"])
            elif block["type"].endswith("tool_result"):
                text = text_of(block.get("content"))
                failed = bool(block.get("is_error"))
                self._emit("tool_result", call_id=block["tool_use_id"], text=text, is_error=failed)

    def _raise_if_failed(self, result: Json) -> None:
        """Note the tools that were denied, and raise if a `result` message reports a failure.

        A failed model call ends with the subtype `success`, so the subtype alone says nothing.
        """
        denials = result.get("permission_denials") or ()
        denied = sorted({str(denial.get("tool_name")) for denial in denials})
        if denied:
            self._setup.journal.note(f"{self._label} was denied the use of: {', '.join(denied)}.")
        detail = result.get("result") or text_of(result.get("errors"))
        for key in ("subtype", "stop_reason", "terminal_reason"):
            reason = result.get(key)
            if reason in _ERROR_KINDS:
                raise AgentError(
                    f"{self._label} stopped ({reason}): {detail:.1000}", kind=_ERROR_KINDS[reason]
                )
        if result.get("is_error"):
            raise self._fault(
                f"failed: {detail:.1000}", provider=result.get("terminal_reason") == "api_error"
            )
