"""The adapter for Harvey LAB: legal work on documents, which a judge grades one criterion at a time."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text, to_json
from pytest_benchflow.sources.adapters.protocol import Conversion
from pytest_benchflow.sources.reading import read_model

_OUTPUT = "/app/output"
_DOCKERFILE_BASE = """FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends pandoc poppler-utils \\
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir openpyxl pdfplumber python-docx python-pptx
"""
_DOCKERFILE_FOLDERS = f"WORKDIR /app\nCOPY documents /app/documents\nRUN mkdir -p {_OUTPUT}\n"
_UNVERIFIED = (
    "There is no reference solution, so nothing shows that the rubric can be met.",
    "The image was not built.",
    "The judge's prompt and the agent's tools are not Harvey's, and scores were not compared with theirs.",
)


class _Criterion(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = ""
    title: str = ""
    match_criteria: str = Field(pattern=r"\S")
    deliverables: list[str] = []

    @property
    def description(self) -> str:
        return f"{self.title}: {self.match_criteria}" if self.title else self.match_criteria


class _Task(BaseModel):
    """A `task.json` of Harvey LAB's."""

    title: str = ""
    work_type: str = ""
    tags: list[str] = []
    instructions: str = ""
    deliverables: dict[str, str] | list[str] = {}
    criteria: list[_Criterion] = Field(min_length=1)


def convert(source: Path | None, image: str = "", judge_model: str = "") -> Iterator[Conversion]:
    """Convert Harvey LAB's tasks. `source` is a checkout, or any folder of its tasks."""
    root = source / "tasks" if source and (source / "tasks").is_dir() else source
    files = sorted(root.rglob("task.json")) if root else []
    if root is None or not files:
        raise ConfigError(f"{source or 'The source'}: holds no task.json. Give a checkout of Harvey LAB.")
    for file in files:
        parts = file.parent.relative_to(root).parts or (root.resolve().name,)
        if "documents" not in parts:
            try:
                yield _convert_task("-".join(parts), file, image, judge_model)
            except ConfigError as error:
                yield Conversion("-".join(parts), problem=str(error))


def _convert_task(name: str, file: Path, image: str, judge_model: str) -> Conversion:
    task = read_model(_Task, file)
    documents = file.with_name("documents")
    if not documents.is_dir() or documents.is_symlink():
        raise ConfigError(f"{documents}: is not a folder. Restore it.")
    instructions = task.instructions.strip() or read_text(file.with_name("instructions.md"))
    # Criteria refer to deliverables by key. In a plain list, each file's name is its own key.
    if isinstance(task.deliverables, dict):
        file_names = task.deliverables
    else:
        file_names = {file_name: file_name for file_name in task.deliverables}
    criteria = [
        {
            "name": criterion.id or f"criterion-{number}",
            "description": criterion.description,
            "files": [file_names.get(key, key) for key in criterion.deliverables],
        }
        for number, criterion in enumerate(task.criteria, 1)
    ]
    graded = (file_names.get(key, key) for criterion in task.criteria for key in criterion.deliverables)
    listed = "".join(f"\n- `{name}`" for name in dict.fromkeys([*file_names.values(), *graded]))
    where = f"The documents are in `/app/documents`. Write your deliverables to `{_OUTPUT}`"
    where += f", under these names:\n{listed}" if listed else "."
    judge = {"rubric_path": "verifier/rubric.json", "input_dir": _OUTPUT, "context": task.title}
    if judge_model:
        judge["model"] = judge_model
    base = f"FROM {image}\n" if image else _DOCKERFILE_BASE
    return Conversion(
        name,
        settings={
            "metadata": {"title": task.title, "category": task.work_type, "tags": ["harvey-lab", *task.tags]},
            "agent": {"timeout_sec": 3600},
            "verifier": {
                "type": "llm-judge",
                "timeout_sec": max(600, 20 * len(criteria)),
                "judge": judge,
            },
        },
        instruction=f"{instructions}\n\n{where}",
        files={
            "environment/Dockerfile": base + _DOCKERFILE_FOLDERS,
            "environment/documents": documents,
            "verifier/rubric.json": to_json({"criteria": criteria}, indent=2),
        },
        unverified=_UNVERIFIED,
    )
