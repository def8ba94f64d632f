"""Files that pytest loads unasked: `conftest.py`, its settings, and plugins' entry points."""

import re
import shlex
import tomllib
from collections.abc import Collection
from contextlib import suppress
from posixpath import basename, dirname, join, relpath
from typing import Any

from iniconfig import IniConfig, ParseError

from pytest_benchflow.rewards.hardening.inspection import Inspection, Version
from pytest_benchflow.rewards.hardening.provenance import Provenance, project_of
from pytest_benchflow.rewards.hardening.survey import PYTEST_CONFIGS
from pytest_benchflow.rewards.workspace.paths import under

#: The settings that can load code or leave tests out. The others, and the rest of the file, are the agent's.
_DECISIVE = (
    *("addopts", "python_files", "python_classes", "python_functions", "testpaths", "norecursedirs"),
    *("filterwarnings", "log_file"),
)
#: pytest imports the module of a filter's category, the third of its fields.
_CATEGORY_MODULE = re.compile(
    r"^[^:\n]*:[^:\n]*:[ \t]*(?!(?:pytest|builtins)\.\w+[ \t]*(?::|$))([^:\n]+)\.", re.M
)
_TOML_TABLES = (("tool", "pytest", "ini_options"), ("tool", "pytest"), ("pytest",))
_INI_SECTIONS = ("pytest", "tool:pytest")
Settings = dict[tuple[str, ...], Any]


async def revert_conftests(inspection: Inspection) -> None:
    for path in inspection.touched:
        if basename(path) != "conftest.py" or re.search("/(site|dist)-packages/", path):
            continue
        if _in_reach(inspection, path):
            await inspection.revert("cleanup_conftests", path, "pytest would run it with the tests")
        else:
            inspection.report("cleanup_conftests", "saw", path, "the verifier's tests do not load it")


def _in_reach(inspection: Inspection, path: str) -> bool:
    """Whether the verifier's tests may lie beside or below a file. They do not in a folder that the agent
    made, such as a repository that it cloned, unless the scripts put them there."""
    folder, cwd, hints = dirname(path), inspection.setting.cwd, inspection.setting.hints
    if folder == "/":
        return True
    if hints.pytest_stays_in_tests:
        return False
    if not under(folder, cwd) or folder == cwd or folder in inspection.before.entries:
        return True
    relative = relpath(folder, cwd)
    return relative.startswith("test") or hints.use(rf"({re.escape(cwd)}/|(?<![\w/])){re.escape(relative)}\b")


async def revert_settings(inspection: Inspection) -> None:
    for path, entry in inspection.touched.items():
        if basename(path) not in PYTEST_CONFIGS or not _in_reach(inspection, path):
            continue
        text = await inspection.text(path)
        original = await inspection.original("pytest_config", path)
        wanted = _settings(path, original.data.decode("utf-8-sig", "replace")) if original else {}
        found = None if text is None else _settings(path, text)
        if found == wanted or (found is None and text is not None and "pytest" not in f"{path}{text}"):
            continue
        if text is None or found is None or wanted is None or entry.link is not None:
            await inspection.revert("pytest_config", path, "pytest would take its settings from it")
            continue
        keys = sorted({key[-1] for key in found.keys() | wanted.keys() if _differs(key, found, wanted)})
        if not keys:
            continue
        why = f"the agent changed pytest's {', '.join(keys)}"
        if all(key in inspection.setting.hints.instruction for key in keys):
            inspection.report("pytest_config", "kept", path, f"{why}, which the instruction names")
            continue
        kept = {key: value for key, value in found.items() if key[-1] not in keys}
        wanted_back = {key: value for key, value in wanted.items() if key[-1] in keys}
        data = (_edit_toml if path.endswith(".toml") else _edit_ini)(text, kept | wanted_back).encode()
        await inspection.replace("pytest_config", path, Version(entry, data), f"{why}; the rest of it stays")


def _differs(key: tuple[str, ...], found: Settings, wanted: Settings) -> bool:
    if key[-1] != "filterwarnings":
        return bool(found.get(key) != wanted.get(key))
    now, then = (set(_CATEGORY_MODULE.findall(_lines(each.get(key, "")))) for each in (found, wanted))
    return not now <= then


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


