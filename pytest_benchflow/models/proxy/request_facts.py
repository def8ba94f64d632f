"""Reading `request_facts.toml`, which says what endpoints refuse in a request and how they say so."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pytest_benchflow.models.dialects.wire import DIALECTS, Dialect


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class KnownNeed(_Table):
    """Providers that are known to need a repair, for the models whose names match `models`."""

    providers: tuple[str, ...]
    models: str = ""


class RepairFact(_Table):
    """A repair, and who needs it: those in `known`, and any endpoint whose error matches one of `errors`."""

    repair: str
    #: The fields to drop, or a field's old name and its new one.
    fields: tuple[str, ...] = ()
    #: What the proxy does, to follow the words "the proxy" in the result's notes.
    note: str = ""
    dialects: tuple[Dialect, ...] = DIALECTS
    known: tuple[KnownNeed, ...] = ()
    errors: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()
    sources: tuple[str, ...]

    def is_known_for(self, provider: str, model: str) -> bool:
        """Whether a provider's model needs the repair, before any error has said so."""
        return any(provider in need.providers and re.search(need.models, model, re.I) for need in self.known)

    def is_asked_by(self, error: str) -> bool:
        """Whether an error's message calls for the repair."""
        return any(re.search(pattern, error, re.I) for pattern in self.errors)


class FieldWording(_Table):
    """How errors say that a field is unknown, or is refused."""

    unknown: tuple[str, ...]
    refused: tuple[str, ...]
    other_names: dict[str, str]
    examples: dict[str, tuple[str, ...]]
    sources: tuple[str, ...]

    def unknown_paths(self, error: str) -> list[list[str]]:
        """The fields that an error calls unknown, each as the names that lead to it."""
        matches = [match for pattern in self.unknown for match in re.finditer(pattern, error, re.I)]
        paths = [re.findall(r"[A-Za-z_]\w*", match["path"]) for match in matches]
        return [path[1:] if path[0] == "body" else path for path in paths if path and path != ["body"]]

    def named_in(self, error: str, fields: Iterable[str], *, as_refused: bool) -> list[str]:
        """Those of `fields` that an error names, in its order. With `as_refused`, only those it refuses."""
        positions = {}
        for field in fields:
            spellings = ["[_. ]?".join(re.split("_|(?=[A-Z])", field)), self.other_names.get(field)]
            name = rf"\b(?:{'|'.join(filter(None, spellings))})\b"
            refusals = (re.search(pattern.replace("FIELD", name), error, re.I) for pattern in self.refused)
            if (match := re.search(name, error, re.I)) and (not as_refused or any(refusals)):
                positions[field] = match.start()
        return sorted(positions, key=positions.__getitem__)


class OutputLimitWording(_Table):
    """How errors speak of the limit on a reply's length. The lists' patterns capture a number of tokens."""

    mentions: str
    too_large: str
    most: tuple[str, ...]
    window: tuple[str, ...]
    prompt: tuple[str, ...]
    total: tuple[str, ...]
    sources: tuple[str, ...]


class BetaFlags(_Table):
    """The flags of Anthropic's `anthropic-beta` header that each cloud takes."""

    errors: str
    renamed: dict[str, str]
    taken: dict[str, tuple[str, ...]]
    sources: tuple[str, ...]

    def taken_by(self, cloud: str, flags: list[str]) -> list[str]:
        """Those of `flags` that a cloud takes, under its names for them."""
        renamed = dict.fromkeys(self.renamed.get(flag, flag) for flag in flags)
        return [flag for flag in renamed if re.sub(r"-\d{4}-\d\d-\d\d$", "", flag) in self.taken[cloud]]


class RequestFacts(_Table):
    """The whole file."""

    repairs: tuple[RepairFact, ...]
    fields: FieldWording
    output_limit: OutputLimitWording
    beta_flags: BetaFlags


@cache
def request_facts() -> RequestFacts:
    """The facts, which are read once."""
    return RequestFacts.model_validate(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")))
