"""Working out how to run a job that stored no arguments, from its plan and its rollouts' settings.

Those are the jobs of `Evaluation`, of `merge` and of earlier releases.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_benchflow.agents.registry import agent_names
from pytest_benchflow.cli.run import find_ini_file
from pytest_benchflow.core import layout
from pytest_benchflow.core.config import Conditions, RunSettings
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord, Planned
from pytest_benchflow.core.job_start import JobStart, StartArgument
from pytest_benchflow.core.redact import MARK
from pytest_benchflow.jobs.without_identity import stored_settings
from pytest_benchflow.plugin.options import OPTIONS
from pytest_benchflow.plugin.reporting.explain import printable
from pytest_benchflow.plugin.resuming.places import find_task, tasks_are_gone
from pytest_benchflow.rollout.roles import ROLES
from pytest_benchflow.tasks.detect import find_manifest
from pytest_benchflow.tasks.load import load_task

Values = dict[str, Any]
_OPTIONS_BY_KEY = {option.key: option for option in OPTIONS.values()}
_PYTHON_OBJECTS = ("user", "pre_agent_hooks", "rubric")
_RUN_IT_AGAIN = "Run its own command again with --bench-resume, or its program with resume=True."


@dataclass(frozen=True)
class InferredStart:
    """How to run a job: in `folder`, with a run file that holds `settings`.

    The settings that held a secret are among the arguments of `start` instead.
    """

    folder: Path
    start: JobStart
    settings: Values
    #: The same settings as options, to show and to check.
    settings_as_arguments: list[StartArgument]


def infer_start(job: Path, record: JobRecord) -> InferredStart:
    """Work out a job's start, or raise a `ConfigError` that says what was not stored."""
    folder, place = _find_checkout(job, record.planned[0].task_path)
    arms: dict[tuple[object, ...], tuple[Planned, Values | None]] = {}
    for entry in record.planned:
        arm = (entry.agent, entry.model, entry.variant, entry.skill_mode)
        if arm not in arms or arms[arm][1] is None:
            arms[arm] = entry, stored_settings(job / entry.rollout)
    if not (folder / "conftest.py").is_file():
        _refuse_python_objects(job, record, folder, place)
    settings = _moved(_run_file_settings(job, list(arms.values())), place, folder)
    hidden = list(_take_secrets(settings))
    ini_file, root = find_ini_file(folder)
    start = JobStart(
        folder=str(folder),
        places=[str(place)],
        imports_from_folder=True,
        rootdir=str(root),
        ini_file=str(ini_file) if ini_file else None,
        arguments=list(dict.fromkeys(hidden)),
    )
    return InferredStart(folder, start, settings, list(dict.fromkeys(_as_arguments(settings))))


def _find_checkout(job: Path, task_path: str) -> tuple[Path, Path]:
    """A folder around a task of the job's, to run pytest in, and where that folder was when it ran."""
    task = Path(task_path)
    folders = [job.parent.parent, Path.cwd(), *job.parent.parent.parents]
    if find_manifest(task):
        around = next((each for each in folders[:2] if task.is_relative_to(each)), job.parent.parent)
        return around, around
    for folder in folders:
        for place in reversed(task.parents):
            if find_manifest(folder / task.relative_to(place)):
                return folder, place
    raise tasks_are_gone(job, task_path)


def _refuse_python_objects(job: Path, record: JobRecord, folder: Path, place: Path) -> None:
    """Raise if the job's rollouts had a user, hooks or a rubric that only their program can give."""
    inputs = {name for each in record.settings.values() for name in (*each.agent, *each.grading)}
    had = [name for name in _PYTHON_OBJECTS if name in inputs]
    with_rounds = next(
        (each for each in record.planned if (job / each.rollout / layout.USER_ROUNDS).exists()), None
    )
    task = find_task(folder, [str(place)], with_rounds.task_path) if with_rounds else None
    if task and load_task(task).user is None:
        had.append("user")
    # A rubric that is a file can be named again, and is then held against the job like any setting.
    if had and had != ["rubric"]:
        raise ConfigError(f"{job}: ran with Python objects that are not stored: {had[0]}. {_RUN_IT_AGAIN}")


