"""Working out a rollout's identity from its settings, its task and its images."""

import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_benchflow.agents.cheats import Cheat
from pytest_benchflow.agents.mutants import Mutation
from pytest_benchflow.agents.protocol import Agent
from pytest_benchflow.agents.registry import catalog, class_reference, find_agent
from pytest_benchflow.agents.script import ScriptAgent
from pytest_benchflow.agents.skills import discover_skills
from pytest_benchflow.agents.solutions import solution_in, solution_version
from pytest_benchflow.core.additions import (
    ADDED_FILES,
    ADDED_VARIABLES,
    ADDITIONS,
    TEMPLATE_IN_TEXT,
    named_arguments,
)
from pytest_benchflow.core.agent_object import AgentObject
from pytest_benchflow.core.backend import Image
from pytest_benchflow.core.code_digest import module_digest, module_files, object_digest
from pytest_benchflow.core.config import Conditions, RolloutConfig
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.file_hashes import file_hash
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.identity import GRADING_SETTINGS, Identity, digest_of, images_of, without_ports
from pytest_benchflow.core.named_files import looks_written
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.redact import MARK, Redactor, is_secret
from pytest_benchflow.core.registry import import_object
from pytest_benchflow.core.scenes import Scene
from pytest_benchflow.core.secret_parts import secrets_to_hide, with_secrets_masked
from pytest_benchflow.rollout.additions import with_additions_read
from pytest_benchflow.rollout.roles import ROLES, agent_label
from pytest_benchflow.tasks.digest import tree_digest
from pytest_benchflow.tasks.identity import solution_inputs, task_identity
from pytest_benchflow.tasks.model import Task

#: The settings that count by their value. Those that name a file count by its content, below.
VALUE_SETTINGS = frozenset({*Conditions.model_fields, "model", "prompts", "oracle_access"}) - {
    "skills_dir",
    "context_root",
    *ADDED_FILES,
}
#: The settings that a control never meets.
_NOT_FOR_CONTROLS = frozenset(
    [
        "model",
        "prompts",
        "oracle_access",
        "base_url",
        "dialect",
        "effort",
        "agent_version",
        "agent_options",
        "sampling",
        "extra_body",
        "token_ids",
        "policy_step",
        "max_cost",
        "max_tokens",
        "replay",
        "replay_strict",
        "replay_live",
        "max_user_rounds",
        "idle_timeout_sec",
        "mcp_servers",
        "extra_instructions",
    ]
)
#: The name of the input that stands for the files of the stored solution that a rollout runs.
STORED_SOLUTION = "stored solution"
#: A longer value is stored as its digest.
_MAX_VALUE_LENGTH = 120
#: Stands for the content of a file that cannot be read. The rollout itself says why.
_UNREADABLE = "unreadable"
_WEB_PORT = re.compile(r"((?:https?|wss?)://(?:[^/@\s]*@)?(?:\[[^\]\s]+\]|[^/:?#\s]+)):\d+(?![^/\s]*@)", re.I)


def identity_of(config: RolloutConfig, task: Task) -> Identity:
    """What goes into a rollout of `task`, but for its base images. This blocks."""
    return settings_identity(config) | task_inputs(config, task)


def grading_inputs(config: RolloutConfig, task: Task) -> dict[str, Any]:
    """The grading part of `identity_of`, for a regrade, which must not look for the agent. This blocks."""
    return _without_agent(config, is_control=True).grading | task_identity(task, config.context_root).grading


def with_image(identity: Identity | None, image: Image) -> Identity | None:
    """The identity with the content of what the agent's image was made from."""
    return identity and identity | images_of("agent", image.bases)


def with_verifier_images(identity: Identity | None, images: Iterable[Image | None]) -> Identity | None:
    """The identity with the content of what the images of separate verifiers were made from."""
    bases = {name: digest for image in images if image for name, digest in image.bases.items()}
    return identity and identity | images_of("grading", bases)


