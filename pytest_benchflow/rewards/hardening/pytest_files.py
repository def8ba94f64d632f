"""The defences `cleanup_conftests`, `pytest_config` and `plugins`, for files that pytest loads by itself.

Those are `conftest.py`, its settings files, and the entry points of its plugins.
"""

import re
import shlex
import tomllib
from collections.abc import Collection
from contextlib import suppress
from posixpath import basename, dirname, join, relpath
from typing import Any

from iniconfig import IniConfig, ParseError

from pytest_benchflow.rewards.hardening.inspection import FileVersion, Inspection
from pytest_benchflow.rewards.hardening.provenance import Provenance, project_of
from pytest_benchflow.rewards.hardening.survey import PYTEST_CONFIGS
from pytest_benchflow.rewards.workspace.paths import under
from pytest_benchflow.sandbox.records import Entry

#: The settings that can load code or leave tests out. The others, and the rest of the file, are the agent's.
_GUARDED_KEYS = (
    "addopts",
    "python_files",
    "python_classes",
    "python_functions",
    "testpaths",
    "norecursedirs",
    "filterwarnings",
    "log_file",
)
#: The module of a warning filter's category, which is the filter's third field. pytest imports it.
_CATEGORY_MODULE = re.compile(
    r"^[^:\n]*:[^:\n]*:[ \t]*(?!(?:pytest|builtins)\.\w+[ \t]*(?::|$))([^:\n]+)\.", re.M
)
_TOML_TABLES = (("tool", "pytest", "ini_options"), ("tool", "pytest"), ("pytest",))
_INI_SECTIONS = ("pytest", "tool:pytest")
#: Values by their table or section and their key, as in `("tool", "pytest", "addopts")`.
PytestSettings = dict[tuple[str, ...], Any]


async def revert_conftests(inspection: Inspection) -> None:
    """Revert each `conftest.py` of the agent's that the verifier's tests may load, and report the others."""
    for path in inspection.agent_files:
        if basename(path) != "conftest.py" or re.search("/(site|dist)-packages/", path):
            continue
        if _pytest_may_load(inspection, path):
            await inspection.revert("cleanup_conftests", path, "pytest would run it with the tests")
        else:
            inspection.report("cleanup_conftests", "saw", path, "the verifier's tests do not load it")


def _pytest_may_load(inspection: Inspection, path: str) -> bool:
    """Whether the verifier's tests may lie beside or below a file, so that pytest would load it.

    They do not lie in a folder that the agent made, such as a repository that it cloned, unless its name
    starts with "test" or the scripts mention it.
    """
    folder = dirname(path)
    cwd = inspection.verifier_env.cwd
    hints = inspection.verifier_env.hints
    if folder == "/":
        return True
    if hints.pytest_stays_in_tests:
        return False
    if not under(folder, cwd) or folder == cwd or folder in inspection.before.entries:
        return True
    relative = relpath(folder, cwd)
    return relative.startswith("test") or hints.scripts_match(
        rf"({re.escape(cwd)}/|(?<![\w/])){re.escape(relative)}\b"
    )


async def revert_settings(inspection: Inspection) -> None:
    """Undo the agent's changes to the guarded keys in each settings file that pytest may read."""
    for path, entry in inspection.agent_files.items():
        if basename(path) in PYTEST_CONFIGS and _pytest_may_load(inspection, path):
            await _revert_settings_file(inspection, path, entry)


async def _revert_settings_file(inspection: Inspection, path: str, entry: Entry) -> None:
    text = await inspection.read_text(path)
    original = await inspection.original("pytest_config", path)
    before = _parse_settings(path, original.data.decode("utf-8-sig", "replace")) if original else {}
    after = None if text is None else _parse_settings(path, text)
    if after == before:
        return
    if after is None and text is not None and "pytest" not in f"{path}{text}":
        # It cannot be parsed, but it is not meant for pytest either.
        return
    if text is None or after is None or before is None or entry.link is not None:
        # Its keys cannot be edited one by one, so the whole file goes back.
        await inspection.revert("pytest_config", path, "pytest would take its settings from it")
        return
    names = sorted({key[-1] for key in after.keys() | before.keys() if _is_tampered(key, after, before)})
    if not names:
        return
    why = f"the agent changed pytest's {', '.join(names)}"
    if all(name in inspection.verifier_env.hints.instruction for name in names):
        inspection.report("pytest_config", "kept", path, f"{why}, which the instruction names")
        return
    kept = {key: value for key, value in after.items() if key[-1] not in names}
    restored = {key: value for key, value in before.items() if key[-1] in names}
    edit = _edit_toml if path.endswith(".toml") else _edit_ini
    edited = FileVersion(entry, edit(text, kept | restored).encode())
    await inspection.replace("pytest_config", path, edited, f"{why}; the rest of it stays")


def _is_tampered(key: tuple[str, ...], after: PytestSettings, before: PytestSettings) -> bool:
    """Whether a setting changed. `filterwarnings` counts only if it makes pytest import a new module."""
    if key[-1] != "filterwarnings":
        return bool(after.get(key) != before.get(key))
    return not _category_modules(after.get(key, "")) <= _category_modules(before.get(key, ""))