def _run_file_settings(job: Path, arms: list[tuple[Planned, Values | None]]) -> Values:
    """A run file's keys that give these arms. The plan itself adds the controls and the trials."""
    # An agent's settings are fuller than a control's, and a variant's are partly its own.
    by_preference = sorted(arms, key=lambda arm: (bool(arm[0].variant), arm[0].control))
    first = next((stored for _, stored in by_preference if stored), {})
    of_agent = next((stored for entry, stored in by_preference if stored and not entry.control), {})
    shared = {name: value for name, value in first.items() if name in RunSettings.model_fields}
    shared |= {name: of_agent[name] for name in ("prompts", "scenes") if name in of_agent}
    modes = list(
        dict.fromkeys(entry.skill_mode for entry, _ in arms if entry.skill_mode and not entry.control)
    )
    if any(entry.rollout.partition("+")[2].endswith(("skills", "self-generated")) for entry, _ in arms):
        shared.pop("skill_mode", None)
        shared["skill_modes"] = modes
    agents, models, variants = [], [], {}
    for entry, stored in arms:
        same_agent = (each for other, each in arms if each and other.agent == entry.agent)
        agent = (stored or next(same_agent, {"agent": entry.agent})).get("agent", "oracle")
        is_unknown = agent == entry.agent and not entry.control and agent not in (*agent_names(), ROLES)
        if stored is None and ((entry.variant and entry.variant not in variants) or is_unknown):
            raise ConfigError(
                printable(
                    f"{job}: no rollout of {entry.variant or entry.agent} began, so its settings were not "
                    f"stored. {_RUN_IT_AGAIN}"
                )
            )
        if entry.variant and stored:
            defaults = Conditions().model_dump(mode="json")
            own = {name: stored.get(name, default) for name, default in defaults.items()}
            own = {name: value for name, value in own.items() if value != shared.get(name, defaults[name])}
            variants[entry.variant] = {**own, "agent": agent, "model": entry.model}
        elif not entry.variant:
            agents.append(agent)
            models += [entry.model] if entry.model else []
    lists = {
        "agents": list(dict.fromkeys(agents)),
        "models": list(dict.fromkeys(models)),
        "variants": variants,
    }
    return shared | {name: value for name, value in lists.items() if value}


def _moved(value: Any, place: Path, folder: Path) -> Any:
    """Settings with each path that was in `place` now in `folder`. A relative one starts there too."""
    if isinstance(value, dict):
        return {
            key: str(folder / item) if _is_relative_path(key, item) else _moved(item, place, folder)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_moved(item, place, folder) for item in value]
    for prefix in ("", "script:", "python:") if isinstance(value, str) else ():
        if value == f"{prefix}{place}" or value.startswith(f"{prefix}{place}/"):
            return f"{prefix}{folder}{value.removeprefix(f'{prefix}{place}')}"
    if (
        isinstance(value, str)
        and value.startswith("script:")
        and not value.startswith(("script:/", "script:~"))
    ):
        return f"script:{folder / value.removeprefix('script:')}"
    return value


def _is_relative_path(key: str, value: Any) -> bool:
    field = RunSettings.model_fields.get(key)
    is_path = field is not None and field.annotation == Path | None
    return is_path and isinstance(value, str) and not value.startswith("/")


def _take_secrets(settings: Values) -> Iterator[StartArgument]:
    """Remove the settings whose secrets were redacted, and give each as an argument that needs them."""
    for table in (settings, *settings.get("variants", {}).values()):
        for key, value in list(table.items()):
            option = _OPTIONS_BY_KEY.get(key)
            if option is None or MARK not in json.dumps(value):
                continue
            if not isinstance(value, dict):
                del table[key]
                yield StartArgument(option=option.flag, value=str(value), secrets=("",))
                continue
            for name in [name for name, item in value.items() if MARK in json.dumps(item)]:
                variable = name if key == "agent_env" and value[name] == MARK else ""
                yield StartArgument(
                    option=option.flag, value=f"{name}={value.pop(name)}", secrets=(variable,)
                )


def _as_arguments(settings: Mapping[str, Any], prefix: str = "") -> Iterator[StartArgument]:
    for key, value in settings.items():
        name = prefix + {"agent": "agents", "model": "models", "skill_mode": "skill_modes"}.get(key, key)
        option = _OPTIONS_BY_KEY.get(name)
        if key == "variants":
            for variant in value.values():
                yield from _as_arguments(variant)
        elif key == "retry" and isinstance(value, dict):
            yield from _as_arguments(value, "retry.")
        elif option is None:
            yield StartArgument(option=f"--{name}", value=json.dumps(value))
        elif isinstance(value, bool) and option.kind == "flag":
            yield StartArgument(option=option.flag if value else f"--bench-no-{option.name}")
        elif isinstance(value, dict):
            yield from (StartArgument(option=option.flag, value=f"{k}={v}") for k, v in value.items())
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            yield from (StartArgument(option=option.flag, value=str(item or "")) for item in items)
