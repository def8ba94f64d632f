"""The tables of a manifest, in the current spelling of `task.toml`. Times are in seconds."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from pytest_benchflow.core.backend import Network, NetworkMode
from pytest_benchflow.tasks.problems import KeyPath
from pytest_benchflow.tasks.values import (
    Command,
    Count,
    Env,
    FolderName,
    Host,
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    RelativePath,
    SandboxPath,
    Service,
    Text,
)


class Table(BaseModel):
    """The base of the models of a manifest's tables.

    Unknown keys are kept in `model_extra`, so that loading can warn of them.
    """

    model_config = ConfigDict(extra="allow", defer_build=True)


def unknown_keys(table: Table, under: KeyPath = ()) -> Iterator[tuple[KeyPath, Table]]:
    """Each key in or below `table` that the model does not have, with the table that holds it."""
    for name in table.__pydantic_extra__ or ():
        yield (*under, name), table
    given = table.__pydantic_fields_set__
    for name, value in table.__dict__.items():
        if name not in given or name == "metadata":
            continue
        # pydantic's own `isinstance` is slow, and this runs for every key of every task.
        if hasattr(value, "__pydantic_extra__"):
            yield from unknown_keys(value, (*under, name))
        elif type(value) in (list, dict):
            items = value.items() if type(value) is dict else enumerate(value)
            for index, item in items:
                if hasattr(item, "__pydantic_extra__"):
                    yield from unknown_keys(item, (*under, name, index))


class Author(Table):
    """An entry of `task.authors`."""

    name: str
    email: str | None = None


class Package(Table):
    """The `[task]` table: the name and description under which the task is published."""

    name: Text | None = None
    version: Text | None = None
    description: str = ""
    keywords: list[Text] = Field(default_factory=list)
    authors: list[Author] = Field(default_factory=list)


class Healthcheck(Table):
    """A command that is repeated until it succeeds, to tell when the sandbox is ready."""

    command: Command
    interval_sec: NonNegative = 5
    timeout_sec: Positive = 30
    start_period_sec: NonNegative = 0
    start_interval_sec: NonNegative = 5
    retries: Count = 3


class McpServer(Table):
    """An MCP server that the task offers to the agent."""

    name: str
    transport: Literal["sse", "streamable-http", "stdio"] = "sse"
    url: str | None = None
    command: str | None = None
    args: list[Text] = Field(default_factory=list)
    headers: dict[str, str] = Field(default_factory=dict)
    env: Env = Field(default_factory=dict)
    cwd: str | None = None
    tools: list[str] | None = None
    include_tags: list[str] | None = None
    exclude_tags: list[str] | None = None

    @field_validator("transport", mode="before")
    @classmethod
    def _accept_http(cls, transport: Any) -> Any:
        return "streamable-http" if transport == "http" else transport

    @model_validator(mode="after")
    def _require_url_or_command(self) -> Self:
        needed = "command" if self.transport == "stdio" else "url"
        if not getattr(self, needed):
            raise ValueError(f"the transport {self.transport} needs `{needed}`. Add it")
        return self


class CollectCommand(Table):
    """A command that runs after the agent, before artifacts are copied."""

    command: Command
    service: Service = "main"
    timeout_sec: Positive = 60
    user: Text | None = None


class SetupCommand(CollectCommand):
    """A command that runs once the sandbox is up, before the agent."""

    timeout_sec: Positive = 600
    cwd: str | None = None
    env: Env = Field(default_factory=dict)
    host_lock: str | None = None
    capture_dir: str | None = None
    capture_dir_b64_env: str | None = None
    capture_dir_b64_env_file_var: str | None = None


class Artifact(Table):
    """A file or folder to copy out of the sandbox. A bare path is short for a table with that `source`."""

    source: SandboxPath
    destination: RelativePath | None = None
    exclude: list[str] = Field(default_factory=list)
    service: Service = "main"

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, entry: Any) -> Any:
        if isinstance(entry, dict) and entry.get("destination") == "":
            return {**entry, "destination": None}
        return {"source": entry} if isinstance(entry, str) else entry

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if self.service != "main" and not self.source.startswith("/"):
            raise ValueError("a sidecar's `source` should be an absolute path")
        if self.destination and self.destination.removeprefix("./").rstrip("/") == "manifest.json":
            raise ValueError("the destination manifest.json is reserved. Choose another")
        return self


class _NetworkSettings(Table):
    """The keys of a network policy, which the environment, the agent and the verifier share."""

    network_mode: NetworkMode | None = None
    allowed_hosts: list[Host] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_allowed_hosts(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError(
                '`allowed_hosts` needs network_mode = "allowlist". Set that, or remove the hosts'
            )
        return self


class _PhaseSettings(_NetworkSettings):
    """The keys that the agent's phase and the verifier's phase share."""

    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    #: A name, or a uid as text. None is the image's user.
    user: Text | None = None

    @property
    def network(self) -> Network | None:
        """The network policy of this phase, or None where the environment's applies."""
        return Network(self.network_mode, tuple(self.allowed_hosts)) if self.network_mode else None


