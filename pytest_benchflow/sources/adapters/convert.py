"""Running an adapter: each of its tasks is written and linted, and gets an entry in the report."""

import inspect
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel

from pytest_benchflow.core.errors import BenchError, ConfigError, TaskError
from pytest_benchflow.core.names import slug
from pytest_benchflow.core.registry import Registry
from pytest_benchflow.sources.adapters.protocol import Adapter, Conversion
from pytest_benchflow.tasks.check import check_task

ADAPTERS = Registry(
    "adapter",
    "adapters",
    {
        "harvey-lab": "pytest_benchflow.sources.adapters.harvey:convert",
        "programbench": "pytest_benchflow.sources.adapters.programbench:convert",
    },
)


class Converted(BaseModel):
    """One entry of a conversion's report: whether a task was written, and what was not verified of it."""

    name: str
    written: bool = False
    problem: str | None = None
    unverified: list[str] = []


def convert_benchmark(
    name: str, source: Path | None, output: Path, options: Mapping[str, str], only: Sequence[str] = ()
) -> Iterator[Converted]:
    """Run the adapter `name`, write its tasks into `output`, and yield an entry for each.

    `only` holds glob patterns that pick tasks by the names of their folders.
    """
    adapter: Adapter = ADAPTERS.load(name)
    if source and not source.exists():
        raise ConfigError(f"{source}: does not exist. Check the path.")
    signature = inspect.signature(adapter)
    try:
        signature.bind(source, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "none"
        raise ConfigError(f"--option: {name} {error}. Its options are: {known}.") from None
    for task in adapter(source, **options):
        folder = output / slug(task.name, limit=120)
        if not only or any(fnmatchcase(folder.name, pattern) for pattern in only):
            try:
                _write_checked(task, folder)
                yield Converted(name=folder.name, written=True, unverified=list(task.unverified))
            except BenchError as error:
                yield Converted(name=folder.name, problem=str(error))


def _write_checked(task: Conversion, folder: Path) -> None:
    """Write a task to `folder`, provided that `check` finds nothing worse than a note in it."""
    if task.problem:
        raise TaskError(task.problem)
    if folder.exists():
        raise TaskError(f"{folder} already exists. Remove it, or choose another --output.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        task.write(draft)
        if found := [each for each in check_task(draft) if each.level != "note"]:
            raise TaskError(f"`check` refuses it: {found[0].path.name}: {found[0].message}")
        draft.rename(folder)
