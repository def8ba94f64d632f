"""Parsing the second draft of `task.md`: the instruction, and then the settings in a `toml task` block.

No specification is published. These are the keys seen in public tasks, and any other is refused by name.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import file_error, parse_toml
from pytest_benchflow.tasks.document import ManifestDocument, trim
from pytest_benchflow.tasks.problems import KeyPath, SettingsReport
from pytest_benchflow.tasks.spelling import deep_merge, megabytes
from pytest_benchflow.tasks.steps import FOLDER_NAMES

_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*+(.*)")
#: The info strings of the blocks that are left out of the instruction. Besides the settings, only `notes` is
#: supported, since the others would change how the task runs.
_RESERVED_BLOCK = re.compile(r"toml +task|notes|user|(?:stage|role) +\S+")
_DURATION = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(ms|[smhd]) ?")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
#: Keys that do not change how a task runs, and so are accepted without a translation.
_DESCRIPTIVE_KEYS = (
    "about",
    "title",
    "import",
    "provenance",
    "credits",
    "integrity.canary",
    "integrity.controls",
)


def _parse_duration(value: Any, key: KeyPath, report: SettingsReport) -> Any:
    """A duration such as `1h30m` in seconds. A value that is not text is left for the model."""
    if not isinstance(value, str):
        return value
    if not value or _DURATION.sub("", value):
        raise report.error(key, f'{value!r:.80} is not a duration. Write it like "90s", "10m" or "1h30m".')
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in _DURATION.findall(value))


def _unchanged(value: Any, key: KeyPath, report: SettingsReport) -> Any:
    return value


#: For each key of the block, its name in `task.toml` and the function that converts its value.
_KEY_TRANSLATIONS: dict[str, tuple[str, Callable[[Any, KeyPath, SettingsReport], Any]]] = {
    **{
        name: (f"task.{name}", _unchanged)
        for name in ("name", "version", "description", "keywords", "authors")
    },
    **{
        f"sandbox.{name}": (f"environment.{name}", _unchanged)
        for name in ("os", "cpus", "gpus", "gpu_types", "env", "workdir")
    },
    "about": ("metadata", _unchanged),
    "title": ("metadata.title", _unchanged),
    "agent.timeout": ("agent.timeout_sec", _parse_duration),
    "agent.user": ("agent.user", _unchanged),
    "sandbox.image": ("environment.docker_image", _unchanged),
    "sandbox.memory": ("environment.memory_mb", megabytes),
    "sandbox.disk": ("environment.storage_mb", megabytes),
    "sandbox.build_timeout": ("environment.build_timeout_sec", _parse_duration),
    "sandbox.mcp": ("environment.mcp_servers", _unchanged),
    "sandbox.outputs": ("artifacts", _unchanged),
    "verifier.timeout": ("verifier.timeout_sec", _parse_duration),
    "verifier.user": ("verifier.user", _unchanged),
    "verifier.env": ("verifier.env", _unchanged),
    "verifier.isolation": ("verifier.environment_mode", _unchanged),
    "oracle.env": ("solution.env", _unchanged),
}
#: The tables whose keys are translated one by one, with their names in `task.toml`.
_TABLE_TRANSLATIONS = {
    "agent": "agent",
    "sandbox": "environment",
    "verifier": "verifier",
    "oracle": "solution",
    "integrity": "",
}


def parse_fenced(text: str, manifest: Path) -> ManifestDocument:
    """Parse a fenced `task.md`, and translate its settings to the keys of `task.toml`."""
    lines = text.split("\n")
    blocks = list(_reserved_blocks(lines, manifest))
    settings = [(start, end) for info, start, end in blocks if info.startswith("toml")]
    if len(settings) != 1:
        raise file_error(
            TaskError,
            manifest,
            "should hold one set of settings. Start the file with YAML between two "
            "`---` lines, or end it with one fenced `toml task` block.",
            line=1,
        )
    start, end = settings[0]
    report = SettingsReport(manifest, "\n".join(lines[start + 1 : end]), "toml", first_line=start + 2)
    for info, first, _ in blocks:
        if not info.startswith(("toml", "notes")):
            report.add_file("unsupported", manifest, f"the `{info}` block is not supported.", first + 1)
    hidden = {number for _, first, last in blocks for number in range(first, last + 1)}
    instruction = "\n".join(line for number, line in enumerate(lines) if number not in hidden)
    document = ManifestDocument("fenced", report, {}, trim(instruction))
    for name, value in parse_toml(report.text, manifest, TaskError, report.first_line).items():
        if name in _TABLE_TRANSLATIONS and isinstance(value, dict):
            for inner, item in value.items():
                _translate_setting((name, inner), item, document)
        else:
            _translate_setting((name,), value, document)
    return document


def _reserved_blocks(lines: list[str], manifest: Path) -> Iterator[tuple[str, int, int]]:
    """Each reserved block's info string, first line and last line. A fence inside another is only text."""
    fence = ""  # The marks that opened the current block. Empty outside a block.
    info = ""
    start = 0
    for number, line in enumerate(lines):
        match = _FENCE.fullmatch(line.rstrip())
        if match is None:
            continue
        marks, after_marks = match.groups()
        if not fence:
            fence = marks
            info = after_marks
            start = number
        elif not after_marks and marks.startswith(fence):
            fence = ""
            if _RESERVED_BLOCK.fullmatch(info):
                yield info, start, number
    if fence and _RESERVED_BLOCK.fullmatch(info):
        message = f"the `{info}` block never ends. Put a {fence} line after it."
        raise file_error(TaskError, manifest, message, line=start + 1)


def _translate_setting(key: tuple[str, ...], value: Any, document: ManifestDocument) -> None:
    """Add one setting of the block to the document, or report it as unsupported."""
    name = ".".join(key)
    table = _TABLE_TRANSLATIONS.get(key[0], "")
    if name in _KEY_TRANSLATIONS:
        target, convert = _KEY_TRANSLATIONS[name]
        _set_setting(document, target, convert(value, key, document.report))
    elif name in ("agent.network", "sandbox.network", "verifier.network") and isinstance(value, list):
        _set_setting(document, table, {"network_mode": "allowlist", "allowed_hosts": value})
    elif name in ("agent.network", "sandbox.network", "verifier.network") and value in ("open", "none"):
        _set_setting(document, table, {"network_mode": "public" if value == "open" else "no-network"})
    elif key[1:] == ("mount",) and value in [f"/{folder}" for folder in FOLDER_NAMES.get(table, ())]:
        document.mounts[table] = value
    elif name == "sandbox.skills" and isinstance(value, str) and value.startswith("/"):
        _set_setting(document, "environment.skills_dir", value)
    elif (name, value) == ("sandbox.skills", "sandbox/skills"):
        pass  # Where a task's own skills are looked for anyway.
    elif name not in _DESCRIPTIVE_KEYS and not key[-1].startswith("x-"):
        document.report.add(
            "unsupported", key, "is not supported in a fenced task.md. Remove it to run without."
        )


def _set_setting(document: ManifestDocument, target: str, value: Any) -> None:
    for part in reversed(target.split(".")):
        value = {part: value}
    document.settings = deep_merge(document.settings, value)
