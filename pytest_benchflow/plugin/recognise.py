"""Recognising folders that are collected as a whole, and keeping pytest from importing their Python."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest

from pytest_benchflow.core.layout import JOB
from pytest_benchflow.tasks.detect import MANIFESTS, find_manifest

#: Datasets and hosted environments get a folder here, under the rootdir, where the suite's conftest
#: applies and node ids are stable.
LINKS = ".benchflow"
HOSTED = "hosted.json"


def _find_evals(folder: Path) -> Path | None:
    """Only `evals/` is collected as a whole, so that a skill's own tests are still found."""
    if folder.name != "evals":
        return None
    file = folder / "evals.json"
    return file if os.path.isfile(file) and os.path.isfile(folder.parent / "SKILL.md") else None  # noqa: PTH113


def _find_hosted(folder: Path) -> Path | None:
    return folder / HOSTED if folder.parts[-2:-1] == (LINKS,) and (folder / HOSTED).is_file() else None


#: For each kind of folder: what finds its manifest (standard library only), and the manifest's collector.
KINDS: list[tuple[Callable[[Path], Path | None], str]] = [
    (find_manifest, "pytest_benchflow.plugin.collection.tasks:TaskFile"),
    (_find_evals, "pytest_benchflow.plugin.collection.evals:EvalsFile"),
    (_find_hosted, "pytest_benchflow.plugin.collection.hosted:HostedFile"),
]

#: pytest's own `norecursedirs`, but for hidden folders. Each is a fair name for a task.
_HABITS = ("*.egg", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}")


class Found(NamedTuple):
    manifest: Path
    collector: str


def recognise(folder: Path) -> Found | None:
    return next((Found(manifest, name) for find, name in KINDS if (manifest := find(folder))), None)


def is_job(folder: Path) -> bool:
    """Another tool's `job.json` must not hide the tests beside it."""
    try:
        record = folder / JOB
        if not record.is_file():
            return False
        with record.open("rb") as file:
            return b'"pytest-benchflow"' in file.read(200)
    except OSError:
        return False


def shield(config: pytest.Config, folder: Path) -> None:
    """pytest does not import a conftest when a plugin already bears its path as a name."""
    conftest = os.path.join(folder, "conftest.py")  # noqa: PTH118
    if os.path.isfile(conftest) and not config.pluginmanager.has_plugin(conftest):  # noqa: PTH113
        blank = ModuleType("conftest")
        blank.__file__ = conftest
        config.pluginmanager.register(blank, conftest)


def shield_initial_conftests(config: pytest.Config) -> None:
    """At its start pytest loads the conftests of its arguments, their parents and their `test*` children."""
    tasks: dict[Path, bool] = {}
    for anchor in _anchors(config):
        inside = False
        for folder in (*reversed(anchor.parents), anchor):
            if folder not in tasks:
                tasks[folder] = _is_closed(config, folder)
            if inside := inside or tasks[folder]:
                shield(config, folder)


def _anchors(config: pytest.Config) -> Iterator[Path]:
    here = config.invocation_params.dir
    names = [str(arg).partition("::")[0] for arg in config.known_args_namespace.file_or_dir]
    names += [name for pattern in config.getini("testpaths") for name in glob.iglob(pattern, recursive=True)]  # noqa: PTH207
    for path in {here, *(_absolute(here, name) for name in names)}:
        yield path
        if os.path.isdir(path):  # noqa: PTH112
            yield from path.glob("test*")


def _absolute(here: Path, name: str) -> Path:
    """As pytest does it: without following links."""
    return Path(os.path.abspath(here / name))  # noqa: PTH100


def _is_closed(config: pytest.Config, folder: Path) -> bool:
    """A project with an ini file of its own, somewhere inside a task, is the user's business."""
    if config.inipath and folder in config.inipath.parent.parents:
        return False
    return recognise(folder) is not None or is_job(folder)


def refuse_inner_paths(config: pytest.Config) -> None:
    """pytest itself would say no more than "not found"."""
    paths = {_absolute(config.invocation_params.dir, arg.partition("::")[0]) for arg in config.args}
    closed = {
        folder for folder in {up for path in paths for up in path.parents} if _is_closed(config, folder)
    }
    for path in sorted(paths):
        folder = next((up for up in reversed(path.parents) if up in closed), None)
        found = folder and recognise(folder)
        if folder is None or (found and found.manifest == path) or not os.path.lexists(path):
            continue
        if not found:
            raise pytest.UsageError(
                f"{path} is inside the job {folder}, whose files agents wrote and are never run on the host. "
                f"To see its results: pytest-benchflow results {folder}"
            )
        if path.parent == folder and path.name in MANIFESTS:
            raise pytest.UsageError(
                f"{path} is not collected, because {found.manifest.name} beside it is the task's manifest. "
                f"Run: pytest {found.manifest}"
            )
        raise pytest.UsageError(
            f"{path} is inside the task {folder}, whose files run in its sandbox.\n"
            f"Run the task: pytest {folder}\n"
            "To run these files on this machine anyway, add -p no:benchflow."
        )


@contextmanager
def without_default_norecursedirs(config: pytest.Config) -> Iterator[None]:
    """Suspend pytest's default `norecursedirs`, and no other way of ignoring a folder."""
    patterns = config.getini("norecursedirs")
    original = list(patterns)
    patterns[:] = [pattern for pattern in patterns if pattern not in _HABITS]
    try:
        yield
    finally:
        patterns[:] = original
