"""What is wrong with a task, and on which line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import explain_invalid

Key = tuple[str | int, ...]
#: A `note` is shown by `check` alone.
Level = Literal["error", "unsupported", "warning", "note"]
Model = TypeVar("Model", bound=BaseModel)

#: The keys under which a file may hold what the model calls something else.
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
_TOML_KEY = re.compile(r"""[ \t]*+(\[{0,2})([\w"'. \t-]+)[]=]""")


@dataclass(frozen=True)
class TaskProblem:
    level: Level
    path: Path
    line: int | None
    message: str

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.line else str(self.path)

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


@dataclass
class Report:
    """Findings about one file's settings. `text` is those settings, which start on `first_line`."""

    path: Path
    text: str = ""
    syntax: Literal["toml", "yaml"] = "toml"
    first_line: int = 1
    findings: list[TaskProblem] = field(default_factory=list)
    #: Whether notes are kept. Finding their lines would slow down every load.
    thorough: bool = False
    _lines: dict[Key, int] | None = None

    def add(self, level: Level, key: Key, message: str) -> None:
        if level != "note" or self.thorough:
            self.findings.append(self._finding(level, key, message))

    def add_file(self, level: Level, path: Path, message: str, line: int | None = None) -> None:
        self.findings.append(TaskProblem(level, path, line, message))

    def error(self, key: Key, message: str) -> TaskError:
        return TaskError(str(self._finding("error", key, message)))

    def validate(self, model: type[Model], values: Any, under: Key = ()) -> Model:
        """`values` as a `model`, or a `TaskError` with a line for each bad key."""
        try:
            return model.model_validate(values)
        except ValidationError as error:
            problems = zip(error.errors(), explain_invalid(error).split("\n"), strict=False)
            prefix = "".join(f"{part}." for part in under)
            lines = [
                str(TaskProblem("error", self.path, self.line_of((*under, *problem["loc"])), prefix + text))
                for problem, text in problems
            ]
            raise TaskError("\n".join(lines[:20])) from None

    def line_of(self, key: Key) -> int | None:
        """The line of `key`, or of the nearest table above it that the file spells out."""
        if self._lines is None:
            self._lines = dict(_toml_lines(self.text) if self.syntax == "toml" else _yaml_lines(self.text))
        found: Key = ()
        for part in key:
            names = (part, *_SPELLINGS.get(str(part), ()))
            step = next((name for name in names if (*found, name) in self._lines), None)
            if step is None:
                break
            found = (*found, step)
        return self._lines[found] + self.first_line if found else None

    def _finding(self, level: Level, key: Key, message: str) -> TaskProblem:
        name = ".".join(map(str, key))
        return TaskProblem(level, self.path, self.line_of(key), f"{name}: {message}" if name else message)


def _toml_lines(text: str) -> Iterator[tuple[Key, int]]:
    table: Key = ()
    arrays: dict[Key, int] = {}
    seen: set[Key] = set()
    quote = None
    for number, line in enumerate(text.split("\n")):
        if quote is None and (match := _TOML_KEY.match(line)):
            key: Key = () if match[1] else table
            parts = [part.strip(" \t\"'") for part in match[2].split(".")]
            for index, part in enumerate(parts, 1):
                key = (*key, part)
                if match[1] == "[[" and index == len(parts):
                    arrays[key] = arrays.get(key, -1) + 1
                if key in arrays:
                    key = (*key, arrays[key])
            table = key if match[1] else table
            fresh = {key[:length] for length in range(1, len(key) + 1)} - seen
            seen |= fresh
            yield from ((each, number) for each in fresh)
        for mark in re.findall("\"\"\"|'''", line):
            quote = mark if quote is None else None if mark == quote else quote


def _yaml_lines(text: str) -> Iterator[tuple[Key, int]]:
    import yaml

    pending: list[tuple[Key, Any]] = [((), yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))]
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
