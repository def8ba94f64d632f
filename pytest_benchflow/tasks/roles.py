"""Reading a task's roles, scenes, simulated user and `benchflow` extensions from its manifest."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from pytest_benchflow.core.scenes import Role, Scene, Turn
from pytest_benchflow.tasks.folder import TaskFolder
from pytest_benchflow.tasks.model import PromptPart, SimulatedUser
from pytest_benchflow.tasks.problems import KeyPath, SettingsReport
from pytest_benchflow.tasks.review import warn_unknown
from pytest_benchflow.tasks.settings import Table, unknown_keys
from pytest_benchflow.tasks.values import Command, Env, Positive, PositiveInt, RelativePath, Text

#: Extensions that describe a task, and do not change how it runs.
_DESCRIPTIVE_EXTENSIONS = frozenset(
    {
        "document_version",
        "authoring",
        "compat",
        "compatibility",
        "evidence",
        "provenance",
        "traceability",
        "assets",
    }
)
#: The values that each key of a team's `handoff` may have.
_SUPPORTED_HANDOFF = {
    "mode": ["sequential"],
    "workspace_visibility": ["shared"],
    "trajectory_visibility": ["none", "metadata"],
}


class _Role(Table):
    """An entry of `agents.roles`."""

    agent: Command
    model: Text | None = None
    reasoning_effort: str | None = None
    env: Env = Field(default_factory=dict)
    timeout_sec: Positive | None = None
    idle_timeout_sec: Positive | None = None
    skills_dir: str | None = None
    capabilities: list[str] | None = None


class _Agents(Table):
    roles: dict[str, _Role] = Field(default_factory=dict)


class _Turn(Table):
    """An entry of a scene's `turns`. A bare name is short for a table with that `role`."""

    role: str
    prompt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, turn: Any) -> Any:
        return {"role": turn} if isinstance(turn, str) else turn


class _Scene(Table):
    """An entry of `scenes`."""

    name: Text | None = None
    roles: list[str] | None = None
    turns: list[_Turn] = Field(default_factory=list)
    skills_dir: str | None = None
    parallel_group: Text | None = None


class _User(Table):
    model: str | None = None
    stop_rule: str | None = None
    private_facts: dict[str, Text] = Field(default_factory=dict)


class _Prompt(Table):
    composition: Literal["replace", "append"] = "replace"
    order: list[PromptPart] | None = Field(None, min_length=1)


class _Nudges(Table):
    """The table `benchflow.nudges`, which asks for a simulated user and limits its rounds."""

    mode: Literal["simulated-user"] = "simulated-user"
    nudge_budget: PositiveInt | None = None


class _Location(Table):
    """The table `benchflow.verifier` or `benchflow.oracle`: where that part's folder is, and its kind."""

    path: RelativePath | None = None
    implementation: dict[str, Any] = Field(default_factory=dict)


class _Extensions(Table):
    """The `benchflow` table."""

    prompt: _Prompt = Field(default_factory=_Prompt)
    nudges: _Nudges | None = None
    teams: dict[str, dict[str, Any]] = Field(default_factory=dict)
    verifier: _Location = Field(default_factory=_Location)
    oracle: _Location = Field(default_factory=_Location)


class RoleSettings(Table):
    """The top-level keys of a manifest that only BenchFlow's layout has."""

    agents: _Agents = Field(default_factory=_Agents)
    scenes: list[_Scene] = Field(default_factory=list)
    user: _User | None = None
    benchflow: _Extensions = Field(default_factory=_Extensions)


def role_fields(
    settings: RoleSettings, sections: dict[str, str], folder: TaskFolder, report: SettingsReport
) -> dict[str, Any]:
    """The fields of `Task` that come from these settings and from the prompts in `sections`."""
    _report_unknown_and_unsupported(settings, report)
    roles = {name: _make_role(name, role, folder, report) for name, role in settings.agents.roles.items()}
    scenes = [_make_scene(index, scene, roles, folder, report) for index, scene in enumerate(settings.scenes)]
    prompts: dict[str, dict[str, str]] = {"role": {}, "scene": {}}
    known = {"role": set(roles), "scene": {scene.name for scene in scenes}}
    for heading, text in sections.items():
        kind, _, name = heading.partition(":")
        if name:
            prompts[kind][name] = text
            if name not in known[kind]:
                report.add(
                    "warning",
                    (),
                    f"the prompt `{heading}` is for no {kind}. Declare it, or remove the prompt.",
                )
    policy = settings.benchflow.prompt
    if policy.composition == "append":
        default_order = ["base", "role", "scene", "turn"]
    else:
        default_order = ["turn", "scene", "role", "base"]
    return {
        "roles": roles,
        "scenes": scenes,
        "role_prompts": prompts["role"],
        "scene_prompts": prompts["scene"],
        "prompt_composition": policy.composition,
        "prompt_order": policy.order or default_order,
        "user": _simulated_user(settings, sections.get("user-persona"), report),
    }


