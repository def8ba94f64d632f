"""Splitting a Dockerfile into its instructions. Any text can be split: what it means is the caller's affair.

The parsers on PyPI know no heredocs, and take a heredoc's lines for instructions.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

MAX_BYTES = 1 << 20

_HEREDOC = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!\S)\d*<<(-?)(["']?)([\w.-]+)\2""")
_FLAGS = re.compile(r"(?:--\S+(?:\s+|$))*")


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    expands: bool
    #: False where the file ended first.
    closed: bool


@dataclass(frozen=True)
class Instruction:
    """One instruction. `text` is as it was written, with its heredocs and the comments before it."""

    name: str
    flags: str
    value: str
    text: str
    heredocs: tuple[Heredoc, ...] = ()
    line: int = field(default=1, compare=False)

    def as_list(self) -> list[str] | None:
        """The value, if it is in the JSON form."""
        with suppress(ValueError, RecursionError):
            words = json.loads(self.value)
            if isinstance(words, list) and all(isinstance(word, str) for word in words):
                return words
        return None


def read_instructions(text: str) -> Iterator[Instruction]:
    escape = "`" if re.match(r"(#.*\n)*#\s*escape\s*=\s*`", text, re.I) else "\\"
    lines, written, joined, start = enumerate(text.split("\n"), 1), list[str](), "", 0
    for number, line in lines:
        written.append(line)
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        start = start or number
        joined += line.rstrip().removesuffix(escape)
        if line.rstrip().endswith(escape):
            continue
        name, rest = [*joined.split(None, 1), "", ""][:2]
        marks = _HEREDOC.finditer(rest) if name.upper() in ("RUN", "COPY", "ADD") else ()
        heredocs = tuple(_read_heredoc(mark, lines, written) for mark in marks if mark[3])
        value = _FLAGS.sub("", rest, count=1)
        yield Instruction(name.upper(), rest.removesuffix(value), value, "\n".join(written), heredocs, start)
        written, joined, start = [], "", 0
    if last := joined.rstrip(f"{escape} \t"):
        yield from (replace(step, line=start) for step in read_instructions(last))


def _read_heredoc(mark: re.Match[str], lines: Iterator[tuple[int, str]], written: list[str]) -> Heredoc:
    strips_tabs, quote, name = mark.groups()
    body: list[str] = []
    for _, line in lines:
        written.append(line)
        content = line.lstrip("\t") if strips_tabs else line
        if content == name:
            return Heredoc(name, "".join(body), not quote, closed=True)
        body.append(f"{content}\n")
    return Heredoc(name, "".join(body), not quote, closed=False)
