"""The paths that pytest collects, beyond its own arguments: a run file's tasks, datasets and the like."""

import os
from collections.abc import Iterable
from pathlib import Path

import pytest
from filelock import FileLock

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text, write_atomically
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.plugin.items import TaskWarning
from pytest_benchflow.plugin.recognise import LINKS

_LABEL = ".dataset"


def collection_arguments(config: pytest.Config, settings: EvaluationConfig) -> list[str]:
    for path in settings.tasks:
        if not path.exists():
            raise ConfigError(f"tasks: {path} does not exist. Check the path.")
    paths = list(settings.tasks)
    for reference in settings.datasets:
        from pytest_benchflow.tasks.datasets import resolve_dataset

        dataset = resolve_dataset(reference, settings.registry)
        for text in dataset.warnings:
            config.issue_config_time_warning(TaskWarning(text), stacklevel=2)
        paths.append(_link(config.rootpath / LINKS, dataset.label, dataset.tasks))
    if settings.source_env:
        from pytest_benchflow.plugin.collection.hosted import write_manifest

        paths.append(write_manifest(config.rootpath / LINKS, settings))
    keep = not paths or config.args_source is pytest.Config.ArgsSource.ARGS
    return [*(config.args if keep else []), *map(str, paths)]


def dataset_of(folder: Path) -> str | None:
    """The label of the dataset that a task was linked from, also when its node id alone was given."""
    if folder.parts[-3:-2] != (LINKS,):
        return None
    label = folder.parent / _LABEL
    return read_text(label) if label.is_file() else None


def _link(links: Path, label: str, tasks: Iterable[Path]) -> Path:
    folder = links / slug(label.replace("@", "-"))
    wanted: dict[str, Path] = {}
    for task in tasks:
        taken = task.name in wanted
        wanted[f"{task.name}-{short_hash(task.parent.name, 6)}-{len(wanted)}" if taken else task.name] = task
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(links / ".lock"):
            write_atomically(links / ".gitignore", b"*\n")
            write_atomically(folder / _LABEL, label.encode("utf-8", "replace"))
            for link in folder.iterdir():
                if link.is_symlink() and link.readlink() != wanted.get(link.name):
                    link.unlink()
            for name, task in wanted.items():
                if not os.path.lexists(folder / name):
                    (folder / name).symlink_to(task)
    except OSError as error:
        raise ConfigError(
            f"{folder}: cannot hold the dataset's links ({error.strerror}). Pass a writable --rootdir=DIR."
        ) from None
    return folder
