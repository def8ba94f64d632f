"""One `EvaluationConfig` from the ini file, a run file and the command line, each beating the one before."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.jobs.config import EvaluationConfig, Variant
from pytest_benchflow.jobs.selection import parse_shard
from pytest_benchflow.plugin import arguments
from pytest_benchflow.plugin.options import OPTIONS, PLUGIN_ONLY, Option

DEFAULT_PROGRESS_SEC = 15

_BY_KEY = {option.key: option for option in OPTIONS.values()}
_INPUTS = ("select", "providers", "skills_dir", "replay", "context_root", "ca_bundle", "baseline")
_OUTPUT_FILES = ("html", "sound_list")


def load_settings(config: pytest.Config) -> EvaluationConfig:
    here = config.invocation_params.dir
    ini_file = config.inipath if config.inipath and config.inipath.is_file() else None
    ini_dir = ini_file.parent if ini_file else here
    ini, given = arguments.from_ini(config), arguments.from_command_line(config)
    layers = [_layer(ini, f"{ini_file}: " if ini_file else "-o ").anchored(ini_dir)]
    if file := given.get("config", ini.get("config")):
        start = here if "config" in given else ini_dir
        layers.append(EvaluationConfig.from_yaml(start / Path(str(file)).expanduser()))
    layers.append(_layer(given).anchored(here))

    settings = EvaluationConfig()
    for layer in layers:
        if layer is layers[-1] and config.args_source is pytest.Config.ArgsSource.ARGS:
            settings = settings.model_copy(update={"tasks": [], "datasets": [], "source_env": None})
        settings = overlay(settings, layer)
    settings.jobs_dir = here / settings.jobs_dir
    settings.controls = settings.controls or settings.sound_list is not None
    _check(settings)
    return settings


def progress_interval(config: pytest.Config) -> float:
    values = {**arguments.from_ini(config, ["progress"]), **arguments.from_command_line(config)}
    default = DEFAULT_PROGRESS_SEC if config.getoption("verbose", 0) >= 0 else 0
    try:
        seconds = float(values.get("progress", default))
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 <= seconds <= 86400:
        raise ConfigError(
            f"--bench-progress: {values['progress']!r} is not a pause. Give 0 to 86400 seconds."
        )
    return seconds


def overlay(under: EvaluationConfig, over: EvaluationConfig) -> EvaluationConfig:
    """What `over` sets replaces what is under it. Tables are merged key by key."""
    update = {name: _merged(getattr(under, name), getattr(over, name)) for name in over.model_fields_set}
    if "retry" in update:
        update["retry"] = under.retry.model_copy(update=over.retry.model_dump(exclude_unset=True))
    if over.tasks or over.datasets or over.source_env:
        update.update(tasks=over.tasks, datasets=over.datasets, source_env=over.source_env)
    if over.variants:
        update["agents"] = over.agents
    elif under.variants:
        names = {variant.name for variant in under.variants}
        chosen = [variant for variant in under.variants if not over.agents or variant.name in over.agents]
        update["variants"] = [_under(variant, over) for variant in chosen]
        if over.agents:
            update["agents"] = [agent for agent in over.agents if agent not in names]
    return under.model_copy(update=update)


def _merged(under: Any, over: Any) -> Any:
    return {**under, **over} if isinstance(under, dict) and isinstance(over, dict) else over


def _under(variant: Variant, over: EvaluationConfig) -> Variant:
    if over.models:
        raise ConfigError(
            f"--model cannot change the variant {variant.name!r}, whose name stands for its model. "
            "Add a variant, or pass --agent as well."
        )
    both = variant.model_fields_set & over.model_fields_set
    return variant.model_copy(
        update={name: _merged(getattr(variant, name), getattr(over, name)) for name in both}
    )


def _layer(values: Mapping[str, Any], ini_place: str = "") -> EvaluationConfig:
    def spelled(option: Option) -> str:
        return ini_place + option.ini if ini_place else option.flag

    fields: dict[str, Any] = {}
    for name, value in values.items():
        if name not in PLUGIN_ONLY:
            outer, _, inner = OPTIONS[name].key.partition(".")
            parsed = _parse(OPTIONS[name], value, spelled(OPTIONS[name]))
            fields[outer] = {**fields.get(outer, {}), inner: parsed} if inner else parsed
    try:
        return EvaluationConfig(**fields)
    except ConfigError as error:
        keys = re.compile(rf"^({'|'.join(map(re.escape, _BY_KEY))})(\.\S+)?:", re.MULTILINE)
        raise ConfigError(keys.sub(lambda match: f"{spelled(_BY_KEY[match[1]])}:", str(error))) from None


def _parse(option: Option, value: Any, spelling: str) -> Any:
    if option.kind == "flag" or isinstance(value, dict):
        return value
    many = value if isinstance(value, list) else [value]
    if option.name == "prompt":
        return [prompt or None for prompt in many]
    if "" in many:
        # An unset shell variable must not quietly switch a gate or a selection off.
        raise ConfigError(f"{spelling}: is empty. Give a value, or leave the option out.")
    if option.kind in ("one", "many"):
        return value if option.kind == "one" else many
    pairs = [str(pair).partition("=") for pair in many]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise ConfigError(f"{spelling}: takes KEY=VALUE. Give one pair each time.")
    return {key.strip(): _json_or_text(text) if option.kind == "values" else text for key, _, text in pairs}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _check(settings: EvaluationConfig) -> None:
    """What would otherwise fail each rollout in turn, or only once they had all been paid for."""
    for holder in (settings, *settings.variants):
        for key in _INPUTS:
            path: Path | None = getattr(holder, key, None)
            if path and not path.exists():
                raise ConfigError(f"{_BY_KEY[key].flag}: {path} does not exist. Check the path.")
        if holder.base_url:
            from pytest_benchflow.models.providers.endpoints import api_root

            api_root(holder.base_url, "--bench-base-url")
        if holder.sandbox not in ("docker", "local"):
            from pytest_benchflow.sandbox.registry import BACKENDS

            BACKENDS.load(holder.sandbox)
    # A variant may run on another backend, which the options may be meant for.
    if settings.sandbox_options and not settings.variants:
        from pytest_benchflow.core.backend import ProviderSettings
        from pytest_benchflow.sandbox.registry import get_provider

        get_provider(settings.sandbox, ProviderSettings(settings.sandbox_options))
    for key in _OUTPUT_FILES:
        path = getattr(settings, key)
        if path and (path.is_dir() or any(parent.is_file() for parent in path.parents)):
            raise ConfigError(f"{_BY_KEY[key].flag}: {path} cannot be a file. Give another path.")
    if settings.shard is not None:
        parse_shard(settings.shard)
    if settings.max_drop is not None and settings.baseline is None:
        raise ConfigError("--bench-max-drop: needs a job to compare with. Add --bench-baseline.")
    if settings.otlp_endpoint and not settings.otlp_endpoint.startswith(("http://", "https://")):
        raise ConfigError("--bench-otlp-endpoint: is not a URL. Write it as http://HOST:4318.")