def _report_unknown_and_unsupported(settings: RoleSettings, report: SettingsReport) -> None:
    for key, table in unknown_keys(settings):
        if key[0] in ("agents", "scenes"):
            warn_unknown(key, list(type(table).model_fields), report)
        elif key[0] == "user" or not _allows_unknown_keys(key[1]):
            report.add(
                "unsupported",
                key,
                "would change how the task runs, and is not supported. Remove it to run without.",
            )
    for name, team in settings.benchflow.teams.items():
        if not _is_supported_handoff(team.get("handoff")) or len(team) > 1:
            report.add(
                "unsupported",
                ("benchflow", "teams", name),
                "only a sequential handoff in a shared workspace can run.",
            )


def _allows_unknown_keys(extension: str | int) -> bool:
    """Whether the task still runs as intended if we ignore what we do not know of `benchflow.EXTENSION`."""
    return extension in (*_DESCRIPTIVE_EXTENSIONS, "verifier", "oracle") or str(extension).startswith("x-")


def _is_supported_handoff(handoff: Any) -> bool:
    if not isinstance(handoff, dict):
        return False
    return all(value in _SUPPORTED_HANDOFF.get(key, []) for key, value in handoff.items())


def _make_role(name: str, role: _Role, folder: TaskFolder, report: SettingsReport) -> Role:
    values = {key: getattr(role, key) for key in _Role.model_fields}
    skills = _skills_dir(role.skills_dir, ("agents", "roles", name, "skills_dir"), folder, report)
    return Role(name, **{**values, "skills_dir": skills})


def _make_scene(
    index: int, scene: _Scene, roles: dict[str, Role], folder: TaskFolder, report: SettingsReport
) -> Scene:
    key: KeyPath = ("scenes", index)
    turn_roles = [turn.role for turn in scene.turns]
    names = list(dict.fromkeys(scene.roles or turn_roles or roles))
    if not names:
        raise report.error(key, "has no roles. Declare one under `agents.roles`.")
    for name in (*names, *turn_roles):
        if name not in roles or name not in names:
            where = "`agents.roles`" if name not in roles else "the scene's `roles`"
            raise report.error(
                key, f"the role {name!r} is not in {where}. Add it there, or check its spelling."
            )
    return Scene(
        name=scene.name or f"scene-{index}",
        roles=[roles[name] for name in names],
        turns=[Turn(turn.role, turn.prompt) for turn in scene.turns] or [Turn(name) for name in names],
        skills_dir=_skills_dir(scene.skills_dir, (*key, "skills_dir"), folder, report),
        parallel_group=scene.parallel_group,
    )


def _skills_dir(
    path: str | None, key: KeyPath, folder: TaskFolder, report: SettingsReport
) -> Path | str | None:
    """Resolve a `skills_dir`: a `Path` for a folder of the task's, and text for a path in the sandbox."""
    if path is None or path.startswith("/"):
        return path
    found = folder.folder(path)
    if found is None:
        report.add(
            "unsupported", key, f"the task has no folder {path!r}. Add it, or give a path in the sandbox."
        )
    return found.path if found else None


def _simulated_user(
    settings: RoleSettings, persona: str | None, report: SettingsReport
) -> SimulatedUser | None:
    """The task's simulated user, if it has one. The lower of its two limits on rounds applies."""
    if settings.user is None and settings.benchflow.nudges is None and not persona:
        return None
    user = settings.user or _User()
    nudges = settings.benchflow.nudges
    round_limits = []
    if nudges and nudges.nudge_budget:
        round_limits.append(nudges.nudge_budget)
    if user.stop_rule is not None:
        match = re.search(r"(?:^|-)([1-9]\d{0,5})-rounds?$", user.stop_rule)
        if match:
            round_limits.append(int(match[1]))
        else:
            report.add(
                "unsupported", ("user", "stop_rule"), "should end in a count, like `done-or-3-rounds`."
            )
    return SimulatedUser(
        model=None if user.model in ("scripted", "deterministic") else user.model,
        max_rounds=min(round_limits, default=SimulatedUser.max_rounds),
        private_facts=user.private_facts,
        persona=persona or None,
    )
