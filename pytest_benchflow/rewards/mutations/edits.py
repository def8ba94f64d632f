"""A file that the oracle changed, and an edit that makes a mutant of the oracle's work."""

import difflib
import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from posixpath import basename, splitext

from pydantic import BaseModel

from pytest_benchflow.core.names import short_hash

#: A longer file is only left out, emptied or cut.
MAX_TEXT_CHARS = 2**20
#: difflib's time grows with the square of the lines. Beyond this, a file's changes count as one hunk.
_MAX_COMPARED_LINES = 5000
_MAX_QUOTED_CHARS = 60
#: A summary quotes this much of the line on each side of a change.
_AROUND_CHARS = 24
#: For each suffix of source code, Pygments' name for the language, and what starts a comment in it.
_LANGUAGES = {
    **dict.fromkeys((".c", ".h"), ("c", "//")),
    **dict.fromkeys((".cc", ".cpp", ".cxx", ".hpp"), ("cpp", "//")),
    **dict.fromkeys((".js", ".mjs", ".cjs", ".jsx"), ("javascript", "//")),
    **dict.fromkeys((".ts", ".tsx"), ("typescript", "//")),
    **dict.fromkeys((".sh", ".bash"), ("bash", "#")),
    ".cs": ("csharp", "//"),
    ".go": ("go", "//"),
    ".hs": ("haskell", "--"),
    ".java": ("java", "//"),
    ".jl": ("julia", "#"),
    ".kt": ("kotlin", "//"),
    ".lua": ("lua", "--"),
    ".php": ("php", "//"),
    ".pl": ("perl", "#"),
    ".proto": ("protobuf", "//"),
    ".py": ("python", "#"),
    ".r": ("r", "#"),
    ".rb": ("ruby", "#"),
    ".rs": ("rust", "//"),
    ".scala": ("scala", "//"),
    ".scm": ("scheme", ";"),
    ".sparql": ("sparql", "#"),
    ".sql": ("sql", "--"),
    ".swift": ("swift", "//"),
}
_SUFFIX_BY_INTERPRETER = {"python": ".py", "node": ".js", "ruby": ".rb", "perl": ".pl", "sh": ".sh"}
_SHEBANG = re.compile(rf"#!.*?({'|'.join(_SUFFIX_BY_INTERPRETER)})[\d.]*\b")


class Splice(BaseModel):
    """New text for a part of a file. Positions count characters, and an `end` of None is the file's."""

    path: str
    start: int
    end: int | None
    text: str

    def applied_to(self, content: str) -> str:
        """The file's content with the new text in its place."""
        return content[: self.start] + self.text + ("" if self.end is None else content[self.end :])


class WorkEdit(BaseModel):
    """One change to the oracle's work."""

    id: str
    kind: str
    #: The file, folder or service that it changes.
    subject: str
    summary: str
    splices: list[Splice] = []
    #: The paths that go back to how the task had them.
    undone: list[str] = []
    #: New permission bits for the subject.
    mode: int | None = None
    #: Which of the oracle's services is not running.
    stopped_service: int | None = None
    #: Edits of one subject with the same topic, such as a line or a column, test much the same thing.
    topic: str = ""
    #: Whether the topic is one of which an output has many alike, so that a few of them stand for all.
    is_sampled: bool = False
    #: Whether the instruction mentions what it changes.
    is_asked_for: bool = False


def edit_id(kind: str, *facts: object) -> str:
    """An id such as `number-3fa9c1`, from what makes the edit the one that it is."""
    return f"{kind}-{short_hash(ascii(facts), 6)}"


