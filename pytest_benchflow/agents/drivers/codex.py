"""Codex's own protocol: `codex app-server`, which is JSON-RPC without the version field."""

import json
from typing import Any

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.definition import LaunchSettings
from pytest_benchflow.agents.drivers.base import Driver, text_of
from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core.errors import AgentError

_OWN_ENDS = {
    "contextWindowExceeded": "agent-overflow",
    "sessionBudgetExceeded": "agent-cap",
    "cyberPolicy": "agent-refusal",
    "misalignmentPolicyViolation": "agent-refusal",
}
#: For each kind of item that is a tool's use: the tool's name, and the fields that are its arguments.
_TOOLS = {
    "commandExecution": ("exec_command", ("command", "cwd")),
    "fileChange": ("apply_patch", ("changes",)),
    "webSearch": ("web_search", ("query",)),
    "imageView": ("view_image", ("path",)),
    "collabAgentToolCall": (None, ("prompt", "model")),
    "mcpToolCall": (None, ()),
    "dynamicToolCall": (None, ()),
}
_OUTPUTS = ("aggregatedOutput", "error", "result", "contentItems", "results", "status")


class CodexDriver(Driver):
    protocol = "Codex's protocol"

    @classmethod
    def launch(cls, setup: AgentSetup, home: str) -> LaunchSettings:
        servers: Json = {}
        for server in environment.mcp_servers(setup):
            table: Json = {"required": True, "startup_timeout_sec": 120}
            servers[server.name] = table
            if server.transport == "stdio":
                table |= {"command": server.command, "args": server.args, "env": server.env}
            else:
                table |= {"url": server.url, "http_headers": server.headers}
            if server.tools is not None:
                table["enabled_tools"] = server.tools
        return LaunchSettings(files={"config.toml": {"mcp_servers": servers}})

    async def _open(self) -> None:
        self._requests = 0
        self._turn_id: str | None = None
        self._thread: str | None = None
        self._ended: Json | None = None
        self._calls: set[str] = set()
        await self._request("initialize", {"clientInfo": {"name": "pytest-benchflow", "version": "1"}})
        await self._channel.send({"method": "initialized"})
        settings = {
            "cwd": self._seat.sandbox.workdir,
            "approvalPolicy": "never",
            "sandbox": "danger-full-access",
        }
        self._thread = (await self._request("thread/start", settings))["thread"]["id"]

    async def _turn(self, text: str) -> None:
        self._ended = self._turn_id = None
        prompt = {"threadId": self._thread, "input": [{"type": "text", "text": text}]}
        self._turn_id = (await self._request("turn/start", prompt))["turn"]["id"]
        while self._ended is None:
            await self._handle(await self._next())
        self._judge(self._ended)

    async def _interrupt(self) -> None:
        await self._send("turn/interrupt", {"threadId": self._thread, "turnId": self._turn_id})

    async def _send(self, method: str, params: Json) -> int:
        self._requests = number = self._requests + 1
        await self._channel.send({"id": number, "method": method, "params": params})
        return number

    async def _request(self, method: str, params: Json) -> Any:
        number = await self._send(method, params)
        while (message := await self._next()).get("id") != number or "method" in message:
            await self._handle(message)
        if "error" in message:
            raise self._fault(f"refused {method}: {message['error'].get('message')}")
        return message["result"]

    async def _handle(self, message: Json) -> None:
        method, params = message.get("method"), message.get("params") or {}
        if method and "id" in message:
            await self._channel.send({"id": message["id"], **_reply(method)})
            return
        with self._tolerant():
            # Sub-agents report on threads of their own.
            own = params.get("threadId") == self._thread
            if method == "turn/completed" and own:
                self._ended = params["turn"]
            elif method in ("item/started", "item/completed"):
                self._on_item(params["item"], own=own, done=method == "item/completed")
            elif method == "error":
                self._emit("notice", text=params["error"]["message"])

    def _on_item(self, item: Json, *, own: bool, done: bool) -> None:
        if item["type"] in _TOOLS:
            self._on_tool(item, done)
        elif done and item["type"] == "agentMessage":
            self._emit("message" if own else "notice", text=item["text"])
        elif done and item["type"] == "reasoning":
            self._emit("thought", text=text_of(item.get("content") or item.get("summary")))
        elif done and item["type"] == "contextCompaction":
            self._emit("notice", text="The context was compacted.")

    def _on_tool(self, item: Json, done: bool) -> None:
        name, fields = _TOOLS[item["type"]]
        if item["id"] not in self._calls:
            self._calls.add(item["id"])
            arguments = item.get("arguments") or {field: item.get(field) for field in fields}
            name = name or "__".join(
                filter(None, [item.get("server") and f"mcp__{item['server']}", item["tool"]])
            )
            self._emit("tool_call", call_id=item["id"], name=name, arguments=arguments)
        if done:
            self._calls.discard(item["id"])
            output = next((item[field] for field in _OUTPUTS if item.get(field) is not None), "")
            if item["type"] == "commandExecution":
                output = item.get("aggregatedOutput")
            text = json.dumps(output) if output is item.get("error") is not None else text_of(output)
            failed = item.get("status") in ("failed", "declined")
            self._emit("tool_result", call_id=item["id"], text=text, is_error=failed)

    def _judge(self, turn: Json) -> None:
        if turn["status"] == "completed":
            return
        error = turn.get("error") or {}
        code, detail = str(error.get("codexErrorInfo")), f"{error.get('message') or turn['status']:.1000}"
        if code in _OWN_ENDS:
            raise AgentError(f"{self._label} stopped ({code}): {detail}", kind=_OWN_ENDS[code])
        raise self._fault(f"failed: {detail}", provider=isinstance(error.get("codexErrorInfo"), dict))


def _reply(method: str) -> Json:
    """Nobody is there to ask: approvals are granted, and questions refused."""
    if method in ("item/commandExecution/requestApproval", "item/fileChange/requestApproval"):
        return {"result": {"decision": "accept"}}
    return {"error": {"code": -32601, "message": "This client does not answer questions."}}
