"""The channel between the xdist controller and a worker, and the switch that wakes the rest of the plugin."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytest

from pytest_benchflow.plugin import gc_tuning

if TYPE_CHECKING:
    from pytest_benchflow.plugin.session import BenchSession

CHANNEL = "benchflow_channel"
RUN: pytest.StashKey[BenchSession] = pytest.StashKey()


class Plugin:
    """Shows only its hooks. Older pluggy and pytest read every attribute, which would start the lazy ones."""

    def __dir__(self) -> list[str]:
        return [name for name in dir(type(self)) if name.startswith("pytest_")]


def activate(config: pytest.Config) -> BenchSession:
    """This process's part in the run. The first call imports the plugin proper, and checks the settings."""
    if RUN not in config.stash:
        gc_tuning.begin_loading(config)
        from pytest_benchflow.plugin.session import BenchSession

        config.stash[RUN] = BenchSession(config)
    return config.stash[RUN]


def send(channel: Any, *message: Any) -> None:
    """JSON keeps out what execnet dies of, such as lone surrogates. The other end may already be gone."""
    with suppress(OSError):
        channel.send(json.dumps(message, default=str))
