"""The table of model providers: the built-in `providers.toml`, with the user's file laid over it."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import explain_invalid, parse_toml, read_text
from pytest_benchflow.models.dialects.wire import Dialect

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Cloud = Literal["google", "aws", "azure"]

_PLACEHOLDER = re.compile(r"\{([\w|]+)(?:=([^}]*))?\}")


class Rates(BaseModel):
    """A model's prices, in dollars for a million tokens. Cached tokens with no rate cost as other input."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    #: For tokens that are cached for an hour. Without it they cost as other cache writes.
    cache_write_1h: Dollars | None = None


class ModelLimits(BaseModel):
    """How much a model reads and writes in one call, and what it can do. None means unknown."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    #: The most tokens in one call, input and output together.
    context_window: Annotated[int, Field(gt=0, strict=True)] | None = None
    max_output_tokens: Annotated[int, Field(gt=0, strict=True)] | None = None
    reasoning: bool | None = None
    #: Whether it takes pictures.
    images: bool | None = None


class Provider(BaseModel):
    """The settings of one model provider: a table of `providers.toml`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    #: The API's root in each dialect that it speaks. Callers of other dialects are translated to the first.
    urls: dict[Dialect, str] = Field(min_length=1)
    #: The variables that may hold its key, in order of preference.
    keys: list[str] = []
    key_optional: bool = False
    aliases: list[str] = []
    #: Patterns of the names that need no `PROVIDER/` before them.
    models: list[str] = []
    #: Patterns of the names, such as `opus`, that its maker's agent turns into a model's.
    shorthands: list[str] = []
    #: Dialects that serve the models of one pattern, and no others.
    only: dict[Dialect, str] = {}
    #: Patterns of the models that Chat Completions does not serve.
    responses_only: list[str] = []
    #: Patterns of the models that Chat Completions serves, but not with tools while they reason.
    tools_need_responses: list[str] = []
    headers: dict[str, str] = {}
    cloud: Cloud | None = None
    #: Its id in genai-prices.
    priced_as: str | None = None
    prices: dict[str, Rates] = {}
    limits: dict[str, ModelLimits] = {}

    def owns(self, model: str) -> bool:
        """Whether a model's bare name is one of this provider's."""
        return matches_any(model, self.models)

    def needs_responses(self, model: str, *, with_tools: bool) -> bool:
        """Whether Chat Completions refuses a model's calls, which Responses takes."""
        return matches_any(model, self.responses_only + (self.tools_need_responses if with_tools else []))

    def dialects(self, model: str) -> list[Dialect]:
        """The dialects in which it serves a model: those reserved for it, else the unreserved, else all."""
        matching = [dialect for dialect, pattern in self.only.items() if fnmatchcase(model, pattern)]
        reserved = [dialect for dialect in matching if dialect in self.urls]
        unreserved = [dialect for dialect in self.urls if dialect not in self.only]
        return reserved or unreserved or list(self.urls)


def matches_any(model: str, patterns: Iterable[str]) -> bool:
    """Whether a model's name matches one of the shell-style patterns, in any case."""
    return any(fnmatchcase(model.lower(), pattern.lower()) for pattern in patterns)


def load_table(path: Path | None = None) -> dict[str, Provider]:
    """The built-in providers and those in `path`, whose tables override built-in ones key by key."""
    if path is None:
        return _built_in()
    table = dict(_built_in())
    for name, values in _parse(path).items():
        if not isinstance(values, dict):
            raise ConfigError(f"{path}: `{name}` is not a table. Put each provider's keys under [its-name].")
        try:
            inherited = table[name].model_dump() if name in table else {}
            table[name] = Provider.model_validate(inherited | values)
        except ValidationError as error:
            raise ConfigError(f"{path}: [{name}] {explain_invalid(error)}") from None
    return table


def fill_template(template: str, env: Mapping[str, str], provider: str) -> str:
    """`template` with each `{NAME}`, `{NAME|OTHER}` or `{NAME=default}` taken from `env`."""

    def value(match: re.Match[str]) -> str:
        names = match[1].split("|")
        default: str | None = match[2]
        for name in names:
            if found := env.get(name, "").strip():
                return found
        if default is None:
            raise ConfigError(
                f"The provider {provider} needs {' or '.join(names)}. Set it in the environment or in .env."
            )
        return default

    return _PLACEHOLDER.sub(value, template)


@cache
def _built_in() -> dict[str, Provider]:
    tables = _parse(Path(__file__).with_name("providers.toml"))
    return {name: Provider.model_validate(values) for name, values in tables.items()}


def _parse(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, limit=2**20), path)
