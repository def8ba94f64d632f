"""Loading the rest of the plugin, once a run turns out to need it.

The garbage collector is slowed while the plugin loads and pytest collects, and what was made by then is
frozen. Modules, schemas and items live as long as the process, and walking them again and again (at imports,
at pytest's end and at exit) is a fifth of a one-task run.
"""

from __future__ import annotations

import atexit
import gc
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_benchflow.plugin.session import BenchSession

_SESSION: pytest.StashKey[BenchSession] = pytest.StashKey()
_GC_THRESHOLD_WHILE_LOADING = 200_000

_gc_was_slowed = False
_gc_thresholds_to_restore: tuple[int, ...] | None = None


def activate(config: pytest.Config) -> BenchSession:
    """Return this process's `BenchSession`. The first call imports it, and reads the settings."""
    if _SESSION not in config.stash:
        slow_gc(config)
        from pytest_benchflow.plugin.session import BenchSession

        config.stash[_SESSION] = BenchSession(config)
    return config.stash[_SESSION]


def is_active(config: pytest.Config) -> bool:
    """Whether `activate` has been called for this run."""
    return _SESSION in config.stash


def slow_gc(config: pytest.Config) -> None:
    """Make garbage collections rare until `freeze_and_restore_gc`.

    This acts once in a process, so that one which runs pytest many times freezes nothing of the later runs.
    """
    global _gc_was_slowed, _gc_thresholds_to_restore
    if _gc_was_slowed:
        return
    _gc_was_slowed = True
    _gc_thresholds_to_restore = gc.get_threshold()
    # A threshold of 0 is someone's way of turning the collector off.
    if _gc_thresholds_to_restore[0] != 0:
        gc.set_threshold(_GC_THRESHOLD_WHILE_LOADING)
    config.add_cleanup(freeze_and_restore_gc)
    atexit.register(gc.freeze)


def freeze_and_restore_gc() -> None:
    """End `slow_gc`: exempt all present objects from collection, and put the thresholds back."""
    global _gc_thresholds_to_restore
    if _gc_thresholds_to_restore:
        gc.freeze()
        gc.set_threshold(*_gc_thresholds_to_restore)
        _gc_thresholds_to_restore = None
