"""Writing a task's folder, in the task.md or the task.toml layout."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

import tomli_w
import yaml

from pytest_benchflow.core.errors import ConfigError, TaskError
from pytest_benchflow.core.files import FileProblem, TaskFileError, file_error
from pytest_benchflow.tasks.document import escape_headings, trim
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.settings import TaskSettings

Layout = Literal["md", "toml"]
#: The keys of task.toml that task.md calls something else.
_MARKDOWN_NAMES = {"environment": "sandbox", "environment_mode": "sandbox_mode", "solution": "oracle"}
#: Tables whose keys are the author's own.
_FREE_FORM_TABLES = ("metadata", "reward", "env", "headers", "min_reward", "tpu")
#: Below this, a float holds every whole number exactly.
_EXACT_FLOAT_LIMIT = 2**53


def write_task(
    folder: str | os.PathLike[str],
    settings: TaskSettings | Mapping[str, Any],
    instruction: str,
    files: Mapping[str, str | bytes | Path] | None = None,
    *,
    layout: Layout = "md",
) -> Task:
    """Make a task in a new or empty folder. It appears only once it loads.

    `settings` are spelled as in task.toml. `files` maps relative paths, such as `tests/test.sh`, to their
    content, or to a file or folder to copy. Names that end in `.sh` become executable.
    """
    if layout not in get_args(Layout):
        raise ConfigError(f"{layout!r} is not a task layout. Give one of: {', '.join(get_args(Layout))}.")
    values = dump_settings(settings) if isinstance(settings, TaskSettings) else dict(settings)
    if layout == "md":
        manifest = {"task.md": render_markdown(values, instruction)}
    else:
        manifest = {"task.toml": render_toml(values), "instruction.md": trim(instruction) + "\n"}
    with new_folder(Path(folder)) as draft:
        for name, content in {**(files or {}), **manifest}.items():
            put_file(draft, name, content)
        load_task(draft)
    return load_task(folder)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft folder that becomes `folder` if the block succeeds, and is removed otherwise.

    `folder` must be new or empty.
    """
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise file_error(ConfigError, folder, "already exists. Choose a new or empty folder.")
    draft = folder.with_name(f".{secrets.token_hex(6)}.draft")
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.exists():  # It may be the shell's working directory, which must stay the same folder.
            for entry in draft.iterdir():
                entry.rename(folder / entry.name)
        else:
            draft.rename(folder)
    except TaskError as error:
        # The user knows the files by their place in `folder`, and never sees the draft.
        message = str(error).replace(str(draft), str(folder))
        if isinstance(error, TaskFileError):
            raise TaskFileError(message, [_moved(each, draft, folder) for each in error.problems]) from None
        raise TaskError(message) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _moved(problem: FileProblem, old_folder: Path, folder: Path) -> FileProblem:
    if problem.path.is_relative_to(old_folder):
        return problem._replace(path=folder / problem.path.relative_to(old_folder))
    return problem


def put_file(folder: Path, name: str, content: str | bytes | Path) -> None:
    """Write `content` to the relative path `name` in `folder`, or copy it there if it is a `Path`.

    A file whose name ends in `.sh` becomes executable.
    """
    target = folder / name
    if "\0" in name or folder.resolve() not in target.resolve().parents:
        raise TaskError(f"{name!r:.200} is not a path inside the task. Give a relative one without `..`.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path) and content.is_dir():
        shutil.copytree(content, target, symlinks=True, dirs_exist_ok=True)
        return
    if isinstance(content, Path):
        shutil.copy(content, target)
    else:
        target.write_bytes(content.encode("utf-8", "replace") if isinstance(content, str) else content)
    if name.endswith(".sh"):
        target.chmod(0o755)


def dump_settings(settings: TaskSettings) -> dict[str, Any]:
    """The settings as a dict that holds only the keys which were given, in their shortest form."""
    values = settings.model_dump(
        include=set(TaskSettings.model_fields), exclude_unset=True, exclude_none=True
    )
    return {key: _simplify(key, value) for key, value in values.items()}


def _simplify(key: str, value: Any) -> Any:
    """The value of `key` as a person would write it: `60` for `60.0`, and a bare path for an artifact."""
    if key in _FREE_FORM_TABLES:
        return value
    if isinstance(value, list | tuple):
        return [_simplify(key, item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_FLOAT_LIMIT:
        return int(value)
    if not isinstance(value, dict):
        return value
    if key == "artifacts" and set(value) == {"source"}:
        return value["source"]
    table = {name: _simplify(name, item) for name, item in value.items()}
    if key == "verifier" and "protect" in table:
        table["hardening"] = {**table.get("hardening", {}), "protect": table.pop("protect")}
    return table


def render_toml(settings: Mapping[str, Any], comments: Sequence[str] = ()) -> str:
    """The text of a `task.toml`. `comments` are whole lines, with their `#`, to put first."""
    try:
        return "".join(f"{comment}\n" for comment in comments) + tomli_w.dumps(settings)
    except (TypeError, ValueError) as error:
        raise TaskError(f"A setting cannot be written as TOML ({error}). Make it text.") from None


def render_markdown(settings: Mapping[str, Any], instruction: str, comments: Sequence[str] = ()) -> str:
    """The text of a `task.md`: the settings as YAML front matter, and then the instruction.

    `settings` are spelled as in task.toml. `comments` are whole lines, with their `#`, to put before them.
    """
    values = _with_markdown_names(dict(settings))
    values.setdefault("sandbox", {})  # This key sets a manifest apart from a note with front matter.
    try:
        front = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
    except yaml.YAMLError as error:
        raise TaskError(f"A setting cannot be written as YAML ({error}). Make it text.") from None
    body = escape_headings(trim(instruction))
    # BenchFlow undoes the escapes only under a heading.
    heading = "## prompt\n\n" if body != trim(instruction) else ""
    return "---\n" + "".join(f"{comment}\n" for comment in comments) + f"{front}---\n\n{heading}{body}\n"


def _with_markdown_names(
    table: dict[str, Any], names: Sequence[str] = ("environment", "solution")
) -> dict[str, Any]:
    """A copy of the table, in which the keys in `names` have their task.md names."""
    table = {_MARKDOWN_NAMES[key] if key in names else key: value for key, value in table.items()}
    if isinstance(table.get("verifier"), dict):
        table["verifier"] = _with_markdown_names(table["verifier"], ("environment", "environment_mode"))
    if isinstance(table.get("steps"), list):
        table["steps"] = [
            _with_markdown_names(step, ()) if isinstance(step, dict) else step for step in table["steps"]
        ]
    return table


class _Dumper(yaml.SafeDumper):
    """A YAML writer that repeats a value where PyYAML would write an anchor and an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None
    if re.search("[\x85\u2028\u2029]", text):
        # YAML takes these characters for line breaks unless they are escaped, which needs double quotes.
        style = '"'
    elif "\n" in text:
        style = "|"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_multi_representer(float, _Dumper.represent_float)
