"""Tasks, and views of a job, that the tests of trainers share. This needs no test dependency."""

import json
import secrets
from pathlib import Path

from tests.support.tasks import TEST, write_task

SOLVE = "echo hello > /app/hello.txt"
#: A verifier that writes no reward, whatever the work.
BROKEN = "exit 0\n"


def write_steps_task(folder, second_setup="true"):
    """A task whose first step wants the file `one`, and whose second the file `two`."""
    files = {"steps/two/workdir/setup.sh": second_setup}
    for name in ("one", "two"):
        files[f"steps/{name}/instruction.md"] = f"Make {name}."
        files[f"steps/{name}/tests/test.sh"] = TEST.replace(
            '"$(cat /app/hello.txt)" = hello', f"-e /app/{name}"
        )
    toml = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n'
    return write_task(folder, instruction=None, solve=None, test=None, toml=toml, files=files)


def stored_results(job):
    return [json.loads(path.read_text()) for path in sorted(Path(job).glob("*/result.json"))]


class Sleeper:
    """A command that runs until its sandbox is removed, and that the host can see in a `local` one."""

    def __init__(self):
        self._seconds = str(10**8 + secrets.randbelow(10**8))
        self.command = f"sleep {self._seconds}"

    def count(self):
        found = 0
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                found += path.read_bytes() == f"sleep\0{self._seconds}\0".encode()
            except OSError:
                continue
        return found
