"""The record of how a job was started, `start.json`, and whether this user's runs wrote it."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text, to_json, write_atomically
from pytest_benchflow.core.result import FORMAT_VERSION, refuse_later_format

JOB_START = "start.json"


def tasks_digest(task_paths: Iterable[str]) -> str:
    """The `JobStart.tasks_digest` of a job with these tasks."""
    return hashlib.sha256(ascii(sorted(task_paths)).encode()).hexdigest()


class StartArgument(BaseModel):
    """One option on pytest's command line, with its value."""

    model_config = ConfigDict(frozen=True)

    #: As in `-n` or `--bench-agent`.
    option: str
    #: A path in the checkout starts at the folder that pytest was started in.
    value: str | None = None
    #: For each `[redacted]` in the value, the variable that holds the secret, or "" where none does.
    secrets: tuple[str, ...] = ()


class JobStart(BaseModel):
    """How pytest was started for a job, as stored in `start.json`. Its rollouts are in `job.json`."""

    schema_version: int = FORMAT_VERSION
    #: The `run_id` of the run that wrote it.
    run_id: str | None = None
    #: The folder that pytest was started in, from the job's folder.
    folder: str
    #: Where that folder has been, with the latest place last.
    places: list[str] = []
    #: Stands for the paths of the tasks in `job.json`, as they were when this was written.
    tasks_digest: str = ""
    #: Whether Python imported from that folder, as under `python -m pytest`.
    imports_from_folder: bool = False
    #: pytest's rootdir and its ini file, from that folder.
    rootdir: str = "."
    ini_file: str | None = None
    #: Those of the command line and of `PYTEST_ADDOPTS`, less those that only choose among the rollouts.
    arguments: list[StartArgument] = []

    @classmethod
    def read(cls, job: Path) -> Self | None:
        """Load a job's record, if it has one. Raises `ConfigError` if that is damaged or too new."""
        path = job / JOB_START
        if not path.exists():
            return None
        try:
            record = cls.model_validate_json(text := read_text(path))
        except ValidationError:
            record = None
        if record is None or "\\u0000" in text:
            raise ConfigError(
                f"{path}: is not the record of a job's start. Restore it, or delete it to resume from the "
                "rollouts' settings."
            )
        refuse_later_format(path, record.schema_version)
        return record

    def write(self, job: Path, *, is_own: bool) -> None:
        """Save the record in a job's folder. With `is_own`, the user's cache notes it as the user's."""
        data = to_json(self.model_dump(mode="json"), indent=1)
        if is_own:
            self.model_validate_json(data)._mark().touch()
        write_atomically(job / JOB_START, data)

    @property
    def is_own(self) -> bool:
        """Whether a run of this user's wrote just this record. Any other may be somebody else's work."""
        with suppress(OSError):
            return self._mark().is_file()
        return False

    def _mark(self) -> Path:
        content = to_json(self.model_dump(mode="json", exclude_defaults=True))
        return cache_dir("started-jobs") / hashlib.sha256(content).hexdigest()
