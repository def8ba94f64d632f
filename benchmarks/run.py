"""Measure a bare Docker script, Harbor, BenchFlow and this checkout on the same work, and print a table.

Needs Linux, Docker with compose and buildx (for the peers), Python 3.12 and an otherwise idle machine.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"any of: {', '.join(MEASUREMENTS)}")
    parser.add_argument("--venvs", type=Path, default=Path.home() / ".cache/pytest-benchflow-peers")
    parser.add_argument("--python", default="python3.12", help="the Python of every runner's venv")
    parser.add_argument("--corpus", type=Path, help="real tasks to collect, in place of made-up ones")
    parser.add_argument(
        "--real-tasks", type=Path, nargs="+", help="the folders of the tasks for `real` and `mutants`"
    )
    parser.add_argument("--rollouts", type=int, default=160)
    parser.add_argument("--probe", type=int, default=16, help="rollouts that find a peer's best concurrency")
    parser.add_argument("--levels", type=int, nargs="+", default=[4, 8, 16], help="concurrencies to try")
    parser.add_argument("--soak", type=int, default=1000, help="rollouts in `memory` and `crowd`")
    options = parser.parse_args()
    if unknown := set(options.only) - set(MEASUREMENTS):
        sys.exit(f"No measurement is called {unknown.pop()}.")

    print("| Work | Floor | Harbor | BenchFlow | Ours | Ratio | Target |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bench = Bench(options.venvs.absolute(), Path(scratch), options.python)
        for name in options.only or MEASUREMENTS:
            for row in MEASUREMENTS[name](bench, options):
                cells = [
                    f"{row.figures[each]:.4g} {row.unit}" if each in row.figures else "" for each in RUNNERS
                ]
                print(
                    "|",
                    " | ".join([row.work, *cells, row.ratio, "met" if row.met else "missed"]),
                    "|",
                    flush=True,
                )


if __name__ == "__main__":
    main()
