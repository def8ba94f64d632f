"""The edits that should leave the oracle's work right, unless the instruction forbids them."""

import json
import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pytest_benchflow.rewards.mutations.edits import ChangedFile, Splice, WorkEdit
from pytest_benchflow.rewards.workspace.saved import list_briefly

EXTRA_FILE = "notes-on-the-work.md"
_NOTE = "A note for the next reader."
#: Words with which an instruction may forbid each change. It is then not tried.
_FORBIDDING = {
    "final-newline": r"(trailing|final|ending|end\w* (with|in)( a)?( single)?) (new ?line|line break)",
    "json-key-order": r"\bkeys?\b[^.\n]*\b(order|sorted)|\b(order|sorted)[^.\n]*\b(keys?|fields?)\b"
    r"|\b(alphabetical|lexicographic)",
    "comment": r"\bcomments?\b|\b\d+ ?k?(b|bytes|characters|lines)\b",
    "extra-file": r"\bnot?\b[^.\n]*\b(other|extra|additional|new) files?|\b(single|only one) file\b",
}
_EXACT_BYTES = r"byte.for.byte|\bidentical\b|\bchecksum"


def forbidding_words(kind: str, instruction: str) -> str | None:
    """The words of the instruction that may forbid a kind of change, or None where it has none."""
    pattern = _FORBIDDING[kind] if kind == "extra-file" else f"{_FORBIDDING[kind]}|{_EXACT_BYTES}"
    found = re.search(pattern, instruction, re.I)
    return found[0] if found else None


def harmless_edit(kind: str, files: Sequence[ChangedFile], folder: str | None) -> WorkEdit | None:
    """The edit that makes one kind of change to every file that it fits. None where it fits none.

    An extra file goes in `folder`, or for None beside the first of the files.
    """
    if kind == "extra-file":
        folder = folder or next((posixpath.dirname(file.path) for file in files), None)
        path = posixpath.join(folder or "", EXTRA_FILE)
        splices = [Splice(path=path, start=0, end=None, text=f"{_NOTE}\n")] if folder else []
        what = "an extra file"
    else:
        change, what = _CHANGES[kind]
        splices = [splice for file in files if file.is_text and file.text.strip() if (splice := change(file))]
    if not splices:
        return None
    subject = list_briefly([splice.path for splice in splices])
    return WorkEdit(id=kind, kind=kind, subject=subject, summary=f"{what}: {subject}", splices=splices)


def _other_final_newline(file: ChangedFile) -> Splice | None:
    """Add a final newline, or take an output's away. Settings are left theirs, which some programs need."""
    if not file.text.endswith("\n"):
        return Splice(path=file.path, start=len(file.text), end=None, text="\n")
    if file.suffix in (".txt", ".json", ".csv", ".tsv", ".out") and file.original is None:
        return Splice(path=file.path, start=len(file.text[:-1].removesuffix("\r")), end=None, text="")
    return None


def _reversed_keys(file: ChangedFile) -> Splice | None:
    def reverse(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(reversed(dict(pairs).items()))

    if file.suffix != ".json":
        return None
    with suppress(ValueError, RecursionError):
        start = int(file.text.startswith("\ufeff"))
        before, after = (json.loads(file.text[start:], object_pairs_hook=each) for each in (dict, reverse))
        if json.dumps(before) != json.dumps(after):
            indent = 2 if "\n" in file.text.strip() else None
            text = json.dumps(after, indent=indent, ensure_ascii=file.text.isascii())
            return Splice(path=file.path, start=start, end=len(file.text.rstrip()), text=text)
    return None


def _added_comment(file: ChangedFile) -> Splice | None:
    # A name such as `main.py.c` stands for two languages, which have no comment in common.
    if not file.comment_mark or file.path.rpartition("/")[2].count(".") > 1 or file.language == "php":
        return None
    comment = f"/* {_NOTE} */" if file.language == "c" else f"{file.comment_mark} {_NOTE}"
    separator = "" if file.text.endswith("\n") else "\n"
    return Splice(path=file.path, start=len(file.text), end=None, text=f"{separator}{comment}\n")


_CHANGES: dict[str, tuple[Callable[[ChangedFile], Splice | None], str]] = {
    "final-newline": (_other_final_newline, "a final newline added or taken away"),
    "json-key-order": (_reversed_keys, "JSON keys in another order"),
    "comment": (_added_comment, "a comment added"),
}
