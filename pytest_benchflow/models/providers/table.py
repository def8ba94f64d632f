"""The table of providers: ours, and the user's over it."""

import re
from collections.abc import Mapping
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
    """Dollars for a million tokens. Cached tokens cost as other input unless they have a rate."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class Provider(BaseModel):
    """One table of `providers.toml`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    #: The API's root in each dialect that it speaks. Callers of other dialects are translated to the first.
    urls: dict[Dialect, str] = Field(min_length=1)
    keys: list[str] = []
    key_optional: bool = False
    aliases: list[str] = []
    #: Patterns of the names that need no `PROVIDER/` before them.
    models: list[str] = []
    #: Dialects that serve the models of one pattern, and no others.
    only: dict[Dialect, str] = {}
    headers: dict[str, str] = {}
    cloud: Cloud | None = None
    priced_as: str | None = None
    prices: dict[str, Rates] = {}

    def owns(self, model: str) -> bool:
        return any(fnmatchcase(model.lower(), pattern.lower()) for pattern in self.models)

    def dialects(self, model: str) -> list[Dialect]:
        bound = [dialect for dialect, pattern in self.only.items() if fnmatchcase(model, pattern)]
        free = [dialect for dialect in self.urls if dialect not in self.only]
        return [dialect for dialect in bound if dialect in self.urls] or free or list(self.urls)


def load_table(path: Path | None = None) -> dict[str, Provider]:
    """Our providers, with the file's added. A table of the same name changes only the keys that it gives."""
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


def fill(template: str, env: Mapping[str, str], provider: str) -> str:
    """`template` with each `{NAME}`, `{NAME|OTHER}` or `{NAME=default}` taken from `env`."""

    def value(match: re.Match[str]) -> str:
        names = match[1].split("|")
        found = next((env[name].strip() for name in names if env.get(name, "").strip()), match[2])
        if found is None:
            raise ConfigError(
                f"The provider {provider} needs {' or '.join(names)}. Set it in the environment or in .env."
            )
        return found

    return _PLACEHOLDER.sub(value, template)


@cache
def _built_in() -> dict[str, Provider]:
    tables = _parse(Path(__file__).with_name("providers.toml"))
    return {name: Provider.model_validate(values) for name, values in tables.items()}


def _parse(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, limit=2**20), path)
