"""The starter task that `pytest-benchflow init` writes: small, working, and meant to be edited."""

import os
from pathlib import Path

from pytest_benchflow.core.names import slug
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.write import Layout, write_task

_INSTRUCTION = "Sort the words of `/app/words.txt` into `/app/sorted.txt`, one a line and without repeats."
_DOCKERFILE = """\
FROM {image}
WORKDIR /app
COPY words.txt .
"""
_SOLVE = """\
#!/bin/bash
# The oracle runs this to show that the task can be solved. No other agent sees it.
set -euo pipefail
sort -u /app/words.txt > /app/sorted.txt
"""
_TEST = """\
#!/bin/bash
# Runs after the agent. The score is what this writes to reward.txt, whatever its exit status.
# The expected answer lives here, since the agent can change anything in /app.
expected=$'apple\\nfig\\npear'
actual=$(< /app/sorted.txt)

if [[ $actual == "$expected" ]]; then
    echo 1 > /logs/verifier/reward.txt
else
    printf 'Expected:\\n%s\\nGot:\\n%s\\n' "$expected" "$actual"
    echo 0 > /logs/verifier/reward.txt
fi
"""


def scaffold_task(
    folder: str | os.PathLike[str], layout: Layout = "md", image: str = "python:3.12-slim"
) -> Task:
    """Write the starter task into a new or empty folder, and return it loaded."""
    name = slug(Path(folder).resolve().name.lstrip("_"), "A-Za-z0-9_-")
    settings = {
        "schema_version": "1.3",
        "task": {"name": f"local/{name}", "description": "Sort a list of words."},
        "metadata": {"category": "file-operations", "difficulty": "easy", "tags": []},
        "agent": {"timeout_sec": 300},
        "verifier": {"timeout_sec": 120},
        "environment": {"network_mode": "public"},
    }
    tests, solution = ("verifier", "oracle") if layout == "md" else ("tests", "solution")
    files = {
        "environment/Dockerfile": _DOCKERFILE.format(image=image),
        "environment/words.txt": "pear\napple\nfig\napple\n",
        f"{solution}/solve.sh": _SOLVE,
        f"{tests}/test.sh": _TEST,
    }
    return write_task(folder, settings, _INSTRUCTION, files, layout=layout)
