"""The Agent Client Protocol, on the official SDK.

Messages from the agent stay plain JSON: real agents send more, and less, than the SDK's schema allows.
"""

from typing import TYPE_CHECKING, Any

from acp import PROTOCOL_VERSION, RequestError
from acp.connection import Connection

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.drivers.acp_updates import Updates
from pytest_benchflow.agents.drivers.base import Driver
from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.core.errors import AgentError, AgentInstallError

if TYPE_CHECKING:
    from pytest_benchflow.tasks.settings import McpServer

#: What agents call the mode in which they neither ask nor deny. The sandbox is the only fence.
_OPEN_MODES = (
    "bypassPermissions",
    "agent-full-access",
    "full-access",
    "yolo",
    "auto-approve",
    "always-approve",
)
_OWN_ENDS = {"refusal": "agent-refusal", "max_tokens": "agent-cap", "max_turn_requests": "agent-cap"}
#: "Authentication required", and the HTTP statuses that some agents use as codes.
_PROVIDER_CODES = (-32000, 401, 403, 429, 500, 502, 503, 529)
_CAPABILITIES = {"streamable-http": "http", "sse": "sse"}


class AcpDriver(Driver):
    protocol = "ACP"

    async def _open(self) -> None:
        self._updates = Updates(self._emit)
        self._cancelled = False
        self._connection = Connection(self._handle, self._channel)
        hello = await self._request(
            "initialize",
            protocolVersion=PROTOCOL_VERSION,
            clientCapabilities={"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False},
            clientInfo={"name": "pytest-benchflow", "version": "1"},
        )
        if hello["protocolVersion"] != PROTOCOL_VERSION:
            raise AgentInstallError(
                f"{self._label} speaks version {hello['protocolVersion']} of ACP, and this client version "
                f"{PROTOCOL_VERSION}. Choose another release of the agent."
            )
        offered = (hello.get("agentCapabilities") or {}).get("mcpCapabilities") or {}
        transports = ["stdio", *(transport for transport, name in _CAPABILITIES.items() if offered.get(name))]
        environment.check_mcp(self._setup, self._definition.name, transports)
        servers = [_describe(server) for server in environment.mcp_servers(self._setup)]
        session = await self._request("session/new", cwd=self._seat.sandbox.workdir, mcpServers=servers)
        self._session = session["sessionId"]
        modes = [mode["id"] for mode in (session.get("modes") or {}).get("availableModes") or ()]
        if mode := self._definition.mode or next((mode for mode in _OPEN_MODES if mode in modes), None):
            await self._request("session/set_mode", sessionId=self._session, modeId=mode)
        for setting, value in self._launch.session.items():
            await self._request(
                "session/set_config_option", sessionId=self._session, configId=setting, value=value
            )

    async def _turn(self, text: str) -> None:
        self._cancelled = False
        self._updates.begin()
        try:
            answer = await self._request(
                "session/prompt", sessionId=self._session, prompt=[{"type": "text", "text": text}]
            )
        finally:
            self._updates.finish()
        reason = answer["stopReason"]
        if reason in _OWN_ENDS:
            raise AgentError(f"{self._label} stopped ({reason}).", kind=_OWN_ENDS[reason])
        if self._updates.broken:
            raise self._fault(f"failed: {self._answer.strip():.1000}", provider=True)
        if reason != "end_turn":
            raise self._fault(f"ended its turn unasked ({reason})")

    async def _interrupt(self) -> None:
        self._cancelled = True
        await self._connection.send_notification("session/cancel", {"sessionId": self._session})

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
            raise self._fault(
                what, provider=method == "session/prompt" and error.code in _PROVIDER_CODES
            ) from None

    async def _handle(self, method: str, params: Any, is_notification: bool) -> Json | None:
        with self._tolerant():
            if method == "session/update":
                self._updates.add(params["update"])
            elif method == "session/request_permission":
                return {"outcome": self._permit(params["options"])}
        if is_notification:
            return None
        raise RequestError.method_not_found(method)

    def _permit(self, options: list[Json]) -> Json:
        """Once rather than always, which some agents would save in the workspace."""
        for kind in () if self._cancelled else ("allow_once", "allow_always"):
            for option in options:
                if option["kind"] == kind:
                    return {"outcome": "selected", "optionId": option["optionId"]}
        return {"outcome": "cancelled"}


def _describe(server: "McpServer") -> Json:
    def pairs(table: dict[str, str]) -> list[Json]:
        return [{"name": name, "value": value} for name, value in table.items()]

    if server.transport == "stdio":
        return {"name": server.name, "command": server.command, "args": server.args, "env": pairs(server.env)}
    kind = _CAPABILITIES[server.transport]
    return {"type": kind, "name": server.name, "url": server.url, "headers": pairs(server.headers)}