def as_text(data: bytes) -> str:
    """Any bytes as text, from which `as_bytes` gives the same bytes again."""
    return data.decode("utf-8", "surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def lines_of(text: str) -> list[str]:
    """The lines with their endings. Only a line feed ends one."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def quoted(text: str) -> str:
    """The start of a text on one line, in backticks."""
    line = " ".join(text.split())
    return f"`{line}`" if len(line) <= _MAX_QUOTED_CHARS else f"`{line[:_MAX_QUOTED_CHARS]}...`"


@dataclass(frozen=True)
class Hunk:
    """A run of lines that the oracle wrote, by their indices, and the lines that were there before."""

    lines: range
    before: list[str]


@dataclass(frozen=True)
class ChangedFile:
    """A regular file that the oracle wrote."""

    path: str
    text: str
    #: None where the task did not have the file.
    original: str | None = None
    mode: int = 0o644
    #: The step that wrote it, which keeps apart the ids of equal edits in two steps.
    step: str | None = None

    @cached_property
    def is_text(self) -> bool:
        """Whether it is text that is short enough to be edited in its parts."""
        return (
            len(self.text) <= MAX_TEXT_CHARS and "\0" not in self.text and "\0" not in (self.original or "")
        )

    @cached_property
    def suffix(self) -> str:
        """Its suffix in lower case. A script without one gets that of its interpreter's language."""
        suffix = splitext(basename(self.path))[1].lower()
        shebang = None if suffix in _LANGUAGES else _SHEBANG.match(self.text[:200])
        return _SUFFIX_BY_INTERPRETER[shebang[1]] if shebang else suffix

    @property
    def language(self) -> str | None:
        """Pygments' name for its language, or None where it is not source code."""
        return _LANGUAGES[self.suffix][0] if self.suffix in _LANGUAGES else None

    @property
    def comment_mark(self) -> str | None:
        """What starts a comment in its language."""
        return _LANGUAGES[self.suffix][1] if self.suffix in _LANGUAGES else None

    @cached_property
    def lines(self) -> list[str]:
        return lines_of(self.text)

    @cached_property
    def line_starts(self) -> list[int]:
        """The position of each line, and then that of the file's end."""
        return [0, *accumulate(map(len, self.lines))]

    @cached_property
    def hunks(self) -> list[Hunk]:
        before = lines_of(self.original or "")
        if not before or max(len(before), len(self.lines)) > _MAX_COMPARED_LINES:
            return [Hunk(range(len(self.lines)), before)]
        differences = difflib.SequenceMatcher(None, before, self.lines, autojunk=False).get_opcodes()
        return [
            Hunk(range(start, end), before[old_start:old_end])
            for tag, old_start, old_end, start, end in differences
            if tag != "equal"
        ]

    @cached_property
    def written_lines(self) -> frozenset[int]:
        """The indices of the lines that the oracle wrote."""
        before = lines_of(self.original or "")
        kept = set(before) if max(len(before), len(self.lines)) > _MAX_COMPARED_LINES else set()
        return frozenset(
            index for hunk in self.hunks for index in hunk.lines if self.lines[index] not in kept
        )

    def line_at(self, position: int) -> int:
        """The index of the line that holds a position."""
        return min(bisect_right(self.line_starts, position), len(self.lines)) - 1

    def edit(
        self,
        kind: str,
        span: tuple[int, int],
        text: str,
        what: str = "",
        *,
        topic: str = "",
        asked: bool = False,
    ) -> WorkEdit:
        """The edit that puts `text` in the place of a span. `what` is for a summary other than the usual.

        Without a `topic`, its line is its topic.
        """
        start, end = span
        index = self.line_at(start)
        old, column = self.text[start:end], start - self.line_starts[index]
        if not what:
            what = f"{quoted(old)} changed to {quoted(text)}" if text else f"{quoted(old)} left out"
            before, after = (
                self.lines[index][:column].lstrip(),
                self.lines[index][column + len(old) :].rstrip(),
            )
            before = f"...{before[-_AROUND_CHARS:]}" if len(before) > _AROUND_CHARS else before
            around = before + old + (f"{after[:_AROUND_CHARS]}..." if len(after) > _AROUND_CHARS else after)
            what += "" if around.strip() == old.strip() else f" in {quoted(around)}"
        return WorkEdit(
            # The line's text and not its number, so that the id outlasts changes elsewhere in the file.
            id=edit_id(
                kind, self.step, self.path, self.lines[index][:500], self._earlier_twins[index], column, text
            ),
            kind=kind,
            subject=self.path,
            summary=f"{self.path}:{index + 1}: {what}",
            splices=[Splice(path=self.path, start=start, end=end, text=text)],
            topic=topic or f"line {index}",
            is_sampled=bool(topic),
            is_asked_for=asked,
        )

    def line_span(self, lines: range) -> tuple[int, int]:
        return self.line_starts[lines.start], self.line_starts[lines.stop]

    @cached_property
    def _earlier_twins(self) -> list[int]:
        """For each line, how many lines above it have the same text."""
        seen: dict[str, int] = {}
        twins = []
        for line in self.lines:
            twins.append(seen.get(line, 0))
            seen[line] = twins[-1] + 1
        return twins


def mentions(text: str, word: str) -> bool:
    """Whether a text has a word, a number or a file's name in it, and not only as a part of a longer one."""
    return word in text and re.search(rf"(?<![\w.-]){re.escape(word)}(?![\w-]|\.\w)", text) is not None


def names_file(text: str, path: str) -> bool:
    """Whether a text names a file. A name that is also a plain word counts only in a path or in quotes."""
    name = basename(path)
    if name.isalpha() and name.islower():
        return re.search(rf"[/`'\"]{name}(?![\w/-]|\.\w)", text) is not None
    return mentions(text, name)


def gives_value(instruction: str, value: str) -> bool:
    """Whether the instruction has a value. A single digit there is as likely the number of a list's item."""
    return len(value) > 1 and mentions(instruction, value)
