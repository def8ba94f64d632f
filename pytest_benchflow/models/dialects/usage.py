"""Reading token counts, token ids and logprobs from a reply."""

import math
from collections import Counter
from typing import Any

from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects import reply_facts
from pytest_benchflow.models.dialects.wire import Dialect, Json, objects


def usage_of(dialect: Dialect, reply: Json) -> Usage | None:
    """The tokens that a reply reports, or None where it reports none.

    Endpoints differ in whether their input includes cached tokens, and their output reasoning. Here each
    includes them once.
    """
    counts = _reported_counts(dialect, reply)
    if dialect == "anthropic":
        _settle_anthropic(counts, reply)
    elif dialect == "gemini":
        if counts["input"] + counts["output"] != counts["total"]:
            counts["output"] += counts["reasoning"]
    else:
        _settle_openai(counts)
    if not counts["input"] and not counts["output"]:
        return None
    cache_write = min(counts["cache_write"], counts["input"])
    return Usage(
        calls=1,
        input_tokens=counts["input"],
        cache_read_tokens=min(counts["cache_read"], counts["input"] - cache_write),
        cache_write_tokens=cache_write,
        output_tokens=counts["output"],
    )


def _reported_counts(dialect: Dialect, reply: Json) -> Counter[str]:
    """Each count as the endpoint gave it, from the first of its known places that has one."""
    counts: Counter[str] = Counter()
    for name, places in reply_facts.count_paths(dialect).items():
        for place in places:
            if count := sum(count_at(reply, path) for path in place.split(" + ")):
                counts[name] = count
                break
    return counts


def _settle_anthropic(counts: Counter[str], reply: Json) -> None:
    """Add to the input the cached tokens, and to all counts the server's compactions, which are apart."""
    cached = counts["cache_read"] + counts["cache_write"]
    if counts["whole_input"] >= max(counts["input"], cached):
        counts["input"] = counts["whole_input"]
    else:
        counts["input"] += cached
    usage = reply.get("usage")
    for iteration in objects(usage.get("iterations") if isinstance(usage, dict) else None):
        if iteration.get("type") == "compaction":
            extra = _reported_counts("anthropic", {"usage": iteration})
            extra["input"] += extra["cache_read"] + extra["cache_write"]
            counts.update(extra)


def _settle_openai(counts: Counter[str]) -> None:
    """Add the cached and reasoning tokens that an endpoint left out of its input and output.

    Its total shows that, and so does a part that is larger than what should include it.
    """
    cached = counts["cache_read"] + counts["cache_write"]
    missing = max(0, counts["total"] - counts["input"] - counts["output"])
    total_shows_cache = missing != counts["reasoning"] and missing in (cached, cached + counts["reasoning"])
    if total_shows_cache or max(counts["cache_read"], counts["cache_write"]) > counts["input"]:
        counts["input"] += cached
        missing = missing - cached if missing >= cached and missing != counts["reasoning"] else missing
    if not counts["input"]:  # Then the total says nothing about the output.
        counts["input"] = missing
    elif counts["total"]:
        counts["output"] += missing
    elif counts["reasoning"] > counts["output"]:
        counts["output"] += counts["reasoning"]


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
    sampled = choice.get("token_ids") or choice.get("response_token_ids")  # vLLM's name, and SGLang's.
    return {
        "prompt_token_ids": _if_numbers(reply.get("prompt_token_ids") or choice.get("prompt_token_ids")),
        "completion_token_ids": _if_numbers(sampled or [token.get("id") for token in tokens]),
        "logprobs": _if_numbers([token.get("logprob") for token in tokens]),
    }


def _if_numbers(values: list[Any] | None) -> list[Any] | None:
    if values and all(isinstance(value, int | float) and abs(value) < math.inf for value in values):
        return values
    return None
