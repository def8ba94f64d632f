"""Reading token counts, token ids and logprobs from a reply."""

from typing import Any

from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects.wire import Dialect, Json, objects

#: For each field of `Usage`, the dotted paths in a dialect's usage whose counts add up to it.
_COUNT_PATHS: dict[Dialect, dict[str, tuple[str, ...]]] = {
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
    """The tokens that a reply reports, or None where it reports none."""
    reported = reply.get("usageMetadata" if dialect == "gemini" else "usage")
    counts = {
        name: sum(count_at(reported, path) for path in paths) for name, paths in _COUNT_PATHS[dialect].items()
    }
    return Usage(calls=1, **counts) if any(counts.values()) else None


def count_at(value: Any, path: str) -> int:
    """The positive integer at a dotted path in nested objects, or else 0."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) and value > 0 else 0


def token_details(reply: Json) -> dict[str, list[Any] | None]:
    """The token ids and logprobs that servers such as vLLM, SGLang and llama.cpp add to a chat reply.

    The keys are fields of `ModelCall`.
    """
    choices = objects(reply.get("choices"))
    choice = choices[0] if choices else {}
    tokens = objects((choice.get("logprobs") or {}).get("content"))
    return {
        "prompt_token_ids": _if_numbers(reply.get("prompt_token_ids") or choice.get("prompt_token_ids")),
        "completion_token_ids": _if_numbers(choice.get("token_ids") or [token.get("id") for token in tokens]),
        "logprobs": _if_numbers([token.get("logprob") for token in tokens]),
    }


def _if_numbers(values: list[Any] | None) -> list[Any] | None:
    if values and all(isinstance(value, int | float) for value in values):
        return values
    return None
