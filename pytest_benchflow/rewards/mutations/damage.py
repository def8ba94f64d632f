"""The edits that should make the oracle's work wrong: to whole files, to hunks, and to their parts."""

import re
import stat
from collections.abc import Iterator, Sequence

from pytest_benchflow.rewards.mutations.code_damage import damage_code
from pytest_benchflow.rewards.mutations.data_damage import damage_data
from pytest_benchflow.rewards.mutations.edits import ChangedFile, Splice, WorkEdit, edit_id, quoted

#: In prose, one word or number more or less is seldom wrong.
_PROSE_SUFFIXES = (".md", ".rst", ".html", ".tex")
#: The heading of a file that a tool wrote. Damage to what it was made from says more.
_GENERATED = re.compile(r"DO NOT EDIT|@generated")
_ASKS_FOR_MODES = re.compile(r"\bpermissions?\b|\bchmod\b|\bexecutable\b", re.I)
_COMMENT_OR_BLANK = re.compile(r"\s*($|#(?!\s*(include|define))|//|/?\*|--\s|import |from \S+ import )")


def undo(subject: str, paths: Sequence[str], summary: str, step: str | None) -> WorkEdit:
    """The edit that puts paths back as the task had them."""
    return WorkEdit(
        id=edit_id("leave-out", step, subject),
        kind="leave-out",
        subject=subject,
        summary=f"{subject}: {summary}",
        undone=list(paths),
        topic="leave-out",
        is_asked_for=True,
    )


def damage_file(file: ChangedFile, instruction: str) -> Iterator[WorkEdit]:
    """Yield the ways to damage one file."""
    summary = "left out" if file.original is None else "left as the task had it"
    yield undo(file.path, [file.path], summary, file.step)
    yield from _damage_mode(file, instruction)
    if not file.text.strip() or _GENERATED.search(file.text[:500]):
        return
    if not file.language and file.original is None:
        yield from _shorten(file)
    if not file.is_text:
        return
    if file.original:
        yield from _undo_parts(file)
    if file.language:
        yield from damage_code(file, instruction)
    elif file.suffix not in _PROSE_SUFFIXES:
        yield from damage_data(file, instruction)


def _whole_file_edit(file: ChangedFile, kind: str, what: str) -> WorkEdit:
    return WorkEdit(
        id=edit_id(kind, file.step, file.path), kind=kind, subject=file.path, summary=f"{file.path}: {what}"
    )


def _shorten(file: ChangedFile) -> Iterator[WorkEdit]:
    """Empty an output, and cut off its second half."""
    half = len(file.text.rstrip()) // 2
    if "\0" not in file.text:
        half = file.text.rfind("\n", 0, half) + 1 or half
    for kind, length, what in (("empty", 0, "emptied"), ("cut", half, "cut to its first half")):
        if length or kind == "empty":
            splices = [Splice(path=file.path, start=length, end=None, text="")]
            yield _whole_file_edit(file, kind, what).model_copy(update={"splices": splices, "topic": kind})


def _damage_mode(file: ChangedFile, instruction: str) -> Iterator[WorkEdit]:
    """Give the usual permissions to a file that has others, where the instruction speaks of that."""
    mode = stat.S_IMODE(file.mode)
    if file.original is None and mode != 0o644 and _ASKS_FOR_MODES.search(instruction):
        is_asked_for = f"{mode:o}" in instruction or (mode & stat.S_IXUSR and "executable" in instruction)
        if is_asked_for:
            edit = _whole_file_edit(file, "mode", f"its permissions changed from {mode:o} to 644")
            yield edit.model_copy(update={"mode": 0o644, "is_asked_for": True})


def _undo_parts(file: ChangedFile) -> Iterator[WorkEdit]:
    """Undo each hunk of a file that has several, and each line of a hunk that replaced line for line."""
    for hunk in file.hunks:
        written = [file.lines[index] for index in hunk.lines]
        if not _differ_in_substance(hunk.before, written):
            continue
        if len(file.hunks) > 1:
            what = f"the change at {quoted(''.join(written or hunk.before))} undone"
            yield file.edit("hunk", file.line_span(hunk.lines), "".join(hunk.before), what)
        if len(written) == len(hunk.before) > 1:
            for index, before in zip(hunk.lines, hunk.before, strict=True):
                if _differ_in_substance([before], [file.lines[index]]):
                    yield file.edit("undo-line", file.line_span(range(index, index + 1)), before)


def _differ_in_substance(before: Sequence[str], after: Sequence[str]) -> bool:
    """Whether two runs of lines differ in more than comments, imports and spaces."""
    old, new = (
        "".join("".join(line for line in lines if not _COMMENT_OR_BLANK.match(line)).split())
        for lines in (before, after)
    )
    return old != new
