"""Putting the table of options on pytest's command line and among its ini keys, and reading them back."""

import argparse
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import pytest

from pytest_benchflow.plugin import compat
from pytest_benchflow.plugin.options import OPTIONS, SHORT_FORMS, Option


def add_options(parser: pytest.Parser) -> None:
    """Register each option and its ini key. A flag also gets a hidden `--bench-no-NAME`."""
    group = parser.getgroup(
        "benchflow", "agent benchmark tasks (--agent, --model and --sandbox are short forms)"
    )
    for option in OPTIONS.values():
        group.addoption(option.flag, help=option.help, **_argparse_keywords(option))
        if option.kind == "flag":
            off = f"--bench-no-{option.name}"
            group.addoption(off, dest=option.ini, action="store_false", default=None, help=argparse.SUPPRESS)
        kind: Any = "string" if option.kind in ("one", "flag") else "linelist"
        parser.addini(option.ini, f"Default for {option.flag}", type=kind, default=None)


def _argparse_keywords(option: Option) -> dict[str, Any]:
    if option.kind == "flag":
        return {"dest": option.ini, "default": None, "action": "store_true"}
    action = "store" if option.kind == "one" else "append"
    return {"dest": option.ini, "default": None, "action": action, "metavar": option.metavar}


def uses_short_forms(args: Iterable[str]) -> bool:
    """Whether any of the arguments is `--agent`, `--model` or `--sandbox`."""
    return any(arg.startswith("--") and arg[2:].partition("=")[0] in SHORT_FORMS for arg in args)


def drop_short_form_values(config: pytest.Config, args: list[str]) -> None:
    """Take the values of short forms out of the paths where pytest will look for conftests.

    Until `--sandbox` is registered, pytest takes the `docker` after it for a path.
    """
    paths = compat.early_path_arguments(config)
    for arg, value in pairwise(args):
        if "=" not in arg and uses_short_forms([arg]) and value in paths:
            paths.remove(value)


def add_short_forms(parser: pytest.Parser, args: list[str]) -> None:
    """Register the short forms that the arguments use, unless a conftest or another plugin has them."""
    _, unknown_args = parser.parse_known_and_unknown_args(args)
    unknown = {arg.partition("=")[0] for arg in unknown_args}
    # Python before 3.12.8 takes an unknown `--agent=a b` for a path.
    unknown |= {arg.partition("=")[0] for arg in parser.parse_known_args(args).file_or_dir}
    for name in SHORT_FORMS:
        if f"--{name}" in unknown:
            parser.getgroup("benchflow").addoption(
                f"--{name}", help=argparse.SUPPRESS, **_argparse_keywords(OPTIONS[name])
            )


def from_command_line(config: pytest.Config) -> dict[str, Any]:
    """Return the values of the options that the command line gives, by name and not yet parsed."""
    values = {name: getattr(config.option, option.ini, None) for name, option in OPTIONS.items()}
    return {name: value for name, value in values.items() if value is not None}


def from_ini(config: pytest.Config, names: Iterable[str] = OPTIONS) -> dict[str, Any]:
    """Return the values of these options that the ini file or `-o` gives, by name and not yet parsed."""
    values = {name: _ini_value(config, OPTIONS[name].ini) for name in names}
    return {name: value for name, value in values.items() if value not in (None, "", [])}


def _ini_value(config: pytest.Config, key: str) -> Any:
    try:
        return config.getini(key)
    except (TypeError, pytest.UsageError):
        # In pytest 9's own TOML tables `bench_trials = 3` is a number, which a key of text refuses.
        return compat.raw_ini_value(config, key)
