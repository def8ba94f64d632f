"""Finding a model's limits: its context window, its longest reply, and whether it reasons or sees pictures.

Each function reads one source, and leaves as None what that source does not say. Everything here may block.
"""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pytest_benchflow.models.dialects.wire import Json
from pytest_benchflow.models.providers.endpoints import MAKERS, Endpoint, is_loopback_host
from pytest_benchflow.models.providers.prices import listed_entry
from pytest_benchflow.models.providers.table import ModelLimits

#: Given a path from the API's root, and a body to post or None, the JSON that answers. None for a failure.
Ask = Callable[[str, Json | None], Any]

#: Servers whose window is set when they start, so that no list can know it.
_SELF_HOSTED = ("vllm", "sglang", "ollama", "llamacpp")
#: What comes before a model's name in LiteLLM's list, where that is not just the provider's name and a slash.
_LITELLM_PREFIXES = {
    "anthropic": ("",),
    "openai": ("",),
    "vertex": ("vertex_ai/", ""),
    "bedrock": ("bedrock/", ""),
    "azure": ("azure/", "azure_ai/"),
    "together": ("together_ai/",),
    "fireworks": ("fireworks_ai/",),
    "xiaomi": ("xiaomi_mimo/",),
}
#: For a gateway, the entries of the models' makers are used.
_LITELLM_MAKERS = ("gemini/", "", "deepseek/", "mistral/", "xai/", "moonshot/", "zai/", "minimax/")
#: Claude Code's default models, which the pinned list lacks, with the limits that its 2.1.358 reports.
_NEWER_THAN_THE_LIST = dict.fromkeys(
    ("claude-opus-5-6", "claude-sonnet-5-6"),
    ModelLimits(context_window=1_000_000, max_output_tokens=128_000, reasoning=True, images=True),
)
_CONNECT_SEC = 5
#: Ollama answers one question only when it has loaded the model.
_LOAD_SEC = 300
_ANSWER_SEC = 15


def merged(first: ModelLimits, second: ModelLimits) -> ModelLimits:
    """The limits in `first`, with those that it lacks taken from `second`."""
    return second.model_copy(update=first.model_dump(exclude_none=True))


def from_providers_file(endpoint: Endpoint) -> ModelLimits:
    """The limits that the user gave the model in the file for `--bench-providers`."""
    return endpoint.settings.limits.get(endpoint.model or "", ModelLimits())


def may_be_listed(endpoint: Endpoint) -> bool:
    """Whether a public list of models can know this endpoint's limits."""
    return endpoint.provider not in _SELF_HOSTED


def from_litellm_list(endpoint: Endpoint, file: Path) -> ModelLimits:
    """The limits in LiteLLM's list of models, a copy of which is `file`."""
    model = endpoint.model or ""
    prefixes = _LITELLM_PREFIXES.get(endpoint.provider, (f"{endpoint.provider}/",))
    names = [prefix + model for prefix in prefixes]
    # Another host of an open model has limits of its own, so only a gateway's are taken to be the maker's.
    if endpoint.provider == "custom" or not endpoint.settings.priced_as:
        names += [model, *(prefix + model.rpartition("/")[2] for prefix in _LITELLM_MAKERS)]
    listed = _read_litellm_list(file)
    return next((listed[name] for name in names if name in listed), ModelLimits())


def from_price_list(endpoint: Endpoint) -> ModelLimits:
    """The context window in genai-prices, which knows no other limit."""
    entry = listed_entry(endpoint.settings, endpoint.model or "")
    return _limits(window=getattr(entry, "context_window", None))


def from_server(endpoint: Endpoint, ca_bundle: Path | None) -> ModelLimits:
    """The limits that the endpoint reports. The clouds and the dialects' makers are not asked."""
    import httpx2

    api = endpoint.apis.get("chat") or next(iter(endpoint.apis.values()))
    is_maker = endpoint.provider in MAKERS.values() and not endpoint.url_variable
    if is_maker or endpoint.settings.cloud or api.dialect == "gemini":
        return ModelLimits()
    root = urlsplit(api.url)
    headers = {**endpoint.settings.headers, **api.credential.headers}

    def ask(path: str, body: Json | None) -> Any:
        parent = root.path.removesuffix("/v1") if path.startswith("../") else root.path
        url = root._replace(path=f"{parent}/{path.removeprefix('../')}").geturl()
        timeout = httpx2.Timeout(_LOAD_SEC if body else _ANSWER_SEC, connect=_CONNECT_SEC)
        try:
            response = client.request("POST" if body else "GET", url, json=body, timeout=timeout)
            return response.json() if response.is_success else None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, RecursionError):
            return None

    try:
        tls = httpx2.create_ssl_context()
        if ca_bundle:
            tls.load_verify_locations(ca_bundle)
        is_remote = not is_loopback_host(root.hostname or "")
        client = httpx2.Client(headers=headers, verify=tls, trust_env=is_remote)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL):
        return ModelLimits()  # The model proxy reports unusable certificates and HTTP proxies.
    with client:
        return reported_limits(ask, endpoint.model or "", is_ollama=endpoint.provider == "ollama")


