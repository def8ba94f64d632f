"""A command in the words of each agent's shell tool."""

import json
import re
from typing import Any

from pytest_benchflow.models.dialects.replies import ReplyToolCall
from pytest_benchflow.models.dialects.wire import Json, ModelRequest

_SHELL_TOOLS = (
    *("bash", "exec_command", "shell_command", "shell", "run_shell_command", "terminal", "execute_bash"),
    *("run_command", "bash_command", "exec"),
)
#: How long the agent is asked to wait for a command, by the name that its tool has for that.
_LONG_WAITS = {
    "Bash": {"timeout": 600_000},
    "terminal": {"timeout": 600},
    "shell_command": {"timeout_ms": 600_000},
}
_FILLERS = {
    "string": "Run the command",
    "boolean": False,
    "integer": 0,
    "number": 0,
    "array": [],
    "object": {},
}


def shell_call(ask: ModelRequest, command: str) -> ReplyToolCall | None:
    """`command` for the caller's shell tool, with whatever else that tool requires."""
    tools = {str(tool.get("name", "")).lower(): tool for tool in ask.tools}
    tool = next((tools[name] for name in _SHELL_TOOLS if name in tools), None)
    if tool is None:
        return None
    if tool.get("type") == "custom":  # Codex's newer models run commands from JavaScript.
        arguments = json.dumps({"cmd": command, "yield_time_ms": 30_000})
        return tool_call(ask, tool["name"], f"text(await tools.exec_command({arguments}));")
    schema = tool.get("input_schema") or tool.get("parameters") or tool.get("parametersJsonSchema") or {}
    fields = schema.get("properties") or {}
    key = "cmd" if "cmd" in fields else "command"
    values: Json = {name: _filler(fields.get(name, {})) for name in schema.get("required") or []}
    waits = {"yield_time_ms": 30_000, **_LONG_WAITS.get(tool["name"], {})}
    values |= {name: wait for name, wait in waits.items() if name in fields}
    as_list = str(fields.get(key, {}).get("type")).lower() == "array"
    return tool_call(ask, tool["name"], values | {key: ["bash", "-lc", command] if as_list else command})


def tool_call(ask: ModelRequest, name: str, arguments: Json | str) -> ReplyToolCall:
    namespace = next((tool.get("namespace") for tool in ask.tools if tool.get("name") == name), None)
    if ask.dialect == "responses" and (served := re.fullmatch(r"(mcp__.+?)__(.+)", name)):
        # Codex keeps an MCP server's tools in a namespace, and lists them only after a search.
        flat = any(tool.get("name") == name for tool in ask.tools)
        namespace, name = (namespace, name) if flat else served.groups()
    return ReplyToolCall(name, arguments, namespace=namespace)


def _filler(schema: Json) -> Any:
    if schema.get("enum"):
        return "LOW" if "LOW" in schema["enum"] else schema["enum"][0]
    return _FILLERS.get(str(schema.get("type", "string")).lower())
