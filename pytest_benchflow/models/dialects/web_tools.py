"""The tools by which a provider reaches the web for its caller, past a task's network policy."""

from dataclasses import replace

from pytest_benchflow.models.dialects.wire import Json, ModelRequest

_TYPES = ("web_search", "web_fetch", "mcp", "openrouter:web")
_GEMINI_TOOLS = {"googlesearch", "googlesearchretrieval", "urlcontext", "googlemaps", "enterprisewebsearch"}
_FIELDS = {"web_search_options", "mcp_servers", "search_parameters", "enable_search", "plugins"}


def without_web(ask: ModelRequest) -> ModelRequest:
    """The request without them, or `ask` itself where it has none."""
    body = {key: value for key, value in ask.body.items() if key not in _FIELDS}
    tools = body.get("tools")
    if isinstance(tools, list) and tools:
        body["tools"] = [kept for tool in tools if (kept := _kept(tool) if isinstance(tool, dict) else tool)]
        if not body["tools"]:
            body = {key: value for key, value in body.items() if key not in ("tools", "tool_choice")}
    return ask if body == ask.body else replace(ask, body=body)


def _kept(tool: Json) -> Json:
    if str(tool.get("type")).startswith(_TYPES):
        return {}
    return {key: value for key, value in tool.items() if key.replace("_", "").lower() not in _GEMINI_TOOLS}
