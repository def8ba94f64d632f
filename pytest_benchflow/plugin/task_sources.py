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
from pytest_benchflow.plugin import arguments
from pytest_benchflow.plugin.items import TaskWarning
from pytest_benchflow.plugin.recognise import HOSTED_MANIFEST, SOURCES_DIR

#: The file, beside the links to a dataset's tasks, that holds the dataset's label.
_LABEL_FILE = ".dataset"


def collection_arguments(config: pytest.Config, settings: EvaluationConfig) -> list[str]:
    """Return the paths for pytest to collect. A dataset or a hosted environment first gets its folder."""
    for path in settings.tasks:
        if not path.exists():
            raise ConfigError(f"tasks: {path} does not exist. Check the path.")
    paths = list(settings.tasks)
    for reference in settings.datasets:
        from pytest_benchflow.tasks.datasets import resolve_dataset

        dataset = resolve_dataset(reference, settings.registry)
        for text in dataset.warnings:
            config.issue_config_time_warning(TaskWarning(text), stacklevel=2)
        paths.append(_link_dataset(config.rootpath / SOURCES_DIR, dataset.label, dataset.tasks))
    if settings.source_env:
        paths.append(_write_hosted_manifest(config.rootpath / SOURCES_DIR, settings))
    # pytest's default paths give way to ours. Those on the command line do not.
    if paths and config.args_source is not pytest.Config.ArgsSource.ARGS:
        return [str(path) for path in paths]
    return [*config.args, *map(str, paths)]


def run_file_of(config: pytest.Config) -> Path | None:
    """The run file that the command line or the ini file names, if either does."""
    if name := arguments.from_command_line(config).get("config"):
        return config.invocation_params.dir / Path(name).expanduser()
    if name := arguments.from_ini(config, ["config"]).get("config"):
        has_ini_file = config.inipath and config.inipath.is_file()
        start = config.inipath.parent if config.inipath and has_ini_file else config.invocation_params.dir
        return start / Path(str(name)).expanduser()
    return None


def dataset_of(folder: Path) -> str | None:
    """The label of the dataset that a task was linked from, also when its node id alone was given."""
    if folder.parts[-3:-2] != (SOURCES_DIR,):
        return None
    label = folder.parent / _LABEL_FILE
    return read_text(label) if label.is_file() else None


def _link_dataset(sources_dir: Path, label: str, tasks: Iterable[Path]) -> Path:
    """Return a folder in `sources_dir` that holds a link to each of the dataset's tasks, and no others."""
    folder = sources_dir / slug(label.replace("@", "-"))
    wanted: dict[str, Path] = {}
    for task in tasks:
        name = task.name
        if name in wanted:
            name = f"{name}-{short_hash(task.parent.name, 6)}-{len(wanted)}"
        wanted[name] = task
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(sources_dir / ".lock"):
            write_atomically(sources_dir / ".gitignore", b"*\n")
            write_atomically(folder / _LABEL_FILE, label.encode("utf-8", "replace"))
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


def _write_hosted_manifest(sources_dir: Path, settings: EvaluationConfig) -> Path:
    """Write the file that `HostedFile` collects, which pins the environment's version for all workers."""
    from pytest_benchflow.sources.hosted.package import EnvironmentPackage
    from pytest_benchflow.sources.hosted.plan import check_settings

    assert settings.source_env
    check_settings(settings)
    package = EnvironmentPackage.find(settings.source_env, settings.source_env_version, settings.ca_bundle)
    origin = package.owner or short_hash(str(package.folder), 6)
    file = sources_dir / slug(f"{package.name}-{origin}") / HOSTED_MANIFEST
    try:
        write_atomically(sources_dir / ".gitignore", b"*\n")
        write_atomically(file, package.model_dump_json(indent=2).encode())
    except OSError as error:
        raise ConfigError(
            f"{file}: cannot be written ({error.strerror}). Pass a writable --rootdir=DIR."
        ) from None
    return file
