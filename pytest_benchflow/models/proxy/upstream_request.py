"""The request that an endpoint gets: the caller's, with the user's settings and the endpoint's credential."""

import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from pytest_benchflow.models.dialects.wire import PATHS, Dialect, Json, ModelRequest
from pytest_benchflow.models.providers.endpoints import Api
from pytest_benchflow.models.providers.table import Cloud

SESSION_HEADER = "x-session-id"
#: The caller's headers that go on. The rest could choose another account, project or method.
_FORWARDED = re.compile(
    r"anthropic-(beta|version)|openai-beta|user-agent|originator|version|(session|thread|conversation)[-_]id"
    r"|x-(app|title|client-request-id|goog-api-client|(stainless|codex|claude|openai)-.*)"
)
_SPELLINGS: dict[Dialect, dict[str, str]] = {
    "anthropic": {"stop": "stop_sequences"},
    "chat": {},
    "responses": {"max_tokens": "max_output_tokens"},
    "gemini": {"stop": "stop_sequences", "max_tokens": "max_output_tokens"},
}
#: Fields that an agent chose with its maker's models in mind, and how an endpoint's errors speak of each.
_OPTIONAL = {
    **{name: name for name in ("temperature", "top_p", "top_k", "parallel_tool_calls", "include")},
    **dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "max_output_tokens"), r"max_?\w*tokens|in the completion"
    ),
    "thinking": "thinking",
}
_EFFORT = {
    "reasoning_effort": "reasoning",
    "reasoning": "reasoning",
    "output_config": "effort",
    "thinkingConfig": "thinking",
}
_CLOUD_VERSIONS = {"google": "vertex-2023-10-16", "aws": "bedrock-2023-05-31"}
#: Flags of Anthropic's own service, which the clouds refuse.
_FIRST_PARTY_BETAS = ("claude-code-", "oauth-", "prompt-caching-")


def with_settings(
    ask: ModelRequest, refused: Collection[str], sampling: Mapping[str, Any], extra_body: Mapping[str, Any]
) -> Json:
    """The body with the user's fields over it. A field that is set to None is taken out."""
    fields = {_SPELLINGS[ask.dialect].get(name, name): value for name, value in sampling.items()}
    if isinstance(fields.get("stop_sequences"), str):
        fields["stop_sequences"] = [fields["stop_sequences"]]
    if "max_tokens" in fields and "max_completion_tokens" in ask.body:
        fields["max_completion_tokens"] = fields.pop("max_tokens")
    if ask.dialect == "gemini" and fields:
        camel = {
            re.sub(r"_(.)", lambda found: found[1].upper(), name): value for name, value in fields.items()
        }
        fields = {"generationConfig": camel}
    if ask.dialect != "gemini":
        fields["model"] = ask.model
    if ask.dialect == "chat" and ask.stream and "stream_options" not in refused:
        fields["stream_options"] = {"include_usage": True}
    dropped: Json = dict.fromkeys(refused)
    if ask.dialect == "gemini" and refused:
        dropped = {"generationConfig": dropped}
    return _merged(_merged(_merged(ask.body, dropped), fields), extra_body)


def refused_field(sent: ModelRequest, complaint: str, translated: bool, keep_effort: bool) -> str | None:
    """The first field that `complaint` names, among those that we added and that a call can do without."""
    fields = sent.body.get("generationConfig", {}) if sent.dialect == "gemini" else sent.body
    optional = {"stream_options": "stream_options"}
    if translated:
        optional |= _OPTIONAL | ({} if keep_effort else _EFFORT)
    if sent.dialect == "anthropic":
        optional.pop("max_tokens", None)
    found = {name: re.search(words, complaint, re.I) for name, words in optional.items() if name in fields}
    places = {name: match.start() for name, match in found.items() if match}
    return min(places, key=places.__getitem__, default=None)


def _merged(body: Mapping[str, Any], fields: Mapping[str, Any]) -> Json:
    merged = dict(body)
    for name, value in fields.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict):
            merged[name] = _merged(merged[name] if isinstance(merged.get(name), dict) else {}, value)
        else:
            merged[name] = value
    return merged


def forwarded(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if _FORWARDED.fullmatch(name) and value.isascii()}


def address(api: Api, cloud: Cloud | None, ask: ModelRequest, beta: bool) -> str:
    """The URL of a call. Nothing in it is the caller's but the model's name, which is quoted."""
    model, query = quote(ask.model, safe="@"), "beta=true" if beta and not cloud else ""
    if ask.dialect == "gemini":
        method = "countTokens" if ask.action == "count" else "generateContent"
        method, query = ("streamGenerateContent", "alt=sse") if ask.stream else (method, "")
        path = f"{'/publishers/google' if cloud == 'google' else ''}/models/{model}:{method}"
    elif ask.dialect == "anthropic" and cloud == "google":
        path = f"/publishers/anthropic/models/{model}:{'streamRawPredict' if ask.stream else 'rawPredict'}"
    elif ask.dialect == "anthropic" and cloud == "aws":
        path = f"/model/{model}/{'invoke-with-response-stream' if ask.stream else 'invoke'}"
    else:
        path = PATHS[ask.dialect, ask.action]
    parts = urlsplit(api.url)
    return parts._replace(path=parts.path + path, query="&".join(filter(None, (parts.query, query)))).geturl()


def for_cloud(cloud: Cloud | None, ask: ModelRequest, headers: dict[str, str]) -> Json:
    """The body as Vertex and Bedrock take Anthropic's. `headers` loses what they take in the body."""
    if ask.dialect != "anthropic" or cloud not in _CLOUD_VERSIONS:
        return ask.body
    flags = [flag.strip() for flag in headers.pop("anthropic-beta", "").split(",")]
    betas = [flag for flag in flags if flag and not flag.startswith(_FIRST_PARTY_BETAS)]
    fields: Json = {"model": None, "anthropic_version": _CLOUD_VERSIONS[cloud]}
    if cloud == "aws":
        fields |= {"stream": None, "anthropic_beta": betas or None}
    elif betas:
        headers["anthropic-beta"] = ",".join(betas)
    return _merged(ask.body, fields)
