"""Reading and writing files, safe names, and loading a run file."""

import json

import pytest
from hypothesis import given, settings, strategies as st

import pytest_benchflow as bf
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import (
    clean_script,
    parse_yaml,
    read_json_lines,
    read_text,
    read_yaml,
    to_json,
)
from pytest_benchflow.core.names import slug

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "f").write_bytes(f"a: é{newline}b: 语{newline}".encode(encoding))
    assert read_yaml(tmp_path / "f") == {"a": "é", "b": "语"}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"a: 1\nb: \xe9\n", "f:2: is not valid UTF-8"),
        (b"a: 1\n\tb: 2\n", "f:2: is not valid YAML"),
        (b"a: 1\nb: \x1b\n", "f:2: holds the control character U.001B"),
        (b"- 1\n", "holds a list"),
        (b"a: 1\nb: 2\na: 3\n", "f:3: `a` is given twice"),
        (b"a: !!bool maybe\n", "does not fit its type"),
        (b"a: !!timestamp soon\n", "does not fit its type"),
        (b"a: !!float\n", "does not fit its type"),
        (b"a: 0x" + b"f" * 5000, "f:1: holds a number of over"),
        (b"a: " + b"[" * 200 + b"]" * 200, "nests deeper"),
        (b"a: &a [*a]\n", "fewer aliases"),
        (
            b"a0: &a0 [1, 1]\n"
            + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "expands",
        ),
    ],
    ids=[
        "latin-1",
        "tab",
        "escape",
        "list",
        "twice",
        "bool",
        "time",
        "float",
        "long",
        "deep",
        "circular",
        "bomb",
    ],
)
def test_bad_yaml_is_refused_by_name(tmp_path, content, problem):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(ConfigError, match=problem):
        read_yaml(tmp_path / "f")


def test_a_file_over_the_limit_is_refused(tmp_path):
    (tmp_path / "f").write_text("x" * 11)
    assert read_text(tmp_path / "f", limit=11) == "x" * 11
    with pytest.raises(ConfigError, match="over the limit"):
        read_text(tmp_path / "f", limit=10)


@seeded
@given(st.text("ab:-[]{}&*!?|>'\"#% \n\t0.", max_size=40))
def test_any_yaml_gives_a_mapping_or_our_error(text):
    try:
        value = parse_yaml(text, "f")
    except ConfigError as error:
        assert str(error).startswith("f")
    else:
        assert isinstance(value, dict)


def test_json_is_always_strict():
    assert json.loads(to_json({"a": [float("nan"), float("inf")], "b": "\ud800"})) == {
        "a": [None, None],
        "b": "?",
    }


def test_a_line_that_a_crash_cut_short_is_left_out(tmp_path):
    (tmp_path / "log").write_text('{"a": 1}\n{"a"')
    assert read_json_lines(tmp_path / "log") == [{"a": 1}]


@seeded
@given(st.text(max_size=80), st.text(max_size=80))
def test_slugs_are_safe_and_distinct(one, other):
    assert slug(one).isascii() and "/" not in slug(one) and slug(one).strip(".")
    assert (slug(one) == slug(other)) == (one == other)


def test_only_a_script_saved_with_crlf_loses_its_crs():
    assert clean_script(b"\xef\xbb\xbf#!/bin/sh\r\necho\r\n") == b"#!/bin/sh\necho\n"
    assert clean_script(b"#!/bin/sh\ncat <<E\na\r\nE\n") == b"#!/bin/sh\ncat <<E\na\r\nE\n"


def test_a_config_file_starts_its_paths_at_its_own_folder(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "task-path: t\nenvironment: local\nagent: script:a.sh\nretry: {max_retries: 2}\n"
        "scenes: [{name: s, roles: [{name: r, agent: b.toml, skills_dir: k}], turns: [{role: r}]}]\n"
    )
    config = bf.RolloutConfig.from_yaml(tmp_path / "run.yaml")
    assert (config.task_path, config.sandbox, config.retry.max_retries) == (tmp_path / "t", "local", 2)
    assert config.agent == f"script:{tmp_path}/a.sh"
    assert config.scenes[0].roles[0] == bf.Role("r", f"{tmp_path}/b.toml", skills_dir=tmp_path / "k")


def test_a_config_files_text_stays_as_it_was_typed(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "task_path: t\nagent-version: 1.10\njob: 2026-01-02\nagent_env: {MASK: 022, NO: yes}\n"
        "sampling: &s {temperature: 0.50}\nextra_body: {<<: *s, api_version: 2}\n"
    )
    config = bf.RolloutConfig.from_yaml(tmp_path / "run.yaml")
    assert (config.agent_version, config.job_name) == ("1.10", "2026-01-02")
    assert config.agent_env == {"MASK": "022", "NO": "yes"}
    assert config.extra_body == {"temperature": 0.5, "api_version": 2}


def test_a_bad_setting_names_its_file_and_key(tmp_path):
    (tmp_path / "run.yaml").write_text("task_path: t\nretry: {max_retry: 2}\n")
    with pytest.raises(ConfigError, match=r"run.yaml: retry.max_retry: is not a known key"):
        bf.RolloutConfig.from_yaml(tmp_path / "run.yaml")


def test_every_public_name_resolves():
    assert all(getattr(bf, name) for name in bf.__all__)
    assert (bf.Trial, bf.Job, bf.RunResult) == (bf.Rollout, bf.Evaluation, bf.RolloutResult)
