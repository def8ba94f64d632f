"""The fields of a request that a call can do without, and taking one out or giving it another form."""

from typing import Any, NamedTuple

from pytest_benchflow.models.dialects.message_edits import MESSAGES_KEY
from pytest_benchflow.models.dialects.tool_schemas import SCHEMA_KEYS
from pytest_benchflow.models.dialects.wire import Json, ModelRequest, objects

#: Fields that set the reasoning effort.
EFFORT_FIELDS = (
    *("reasoning_effort", "reasoning", "output_config", "effort"),
    *("thinkingConfig", "thinkingLevel"),
)
#: Settings that an agent chose with certain models in mind. One goes when an endpoint refuses it by name.
OPTIONAL_FIELDS = (
    *("temperature", "top_p", "top_k", "topP", "topK", "min_p", "seed", "stop", "stop_sequences"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logprobs", "top_logprobs"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens"),
    *("tool_choice", "parallel_tool_calls", "response_format", "verbosity", "stream_options", "include"),
    *("store", "metadata", "service_tier", "prompt_cache_key", "prompt_cache_retention"),
    *("thinking", "enable_thinking", "context_management", *EFFORT_FIELDS),
)
#: Names without which a request would mean something else. One stays even if an endpoint calls it unknown.
_ESSENTIAL = {
    *MESSAGES_KEY.values(),
    *SCHEMA_KEYS,
    *("model", "stream", "system", "instructions", "systemInstruction", "previous_response_id", "tools"),
    *("role", "content", "parts", "type", "text", "name", "description", "id", "function", "arguments"),
    *("tool_calls", "tool_call_id", "tool_use_id", "call_id", "output", "source", "image_url", "data"),
}
#: Keys whose values are the model's or a tool's own, in which any name may occur.
_OPAQUE = {*SCHEMA_KEYS, "input", "arguments", "args", "response", "schema"}
#: The tokens of thinking that stand for each effort, on Claude models that take only a budget.
_THINKING_BUDGETS = {"low": 2048, "medium": 8192}
_HIGH_THINKING_BUDGET = 16384
LEAST_THINKING_BUDGET = 1024


class FieldPlace(NamedTuple):
    """A field of a request: at its top, or at any depth inside the top-level field `within`."""

    name: str
    within: str | None = None

    def __str__(self) -> str:
        return f"{self.name} in {self.within}" if self.within else self.name


def setting_place(request: ModelRequest, name: str) -> FieldPlace:
    """Where the request's dialect keeps a setting such as `temperature`."""
    return FieldPlace(name, "generationConfig" if request.dialect == "gemini" else None)


def places_for(request: ModelRequest, path: list[str]) -> list[FieldPlace]:
    """Where the field at the end of an error's path may be, the likeliest first, unless it is essential."""
    name = path[-1]
    is_message_name = (
        name == "name" and path[0] == "messages" and request.dialect == "chat" and len(path) <= 3
    )
    if name in _ESSENTIAL and not is_message_name:
        return []
    if len(path) > 1:
        return [FieldPlace(name, path[0])]
    holders = ("generationConfig", MESSAGES_KEY[request.dialect], "tools")
    return [FieldPlace(name), *(FieldPlace(name, holder) for holder in holders)]


def without_field(body: Json, place: FieldPlace) -> Json:
    """The body without a field, or the body itself if it has none there."""
    if place.within is None:
        return (
            {key: value for key, value in body.items() if key != place.name} if place.name in body else body
        )
    # A message's `name` can go, but not that of a function that it calls.
    inner = _without(body.get(place.within), place.name, depth=2 if place.name == "name" else 8)
    return body if inner is body.get(place.within) else body | {place.within: inner}


def _without(value: Any, name: str, depth: int) -> Any:
    if isinstance(value, list) and depth:
        items = [_without(item, name, depth - 1) for item in value]
        return value if items == value else items
    if isinstance(value, dict) and depth:
        kept = {
            key: item if type(item) is str or key in _OPAQUE else _without(item, name, depth - 1)
            for key, item in value.items()
            if key != name
        }
        return value if kept == value else kept
    return value


def no_empty_tools(request: ModelRequest) -> Json:
    """The body without a list of tools that is empty, and without the settings that need tools."""
    if request.body.get("tools") != []:
        return request.body
    return {
        key: value
        for key, value in request.body.items()
        if key not in ("tools", "tool_choice", "parallel_tool_calls")
    }


def effort_of(body: Json) -> Any:
    """The reasoning effort that a body of any dialect but Gemini asks for, or None."""
    holders = objects([body.get("reasoning"), body.get("output_config")])
    return body.get("reasoning_effort") or next(
        (each["effort"] for each in holders if "effort" in each), None
    )


def with_effort(request: ModelRequest, effort: str) -> Json:
    """A Chat Completions or Responses body with another effort."""
    if request.dialect == "chat":
        return request.body | {"reasoning_effort": effort}
    reasoning = request.body.get("reasoning")
    return request.body | {
        "reasoning": (reasoning if isinstance(reasoning, dict) else {}) | {"effort": effort}
    }


def high_effort(request: ModelRequest) -> Json:
    """The body with the effort `high` in place of a higher one, which few models have."""
    return with_effort(request, "high") if effort_of(request.body) in ("xhigh", "max") else request.body


def thinking_budget(request: ModelRequest) -> Json:
    """An Anthropic body that asks for adaptive thinking, with a budget of tokens in place of its effort."""
    thinking, limit = request.body.get("thinking"), request.body.get("max_tokens")
    if not isinstance(thinking, dict) or thinking.get("type") != "adaptive" or not isinstance(limit, int):
        return request.body
    budget = min(_THINKING_BUDGETS.get(str(effort_of(request.body)), _HIGH_THINKING_BUDGET), limit // 2)
    body = without_field(request.body, FieldPlace("effort", "output_config"))
    body = {
        key: value for key, value in body.items() if key != "thinking" and (value or key != "output_config")
    }
    if budget >= LEAST_THINKING_BUDGET:
        body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    return body
