"""The driver for Claude Code's own protocol: `claude -p` with streamed JSON in and out."""

import asyncio
import time
import uuid
from contextlib import suppress

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.definition import LaunchSettings
from pytest_benchflow.agents.drivers.base import Driver, looks_like_command, text_of
from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.agents.drivers.claude_background import BackgroundWork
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
#: How long to wait after a result for the next turn, where Claude Code does not say that it is idle.
NEXT_TURN_WAIT_SEC = 5
#: How often to look at the background work while waiting for it.
POLL_SEC = 1


class ClaudeDriver(Driver):
    """A conversation with Claude Code."""

    protocol = "Claude Code's protocol"

    @classmethod
    def launch(cls, setup: AgentSetup, home: str) -> LaunchSettings:
        # Without this, a project's settings would choose the model where the user has not.
        launch = LaunchSettings(args=() if setup.role.model else ("--model=default",))
        if setup.task.environment.mcp_servers:
            launch |= LaunchSettings(
                args=(f"--mcp-config={home}/mcp.json",), files={"mcp.json": environment.mcp_json(setup)}
            )
        return launch

    def stop_waiting(self) -> bool:
        """End the prompt if Claude Code has ended its turn and waits only for commands, and say if so."""
        background = self._background
        if not self._answered or self._in_turn or not background.is_awaited or background.has_subagents:
            return False
        self._setup.journal.note(
            f"{self._label} had ended its turn, and at its time limit was still waiting for work in the "
            f"background: {'; '.join(background.descriptions) or 'a wake-up':.300}."
        )
        background.forget()
        self._wait_is_over = True
        return True

    def has_overdue_commands(self) -> bool:
        return self._background.has_overdue_commands

    async def _handshake(self) -> None:
        self._background = BackgroundWork(self._context.sandbox, self._channel.id, self._helpers)
        #: The current prompt has had its result.
        self._answered = False
        self._in_turn = False
        #: Background work has ended between turns, so another is about to start.
        self._turn_is_due = False
        #: The rollout has ended the wait for background work, by `stop_waiting` or an interrupt.
        self._wait_is_over = False
        #: Such as "idle". It stays None with a release that does not report it.
        self._session_state: str | None = None
        await self._send_control_request("initialize")
        while (await self._receive()).get("type") != "control_response":
            pass

    async def _interrupt(self) -> None:
        self._wait_is_over = True
        await self._send_control_request("interrupt")

    def _has_busy_subagents(self) -> bool:
        return self._background.has_subagents

    def _count_background_commands(self) -> int:
        return self._background.n_commands

    async def _send_control_request(self, subtype: str) -> None:
        await self._channel.send(
            {"type": "control_request", "request_id": subtype, "request": {"subtype": subtype}}
        )

    async def _turn(self, text: str) -> None:
        """Send a prompt, and read until it has its result and no background work will start another turn."""
        prompt_id = str(uuid.uuid4())
        self._answered = self._wait_is_over = False
        prompt: Json = {"type": "user", "uuid": prompt_id, "message": {"role": "user", "content": text}}
        if looks_like_command(text):
            prompt["client_composed"] = True  # The model then gets it as it is.
        await self._channel.send(prompt)
        while (message := await self._next_in_turn()) is not None:
            if message.get("type") == "result":
                self._in_turn = False
                # A background command's end starts a turn of its own, with a result that is not ours.
                answered_ids = (message.get("user_message_uuid"), *(message.get("user_message_uuids") or ()))
                if prompt_id in answered_ids or self._session_state is None:
                    self._answered = True
                self._raise_if_failed(message)
            with self._skip_if_malformed():
                if message.get("type") == "system":
                    self._on_system(message)
                elif message.get("type") in ("assistant", "user"):
                    self._on_content(message)
                elif message.get("wakeup_source"):
                    self._background.set_wakeup(None)

    async def _next_in_turn(self) -> Json | None:
        """The next message, or None once Claude Code has nothing more to do for the current prompt."""
        if not self._answered or self._in_turn:
            return await self._receive()
        waiting_since = time.monotonic()
        while not self._wait_is_over:
            if not self._background.is_awaited:
                is_idle = self._session_state in (None, "idle") and not self._turn_is_due
                if is_idle or time.monotonic() - waiting_since >= NEXT_TURN_WAIT_SEC:
                    break
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SEC):
                    return await self._receive()
            self._channel.last_activity = time.monotonic()  # Waiting for a command is not being idle.
            await self._background.find_servers()
        return None

    def _on_system(self, message: Json) -> None:
        subtype = message.get("subtype")
        if subtype == "init":
            self._in_turn, self._turn_is_due = True, False
            if not self._began_work:
                self._check_start(message)
        elif subtype == "session_state_changed":
            self._session_state = message["state"]
        elif subtype == "api_retry":
            self._emit("notice", text=f"Retrying a model call: {message.get('error')}")
        elif subtype == "compact_boundary":
            self._emit("notice", text="The context was compacted.")
        elif subtype in ("model_fallback", "model_refusal_fallback"):
            self._emit("notice", text=str(message.get("content") or "Another model took over."))
        elif subtype == "task_started":
            self._background.add_task(message)
        elif subtype == "background_tasks_changed":
            self._background.set_tasks(message["tasks"])
            self._turn_is_due = not self._in_turn
        elif subtype == "task_notification":
            self._background.remove_task(message["task_id"])
            self._turn_is_due = not self._in_turn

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
        outcome = message.get("tool_use_result")
        if isinstance(outcome, dict) and "scheduledFor" in outcome:
            self._background.set_wakeup(outcome.get("clampedDelaySeconds"))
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
