"""Splitting a manifest's text into settings and prompts, for `task.toml` and `task.md` with front matter."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import Keys, file_error, parse_toml, parse_yaml, read_text
from pytest_benchflow.tasks.problems import SettingsReport

MAX_TOML_BYTES = 2**20

#: The reserved headings, which divide the body of a task.md into prompts. A backslash in front escapes one.
_HEADING = r"##[ \t]+(prompt|(?:role|scene):[A-Za-z0-9_.-]+|user-persona)[ \t]*$"
_SECTION = re.compile("^" + _HEADING, re.IGNORECASE | re.MULTILINE)
_ESCAPABLE = re.compile(rf"^(?=\\*{_HEADING})", re.IGNORECASE | re.MULTILINE)
_ESCAPED = re.compile(rf"^\\(?=\\*{_HEADING})", re.IGNORECASE | re.MULTILINE)
_FRONT_MATTER_DELIMITER = re.compile(r"^---[ \t]*$\n?", re.MULTILINE)
_BLANK_LINES = re.compile(r"(?:[^\S\n]*\n)*")
_CANARY = re.compile(r"(?:[ \t]*+(?=[^\n]*canary)(?:#[^\n]*|<!--[^\n]*-->[ \t]*)(?:\n|\Z))*", re.IGNORECASE)


@dataclass
class ManifestDocument:
    """A parsed manifest: its settings and prompts, before they are validated."""

    #: `task.toml`, `task.md` with YAML front matter, or `task.md` with a fenced `toml task` block.
    layout: Literal["toml", "md", "fenced"]
    report: SettingsReport
    settings: dict[str, Any]
    #: Still with its canary comments. None where a `task.toml` has no `instruction.md` beside it.
    instruction: str | None = None
    #: Prompts by heading: `role:NAME`, `scene:NAME` and `user-persona`.
    sections: dict[str, str] = field(default_factory=dict)
    #: Where the `verifier` and `solution` folders go in the sandbox, if not by their names.
    mounts: dict[str, str] = field(default_factory=dict)


def read_toml(manifest: Path) -> ManifestDocument:
    """Parse a `task.toml`. The caller adds the instruction."""
    text = read_text(manifest, TaskError, MAX_TOML_BYTES)
    return ManifestDocument("toml", SettingsReport(manifest, text), parse_toml(text, manifest, TaskError))


def split_front_matter(text: str, path: Path) -> tuple[SettingsReport, dict[str, Any], str]:
    """Parse the YAML between the first two `---` lines. Returns its report, it and the body after it."""
    opening = _FRONT_MATTER_DELIMITER.match(text)
    if opening is None:
        raise file_error(
            TaskError, path, "has no settings. Start the file with YAML between two `---` lines.", line=1
        )
    closing = _FRONT_MATTER_DELIMITER.search(text, opening.end())
    if closing is None:
        raise file_error(TaskError, path, "the settings never end. Put a `---` line after them.", line=1)
    front = text[opening.end() : closing.start()]
    report = SettingsReport(path, front, "yaml", first_line=2)

    def warn(line: int, complaint: str) -> None:
        report.add_file("warning", path, f"{complaint} Only the last one counts.", line)

    settings = parse_yaml(front, path, TaskError, first_line=2, is_text=_must_stay_text, on_repeat=warn)
    return report, {str(key): value for key, value in settings.items()}, text[closing.end() :]


def _must_stay_text(keys: Keys) -> bool:
    """Whether the YAML value at these keys is read as it was typed, so that `3.10` or `yes` stays text."""
    *above, last = keys
    if keys[0] in ("metadata", "reward", "benchflow") or "min_reward" in above or "tpu" in above:
        return False
    if last in ("name", "version", "schema_version", "model", "user", "args", "keywords"):
        return True
    if above and above[-1] in ("env", "headers", "private_facts"):
        return True
    # The solution's variables may stand directly in its table.
    return above in (["oracle"], ["solution"]) and last.isupper()


def first_body_line(report: SettingsReport) -> int:
    """The number of the line after the front matter that `report` is about."""
    closing_line = report.first_line + report.text.count("\n")
    return closing_line + 1


def parse_markdown(text: str, manifest: Path) -> ManifestDocument:
    """Parse a `task.md` that starts with YAML front matter."""
    report, settings, body = split_front_matter(text, manifest)
    preamble, sections = split_sections(body, manifest, first_body_line(report))
    return ManifestDocument("md", report, settings, sections.pop("prompt", preamble), sections)


def split_sections(body: str, path: Path, first_line: int) -> tuple[str, dict[str, str]]:
    """The text before the first reserved heading, and the text under each."""
    preamble, *rest = _SECTION.split(body)
    sections: dict[str, str] = {}
    line = first_line + preamble.count("\n")
    for heading, text in zip(rest[::2], rest[1::2], strict=True):
        kind, colon, name = heading.partition(":")
        key = kind.lower() + colon + name
        if key in sections:
            message = f"`## {key}` appears twice. Join the two, or write `\\## {key}` to keep it as text."
            raise file_error(TaskError, path, message, line)
        sections[key] = trim(_ESCAPED.sub("", text))
        line += text.count("\n")
    return trim(_ESCAPED.sub("", preamble)), sections


def escape_headings(text: str) -> str:
    """Put a backslash before each reserved heading, so that `split_sections` reads it as text."""
    return _ESCAPABLE.sub(r"\\", text)


def trim(text: str) -> str:
    """The text without blank lines around it. The first line keeps its indentation."""
    return _BLANK_LINES.sub("", text, count=1).rstrip() if text[:1].isspace() else text.rstrip()


def drop_canary(instruction: str) -> str:
    """The instruction without its canary: leading comments that mark it for filters of training data."""
    return trim(_CANARY.sub("", trim(instruction), count=1))
