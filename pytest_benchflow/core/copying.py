"""Copying a folder of source files without the caches, keys and jobs that collect in it."""

import re
import shutil
from pathlib import Path

from pytest_benchflow.core import layout

_TOOL_FILES = (".git", ".benchflow", ".pytest_cache", "__pycache__", ".DS_Store")
_ENV_FILE = re.compile(r"\.env(rc|\.(?!(example|sample|template)$).+)?")
#: A folder that holds one of these is a virtual environment, a job or a folder of jobs.
_FOLDER_MARKERS = ("pyvenv.cfg", layout.JOB, f"*/{layout.JOB}")


def is_clutter(path: Path) -> bool:
    """Whether a path is a tool's file, a `.env`, a virtual environment, or a job with earlier answers."""
    if path.name in _TOOL_FILES or _ENV_FILE.fullmatch(path.name):
        return True
    return path.is_dir() and any(any(path.glob(marker)) for marker in _FOLDER_MARKERS)


def copy_source(folder: Path, target: Path, *, exclude: Path | None = None) -> None:
    """Copy `folder` into `target`, leaving out clutter and the path `exclude`. Links stay links."""

    def left_out(parent: str, names: list[str]) -> list[str]:
        paths = [Path(parent, name) for name in names]
        return [path.name for path in paths if path == exclude or is_clutter(path)]

    shutil.copytree(folder, target, symlinks=True, ignore=left_out, dirs_exist_ok=True)
