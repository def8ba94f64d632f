"""Rewriting a manifest's settings in the current spelling of `task.toml`.

Old key names, BenchFlow's key names, shorthands and profiles all end here, so that one model can validate
them.
"""

import re
from typing import Any

from pytest_benchflow.tasks.document import ManifestDocument
from pytest_benchflow.tasks.problems import KeyPath, SettingsReport

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*([KMGT])(?:i?B)?\s*", re.IGNORECASE)
_MEGABYTES_PER_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")

_CODER = {
    "agent": "codex-acp",
    "model": "gpt-5.5",
    "reasoning_effort": "xhigh",
    "capabilities": ["code-edit", "tests"],
}
_REVIEWER = {"agent": "claude-agent-acp", "model": "claude-sonnet-4-6", "capabilities": ["review"]}
#: The defaults that BenchFlow's presets stand for. The empty ones only describe evidence for its leaderboard.
PROFILES: dict[str, dict[str, Any]] = {
    "code-change": {
        "metadata": {"category": "code-change"},
        "agent": {"timeout_sec": 7200, "network_mode": "no-network"},
        "verifier": {"timeout_sec": 1200, "user": "root"},
        "environment": {
            "docker_image": "ubuntu:24.04",
            "network_mode": "no-network",
            "cpus": 4,
            "memory_mb": 8192,
            "storage_mb": 10240,
            "workdir": "/repo",
        },
        "benchflow": {"prompt": {"composition": "append"}},
    },
    "harbor-compatible": {
        "metadata": {"category": "harbor-compatible"},
        "environment": {"cpus": 1, "memory_mb": 2048},
    },
    "multi-agent": {
        "agents": {"roles": {"architect": _CODER, "implementer": _CODER, "reviewer": _REVIEWER}},
        "scenes": [
            {"name": "design", "turns": ["architect"]},
            {"name": "implement", "turns": ["implementer"]},
            {"name": "review", "turns": ["reviewer"]},
        ],
    },
    "reward-kit": {"benchflow": {"verifier": {"implementation": {"type": "reward-kit"}}}},
    "acceptance-live": {},
    "leaderboard-local": {},
}


def normalise_settings(document: ManifestDocument) -> dict[str, Any]:
    """The document's settings in the current spelling.

    Values of the wrong type are left for the model to refuse.
    """
    settings, report = document.settings, document.report
    if document.layout == "md":
        settings = _without_nulls(settings)
        if "environment" in settings:
            report.add("warning", ("environment",), "is the old spelling in task.md. Rename it to `sandbox`.")
        _expand_folder_shorthands(settings)
    else:
        settings = dict(settings)
    extra = get_nested(settings, "benchflow", "compat", "extra")
    _normalise_tables(settings, report)
    if isinstance(extra, dict):
        # BenchFlow's importer moves the keys that it does not know to this table. We support some of them.
        extra_settings = dict(extra)
        _normalise_tables(extra_settings, report)
        settings = deep_merge(extra_settings, settings)
        del settings["benchflow"]["compat"]["extra"]
    if document.layout == "md":
        _expand_name_and_image(settings)
        settings = deep_merge(_profile_defaults(settings, report), settings)
    return settings


def deep_merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """A new table with the keys of both, in which `over` wins. Tables that both hold are merged too."""
    both = {
        key: deep_merge(base[key], over[key])
        for key in over
        if isinstance(base.get(key), dict) and isinstance(over[key], dict)
    }
    return {**base, **over, **both}


def get_nested(table: Any, *keys: str) -> Any:
    """The value under these keys, or None where one is missing or does not lead to a table."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def megabytes(size: Any, key: KeyPath, report: SettingsReport) -> int:
    """Parse a size such as `512M` or `2G`, as a number of megabytes."""
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match is None:
        raise report.error(key, f'{size!r:.80} is not a size. Write it like "512M" or "2G".')
    return int(float(match[1]) * _MEGABYTES_PER_UNIT[match[2].upper()])


def _without_nulls(value: Any) -> Any:
    """The value without its null keys. TOML has no null, so YAML's bare `key:` leaves a key unset."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _expand_folder_shorthands(settings: dict[str, Any]) -> None:
    """Move `verifier: PATH` and `oracle: PATH` to the `benchflow` table's `path` keys."""
    for key in ("verifier", "oracle"):
        if isinstance(settings.get(key), str):
            settings.update(deep_merge({"benchflow": {key: {"path": settings.pop(key)}}}, settings))


