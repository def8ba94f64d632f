"""Measure what saving the agent's changes adds to a rollout, and what a regrade from them takes.

Each task's oracle runs with saving and without, in turns, in this one process. Without a task, a trivial one
is made.
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import pytest_benchflow as bf
from pytest_benchflow.core import layout


def trivial_task(folder: Path, base: str) -> Path:
    files = {
        "task.toml": "",
        "instruction.md": "Write hello.txt.",
        "environment/Dockerfile": f"FROM {base}\nWORKDIR /app\n",
        "solution/solve.sh": "echo hello > hello.txt",
        "tests/test.sh": "[ -e hello.txt ] && echo 1 > /logs/verifier/reward.txt",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


async def measure(config: bf.RolloutConfig, runs: int) -> list[str]:
    """The cells of one task's row."""
    seconds: dict[int, list[float]] = {0: [], config.save_limit_mb: []}
    await bf.run(config, agent="nop")  # Builds the image.
    for _ in range(runs):
        for limit, times in seconds.items():
            result = await bf.run(config, save_limit_mb=limit)
            if not result.passed:
                raise SystemExit(f"{result.rollout_dir}: did not pass. {result.error}")
            times.append(result.timing["total"])
    saved = json.loads((result.rollout_dir / layout.WORK_RECORD).read_text())
    stored = (result.rollout_dir / layout.WORK).stat().st_size
    started = time.monotonic()
    again = await bf.regrade(result.rollout_dir)
    if (again.passed, again.attempt) != (True, 2):
        raise SystemExit(f"{result.rollout_dir}: its regrade did not pass. {again.notes}")
    without, with_saving = map(median, seconds.values())
    times = [f"{each:.3f} s" for each in (without, with_saving, time.monotonic() - started)]
    sizes = [f"{each / 1000:,.1f} kB" for each in (saved["bytes"], stored)]
    return [result.task, *times[:2], f"{with_saving / without:.2f}", *sizes, times[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", type=Path)
    parser.add_argument("--sandbox", default="docker")
    parser.add_argument("--base", default="python:3.12-slim", help="the trivial task's base image")
    parser.add_argument("--runs", type=int, default=21, help="of each kind, whose median counts")
    options = parser.parse_args()
    print("| Task | Without | With | Ratio | Changed | Stored | Regrade |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for task in options.tasks or [trivial_task(Path(scratch, "trivial"), options.base)]:
            config = bf.RolloutConfig(task_path=task, sandbox=options.sandbox, jobs_dir=scratch, build=True)
            print("|", " | ".join(asyncio.run(measure(config, options.runs))), "|", flush=True)


if __name__ == "__main__":
    main()
