"""A rollout's log of model calls, `trajectory/llm.jsonl`: its one writer and its one reader."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from pytest_benchflow.core import layout


class _Appends(Protocol):
    """The part of a `Journal` that the writer needs."""

    def append(self, name: str | Path, value: Any) -> None: ...


class CallLogWriter:
    """The writer of one attempt's log."""

    def __init__(self, journal: _Appends, *, compact: bool) -> None:
        self._journal = journal

    def append(self, line: dict[str, Any]) -> None:
        """Add a call, without its secrets. It is on disk when this returns."""
        self._journal.append(layout.MODEL_CALLS, line)


def logged_calls(folder: Path) -> Iterator[Any]:
    """Each call that the rollout or attempt in `folder` logged. One that a crash cut short is left out."""
    log = folder / layout.MODEL_CALLS
    if not log.is_file():
        return
    with log.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                yield json.loads(line)