def _expand_name_and_image(settings: dict[str, Any]) -> None:
    """Move a top-level `name` to `task.name`, and `image` to `environment.docker_image`."""
    if "name" in settings:
        name = settings.pop("name")
        if isinstance(name, str | int) and "/" not in str(name):
            name = f"benchflow/{name}"
        settings.update(deep_merge({"task": {"name": name}}, settings))
    if "image" in settings:
        settings.update(deep_merge({"environment": {"docker_image": settings.pop("image")}}, settings))


def _profile_defaults(settings: dict[str, Any], report: SettingsReport) -> dict[str, Any]:
    """Remove `profile` and `profiles` from the settings, and return the defaults that they name."""
    defaults: dict[str, Any] = {}
    for key in ("profile", "profiles"):
        names = settings.pop(key, [])
        for name in names if isinstance(names, list) else [names]:
            if not isinstance(name, str) or name not in PROFILES:
                raise report.error(
                    (key,), f"{name!r:.80} is not a profile. Choose from {', '.join(PROFILES)}."
                )
            defaults = deep_merge(defaults, PROFILES[name])
    return defaults


def _normalise_tables(settings: dict[str, Any], report: SettingsReport) -> None:
    if "version" in settings:
        settings.setdefault("schema_version", settings.pop("version"))
        report.add("note", ("version",), "is the old name of `schema_version`. Rename it.")
    _rename_key(settings, "oracle", "solution", (), report)
    _normalise_environment(settings, (), report)
    _normalise_verifier(settings, (), report)
    if isinstance(steps := settings.get("steps"), list):
        settings["steps"] = steps = [dict(step) if isinstance(step, dict) else step for step in steps]
        for index, step in enumerate(steps):
            if isinstance(step, dict):
                _normalise_verifier(step, ("steps", index), report)
    solution = settings.get("solution")
    if isinstance(solution, dict):
        # Variables may stand directly in the table, in place of its `env`.
        variables = {key: value for key, value in solution.items() if _VARIABLE.fullmatch(key)}
        if variables:
            others = {key: value for key, value in solution.items() if key not in variables}
            settings["solution"] = deep_merge({"env": variables}, others)


def _rename_key(table: dict[str, Any], old: str, new: str, under: KeyPath, report: SettingsReport) -> None:
    if old in table:
        if new in table:
            raise report.error((*under, old), f"means the same as `{new}`. Keep one of the two.")
        table[new] = table.pop(old)


def _normalise_verifier(parent: dict[str, Any], under: KeyPath, report: SettingsReport) -> None:
    if isinstance(verifier := parent.get("verifier"), dict):
        parent["verifier"] = verifier = dict(verifier)
        _rename_key(verifier, "sandbox_mode", "environment_mode", (*under, "verifier"), report)
        _normalise_environment(verifier, (*under, "verifier"), report)
        if get_nested(verifier, "hardening", "protect") is not None:
            verifier["hardening"] = hardening = dict(verifier["hardening"])
            verifier["protect"] = hardening.pop("protect")


def _normalise_environment(parent: dict[str, Any], under: KeyPath, report: SettingsReport) -> None:
    _rename_key(parent, "sandbox", "environment", under, report)
    if not isinstance(table := parent.get("environment"), dict):
        return
    parent["environment"] = table = dict(table)
    under = (*under, "environment")
    _rename_key(table, "image", "docker_image", under, report)
    if isinstance(table.get("os"), str):
        table["os"] = table["os"].lower()
    for old in ("memory", "storage"):
        if old in table:
            size = megabytes(table.pop(old), (*under, old), report)
            report.add("note", (*under, old), f"is an old spelling. Write `{old}_mb`, as {size}.")
            if table.get(f"{old}_mb", size) != size:
                report.add(
                    "warning", (*under, old), f"differs from `{old}_mb`, and wins. Keep one of the two."
                )
            table[f"{old}_mb"] = size
    if "allow_internet" in table:
        _normalise_allow_internet(table, (*under, "allow_internet"), report)


def _normalise_allow_internet(table: dict[str, Any], key: KeyPath, report: SettingsReport) -> None:
    allowed = table.pop("allow_internet")
    if not isinstance(allowed, bool):
        raise report.error(key, f"should be true or false, without quotes (got {allowed!r:.80}).")
    report.add("note", key, "is an old spelling. Write `network_mode`, as public or no-network.")
    mode = table.setdefault("network_mode", "public" if allowed else "no-network")
    if not allowed and mode != "no-network":
        report.add("warning", key, "contradicts `network_mode`, which wins. Remove it.")
