"""The fixtures of the plugin's tests, which these tests use too."""

from tests.plugin.conftest import live, suite  # noqa: F401
