"""Splitting a Dockerfile into its instructions.

Any text can be split: checking what it means is left to the caller. The parsers on PyPI know no heredocs, and
take a heredoc's lines for instructions.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

MAX_BYTES = 1 << 20

#: Matches a heredoc's opening, such as `<<-"EOF"`. It also matches quoted text and escapes, with no name
#: in group 3, so that a `<<` inside those is passed over.
_HEREDOC = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!\S)\d*<<(-?)(["']?)([\w.-]+)\2""")
_FLAGS = re.compile(r"(?:--\S+(?:\s+|$))*")


@dataclass(frozen=True)
class Heredoc:
    """The lines that follow an instruction's `<<NAME`, up to the line that holds NAME."""

    name: str
    text: str
    #: Whether variables in it are replaced, which quotes around the name turn off.
    expands: bool
    #: False where the file ended first.
    closed: bool


@dataclass(frozen=True)
class Instruction:
    """One instruction of a Dockerfile, split into its name, its leading `--flags` and the rest, `value`.

    `text` is the instruction as it was written, with its heredocs and the comments before it.
    """

    name: str
    flags: str
    value: str
    text: str
    heredocs: tuple[Heredoc, ...] = ()
    line: int = field(default=1, compare=False)

    def as_list(self) -> list[str] | None:
        """Return the value's words if it is in the JSON form, and else None."""
        with suppress(ValueError, RecursionError):
            words = json.loads(self.value)
            if isinstance(words, list) and all(isinstance(word, str) for word in words):
                return words
        return None

    def words(self) -> list[str]:
        """Return the value's words, in either form, with quotes and variables as they are written."""
        return self.as_list() or self.value.split()


def read_instructions(text: str) -> Iterator[Instruction]:
    """Yield the instructions in a Dockerfile's text, with continued lines joined."""
    escape = "`" if re.match(r"(#.*\n)*#\s*escape\s*=\s*`", text, re.I) else "\\"
    lines = enumerate(text.split("\n"), 1)
    raw_lines: list[str] = []
    joined = ""
    first_line = 0
    for number, line in lines:
        raw_lines.append(line)
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first_line = first_line or number
        joined += line.rstrip().removesuffix(escape)
        if line.rstrip().endswith(escape):
            continue
        words = joined.split(None, 1)
        name = words[0].upper()
        rest = words[1] if len(words) > 1 else ""
        openings = _HEREDOC.finditer(rest) if name in ("RUN", "COPY", "ADD") else ()
        heredocs = tuple(_read_heredoc(opening, lines, raw_lines) for opening in openings if opening[3])
        value = _FLAGS.sub("", rest, count=1)
        yield Instruction(name, rest.removesuffix(value), value, "\n".join(raw_lines), heredocs, first_line)
        raw_lines = []
        joined = ""
        first_line = 0
    # The text may end in the middle of a continued line.
    if unfinished := joined.rstrip(f"{escape} \t"):
        for instruction in read_instructions(unfinished):
            yield replace(instruction, line=first_line)


def _read_heredoc(opening: re.Match[str], lines: Iterator[tuple[int, str]], raw_lines: list[str]) -> Heredoc:
    """Take a heredoc's lines from `lines`, adding each to `raw_lines` too."""
    strips_tabs, quote, name = opening.groups()
    body: list[str] = []
    for _, line in lines:
        raw_lines.append(line)
        content = line.lstrip("\t") if strips_tabs else line
        if content == name:
            return Heredoc(name, "".join(body), not quote, closed=True)
        body.append(f"{content}\n")
    return Heredoc(name, "".join(body), not quote, closed=False)
