"""A Harbor trial as a result."""

from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from pydantic import Field

from pytest_benchflow.core.config import Conditions
from pytest_benchflow.core.result import Fault, RoleRecord, StepRecord, Usage
from pytest_benchflow.jobs.importers.record import Lenient, PeerResult, usable, verdict
from pytest_benchflow.jobs.statistics import total_usage

#: Harbor's exceptions that an agent brings on itself, with our kinds. After any other, no reward counts.
AGENT_FAULTS = {
    "AgentTimeoutError": "agent-timeout",
    "NonZeroAgentExitCodeError": "agent-crash",
    "ContextWindowExceededError": "agent-overflow",
    "ContextLengthExceededError": "agent-overflow",
    "OutputTokenExceededError": "agent-cap",
    "OutputLengthExceededError": "agent-cap",
    "AgentSafetyRefusalError": "agent-refusal",
    "ContentPolicyViolationError": "agent-refusal",
}
VERIFIER_FAULTS = {
    "RewardFileNotFoundError",
    "RewardFileEmptyError",
    "VerifierOutputParseError",
    "VerifierTimeoutError",
    "AddTestsDirError",
    "DownloadVerifierDirError",
}
#: Where each of our conditions is in a trial's config.
SETTINGS = {
    "timeout_multiplier": ("timeout_multiplier",),
    "agent_timeout_multiplier": ("agent_timeout_multiplier",),
    "verifier_timeout_multiplier": ("verifier_timeout_multiplier",),
    "setup_timeout_multiplier": ("agent_setup_timeout_multiplier",),
    "build_timeout_multiplier": ("environment_build_timeout_multiplier",),
    "base_url": ("agent", "base_url"),
    "agent_options": ("agent", "kwargs"),
    "agent_timeout_sec": ("agent", "override_timeout_sec"),
    "verifier_timeout_sec": ("verifier", "override_timeout_sec"),
    "build": ("environment", "force_build"),
    "cpus": ("environment", "override_cpus"),
    "memory_mb": ("environment", "override_memory_mb"),
    "storage_mb": ("environment", "override_storage_mb"),
    "gpus": ("environment", "override_gpus"),
}
PHASES = {
    "environment_setup": "build",
    "agent_setup": "agent-setup",
    "agent_execution": "agent",
    "verifier": "verifier",
}
#: The key under which an export keeps our own result, for which Harbor's fields are too few.
OURS = "pytest_benchflow"


class _TimeSpan(Lenient):
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def seconds(self) -> float:
        return (
            self.finished_at.timestamp() - self.started_at.timestamp()
            if self.started_at and self.finished_at
            else 0.0
        )


class _Exception(Lenient):
    exception_type: str
    exception_message: str = ""
    policy: dict[str, Any] = {}

    @property
    def graded(self) -> bool:
        return self.exception_type in AGENT_FAULTS and self.policy.get("has_valid_reward") is not False


class _HarborTokens(Lenient):
    n_input_tokens: int | None = None
    n_cache_tokens: int | None = None
    n_output_tokens: int | None = None
    cost_usd: float | None = None

    def usage(self) -> Usage | None:
        if self == _HarborTokens():
            return None
        return Usage(
            input_tokens=self.n_input_tokens or 0,
            cache_read_tokens=self.n_cache_tokens or 0,
            output_tokens=self.n_output_tokens or 0,
            cost_usd=self.cost_usd,
        )


class _Verified(Lenient):
    rewards: dict[str, Any] | None = None


class _Step(Lenient):
    step_name: str = ""
    agent_result: _HarborTokens | None = None
    verifier_result: _Verified | None = None
    exception_info: _Exception | None = None
    environment_setup: _TimeSpan | None = None
    agent_setup: _TimeSpan | None = None
    agent_execution: _TimeSpan | None = None
    verifier: _TimeSpan | None = None

    @property
    def rewards(self) -> dict[str, Any] | None:
        return self.verifier_result.rewards if self.verifier_result else None


class _Model(Lenient):
    name: str
    provider: str | None = None


class _Agent(Lenient):
    name: str
    version: str | None = None
    model_info: _Model | None = None


class _Trial(_Step, _TimeSpan):
    task_name: str
    task_checksum: str | None = None
    source: str | None = None
    config: dict[str, Any] = {}
    agent_info: _Agent
    verifier_environment_mode: str | None = None
    step_results: list[_Step] | None = None
    ours: dict[str, Any] | None = Field(None, alias=OURS)


def read_trial(folder: Path, record: dict[str, Any]) -> PeerResult:
    trial = _Trial.model_validate(record)
    if trial.ours:
        return PeerResult.model_validate({**trial.ours, "rollout_dir": folder})
    steps, agent = trial.step_results or [], trial.agent_info
    exceptions = [part.exception_info for part in (trial, *steps) if part.exception_info]
    worst = min(exceptions, key=lambda exception: exception.graded, default=None)
    model = _setting(trial.config, ("agent", "model_name")) or (
        agent.model_info and "/".join(filter(None, [agent.model_info.provider, agent.model_info.name]))
    )
    timing = {
        ours: round(sum(span.seconds for part in (trial, *steps) if (span := getattr(part, theirs))), 3)
        for theirs, ours in PHASES.items()
    }
    return PeerResult(
        runner="harbor",
        task=trial.task_name,
        task_path=_setting(trial.config, ("task", "path")) or trial.task_name,
        task_digest=trial.task_checksum and f"harbor:{trial.task_checksum}",
        dataset=trial.source,
        agent=agent.name,
        model=model,
        roles=[RoleRecord(name="agent", agent=agent.name, agent_version=agent.version, model=model)],
        steps=[
            StepRecord(name=PurePath(step.step_name).name, rewards=usable(step.rewards)) for step in steps
        ],
        sandbox=_setting(trial.config, ("environment", "type")) or "docker",
        isolation="separate" if trial.verifier_environment_mode == "separate" else None,
        overrides=_overrides(trial.config),
        usage=total_usage(
            p.agent_result.usage() for p in ([trial] if trial.agent_result else steps) if p.agent_result
        ),
        started_at=(trial.started_at or datetime.fromtimestamp(folder.stat().st_mtime)).astimezone(),
        timing={
            **{name: seconds for name, seconds in timing.items() if seconds},
            "total": round(trial.seconds, 3),
        },
        rollout_dir=folder,
        **verdict(
            agent.name, trial.rewards, _fault(worst, trial) if worst else None, bool(worst and worst.graded)
        ),
    )


def _fault(exception: _Exception, trial: _Trial) -> Fault:
    name = exception.exception_type
    begun = trial.agent_execution or any(step.agent_execution for step in trial.step_results or ())
    phase = "verifier" if name in VERIFIER_FAULTS else "agent" if begun or exception.graded else "setup"
    return Fault(phase=phase, kind=AGENT_FAULTS.get(name, name), message=exception.exception_message or name)


def _setting(config: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _overrides(config: dict[str, Any]) -> dict[str, Any]:
    defaults = {**Conditions().model_dump(), "timeout_multiplier": 1.0}
    values = {name: _setting(config, keys) for name, keys in SETTINGS.items()}
    return {name: value for name, value in values.items() if value not in (None, defaults.get(name))}
