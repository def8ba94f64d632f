"""What a request needs before and after llm-rosetta, so that real endpoints take it.

Left alone, that library turns a provider's own tools into functions that nobody runs, loses Gemini's JSON
schemas and the results of its calls without ids, and leaks notes of its own into the request.
"""

import copy
import json
from collections.abc import Mapping
from typing import Any

from pytest_benchflow.core.names import slug
from pytest_benchflow.models.dialects.wire import TOOL_SEARCH, Dialect, Json, ModelRequest, objects

#: The one argument of a function that stands for a tool that takes free text.
FREE_TEXT = "input"
#: Holds a call's id where other dialects would refuse it. Models such as Kimi read meaning into theirs.
GIVEN_ID = "given_id"
#: What Gemini accepts in place of the signature of a call that it did not make.
_UNSIGNED = "skip_thought_signature_validator"
_SCHEMA_KEYS = ("input_schema", "parametersJsonSchema", "parameters_json_schema", "parameters")
_KEPT_PARTS = ("text", "image", "file", "audio", "tool_call", "tool_result")
_KEPT_ITEMS = ("message", "function_call", "function_call_output")


def flat_name(tool: Json) -> str:
    """A name for a tool or a call that holds its namespace, which only Responses keeps apart."""
    space, name = tool.get("namespace"), tool.get("name", TOOL_SEARCH)
    return slug(f"{space}__{name}", "A-Za-z0-9_-", 56) if space and space != "functions" else str(name)


def functions(ask: ModelRequest) -> list[Json]:
    """The tools that the caller runs itself, in the library's form."""
    found = {}
    for tool in ask.tools:
        schema = next((tool[key] for key in _SCHEMA_KEYS if tool.get(key)), None)
        if not run_by_caller(tool):
            continue
        description = tool.get("description") or ""
        if takes_text(tool):
            grammar = (tool.get("format") or {}).get("definition")
            text = {
                "type": "string",
                "description": f"Text in this grammar:\n{grammar}" if grammar else "The text",
            }
            schema = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
        schema = {"type": "object", "properties": {}} | _json_schema(schema or {})
        name = flat_name(tool)
        found[name] = {"type": "function", "name": name, "description": description, "parameters": schema}
    return list(found.values())


def run_by_caller(tool: Json) -> bool:
    if tool.get("type") == TOOL_SEARCH:
        return tool.get("execution") == "client"
    return bool(tool.get("name")) and tool.get("type", "function") in ("function", "custom")


def takes_text(tool: Json) -> bool:
    return tool.get("type") == "custom" and "input_schema" not in tool


def _json_schema(schema: Any) -> Any:
    """Gemini's own schemas spell their types in capitals."""
    if isinstance(schema, list):
        return [_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _json_schema(value)
        for key, value in schema.items()
        if key != "$schema"
    }


def before(ask: ModelRequest) -> Json:
    """The caller's body without its tools, and with every call an ordinary one that has an id."""
    body = copy.deepcopy({key: value for key, value in ask.body.items() if key != "tools"}) | {
        "model": ask.model
    }
    if ask.dialect == "responses":
        if body.get("previous_response_id") or body.get("conversation"):
            raise ValueError("it refers to a conversation that only OpenAI's servers hold")
        items = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        body["input"] = [item for item in map(_ordinary, items) if item["type"] in _KEPT_ITEMS]
    waiting: list[Json] = []
    parts = [part for content in objects(body.get("contents")) for part in objects(content.get("parts"))]
    for number, part in enumerate(parts):
        if call := part.get("functionCall"):
            call.setdefault("id", f"call_{number}")
            waiting.append(call)
        elif result := part.get("functionResponse"):
            callers = [call for call in waiting if call["id"] == result.get("id")]
            for call in (callers or [call for call in waiting if call.get("name") == result.get("name")])[:1]:
                result["id"] = call["id"]
                waiting.remove(call)
    return body


def _ordinary(item: Json) -> Json:
    kind = item.get("type", "message")
    if kind == "custom_tool_call":
        item = item | {"arguments": json.dumps({FREE_TEXT: item.get("input", "")})}
    elif kind == "tool_search_call":
        kind, item = "function_call", item | {"arguments": json.dumps(item.get("arguments"))}
    elif kind == "tool_search_output":
        names = map(flat_name, ModelRequest("responses", "generate", "", False, item).tools)
        kind, item = (
            "function_call_output",
            item | {"output": f"Tools now on offer: {', '.join(names) or 'none'}"},
        )
    if kind.endswith("_call"):
        item = item | {"name": flat_name(item)}
    return item | {"type": kind.replace("custom_tool_call", "function_call")}


