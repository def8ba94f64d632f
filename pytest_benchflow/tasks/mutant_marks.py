"""What a task's author has said of its mutants, under `metadata.x-mutants`."""

import re
from fnmatch import fnmatchcase

from pydantic import BaseModel, ConfigDict, ValidationError

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import explain_invalid, file_error
from pytest_benchflow.tasks.model import Task

#: The NAME of each `--agent harmless:NAME`.
HARMLESS_CHANGES = ("final-newline", "json-key-order", "comment", "extra-file")
#: The pattern of a mutant's id.
MUTANT_ID = r"[a-z-]+-[0-9a-f]{6}"


class MutantMarks(BaseModel):
    """The mutants that are still right, and the changes that are not harmless here, each with the reason."""

    model_config = ConfigDict(extra="forbid")

    #: By a mutant's id, or by a pattern of absolute paths, which stands for all damage to those files.
    harmless: dict[str, str] = {}
    #: By the name of a harmless change.
    forbidden: dict[str, str] = {}

    def leaves_alone(self, path: str) -> bool:
        """Whether a pattern says that no damage to this file or folder matters."""
        return any(fnmatchcase(path, pattern) for pattern in self.harmless if pattern.startswith("/"))


def mutant_marks(task: Task) -> MutantMarks:
    """Read a task's marks. Raises `TaskError` where they have another form."""
    try:
        marks = MutantMarks.model_validate(task.metadata.get("x-mutants") or {})
    except ValidationError as error:
        raise _bad_marks(
            task,
            f"{explain_invalid(error).rstrip('.')}. It takes the tables `harmless` and `forbidden`, "
            "in which each name has its reason as text.",
        ) from None
    for name in marks.harmless:
        if not name.startswith("/") and not re.fullmatch(MUTANT_ID, name):
            example = "Give an id such as number-3fa9c1, or an absolute path such as /app/*.log."
            raise _bad_marks(task, f"{name!r:.100} under `harmless` names no mutant. {example}")
    for name in marks.forbidden:
        if name not in HARMLESS_CHANGES:
            choices = f"Choose from: {', '.join(HARMLESS_CHANGES)}."
            raise _bad_marks(task, f"{name!r:.100} under `forbidden` names no harmless change. {choices}")
    return marks


def _bad_marks(task: Task, problem: str) -> Exception:
    return file_error(TaskError, task.manifest, f"metadata.x-mutants: {problem}")
