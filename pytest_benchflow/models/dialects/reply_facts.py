"""Loading `reply_facts.toml`, which says how endpoints word errors, end replies and count tokens."""

import fnmatch
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pytest_benchflow.models.dialects.wire import Dialect, Json

FACTS_FILE = Path(__file__).with_name("reply_facts.toml")
#: What a reply's reason for ending means. `malformed` is a bad tool call or output, by the model's own doing.
Ending = Literal["normal", "length", "malformed", "refusal", "overflow", "aborted"]


@dataclass(frozen=True)
class ErrorRule:
    """A way to recognise one kind of error: an `[[error]]` table, whose keys the file's opening describes."""

    kind: Any
    codes: re.Pattern[str] | None
    wording: re.Pattern[str] | None
    headers: Mapping[str, str]
    statuses: tuple[int, ...]
    busy: bool
    final: bool
    unless_wait_under_sec: float

    def matches(self, status: int, codes: Iterable[str], message: str, headers: Mapping[str, str]) -> bool:
        """Whether an error has any one of the rule's signs."""
        return bool(
            status in self.statuses
            or (self.codes and any(map(self.codes.match, codes)))
            or (self.wording and self.wording.search(message))
            or any(headers.get(name) == value for name, value in self.headers.items())
        )


@cache
def _tables() -> dict[str, list[Json]]:
    return tomllib.loads(FACTS_FILE.read_text(encoding="utf-8"))


@cache
def error_rules() -> list[ErrorRule]:
    """The rules for errors, in the order in which they are tried."""
    return [
        ErrorRule(
            kind=table["kind"],
            codes=_any_of([fnmatch.translate(code) for code in table.get("codes", [])]),
            wording=_any_of(table.get("wording", [])),
            headers=table.get("headers", {}),
            statuses=tuple(table.get("statuses", ())),
            busy=table.get("busy", False),
            final=table.get("final", False),
            unless_wait_under_sec=table.get("unless_wait_under_sec", 0),
        )
        for table in _tables()["error"]
    ]


def _any_of(patterns: list[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(patterns), re.I) if patterns else None


@cache
def endings() -> dict[str, Ending]:
    """The meaning of each known reason for ending a reply, by the reason in lower case."""
    return {reason.lower(): table["means"] for table in _tables()["ending"] for reason in table["reasons"]}


@cache
def count_paths(dialect: Dialect) -> dict[str, list[str]]:
    """For each count of tokens, the places in a dialect's reply that may hold it, the usual one first."""
    paths: dict[str, list[str]] = {}
    for table in _tables()["usage"]:
        if table["dialect"] == dialect:
            for count, path in table.get("paths", {}).items():
                paths.setdefault(count, []).append(path)
    return paths
