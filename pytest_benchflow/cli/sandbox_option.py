"""The `--sandbox-option` option, which every command that uses a backend shares."""

import argparse

from pytest_benchflow.core.errors import ConfigError


def add_sandbox_option(parser: argparse.ArgumentParser) -> None:
    """Add `--sandbox-option K=V`, which also takes the plugin's name for it."""
    names = ("--sandbox-option", "--bench-sandbox-option")
    parser.add_argument(*names, action="append", default=[], metavar="K=V", help="a setting of the backend")


def sandbox_options(arguments: argparse.Namespace) -> dict[str, str]:
    """The `--sandbox-option` values by their keys. Raises `ConfigError` for one without `=`."""
    if malformed := [each for each in arguments.sandbox_option if "=" not in each]:
        raise ConfigError(f"--sandbox-option {malformed[0]!r} has no value. Write KEY=VALUE.")
    return dict(each.split("=", 1) for each in arguments.sandbox_option)
