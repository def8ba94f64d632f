"""The settings of a rollout.

A field `a_b` is the option `--bench-a-b` and the run file's key `a_b`.
"""

import difflib
import re
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from pytest_benchflow.core.agent_object import AgentSpec, as_agent_spec
from pytest_benchflow.core.benchflow_members import NamesReplacements, alias, refuse_replaced_member
from pytest_benchflow.core.dataclass_view import DataclassView
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import Keys, invalid_values, read_yaml
from pytest_benchflow.core.scenes import Role, Scene

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]
Phase = Literal["build", "setup", "agent", "verifier"]
SkillMode = Literal["with", "without", "self-generated"]

#: BenchFlow's switches for retrying an agent's own faults, which are never retried here.
_AGENT_FAULT_SWITCHES = ("retry_on_pipe", "retry_on_acp", "retry_on_idle_timeout")
#: An agent or rubric that is given as `FILE.toml`, `FILE.json` or `FILE.py:NAME`.
_FILE_REFERENCE = re.compile(r"[^:]+\.(toml|json|py:\w+)")
#: The keys of a run file whose values are text, and the tables all of whose values are.
_TEXT_KEYS = ("name", "job", "job_name", "model", "models", "prompt", "prompts", "extra_instructions", "args")
_TABLES_OF_TEXT = ("env", "agent_env", "sandbox_env", "verifier_env", "sandbox_options", "headers")
#: Keeps the power in `RetryConfig.wait_sec` from overflowing.
_MAX_BACKOFF_EXPONENT = 64

# BenchFlow's spellings of settings, which are accepted so that its scripts and run files port unchanged.
_BENCHFLOW_KEYS = {
    "agent_idle_timeout": "idle_timeout_sec",
    "timeout": "agent_timeout_sec",
    "trial_name": "rollout_name",
}
_BENCHFLOW_SKILL_MODES = {
    "with-skill": "with",
    "no-skill": "without",
    "self-gen": "self-generated",
    "default": None,
}
#: BenchFlow's settings that we refuse, each with what to use in its place.
_BENCHFLOW_ONLY = {
    "sandbox_setup_timeout": "setup_timeout_multiplier",
    "separate_verifier": "the task's verifier.environment_mode",
    "separate_verifier_include": "the task's artifacts",
    "sandbox_locked_paths": "the task's verifier.hardening.protect",
    "skip_agent_install": 'agent="acp:COMMAND"',
    "loop_strategy": "a user",
}
#: The defaults of those, where they are not empty. To give a default asks for nothing.
_BENCHFLOW_DEFAULTS = {"sandbox_setup_timeout": 120, "loop_strategy": "single-shot"}
_NONE_MEANS_DEFAULT = ("agent_env", "pre_agent_hooks", "scenes", "retry")

DEFAULT_MODEL_RETRY_SEC = 10.0
#: The `skills_dir` of BenchFlow 0.3 that stands for each task's own skills.
OWN_SKILLS = "auto"


def _as_list(value: Any) -> Any:
    """Accept a single name or path, or nothing, where a list is expected."""
    if isinstance(value, str | Path):
        return [value]
    return value or []


def _as_named_list(tables: Any) -> Any:
    """Accept a mapping of names to tables in place of a list of tables that each have a `name`."""
    if isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values()):
        return [{"name": name, **table} for name, table in tables.items()]
    return tables


def _our_skill_mode(mode: Any) -> Any:
    return _BENCHFLOW_SKILL_MODES.get(mode, mode) if isinstance(mode, str) else mode


def _as_policy_step(step: Any) -> Any:
    """Make the step 3 and the text `3` the same step, and refuse what can name none."""
    if isinstance(step, Integral) and not isinstance(step, bool):  # Such as NumPy's integers.
        return int(step)
    if step is not None and not (isinstance(step, str) and step.strip() and step.isprintable()):
        raise ValueError("should be a whole number, or a version's name on one line")
    return int(step) if step and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", step) else step


