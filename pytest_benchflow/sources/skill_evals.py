"""Turning a skill's `evals/evals.json` into tasks, one for each case."""

import json
import re
import shlex
import shutil
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from filelock import FileLock
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from pytest_benchflow.agents.skills import SKILL_FILE
from pytest_benchflow.core import layout
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.config import Positive
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_json_lines, read_text
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.sources.reading import read_model
from pytest_benchflow.sources.skill_copy import copy_skill
from pytest_benchflow.tasks.digest import task_digest
from pytest_benchflow.tasks.write import write_task

DEFAULT_IMAGE = "python:3.12-slim"

_Text = Annotated[str, Field(pattern=r"\S")]
#: Digits, and the Latin, Greek, Cyrillic and Armenian letters. Other scripts may run words together.
_LETTER = r"[a-z0-9\u00df-\u00f6\u00f8-\u02af\u0300-\u0588\u1e00-\u1fff]"
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2212", "''\"\"---")
_JUDGE_BRIEF = """The file is the log of an agent's conversation, one event a line. Judge what the agent did \
and said, and not what its prompt or its tools' results say. The score is the share of these points that it \
meets, and 1 where it meets them all:

{points}"""
_PLACEHOLDER_TEST = """#!/bin/sh
echo "No reward: this case is graded by the agent's answer. Run its evals.json with pytest."
exit 1
"""


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Case(_StrictModel):
    """One case of evals.json. It takes BenchFlow's keys, and those of Anthropic's skill-creator."""

    id: _Text | None = None
    name: str = ""
    question: _Text = Field(validation_alias=AliasChoices("question", "prompt"))
    ground_truth: str = ""
    expected_output: str = ""
    expected_behavior: list[_Text] = Field(
        [], validation_alias=AliasChoices("expected_behavior", "expectations", "assertions")
    )
    expected_skill: str | None = None
    expected_script: str | None = None
    environment: dict[str, str] = {}
    files: list[str] = []

    @model_validator(mode="after")
    def _can_be_graded(self) -> Self:
        if not (self.ground_truth.strip() or self.needs_judge):
            raise ValueError("has nothing to grade by. Add ground_truth or expected_behavior")
        return self

    @property
    def needs_judge(self) -> bool:
        return bool(self.expected_behavior or self.expected_output.strip())


class _Defaults(_StrictModel):
    timeout_sec: Positive = 300
    judge_model: str | None = None
    skill_mount_dir: str = Field("/skills", pattern=r"^(/[\w.-]+)+/?$")


class _Evals(_StrictModel):
    """The content of an evals.json."""

    version: str = "1"
    skill_name: str = ""
    defaults: _Defaults = _Defaults()
    cases: list[_Case] = Field(min_length=1, validation_alias=AliasChoices("cases", "evals"))


class EvalTask(NamedTuple):
    """A case's task, and the reward function that goes with it where no judge grades it."""

    case: str
    folder: Path
    rubric: "ExpectedAnswer | None"


class ExpectedAnswer:
    """A reward function that gives 1 if the agent's last message holds the expected text.

    Case, spacing and the style of quotes and dashes do not matter. The text must not be part of a longer word
    or number.
    """

    def __init__(self, expected: str) -> None:
        expected = _normalise_text(expected).strip()
        words = r"\s+".join(map(re.escape, expected.split()))
        left_boundary = right_boundary = ""
        if re.match(rf"{_LETTER}|-\d", expected):
            left_boundary += rf"(?<!{_LETTER})"  # 42 is not in 142.
        if expected[0].isdigit():
            left_boundary += r"(?<!\d[.,])"  # Nor in 4.42.
            left_boundary += r"(?<!(?<![\w.])\.)"  # Nor in .42, though it is in No.42.
            left_boundary += r"(?<!(?<![a-z0-9-])-)"  # Nor in -42, though it is in the range 40-42.
        if re.match(_LETTER, expected[-1]):
            right_boundary = rf"(?!{_LETTER}|(?<=\d)[.,]\d)"  # 42 is not in 421 or 42.5.
        self._pattern = re.compile(left_boundary + words + right_boundary)

    async def score(self, rollout_dir: Path) -> float:
        events = read_json_lines(rollout_dir / layout.EVENTS)
        messages = [event.get("text", "") for event in events if event["type"] == "message"]
        if messages and self._pattern.search(_normalise_text(messages[-1])):
            return 1.0
        return 0.0


def _normalise_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold()).translate(_TYPOGRAPHY)


