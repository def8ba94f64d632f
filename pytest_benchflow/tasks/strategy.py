"""Reading how a task is scored: the default strategy of `verifier.md`, or the manifest's judge."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.tasks.document import first_body_line, split_front_matter, split_sections
from pytest_benchflow.tasks.folder import TaskFolder
from pytest_benchflow.tasks.model import Strategy, StrategyType
from pytest_benchflow.tasks.problems import KeyPath, SettingsReport
from pytest_benchflow.tasks.review import warn_unknown
from pytest_benchflow.tasks.settings import Judge, Table, unknown_keys
from pytest_benchflow.tasks.values import RelativePath

_REQUIRED_KEYS = {
    "script": ("command",),
    "llm-judge": ("rubric",),
    "reward-kit": ("root",),
    "agent-judge": ("role", "inputs"),
    "ors-episode": ("inputs",),
}
_REWARD_FILES = {"reward_text": "/logs/verifier/reward.txt", "reward_json": "/logs/verifier/reward.json"}


class _Strategy(Table):
    """An entry of `verifier.strategies`. `model.Strategy` explains the keys."""

    type: StrategyType
    command: str | None = None
    rubric: RelativePath | None = None
    model: str | None = None
    input_dir: str = "/app"
    context: str | None = None
    context_file: RelativePath | None = None
    root: RelativePath | Literal[".", "./"] | None = None
    entrypoint: RelativePath = "reward.py"
    criteria: RelativePath | None = None
    role: str | None = None
    inputs: tuple[str, ...] = ()
    isolation: Literal["verifier-only"] = "verifier-only"
    format: Literal["auto", "json", "jsonl"] = "auto"

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if missing := [name for name in _REQUIRED_KEYS[self.type] if not getattr(self, name)]:
            raise ValueError(f"a strategy of type {self.type} needs `{missing[0]}`. Add it")
        if self.context and self.context_file:
            raise ValueError("give `context` or `context_file`, not both")
        return self


class _Outputs(Table):
    """The `verifier.outputs` table of verifier.md."""

    reward_text: str = _REWARD_FILES["reward_text"]
    reward_json: str = _REWARD_FILES["reward_json"]
    aggregate_policy: dict[str, Any] | None = None


class _Verifier(Table):
    """The `verifier` table in the front matter of verifier.md."""

    default_strategy: str | None = None
    strategies: dict[str, _Strategy] = Field(min_length=1)
    outputs: _Outputs | None = None


def read_strategy(path: Path, tests: TaskFolder, task_report: SettingsReport) -> Strategy:
    """Read the default strategy of the `verifier.md` at `path`. Problems go to `task_report`."""
    report, settings, body = split_front_matter(read_text(path, TaskError), path)
    # From here on the two reports share one list, so that problems in verifier.md reach the task's.
    task_report.problems += report.problems
    report.problems = task_report.problems
    verifier = report.validate(_Verifier, settings.get("verifier") or {}, ("verifier",))
    name = verifier.default_strategy or next(iter(verifier.strategies))
    if name not in verifier.strategies:
        raise report.error(
            ("verifier", "default_strategy"),
            f"names no strategy. Choose from {', '.join(verifier.strategies)}.",
        )
    chosen = verifier.strategies[name]
    outputs = verifier.outputs or _Outputs()
    key: KeyPath = ("verifier", "strategies", name)
    for unknown, table in unknown_keys(chosen, key):
        warn_unknown(unknown, list(type(table).model_fields), report)
    for output, usual_path in _REWARD_FILES.items():
        if getattr(outputs, output) != usual_path:
            report.add(
                "unsupported",
                ("verifier", "outputs", output),
                f"rewards are read from {usual_path}. Write it there.",
            )
    _, sections = split_sections(body, path, first_body_line(report))
    brief = sections.get(f"role:{chosen.role}")
    if chosen.type == "agent-judge" and not brief:
        raise report.error(
            (*key, "role"), f"has no brief. Add a `## role:{chosen.role}` section below the settings."
        )
    required_files = {
        "rubric": chosen.rubric if chosen.type == "llm-judge" else None,
        "context_file": chosen.context_file,
    }
    if chosen.type == "reward-kit":
        required_files |= {"entrypoint": f"{chosen.root}/{chosen.entrypoint}", "criteria": chosen.criteria}
    for field, file in required_files.items():
        if file and not tests.file(file):
            report.add("unsupported", (*key, field), f"{tests.path / file} is missing. Add it.")
    copied_fields = {
        "type",
        "command",
        "model",
        "input_dir",
        "root",
        "entrypoint",
        "criteria",
        "role",
        "inputs",
        "format",
    }
    return Strategy(
        name=name,
        rubric=tests.file(chosen.rubric) if chosen.rubric else None,
        context=tests.text(chosen.context_file) if chosen.context_file else chosen.context,
        brief=brief,
        aggregate_policy=outputs.aggregate_policy or {},
        **chosen.model_dump(include=copied_fields),
    )


def judge_strategy(
    judge: Judge, folder: TaskFolder, tests: TaskFolder | None, report: SettingsReport
) -> Strategy:
    """The strategy that `verifier.type = "llm-judge"` in a manifest stands for."""
    rubric = folder.file(judge.rubric_path)
    first, _, rest = judge.rubric_path.partition("/")
    if rubric is None and tests and first in ("tests", "verifier"):
        rubric = tests.file(rest)
    if rubric is None:
        report.add(
            "unsupported", ("verifier", "judge", "rubric_path"), f"{judge.rubric_path} is missing. Add it."
        )
    return Strategy(
        name="llm-judge",
        type="llm-judge",
        rubric=rubric,
        model=judge.model,
        input_dir=judge.input_dir,
        context=judge.context or None,
    )
