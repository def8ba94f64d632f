"""Writing a file or folder at a path that the user gave, so that it appears complete or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pytest_benchflow.core.errors import ConfigError


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `target` if the block ends without an error.

    A pipe or device is written directly.
    """
    if target.is_dir():
        raise ConfigError(f"{target}: is a folder. Give the path of a file.")
    with _explain_write_errors(target):
        if target.exists() and not target.is_file():
            yield target
            return
        with _draft_of(target) as draft:
            yield draft


def write_file(target: Path, data: bytes) -> None:
    """Write `data` to `target`, wholly or not at all."""
    with new_file(target) as draft:
        draft.write_bytes(data)


@contextmanager
def new_folder(target: Path, apart_from: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a temporary folder to fill, which becomes `target` if the block ends without an error.

    `target` must be absent or empty, and must not lie inside any of the folders `apart_from`.
    """
    for source in apart_from:
        if target.resolve().is_relative_to(source.resolve()):
            raise ConfigError(f"{target}: is inside {source}, which is being read. Give a folder outside it.")
    with _explain_write_errors(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise ConfigError(f"{target}: exists. Give a new or empty folder.")
        with _draft_of(target) as draft:
            draft.mkdir()
            yield draft


@contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`. Rename it to `target` on success, and remove it on failure."""
    destination = target.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        yield draft
        draft.replace(destination)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        elif os.path.lexists(draft):
            draft.unlink()


@contextmanager
def _explain_write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
            # copytree goes on after a failure, and lists them all as (source, destination, cause).
            first_failure = error.args[0][0]
            cause = first_failure[-1]
        else:
            cause = error.strerror or error
        raise ConfigError(f"{target}: cannot be written ({cause}). Check the path and the disk.") from None
