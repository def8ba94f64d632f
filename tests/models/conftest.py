"""Fixtures for the tests of the models package."""

import os
import re

import pytest

_PROVIDERS = re.compile(
    r"KEY|TOKEN|_BASE_URL$|_proxy$|^(AWS|AZURE|GOOGLE|CLOUD|CLAUDE|CODEX|ANTHROPIC)_", re.I
)


@pytest.fixture(autouse=True)
def no_real_credentials(request, monkeypatch, tmp_path):
    """Keep the developer's keys, logins and `.env` away from every test."""
    for name in [name for name in os.environ if _PROVIDERS.search(name)]:
        if not (name.lower().endswith("_proxy") and request.node.get_closest_marker("interop")):
            monkeypatch.delenv(name)
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def folder(tmp_path):
    """A rollout's folder."""
    return tmp_path / "job" / "rollout"
