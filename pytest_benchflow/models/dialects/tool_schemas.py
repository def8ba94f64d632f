"""Rewriting tools' JSON schemas in the small part of the language that strict endpoints accept."""

from typing import Any

from pytest_benchflow.models.dialects.wire import Json, ModelRequest, objects

#: The keys under which a tool has its schema, in any dialect.
SCHEMA_KEYS = ("input_schema", "parametersJsonSchema", "parameters_json_schema", "parameters")
#: Keywords that are copied as they are. Those that are not named in this module only narrow a value, and go.
_KEPT = ("type", "description", "minimum", "maximum")
#: How many references inside each other are written out. A schema may refer to itself.
_MAX_REFERENCES = 4


def plain_schemas(request: ModelRequest) -> Json:
    """The request's body with plain schemas, or the body itself if they are plain already."""
    tools = objects(request.body.get("tools"))
    plain = list(map(_plain_tool, tools))
    return request.body if plain == tools else request.body | {"tools": plain}


def _plain_tool(tool: Json) -> Json:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _plain_tool(tool["function"])}
    for key in ("tools", "functionDeclarations"):
        if members := objects(tool.get(key)):
            return tool | {key: list(map(_plain_tool, members))}
    for key in SCHEMA_KEYS:
        if isinstance(schema := tool.get(key), dict):
            plain = {name: value for name, value in tool.items() if name != "strict"}
            return plain | {key: _as_one_object(_plain(schema, schema, _MAX_REFERENCES))}
    return tool


def _as_one_object(schema: Json) -> Json:
    """The top of a schema as a single object, with the properties of all its alternatives."""
    properties = dict(schema.get("properties", {}))
    for alternative in schema.get("anyOf", []):
        properties |= alternative.get("properties", {})
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


def _plain(schema: Any, root: Json, references_left: int) -> Json:
    """A schema with no references, with a type for every value, and with few keywords."""
    if not isinstance(schema, dict):
        return {"type": "string"}
    if "$ref" in schema or "allOf" in schema:
        merged = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        if not references_left:
            return {"type": "object", "properties": {}, "required": []}
        for part in [_referred_to(schema.get("$ref"), root), *objects(schema.get("allOf"))]:
            merged = _merged(part, merged)
        return _plain(merged, root, references_left - 1)

    alternatives = objects(schema.get("anyOf") or schema.get("oneOf"))
    if isinstance(schema.get("type"), list) and not alternatives:
        alternatives = [{"type": name} for name in schema["type"]]
    if alternatives:
        shared = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf", "description")}
        if not isinstance(shared.get("type"), str):
            shared.pop("type", None)
        options = [_merged(shared, each) for each in alternatives if each.get("type") != "null"]
        plain_options = [_plain(option, root, references_left) for option in options or [{}]]
        described = {"description": schema["description"]} if "description" in schema else {}
        return (plain_options[0] if len(plain_options) == 1 else {"anyOf": plain_options}) | described

    plain = {key: schema[key] for key in _KEPT if key in schema}
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    choices = choices if isinstance(choices, list) else []
    kind = plain.setdefault("type", _implied_type(schema, choices))
    if choices and all(isinstance(choice, str) for choice in choices):
        plain["enum"] = choices
    elif choices:  # Gemini takes only strings in an `enum`.
        plain["description"] = f"{plain.get('description', '')} One of {choices}.".strip()
    if kind == "array":
        items = schema.get("items", schema.get("prefixItems"))
        plain["items"] = _plain({"anyOf": items} if isinstance(items, list) else items, root, references_left)
    elif kind == "object":
        properties = _properties(schema)
        plain["properties"] = {name: _plain(each, root, references_left) for name, each in properties.items()}
        plain["required"] = [name for name in _required(schema) if name in properties]
    return plain


def _implied_type(schema: Json, choices: list[Any]) -> str:
    if "properties" in schema:
        return "object"
    if "items" in schema or "prefixItems" in schema:
        return "array"
    names: dict[type, str] = {bool: "boolean", int: "integer", float: "number"}
    return names.get(type(choices[0]), "string") if choices else "string"


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    if "properties" in merged:
        merged["properties"] = _properties(first) | _properties(second)
        merged["required"] = list(dict.fromkeys(_required(first) + _required(second)))
    return merged


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _required(schema: Json) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _referred_to(reference: Any, root: Json) -> Json:
    """The part of `root` that a `$ref` points to, or an empty schema."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return {}
    target: Any = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}
