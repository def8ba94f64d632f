"""Measure a bare Docker script, Harbor, BenchFlow and this checkout on the same work, and print a table.

Needs Linux, Docker with compose and buildx (for the peers), Python 3.12 and an otherwise idle machine.
Exits with 1 if a run under stress broke a promise.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import footprint
import latency
import overhead
import real_tasks
import stress
from bench import Bench

MEASUREMENTS = {
    each.__name__: each
    for each in (
        overhead.one,
        overhead.many,
        real_tasks.real,
        real_tasks.mutants,
        latency.first_call,
        latency.proxy,
        footprint.collect,
        footprint.resume,
        footprint.size,
        footprint.unrelated,
        overhead.packing,
        footprint.memory,
        stress.crowd,
        stress.mishaps,
        stress.signals,
    )
}
RUNNERS = ("floor", "harbor", "benchflow", "ours")
SIZES = {
    "--rollouts": (160, "rollouts in `many`"),
    "--probe": (16, "rollouts that find a peer's best concurrency in `many`"),
    "--collected": (3566, "made-up tasks in `collect`"),
    "--copies": (10, "copies of the tasks in the second row of `collect`"),
    "--stored": (10_000, "finished rollouts in `resume`, in twenties"),
    "--unequal": (89, "tasks in `packing`"),
    "--workers": (16, "xdist workers in `packing` and `crowd`"),
    "--soak": (1000, "rollouts in `memory` and `crowd`"),
    "--moments": (len(stress.MOMENTS), "moments for each signal and process in `signals`"),
}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"any of: {', '.join(MEASUREMENTS)}")
    parser.add_argument("--venvs", type=Path, default=Path.home() / ".cache/pytest-benchflow-peers")
    parser.add_argument("--python", default="python3.12", help="the Python of every runner's venv")
    parser.add_argument("--ours", type=Path, help="a venv that has this checkout, in place of a new one")
    parser.add_argument("--corpus", type=Path, help="real tasks to collect, in place of made-up ones")
    parser.add_argument(
        "--real-tasks", type=Path, nargs="+", help="the folders of the tasks for `real` and `mutants`"
    )
    for flag, (default, meaning) in SIZES.items():
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--levels", type=int, nargs="+", default=[4, 8, 16], help="concurrencies to try")
    for peer in ("harbor", "benchflow"):
        parser.add_argument(f"--{peer}-level", type=int, help="its concurrency, in place of finding the best")
    options = parser.parse_args()
    if unknown := set(options.only) - set(MEASUREMENTS):
        sys.exit(f"No measurement is called {unknown.pop()}.")
    return options


def main() -> int:
    options, all_held = read_options(), True
    print("| Work | Floor | Harbor | BenchFlow | Ours | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bench = Bench(options.venvs.absolute(), Path(scratch), options.python)
        if options.ours:
            bench.ours = options.ours.absolute()
        for name in options.only or MEASUREMENTS:
            for row in MEASUREMENTS[name](bench, options):
                cells = [
                    f"{row.figures[each]:.4g} {row.unit}" if each in row.figures else "" for each in RUNNERS
                ]
                print("|", " | ".join([row.work, *cells, row.ratio]), "|", flush=True)
                all_held &= row.held
    return 0 if all_held else 1


if __name__ == "__main__":
    sys.exit(main())