class Environment(_NetworkSettings):
    """A sandbox's image, resources and network: `[environment]` or `[verifier.environment]`.

    A resource that is None has no limit.
    """

    network_mode: NetworkMode = "public"
    blocked_hosts: list[Host] = Field(default_factory=list)
    blocked_urls: list[str] = Field(default_factory=list)
    build_timeout_sec: Positive = 600
    docker_image: str | None = None
    bugswarm_image_tag: str | None = None
    os: Literal["linux", "windows"] = "linux"
    cpus: Positive | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    gpus: Count = 0
    gpu_types: list[str] = Field(default_factory=list)
    tpu: dict[str, Any] | None = None
    env: Env = Field(default_factory=dict)
    workdir: str | None = None
    skills_dir: str | None = None
    healthcheck: Healthcheck | None = None
    mcp_servers: list[McpServer] = Field(default_factory=list)
    setup_commands: list[SetupCommand] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_blocked_hosts(self) -> Self:
        if bool(self.blocked_hosts or self.blocked_urls) != (self.network_mode == "denylist"):
            raise ValueError(
                'network_mode = "denylist" and `blocked_hosts` go together. Give both or neither'
            )
        return self

    @property
    def network(self) -> Network:
        return Network(self.network_mode, tuple(self.allowed_hosts or self.blocked_hosts))


class AgentSettings(_PhaseSettings):
    """The `[agent]` table: the limits under which the agent works."""

    #: The time limit of each prompt, and of the oracle. None is no limit.
    timeout_sec: Positive | None = None
    #: Goes before every prompt: see `Task.prompt_for`.
    prompt_prefix: str | None = None


class Judge(Table):
    """The `[verifier.judge]` table: the model and rubric of a verifier of type `llm-judge`."""

    model: str | None = None
    rubric_path: RelativePath = "tests/rubric.toml"
    input_dir: str = "/app"
    input_type: Literal["deliverables"] = "deliverables"
    context: str = ""


class Memory(Table):
    """The `[verifier.memory]` table, which is recorded and not scored."""

    expected_skills: list[str] | None = None


class VerifierSettings(_PhaseSettings):
    """The `[verifier]` table: how and where the agent's work is graded."""

    type: Literal["test-script", "llm-judge"] = "test-script"
    timeout_sec: Positive = 600
    env: Env = Field(default_factory=dict)
    environment_mode: Literal["shared", "separate"] = "shared"
    #: The separate sandbox's settings. Where it is None, they are those of the task's environment.
    environment: Environment | None = None
    collect: list[CollectCommand] = Field(default_factory=list)
    service: Service = "main"
    reward_range: tuple[Number, Number] | None = None
    pytest_plugins: list[str] = Field(default_factory=list)
    #: The hardening features that the task turns on or off. Those that it does not name are absent.
    hardening: dict[str, bool] = Field(default_factory=dict)
    #: `hardening.protect`: paths or globs that are put back as the image had them.
    protect: list[str] = Field(default_factory=list)
    judge: Judge | None = None
    memory: Memory | None = None

    @model_validator(mode="after")
    def _check_mode_and_range(self) -> Self:
        if self.environment is not None:
            if self.environment_mode == "shared" and "environment_mode" in self.model_fields_set:
                raise ValueError(
                    "a shared verifier has no environment of its own. Remove the mode or the table"
                )
            self.environment_mode = "separate"
        if self.reward_range and not (self.reward_range[0] <= 0 and self.reward_range[1] >= 1):
            raise ValueError("`reward_range` should be [low, high], covering 0 to 1")
        return self


class SolutionSettings(Table):
    """The `[solution]` table: the variables and time limit of `solve.sh`."""

    env: Env = Field(default_factory=dict)
    timeout_sec: Positive | None = None


class StepSettings(Table):
    """One `[[steps]]` table, as the manifest gives it. Rollouts use `ResolvedStep`."""

    name: FolderName
    agent: AgentSettings = Field(default_factory=AgentSettings)
    verifier: VerifierSettings = Field(default_factory=VerifierSettings)
    min_reward: Number | dict[str, Number] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: list[Artifact] = Field(default_factory=list)


class TaskSettings(Table):
    """The top-level keys of a manifest that both layouts share."""

    schema_version: Text | None = None
    source: str | None = None
    task: Package | None = None
    metadata: dict[Text, Any] = Field(default_factory=dict)
    agent: AgentSettings = Field(default_factory=AgentSettings)
    verifier: VerifierSettings = Field(default_factory=VerifierSettings)
    solution: SolutionSettings = Field(default_factory=SolutionSettings)
    environment: Environment = Field(default_factory=Environment)
    artifacts: list[Artifact] = Field(default_factory=list)
    steps: list[StepSettings] = Field(default_factory=list)
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    reward: dict[str, Any] = Field(default_factory=dict)

    @field_validator("steps")
    @classmethod
    def _require_distinct_names(cls, steps: list[StepSettings]) -> list[StepSettings]:
        if len({step.name.casefold() for step in steps}) < len(steps):
            raise ValueError("two steps have the same name, ignoring case. Rename one")
        return steps