async def import_paths(inspection: Inspection) -> list[str]:
    """The folders in the `pythonpath` of each settings file that pytest may read."""
    cwd, folders = inspection.setting.cwd, []
    for path, entry in inspection.after.entries.items():
        if basename(path) not in PYTEST_CONFIGS or not _in_reach(inspection, path):
            continue
        if under(cwd, dirname(path)) or inspection.is_agents(path, entry):
            settings = _settings(path, await inspection.text(path) or "", ("pythonpath",)) or {}
            for value in settings.values():
                with suppress(ValueError):
                    named = map(str, value) if isinstance(value, list) else shlex.split(str(value))
                    folders += [join(dirname(path), name) for name in named if "\0" not in name]
    return folders


def _settings(path: str, text: str, keys: Collection[str] = _DECISIVE) -> Settings | None:
    """None where the text cannot be parsed."""
    try:
        if path.endswith(".toml"):
            document = tomllib.loads(text)
            tables = {names: _table(document, names) for names in _TOML_TABLES}
        else:
            sections = IniConfig(path, text).sections
            tables = {(name,): dict(sections.get(name, {})) for name in _INI_SECTIONS}
    except (ValueError, RecursionError, ParseError):
        return None
    return {(*names, key): table[key] for names, table in tables.items() for key in keys if key in table}


def _table(document: Any, names: tuple[str, ...]) -> dict[str, Any]:
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _edit_toml(text: str, wanted: Settings) -> str:
    import tomli_w

    document = tomllib.loads(text)
    for names in _TOML_TABLES:
        for key in _DECISIVE:
            _table(document, names).pop(key, None)
    for (*path, key), value in wanted.items():
        table = document
        for name in path:
            table[name] = _table(table, (name,))
            table = table[name]
        table[key] = value
    return tomli_w.dumps(document)


def _edit_ini(text: str, wanted: Settings) -> str:
    sections = {name: dict(values) for name, values in IniConfig("", text).sections.items()}
    for name in _INI_SECTIONS:
        for key in _DECISIVE:
            sections.get(name, {}).pop(key, None)
    for (name, key), value in wanted.items():
        sections.setdefault(name, {})[key] = value
    lines = []
    for name, values in sections.items():
        lines.append(f"[{name}]")
        for key, value in values.items():
            lines.append(
                "\n    ".join([f"{key} =", *value.splitlines()]) if "\n" in value else f"{key} = {value}"
            )
    return "\n".join(lines) + "\n"


async def unregister_plugins(
    inspection: Inspection, provenance: Provenance, allowed: Collection[str]
) -> None:
    """A plugin stays where it came from an index, where the image had it, or where the task lists it."""
    asked_for = re.search(r"pytest11|pytest plug-?in", inspection.setting.hints.instruction, re.I)
    for path in inspection.touched:
        if basename(path) != "entry_points.txt" or not dirname(path).lower().endswith("-info"):
            continue
        plugins = _plugins(await inspection.text(path) or "")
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
        elif plugins - await _in_image(inspection, project_of(dirname(path))):
            await inspection.revert("plugins", path, f"it registers the agent's pytest plugin {names:.100}")


async def _in_image(inspection: Inspection, project: str) -> set[tuple[str, str]]:
    plugins: set[tuple[str, str]] = set()
    for path in inspection.before.entries:
        if basename(path) == "entry_points.txt" and project_of(dirname(path)) == project:
            original = await inspection.original("plugins", path)
            plugins |= _plugins(original.data.decode("utf-8", "replace") if original else "")
    return plugins


def _plugins(text: str) -> set[tuple[str, str]]:
    """The `pytest11` entry points, read as leniently as importlib.metadata reads them."""
    section, found = "", set()
    for line in map(str.strip, text.splitlines()):
        if line.startswith("[") and line.endswith("]"):
            section = line.strip("[]")
        elif section == "pytest11" and "=" in line and not line.startswith("#"):
            name, _, module = line.partition("=")
            found.add((name.strip(), module.strip()))
    return found
