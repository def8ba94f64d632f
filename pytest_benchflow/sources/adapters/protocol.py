"""What an adapter is: a function from a benchmark's files to conversions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.tasks.write import write_task


@dataclass(frozen=True)
class Conversion:
    """One task that an adapter yields, not yet written to disk.

    If it has a `problem`, that is reported and nothing is written.
    """

    name: str
    #: The task's settings, spelled as in `task.toml`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    instruction: str = ""
    #: Paths in the task's folder, each with its content, or a file or folder to copy.
    files: Mapping[str, str | bytes | Path] = field(default_factory=dict)
    #: What the conversion could not verify, in sentences.
    unverified: Sequence[str] = ()
    problem: str | None = None

    def write(self, folder: Path) -> None:
        """Write the task into a new or empty folder."""
        try:
            write_task(folder, self.settings, self.instruction, self.files)
        except OSError as error:
            raise TaskError(f"The files of {folder} cannot be written ({error.strerror or error}).") from None


#: Called with the source, which is None where the user gave none, and each `--option` as a keyword.
Adapter = Callable[..., Iterable[Conversion]]
