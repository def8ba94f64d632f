"""What the measurements share: tasks to run, programs to run them, and a way to time both."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

ROOT = Path(__file__).parents[1]
IMAGE = "benchflow-benchmark/base:1"
QUIET = {
    "HARBOR_TELEMETRY": "0",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "BENCHFLOW_AGENTS_SOURCE": "off",
    "BENCHFLOW_SKIP_UPDATE_CHECK": "1",
}
ENV = {name: value for name, value in {**os.environ, **QUIET}.items() if name != "PYTHONDONTWRITEBYTECODE"}
_numbers = count()


@dataclass(frozen=True)
class Row:
    """One line of the table. `figures` are in `unit`, by runner."""

    work: str
    unit: str
    figures: Mapping[str, float]
    ratio: str
    #: False where a run under stress broke a promise. No speed or size makes it so.
    held: bool = True


def call(*argv: object, cwd: Path | None = None, ok: Sequence[int] = (0,), **env: str) -> str:
    done = subprocess.run(
        list(map(str, argv)), cwd=cwd, env=ENV | env, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if done.returncode not in ok:
        sys.exit(f"{argv} exited with {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median(measure: Callable[[], float], runs: int) -> float:
    """After one run that fills the caches."""
    measure()
    return statistics.median(measure() for _ in range(runs))


class Bench:
    """The tasks and runners of one run of the benchmarks.

    `venvs` keeps the peers between runs, and `scratch` is this run's alone.
    """

    def __init__(self, venvs: Path, scratch: Path, peer_python: str) -> None:
        self._venvs, self.scratch, self._peer_python = venvs, scratch, peer_python
        (scratch / "pytest.ini").write_text("[pytest]\n")

    @cached_property
    def ours(self) -> Path:
        """This checkout, installed as a user would have it."""
        return self._install(self.scratch / "ours", ROOT)

    def peer(self, name: str) -> Path:
        venv = self._venvs / name
        return venv if venv.is_dir() else self._install(venv, name)

    def _install(self, venv: Path, requirement: object) -> Path:
        call(self._peer_python, "-m", "venv", "--without-pip", venv)
        call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-q", requirement)
        return venv

    @cached_property
    def image(self) -> str:
        if not call("docker", "images", "-q", IMAGE):
            call(sys.executable, ROOT / "sandbox/base_image.py", IMAGE)
            call("docker", "build", "-t", IMAGE, self._context(f"FROM {IMAGE}\nWORKDIR /app\n"))
        return IMAGE

    def _context(self, dockerfile: str) -> Path:
        folder = self.fresh()
        folder.mkdir()
        (folder / "Dockerfile").write_text(dockerfile)
        return folder

    def fresh(self) -> Path:
        return self.scratch / f"d{next(_numbers)}"

    def tasks(self, number: int, sleeps: Sequence[float] = ()) -> Path:
        """Trivial tasks on a prebuilt image. One that sleeps has a time limit in proportion."""
        root = self.fresh()
        for index in range(number):
            sleep = sleeps[index] if sleeps else 0
            pause = f"sleep {sleep}\n" if sleep else ""
            files = {
                "task.toml": f'version = "1.0"\n[agent]\ntimeout_sec = {60 + 30 * sleep}\n'
                f'[environment]\ndocker_image = "{self.image}"\ncpus = 1\nmemory_mb = 1024\n',
                "instruction.md": "Write the word hello to /app/hello.txt.\n",
                "environment/Dockerfile": f"FROM {self.image}\nWORKDIR /app\n",
                "solution/solve.sh": f"#!/bin/bash\n{pause}echo hello > /app/hello.txt\n",
                "tests/test.sh": '#!/bin/bash\n[ "$(cat /app/hello.txt)" = hello ] && reward=1\n'
                "echo ${reward:-0} > /logs/verifier/reward.txt\n",
            }
            for name, text in files.items():
                path = root / f"task-{index:05}" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
        return root

    def command(self, runner: str, tasks: Path, jobs: Path, at_once: int, *extra: object) -> list[object]:
        if runner == "floor":
            return [ROOT / "benchmarks/floor.sh", self.image, tasks, jobs, at_once]
        if runner == "harbor":
            options = ["-a", "oracle", "-n", at_once, "-o", jobs, "-y", "--no-delete"]
            return [self.peer(runner) / "bin/harbor", "run", "-p", tasks, *options]
        if runner == "benchflow":
            options = ["--agent=oracle", "--sandbox=docker", f"--concurrency={at_once}", f"--jobs-dir={jobs}"]
            return [self.peer(runner) / "bin/bench", "eval", "run", "--tasks-dir", tasks, *options]
        together = ["--bench-concurrency", at_once] if at_once > 1 else []
        return [self.ours / "bin/pytest", tasks, "-q", f"--bench-jobs-dir={jobs}", *together, *extra]

    def _with_own_tags(self, tasks: Path) -> Path:
        """BenchFlow removes a task's image tag after running it."""
        copy = shutil.copytree(tasks, self.fresh())
        for manifest in copy.glob("*/task.toml"):
            tag = f"{self.image}-{manifest.parent.name}"
            call("docker", "tag", self.image, tag)
            manifest.write_text(manifest.read_text().replace(self.image, tag))
        return copy

    def seconds(self, runner: str, tasks: Path, at_once: int = 1, *extra: object) -> float:
        """The whole process's time. A run in which any task did not score 1 is no measurement."""
        jobs = self.fresh()
        tasks = self._with_own_tags(tasks) if runner == "benchflow" else tasks
        argv = self.command(runner, tasks, jobs, at_once, *extra)
        seconds = timed(lambda: call(*argv, cwd=self.scratch))
        rewards = [float(path.read_text()) for path in jobs.rglob("reward.txt")]
        if rewards != [1] * len(list(tasks.iterdir())):
            sys.exit(f"{runner} did not solve every task: {rewards}")
        return seconds


def results_in(jobs: Path) -> list[dict]:
    return [json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")]
