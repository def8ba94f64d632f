"""Building the request that an endpoint gets from the caller's: its body, its headers and its URL."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlsplit

from pytest_benchflow.models.dialects.wire import PATHS, Dialect, Json, ModelRequest
from pytest_benchflow.models.providers.endpoints import Api
from pytest_benchflow.models.providers.table import Cloud
from pytest_benchflow.models.proxy.request_facts import request_facts

SESSION_HEADER = "x-session-id"
#: The caller's headers that are forwarded. The rest could choose another account, project or method.
_FORWARDED_HEADERS = re.compile(
    r"accept|anthropic-(beta|version|dangerous-direct-browser-access)|openai-(beta|intent)|user-agent"
    r"|originator|version|http-referer|(session|thread|conversation)[-_]id"
    r"|x-(app|title|initiator|client-request-id|goog-api-client|(stainless|codex|claude|openai|opencode)-.*)"
    # These keep a conversation on the server that has it cached.
    r"|x-(affinity|session-affinity|grok-conv-id)"
)
#: Each dialect's name for the sampling settings that it spells differently.
_SAMPLING_NAMES: dict[Dialect, dict[str, str]] = {
    "anthropic": {"stop": "stop_sequences"},
    "chat": {},
    "responses": {"max_tokens": "max_output_tokens"},
    "gemini": {"stop": "stop_sequences", "max_tokens": "max_output_tokens"},
}
#: The `anthropic_version` that each cloud requires in the body.
_CLOUD_VERSIONS = {"google": "vertex-2023-10-16", "aws": "bedrock-2023-05-31"}


def with_settings(request: ModelRequest, sampling: Mapping[str, Any], extra_body: Mapping[str, Any]) -> Json:
    """The request's body with the user's settings over it. A setting of None takes its field out."""
    fields = _sampling_fields(request, sampling)
    if request.dialect != "gemini":
        fields["model"] = request.model
    body = merged_fields(request.body, fields)
    return merged_fields(body, extra_body)


def asking_for_token_ids(request: ModelRequest) -> ModelRequest:
    """A chat request that asks for token ids and logprobs, and for its reply whole.

    SGLang gives no ids in a stream, and some releases of vLLM lose those of tool calls there. vLLM gives none
    to a request that hides the reasoning.
    """
    fields = {"return_token_ids": True, "logprobs": True}
    left_out = dict.fromkeys(("stream", "stream_options", "include_reasoning"))
    return replace(request, stream=False, body=merged_fields(request.body, fields | left_out))


def _sampling_fields(request: ModelRequest, sampling: Mapping[str, Any]) -> Json:
    """The user's sampling settings as the request's dialect spells them."""
    fields = {_SAMPLING_NAMES[request.dialect].get(name, name): value for name, value in sampling.items()}
    if isinstance(fields.get("stop_sequences"), str):
        fields["stop_sequences"] = [fields["stop_sequences"]]
    if "max_tokens" in fields and "max_completion_tokens" in request.body:
        fields["max_completion_tokens"] = fields.pop("max_tokens")
    if request.dialect == "gemini" and fields:
        return {"generationConfig": {_camel_case(name): value for name, value in fields.items()}}
    return fields


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def merged_fields(body: Mapping[str, Any], fields: Mapping[str, Any]) -> Json:
    """A copy of `body` with `fields` merged in at every depth. A value of None removes its field.

    Values that this does not change stay the same objects.
    """
    merged = dict(body)
    for name, value in fields.items():
        known = merged.get(name)
        if isinstance(value, dict):
            value = merged_fields(known if isinstance(known, dict) else {}, value)
        if value is None:
            merged.pop(name, None)
        elif type(value) is not type(known) or value != known:
            merged[name] = value
    return merged


def forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Those of the caller's headers that the endpoint may see."""
    return {
        name: value
        for name, value in headers.items()
        if _FORWARDED_HEADERS.fullmatch(name) and value.isascii()
    }


def beta_flags(headers: Mapping[str, str]) -> list[str]:
    """The flags in Anthropic's `anthropic-beta` header."""
    return headers.get("anthropic-beta", "").replace(",", " ").split()


def request_url(api: Api, cloud: Cloud | None, request: ModelRequest, beta: bool) -> str:
    """The URL of a call. Nothing in it is the caller's but the model's name, which is quoted."""
    root = urlsplit(api.url)
    queries = [root.query] if root.query else []
    if request.dialect == "gemini":
        if request.stream:
            queries.append("alt=sse")
    elif beta and not cloud:
        queries.append("beta=true")
    return root._replace(path=root.path + _path(cloud, request), query="&".join(queries)).geturl()


def _path(cloud: Cloud | None, request: ModelRequest) -> str:
    """A call's path after the API's root."""
    model = quote(request.model, safe="@")
    if request.dialect == "gemini":
        if request.stream:
            method = "streamGenerateContent"
        elif request.action == "count":
            method = "countTokens"
        else:
            method = "generateContent"
        publisher = "/publishers/google" if cloud == "google" else ""
        return f"{publisher}/models/{model}:{method}"
    if request.dialect == "anthropic" and cloud == "google":
        method = "streamRawPredict" if request.stream else "rawPredict"
        return f"/publishers/anthropic/models/{model}:{method}"
    if request.dialect == "anthropic" and cloud == "aws":
        method = "invoke-with-response-stream" if request.stream else "invoke"
        return f"/model/{model}/{method}"
    return PATHS[request.dialect, request.action]


def body_for_cloud(cloud: Cloud | None, request: ModelRequest, headers: dict[str, str]) -> Json:
    """An Anthropic request's body as Vertex or Bedrock takes it. Any other body is returned as it is.

    It also edits `headers`. The beta flags that the clouds refuse are dropped, and for Bedrock the rest move
    to the body.
    """
    if request.dialect != "anthropic" or cloud not in _CLOUD_VERSIONS:
        return request.body
    betas = request_facts().beta_flags.taken_by(cloud, beta_flags(headers))
    headers.pop("anthropic-beta", None)
    fields: Json = {"model": None, "anthropic_version": _CLOUD_VERSIONS[cloud]}
    if cloud == "aws":
        fields |= {"stream": None, "anthropic_beta": betas or None}
    elif betas:
        headers["anthropic-beta"] = ",".join(betas)
    return merged_fields(request.body, fields)