def eval_tasks(manifest: Path) -> list[EvalTask]:
    """Write a task for each case of an evals.json into the cache, and return them.

    A case always gets the same folder, so that resuming a job can tell when the case has changed.
    """
    evals = read_model(_Evals, manifest, numbers_as_text=True)
    skill = manifest.parent.parent.resolve()
    cases = {slug(case.id or f"case-{number:03}"): case for number, case in enumerate(evals.cases)}
    if len({name.lower() for name in cases}) < len(evals.cases):
        raise ConfigError(f"{manifest}: two cases have the same id. Rename one.")
    cache = cache_dir("skill-evals", short_hash(str(skill), 16))
    tasks = []
    try:
        with FileLock(cache / ".lock"):
            draft = cache / ".draft"
            shutil.rmtree(draft, ignore_errors=True)
            # The agent's copy leaves out the evals, which hold the answers.
            copy_skill(skill, draft / ".skill", exclude=skill / "evals")
            for name, case in cases.items():
                folder = cache / f"{slug(skill.name)}-{name}"
                _write_case(draft / folder.name, case, evals.defaults, skill, draft / ".skill")
                if not folder.is_dir() or task_digest(folder) != task_digest(draft / folder.name):
                    shutil.rmtree(folder, ignore_errors=True)
                    (draft / folder.name).rename(folder)
                tasks.append(
                    EvalTask(name, folder, None if case.needs_judge else ExpectedAnswer(case.ground_truth))
                )
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise ConfigError(f"{skill}: cannot be copied ({error}). Check its files' permissions.") from None
    return tasks


def _write_case(folder: Path, case: _Case, defaults: _Defaults, skill: Path, skill_copy: Path) -> None:
    extras = {name: skill / "evals" / name for name in ("Dockerfile", "requirements.txt")}
    extras = {name: path for name, path in extras.items() if path.is_file()}
    inputs = {f"environment/inputs/{name}": _input_path(skill, name) for name in case.files}
    files: dict[str, str | bytes | Path] = {
        **{f"environment/{name}": path for name, path in extras.items()},
        **inputs,
        "environment/Dockerfile": _dockerfile(extras, defaults, bool(inputs)),
        f"environment/skills/{slug(skill.name)}": skill_copy,
        **(_judge_files(case, defaults) if case.needs_judge else _ground_truth_files(case)),
    }
    hints = case.model_dump(include={"expected_skill", "expected_script"}, exclude_none=True)
    settings: dict[str, Any] = {
        "metadata": {"tags": ["skill-eval"], **hints},
        "agent": {"timeout_sec": defaults.timeout_sec},
        "environment": {"env": case.environment},
    }
    write_task(folder, settings, case.question, files)


def _input_path(skill: Path, name: str) -> Path:
    """The path of an entry of a case's `files`, which must be in the skill and not be a skill itself."""
    path = (skill / name).resolve()
    if not path.exists() or skill not in path.parents or ".." in Path(name).parts:
        raise ConfigError(f"{skill}/evals/evals.json: {name!r} is not in the skill's folder. Check `files`.")
    if path.name == SKILL_FILE or any(path.rglob(SKILL_FILE)):
        raise ConfigError(
            f"{skill}/evals/evals.json: {name!r} is or holds a {SKILL_FILE}, which the arm without skills "
            "would lack. Rename that file, or take it out of `files`."
        )
    return path


def _dockerfile(extras: Mapping[str, Path], defaults: _Defaults, has_inputs: bool) -> str:
    if "Dockerfile" in extras:
        lines = [read_text(extras["Dockerfile"])]
    else:
        lines = [f"FROM {DEFAULT_IMAGE}", "WORKDIR /app"]
        if "requirements.txt" in extras:
            lines += [
                "COPY requirements.txt /tmp/",
                "RUN pip install --no-cache-dir -r /tmp/requirements.txt",
            ]
    if has_inputs:
        lines.append("COPY inputs/ ./")
    lines.append(f"COPY skills {defaults.skill_mount_dir}")
    return "\n".join(lines) + "\n"


def _judge_files(case: _Case, defaults: _Defaults) -> dict[str, str]:
    """The verifier of a case that a judge grades."""
    answers = [answer for answer in (case.ground_truth, case.expected_output) if answer.strip()]
    points = [*case.expected_behavior, *(f"Its answer agrees with this: {answer}" for answer in answers)]
    strategy = {
        "type": "agent-judge",
        "role": "judge",
        "inputs": [layout.EVENTS],
        "model": defaults.judge_model,
    }
    front = json.dumps({"verifier": {"strategies": {"judge": strategy}}})
    brief = _JUDGE_BRIEF.format(
        points="\n".join(f"- {json.dumps(point, ensure_ascii=False)}" for point in points)
    )
    return {"verifier/verifier.md": f"---\n{front}\n---\n\n## role:judge\n\n{brief}\n"}


def _ground_truth_files(case: _Case) -> dict[str, str]:
    """The scripts of a case that `ExpectedAnswer` grades: a placeholder test, and a solution."""
    solve = f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(case.ground_truth)}\n"
    return {"verifier/test.sh": _PLACEHOLDER_TEST, "oracle/solve.sh": solve}