def plain_messages(messages: list[Json], target: Dialect) -> list[Json]:
    """The library's messages without what belongs to the caller's provider, and with neighbours joined."""
    joined: list[Json] = []
    for message in messages:
        for part in objects(message.get("content")):
            if part["type"] not in _KEPT_PARTS or (part["type"] == "text" and not part["text"]):
                continue
            part = {
                key: value for key, value in part.items() if key not in ("provider_metadata", "cache_hint")
            }
            role = "tool" if part["type"] == "tool_result" else message["role"]
            if role == "tool" and target == "gemini" and isinstance(part["result"], list):
                # Inside a result, Gemini would read a picture's bytes as text.
                part["result"] = "\n".join(each.get("text", "[not text]") for each in objects(part["result"]))
            if not joined or joined[-1]["role"] != role:
                joined.append({"role": role, "content": []})
            content = joined[-1]["content"]
            if part["type"] == "text" and content and content[-1]["type"] == "text":
                content[-1]["text"] += "\n\n" + part["text"]
            else:
                content.append(part)
    return joined


def after(body: Json, target: Dialect, tools: list[Json], thoughts: Mapping[str, Any]) -> Json:
    """The library's result, with the reasoning that came with each tool call back in its place."""
    {"anthropic": _anthropic, "chat": _chat, "responses": _responses, "gemini": _gemini}[target](
        body, thoughts
    )
    if target == "gemini" and tools:
        declared = [
            {
                "name": tool["name"],
                "description": tool["description"],
                "parametersJsonSchema": tool["parameters"],
            }
            for tool in tools
        ]
        body["tools"] = [{"functionDeclarations": declared}]
    return body


def thoughts_in(dialect: Dialect, reply: Json) -> dict[str, Any]:
    """What the endpoint wants back with each tool call of `reply`. The calls must have ids."""
    if dialect == "anthropic":
        blocks = objects(reply.get("content"))
        thinking = [block for block in blocks if block["type"].endswith("thinking")]
        return {block["id"]: thinking for block in blocks if block["type"] == "tool_use" and thinking}
    if dialect == "responses":
        items = objects(reply.get("output"))
        sealed = [item for item in items if item["type"] == "reasoning" and item.get("encrypted_content")]
        calls = [item["call_id"] for item in items if item["type"] == "function_call"]
        return dict.fromkeys(calls[:1] if sealed else [], sealed)
    if dialect == "gemini":
        calls = [part for part in gemini_parts(reply) if "functionCall" in part]
        return {part["functionCall"]["id"]: part.get("thoughtSignature") for part in calls}
    message = reply["choices"][0]["message"]
    kept = {key: value for key, value in message.items() if key.startswith("reasoning") and value}
    return {
        call["id"]: (kept, call.get("extra_content"), call.get(GIVEN_ID, call["id"]))
        for call in objects(message.get("tool_calls"))
    }


def gemini_parts(reply: Json) -> list[Json]:
    return [
        part
        for each in objects(reply.get("candidates"))[:1]
        for part in objects(each.get("content", {}).get("parts"))
    ]


def _anthropic(body: Json, thoughts: Mapping[str, Any]) -> None:
    for message in body["messages"]:
        calls = [block for block in objects(message["content"]) if block["type"] == "tool_use"]
        for call in calls:
            call.pop("caller", None)
        if calls:
            message["content"][:0] = thoughts.get(calls[0]["id"], [])
    # Other dialects' endpoints cache a conversation unasked.
    for block in objects(body["messages"][-1]["content"])[-1:] + objects(body.get("system"))[-1:]:
        block["cache_control"] = {"type": "ephemeral"}


def _chat(body: Json, thoughts: Mapping[str, Any]) -> None:
    for message in body["messages"]:
        message.pop("refusal", None)
        if message.get("tool_call_id") in thoughts:
            message["tool_call_id"] = thoughts[message["tool_call_id"]][-1]
        parts = objects(message.get("content"))
        if parts and all(part["type"] == "text" for part in parts):
            message["content"] = "\n\n".join(part["text"] for part in parts)
        for call in objects(message.get("tool_calls")):
            reasoning, extra, call["id"] = thoughts.get(call["id"], ({}, None, call["id"]))
            message |= reasoning
            call |= {"extra_content": extra} if extra else {}


def _responses(body: Json, thoughts: Mapping[str, Any]) -> None:
    items: list[Json] = []
    for item in body["input"]:
        # An id would send OpenAI looking for an item that it never stored.
        item.pop("id", None)
        item.pop("status", None)
        if item.get("type") == "function_call":
            at = len(items) - bool(items and items[-1].get("role") == "assistant")
            items[at:at] = thoughts.get(item["call_id"], [])
        items.append(item)
    body |= {"input": items, "store": False, "include": ["reasoning.encrypted_content"]}


def _gemini(body: Json, thoughts: Mapping[str, Any]) -> None:
    if "system_instruction" in body:
        body["systemInstruction"] = body.pop("system_instruction")
    config = body.get("generationConfig", {})
    for name in [name for name in config if "_" in name]:
        first, *rest = name.split("_")
        config[first + "".join(word.title() for word in rest)] = config.pop(name)
    for content in body["contents"]:
        for number, part in enumerate(part for part in content["parts"] if "functionCall" in part):
            signature = thoughts.get(part["functionCall"].get("id")) or (None if number else _UNSIGNED)
            part |= {"thoughtSignature": signature} if signature else {}
        for part in content["parts"]:
            # Vertex takes no ids, and Gemini pairs calls with results by their order.
            (part.get("functionCall") or part.get("functionResponse") or {}).pop("id", None)
