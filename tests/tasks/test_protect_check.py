"""What `check` says of a pattern of `protect` that matches nothing."""

import json

import pytest

from pytest_benchflow.tasks.check import check_task
from tests.support.tasks import write_task

PLAIN = "FROM python:3.12-slim\nRUN apt-get update && apt-get install -y make && pip install pytest==8\n"
COPIED = f"{PLAIN}WORKDIR /app\nCOPY app .\nRUN git init -q && git add -A\n"
FILES = ("Makefile", "config.h.in", "tests/test_a.py", "secret.txt")


def problems(tmp_path, dockerfile, patterns, toml=""):
    files = {f"environment/app/{name}": "" for name in FILES} | {"environment/.dockerignore": "**/secret.txt"}
    toml = f"[verifier.hardening]\nprotect = {json.dumps(patterns)}\n{toml}"
    task = write_task(tmp_path / "task", dockerfile=dockerfile, toml=toml, files=files)
    return [problem for problem in check_task(task) if "protect" in problem.message]


def test_a_misspelt_path_is_named_with_its_line_and_the_likely_file(tmp_path):
    [problem] = problems(tmp_path, COPIED, ["Makefile", "Makefiel"])
    assert (problem.level, problem.path.name, problem.line) == ("warning", "task.toml", 2)
    assert problem.message == (
        "verifier.hardening.protect: Makefiel matches no file at /app/Makefiel, so nothing is put back. "
        "Did you mean /app/Makefile?"
    )


@pytest.mark.parametrize(
    ("dockerfile", "pattern", "level"),
    [
        (COPIED, "tests", None),
        (COPIED, "tests/*.py", None),
        (COPIED, "/app/Make*", None),
        (COPIED, "conftest.py", None),
        (COPIED, "/etc/passwd", None),
        (COPIED, ".git/config", None),
        (COPIED, "spec/*.py", "warning"),
        (COPIED, "secret.txt", "warning"),
        (f"{PLAIN}COPY app /app", "Makefile", "warning"),
        (f"{PLAIN}WORKDIR /app\nCOPY app/Makefile ./", "Makefile", None),
        (f"{COPIED}RUN ./configure", "config.h", None),
        (f"{COPIED}RUN ./configure", "makefile", "note"),
        (f"{COPIED}RUN apt-get update > log", "log", None),
        (f"{COPIED}RUN pip install -e .", "a.egg-info", None),
        (f"{COPIED}COPY --from=other /out .", "built", None),
        (f"{COPIED}ADD https://example.com/a .", "a", None),
        (f"{COPIED}WORKDIR $HOME", "anything", None),
        (COPIED.replace("python:3.12-slim", "someone/project"), "setup.py", None),
    ],
)
def test_only_what_nothing_can_have_made_is_a_warning(tmp_path, dockerfile, pattern, level):
    assert [problem.level for problem in problems(tmp_path, dockerfile, [pattern])] == [level] * bool(level)


def test_a_setup_command_may_make_the_file(tmp_path):
    assert not problems(tmp_path, COPIED, ["made"], '[[environment.setup_commands]]\ncommand = "touch made"')
