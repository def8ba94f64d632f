"""Taking a provider's own web tools out of a request.

Those tools run on the provider's servers, so they would reach the web whatever the task's network policy.
"""

from dataclasses import replace

from pytest_benchflow.models.dialects.wire import Json, ModelRequest

_TOOL_TYPE_PREFIXES = ("web_search", "web_fetch", "mcp", "openrouter:web")
#: Gemini has a key for each tool, and takes it in camel case or snake case.
_GEMINI_TOOLS = {"googlesearch", "googlesearchretrieval", "urlcontext", "googlemaps", "enterprisewebsearch"}
_BODY_FIELDS = {"web_search_options", "mcp_servers", "search_parameters", "enable_search", "plugins"}


def without_web_tools(request: ModelRequest) -> ModelRequest:
    """A copy of the request without the provider's web tools, or `request` itself where it has none."""
    body = {key: value for key, value in request.body.items() if key not in _BODY_FIELDS}
    tools = body.get("tools")
    if isinstance(tools, list) and tools:
        stripped = [_strip_web_access(tool) if isinstance(tool, dict) else tool for tool in tools]
        body["tools"] = [tool for tool in stripped if tool]
        if not body["tools"]:
            del body["tools"]
            body.pop("tool_choice", None)
    return request if body == request.body else replace(request, body=body)


def _strip_web_access(tool: Json) -> Json:
    """What is left of an entry of `tools` without its web tools, which may be nothing."""
    if str(tool.get("type")).startswith(_TOOL_TYPE_PREFIXES):
        return {}
    return {key: value for key, value in tool.items() if key.replace("_", "").lower() not in _GEMINI_TOOLS}
