"""The roles, scenes, user and `benchflow` extensions of a task."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from pytest_benchflow.core.scenes import Role, Scene, Turn
from pytest_benchflow.tasks.findings import Key, Report
from pytest_benchflow.tasks.folder import Folder
from pytest_benchflow.tasks.model import PromptPart, SimulatedUser
from pytest_benchflow.tasks.review import warn_unknown
from pytest_benchflow.tasks.settings import Table, unknown_keys
from pytest_benchflow.tasks.values import Command, Env, Positive, RelativePath, Size, Text

#: Extensions that describe a task, and do not change how it runs.
_DESCRIPTIVE = frozenset(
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
_PLAIN_HANDOFF = {
    "mode": ["sequential"],
    "workspace_visibility": ["shared"],
    "trajectory_visibility": ["none", "metadata"],
}


class _Role(Table):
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
    role: str
    prompt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, turn: Any) -> Any:
        return {"role": turn} if isinstance(turn, str) else turn


class _Scene(Table):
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
    mode: Literal["simulated-user"] = "simulated-user"
    nudge_budget: Size | None = None


class _Location(Table):
    path: RelativePath | None = None
    implementation: dict[str, Any] = Field(default_factory=dict)


class _Extensions(Table):
    prompt: _Prompt = Field(default_factory=_Prompt)
    nudges: _Nudges | None = None
    teams: dict[str, dict[str, Any]] = Field(default_factory=dict)
    verifier: _Location = Field(default_factory=_Location)
    oracle: _Location = Field(default_factory=_Location)


class RoleSettings(Table):
    """The keys that only BenchFlow's layout has."""

    agents: _Agents = Field(default_factory=_Agents)
    scenes: list[_Scene] = Field(default_factory=list)
    user: _User | None = None
    benchflow: _Extensions = Field(default_factory=_Extensions)


def cast_fields(
    cast: RoleSettings, sections: dict[str, str], folder: Folder, report: Report
) -> dict[str, Any]:
    """The fields of `Task` that the cast and the body's sections decide."""
    _refuse_extensions(cast, report)
    roles = {name: _role(name, role, folder, report) for name, role in cast.agents.roles.items()}
    scenes = [_scene(index, scene, roles, folder, report) for index, scene in enumerate(cast.scenes)]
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
    policy = cast.benchflow.prompt
    order = ["base", "role", "scene", "turn"][:: 1 if policy.composition == "append" else -1]
    return {
        "roles": roles,
        "scenes": scenes,
        "role_prompts": prompts["role"],
        "scene_prompts": prompts["scene"],
        "prompt_composition": policy.composition,
        "prompt_order": policy.order or order,
        "user": _user(cast, sections.get("user-persona"), report),
    }


def _refuse_extensions(cast: RoleSettings, report: Report) -> None:
    for key, table in unknown_keys(cast):
        if key[0] in ("agents", "scenes"):
            warn_unknown(key, list(type(table).model_fields), report)
        elif key[0] == "user" or not (
            key[1] in (*_DESCRIPTIVE, "verifier", "oracle") or str(key[1]).startswith("x-")
        ):
            report.add(
                "unsupported",
                key,
                "would change how the task runs, and is not supported. Remove it to run without.",
            )
    for name, team in cast.benchflow.teams.items():
        handoff = team.get("handoff")
        plain = isinstance(handoff, dict) and all(v in _PLAIN_HANDOFF.get(k, []) for k, v in handoff.items())
        if not plain or len(team) > 1:
            report.add(
                "unsupported",
                ("benchflow", "teams", name),
                "only a sequential handoff in a shared workspace can run.",
            )


def _role(name: str, role: _Role, folder: Folder, report: Report) -> Role:
    values = {key: getattr(role, key) for key in _Role.model_fields}
    skills = _skills(role.skills_dir, ("agents", "roles", name, "skills_dir"), folder, report)
    return Role(name, **{**values, "skills_dir": skills})


def _scene(index: int, scene: _Scene, roles: dict[str, Role], folder: Folder, report: Report) -> Scene:
    key: Key = ("scenes", index)
    speakers = [turn.role for turn in scene.turns]
    names = list(dict.fromkeys(scene.roles or speakers or roles))
    if not names:
        raise report.error(key, "has no roles. Declare one under `agents.roles`.")
    for name in (*names, *speakers):
        if name not in roles or name not in names:
            where = "`agents.roles`" if name not in roles else "the scene's `roles`"
            raise report.error(
                key, f"the role {name!r} is not in {where}. Add it there, or check its spelling."
            )
    return Scene(
        name=scene.name or f"scene-{index}",
        roles=[roles[name] for name in names],
        turns=[Turn(turn.role, turn.prompt) for turn in scene.turns] or [Turn(name) for name in names],
        skills_dir=_skills(scene.skills_dir, (*key, "skills_dir"), folder, report),
        parallel_group=scene.parallel_group,
    )


def _skills(path: str | None, key: Key, folder: Folder, report: Report) -> Path | str | None:
    """A `Path` for a folder of the task's. An absolute path is the sandbox's, and stays text."""
    if path is None or path.startswith("/"):
        return path
    found = folder.folder(path)
    if found is None:
        report.add(
            "unsupported", key, f"the task has no folder {path!r}. Add it, or give a path in the sandbox."
        )
    return found.path if found else None


def _user(cast: RoleSettings, persona: str | None, report: Report) -> SimulatedUser | None:
    if cast.user is None and cast.benchflow.nudges is None and not persona:
        return None
    user = cast.user or _User()
    limits = [cast.benchflow.nudges.nudge_budget if cast.benchflow.nudges else None]
    if user.stop_rule is not None:
        match = re.search(r"(?:^|-)([1-9]\d{0,5})-rounds?$", user.stop_rule)
        limits.append(int(match[1]) if match else None)
        if match is None:
            report.add(
                "unsupported", ("user", "stop_rule"), "should end in a count, like `done-or-3-rounds`."
            )
    return SimulatedUser(
        model=None if user.model in ("scripted", "deterministic") else user.model,
        max_rounds=min(filter(None, limits), default=SimulatedUser.max_rounds),
        private_facts=user.private_facts,
        persona=persona or None,
    )
