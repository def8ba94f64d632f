"""Redacting secrets, and giving a task the host's variables."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core import journal as journal_module
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.redact import is_secret
from pytest_benchflow.core.templates import resolve_env

SECRET = 'sk-can\\ary"0123'


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path)
    journal.redactor.add(SECRET)
    return journal


def test_redaction_keeps_json_valid(journal):
    journal.write("f.json", {"text": f"\\{SECRET}\\", "nested": json.dumps(SECRET)})
    assert json.loads((journal.folder / "f.json").read_text()) == {
        "text": "\\[redacted]\\",
        "nested": '"[redacted]"',
    }


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 20), st.text("sk-c é", max_size=12))
def test_a_secret_split_over_reads_is_redacted(tmp_path_factory, size, noise):
    journal = Journal(tmp_path_factory.mktemp("log"))
    journal.redactor.add(SECRET)
    data = f"{noise}{SECRET}{noise}".encode()
    with journal.log("log", None) as log:
        for start in range(0, len(data), size):
            log(data[start : start + size])
    assert (journal.folder / "log").read_text() == f"{noise}[redacted]{noise}"


def test_a_secret_that_was_saved_with_a_line_break_is_redacted_without_it(journal):
    journal.redactor.add_env({"MY_KEY": "0123456789\r\n"})
    assert journal.redactor.text("Bearer 0123456789.") == "Bearer [redacted]."


def test_a_huge_log_keeps_its_start_and_end(journal):
    with journal.log("log", None) as log:
        log(b"start")
        for _ in range(40):
            log(b"x" * 2**20)
        log(b"end")
    data = (journal.folder / "log").read_bytes()
    assert data.startswith(b"start") and data.endswith(b"end") and b"bytes left out" in data
    assert len(data) < journal_module.LOG_HEAD_BYTES + 2 * journal_module.LOG_TAIL_BYTES


@pytest.mark.parametrize(
    "name", ["OPENAI_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD", "GH_PAT", "APIKEY"]
)
def test_names_of_secrets(name):
    assert is_secret(name, "x")


@pytest.mark.parametrize("name", ["PATH", "PWD", "OLDPWD", "MAX_TOKENS", "TOKENIZERS_PARALLELISM", "AUTHOR"])
def test_names_of_other_things(name):
    assert not is_secret(name, "x")
    assert is_secret(name, "postgres://me:hunter2@db/x")


def test_templates(journal, monkeypatch):
    monkeypatch.setenv("BF_SET", "yes")
    monkeypatch.setenv("BF_EMPTY", "")
    env = {"a": "${BF_SET}", "b": "${BF_EMPTY:-no}", "c": "${BF_UNSET:-default}", "d": "x${BF_SET}"}
    assert resolve_env(env, [], journal, "t") == {"a": "yes", "b": "", "c": "default", "d": "x${BF_SET}"}
    with pytest.raises(ConfigError, match="t: a needs the host's BF_UNSET"):
        resolve_env({"a": "${BF_UNSET}"}, [], journal, "t")


def test_a_host_secret_needs_consent_and_is_then_redacted(journal, monkeypatch):
    monkeypatch.setenv("BF_API_KEY", "0123456789")
    with pytest.raises(ConfigError, match="--bench-allow=env:BF_API_KEY"):
        resolve_env({"X": "${BF_API_KEY:-}"}, ["env:OTHER"], journal, "t")
    for allow in ("env:BF_API_KEY", "host-secrets"):
        assert resolve_env({"X": "${BF_API_KEY}"}, [allow], journal, "t") == {"X": "0123456789"}
    assert journal.redactor.text("0123456789") == "[redacted]"


def test_dotenv_lies_under_the_environment(tmp_path, monkeypatch):
    (tmp_path / ".env").write_bytes(b"\xef\xbb\xbfBF_A=file\r\nexport BF_B='file'\r\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BF_B", "shell")
    assert (host_env()["BF_A"], host_env()["BF_B"]) == ("file", "shell")
