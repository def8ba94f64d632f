"""Converting between the layouts. A result counts only once it loads to the same task."""

import os
import re
import shutil
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import ConfigError, TaskError
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.scripts import clean_script
from pytest_benchflow.tasks.detect import MANIFESTS
from pytest_benchflow.tasks.digest import cannot_matter
from pytest_benchflow.tasks.document import Document, trim
from pytest_benchflow.tasks.findings import Key
from pytest_benchflow.tasks.folder import may_link
from pytest_benchflow.tasks.load import CAST_KEYS, inspect_task, load_task, locate_manifest
from pytest_benchflow.tasks.losses import harbor_losses, moved_mounts
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.review import has_package_name
from pytest_benchflow.tasks.settings import TaskSettings, unknown_keys
from pytest_benchflow.tasks.spelling import dig, merged
from pytest_benchflow.tasks.steps import FOLDER_NAMES
from pytest_benchflow.tasks.write import dump_settings, new_folder, put_file, render_markdown, render_toml

_LEGACY = ("task.toml", "instruction.md")
_TOML_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^"\\])*"|\'[^\']*\'|(#[^\n]*)', re.DOTALL
)
_SHELL_SCRIPT = re.compile(rb"#![^\n]*\b(?:ba|da|z)?sh\b[^\n]*\n|(?!#!)")


def essence(task: Task) -> dict[str, Any]:
    """What a task is, without where it lies or which layout holds it."""
    values = task.model_dump(exclude={"path", "manifest", "name", "warnings", "benchflow"})
    for stage in values["stages"]:
        del stage["tests_target"], stage["solution_target"]
    values["unsupported"] = len(task.unsupported)
    return {key: _placeless(value) for key, value in values.items()}


