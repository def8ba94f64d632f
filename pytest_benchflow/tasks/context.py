"""Finding the files that a Dockerfile takes from its build's context."""

import glob
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_benchflow.core.dockerfile import Instruction

_REMOTE = re.compile(r"\w+://|git@")


def sources_of(instruction: Instruction) -> Iterator[str]:
    """The paths and patterns that a COPY, an ADD or a bind mount names, as they are written."""
    if instruction.name in ("COPY", "ADD") and "--from" not in instruction.flags:
        for word in instruction.words()[:-1]:
            if not (word.startswith("<<") or _REMOTE.match(word)):
                yield word.strip("\"'")
    for mount in re.findall(r"--mount=(\S+)", instruction.flags) if instruction.name == "RUN" else ():
        options = dict(option.partition("=")[::2] for option in mount.split(","))
        if options.get("type", "bind") == "bind" and "from" not in options:
            yield options.get("source") or options.get("src") or "."


def find_source(context: Path, source: str) -> list[str]:
    """The paths in `context` that a source from `sources_of` may stand for.

    A source with a variable in it stands for the whole folder before the variable, whose value is not known.
    """
    pattern = posixpath.normpath(f"/{source}").lstrip("/")
    if "$" in pattern:
        pattern = posixpath.dirname(pattern.partition("$")[0])
    try:
        # Unlike `Path.glob`, this takes any pattern, and finds links that lead nowhere.
        return sorted(glob.glob(pattern or ".", root_dir=context, include_hidden=True, recursive=True))  # noqa: PTH207
    except (ValueError, RecursionError):
        return []
