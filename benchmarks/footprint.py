"""What a runner takes of the machine: its size, its start-up, collection and memory."""

import json
import re
import shutil
from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench import ROOT, Bench, Row, call, median, results_in, timed

_STOPWATCH = """import atexit, time
def show(): print(f"CPU {time.process_time():.2f} ")
def pytest_bench_configure_rollout(task): task.name == "the-last" and show()
atexit.register(show)
"""
_EMPTY_TESTS = """import pytest
@pytest.mark.parametrize("number", range({number}))
def test_nothing(number): pass
"""
_LOAD = """import sys, pathlib
from {module} import Task
for manifest in pathlib.Path(sys.argv[1]).rglob("task.toml"):
    Task(manifest.parent)
"""
_LOADERS = {"harbor": "harbor.models.task.task", "benchflow": "benchflow.task"}


def resume(bench: Bench, options: Namespace) -> Iterator[Row]:
    """A job of `--stored` rollouts gets one more task. The floor is pytest on as many empty tests."""
    number = max(1, options.stored // 20) * 20
    tasks, jobs, folder = bench.tasks(number // 20), bench.fresh(), bench.fresh()
    pytest = bench.ours / "bin/pytest"
    words = [
        pytest,
        tasks,
        "-q",
        "--sandbox=local",
        "--bench-build",
        "--bench-job=j",
        f"--bench-jobs-dir={jobs}",
    ]
    call(*words, "-k", "task-00000", cwd=bench.scratch)
    record = json.loads((jobs / "j/job.json").read_text())
    [entry] = record["planned"]
    result = json.loads((jobs / "j" / entry["rollout"] / "result.json").read_text())
    record["planned"] = []
    for task, trial in product(sorted(tasks.iterdir()), range(1, 21)):
        own = {"task": task.name, "task_path": str(task), "trial": trial}
        record["planned"].append(entry | own | {"rollout": f"{task.name}-{trial}"})
        (jobs / f"j/{task.name}-{trial}").mkdir()
        (jobs / f"j/{task.name}-{trial}/result.json").write_text(json.dumps(result | own, indent=2))
    (jobs / "j/job.json").write_text(json.dumps(record))
    shutil.copytree(tasks / "task-00000", tasks / "the-last")
    folder.mkdir()
    (folder / "stopwatch.py").write_text(_STOPWATCH)
    (folder / "test_empty.py").write_text(_EMPTY_TESTS.format(number=number))

    def cpu_seconds(*argv: object) -> list[float]:
        printed = call(*argv, "-s", "-p", "stopwatch", cwd=bench.scratch, PYTHONPATH=str(folder))
        return [float(figure) for figure in re.findall(r"CPU ([\d.]+)", printed)]

    [floor] = cpu_seconds(pytest, folder, "-q")
    to_new_work, *_, in_all = cpu_seconds(*words, "--bench-trials=20", "--bench-resume")
    ratio = f"{to_new_work / floor:.2f} of pytest alone, and {in_all:.1f} CPU s to the run's end"
    figures = {"floor": floor, "ours": to_new_work}
    yield Row(f"Resuming {number:,} rollouts, to its new work", "CPU s", figures, ratio)


def size(bench: Bench, options: Namespace) -> Iterator[Row]:
    def megabytes(venv: Path) -> float:
        return sum(path.lstat().st_size for path in venv.rglob("*") if not path.is_dir()) / 1e6

    sizes = {"ours": megabytes(bench.ours)} | {peer: megabytes(bench.peer(peer)) for peer in _LOADERS}
    ratio = sizes["ours"] / sizes["harbor"]
    yield Row("Installed size, no extras", "MB", sizes, f"{ratio:.2f} of Harbor")


def unrelated(bench: Bench, options: Namespace) -> Iterator[Row]:
    suite = bench.fresh()
    suite.mkdir()
    (suite / "test_one.py").write_text("def test_one():\n    assert 1 + 1 == 2\n")

    def seconds(*extra: str) -> float:
        return timed(lambda: call(bench.ours / "bin/pytest", "-q", *extra, cwd=suite))

    pairs = [(seconds("-p", "no:benchflow"), seconds()) for _ in range(21)][1:]
    times = dict(zip(("floor", "ours"), (sorted(each)[10] for each in zip(*pairs, strict=True)), strict=True))
    ratio = times["ours"] / times["floor"]
    yield Row("An unrelated one-test suite", "s", times, f"{ratio:.2f} of pytest alone")


def collect(bench: Bench, options: Namespace) -> Iterator[Row]:
    """The peers only import their loader and load each task."""
    tasks = options.corpus or bench.tasks(options.collected)
    number = len(list(tasks.rglob("task.toml")))

    def ours(root: Path) -> float:
        argv = bench.ours / "bin/pytest", root, "--collect-only", "-qq", "-c", bench.scratch / "pytest.ini"
        return timed(lambda: call(*argv, f"--rootdir={root}", cwd=bench.scratch))

    def peer(name: str) -> float:
        return timed(
            lambda: call(bench.peer(name) / "bin/python", "-c", _LOAD.format(module=_LOADERS[name]), tasks)
        )

    times = {"ours": median(lambda: ours(tasks), 3)} | {
        name: median(lambda n=name: peer(n), 1) for name in _LOADERS
    }
    ratio = times["ours"] / min(times[name] for name in _LOADERS)
    yield Row(f"Collecting {number:,} tasks, warm", "s", times, f"{ratio:.2f} of the faster peer")

    copies = bench.fresh()
    copies.mkdir()
    for copy in range(options.copies):
        call("cp", "-al" if tasks.stat().st_dev == copies.stat().st_dev else "-a", tasks, copies / str(copy))
    seconds = median(lambda: ours(copies), 1)
    shutil.rmtree(copies)
    ratio = seconds / times["ours"]
    yield Row(f"{options.copies} times as many", "s", {"ours": seconds}, f"{ratio:.1f} of the above")


def run_recording_memory(
    bench: Bench, tasks: Path, jobs: Path, *extra: object, **env: str
) -> dict[str, dict[str, float]]:
    """Run the tasks, and give what `record_memory` noted of `main` and of each worker."""
    notes = bench.fresh()
    notes.mkdir()
    argv = bench.command("ours", tasks, jobs, 1, "-p", "record_memory", *extra)
    call(*argv, cwd=bench.scratch, PYTHONPATH=str(ROOT / "benchmarks"), RECORD_MEMORY_DIR=str(notes), **env)
    return {file.stem: json.loads(file.read_text()) for file in notes.iterdir()}


def memory_row(work: str, figures: dict[str, float]) -> Row:
    peak, growth = figures["peak"], figures["growth"]
    return Row(work, "MB", {"ours": peak}, f"{growth:.2f} of its early figure")


def memory(bench: Bench, options: Namespace) -> Iterator[Row]:
    """Peak resident memory of each process, where one of them runs every rollout in turn."""
    tasks = bench.tasks(options.soak)
    for sandbox, workers in (("docker", 1), ("local", 1), ("local", 0)):
        jobs = bench.fresh()
        notes = run_recording_memory(bench, tasks, jobs, "--sandbox", sandbox, "-n", workers)
        if [each["reward"] for each in results_in(jobs)] != [1] * options.soak:
            raise SystemExit(f"Not every task was solved in {sandbox}.")
        if workers:
            yield memory_row(f"Memory of a worker over {options.soak:,} rollouts in {sandbox}", notes["gw0"])
        yield memory_row("Its controller" if workers else "One process, without xdist", notes["main"])
