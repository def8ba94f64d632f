"""Reading other programs' JSON, whose shape nothing promises."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import MAX_TEXT_BYTES, explain_invalid, read_text

_Model = TypeVar("_Model", bound=BaseModel)


def read_model(
    model: type[_Model], path: Path, limit: int = MAX_TEXT_BYTES, *, numbers_as_text: bool = False
) -> _Model:
    """Read a JSON file as a pydantic `model`. Raises `ConfigError`, which names the file and the cause.

    With `numbers_as_text` the model is given each number as it was typed, so a text field keeps `19.90`.
    """
    parse = str if numbers_as_text else None
    try:
        text = read_text(path, limit=limit)
        return model.model_validate(
            json.loads(text, parse_int=parse, parse_float=parse, parse_constant=parse)
        )
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain_invalid(error)}") from None
    except (ValueError, RecursionError) as error:
        problem = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise ConfigError(f"{path}: is not valid JSON ({problem}). Correct it.") from None


def as_dict(value: Any) -> dict[str, Any]:
    """`value` as a dict, if it is a JSON object or the text of one. Anything else gives an empty dict."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


def as_dicts(value: Any) -> list[dict[str, Any]]:
    """The dicts in `value`, if it is a list. Anything else gives an empty list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    """`value` as text, if it is a string or a list of a message's parts. Anything else gives `""`."""
    if isinstance(value, str):
        return value
    return "\n".join(part["text"] for part in as_dicts(value) if isinstance(part.get("text"), str))
