"""Recognising rollouts and jobs that an earlier release stored, which have no identity.

Of their inputs they hold the settings' values, a digest of the whole task, and a fingerprint.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import Conditions, RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.identity import GRADING_SETTINGS, TASK_PREFIX, Identity
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.records import StoredConfig, read_record
from pytest_benchflow.core.redact import is_secret
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.rollout.identity import VALUE_SETTINGS, value_inputs

#: The value of an input whose content was not stored.
UNKNOWN = "not stored"
#: The settings that a fingerprint took by their place, and that count by content or not at all today.
_PLACES = ("base_url", "skills_dir", "context_root", "replay")


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """The settings in a rollout's `config.json`, or None where that cannot be read."""
    with suppress(ConfigError):
        return read_record(folder / layout.CONFIG, StoredConfig).config
    return None


def old_fingerprint(case: Case, places_from: dict[str, Any] | None = None) -> str:
    """The fingerprint that an earlier release gave the case, or would have with these settings' places."""
    config = case.config
    names = {*Conditions.model_fields, "model", "variant", "prompts", "scenes"}
    values = config.model_dump(mode="json", include=names, exclude_defaults=True)
    values["agent_env"] = {
        name: value for name, value in config.agent_env.items() if not is_secret(name, value)
    }
    if config.rubric is not None:
        values["rubric"] = Path(config.rubric).name if isinstance(config.rubric, str | Path) else True
    file = Path(config.agent.removeprefix("script:"))
    agent_is_file = config.agent.startswith("script:") or config.agent.endswith(".toml")
    if agent_is_file and file.is_file():
        values["agent"] = [case.agent, hashlib.sha256(file.read_bytes()).hexdigest()]
    elif ":" in config.agent:
        values["agent"] = config.agent
    else:
        values["agent"] = case.agent
    if places_from:
        values |= {name: places_from[name] for name in _PLACES if name in values and name in places_from}
        if _file_name(config.agent) == _file_name(places_from.get("agent", "")):
            values["agent"] = places_from["agent"] if config.agent.startswith("python:") else values["agent"]
    return short_hash(json.dumps(values, sort_keys=True), 16)


def with_stored_values(present: Identity, settings: dict[str, Any], *, is_control: bool) -> Identity:
    """`present`, with the values of these stored settings in the place of its own."""
    kept = Identity()
    for part, values in ((kept.agent, present.agent), (kept.grading, present.grading)):
        part |= {name: value for name, value in values.items() if not _counts_by_value(name)}
    if "agent_version" in present.agent and "agent_version" not in settings:
        kept.agent["agent_version"] = present.agent["agent_version"]
    return kept | value_inputs(settings, is_control=is_control)


def inferred_identity(
    folder: Path, result: RolloutResult | None, config: RolloutConfig, present: Identity, task_digest: str
) -> Identity | None:
    """The identity of a stored rollout, as far as it can be told from `present`. The rest is `UNKNOWN`.

    `present` is that of a rollout with `config`, on a task that has `task_digest`.
    """
    settings = stored_settings(folder)
    if settings is None:
        return None
    if result:  # A regrade leaves `config.json` as it was.
        settings = {name: value for name, value in settings.items() if name not in GRADING_SETTINGS}
        settings |= {name: value for name, value in result.overrides.items() if name in GRADING_SETTINGS}
    identity = with_stored_values(present, settings, is_control=bool(result and result.control))
    agent = identity.agent
    version = result.roles[0].agent_version if result and result.roles else None
    if "agent_version" in agent:
        agent["agent_version"] = version or agent["agent_version"]
    if not _is_same_agent(str(settings.get("agent", "oracle")), version, config):
        agent["agent"] = (
            UNKNOWN if _file_name(settings.get("agent", "")) == _file_name(config.agent) else None
        )
    if result is None or result.task_digest != task_digest:
        agent[TASK_PREFIX + "files"] = UNKNOWN
    had = {
        "skills_dir": "skills_dir" in settings and not (result and result.control),
        "scenes": "scenes" in settings,
        "user": (folder / layout.USER_ROUNDS).exists() and TASK_PREFIX + "user" not in agent,
    }
    by_content = [name for name in agent if name.startswith("skill ") or name in (*had, "pre_agent_hooks")]
    for name in (*by_content, *(name for name, was_set in had.items() if was_set)):
        agent[name] = UNKNOWN
    had_rubric = (folder / layout.WORKSPACE_DIR).is_dir() and TASK_PREFIX + "strategy" not in identity.grading
    if had_rubric or "rubric" in identity.grading:
        identity.grading["rubric"] = UNKNOWN
    return identity


def _counts_by_value(name: str) -> bool:
    return name.partition(".")[0] in VALUE_SETTINGS


def _is_same_agent(stored: str, version: str | None, config: RolloutConfig) -> bool:
    """Whether the agent is known to be the same. Only a script's content was stored, as its version."""
    if config.agent.startswith("script:"):
        file = Path(config.agent.removeprefix("script:")).expanduser()
        return version == f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()[:12]}"
    return stored == config.agent and not stored.startswith("python:") and not stored.endswith(".toml")


def _file_name(agent: str) -> str:
    """An agent without the folders of its file."""
    return re.sub(r"(^|:)[^:]*/", r"\1", agent)
