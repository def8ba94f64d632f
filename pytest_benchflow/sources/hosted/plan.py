"""Planning the rollouts of a hosted environment, and refusing the settings that it cannot honour."""

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from pytest_benchflow.core.additions import ADDED_FILES, ADDITIONS
from pytest_benchflow.core.config import RolloutConfig, RunSettings
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.names import slug
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.sources.hosted.package import EnvironmentPackage

AGENT = "verifiers"
#: The key of `--bench-source-env-arg` that chooses the release of Verifiers. The environment is not given it.
VERSION_KEY = "verifiers.version"

#: Our sandboxes that Verifiers has a runtime of the same name for.
_SHARED_RUNTIMES = ("docker", "podman", "modal")
_UNSUPPORTED_SETTINGS = (
    "agents",
    "variants",
    "controls",
    "audit",
    "mutants",
    "verifier_cache",
    "prompts",
    "scenes",
    "skill_modes",
    "skills_dir",
    "rubric",
    "agent_options",
    "agent_version",
    "judge_model",
    "sandbox_user",
    "cpus",
    "memory_mb",
    "storage_mb",
    "gpus",
    "platform",
    "keep",
    "idle_timeout_sec",
    "token_ids",
    *ADDITIONS,
    *ADDED_FILES,
)


def check_settings(settings: EvaluationConfig) -> None:
    """Raise `ConfigError` unless a hosted environment can run with these settings."""
    if given := [name for name in _UNSUPPORTED_SETTINGS if getattr(settings, name)]:
        raise ConfigError(
            f"A hosted environment brings its own harness and rewards, and cannot take: {', '.join(given)}. "
            "Leave that out, or set the environment's own with --bench-source-env-arg."
        )
    if settings.suspicious == "fail":
        raise ConfigError(
            "A hosted environment does its own grading, in which no pass is marked for review. "
            "Leave out --bench-suspicious=fail."
        )
    if not settings.models:
        raise ConfigError("A hosted environment needs a model. Add --model.")
    if not settings.source_env_runtime and settings.sandbox not in _SHARED_RUNTIMES:
        raise ConfigError(
            f"Verifiers has no {settings.sandbox} sandbox. Choose one of its own with "
            "--bench-source-env-runtime: `subprocess` runs the harness on this machine, with no isolation."
        )
    for key in settings.source_env_args:
        if not re.fullmatch(r"\w[\w.-]*", key):
            raise ConfigError(
                f"--bench-source-env-arg: {key!r} is not a setting's name. Write it as a.b=VALUE."
            )
    version = settings.source_env_args.get(VERSION_KEY, 0)
    if not re.fullmatch(r"\d+(\.\w+)*", str(version)):
        raise ConfigError(
            f"--bench-source-env-arg: {version!r:.80} is not a release. Write it as {VERSION_KEY}=0.1.14."
        )


def hosted_cases(package: EnvironmentPackage, settings: EvaluationConfig, folder: Path) -> Iterator[Case]:
    """A case for each example, model and trial of a hosted environment.

    The environment's version and arguments are recorded as the agent's, so that resuming holds them fixed.
    """
    check_settings(settings)
    shared = {name: getattr(settings, name) for name in RunSettings.model_fields} | {
        "agent": AGENT,
        "agent_version": package.version,
        "agent_options": settings.source_env_args,
        "sandbox": f"{AGENT}:{settings.source_env_runtime or settings.sandbox}",
        "dataset": package.uid,
    }
    examples = range(settings.source_env_examples)
    models = dict.fromkeys(settings.models)
    trials = range(1, settings.trials + 1)
    for example, model, trial in product(examples, models, trials):
        task = f"{slug(package.name)}-{example}"
        name = f"{AGENT}+{slug(model, 'A-Za-z0-9._/-')}+e{example}"
        if trial > 1:
            name += f"+t{trial:02}"
        config = RolloutConfig(task_path=folder / task, model=model, trial=trial, **shared)
        yield Case(name, config, AGENT, task=task, job_settings=settings)


def example_of(config: RolloutConfig) -> int:
    """The index of a rollout's example, which `hosted_cases` puts at the end of the task's name."""
    return int(config.task_path.name.rpartition("-")[2])