def _placeless(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _placeless(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_placeless(item) for item in value]
    if isinstance(value, Path):
        return value.name if value.is_file() else "folder"
    return value if value == value else "nan"


def differences(one: Task, other: Task) -> list[str]:
    """The fields in which two tasks differ."""
    first, second = essence(one), essence(other)
    return [key for key in first if first[key] != second[key]]


def import_task(
    path: str | os.PathLike[str], *, remove_legacy: bool = False, overwrite: bool = False
) -> Path:
    """Write `task.md` beside `task.toml`. The folders keep their names, since scripts refer to them."""
    folder = locate_manifest(path).parent
    target = folder / "task.md"
    if not (folder / "task.toml").exists():
        return target
    task, document = inspect_task(folder / "task.toml", thorough=False)
    if not os.path.lexists(target) or overwrite:
        unknown = [key for key, _ in unknown_keys(task)]
        unknown += [
            (key,) for key in document.settings if key not in (*TaskSettings.model_fields, *CAST_KEYS)
        ]
        comments = [
            found for found in _TOML_COMMENT.findall(document.report.text) if found.isprintable() and found
        ]
        text = render_markdown(_settings(task, document, unknown), document.instruction or "", comments)
        _replace_if_equal(target, text, task)
    elif not _loads_as(target, task):
        raise ConfigError(
            f"{target}: already exists, and differs from task.toml. Move it, or pass --overwrite."
        )
    if remove_legacy:
        _remove_legacy(folder)
    return target


def _loads_as(manifest: Path, task: Task) -> bool:
    try:
        return not differences(task, load_task(manifest))
    except TaskError:
        return False


def _replace_if_equal(target: Path, text: str, task: Task) -> None:
    before = target.read_bytes() if target.is_file() else None
    write_atomically(target, text.encode())
    try:
        _require_equal(task, load_task(target))
    except BaseException:
        if before is None:
            target.unlink()
        else:
            write_atomically(target, before)
        raise


def _require_equal(task: Task, converted: Task) -> None:
    if changed := differences(task, converted):
        raise TaskError(
            f"{task.manifest}: converting would change {', '.join(changed)}, so nothing was written. "
            "`check` may show why."
        )


def _remove_legacy(folder: Path) -> None:
    files = [folder / name for name in _LEGACY]
    real = {file.resolve() for file in files if not file.is_symlink()}
    for link in folder.rglob("*"):
        if link.is_symlink() and Path(os.path.realpath(link)) in real:
            raise TaskError(
                f"{link}: is a link to a file that --remove-legacy deletes. Put a copy in its place."
            )
    for file in files:
        file.unlink(missing_ok=True)


def _settings(task: Task, document: Document, refused: list[Key]) -> dict[str, Any]:
    """The settings to write. Keys that the other tool would refuse go where it does not look, and we do."""
    rest = {key: value for key, value in document.settings.items() if key not in TaskSettings.model_fields}
    settings = deepcopy(dump_settings(task) | rest)
    if task.task and not has_package_name(task):
        refused = [("task",), *refused]
    if (task.schema_version or "1").partition(".")[0] != "1":
        refused = [("schema_version",), *refused]
    for *tables, name in refused:
        if isinstance(table := dig(settings, *map(str, tables)), dict) and name in table:
            parked = {name: table.pop(name)}
            for part in reversed(["benchflow", "compat", "extra", *tables]):
                parked = {part: parked}
            settings = merged(settings, parked)  # type: ignore[arg-type]
    return settings


def export_task(path: str | os.PathLike[str], output: str | os.PathLike[str] | None) -> list[str]:
    """Copy a task to the new folder `output` in the task.toml layout, and say what Harbor will not honour.

    Without an `output`, nothing is written.
    """
    task, document = inspect_task(path, thorough=False)
    losses = harbor_losses(task)
    if output is None:
        return losses + (task.unsupported if document.layout == "fenced" else [])
    if Path(output).resolve().is_relative_to(task.path.resolve()):
        raise ConfigError(f"{output}: lies inside the task. Choose a folder outside it.")
    if document.layout == "fenced" and task.unsupported:
        raise TaskError(f"{task.path}: task.toml has no place for these:\n" + "\n".join(task.unsupported))
    with new_folder(Path(output)) as draft:
        for name, source in _parts(task):
            _copy(source, draft / name, task.path, source)
        _write_split(task, document, draft)
        _adapt_scripts(task, draft)
        _require_equal(task, load_task(draft))
    return losses


def _write_split(task: Task, document: Document, draft: Path) -> None:
    settings = _settings(task, document, [])
    for part in ("verifier", "oracle"):
        if isinstance(location := dig(settings, "benchflow", part), dict):
            location.pop("path", None)
    for heading, text in document.sections.items():
        name = f"prompts/{heading.replace(':', '.', 1)}.md"
        (draft / name).unlink(missing_ok=True)
        put_file(draft, name, text + "\n")
        settings.setdefault("benchflow", {})
    comments = [
        line for line in document.report.text.split("\n") if line.startswith("#") and line.isprintable()
    ]
    put_file(draft, "task.toml", render_toml(settings, comments))
    if document.instruction:
        put_file(draft, "instruction.md", trim(document.instruction) + "\n")


def _parts(task: Task) -> Iterator[tuple[str, Path]]:
    """What to copy, under the names that Harbor looks for."""
    placed = {"environment": task.context_dir}
    for part, key in (("verifier", "verifier"), ("solution", "oracle")):
        names = [
            dig(task.benchflow, key, "path"),
            *FOLDER_NAMES[part][:: -1 if task.manifest.suffix == ".md" else 1],
        ]
        placed[FOLDER_NAMES[part][0]] = next(
            (task.path / n for n in names if n and (task.path / n).is_dir()), None
        )
    yield from ((name, source) for name, source in placed.items() if source)
    replaced = {*MANIFESTS, "instruction.md", *placed, "verifier", "oracle"}
    with os.scandir(task.path) as entries:
        for entry in entries:
            wanted = entry.name == "README.md" or not cannot_matter(entry.name, entry)
            if wanted and entry.name not in replaced and Path(entry) not in placed.values():
                yield entry.name, Path(entry)


def _copy(source: Path, target: Path, task: Path, part: Path, followed: bool = False) -> None:
    """Links within a part stay links. One to elsewhere in the task would break, so its target is copied."""
    if source.is_symlink():
        real = Path(os.path.realpath(source))
        inside = source != part and real.is_relative_to(os.path.realpath(part))
        if followed or inside or not real.exists() or not may_link(task, real):
            target.symlink_to(source.readlink())
            return
        followed = True
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            if child.name != "__pycache__":
                _copy(child, target / child.name, task, part, followed)
    elif source.is_file():
        shutil.copy(source, target)


def _adapt_scripts(task: Task, draft: Path) -> None:
    """Harbor knows only tests/test.sh at /tests and solution/solve.sh at /solution."""
    moved = moved_mounts(task)
    for home in (draft, *(draft / "steps" / step.name for step in task.steps)):
        for name, native in FOLDER_NAMES.values():
            if (home / native).is_dir() and not (home / name).exists():
                (home / native).rename(home / name)
        for script, (old, new) in moved.items():
            file = home / new[1:] / script
            text = clean_script(file.read_bytes()) if file.is_file() else b""
            if text and (start := _SHELL_SCRIPT.match(text)):
                file.unlink()  # It may be a link.
                link = f"[ -e {old} ] || ln -s {new} {old}\n".encode()
                put_file(file.parent, script, start[0] + link + text[start.end() :])
    if task.strategy and not os.path.lexists(draft / "tests/test.sh"):
        refusal = (
            f"echo 'This task is scored by {task.strategy.type}, which needs pytest-benchflow.' >&2\nexit 1"
        )
        script = f"cd /tests || exit\n{task.strategy.command}" if task.strategy.type == "script" else refusal
        put_file(draft, "tests/test.sh", f"#!/bin/bash\n{script}\n")
