"""The four model APIs on the wire: their paths, their streams' framing and their errors."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args
from urllib.parse import parse_qs, unquote, urlsplit

#: Anthropic Messages, OpenAI Chat Completions, OpenAI Responses and Gemini.
Dialect = Literal["anthropic", "chat", "responses", "gemini"]
DIALECTS: tuple[Dialect, ...] = get_args(Dialect)
Action = Literal["generate", "count"]
Json = dict[str, Any]

#: The type of Codex's tool that finds other tools, which has no name.
TOOL_SEARCH = "tool_search"
#: Each model path after the API's root. Gemini's hold the model's name, and are matched apart.
PATHS: dict[tuple[Dialect, Action], str] = {
    ("anthropic", "generate"): "/messages",
    ("anthropic", "count"): "/messages/count_tokens",
    ("chat", "generate"): "/chat/completions",
    ("responses", "generate"): "/responses",
    ("responses", "count"): "/responses/input_tokens",
}
_GEMINI_PATH = re.compile(r"/models/(.+):(generateContent|streamGenerateContent|countTokens)")
_API_ROOT = re.compile(r"^(/v1(beta|alpha)?)*(?=/)")

_ERROR_TYPES = {
    400: ("invalid_request_error", "INVALID_ARGUMENT"),
    401: ("authentication_error", "UNAUTHENTICATED"),
    403: ("permission_error", "PERMISSION_DENIED"),
    404: ("not_found_error", "NOT_FOUND"),
    413: ("request_too_large", "INVALID_ARGUMENT"),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED"),
    529: ("overloaded_error", "UNAVAILABLE"),
}


@dataclass(frozen=True)
class ModelRequest:
    """A request to a model."""

    dialect: Dialect
    action: Action
    model: str
    stream: bool
    body: Json

    @property
    def tools(self) -> list[Json]:
        """The tools on offer, as the dialect spells them, with their groups opened."""
        offered = objects(self.body.get("tools"))
        for item in objects(self.body.get("input")):
            offered += objects(item.get("tools"))  # Codex adds some, and those that a search has found.
        found: list[Json] = []
        for tool in offered:
            group = tool.get("functionDeclarations") or tool.get("function_declarations") or tool.get("tools")
            space = {"namespace": tool.get("name")} if tool.get("type") == "namespace" else {}
            found += [each | space for each in objects(group)] or objects([tool.get("function")]) or [tool]
        return found


def objects(value: Any) -> list[Json]:
    """The objects in what ought to be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def api_path(target: str) -> str:
    """A request's path without its query and the API's version, which callers spell in many ways."""
    return _API_ROOT.sub("", unquote(urlsplit(target).path)).rstrip("/")


def parse_ask(target: str, data: bytes) -> ModelRequest | None:
    """What a POST asks for, or None where its path is not a model's. A bad body raises `ValueError`."""
    path = api_path(target)
    known = next((key for key, ending in PATHS.items() if path == ending), None)
    gemini = _GEMINI_PATH.fullmatch(path)
    if not known and not gemini:
        return None
    body = parse_object(data)
    if body is None:
        raise ValueError("The request's body is not a JSON object.")
    if gemini:
        action: Action = "count" if gemini[2] == "countTokens" else "generate"
        return ModelRequest("gemini", action, gemini[1], gemini[2].startswith("stream"), body)
    assert known
    return ModelRequest(*known, str(body.get("model") or ""), bool(body.get("stream")), body)


def parse_object(data: bytes | str) -> Json | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def frame(dialect: Dialect, event: Json) -> bytes:
    """One server-sent event."""
    name = f"event: {event.get('type')}\n" if dialect in ("anthropic", "responses") else ""
    return name.encode() + b"data: " + encode(event) + b"\n\n"


def error_body(dialect: Dialect, status: int, message: str, code: str | None = None) -> Json:
    kind, name = _ERROR_TYPES.get(status) or (
        ("api_error", "INTERNAL") if status >= 500 else _ERROR_TYPES[400]
    )
    if dialect == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message}}
    if dialect == "gemini":
        return {"error": {"code": status, "message": message, "status": name}}
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def token_count(dialect: Dialect, body: Json) -> Json:
    """An answer to a request for a count, estimated at four characters a token."""
    return {"totalTokens" if dialect == "gemini" else "input_tokens": len(encode(body)) // 4}


def model_list(names: list[str]) -> Json:
    """A list of models that the clients of every dialect can read."""
    models = [{"id": name, "object": "model", "type": "model", "display_name": name} for name in names]
    return {"object": "list", "data": models, "has_more": False, "models": []}


def keys_in(target: str, headers: Mapping[str, str]) -> list[str]:
    """Whatever a request offers as its key, in any dialect's place for one."""
    keys = [headers.get(name, "") for name in ("x-api-key", "x-goog-api-key", "api-key")]
    return [
        headers.get("authorization", "").rpartition(" ")[2],
        *keys,
        *parse_qs(urlsplit(target).query).get("key", []),
    ]
