"""The second draft of `task.md`: the instruction first, and the settings last in a `toml task` block.

No specification is published. These are the keys seen in public tasks, and any other is refused by name.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import parse_toml
from pytest_benchflow.tasks.document import Document, trim
from pytest_benchflow.tasks.findings import Key, Report
from pytest_benchflow.tasks.spelling import megabytes, merged
from pytest_benchflow.tasks.steps import FOLDER_NAMES

_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*+(.*)")
#: Blocks that are not for the agent's eyes. Of these, only `notes` leaves the run unchanged.
_RESERVED = re.compile(r"toml +task|notes|user|(?:stage|role) +\S+")
_DURATION = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(ms|[smhd]) ?")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DESCRIPTIVE = ("about", "title", "import", "provenance", "credits", "integrity.canary", "integrity.controls")


def _seconds(value: Any, key: Key, report: Report) -> Any:
    if not isinstance(value, str):
        return value
    if not value or _DURATION.sub("", value):
        raise report.error(key, f'{value!r:.80} is not a duration. Write it like "90s", "10m" or "1h30m".')
    return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION.findall(value))


def _same(value: Any, key: Key, report: Report) -> Any:
    return value


_KEYS: dict[str, tuple[str, Callable[[Any, Key, Report], Any]]] = {
    **{name: (f"task.{name}", _same) for name in ("name", "version", "description", "keywords", "authors")},
    **{
        f"sandbox.{name}": (f"environment.{name}", _same)
        for name in ("os", "cpus", "gpus", "gpu_types", "env", "workdir")
    },
    "about": ("metadata", _same),
    "title": ("metadata.title", _same),
    "agent.timeout": ("agent.timeout_sec", _seconds),
    "agent.user": ("agent.user", _same),
    "sandbox.image": ("environment.docker_image", _same),
    "sandbox.memory": ("environment.memory_mb", megabytes),
    "sandbox.disk": ("environment.storage_mb", megabytes),
    "sandbox.build_timeout": ("environment.build_timeout_sec", _seconds),
    "sandbox.mcp": ("environment.mcp_servers", _same),
    "sandbox.outputs": ("artifacts", _same),
    "verifier.timeout": ("verifier.timeout_sec", _seconds),
    "verifier.user": ("verifier.user", _same),
    "verifier.env": ("verifier.env", _same),
    "verifier.isolation": ("verifier.environment_mode", _same),
    "oracle.env": ("solution.env", _same),
}
_TABLES = {
    "agent": "agent",
    "sandbox": "environment",
    "verifier": "verifier",
    "oracle": "solution",
    "integrity": "",
}


def parse_fenced(text: str, manifest: Path) -> Document:
    lines = text.split("\n")
    blocks = list(_reserved_blocks(lines, manifest))
    settings = [(start, end) for info, start, end in blocks if info.startswith("toml")]
    if len(settings) != 1:
        raise TaskError(
            f"{manifest}:1: should hold one set of settings. Start the file with YAML between two "
            "`---` lines, or end it with one fenced `toml task` block."
        )
    start, end = settings[0]
    report = Report(manifest, "\n".join(lines[start + 1 : end]), "toml", start + 2)
    for info, first, _ in blocks:
        if not info.startswith(("toml", "notes")):
            report.add_file("unsupported", manifest, f"the `{info}` block is not supported.", first + 1)
    hidden = {number for _, first, last in blocks for number in range(first, last + 1)}
    instruction = "\n".join(line for number, line in enumerate(lines) if number not in hidden)
    document = Document("fenced", report, {}, trim(instruction))
    for name, value in parse_toml(report.text, manifest, TaskError, report.first_line).items():
        if name in _TABLES and isinstance(value, dict):
            for inner, item in value.items():
                _translate((name, inner), item, document)
        else:
            _translate((name,), value, document)
    return document


def _reserved_blocks(lines: list[str], manifest: Path) -> Iterator[tuple[str, int, int]]:
    """Each reserved block's info string, first line and last line. A fence inside another is only text."""
    fence, info, start = "", "", 0
    for number, line in enumerate(lines):
        match = _FENCE.fullmatch(line.rstrip())
        if match and not fence:
            fence, info, start = match[1], match[2], number
        elif match and not match[2] and match[1].startswith(fence):
            fence = ""
            if _RESERVED.fullmatch(info):
                yield info, start, number
    if fence and _RESERVED.fullmatch(info):
        raise TaskError(
            f"{manifest}:{start + 1}: the `{info}` block never ends. Put a {fence} line after it."
        )


def _translate(key: tuple[str, ...], value: Any, document: Document) -> None:
    name, table = ".".join(key), _TABLES.get(key[0], "")
    if name in _KEYS:
        target, convert = _KEYS[name]
        _put(document, target, convert(value, key, document.report))
    elif name in ("agent.network", "sandbox.network", "verifier.network") and isinstance(value, list):
        _put(document, table, {"network_mode": "allowlist", "allowed_hosts": value})
    elif name in ("agent.network", "sandbox.network", "verifier.network") and value in ("open", "none"):
        _put(document, table, {"network_mode": "public" if value == "open" else "no-network"})
    elif key[1:] == ("mount",) and value in [f"/{folder}" for folder in FOLDER_NAMES.get(table, ())]:
        document.mounts[table] = value
    elif name == "sandbox.skills" and isinstance(value, str) and value.startswith("/"):
        _put(document, "environment.skills_dir", value)
    elif (name, value) == ("sandbox.skills", "sandbox/skills"):
        pass  # Where a task's own skills are looked for anyway.
    elif name not in _DESCRIPTIVE and not key[-1].startswith("x-"):
        document.report.add(
            "unsupported", key, "is not supported in a fenced task.md. Remove it to run without."
        )


def _put(document: Document, target: str, value: Any) -> None:
    for part in reversed(target.split(".")):
        value = {part: value}
    document.settings = merged(document.settings, value)
