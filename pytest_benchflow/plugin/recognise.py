"""Recognising folders that are collected as a whole, and keeping pytest from importing their Python."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple

import pytest

from pytest_benchflow.core.layout import JOB
from pytest_benchflow.plugin import compat
from pytest_benchflow.tasks.detect import MANIFESTS, find_manifest

#: Datasets and hosted environments get a folder here, under the rootdir, where the suite's conftest
#: applies and node ids are stable.
SOURCES_DIR = ".benchflow"
HOSTED_MANIFEST = "hosted.json"

#: What a manifest describes. `collection/directory.py` has a collector for each.
ManifestKind = Literal["task", "evals", "hosted"]

#: A job's record names the tool that wrote it within this many bytes of its start.
_JOB_HEADER_BYTES = 200


def _find_evals(folder: Path) -> Path | None:
    """Find a skill's `evals.json`. Only `evals/` is collected as a whole, so its other tests are found."""
    if folder.name != "evals":
        return None
    file = folder / "evals.json"
    return file if os.path.isfile(file) and os.path.isfile(folder.parent / "SKILL.md") else None  # noqa: PTH113


def _find_hosted(folder: Path) -> Path | None:
    """Find the manifest that `task_sources.py` wrote for a hosted environment."""
    if folder.parts[-2:-1] != (SOURCES_DIR,):
        return None
    file = folder / HOSTED_MANIFEST
    return file if file.is_file() else None


#: For each kind of folder, what finds its manifest. These use only the standard library.
_MANIFEST_FINDERS: dict[ManifestKind, Callable[[Path], Path | None]] = {
    "task": find_manifest,
    "evals": _find_evals,
    "hosted": _find_hosted,
}

#: pytest's own `norecursedirs`, but for hidden folders. Each is a fair name for a task.
_DEFAULT_NORECURSEDIRS = ("*.egg", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}")


class FoundManifest(NamedTuple):
    """The file that makes a folder a task, a skill's evals or a hosted environment."""

    path: Path
    kind: ManifestKind


def recognise(folder: Path) -> FoundManifest | None:
    """Return the folder's manifest, if it is one of the kinds that the plugin collects as a whole."""
    for kind, find in _MANIFEST_FINDERS.items():
        if path := find(folder):
            return FoundManifest(path, kind)
    return None


def is_job(folder: Path) -> bool:
    """Whether the folder holds a job of ours. Another tool's `job.json` must not hide the tests beside it."""
    try:
        record = folder / JOB
        if not record.is_file():
            return False
        with record.open("rb") as file:
            return b'"pytest-benchflow"' in file.read(_JOB_HEADER_BYTES)
    except OSError:
        return False


def block_initial_conftests(config: pytest.Config) -> None:
    """Keep pytest, as it starts, from importing any conftest that is inside a task or a job.

    It loads the conftests of its arguments, of their parents and of their `test*` children.
    """
    is_whole: dict[Path, bool] = {}
    for start in _initial_conftest_paths(config):
        inside = False
        for folder in (*reversed(start.parents), start):
            if folder not in is_whole:
                is_whole[folder] = _is_collected_whole(config, folder)
            inside = inside or is_whole[folder]
            if inside:
                compat.block_conftest(config, folder)


def _initial_conftest_paths(config: pytest.Config) -> Iterator[Path]:
    """Yield each path from which pytest may search upwards for conftests as it starts."""
    here = config.invocation_params.dir
    names = [str(arg).partition("::")[0] for arg in compat.early_path_arguments(config)]
    for pattern in config.getini("testpaths"):
        names += glob.iglob(pattern, recursive=True)  # noqa: PTH207
    for path in {here, *(_absolute(here, name) for name in names)}:
        yield path
        if os.path.isdir(path):  # noqa: PTH112
            yield from path.glob("test*")


def _absolute(here: Path, name: str) -> Path:
    """Make a path absolute as pytest does: without following links."""
    return Path(os.path.abspath(here / name))  # noqa: PTH100


def _is_collected_whole(config: pytest.Config, folder: Path) -> bool:
    """Whether the folder is a task or a job, whose files pytest must not collect one by one.

    It does not count when the run's ini file is in a folder below it: that is a project of the user's.
    """
    if config.inipath and folder in config.inipath.parent.parents:
        return False
    return recognise(folder) is not None or is_job(folder)


def refuse_inner_paths(config: pytest.Config) -> None:
    """Raise a usage error for an argument inside a task or a job. pytest would only say "not found"."""
    paths = {_absolute(config.invocation_params.dir, arg.partition("::")[0]) for arg in config.args}
    ancestors = {parent for path in paths for parent in path.parents}
    collected_whole = {folder for folder in ancestors if _is_collected_whole(config, folder)}
    for path in sorted(paths):
        outermost = next((parent for parent in reversed(path.parents) if parent in collected_whole), None)
        if outermost is not None and os.path.lexists(path):
            _refuse_unless_manifest(path, outermost)


def _refuse_unless_manifest(path: Path, folder: Path) -> None:
    """Raise the usage error for `path`, which is inside the task or job `folder`."""
    manifest = recognise(folder)
    if manifest is None:
        raise pytest.UsageError(
            f"{path} is inside the job {folder}, whose files agents wrote and are never run on the host. "
            f"To see its results: pytest-benchflow results {folder}"
        )
    if path == manifest.path:
        return
    if path.parent == folder and path.name in MANIFESTS:
        raise pytest.UsageError(
            f"{path} is not collected, because {manifest.path.name} beside it is the task's manifest. "
            f"Run: pytest {manifest.path}"
        )
    raise pytest.UsageError(
        f"{path} is inside the task {folder}, whose files run in its sandbox.\n"
        f"Run the task: pytest {folder}\n"
        "To run these files on this machine anyway, add -p no:benchflow."
    )


def without_default_norecursedirs(config: pytest.Config) -> AbstractContextManager[None]:
    """Suspend pytest's default `norecursedirs`, and no other way of ignoring a folder."""
    return compat.ini_list_without(config, "norecursedirs", _DEFAULT_NORECURSEDIRS)
