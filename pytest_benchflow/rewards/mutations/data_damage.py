"""Small damage to outputs and settings: a field, a value, a number or a line."""

import re
from collections.abc import Iterator
from itertools import islice

from pytest_benchflow.rewards.mutations.edits import ChangedFile, WorkEdit, gives_value, mentions, quoted

#: A number that stands by itself, and is no part of a name, a version or an address.
NUMBER = re.compile(r"(?<![\w.$])\d{1,18}(?:\.\d{1,30})?(?![\w.])")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
#: Of a long file, only so many lines and values are damaged, from all over it.
_MAX_PLACES = 300
_JSON_TOKEN = re.compile(
    r'"(?P<string>(?:[^"\\]|\\.)*+)"(?P<colon>\s*:)?|\d[\d.]*+(?:[eE][+-]?\d+)?|true|false'
)
_CELL = {".csv": re.compile(r'"(?:[^"]|"")*+"|[^,\r\n]+'), ".tsv": re.compile(r"[^\t\r\n]+")}
#: A blank line, a comment, or one that opens or closes a block.
_NO_CONTENT = re.compile(r"\s*($|[#;]|//|[\W_]+$)|.*[{\[(]\s*$")
_WORD = re.compile(r"[^\W\d_]{2,}")
#: An output with more lines than this is taken for a list, whose lines are all alike.
_MAX_DISTINCT_LINES = 20
_SETTINGS_SUFFIXES = (".conf", ".cfg", ".ini", ".service")
_TERM = re.compile(r"\w{3,}|\d\d")


def other_number(number: str) -> str:
    """A different number in the same form. A fraction changes by more than any tolerance would allow."""
    if number.isdecimal():
        return str(int(number) + 1).zfill(len(number))
    return f"{float(number) * 2 + 1:.{len(number.partition('.')[2]) or 1}f}"


def damage_data(file: ChangedFile, instruction: str) -> Iterator[WorkEdit]:
    """Yield the edits to the lines that the oracle wrote in a file that is not source code."""
    lines = _spread(sorted(file.written_lines))
    if file.suffix in JSON_SUFFIXES:
        yield from _damage_json(file, instruction)
        lines = lines if file.suffix != ".json" else []
    is_settings = file.path.startswith("/etc/") or file.suffix in _SETTINGS_SUFFIXES
    is_list = file.suffix in (*_CELL, *JSON_SUFFIXES) or (
        len(lines) > _MAX_DISTINCT_LINES and not is_settings
    )
    terms = set(_TERM.findall(instruction))
    for index in lines:
        line = file.lines[index]
        if _NO_CONTENT.match(line[:500]):
            continue
        # New settings are mostly the author's taste, apart from those that the instruction speaks of.
        if is_settings and file.original is None and terms.isdisjoint(_TERM.findall(line[:500])):
            continue
        if len(file.lines) > 1:
            asked = len(line.strip()) > 3 and line.strip(" \t\r\n;") in instruction
            topic = "rows" if is_list else ""
            yield file.edit("line", file.line_span(range(index, index + 1)), "", topic=topic, asked=asked)
        if file.suffix in _CELL:
            yield from _damage_row(file, index)
        elif file.suffix not in JSON_SUFFIXES:
            yield from _damage_line(file, index, instruction, is_list)


def _spread(places: list[int]) -> list[int]:
    """At most `_MAX_PLACES` of them, evenly from the first to the last."""
    if len(places) <= _MAX_PLACES:
        return places
    return [places[number * (len(places) - 1) // (_MAX_PLACES - 1)] for number in range(_MAX_PLACES)]


def _other_value(value: str) -> str:
    """A different value that still looks like one of its kind, such as a date."""
    if value in ("true", "false"):
        return "false" if value == "true" else "true"
    if re.fullmatch(r"\d{1,18}(\.\d{1,30})?([eE][+-]?\d\d?)?", value):
        return other_number(value)
    if digit := re.search(r"[0-9](?=[^0-9\\]*$)", value if "\\" not in value else ""):
        changed = "8" if digit[0] == "9" else str(int(digit[0]) + 1)
        return value[: digit.start()] + changed + value[digit.end() :]
    return f"{value}x"


def _damage_json(file: ChangedFile, instruction: str) -> Iterator[WorkEdit]:
    """Rename each field, and change each value. A field's values are one topic."""
    tokens, keys, key = list(_JSON_TOKEN.finditer(file.text)), [], ""
    for token in tokens:
        key = token["string"] if token["colon"] else key
        keys.append(key)
    written = [
        number for number, token in enumerate(tokens) if file.line_at(token.start()) in file.written_lines
    ]
    for number in _spread(written):
        token, key = tokens[number], keys[number]
        group = 0 if token["string"] is None else "string"
        value, span, asked = token[group], token.span(group), bool(key) and mentions(instruction, key)
        if token["colon"]:
            what = f"the field {quoted(key)} renamed"
            yield file.edit("field", span, f"{value}x", what, topic=f"name {key}", asked=asked)
        else:
            changed = _other_value(value)
            what = f"{f'in {quoted(key)}, ' if key else ''}{quoted(value)} changed to {quoted(changed)}"
            yield file.edit("value", span, changed, what, topic=f"field {key}", asked=asked)


def _damage_row(file: ChangedFile, index: int) -> Iterator[WorkEdit]:
    """Change each cell of a table's row. A column is one topic."""
    cells = _CELL[file.suffix].finditer(file.text, *file.line_span(range(index, index + 1)))
    for column, cell in enumerate(islice(cells, 50)):
        quotes = int(len(cell[0]) > 1 and cell[0][0] == cell[0][-1] == '"')
        start, end = cell.start() + quotes, cell.end() - quotes
        kind, topic = ("value", f"column {column}") if index else ("field", f"header {column}")
        yield file.edit(kind, (start, end), _other_value(file.text[start:end]), topic=topic)


def _damage_line(file: ChangedFile, index: int, instruction: str, is_list: bool) -> Iterator[WorkEdit]:
    """Change a line's numbers or, where it has none, its last word. In a list, each column is one topic."""
    span = file.line_span(range(index, index + 1))
    numbers = list(islice(NUMBER.finditer(file.text, *span), 20))
    for column, number in enumerate(numbers):
        asked = gives_value(instruction, number[0])
        topic = f"column {column}" if is_list else ""
        yield file.edit("number", number.span(), other_number(number[0]), topic=topic, asked=asked)
    if not numbers and (words := list(_WORD.finditer(file.text, *span))):
        word, topic = words[-1], "words" if is_list else ""
        yield file.edit(
            "value", word.span(), f"{word[0]}x", topic=topic, asked=mentions(instruction, word[0])
        )