ONE_OR_MANY = BeforeValidator(_as_list)
LISTED_OR_BY_NAME = BeforeValidator(_as_named_list)
ANY_SPELLING_OF_MODE = BeforeValidator(_our_skill_mode)


class Settings(NamesReplacements, BaseModel):
    """The base of the settings classes, which refuse unknown keys and bad values with a `ConfigError`."""

    model_config = ConfigDict(
        extra="forbid", populate_by_name=True, coerce_numbers_to_str=True, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise ConfigError(_explain(error, type(self))) from None

    # Tells pydantic not to call this for nested settings, whose errors then keep their full key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    if not TYPE_CHECKING:  # So that a type checker still finds a mistyped name.

        def __setattr__(self, name, value):
            """Set a field, also to a path as text, an agent's object or BenchFlow's skill mode."""
            field = type(self).model_fields.get(name)
            if not field and not hasattr(type(self), name):
                refuse_replaced_member(type(self), name)
            if field and field.annotation in (Path, Path | None) and isinstance(value, str):
                value = Path(value)
            if name == "agent":
                value = as_agent_spec(value)
            elif name == "agents":
                value = [as_agent_spec(each) for each in _as_list(as_agent_spec(value))]
            super().__setattr__(name, _our_skill_mode(value) if name == "skill_mode" else value)

    @classmethod
    def from_yaml(cls, path: str | Path) -> Self:
        """Load settings from a YAML file. Relative paths in it start at the file's own folder."""
        file = Path(path)
        return cls._from_values_of(file, read_yaml(file, is_text=is_text_setting)).anchored(file.parent)

    @classmethod
    def _from_values_of(cls, file: Path, values: dict[Any, Any]) -> Self:
        try:
            return cls(**{str(key).replace("-", "_"): value for key, value in values.items()})
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None

    def anchored(self, folder: Path) -> Self:
        """Return a copy whose relative paths start at `folder`. Unset fields keep their defaults."""
        given = {name: _anchor_paths(name, getattr(self, name), folder) for name in self.model_fields_set}
        return self.model_copy(update=given)


def _explain(error: ValidationError, settings: type[Settings]) -> str:
    """Return a line for each refused value. That of an unknown key names the nearest known one."""
    lines = []
    for invalid, problem in zip(invalid_values(error), error.errors(), strict=True):
        hint = ""
        if problem["type"] == "extra_forbidden":
            known = RetryConfig.model_fields if invalid.key[0] == "retry" else settings.model_fields
            key = str(invalid.key[-1])[:80]
            near = difflib.get_close_matches(key, known.keys() - {key}, n=1, cutoff=0.75)
            hint = f". Did you mean {near[0]}?" if near else ""
        lines.append(f"{invalid}{hint}")
    return "\n".join(lines)


def is_text_setting(keys: Keys) -> bool:
    """Whether the YAML value at `keys` is text even where it looks like a number, a date or a boolean."""
    *parents, name = (key.replace("-", "_") for key in keys)
    if {"sampling", "extra_body", "agent_options", "source_env_args"}.intersection(parents):
        return False
    if parents and parents[-1] in _TABLES_OF_TEXT:
        return True
    return name.endswith("_version") or name in (*_TEXT_KEYS, "policy_step")


def _anchor_paths(name: str, value: Any, folder: Path) -> Any:
    """Return the value of the field `name`, with each relative path in it made to start at `folder`."""
    if isinstance(value, Path):
        return folder / value.expanduser()
    if isinstance(value, Settings):
        return value.anchored(folder)
    if isinstance(value, list):
        return [_anchor_paths(name, item, folder) for item in value]
    if isinstance(value, Scene | Role):
        if value.skills_dir:
            value = replace(value, skills_dir=folder / Path(value.skills_dir).expanduser())
        if isinstance(value, Scene):
            return replace(value, roles=_anchor_paths("roles", value.roles, folder))
        return replace(value, agent=_anchor_paths("agent", value.agent, folder))
    if name in ("agent", "agents") and value.startswith("script:"):
        return f"script:{folder / Path(value.removeprefix('script:')).expanduser()}"
    if name == "source_env" and value and value.startswith((".", "~")):
        return str(folder / Path(value).expanduser())
    if name in ("agent", "agents", "rubric") and isinstance(value, str) and _FILE_REFERENCE.fullmatch(value):
        return str(folder / Path(value).expanduser())
    return value


class RetryConfig(Settings):
    """The settings for retrying a rollout after a fault that was not the agent's: how often, and how soon."""

    max_retries: int = Field(0, ge=0)
    min_wait_sec: float = Field(1.0, ge=0)
    max_wait_sec: float = Field(30.0, ge=0)
    wait_multiplier: float = Field(2.0, ge=1)
    #: Run the agent again when grading alone cannot be redone.
    rerun_unscored: bool = False
    #: BenchFlow's switches, each of which turns off the retries of one kind of fault.
    retry_on_install: bool = True
    retry_on_infra: bool = True
    retry_on_api_error: bool = True
    retry_on_verifier_infra: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_retries_of_agent_faults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name in _AGENT_FAULT_SWITCHES:
            if values.get(name):
                raise ValueError(
                    f"{name}: an agent that crashes or falls silent is graded, not run again. Remove it"
                )
        return {name: value for name, value in values.items() if name not in _AGENT_FAULT_SWITCHES}

    def wait_sec(self, retry: int) -> float:
        """Return the seconds to wait before retry number `retry`, counted from 0."""
        return min(
            self.max_wait_sec, self.min_wait_sec * self.wait_multiplier ** min(retry, _MAX_BACKOFF_EXPONENT)
        )

    # BenchFlow's names.
    backoff_delay = alias("wait_sec")  # type: ignore[pydantic-field]

    @classmethod
    def from_mapping(cls, values: dict[str, Any] | None) -> Self:
        """The same as `RetryConfig(**values)`, for BenchFlow's scripts."""
        return cls(**(values or {}))


class Conditions(Settings):
    """The settings that can change a rollout's reward, other than its task, agent and model.

    A resumed job must keep them as they were.
    """

    sandbox: str = Field("docker", validation_alias=AliasChoices("sandbox", "environment"))
    threshold: float = Field(1.0, allow_inf_nan=False)

    base_url: str | None = None
    dialect: Literal["anthropic", "chat", "responses", "gemini"] | None = None
    effort: str | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    agent_version: str | None = None
    agent_options: dict[str, Any] = {}
    agent_env: dict[str, str] = {}
    sampling: dict[str, Any] = {}
    extra_body: dict[str, Any] = {}
    #: Ask the model's server for the token ids and logprobs of each of the agent's calls.
    token_ids: bool = False
    #: The training step or version of the model's weights. Advantages are worked out within one.
    policy_step: Annotated[int | str | None, BeforeValidator(_as_policy_step)] = None
    max_cost: Positive | None = None
    max_tokens: Count | None = None
    replay: Path | None = None
    replay_strict: bool = False
    #: Send the calls to the model from the first that differs from the recording.
    replay_live: bool = False

    skills_dir: Path | None = None
    skill_mode: Annotated[SkillMode | None, ANY_SPELLING_OF_MODE] = None
    max_user_rounds: Count = 5

    #: Files of MCP servers for the agent. A server replaces an earlier one of its name, or the task's.
    mcp_config: Annotated[list[Path], ONE_OR_MANY] = []
    #: MCP servers for the agent, each with the keys that a task's has.
    mcp_servers: Annotated[list[dict[str, Any]], LISTED_OR_BY_NAME] = []
    #: Files, and then texts, to put after each of the task's instructions.
    extra_instruction_paths: Annotated[list[Path], ONE_OR_MANY] = []
    extra_instructions: Annotated[list[str], ONE_OR_MANY] = []
    #: Hosts to reach in a task that restricts the network: while the agent works, from the sandbox's start,
    #: and while the verifier runs.
    allow_agent_hosts: Annotated[list[str], ONE_OR_MANY] = []
    allow_environment_hosts: Annotated[list[str], ONE_OR_MANY] = []
    allow_verifier_hosts: Annotated[list[str], ONE_OR_MANY] = []
    #: Further paths to copy out of the sandbox, each alone or with the keys that a task's artifact has.
    artifacts: Annotated[list[str | dict[str, Any]], ONE_OR_MANY] = []
    #: Variables over the task's own: for all that runs in its sandboxes, and for its verifier.
    sandbox_env: dict[str, str] = {}
    verifier_env: dict[str, str] = {}

    timeout_multiplier: Positive | None = None
    build_timeout_multiplier: Positive | None = None
    setup_timeout_multiplier: Positive | None = None
    agent_timeout_multiplier: Positive | None = None
    verifier_timeout_multiplier: Positive | None = None
    #: In place of the task's limit on each prompt.
    agent_timeout_sec: Positive | None = None
    #: In place of the task's limit on each run of its verifier.
    verifier_timeout_sec: Positive | None = None
    idle_timeout_sec: Positive | None = None

    cpus: Positive | None = None
    memory_mb: Count | None = None
    storage_mb: Count | None = None
    gpus: int | None = Field(None, ge=0)
    platform: str | None = None
    build: bool = False
    context_root: Path | None = None
    sandbox_user: str | None = None
    hardening: bool = True
    #: What becomes of a pass that is marked for review: it stands with its mark, or counts as 0.
    suspicious: Literal["mark", "fail"] = "mark"
    judge_model: str | None = None
    #: Decides which mutants are made, and in what order.
    mutant_seed: int = 0

    # BenchFlow's names.
    environment = alias("sandbox")  # type: ignore[pydantic-field]
    reasoning_effort = alias("effort")  # type: ignore[pydantic-field]
    agent_idle_timeout = alias("idle_timeout_sec")  # type: ignore[pydantic-field]
    timeout = alias("agent_timeout_sec")  # type: ignore[pydantic-field]

    @property
    def replays_only(self) -> bool:
        """Whether a recording answers every model call, so that no key or endpoint is needed."""
        return self.replay is not None and not self.replay_live

    def scaled(self, phase: Phase, seconds: float) -> float:
        """Return a time limit multiplied by the phase's own multiplier, or else by the overall one."""
        phase_multiplier: float | None = getattr(self, f"{phase}_timeout_multiplier")
        return seconds * (phase_multiplier or self.timeout_multiplier or 1.0)


class RunSettings(Conditions):
    """The settings that all the rollouts of a job share."""

    jobs_dir: Path = Path("jobs")
    job_name: str | None = Field(None, validation_alias=AliasChoices("job_name", "job"))
    retry: RetryConfig = Field(default_factory=RetryConfig)
    allow: list[str] = []
    sandbox_options: dict[str, str] = {}
    ca_bundle: Path | None = None
    image_cache: Path | None = None
    #: How much disk the images that a job pulls or builds may take. Those of finished tasks are removed.
    image_budget_gb: Positive | None = None
    #: Keep what verifiers download with apt, pip and uv, for later gradings.
    verifier_cache: bool = False
    keep: bool = False
    save_workspace: bool = False
    #: How much of the agent's changes is saved for a regrade, before compression. 0 saves none.
    save_limit_mb: int = Field(1024, ge=0)
    record: Path | None = None
    #: Answer the calls that a cut-off attempt paid for from its log, in place of starting afresh.
    continue_rollouts: bool = Field(True, validation_alias=AliasChoices("continue_rollouts", "continue"))
    #: Store the log of model calls in its compact form.
    compact_calls: bool = False
    agent_spans: bool = False
    providers: Path | None = None
    api_key_env: str | None = None
    #: The default holds only until the endpoint has answered in the job, and any other value throughout.
    model_retry_sec: float = Field(DEFAULT_MODEL_RETRY_SEC, ge=0)
    #: The default is as long as Claude Code and Codex wait by themselves.
    model_stall_sec: Positive = 300.0
    max_inflight: Count | None = None
    job_max_cost: Positive | None = None
    job_max_tokens: Count | None = None

    #: A `BaseUser` that answers the agent between rounds.
    user: Any = None
    #: Show the user the task's solution. The agent never sees it.
    oracle_access: bool = False
    #: A `Rubric` or `RewardFunc` that scores in place of the task's verifier; or as text, a judge's
    #: rubric file, `MODULE:NAME`, `FILE.py:NAME` or an entry point's name.
    rubric: Any = None
    #: Called with the sandbox before the agent starts; each may be sync or async.
    pre_agent_hooks: list[Callable[..., Any]] = []

    @property
    def max_retries(self) -> int:
        """BenchFlow's name for `retry.max_retries`."""
        return self.retry.max_retries

    @max_retries.setter
    def max_retries(self, count: int) -> None:
        self.retry = self.retry.model_copy(update={"max_retries": count})

    @model_validator(mode="before")
    @classmethod
    def _accept_benchflow_spellings(cls, values: Any) -> Any:
        """Translate BenchFlow's spellings into ours. A key given in both stays, so that it is refused."""
        if not isinstance(values, dict):
            return values
        values = {
            key: value for key, value in values.items() if value is not None or key not in _NONE_MEANS_DEFAULT
        }
        for theirs, instead in _BENCHFLOW_ONLY.items():
            value = values.pop(theirs, None)
            if value and value != _BENCHFLOW_DEFAULTS.get(theirs):
                raise ValueError(f"{theirs}: is BenchFlow's alone. Use {instead} instead")
        for theirs, ours in _BENCHFLOW_KEYS.items():
            if theirs in values and ours not in values:
                values[ours] = values.pop(theirs) or None
        if isinstance(values.get("prompts"), str):
            values["prompts"] = [values["prompts"]]
        if "max_retries" in values and "retry" not in values:
            values["retry"] = {"max_retries": values.pop("max_retries")}
        return values


class RolloutConfig(RunSettings, DataclassView):
    """The settings of one rollout: a task, run once by one agent or by the roles of `scenes`."""

    task_path: Path
    #: An agent's name, or its class, object or function.
    agent: AgentSpec = "oracle"
    model: str | None = None
    #: Prompts for `agent`, in one conversation. None stands for the task's instruction.
    prompts: list[str | None] | None = None
    scenes: list[Scene] = []
    trial: Count = 1
    #: The name that stands for this agent, model and settings in results.
    variant: str | None = None
    #: `name@version` of the dataset that the task came from.
    dataset: str | None = None
    #: The rollout's folder inside the job's. A new one is named when this is None.
    rollout_name: str | None = None

    # BenchFlow's names.
    trial_name = alias("rollout_name")  # type: ignore[pydantic-field]

    @classmethod
    def from_legacy(cls, *, agent: AgentSpec = "claude-agent-acp", **values: Any) -> Self:
        """The same as `RolloutConfig(...)`, but with BenchFlow's default agent."""
        return cls(agent=agent, **values)

    @property
    def effective_scenes(self) -> list[Scene]:
        """`scenes`, or else the one scene that `agent` plays. A task's own scenes are not read."""
        return self.scenes or [
            Scene.single(
                agent=self.agent, model=self.model, reasoning_effort=self.effort, prompts=self.prompts
            )
        ]

    @property
    def primary_agent(self) -> str:
        return self._first_role.agent

    @property
    def primary_model(self) -> str | None:
        return self._first_role.model

    @property
    def primary_reasoning_effort(self) -> str | None:
        return self._first_role.reasoning_effort

    @property
    def _first_role(self) -> Role:
        roles = (role for scene in self.effective_scenes for role in scene.roles)
        return next(roles, Role("agent", self.agent, self.model, self.effort))
