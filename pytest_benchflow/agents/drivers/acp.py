"""The driver for the Agent Client Protocol (ACP), on the official SDK.

Messages from the agent stay plain JSON: real agents send more, and less, than the SDK's schema allows.
"""

from typing import TYPE_CHECKING, Any

from acp import PROTOCOL_VERSION, RequestError
from acp.connection import Connection

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.drivers.acp_updates import UpdateCollector
from pytest_benchflow.agents.drivers.base import Driver, looks_like_command
from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.core.errors import AgentError, AgentInstallError

if TYPE_CHECKING:
    from pytest_benchflow.tasks.settings import McpServer

#: What agents call the mode in which they neither ask nor deny. The sandbox is then their only limit.
_PERMISSIVE_MODES = (
    "bypassPermissions",
    "agent-full-access",
    "full-access",
    "yolo",
    "auto-approve",
    "always-approve",
)
#: The kind of error for each `stopReason` with which an agent ends a turn by its own doing.
_ERROR_KINDS = {"refusal": "agent-refusal", "max_tokens": "agent-cap", "max_turn_requests": "agent-cap"}
#: Error codes that blame the provider: "authentication required", and HTTP statuses, which some agents use.
_PROVIDER_CODES = (-32000, 401, 403, 429, 500, 502, 503, 529)
#: Goes before a prompt that looks like a command. ACP cannot mark a prompt as plain text, and agents strip
#: spaces before they look for a command.
_PLAIN_TEXT_PREFIX = "Task:\n"


class AcpDriver(Driver):
    """A conversation with an ACP agent, which gets every permission but no file system or terminal."""

    protocol = "ACP"

    async def _handshake(self) -> None:
        self._updates = UpdateCollector(self._emit)
        self._cancelled = False
        self._connection = Connection(self._handle, self._channel)
        agent_info = await self._request(
            "initialize",
            protocolVersion=PROTOCOL_VERSION,
            clientCapabilities={"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False},
            clientInfo={"name": "pytest-benchflow", "version": "1"},
        )
        version = agent_info["protocolVersion"]
        if version != PROTOCOL_VERSION:
            raise AgentInstallError(
                f"{self._label} speaks version {version} of ACP, and this client version "
                f"{PROTOCOL_VERSION}. Choose another release of the agent."
            )
        offered = (agent_info.get("agentCapabilities") or {}).get("mcpCapabilities") or {}
        remote = [transport for transport, name in environment.REMOTE_TRANSPORTS.items() if offered.get(name)]
        environment.check_mcp(self._setup, self._definition.name, ["stdio", *remote])
        servers = [_server_description(server) for server in environment.mcp_servers(self._setup)]
        session = await self._request("session/new", cwd=self._context.sandbox.workdir, mcpServers=servers)
        self._session_id = session["sessionId"]
        modes = [mode["id"] for mode in (session.get("modes") or {}).get("availableModes") or ()]
        permissive_mode = next((mode for mode in _PERMISSIVE_MODES if mode in modes), None)
        mode = self._definition.mode or permissive_mode
        if mode:
            await self._request("session/set_mode", sessionId=self._session_id, modeId=mode)
        for setting, value in self._launch.session.items():
            await self._request(
                "session/set_config_option", sessionId=self._session_id, configId=setting, value=value
            )

    async def _turn(self, text: str) -> None:
        self._cancelled = False
        self._updates.begin()
        if looks_like_command(text):
            text = _PLAIN_TEXT_PREFIX + text
        try:
            answer = await self._request(
                "session/prompt", sessionId=self._session_id, prompt=[{"type": "text", "text": text}]
            )
        finally:
            self._updates.finish()
        reason = answer["stopReason"]
        if reason in _ERROR_KINDS:
            raise AgentError(f"{self._label} stopped ({reason}).", kind=_ERROR_KINDS[reason])
        if self._updates.turn_failed:
            raise self._fault(f"failed: {self._answer.strip():.1000}", provider=True)
        if reason != "end_turn":
            raise self._fault(f"ended its turn unasked ({reason})")

    async def _interrupt(self) -> None:
        self._cancelled = True
        await self._connection.send_notification("session/cancel", {"sessionId": self._session_id})

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await self._connection.close()

    async def _request(self, method: str, **params: Any) -> Any:
        try:
            return await self._connection.send_request(method, params)
        except RequestError as error:
            self._updates.finish()
            what = f"answered {method} with the error {error.code}: {error} {error.data or ''}".strip()[:1000]
            blames_provider = method == "session/prompt" and error.code in _PROVIDER_CODES
            raise self._fault(what, provider=blames_provider) from None

    async def _handle(self, method: str, params: Any, is_notification: bool) -> Json | None:
        """Handle a request or a notification from the agent."""
        with self._skip_if_malformed():
            if method == "session/update":
                self._updates.add(params["update"])
            elif method == "session/request_permission":
                return {"outcome": self._answer_permission_request(params["options"])}
        if is_notification:
            return None
        raise RequestError.method_not_found(method)

    def _answer_permission_request(self, options: list[Json]) -> Json:
        """Grant a permission, unless the turn was cancelled.

        It is granted once if possible, since some agents would save "always" in the workspace.
        """
        if self._cancelled:
            return {"outcome": "cancelled"}
        for kind in ("allow_once", "allow_always"):
            for option in options:
                if option["kind"] == kind:
                    return {"outcome": "selected", "optionId": option["optionId"]}
        return {"outcome": "cancelled"}


def _server_description(server: "McpServer") -> Json:
    """An MCP server in the form that `session/new` takes."""

    def pairs(table: dict[str, str]) -> list[Json]:
        return [{"name": name, "value": value} for name, value in table.items()]

    if server.transport == "stdio":
        return {"name": server.name, "command": server.command, "args": server.args, "env": pairs(server.env)}
    kind = environment.REMOTE_TRANSPORTS[server.transport]
    return {"type": kind, "name": server.name, "url": server.url, "headers": pairs(server.headers)}
