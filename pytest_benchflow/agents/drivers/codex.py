"""The driver for Codex's own protocol: `codex app-server`, which is JSON-RPC without the version field."""

import json
from typing import Any

from pytest_benchflow.agents import environment
from pytest_benchflow.agents.definition import LaunchSettings
from pytest_benchflow.agents.drivers.base import Driver, text_of
from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.agents.settings import endpoint_for
from pytest_benchflow.core import consent
from pytest_benchflow.core.errors import AgentError, AgentInstallError

#: The kind of error for each `codexErrorInfo` with which Codex ends a turn by its own doing.
_ERROR_KINDS = {
    "contextWindowExceeded": "agent-overflow",
    "sessionBudgetExceeded": "agent-cap",
    "cyberPolicy": "agent-refusal",
    "misalignmentPolicyViolation": "agent-refusal",
}
#: For each kind of item that is a tool's use: the tool's name, and the fields that are its arguments.
#: A name of None means that the item names the tool.
_TOOLS = {
    "commandExecution": ("exec_command", ("command", "cwd")),
    "fileChange": ("apply_patch", ("changes",)),
    "webSearch": ("web_search", ("query",)),
    "imageView": ("view_image", ("path",)),
    "collabAgentToolCall": (None, ("prompt", "model")),
    "mcpToolCall": (None, ()),
    "dynamicToolCall": (None, ()),
}
#: The fields that may hold a tool's output. The first that is set is used.
_OUTPUT_FIELDS = ("aggregatedOutput", "error", "result", "contentItems", "results", "status")
#: The settings that come from `--bench-effort` and the agent's options.
_USER_CHOICES = ("model_reasoning_effort", "model_instructions_file", "developer_instructions", "web_search")
_METHOD_NOT_FOUND = -32601


