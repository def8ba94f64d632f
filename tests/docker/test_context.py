"""A build's context: which files are in it, and what changes its hash."""

import os
import shutil

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.backend import ImageSpec
from pytest_benchflow.core.dockerignore import IgnoreRules
from pytest_benchflow.core.errors import BuildError
from pytest_benchflow.sandbox.context import context_files, context_hash
from pytest_benchflow.sandbox.docker.proxy_and_ca import with_certificates
from tests.support.engines import output, running, write_files


@pytest.fixture
def context(tmp_path):
    files = {"Dockerfile": "FROM x\n", "a/b.txt": "b", ".dockerignore": "*.log\n", "x.log": ""}
    folder = write_files(tmp_path / "context", files)
    (folder / "link").symlink_to("a")
    return folder


def key(folder, *extra):
    return context_hash(folder, folder / "Dockerfile", *extra)


CHANGES = {
    "content": lambda folder: (folder / "a/b.txt").write_text("c"),
    "name": lambda folder: (folder / "a/b.txt").rename(folder / "a/c.txt"),
    "mode": lambda folder: (folder / "a/b.txt").chmod(0o755),
    "empty folder": lambda folder: (folder / "new").mkdir(),
    "link": lambda folder: ((folder / "link").unlink(), (folder / "link").symlink_to("b")),
    "dockerfile": lambda folder: (folder / "Dockerfile").write_text("FROM y\n"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_all_that_a_build_sees_changes_the_key(context, change):
    before = key(context)
    change(context)
    assert key(context) != before


def test_place_times_and_ignored_files_do_not(context, tmp_path):
    copy = shutil.copytree(context, tmp_path / "Другая папка", symlinks=True)
    os.utime(copy / "a/b.txt", (1, 1))
    (copy / "x.log").write_text("more")
    assert key(copy) == key(context) != key(context, "linux/arm64")


def test_a_checkouts_umask_does_not_but_a_chosen_write_permission_does(context):
    context.chmod(0o755)
    (context / "a/b.txt").chmod(0o644)
    before = key(context)
    (context / "a/b.txt").chmod(0o664)
    assert key(context) != before
    for path in (context, *context.rglob("*")):
        path.chmod(path.stat().st_mode | (0o2020 if path.is_dir() else 0o020))
    assert key(context) == before


def test_a_pipe_in_the_context_is_not_read(context):
    before = key(context)
    os.mkfifo(context / "pipe")
    assert key(context) != before


def test_a_missing_dockerfile_is_named(tmp_path):
    with pytest.raises(BuildError, match="Dockerfile: cannot be read"):
        key(tmp_path)


def test_a_bad_pattern_is_named(context):
    (context / ".dockerignore").write_text("[z-a]")
    with pytest.raises(BuildError, match=r"\.dockerignore: has a bad pattern"):
        key(context)


async def test_ignoring_agrees_with_the_real_builder(tmp_path, base_image):
    names = [
        "a.md",
        "b.md",
        "d/a.md",
        "d/e/a.pyc",
        "x.pyc",
        "cache/one",
        "cache/keep",
        "t1",
        "t22",
        "l/a",
        "l/b",
        "l/c",
        "d/temp/x",
        "z/y/x",
    ]
    patterns = ["*.md", "!b.md", "**/*.pyc", "/cache/", "!cache/keep", " t? ", "l/[a-b]", "*/temp*", "z/**"]
    rules = "\r\n".join(["\ufeff# note", *patterns])
    files = {".dockerignore": rules, "Dockerfile": f"FROM {base_image}\nCOPY . /c\n"}
    write_files(tmp_path, dict.fromkeys(names, "") | files)
    async with running(image=ImageSpec("t", tmp_path, tmp_path / "Dockerfile")) as sandbox:
        copied = await output(sandbox, "cd /c; find . -type f -printf '%P\\n'")
    ours = {name for name, _ in context_files(tmp_path) if (tmp_path / name).is_file()}
    assert ours == set(copied.split()) == {"b.md", "d/a.md", "cache/keep", "t22", "l/c", *files}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("ab/*?![]\\.^ \n", max_size=20), st.text("ab/.", max_size=12))
def test_any_rules_give_an_answer_or_a_typed_error(tmp_path_factory, text, name):
    folder = tmp_path_factory.getbasetemp()
    (folder / "rules.dockerignore").write_text(text)
    try:
        rules = IgnoreRules.of(folder, folder / "rules")
    except BuildError:
        return
    assert not rules.ignores(name) or text.strip()


def test_certificates_follow_each_from_and_nothing_that_looks_like_one():
    recipe = (
        "from a \\\n # why\n AS b\nRUN python <<'EOF'\nfrom os import path\nEOF\nRUN x \\\n from y\nFROM c\n"
    )
    lines = with_certificates(recipe, "ca").split("\n")
    assert [lines[n - 1] for n, line in enumerate(lines) if "--from=ca" in line] == [" AS b", "FROM c"]
