"""The words of a Dockerfile's instruction: their quotes and their variables."""

import re
from collections.abc import Mapping

#: `$bare`, or `${name}` with an optional operator (`-`, `+` or `?`, also after `:`) and what follows it.
_VARIABLE = (
    r"\$(?P<bare>[A-Za-z_]\w*)"
    r"|\$\{(?P<name>\w+)(?P<operator>:?[-+?])?(?P<alternative>(?:\$\{[^{}]*\}|[^{}])*)\}"
)
_TOKEN = re.compile(
    rf"""{_VARIABLE}|\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|.""", re.S
)
_QUOTED = re.compile(rf"""{_VARIABLE}|\\(?P<escaped>["$\\])""", re.S)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Return text with its variables replaced, as a shell does between double quotes."""
    return _QUOTED.sub(lambda token: token["escaped"] or _value_of_variable(token, variables), text)


def split_words(text: str, variables: Mapping[str, str], *, split: bool = True) -> list[str]:
    """Split text into words as Docker does, with quotes removed and variables replaced.

    With `split=False`, white space ends no word. It raises `ValueError` for text that it cannot read.
    """
    words: list[str] = []
    starts_word = True
    for token in _TOKEN.finditer(text):
        if split and token[0].isspace():
            starts_word = True
            continue
        if token[0] in ("'", '"'):
            raise ValueError("a quote is never closed")
        if token["double"] is not None:
            piece = expand(token["double"], variables)
        elif token["bare"] or token["name"]:
            piece = _value_of_variable(token, variables)
        elif token["single"] is not None:
            piece = token["single"]
        else:
            piece = token["escaped"] or token[0]
        if starts_word:
            words.append(piece)
        else:
            words[-1] += piece
        starts_word = False
    return words


def _value_of_variable(token: re.Match[str], variables: Mapping[str, str]) -> str:
    value = variables.get(token["bare"] or token["name"])
    operator = token["operator"]
    if not operator:
        if token["alternative"]:
            raise ValueError(f"{token[0]} is a form of variable that only Docker itself can expand")
        return value or ""
    # With a colon, an empty variable counts as unset.
    is_set = bool(value) if operator.startswith(":") else value is not None
    alternative = "".join(split_words(token["alternative"], variables, split=False))
    if operator.endswith("+"):
        return alternative if is_set else ""
    if is_set:
        return value or ""
    if operator.endswith("?"):
        raise ValueError(f"{token['name']} is not set: {alternative}")
    return alternative
