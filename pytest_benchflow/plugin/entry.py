"""The plugin's `pytest11` entry point, which registers the hooks in `hooks.py`."""

import pytest


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest rewrites the asserts of a plugin's whole package, and so passes over its installed bytecode.
    # Where nothing may be written beside the source, that would cost seconds in each run and each worker.
    # This use of a private attribute is not in `compat.py` because it must come before any import of ours.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("pytest_benchflow")
    from pytest_benchflow.plugin import hooks

    pluginmanager.register(hooks, "benchflow-hooks")
