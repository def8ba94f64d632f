"""Branching a finished rollout: its first turns again from its log, and the rest from a model."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.continuation import EarlierCalls
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.identity import input_changes
from pytest_benchflow.core.records import StoredConfig, read_record
from pytest_benchflow.core.redact import MARK
from pytest_benchflow.core.result import BranchPoint, RolloutResult, write_result
from pytest_benchflow.models.proxy.logged_entries import count_turns
from pytest_benchflow.rollout.attempt import CallerContext
from pytest_benchflow.rollout.folders import folder_of, with_folder_names
from pytest_benchflow.rollout.identity import settings_identity
from pytest_benchflow.rollout.run import Rollout, config_from

#: The parent's settings that were about its own job. Consent is the present user's to give.
_NOT_INHERITED = (
    "allow",
    "record",
    "replay",
    "replay_strict",
    "replay_live",
    "job_max_cost",
    "job_max_tokens",
)
#: Branches' jobs are kept apart, so that `--bench-resume` never takes one for the newest job.
_BRANCHES_DIR = "branches"
#: The Python objects that a rollout may have had, and that its folder cannot hold.
_NOT_STORED = ("user", "rubric", "pre_agent_hooks")


async def branch(
    rollout_dir: str | Path,
    turn: int,
    *,
    model: str | None = None,
    prompt: str | Sequence[str | None] | None = None,
    **settings: Any,
) -> RolloutResult:
    """Run a finished rollout again, with its log answering the turns before `turn`, and return the result.

    `model` answers from that turn on, and `prompt` takes the place of the agent's prompts. `settings` are
    fields of `RolloutConfig`, on top of the parent's. The branch goes in a new job, under `branches`.
    """
    folder = Path(rollout_dir).absolute()
    parent = RolloutResult.read(folder) if folder.is_dir() else None
    if parent is None:
        raise ConfigError(f"{folder}: holds no {layout.RESULT}. Give the folder of a finished rollout.")
    if parent.fork:
        raise ConfigError(
            f"{folder}: began with another rollout's files. Branch {parent.fork.parent} instead."
        )
    n_turns = await asyncio.to_thread(count_turns, folder)
    if not n_turns:
        raise ConfigError(f"{folder}: logged no model calls, so it has no turn to branch at.")
    if not 1 <= turn <= n_turns:
        raise ConfigError(f"{folder}: has no turn {turn}. Give one from 1 to {n_turns}.")
    if model is not None:
        if any(role.model not in (None, parent.model) for role in parent.roles):
            raise ConfigError(f"{folder}: its roles name their own models. Give it other scenes instead.")
        settings["model"] = model
    if prompt is not None:
        settings["prompts"] = prompt if isinstance(prompt, str) else list(prompt)
    config = _config_of_branch(parent, turn, settings)
    point = BranchPoint(job=folder.parent.name, rollout=folder.name, turn=turn, reward=parent.reward)
    asked = await asyncio.to_thread(_inputs_asked_for, parent, config, settings)
    result = await Rollout(config, CallerContext(earlier_calls=EarlierCalls(folder, branch=point))).run()
    # Only now, as the base images are known once they have been built.
    changes = (
        input_changes(parent.identity, result.identity, asked) if parent.identity and result.identity else []
    )
    if result.branch and (changes := [change for change in changes if change.part == "agent"]):
        result.branch.changed = [change.name for change in changes]
        result.notes.append(f"Its agent met other inputs than its parent's: {'; '.join(map(str, changes))}.")
        write_result(result, result.rollout_dir)
    return result


def _inputs_asked_for(parent: RolloutResult, config: RolloutConfig, settings: dict[str, Any]) -> set[str]:
    """The names of the inputs that `settings` change, as against those that were edited since."""
    with suppress(BenchError):
        values = read_record(parent.rollout_dir / layout.CONFIG, StoredConfig).config
        inherited = RolloutConfig(**{**values, "task_path": config.task_path})
        unasked = config.model_copy(
            update={name: getattr(inherited, name) for name in settings if name in RolloutConfig.model_fields}
        )
        return {each.name for each in input_changes(settings_identity(unasked), settings_identity(config))}
    return set(settings)


def _config_of_branch(parent: RolloutResult, turn: int, settings: dict[str, Any]) -> RolloutConfig:
    folder = parent.rollout_dir
    jobs_dir = folder.parent.parent
    values = read_record(folder / layout.CONFIG, StoredConfig).config
    values = {name: value for name, value in values.items() if name not in _NOT_INHERITED}
    values |= {
        "task_path": parent.task_path or values.get("task_path"),
        "variant": None,
        "jobs_dir": jobs_dir if jobs_dir.name == _BRANCHES_DIR else jobs_dir / _BRANCHES_DIR,
        "rollout_name": f"{folder.name}__turn{turn}",
    }
    if "agent_env" in settings:
        settings["agent_env"] = values.get("agent_env", {}) | settings["agent_env"]
    config = with_folder_names(config_from(RolloutConfig(**values), "agent", settings))

    if folder_of(config).parent.resolve() == folder.parent.resolve():
        raise ConfigError(f"{folder.parent}: a branch would enter this job's score. Name another job for it.")
    if not config.task_path.exists():
        raise ConfigError(f"{config.task_path}: the task is no longer there. Say where it is, with --task.")
    if hidden := [name for name, value in config.agent_env.items() if MARK in value]:
        raise ConfigError(
            f"{folder}: does not store the secret {hidden[0]}. Give it again, with --agent-env."
        )
    had = parent.identity.agent | parent.identity.grading if parent.identity else {}
    if missing := [name for name in _NOT_STORED if name in had and name not in settings]:
        how = "--rubric" if missing[0] == "rubric" else f"`branch(..., {missing[0]}=...)` in Python"
        raise ConfigError(f"{folder}: does not store its {missing[0]}. Give that again, with {how}.")
    return config