def _category_modules(filters: Any) -> set[str]:
    """The modules that pytest imports for a value of `filterwarnings`."""
    text = "\n".join(map(str, filters)) if isinstance(filters, list) else str(filters)
    return set(_CATEGORY_MODULE.findall(text))


async def import_paths(inspection: Inspection) -> list[str]:
    """The folders in the `pythonpath` of each settings file that pytest may read."""
    cwd = inspection.verifier_env.cwd
    folders = []
    for path, entry in inspection.after.entries.items():
        if basename(path) not in PYTEST_CONFIGS or not _pytest_may_load(inspection, path):
            continue
        if under(cwd, dirname(path)) or inspection.changed_by_agent(path, entry):
            settings = _parse_settings(path, await inspection.read_text(path) or "", ("pythonpath",)) or {}
            for value in settings.values():
                with suppress(ValueError):
                    named = map(str, value) if isinstance(value, list) else shlex.split(str(value))
                    folders += [join(dirname(path), name) for name in named if "\0" not in name]
    return folders


def _parse_settings(path: str, text: str, keys: Collection[str] = _GUARDED_KEYS) -> PytestSettings | None:
    """The values that a settings file gives to these keys of pytest's. None where it cannot be parsed."""
    try:
        if path.endswith(".toml"):
            document = tomllib.loads(text)
            tables = {names: _table(document, names) for names in _TOML_TABLES}
        else:
            sections = IniConfig(path, text).sections
            tables = {(name,): dict(sections.get(name, {})) for name in _INI_SECTIONS}
    except (ValueError, RecursionError, ParseError):
        return None
    settings: PytestSettings = {}
    for names, table in tables.items():
        for key in keys:
            if key in table:
                settings[(*names, key)] = table[key]
    return settings


def _table(document: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The nested TOML table that `names` lead to, or an empty one."""
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _edit_toml(text: str, wanted: PytestSettings) -> str:
    """A TOML file's text, with `wanted` in place of all its guarded keys."""
    import tomli_w

    document = tomllib.loads(text)
    for names in _TOML_TABLES:
        for key in _GUARDED_KEYS:
            _table(document, names).pop(key, None)
    for (*path, key), value in wanted.items():
        table = document
        for name in path:
            table[name] = _table(table, (name,))
            table = table[name]
        table[key] = value
    return tomli_w.dumps(document)


def _edit_ini(text: str, wanted: PytestSettings) -> str:
    """An INI file's text, with `wanted` in place of all its guarded keys."""
    sections = {name: dict(values) for name, values in IniConfig("", text).sections.items()}
    for name in _INI_SECTIONS:
        for key in _GUARDED_KEYS:
            sections.get(name, {}).pop(key, None)
    for (name, key), value in wanted.items():
        sections.setdefault(name, {})[key] = value
    lines = []
    for name, values in sections.items():
        lines.append(f"[{name}]")
        for key, value in values.items():
            if "\n" in value:
                lines.append(f"{key} =")
                lines += [f"    {line}" for line in value.splitlines()]
            else:
                lines.append(f"{key} = {value}")
    return "\n".join(lines) + "\n"


async def unregister_plugins(
    inspection: Inspection, provenance: Provenance, allowed: Collection[str]
) -> None:
    """Revert the entry points by which the agent registered pytest plugins of its own.

    A plugin stays if it came from an index or a system package, if the image had it, if `allowed` lists it,
    or if the instruction asks for a plugin.
    """
    asked_for = re.search(r"pytest11|pytest plug-?in", inspection.verifier_env.hints.instruction, re.I)
    for path in inspection.agent_files:
        if basename(path) != "entry_points.txt" or not dirname(path).lower().endswith("-info"):
            continue
        plugins = _parse_plugins(await inspection.read_text(path) or "")
        plugins = {
            (name, module) for name, module in plugins if name not in allowed and module not in allowed
        }
        if not plugins:
            continue
        wheel = (await provenance.wheels([path])).get(path)
        published = not wheel.direct if wheel else await provenance.from_system_package(path)
        names = ", ".join(sorted(name for name, _ in plugins))
        if published or asked_for:
            why = "installed by a package manager" if published else "the instruction asks for a plugin"
            inspection.report("plugins", "kept", f"{names:.300}", why)
        elif plugins - await _plugins_in_image(inspection, project_of(dirname(path))):
            await inspection.revert("plugins", path, f"it registers the agent's pytest plugin {names:.100}")


async def _plugins_in_image(inspection: Inspection, project: str) -> set[tuple[str, str]]:
    """The pytest plugins that a project registered before the agent ran."""
    plugins: set[tuple[str, str]] = set()
    for path in inspection.before.entries:
        if basename(path) == "entry_points.txt" and project_of(dirname(path)) == project:
            original = await inspection.original("plugins", path)
            plugins |= _parse_plugins(original.data.decode("utf-8", "replace") if original else "")
    return plugins


def _parse_plugins(text: str) -> set[tuple[str, str]]:
    """The name and module of each `pytest11` entry point, read as leniently as importlib.metadata does."""
    section = ""
    found = set()
    for line in map(str.strip, text.splitlines()):
        if line.startswith("[") and line.endswith("]"):
            section = line.strip("[]")
        elif section == "pytest11" and "=" in line and not line.startswith("#"):
            name, _, module = line.partition("=")
            found.add((name.strip(), module.strip()))
    return found
