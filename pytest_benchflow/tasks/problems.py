"""Collecting what is wrong with a task, with the file and line of each problem."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import BenchError, TaskError
from pytest_benchflow.core.files import (
    FileProblem,
    TaskFileError,
    file_error,
    invalid_values,
)

#: The way to a setting through tables and lists, such as `("steps", 0, "name")`.
KeyPath = tuple[str | int, ...]
#: How grave a problem is. Only `check` shows a `note`.
Level = Literal["error", "unsupported", "warning", "note"]
Model = TypeVar("Model", bound=BaseModel)

_MAX_ERROR_LINES = 20
#: For a key of the model, the other names that it may have in a file. They serve to find its line.
_SPELLINGS = {
    "environment": ("sandbox",),
    "environment_mode": ("sandbox_mode", "isolation"),
    "solution": ("oracle",),
    "metadata": ("about",),
    "schema_version": ("version",),
    "docker_image": ("image",),
    "memory_mb": ("memory",),
    "storage_mb": ("storage", "disk"),
    "network_mode": ("allow_internet", "network"),
    "timeout_sec": ("timeout",),
}
#: The start of a TOML line: the brackets, if it is a table's header, and then the dotted key.
_TOML_KEY = re.compile(r"""[ \t]*+(\[{0,2})([\w"'. \t-]+)[]=]""")


@dataclass(frozen=True)
class TaskProblem:
    """One thing that is wrong with a task, or worth a note: its level, its place and what to do."""

    level: Level
    path: Path
    line: int | None
    message: str

    @property
    def place(self) -> str:
        """`path:line`, or only the path where the line is not known."""
        return f"{self.path}:{self.line}" if self.line else str(self.path)

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


@dataclass
class SettingsReport:
    """The problems in one file's settings, each placed on the line of its key.

    `text` is the source of those settings, which start on `first_line` of the file.
    """

    path: Path
    text: str = ""
    syntax: Literal["toml", "yaml"] = "toml"
    first_line: int = 1
    problems: list[TaskProblem] = field(default_factory=list)
    #: Whether notes are kept. Finding their lines would slow down every load.
    thorough: bool = False
    _lines: dict[KeyPath, int] | None = None

    def add(self, level: Level, key: KeyPath, message: str) -> None:
        """Record a problem with a key of the settings."""
        if level != "note" or self.thorough:
            self.problems.append(self._problem(level, key, message))

    def add_file(self, level: Level, path: Path, message: str, line: int | None = None) -> None:
        """Record a problem in any file of the task's."""
        self.problems.append(TaskProblem(level, path, line, message))

    def error(self, key: KeyPath, message: str) -> BenchError:
        """A `TaskError` about a key, for the caller to raise."""
        problem = self._problem("error", key, message)
        return file_error(TaskError, problem.path, problem.message, problem.line)

    def validate(self, model: type[Model], values: Any, under: KeyPath = ()) -> Model:
        """Validate `values` as a `model`, or raise a `TaskError` with a line for each bad key.

        `under` is the key at which the file holds these values.
        """
        try:
            return model.model_validate(values)
        except ValidationError as error:
            prefix = "".join(f"{part}." for part in under)
            problems = [
                FileProblem(self.path, self.line_of((*under, *invalid.key)), f"{prefix}{invalid}")
                for invalid in invalid_values(error)[:_MAX_ERROR_LINES]
            ]
            raise TaskFileError("\n".join(map(str, problems)), problems) from None

    def line_of(self, key: KeyPath) -> int | None:
        """The line of `key`, or of the nearest table above it that the file spells out."""
        if self._lines is None:
            self._lines = dict(_toml_lines(self.text) if self.syntax == "toml" else _yaml_lines(self.text))
        found: KeyPath = ()
        for part in key:
            names = (part, *_SPELLINGS.get(str(part), ()))
            spelling = next((name for name in names if (*found, name) in self._lines), None)
            if spelling is None:
                break
            found = (*found, spelling)
        return self._lines[found] + self.first_line if found else None

    def _problem(self, level: Level, key: KeyPath, message: str) -> TaskProblem:
        name = ".".join(map(str, key))
        return TaskProblem(level, self.path, self.line_of(key), f"{name}: {message}" if name else message)


def _toml_lines(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Each key and table of a TOML text, with the line on which it first appears, counted from 0."""
    table: KeyPath = ()
    # For each array of tables, the index of its latest entry.
    array_indexes: dict[KeyPath, int] = {}
    seen: set[KeyPath] = set()
    # The triple quote that opened the multi-line string which this line is in.
    open_quote = None
    for number, line in enumerate(text.split("\n")):
        if open_quote is None and (match := _TOML_KEY.match(line)):
            brackets, dotted_key = match.groups()
            key: KeyPath = () if brackets else table
            parts = [part.strip(" \t\"'") for part in dotted_key.split(".")]
            for position, part in enumerate(parts, 1):
                key = (*key, part)
                if brackets == "[[" and position == len(parts):
                    array_indexes[key] = array_indexes.get(key, -1) + 1
                if key in array_indexes:
                    key = (*key, array_indexes[key])
            if brackets:
                table = key
            new_keys = {key[:length] for length in range(1, len(key) + 1)} - seen
            seen |= new_keys
            yield from ((new_key, number) for new_key in new_keys)
        for quote in re.findall("\"\"\"|'''", line):
            if open_quote is None:
                open_quote = quote
            elif quote == open_quote:
                open_quote = None


def _yaml_lines(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Each key and list item of a YAML text, with its line, counted from 0."""
    import yaml

    pending: list[tuple[KeyPath, Any]] = [
        ((), yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    ]
    while pending:
        key, node = pending.pop()
        children: list[tuple[str | int, Any, Any]] = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(name.value), name, value) for name, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for part, start, value in children:
            yield (*key, part), start.start_mark.line
            pending.append(((*key, part), value))
