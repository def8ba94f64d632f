"""Fixtures that run pytest on a user's project of tasks."""

import os
import sys

import pytest

from tests.support.suite import Suite

HOME = os.environ["HOME"]


class LibraryKeeper:
    """Puts back the libraries that pytester takes out of `sys.modules` after a run and after a test.

    Importing them anew for each run would be slow, and would make two copies of each class. The project's own
    modules stay forgotten. As a plugin of an inner run, it notes the modules when that run ends.
    """

    def __init__(self, temporary_folder):
        self._temporary_folder = str(temporary_folder)
        self._libraries = {}

    def note(self):
        for name, module in sys.modules.copy().items():
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            if not file.startswith(self._temporary_folder):
                self._libraries[name] = module

    def put_back(self):
        sys.modules.update(self._libraries)

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config):
        early_config.add_cleanup(self.note)


class LibraryKeepingSuite(Suite):
    """A `Suite` whose runs in this process share the libraries that they import."""

    def __init__(self, pytester, keeper):
        super().__init__(pytester)
        self._keeper = keeper

    def run(self, *words, plugins=(), extra_plugins=()):
        arguments = self.arguments(words, plugins)
        try:
            return self.pytester.runpytest_inprocess(*arguments, plugins=[self._keeper, *extra_plugins])
        finally:
            self._keeper.put_back()


@pytest.fixture
def suite(request, tmp_path_factory, monkeypatch):
    """A project of a user's. Nothing can run in it: see `live`."""
    keeper = LibraryKeeper(tmp_path_factory.getbasetemp())
    # Added before pytester is set up, so that it runs after pytester's own teardown.
    request.node.addfinalizer(keeper.put_back)
    pytester = request.getfixturevalue("pytester")
    # pytester moves the home folder, and with it the cache and Docker's plugins.
    monkeypatch.setenv("HOME", HOME)
    monkeypatch.setenv("COLUMNS", "200")
    suite = LibraryKeepingSuite(pytester, keeper)
    yield suite
    suite.close()
    keeper.note()


@pytest.fixture
def live(suite, any_backend):
    """`suite`, with a real sandbox."""
    suite.sandbox = any_backend
    return suite
