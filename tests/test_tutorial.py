"""docs/tutorial.md works as typed: its blocks run in order in an empty folder, and print what it shows.

A `sh` block is a step. The `text` block after it, if any, is its output. A step must exit with 0, unless the
prose after it says "exits with N".
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.support.manual import DOCS

#: How the blocks begin that are not run. The page's last section names them.
INSTALL, REAL_MODEL = "mkdir my-evals", "export ANTHROPIC_API_KEY"
#: How the block begins that the reader runs in a second terminal, and the address that it serves.
SERVER, SERVER_URL = "pytest-benchflow scripted-server", "http://127.0.0.1:8787"


@dataclass(frozen=True)
class Step:
    """A block of commands, with what the page says that it does."""

    commands: str
    exit_code: int
    shown_output: str


def steps_of_the_page():
    steps = []
    for part in (DOCS / "tutorial.md").read_text().split("```sh\n")[1:]:
        commands, _, after = part.partition("```\n")
        exit_code = re.search(r"exits\s+with\s+(\d+)", after)
        output = "".join(re.findall(r"```text\n(.*?)```", after, re.S))
        steps.append(Step(commands, int(exit_code[1]) if exit_code else 0, output))
    return steps


def first_missing_line(shown, output):
    """The first of the shown lines that the output lacks, in their order. `...` stands for any text."""
    unread = iter(" ".join(line.split()) for line in output.splitlines())
    for line in shown.splitlines():
        pattern = ".*".join(re.escape(" ".join(piece.split())) for piece in line.split("..."))
        if line != "..." and not any(re.fullmatch(pattern, printed) for printed in unread):
            return line
    return None


class Terminal:
    """Runs commands in a folder, as a shell does in which this virtual environment is active."""

    def __init__(self, folder):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        env["PYTEST_ADDOPTS"] = ""
        self._options = {
            "cwd": folder,
            "env": env,
            "text": True,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }

    def run(self, commands):
        done = subprocess.run(["bash", "-ec", commands], **self._options)
        print(commands, done.stdout, sep="\n")
        return done

    @contextmanager
    def serve(self, command):
        """Keep the scripted server running on a free port. Gives the first line that it prints."""
        with subprocess.Popen([*shlex.split(command), "--port=0"], **self._options) as server:
            try:
                yield server.stdout.readline()
            finally:
                server.terminate()


def test_the_tutorial_works_as_typed(tmp_path, local_backend):
    terminal, url, steps = Terminal(tmp_path), None, steps_of_the_page()
    not_run = [step for step in steps if step.commands.startswith((INSTALL, REAL_MODEL))]
    assert len(not_run) == 2
    assert [step.exit_code for step in steps].count(1) == 2, (
        "The audit and the gate must each be seen to fail."
    )

    with ExitStack() as stack:
        for step in (step for step in steps if step not in not_run):
            if step.commands.startswith(SERVER):
                line = stack.enter_context(terminal.serve(step.commands))
                url = line.rpartition("=")[2].strip()
                assert line.replace(url, SERVER_URL) == step.shown_output
                continue
            assert url or SERVER_URL not in step.commands, "The server has not been started."
            done = terminal.run(step.commands.replace(SERVER_URL, url) if url else step.commands)
            assert done.returncode == step.exit_code, step.commands
            assert first_missing_line(step.shown_output, done.stdout) is None, step.commands

    assert (tmp_path / "report.html").is_file()

    workflow = tmp_path / ".github/workflows/evals.yml"
    in_ci = [step.get("run", "") for step in yaml.safe_load(workflow.read_text())["jobs"]["evals"]["steps"]]
    only_collected = [
        line for line in [*not_run[1].commands.splitlines(), *in_ci] if line.startswith("pytest ")
    ]
    assert len(only_collected) == 3
    for command in only_collected:
        done = terminal.run(f"{command} --collect-only -q")
        assert done.returncode == 0 and "tasks/totals/task.md::" in done.stdout, command
    if shutil.which("actionlint"):
        assert terminal.run(shlex.join(["actionlint", str(workflow)])).returncode == 0


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        ("a  1\n...\n... 3\n", None),
        ("a 2\n", "a 2"),
        ("a\n", "a"),
        ("c 3\nb 2\n", "b 2"),
    ],
)
def test_shown_output_must_be_whole_lines_in_order(shown, missing):
    assert first_missing_line(shown, "a 1\nb 2\nc 3\n") == missing
