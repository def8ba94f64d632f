"""Real tasks, whose verifiers install their tools: with the verifier cache beside Harbor, and as mutants."""

import re
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from bench import Bench, Row, call, results_in, timed


def real(bench: Bench, options: Namespace) -> Iterator[Row]:
    """The oracle on `--real-tasks`, one at a time. Each runner starts from the same prebuilt images."""
    if not options.real_tasks:
        print("real: skipped. Name the tasks' folders with --real-tasks.", file=sys.stderr)
        return
    tasks, number = _prebuilt(bench, options.real_tasks), len(options.real_tasks)
    harbor = bench.seconds("harbor", tasks) / number
    for work, extra in (
        (f"Each of {number} real tasks", ()),
        ("The same, filling the verifier cache", ("--bench-verifier-cache",)),
        ("The same, with the cache filled", ("--bench-verifier-cache",)),
    ):
        ours = bench.seconds("ours", tasks, 1, *extra) / number
        ratio = ours / harbor
        yield Row(work, "s", {"harbor": harbor, "ours": ours}, f"{ratio:.2f} of Harbor")


def mutants(bench: Bench, options: Namespace) -> Iterator[Row]:
    """Twenty mutants of each of `--real-tasks` that has so many, beside one plain run of its oracle."""
    if not options.real_tasks:
        print("mutants: skipped. Name the tasks' folders with --real-tasks.", file=sys.stderr)
        return
    for folder in options.real_tasks:
        tasks, jobs = _prebuilt(bench, [folder]), bench.fresh()
        oracle = bench.seconds("ours", tasks)
        argv = bench.command("ours", tasks, jobs, 1, "--bench-mutants", "-k", "mutant-")
        seconds = timed(partial(call, *argv, cwd=bench.scratch))
        number, ratio = len(results_in(jobs)), seconds / oracle
        work = f"{number} mutants of {folder.name}, whose oracle takes {oracle:.1f} s"
        if number == 20:
            yield Row(work, "s", {"ours": seconds}, f"{ratio:.1f} oracle runs")
        else:
            print(f"mutants: left out {work}.", file=sys.stderr)


def _prebuilt(bench: Bench, folders: Sequence[Path]) -> Path:
    """Copies of the tasks that name an image built here, and for which nothing is cached yet."""
    root = bench.fresh()
    for folder in folders:
        task = shutil.copytree(folder, root / folder.name)
        image = f"benchflow-benchmark/{folder.name.lower()}:1"
        if not call("docker", "images", "-q", image):
            call("docker", "build", "-t", image, task / "environment")
        manifest = task / "task.toml"
        text, found = re.subn(r"(?m)^docker_image *=.*", f'docker_image = "{image}"', manifest.read_text())
        if not found:
            sys.exit(f"{folder}/task.toml: has no docker_image. Choose a task that names one.")
        # The cache knows a task by its content, which this comment makes new.
        manifest.write_text(f"{text}\n# {root}\n")
    return root
