"""An agent described as data: the TOML files of the catalog, and those of users."""

import itertools
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from pytest_benchflow.agents.bundles.recipe import BundleRecipe
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import explain_invalid, parse_toml, read_text

Words = Annotated[
    tuple[str, ...], BeforeValidator(lambda words: shlex.split(words) if isinstance(words, str) else words)
]
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_TYPES: dict[str, Any] = {
    "text": str,
    "count": Annotated[int, Field(gt=0)],
    "boolean": bool,
    "list": list[str],
}


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class LaunchSettings(_Table):
    """A part of how an agent is started. The parts that apply are merged, each over the one before."""

    args: Words = ()
    env: dict[str, str] = {}
    #: In the agent's home. A table is written as JSON or TOML, by its file's suffix.
    files: dict[str, str | dict[str, Any]] = {}
    #: ACP session settings, by their ids.
    session: dict[str, str] = {}

    @field_validator("env")
    @classmethod
    def _named(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not name or "=" in name or "\0" in name:
                raise ValueError(f'{name!r} is not a variable\'s name. Write NAME = "value"')
        return env

    @field_validator("files")
    @classmethod
    def _inside_home(cls, files: dict[str, Any]) -> dict[str, Any]:
        for name, content in files.items():
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{name} is outside the agent's home. Give a relative path")
            if isinstance(content, dict) and not name.endswith((".json", ".toml")):
                raise ValueError(f"{name} is a table, so it must end in .json or .toml. Give text otherwise")
        return files

    def filled(self, values: Mapping[str, Any]) -> "LaunchSettings":
        """With `{name}` replaced. An entry that is only that keeps the value's type, or goes if None."""
        data = _fill(self.model_dump(include=set(LaunchSettings.model_fields)), values)
        data["args"] = [_as_text(word) for word in data["args"]]
        for table in ("env", "session"):
            data[table] = {key: _as_text(value) for key, value in data[table].items()}
        return LaunchSettings.model_construct(**data)

    def __or__(self, other: "LaunchSettings") -> "LaunchSettings":
        return LaunchSettings.model_construct(
            args=(*self.args, *other.args),
            env=self.env | other.env,
            files=_merge(self.files, other.files),
            session=self.session | other.session,
        )


class AgentOption(LaunchSettings):
    """A setting that the agent takes. Its launch part applies when it is given, with `{value}` filled."""

    type: Literal["text", "count", "boolean", "list"] = "text"
    description: str = ""
    choices: tuple[str, ...] = ()
    #: Parts that apply only for one value, such as `when.false`.
    when: dict[str, LaunchSettings] = {}

    def parse(self, value: Any) -> Any:
        """The value in its type. Raises `ValueError`, which says what is wanted."""
        if self.type == "list" and isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        if self.type in ("text", "count") and isinstance(value, int | float):
            value = _as_text(value)
        try:
            value = TypeAdapter(_TYPES[self.type]).validate_python(value)
        except ValidationError:
            raise ValueError(self.wanted) from None
        if self.choices and _as_text(value) not in self.choices:
            raise ValueError(self.wanted)
        return value

    @property
    def wanted(self) -> str:
        kinds = {"count": "a number from 1", "boolean": "true or false", "list": "names with commas between"}
        return ", ".join(self.choices) or kinds.get(self.type, "text")

    def launch(self, value: Any, values: Mapping[str, Any]) -> LaunchSettings:
        values = {**values, "value": value}
        return self.filled(values) | self.when.get(_as_text(value), LaunchSettings()).filled(values)


class SkillPaths(_Table):
    """Where the agent looks for skills: see `skills.deploy`. `path` starts at its home."""

    path: str = "skills"
    hidden: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()


class Definition(LaunchSettings):
    """All that is known of one agent."""

    name: str = Field(min_length=1)
    description: str = ""
    aliases: tuple[str, ...] = ()
    version: str | None = None
    protocol: Literal["acp", "script", "claude", "codex"] = "acp"
    command: Words = Field(min_length=1)
    install: BundleRecipe | None = None
    #: Programs that the image must have.
    needs: tuple[str, ...] = ()
    #: Variables that are passed on from the host, into the sandbox.
    requires_env: tuple[str, ...] = ()

    #: "default" where the agent picks a model by itself, and "optional" where it can work without one.
    model: Literal["required", "default", "optional", "none"] = "optional"
    #: Without one, the agent is told of the proxy through the variables of all the makers' SDKs.
    dialect: Literal["anthropic", "chat", "responses", "gemini"] | None = None
    login: Literal["claude", "codex"] | None = None

    #: The ACP mode in which it asks for no permission.
    mode: str | None = None
    mcp: tuple[Literal["stdio", "streamable-http", "sse", "tools"], ...] = ("stdio", "streamable-http", "sse")
    skills: SkillPaths = SkillPaths()
    effort: AgentOption | None = None
    options: dict[str, AgentOption] = {}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.pins_version and not self.version:
            raise ValueError("[install] uses {version}. Add `version`")
        for word, name in itertools.product(self.command, ("bundle", "python", "node")):
            if f"{{{name}}}" in word and not getattr(self.install, name, self.install):
                raise ValueError(
                    f"the command uses {{{name}}}, which [install] does not provide. Add it there"
                )
        return self

    @property
    def pins_version(self) -> bool:
        return self.install is not None and any(
            "{version}" in name for name in (*self.install.pypi, *self.install.npm)
        )


def define(values: Mapping[str, Any], where: str, folder: Path) -> Definition:
    """Validate a definition whose relative paths start at `folder`."""
    try:
        definition = Definition.model_validate(values)
    except ValidationError as error:
        raise ConfigError(f"{where}: {explain_invalid(error)}") from None
    if (recipe := definition.install) is None:
        return definition

    def anchored(packages: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str((folder / name).resolve()) if name.startswith(".") else name for name in packages)

    files = recipe.files and (folder / recipe.files.expanduser()).resolve()
    recipe = recipe.model_copy(
        update={"pypi": anchored(recipe.pypi), "npm": anchored(recipe.npm), "files": files}
    )
    return definition.model_copy(update={"install": recipe})


def load_definition(path: Path) -> Definition:
    values = parse_toml(read_text(path), path)
    name = path.absolute().parent.name if path.stem == "agent" else path.stem
    return define({"name": name, **values}, str(path), path.parent)


def _fill(value: Any, values: Mapping[str, Any]) -> Any:
    """Placeholders are filled in one pass, so that a user's text is never searched for more."""
    if isinstance(value, dict):
        pairs = ((_fill(key, values), _fill(item, values)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not None}
    if isinstance(value, list | tuple):
        return [item for item in (_fill(item, values) for item in value) if item is not None]
    if not isinstance(value, str):
        return value
    if (whole := _PLACEHOLDER.fullmatch(value)) and whole[1] in values:
        return values[whole[1]]
    return _PLACEHOLDER.sub(lambda name: _as_text(values[name[1]]) if name[1] in values else name[0], value)


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            value = _merge(base[key], value)
        elif isinstance(value, list) and isinstance(base.get(key), list):
            value = [*base[key], *value]
        merged[key] = value
    return merged
