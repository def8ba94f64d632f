"""What a Dockerfile takes from its build's context."""

import glob
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_benchflow.core.dockerfile import Instruction

_REMOTE = re.compile(r"\w+://|git@")


def sources_of(step: Instruction) -> Iterator[str]:
    """The paths and patterns that a COPY, an ADD or a bind mount names, as they are written."""
    if step.name in ("COPY", "ADD") and "--from" not in step.flags:
        for word in (step.as_list() or step.value.split())[:-1]:
            if not (word.startswith("<<") or _REMOTE.match(word)):
                yield word.strip("\"'")
    for mount in re.findall(r"--mount=(\S+)", step.flags) if step.name == "RUN" else ():
        options = dict(option.partition("=")[::2] for option in mount.split(","))
        if options.get("type", "bind") == "bind" and "from" not in options:
            yield options.get("source") or options.get("src") or "."


def find_source(context: Path, source: str) -> list[str]:
    """The names in `context` that it may stand for. A variable may be anything in the folder before it."""
    pattern = posixpath.normpath(f"/{source}").lstrip("/")
    if "$" in pattern:
        pattern = posixpath.dirname(pattern.partition("$")[0])
    try:
        # Unlike pathlib's, it takes any pattern, and finds links that lead nowhere.
        return sorted(glob.glob(pattern or ".", root_dir=context, include_hidden=True, recursive=True))  # noqa: PTH207
    except (ValueError, RecursionError):
        return []
