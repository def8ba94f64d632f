"""What a reply says of its tokens."""

from typing import Any

from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects.wire import Dialect, Json, objects

#: Where each dialect has each count. Those in one tuple add up.
_COUNTS: dict[Dialect, dict[str, tuple[str, ...]]] = {
    "anthropic": {
        "input_tokens": ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
        "cache_read_tokens": ("cache_read_input_tokens",),
        "cache_write_tokens": ("cache_creation_input_tokens",),
        "output_tokens": ("output_tokens",),
    },
    "chat": {
        "input_tokens": ("prompt_tokens",),
        "cache_read_tokens": ("prompt_tokens_details.cached_tokens",),
        "cache_write_tokens": ("prompt_tokens_details.cache_write_tokens",),
        "output_tokens": ("completion_tokens",),
    },
    "responses": {
        "input_tokens": ("input_tokens",),
        "cache_read_tokens": ("input_tokens_details.cached_tokens",),
        "cache_write_tokens": ("input_tokens_details.cache_write_tokens",),
        "output_tokens": ("output_tokens",),
    },
    "gemini": {
        "input_tokens": ("promptTokenCount", "toolUsePromptTokenCount"),
        "cache_read_tokens": ("cachedContentTokenCount",),
        "output_tokens": ("candidatesTokenCount", "thoughtsTokenCount"),
    },
}


def usage_of(dialect: Dialect, reply: Json) -> Usage | None:
    reported = reply.get("usageMetadata" if dialect == "gemini" else "usage")
    counts = {
        name: sum(count_at(reported, path) for path in paths) for name, paths in _COUNTS[dialect].items()
    }
    return Usage(calls=1, **counts) if any(counts.values()) else None


def count_at(value: Any, path: str) -> int:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) and value > 0 else 0


def tokens_of(reply: Json) -> dict[str, list[Any] | None]:
    """The token ids and logprobs that servers such as vLLM, SGLang and llama.cpp add to a chat reply."""
    choice = next(iter(objects(reply.get("choices"))), {})
    scored = objects((choice.get("logprobs") or {}).get("content"))
    found = {
        "prompt_token_ids": reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        "completion_token_ids": choice.get("token_ids") or [token.get("id") for token in scored],
        "logprobs": [token.get("logprob") for token in scored],
    }
    return {
        name: values if values and all(isinstance(value, int | float) for value in values) else None
        for name, values in found.items()
    }