class CodexDriver(Driver):
    """A conversation with Codex, on one of its threads."""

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

    async def _handshake(self) -> None:
        self._request_count = 0
        #: The id of each running turn, by its thread. Each subagent has a thread of its own.
        self._running_turns: dict[str, str] = {}
        #: No turn may run until the next prompt.
        self._is_stopping = False
        self._thread_id: str | None = None
        self._completed_turn: Json | None = None
        self._open_calls: set[str] = set()
        #: Why the turn was interrupted, where the provider gave it to another model.
        self._reroute: str | None = None
        await self._request("initialize", {"clientInfo": {"name": "pytest-benchflow", "version": "1"}})
        await self._channel.send({"method": "initialized"})
        settings: Json = {
            "cwd": self._context.sandbox.workdir,
            "approvalPolicy": "never",
            "sandbox": "danger-full-access",
        }
        # A project's .codex/config.toml wins over our own file, but not over this request.
        if route := self._context.route:
            settings["model"] = route.model or await self._default_model()
        ours = self._launch.files.get("config.toml")
        if isinstance(ours, dict):
            settings["config"] = {key: ours[key] for key in _USER_CHOICES if key in ours}
        thread = await self._request("thread/start", settings)
        self._thread_id = thread["thread"]["id"]
        self._check_start(thread, settings.get("model"))

    async def _default_model(self) -> str | None:
        """The model that Codex takes where no settings name one."""
        models = (await self._request("model/list", {}))["data"]
        return next((model["model"] for model in models if model.get("isDefault")), None)

    def _check_start(self, thread: Json, model: str | None) -> None:
        """Raise if the image's managed settings have given the thread another provider or model."""
        ours = self._launch.files.get("config.toml")
        wanted = {"model": model, "modelProvider": isinstance(ours, dict) and ours.get("model_provider")}
        for key, value in wanted.items():
            if value and thread.get(key, value) != value:
                raise AgentInstallError(
                    f"{self._label} started with the {key} {thread[key]!r}, and not {value!r}. "
                    "Remove the setting that chooses it from /etc/codex in the task's image."
                )

    async def _turn(self, text: str) -> None:
        self._completed_turn = None
        self._is_stopping = False
        prompt = {"threadId": self._thread_id, "input": [{"type": "text", "text": text}]}
        await self._request("turn/start", prompt)
        while self._completed_turn is None or (self._is_stopping and self._running_turns):
            await self._handle(await self._receive())
        if self._reroute:
            raise AgentError(self._reroute, kind="agent-refusal")
        self._raise_if_failed(self._completed_turn)

    async def _interrupt(self) -> None:
        self._is_stopping = True
        for thread_id, turn_id in list(self._running_turns.items()):
            await self._send("turn/interrupt", {"threadId": thread_id, "turnId": turn_id})

    def _has_busy_subagents(self) -> bool:
        return bool(self._running_turns.keys() - {self._thread_id})

    async def close(self) -> None:
        if self._state == "finished":
            await self._interrupt()  # Codex may stay for its servers, and a subagent would then work on.
        await super().close()

    async def _send(self, method: str, params: Json) -> int:
        """Send a request without waiting for its response, and return its id."""
        self._request_count += 1
        request_id = self._request_count
        await self._channel.send({"id": request_id, "method": method, "params": params})
        return request_id

    async def _request(self, method: str, params: Json) -> Any:
        """Send a request and return its result, handling the other messages that come before that."""
        request_id = await self._send(method, params)
        while True:
            message = await self._receive()
            if message.get("id") == request_id and "method" not in message:
                break
            await self._handle(message)
        if "error" in message:
            raise self._fault(f"refused {method}: {message['error'].get('message')}")
        return message["result"]

    async def _handle(self, message: Json) -> None:
        """Answer a request from Codex, or record a notification."""
        method = message.get("method")
        params = message.get("params") or {}
        if method and "id" in message:
            await self._channel.send({"id": message["id"], **_reply_to_request(method)})
            return
        with self._skip_if_malformed():
            # Sub-agents report on threads of their own.
            on_main_thread = params.get("threadId") == self._thread_id
            if method == "turn/started":
                self._running_turns[params["threadId"]] = params["turn"]["id"]
                if self._is_stopping:
                    await self._interrupt()
            elif method == "turn/completed":
                self._running_turns.pop(params["threadId"], None)
                if on_main_thread:
                    self._completed_turn = params["turn"]
            elif method in ("item/started", "item/completed"):
                self._on_item(params["item"], on_main_thread=on_main_thread, done=method == "item/completed")
            elif method == "error":
                self._emit("notice", text=params["error"]["message"])
            elif method == "model/rerouted":
                await self._on_reroute(params)

    async def _on_reroute(self, params: Json) -> None:
        """Note that another model answered, and stop the turn if OpenAI put it in after refusing ours.

        Codex reports any other name in a response: also an alias's full name, or a gateway's own.
        """
        asked, answered = params["fromModel"], params["toModel"]
        if answered.startswith(asked.removesuffix("-latest")):
            return
        what = f"The provider of {self._definition.name} answered with {answered} in place of {asked}"
        config = self._setup.config
        endpoint = endpoint_for(self._definition, self._setup.role.model, config)
        if not (endpoint and endpoint.native) or consent.grants(config.allow, consent.MODEL_FALLBACK):
            self._setup.journal.note(f"{what}.")
        elif not self._reroute:
            self._reroute = (
                f"{what} ({params.get('reason')}), so the agent was stopped. To let that model finish, "
                f"pass --bench-allow={consent.MODEL_FALLBACK}."
            )
            await self._interrupt()

    def _on_item(self, item: Json, *, on_main_thread: bool, done: bool) -> None:
        if item["type"] in _TOOLS:
            self._on_tool(item, done)
        elif done and item["type"] == "agentMessage":
            self._emit("message" if on_main_thread else "notice", text=item["text"])
        elif done and item["type"] == "reasoning":
            self._emit("thought", text=text_of(item.get("content") or item.get("summary")))
        elif done and item["type"] == "contextCompaction":
            self._emit("notice", text="The context was compacted.")

    def _on_tool(self, item: Json, done: bool) -> None:
        """Record a tool's call when it is first reported, and its result once it is done."""
        name, fields = _TOOLS[item["type"]]
        if item["id"] not in self._open_calls:
            self._open_calls.add(item["id"])
            arguments = item.get("arguments") or {field: item.get(field) for field in fields}
            name = name or _tool_name(item)
            self._emit("tool_call", call_id=item["id"], name=name, arguments=arguments)
        if done:
            self._open_calls.discard(item["id"])
            text = _tool_output(item)
            failed = item.get("status") in ("failed", "declined")
            self._emit("tool_result", call_id=item["id"], text=text, is_error=failed)

    def _raise_if_failed(self, turn: Json) -> None:
        if turn["status"] == "completed":
            return
        error = turn.get("error") or {}
        code = str(error.get("codexErrorInfo"))
        detail = f"{error.get('message') or turn['status']:.1000}"
        if code in _ERROR_KINDS:
            raise AgentError(f"{self._label} stopped ({code}): {detail}", kind=_ERROR_KINDS[code])
        raise self._fault(f"failed: {detail}", provider=isinstance(error.get("codexErrorInfo"), dict))


def _tool_name(item: Json) -> str:
    """The name that an item gives its tool. That of an MCP server's tool is `mcp__SERVER__TOOL`."""
    parts = []
    if item.get("server"):
        parts.append(f"mcp__{item['server']}")
    if item["tool"]:
        parts.append(item["tool"])
    return "__".join(parts)


def _tool_output(item: Json) -> str:
    if item["type"] == "commandExecution":
        return text_of(item.get("aggregatedOutput"))
    for field in _OUTPUT_FIELDS:
        output = item.get(field)
        if output is not None:
            return json.dumps(output) if field == "error" else text_of(output)
    return ""


def _reply_to_request(method: str) -> Json:
    """Our reply to a request from Codex. With nobody to ask, approvals are granted and questions refused."""
    if method in ("item/commandExecution/requestApproval", "item/fileChange/requestApproval"):
        return {"result": {"decision": "accept"}}
    return {"error": {"code": _METHOD_NOT_FOUND, "message": "This client does not answer questions."}}