def settings_identity(config: RolloutConfig) -> Identity:
    """The inputs that come from a rollout's settings, and so are the same for any task."""
    try:
        is_control = agent_label(config).control
    except BenchError:  # A hosted environment's agent is none of ours.
        return _without_agent(config, is_control=False) | Identity(agent={"agent": config.agent})
    identity = _without_agent(config, is_control=is_control)
    agent = identity.agent
    if config.scenes:
        agent["scenes"] = digest_of([_scene_inputs(scene) for scene in config.scenes])
    else:
        agent |= _agent_inputs(config.agent, config.agent_version)
    if config.pre_agent_hooks:
        agent["pre_agent_hooks"] = digest_of([object_digest(hook) for hook in config.pre_agent_hooks])
    if not is_control and config.skill_mode in (None, "with"):
        agent |= _skill_inputs(config.skills_dir)
    if not is_control and config.user is not None:
        agent["user"] = object_digest(config.user)
    return identity


def task_inputs(config: RolloutConfig, task: Task) -> Identity:
    """The inputs that come from the task, as far as a rollout with these settings meets them."""
    identity = task_identity(task, config.context_root)
    agent = identity.agent
    players = [find_agent(name) for name in _agent_names(config, task)]
    has_user = (config.user is not None or task.user is not None) and not agent_label(config).control
    if has_user:  # The user tells the agent what the verifier said.
        agent |= identity.grading
        added = _without_agent(config, is_control=True).grading
        if added := {name: value for name, value in added.items() if name.partition(".")[0] in ADDITIONS}:
            agent["task.verifier additions"] = digest_of(added)
    shows_solution = has_user and (config.oracle_access or getattr(config.user, "oracle_access", False))
    if shows_solution or any(each.name == "oracle" or isinstance(each, Mutation | Cheat) for each in players):
        agent |= solution_inputs(task)
    if any(isinstance(each, Mutation | Cheat) for each in players):  # These are aimed at the verifier.
        agent |= identity.grading | {"task.metadata.x-mutants": digest_of(task.metadata.get("x-mutants"))}
    if name := solution_in(config.agent):
        with suppress(BenchError):
            agent[STORED_SOLUTION] = digest_of(solution_version(task.path, name))
    if config.agent == ROLES and not config.scenes:
        agent["task.agents"] = digest_of([_agent_inputs(name, None) for name in _agent_names(config, task)])
    if config.replay and not config.record:
        agent["task.recordings"] = _recordings_digest(config.replay, task)
    return identity


def value_inputs(values: Mapping[str, Any], *, is_control: bool) -> Identity:
    """The inputs among some settings, as `config.json` has them, that count by their value.

    A table such as `sampling` gives an input for each key. A rotated key is no change.
    """
    host, redactor = host_env(), Redactor()
    redactor.add_env(host)
    redactor.add_env(values.get("agent_env", {}))
    identity = Identity()
    for setting in VALUE_SETTINGS.intersection(values) - (_NOT_FOR_CONTROLS if is_control else set()):
        part = identity.grading if setting in GRADING_SETTINGS else identity.agent
        value = values[setting]
        if setting.endswith("_multiplier") and value == values.get("timeout_multiplier", 1) == 1:
            continue
        if _names_a_path(setting):
            part[setting] = True
        elif setting == "mcp_servers":
            part |= {f"{setting}.{server['name']}": _server_digest(server, host) for server in value}
        elif setting in ADDED_VARIABLES:
            for key, item in value.items():
                text = _added_value(key, item, host)
                is_hidden = any(secrets_to_hide(key, text)) or _has_secret_template(item, host)
                part[f"{setting}.{key}"] = (
                    digest_of(text) if is_hidden else _plain_or_digest(key, text, redactor)
                )
        elif setting in ("extra_instructions", "artifacts"):
            part[setting] = digest_of(value)
        elif isinstance(value, dict):
            for key, item in value.items():
                if file := _file_of_option(setting, key, item):
                    part[f"{setting}.{key}"] = _path_digest(file)
                elif not _is_key_or_port(setting, key, item):
                    part[f"{setting}.{key}"] = _storable(key, item, redactor)
        else:
            part[setting] = _storable("", value.rstrip("/") if setting == "base_url" else value, redactor)
    return identity


