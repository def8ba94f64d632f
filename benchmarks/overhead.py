"""What a runner adds to rollouts that do next to nothing."""

import random
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from datetime import datetime

from bench import Bench, Row, call, median, results_in


def one(bench: Bench, options: Namespace) -> Iterator[Row]:
    tasks = bench.tasks(1)
    runs = {"floor": 5, "ours": 5, "harbor": 1, "benchflow": 1}
    times = {runner: median(lambda r=runner: bench.seconds(r, tasks), n) for runner, n in runs.items()}
    ratio = times["ours"] / times["harbor"]
    yield Row("One task in Docker", "s", times, f"{ratio:.3f} of Harbor")


def many(bench: Bench, options: Namespace) -> Iterator[Row]:
    """A peer takes many minutes, so its best concurrency is found on `--probe` rollouts, or is given."""

    def best(runner: str, number: int, levels: Sequence[int], *extra: object) -> tuple[float, int]:
        tasks = bench.tasks(number)
        tried = [(bench.seconds(runner, tasks, at_once, *extra) / number, at_once) for at_once in levels]
        print(runner, *extra, number, *(f"{each:.3f} s at {n};" for each, n in tried), file=sys.stderr)
        return min(tried)

    def each(runner: str, levels: Sequence[int], *extra: object) -> float:
        return best(runner, options.rollouts, levels, *extra)[0]

    times = {runner: each(runner, options.levels) for runner in ("floor", "ours")}
    for peer in ("harbor", "benchflow"):
        level = getattr(options, f"{peer}_level") or best(peer, options.probe, options.levels)[1]
        times[peer] = each(peer, [level])
    ratio = times["ours"] / times["floor"]
    yield Row(f"Each of {options.rollouts} rollouts in Docker", "s", times, f"{ratio:.2f} of the floor")
    local = min(each("ours", [8], "--sandbox", "local"), each("ours", [1], "--sandbox", "local", "-n", 3))
    ratio = local / times["harbor"]
    yield Row("The same in the local sandbox", "s", {"ours": local}, f"{ratio:.3f} of Harbor")


def packing(bench: Bench, options: Namespace) -> Iterator[Row]:
    """From the first start to the last end, over the least that any order of the same rollouts could take."""
    draw, workers = random.Random(1), options.workers
    tasks = bench.tasks(
        options.unequal, [round(0.6 * 50 ** draw.random(), 1) for _ in range(options.unequal)]
    )

    def ratio(*extra: str) -> float:
        jobs = bench.fresh()
        call(
            *bench.command("ours", tasks, jobs, 1, "--sandbox", "local", "-n", workers, *extra),
            cwd=bench.scratch,
        )
        spans = [
            (datetime.fromisoformat(each["started_at"]).timestamp(), each["timing"]["total"])
            for each in results_in(jobs)
        ]
        lengths = [length for _, length in spans]
        return (max(map(sum, spans)) - min(spans)[0]) / max(sum(lengths) / workers, *lengths)

    ours, default = ratio(), ratio("--dist", "loadgroup")
    figures = {"floor": 1, "ours": ours}
    work = f"{options.unequal} unequal tasks on {workers} workers"
    yield Row(work, "×", figures, f"xdist's own gives {default:.2f}")
