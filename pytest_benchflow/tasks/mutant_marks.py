"""What a task's author has said of its mutants, under `metadata.x-mutants`."""

from fnmatch import fnmatchcase

from pydantic import BaseModel, ConfigDict, ValidationError

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import explain_invalid
from pytest_benchflow.tasks.model import Task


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
        return MutantMarks.model_validate(task.metadata.get("x-mutants") or {})
    except ValidationError as error:
        raise TaskError(
            f"{task.manifest}: metadata.x-mutants: {explain_invalid(error).rstrip('.')}. It takes the tables "
            "`harmless` and `forbidden`, in which each name has its reason as text."
        ) from None