def input_paths(config: RolloutConfig) -> list[Path]:
    """The files and folders outside the task whose content goes into a rollout with these settings."""
    roles = [role for scene in config.scenes for role in scene.roles]
    folders = [config.skills_dir, *(scene.skills_dir for scene in config.scenes)]
    folders += [role.skills_dir for role in roles]
    paths = [] if agent_label(config).control else [Path(folder) for folder in folders if folder]
    for name in [role.agent for role in roles] or [config.agent]:
        if name.startswith("script:") or name.lower().endswith(".toml"):
            paths.append(Path(name.removeprefix("script:")).expanduser())
        if name != ROLES:
            paths += _bundled_paths(find_agent(name))
            paths += module_files(module) if (module := _module_of_agent(name)) else []
    paths += filter(None, (_file_of_option("agent_options", *each) for each in config.agent_options.items()))
    if isinstance(config.rubric, str | Path):
        module = _module_of(str(config.rubric))
        paths += module_files(module) if module else filter(Path.is_file, [Path(config.rubric)])
    return [path.absolute() for path in paths]


def _without_agent(config: RolloutConfig, *, is_control: bool) -> Identity:
    with suppress(BenchError):  # The rollout itself says what is wrong.
        config = with_additions_read(config)
    values = config.model_dump(mode="json", include=set(VALUE_SETTINGS), exclude_defaults=True)
    for variables in (values.get(setting, {}) for setting in ADDED_VARIABLES):
        # A value that was stored without its secret is read from the host.
        variables |= {
            key: f"${{{key}}}" for key, text in variables.items() if MARK in text and key in host_env()
        }
    identity = value_inputs(values, is_control=is_control)
    if config.rubric is not None:
        identity.grading["rubric"] = _rubric_digest(config.rubric)
    return identity


def _added_value(name: str, value: str, host: Mapping[str, str]) -> str:
    """A value that the run adds, with its templates filled, and without its secrets and web ports."""

    def fill(template: re.Match[str]) -> str:
        return with_secrets_masked(template["name"], host.get(template["name"], template["default"] or ""))

    return _WEB_PORT.sub(r"\1", with_secrets_masked(name, TEMPLATE_IN_TEXT.sub(fill, value)))


def _has_secret_template(value: str, host: Mapping[str, str]) -> bool:
    return any(is_secret(name, host.get(name, "")) for name, _ in TEMPLATE_IN_TEXT.findall(value))


def _server_digest(server: Mapping[str, Any], host: Mapping[str, str]) -> str:
    """The digest of an MCP server, apart from its secrets and its port."""
    values = {
        **server,
        "url": _added_value("", server.get("url", ""), host),
        "args": [_added_value(flag, value, host) for flag, value in named_arguments(server)],
    }
    for table in ("env", "headers"):
        values[table] = {key: _added_value(key, text, host) for key, text in server.get(table, {}).items()}
    return digest_of(values)


def _names_a_path(setting: str) -> bool:
    return RolloutConfig.model_fields[setting].annotation == Path | None


def _file_of_option(setting: str, key: str, value: Any) -> Path | None:
    """The file on this machine that an option of the agent's names for it to read, if it names one."""
    if setting != "agent_options" or not isinstance(value, str) or is_secret(key, value):
        return None
    file = Path(value)
    with suppress(OSError, ValueError):
        if file.suffix and not looks_written(f"{key} {file.name}") and file.is_file():
            return file
    return None


def _is_key_or_port(setting: str, key: str, value: Any) -> bool:
    is_port = re.search(r"(^|_)port$", key, re.I) is not None and str(value).isdecimal()
    return is_port or (setting == "agent_env" and is_secret(key, value))


def _storable(key: str, value: Any, redactor: Redactor) -> Any:
    """A value without its ports, or else its digest where it is long or may be secret."""
    return _plain_or_digest(key, without_ports(value) if isinstance(value, str) else value, redactor)


def _plain_or_digest(key: str, value: Any, redactor: Redactor) -> Any:
    text = str(value)
    may_be_secret = redactor.text(text) != text or (isinstance(value, str) and is_secret(key, text))
    is_plain = not isinstance(value, dict) and len(text) <= _MAX_VALUE_LENGTH and text.isprintable()
    return value if is_plain and not may_be_secret else digest_of(value)


# Agents


def _agent_names(config: RolloutConfig, task: Task) -> list[str]:
    """The agents that play, as `--agent` takes them."""
    if not config.scenes and config.agent != ROLES:
        return [config.agent]
    roles = [role for scene in config.scenes or task.scenes for role in scene.roles]
    return sorted({role.agent for role in roles or task.roles.values()})