def reported_limits(ask: Ask, model: str, *, is_ollama: bool = False) -> ModelLimits:
    """The limits in a server's answers. Its list of models says which kind of server it is."""
    listing = ask("models", None)
    entries = _objects(listing if isinstance(listing, list) else _at(listing, "data"))
    entry = next((entry for entry in entries if entry.get("id") in (model, f"{model}:latest")), {})
    if is_ollama or entry.get("owned_by") == "library":
        return _ollama_limits(ask, model)
    # With one model loaded, llama.cpp answers to any name.
    if len(entries) == 1 and entries[0].get("owned_by") == "llamacpp":
        return _llama_cpp_limits(ask)
    takes = _at(entry, "architecture", "input_modalities")
    parameters = entry.get("supported_parameters")
    return _limits(
        window=entry.get("max_model_len")  # vLLM and SGLang
        or _at(entry, "top_provider", "context_length")  # OpenRouter
        or entry.get("context_length")  # Together, Fireworks and Moonshot
        or entry.get("context_window")  # Groq
        or entry.get("max_context_length")  # Mistral
        or _at(entry, "meta", "n_ctx"),  # llama.cpp with several models
        output=_at(entry, "top_provider", "max_completion_tokens") or entry.get("max_completion_tokens"),
        reasoning="reasoning" in parameters if isinstance(parameters, list) else None,
        images="image" in takes if isinstance(takes, list) else _at(entry, "capabilities", "vision"),
    )


def _llama_cpp_limits(ask: Ask) -> ModelLimits:
    """The window of one of the server's slots, which may be far less than the model was trained for."""
    properties = ask("../props", None)
    return _limits(
        window=_at(properties, "default_generation_settings", "n_ctx"),
        images=_at(properties, "modalities", "vision"),
    )


def _ollama_limits(ask: Ask, model: str) -> ModelLimits:
    """Ollama picks a window when it loads a model, so this loads it, with a request that has no prompt."""
    abilities = _at(ask("../api/show", {"model": model}), "capabilities")
    if not isinstance(abilities, list):
        return ModelLimits()
    ask("../api/generate", {"model": model, "stream": False})
    loaded = _objects(_at(ask("../api/ps", None), "models"))
    entry = next((entry for entry in loaded if entry.get("name") in (model, f"{model}:latest")), {})
    return _limits(
        window=entry.get("context_length"), reasoning="thinking" in abilities, images="vision" in abilities
    )


@cache
def _read_litellm_list(file: Path) -> dict[str, ModelLimits]:
    """The limits of each language model in the list. An ability that an entry leaves out is one it lacks."""
    return _NEWER_THAN_THE_LIST | {
        name: _limits(
            window=entry["max_input_tokens"],
            output=entry.get("max_output_tokens"),
            reasoning=bool(entry.get("supports_reasoning")),
            images=bool(entry.get("supports_vision")),
        )
        for name, entry in json.loads(file.read_bytes()).items()
        if entry.get("mode") in ("chat", "responses") and entry.get("max_input_tokens")
    }


def _limits(window: Any = None, output: Any = None, reasoning: Any = None, images: Any = None) -> ModelLimits:
    """Limits from another program's values, of which those of the wrong type count as unknown."""

    def tokens(value: Any) -> int | None:
        return value if type(value) is int and value > 0 else None

    return ModelLimits(
        context_window=tokens(window),
        max_output_tokens=tokens(output),
        reasoning=reasoning if isinstance(reasoning, bool) else None,
        images=images if isinstance(images, bool) else None,
    )


def _at(value: Any, *keys: str) -> Any:
    """What lies under `keys` in nested JSON objects, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
