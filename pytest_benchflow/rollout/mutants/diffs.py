"""The diff from the oracle's work to a mutant, short enough to be read."""

import difflib
from collections.abc import Iterator
from os.path import commonprefix

from pytest_benchflow.rewards.mutations.edits import MAX_TEXT_CHARS, WorkEdit, as_text, lines_of
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rollout.mutants.recording import RecordedStep

_MAX_LINES = 20
_MAX_LINE_CHARS = 160


def diff_of(edit: WorkEdit, recorded: RecordedStep) -> str:
    """The start of a unified diff. It leaves out binary and very long files. This blocks."""
    lines = []
    for path, before, after in _texts(edit, recorded):
        # Long lines are shown from a little before the first difference.
        same = commonprefix([before, after])  # noqa: RUF071 - these are texts, not paths
        column = len(same) - same.rfind("\n")
        skipped = column - _MAX_LINE_CHARS // 2 if column > _MAX_LINE_CHARS - 20 else 0
        diff = difflib.unified_diff(lines_of(before), lines_of(after), f"oracle{path}", f"mutant{path}", n=2)
        lines += [_shown(line, skipped) for line in diff]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"[{len(lines) - _MAX_LINES:,} more lines]"]
    return "\n".join(lines)


def _texts(edit: WorkEdit, recorded: RecordedStep) -> Iterator[tuple[str, str, str]]:
    """Each text file that the edit changes, with the oracle's text and the mutant's."""
    work = recorded.work.reopen()
    for splice in edit.splices:
        if (before := _text(work, splice.path)) is not None:
            yield splice.path, before, splice.applied_to(before)
    if len(edit.undone) == 1:
        [path] = edit.undone
        before, after = _text(work, path), _text(recorded.originals.reopen(), path)
        if before is not None and after is not None:
            yield path, before, after


def _text(copies: FileCopies, path: str) -> str | None:
    """A file's text, which is empty where there is no such file, and None for a binary or long one."""
    if path in copies.records and copies.records[path][0].size > MAX_TEXT_CHARS:
        return None
    data = copies.content(path) or b""
    return None if b"\0" in data else as_text(data)


def _shown(line: str, skipped: int) -> str:
    text = line.rstrip("\r\n")
    if skipped and len(text) > _MAX_LINE_CHARS:
        text = f"{text[0]}...{text[skipped:]}"
    if len(text) > _MAX_LINE_CHARS:
        text = f"{text[:_MAX_LINE_CHARS]}..."
    return text if line.endswith("\n") else f"{text}\n\\ No newline at end of file"