def _agent_inputs(name: str, version: str | None) -> dict[str, Any]:
    """An agent's name with a digest of its code, and its version. Ours count by those two names alone."""
    if name == ROLES:
        return {"agent": ROLES}
    if isinstance(name, AgentObject):
        return {"agent": f"{name.name} {object_digest(name.source)}"}
    agent = find_agent(name)
    definition = getattr(agent, "definition", None)
    content = _agent_digest(name, agent)
    inputs = {"agent": f"{agent.name} {content}" if content else agent.name}
    if definition is not None and (version := version or definition.version):
        inputs["agent_version"] = version
    return inputs


def _agent_digest(name: str, agent: Agent) -> str | None:
    if module := _module_of_agent(name):
        return module_digest(module)
    if isinstance(agent, Cheat):
        return None
    if isinstance(agent, ScriptAgent):
        return digest_of([agent.suffix, short_hash(agent.source.hex(), 64)])
    if not type(agent).__module__.startswith("pytest_benchflow."):
        return object_digest(agent)
    if (source := getattr(agent, "agent_class", getattr(agent, "source", None))) is not None:
        return object_digest(source)  # Of a Harbor agent, or of a host agent.
    definition = getattr(agent, "definition", None)
    if definition is None or any(agent is known for known in catalog()):
        return None
    text = definition.model_dump_json(exclude_defaults=True, exclude={"description", "aliases"})
    for path in sorted(_bundled_paths(agent), key=lambda path: -len(str(path))):
        text = text.replace(str(path), _path_digest(path))
    return digest_of(without_ports(text))


def _bundled_paths(agent: Agent) -> list[Path]:
    """The files and local packages that a defined agent's bundle is made from."""
    recipe = getattr(getattr(agent, "definition", None), "install", None)
    if recipe is None:
        return []
    packages = [Path(name) for name in (*recipe.pypi, *recipe.npm) if name.startswith("/")]
    return [*packages, recipe.files] if recipe.files else packages


def _module_of_agent(name: str) -> ModuleType | None:
    return _module_of(reference) if (reference := class_reference(name)) else None


def _module_of(reference: str) -> ModuleType | None:
    """The module of `MODULE:NAME` or `FILE.py:NAME`, or None where that is no such thing."""
    module, colon, _ = reference.rpartition(":")
    # Whatever is wrong with it, the rollout says so.
    with suppress(Exception, SystemExit):
        return sys.modules[import_object(f"{module}:__name__")] if colon else None
    return None


def _scene_inputs(scene: Scene) -> dict[str, Any]:
    values: dict[str, Any] = asdict(scene) | {"skills_dir": _skill_inputs(scene.skills_dir)}
    for role, role_values in zip(scene.roles, values["roles"], strict=True):
        env = {key: without_ports(value) for key, value in role.env.items() if not is_secret(key, value)}
        role_values.update(
            _agent_inputs(role.agent, None), env=env, skills_dir=_skill_inputs(role.skills_dir)
        )
    return values


# Skills, rubrics and recordings


def _skill_inputs(folder: str | Path | None) -> dict[str, str]:
    """A digest of each skill in a folder, by the skill's name."""
    if not folder:
        return {}
    try:
        return {f"skill {skill.path.name}": _path_digest(skill.path) for skill in discover_skills(folder)}
    except BenchError:
        return {"skills_dir": _UNREADABLE}


def _rubric_digest(rubric: Any) -> str:
    if not isinstance(rubric, str | Path):
        return object_digest(rubric)
    name = str(rubric)
    if name.lower().endswith((".toml", ".json")):
        return _path_digest(Path(name))
    if module := _module_of(name):
        return f"{name.rpartition(':')[2]} {module_digest(module)}"
    return name


def _recordings_digest(folder: Path, task: Task) -> str:
    """The digest of the recordings that may be this task's, whose names begin with its own."""
    with suppress(OSError):
        files = [file for file in folder.iterdir() if file.name.startswith(f"{task.path.name}__")]
        return digest_of(sorted(map(_path_digest, files)))
    return _UNREADABLE


def _path_digest(path: Path) -> str:
    try:
        return digest_of(tree_digest(path) if path.is_dir() else file_hash(path).hex())
    except (BenchError, OSError):
        return _UNREADABLE
