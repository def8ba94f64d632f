"""What a model request is, and how the four APIs look over HTTP: their paths, events and errors."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args
from urllib.parse import parse_qs, unquote, urlsplit

import orjson
import pydantic_core

from pytest_benchflow.core.model_call import Dialect as Dialect, Purpose as Purpose

DIALECTS: tuple[Dialect, ...] = get_args(Dialect)
#: What a request asks for: a reply, or only a count of its own tokens.
Action = Literal["generate", "count"]
Json = dict[str, Any]

#: The type of Codex's tool that finds other tools, which has no name.
TOOL_SEARCH = "tool_search"
#: The path of each request after the API's root. Gemini's hold the model's name, so they have a pattern.
PATHS: dict[tuple[Dialect, Action], str] = {
    ("anthropic", "generate"): "/messages",
    ("anthropic", "count"): "/messages/count_tokens",
    ("chat", "generate"): "/chat/completions",
    ("responses", "generate"): "/responses",
    ("responses", "count"): "/responses/input_tokens",
}
_GEMINI_PATH = re.compile(r"/models/(.+):(generateContent|streamGenerateContent|countTokens)")
_API_ROOT = re.compile(r"^(/v1(beta|alpha)?)*(?=/)")

_GEMINI_SPELLINGS = {
    "function_call": "functionCall",
    "function_response": "functionResponse",
    "system_instruction": "systemInstruction",
}
_CHARACTERS_PER_TOKEN = 4
#: For each status, the error's type as Anthropic and OpenAI name it, and as Gemini does.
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
    """A request to a model: its JSON body, and what was read from its path and body."""

    dialect: Dialect
    action: Action
    model: str
    stream: bool
    body: Json

    @property
    def tools(self) -> list[Json]:
        """The tools on offer, as the dialect spells them, with each group replaced by its members."""
        offered = objects(self.body.get("tools"))
        for item in objects(self.body.get("input")):
            offered += objects(item.get("tools"))  # Codex adds some, and those that a search has found.
        tools: list[Json] = []
        for tool in offered:
            group = tool.get("functionDeclarations") or tool.get("function_declarations") or tool.get("tools")
            if members := objects(group):
                namespace = {"namespace": tool.get("name")} if tool.get("type") == "namespace" else {}
                tools += [member | namespace for member in members]
            elif isinstance(tool.get("function"), dict):
                tools.append(tool["function"])
            else:
                tools.append(tool)
        return tools


def objects(value: Any) -> list[Json]:
    """The JSON objects in a list. Other items are skipped, and anything but a list has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def in_camel_case(holder: Json) -> Json:
    """A Gemini body or part with its own keys in camel case. The API takes both, and LiteLLM mixes them."""
    return {_GEMINI_SPELLINGS.get(key, key): value for key, value in holder.items()}


def api_path(target: str) -> str:
    """A request's path without its query and the API's version, which callers spell in many ways."""
    return _API_ROOT.sub("", unquote(urlsplit(target).path)).rstrip("/")


def parse_request(target: str, data: bytes) -> ModelRequest | None:
    """The model request in a POST, or None where its path is no model's. A bad body raises `ValueError`."""
    path = api_path(target)
    for (dialect, action), known_path in PATHS.items():
        if path == known_path:
            body = _parse_body(data)
            return ModelRequest(dialect, action, str(body.get("model") or ""), bool(body.get("stream")), body)
    if gemini := _GEMINI_PATH.fullmatch(path):
        model, method = gemini.groups()
        action = "count" if method == "countTokens" else "generate"
        return ModelRequest("gemini", action, model, method.startswith("stream"), _parse_body(data))
    return None


def _parse_body(data: bytes) -> Json:
    body = parse_object(data)
    if body is None:
        raise ValueError("The request's body is not a JSON object.")
    return body


def parse_json(data: bytes | str) -> Any:
    """The JSON value in `data`, or None where it holds none."""
    try:
        return pydantic_core.from_json(data, cache_strings="keys")  # orjson would round huge integers.
    except (ValueError, TypeError):
        pass  # It is several times faster, but refuses half a surrogate pair, which agents do send.
    with suppress(ValueError, RecursionError):
        return json.loads(data)
    return None


def parse_object(data: bytes | str) -> Json | None:
    """The JSON object in `data`, or None where it holds anything else."""
    value = parse_json(data)
    return value if isinstance(value, dict) else None


def encode(value: Any) -> bytes:
    """A value as compact JSON."""
    try:
        return orjson.dumps(value)
    except TypeError:  # It is ten times faster, but refuses half a surrogate pair, and huge integers.
        return json.dumps(value, separators=(",", ":")).encode()


def frame(dialect: Dialect, event: Json) -> bytes:
    """An event as the bytes of a server-sent event."""
    name = f"event: {event.get('type')}\n" if dialect in ("anthropic", "responses") else ""
    return name.encode() + b"data: " + encode(event) + b"\n\n"


def error_body(dialect: Dialect, status: int, message: str, code: str | None = None) -> Json:
    """The body of an error response, as the dialect's own servers write it."""
    if status in _ERROR_TYPES:
        kind, gemini_status = _ERROR_TYPES[status]
    elif status >= 500:
        kind, gemini_status = "api_error", "INTERNAL"
    else:
        kind, gemini_status = _ERROR_TYPES[400]
    if dialect == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message}}
    if dialect == "gemini":
        return {"error": {"code": status, "message": message, "status": gemini_status}}
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def estimate_token_count(dialect: Dialect, body: Json) -> Json:
    """An answer to a request for a count of tokens, estimated from the body's length."""
    key = "totalTokens" if dialect == "gemini" else "input_tokens"
    return {key: len(encode(body)) // _CHARACTERS_PER_TOKEN}


def model_list(names: list[str]) -> Json:
    """A list of models that the clients of every dialect can read."""
    models = [{"id": name, "object": "model", "type": "model", "display_name": name} for name in names]
    return {"object": "list", "data": models, "has_more": False, "models": []}


def keys_in(target: str, headers: Mapping[str, str]) -> list[str]:
    """The values in every place where some dialect puts an API key. Some may be empty."""
    keys = [headers.get(name, "") for name in ("x-api-key", "x-goog-api-key", "api-key")]
    return [
        headers.get("authorization", "").rpartition(" ")[2],
        *keys,
        *parse_qs(urlsplit(target).query).get("key", []),
    ]
