"""The tests that every sandbox backend must pass. See docs/backends.md."""

import pytest

# Naming the package itself, which is already being imported, would draw a warning.
pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("commands", "files", "lifecycle", "check_context"))
)

from pytest_benchflow.sandbox.conformance.suite import SandboxConformance  # noqa: E402

__all__ = ["SandboxConformance"]
