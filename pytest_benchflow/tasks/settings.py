"""The tables of a manifest, in the current spelling of `task.toml`. Times are in seconds."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from pytest_benchflow.core.backend import Network, NetworkMode
from pytest_benchflow.tasks.findings import Key
from pytest_benchflow.tasks.values import (
    Command,
    Count,
    Env,
    FolderName,
    Host,
    Number,
    Pause,
    Positive,
    RelativePath,
    SandboxPath,
    Service,
    Size,
    Text,
)


class Table(BaseModel):
    """Unknown keys are kept in `model_extra`, so that loading can warn of them."""

    model_config = ConfigDict(extra="allow", defer_build=True)


def unknown_keys(table: Table, under: Key = ()) -> Iterator[tuple[Key, Table]]:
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
            for index, item in value.items() if type(value) is dict else enumerate(value):
                if hasattr(item, "__pydantic_extra__"):
                    yield from unknown_keys(item, (*under, name, index))


class Author(Table):
    name: str
    email: str | None = None


class Package(Table):
    """The `[task]` table."""

    name: Text | None = None
    version: Text | None = None
    description: str = ""
    keywords: list[Text] = Field(default_factory=list)
    authors: list[Author] = Field(default_factory=list)


class Healthcheck(Table):
    command: Command
    interval_sec: Pause = 5
    timeout_sec: Positive = 30
    start_period_sec: Pause = 0
    start_interval_sec: Pause = 5
    retries: Count = 3


class McpServer(Table):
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
    def _alias(cls, transport: Any) -> Any:
        return "streamable-http" if transport == "http" else transport

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        needed = "command" if self.transport == "stdio" else "url"
        if not getattr(self, needed):
            raise ValueError(f"the transport {self.transport} needs `{needed}`. Add it")
        return self


class CollectCommand(Table):
    """Runs after the agent, before artifacts are copied."""

    command: Command
    service: Service = "main"
    timeout_sec: Positive = 60
    user: Text | None = None


class SetupCommand(CollectCommand):
    """Runs once the sandbox is up, before the agent."""

    timeout_sec: Positive = 600
    cwd: str | None = None
    env: Env = Field(default_factory=dict)
    host_lock: str | None = None
    capture_dir: str | None = None
    capture_dir_b64_env: str | None = None
    capture_dir_b64_env_file_var: str | None = None


class Artifact(Table):
    source: SandboxPath
    destination: RelativePath | None = None
    exclude: list[str] = Field(default_factory=list)
    service: Service = "main"

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, entry: Any) -> Any:
        if isinstance(entry, dict) and entry.get("destination") == "":
            return {**entry, "destination": None}
        return {"source": entry} if isinstance(entry, str) else entry

    @model_validator(mode="after")
    def _placeable(self) -> Self:
        if self.service != "main" and not self.source.startswith("/"):
            raise ValueError("a sidecar's `source` should be an absolute path")
        if self.destination and self.destination.removeprefix("./").rstrip("/") == "manifest.json":
            raise ValueError("the destination manifest.json is reserved. Choose another")
        return self


class _Networked(Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: list[Host] = Field(default_factory=list)

    @model_validator(mode="after")
    def _hosts_fit_mode(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError(
                '`allowed_hosts` needs network_mode = "allowlist". Set that, or remove the hosts'
            )
        return self


class _Phase(_Networked):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    #: A name, or a uid as text. None is the image's user.
    user: Text | None = None

    @property
    def network(self) -> Network | None:
        """The policy for this phase, or None where its environment's holds."""
        return Network(self.network_mode, tuple(self.allowed_hosts)) if self.network_mode else None


class Environment(_Networked):
    """`[environment]` or `[verifier.environment]`. A resource that is None has no limit."""

    network_mode: NetworkMode = "public"
    blocked_hosts: list[Host] = Field(default_factory=list)
    blocked_urls: list[str] = Field(default_factory=list)
    build_timeout_sec: Positive = 600
    docker_image: str | None = None
    bugswarm_image_tag: str | None = None
    os: Literal["linux", "windows"] = "linux"
    cpus: Positive | None = None
    memory_mb: Size | None = None
    storage_mb: Size | None = None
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
    def _blocks_fit_mode(self) -> Self:
        if bool(self.blocked_hosts or self.blocked_urls) != (self.network_mode == "denylist"):
            raise ValueError(
                'network_mode = "denylist" and `blocked_hosts` go together. Give both or neither'
            )
        return self

    @property
    def network(self) -> Network:
        return Network(self.network_mode, tuple(self.allowed_hosts or self.blocked_hosts))


class AgentSettings(_Phase):
    #: Bounds each prompt, and the oracle. None is no limit.
    timeout_sec: Positive | None = None
    #: Goes before every prompt: see `Task.prompt_for`.
    prompt_prefix: str | None = None


class Judge(Table):
    model: str | None = None
    rubric_path: RelativePath = "tests/rubric.toml"
    input_dir: str = "/app"
    input_type: Literal["deliverables"] = "deliverables"
    context: str = ""


class Memory(Table):
    expected_skills: list[str] | None = None


class VerifierSettings(_Phase):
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
    #: Only the features that the task names.
    hardening: dict[str, bool] = Field(default_factory=dict)
    #: `hardening.protect`: paths or globs that are put back as the image had them.
    protect: list[str] = Field(default_factory=list)
    judge: Judge | None = None
    memory: Memory | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
    env: Env = Field(default_factory=dict)
    timeout_sec: Positive | None = None


class StepSettings(Table):
    """A step as the manifest gives it. Rollouts use `Stage`."""

    name: FolderName
    agent: AgentSettings = Field(default_factory=AgentSettings)
    verifier: VerifierSettings = Field(default_factory=VerifierSettings)
    min_reward: Number | dict[str, Number] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: list[Artifact] = Field(default_factory=list)


class TaskSettings(Table):
    """The keys that both layouts share."""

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
    def _distinct(cls, steps: list[StepSettings]) -> list[StepSettings]:
        if len({step.name.casefold() for step in steps}) < len(steps):
            raise ValueError("two steps have the same name, ignoring case. Rename one")
        return steps
