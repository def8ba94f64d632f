"""Measure episodes a second through the Python API, beside Harbor's and bare Docker, and print tables.

Run it with a Python that has this checkout installed. It needs Linux, Docker with compose and buildx (for
Harbor), and an otherwise idle machine. A run in which an episode does not score 1 is refused.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from bench import ROOT, Bench, call, timed

import pytest_benchflow as bf

SANDBOXES = ("local", "docker")
SOLVE = "echo hello > /app/hello.txt"
#: `local` is so much quicker that it runs this many times as many episodes.
LOCAL_FACTOR = 3
GROUP_SIZE, TRAINING_STEPS = 8, 3


def require_solved(runner: str, rewards: Sequence[float | None], episodes: int) -> None:
    if list(rewards) != [1] * episodes:
        sys.exit(f"{runner} did not solve each of {episodes} episodes: {rewards}")


def evaluate(bench: Bench, sandbox: str, tasks: Path, at_once: int) -> list[bf.RolloutResult]:
    """Run the oracle on each task, in an `Evaluation`."""
    config = bf.EvaluationConfig(agent="oracle", sandbox=sandbox, concurrency=at_once)
    results = asyncio.run(bf.Evaluation(tasks, bench.fresh(), config).run()).results
    require_solved(f"Evaluation in {sandbox}", [each.reward for each in results], len(list(tasks.iterdir())))
    return results


async def solve(runtime: bf.TaskRuntime) -> float | None:
    async with runtime:
        await runtime.bash(SOLVE)
        return (await runtime.verify()).reward


async def drive(bench: Bench, sandbox: str, tasks: Path, at_once: int) -> None:
    """Solve each task in a `TaskRuntime`."""
    slots, jobs = asyncio.Semaphore(at_once), bench.fresh()

    async def episode(task: Path) -> float | None:
        async with slots:
            return await solve(bf.TaskRuntime(task, sandbox=sandbox, jobs_dir=jobs))

    rewards = await asyncio.gather(*map(episode, tasks.iterdir()))
    require_solved(f"TaskRuntime in {sandbox}", rewards, len(rewards))


def harbor_seconds(bench: Bench, tasks: Path, at_once: int) -> float:
    jobs = bench.fresh()
    python = bench.peer("harbor") / "bin/python"
    printed = call(python, ROOT / "benchmarks/harbor_job.py", tasks, jobs, at_once, cwd=bench.scratch)
    rewards = [float(path.read_text()) for path in jobs.rglob("reward.txt")]
    require_solved("Harbor", rewards, len(list(tasks.iterdir())))
    return float(printed.split()[-1])


def throughput(bench: Bench, options: argparse.Namespace) -> None:
    """Print each runner's episodes a second. The runners take turns, so that a slow minute meets them all."""
    few, many = bench.tasks(options.episodes), bench.tasks(options.episodes * LOCAL_FACTOR)
    harbor, floor = "Harbor's `Job`, in Docker", "Bare Docker"

    def evaluation_seconds(sandbox: str, tasks: Path, at_once: int) -> float:
        return timed(lambda: evaluate(bench, sandbox, tasks, at_once))

    def runtime_seconds(sandbox: str, tasks: Path, at_once: int) -> float:
        return timed(lambda: asyncio.run(drive(bench, sandbox, tasks, at_once)))

    # Each with its tasks, and the number of rounds that it takes part in.
    runners: dict[str, tuple[Callable[[Path, int], float], Path, int]] = {
        floor: (partial(bench.seconds, "floor"), few, options.rounds),
        "`Evaluation`, in Docker": (partial(evaluation_seconds, "docker"), few, options.rounds),
        "`TaskRuntime`, in Docker": (partial(runtime_seconds, "docker"), few, 1),
        "`Evaluation`, in `local`": (partial(evaluation_seconds, "local"), many, options.rounds),
        "`TaskRuntime`, in `local`": (partial(runtime_seconds, "local"), many, 1),
        harbor: (partial(harbor_seconds, bench), few, 1),
    }
    for seconds, _, _ in runners.values():
        seconds(bench.tasks(1), 1)  # Fills the caches.
    episodes, spent = defaultdict(int), defaultdict(float)
    for number in range(options.rounds):
        for name, (seconds, tasks, rounds) in runners.items():
            if number < rounds:
                count, took = len(list(tasks.iterdir())), seconds(tasks, options.at_once)
                print(f"{name}: {count} episodes in {took:.1f} s", file=sys.stderr)
                episodes[name] += count
                spent[name] += took

    rates = {name: episodes[name] / spent[name] for name in runners}
    print(
        f"| {options.at_once} at once | Episodes | A second | Times Harbor's rate | Of bare Docker's time |"
    )
    print("|---|---|---|---|---|")
    for name, rate in rates.items():
        ratios = f"{rate / rates[harbor]:.1f} | {rates[floor] / rate:.2f}"
        print(f"| {name} | {episodes[name]} | {rate:.2f} | {ratios} |", flush=True)


async def train(bench: Bench, sandbox: str, model_sec: float, *, warm: bool) -> tuple[float, float]:
    """Play a trainer whose model is a sleep. Returns a step's wait for its sandboxes, and its whole time.

    Both are means that leave out the first step, before which nothing can have been started.
    """
    (task,) = bench.tasks(1).iterdir()
    settings = {"sandbox": sandbox, "jobs_dir": bench.fresh()}
    waits, lengths = [], []
    async with AsyncExitStack() as stack:
        take: Callable[[], Awaitable[bf.TaskRuntime]] = partial(bf.TaskRuntime.create, task, **settings)
        if warm:
            # With a group to spare, so that the last step also has the next one's sandboxes starting.
            tasks = [task] * GROUP_SIZE * (TRAINING_STEPS + 1)
            runtimes = await stack.enter_async_context(bf.WarmRuntimes(tasks, ahead=GROUP_SIZE, **settings))
            take = partial(anext, runtimes)
        for _ in range(TRAINING_STEPS):
            start = time.perf_counter()
            group = await asyncio.gather(*(take() for _ in range(GROUP_SIZE)))
            waits.append(time.perf_counter() - start)
            await asyncio.sleep(model_sec)
            require_solved(f"A trainer in {sandbox}", await asyncio.gather(*map(solve, group)), GROUP_SIZE)
            lengths.append(time.perf_counter() - start)
    return statistics.mean(waits[1:]), statistics.mean(lengths[1:])


def warm_sandboxes(bench: Bench, options: argparse.Namespace) -> None:
    """Print what a trainer waits for its sandboxes, and what an `Evaluation`'s episode does."""
    print(f"\n| A trainer's step of {GROUP_SIZE} episodes | Wait for the sandboxes | Whole step |")
    print("|---|---|---|")
    for sandbox in SANDBOXES:
        for way, warm in (("TaskRuntime.create", False), ("WarmRuntimes", True)):
            wait, length = asyncio.run(train(bench, sandbox, options.model_sec, warm=warm))
            print(f"| `{way}`, in {sandbox} | {wait:.3f} s | {length:.2f} s |", flush=True)

    draw = random.Random(1)
    sleeps = [round(options.model_sec * draw.uniform(0.5, 1.5), 1) for _ in range(2 * GROUP_SIZE)]
    tasks = bench.tasks(len(sleeps), sleeps)
    print(f"\n| An `Evaluation` of {GROUP_SIZE} at once | Starting a sandbox | Whole episode |")
    print("|---|---|---|")
    for sandbox in SANDBOXES:
        results = sorted(evaluate(bench, sandbox, tasks, GROUP_SIZE), key=lambda each: each.started_at)
        later = [each.timing for each in results[GROUP_SIZE:]]
        start = statistics.mean(timing["sandbox"] + timing["setup"] for timing in later)
        total = statistics.mean(timing["total"] for timing in later)
        print(f"| In {sandbox} | {start:.2f} s | {total:.2f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("throughput", "warm"), help="measure one of the two parts")
    parser.add_argument("--venvs", type=Path, default=Path.home() / ".cache/pytest-benchflow-peers")
    parser.add_argument("--python", default="python3.12", help="the Python of Harbor's venv")
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--episodes", type=int, default=64, help="in each round in Docker")
    parser.add_argument("--rounds", type=int, default=2, help="of `Evaluation` and of bare Docker")
    parser.add_argument("--model-sec", type=float, default=4, help="the sleep that stands for a model")
    parser.add_argument("--smoke", action="store_true", help="run so little that no figure means anything")
    options = parser.parse_args()
    if options.smoke:
        options.at_once, options.episodes, options.rounds, options.model_sec = 2, 2, 1, 0.2

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bench = Bench(options.venvs.absolute(), Path(scratch), options.python)
        if options.only != "warm":
            throughput(bench, options)
        if options.only != "throughput":
            warm_sandboxes(bench, options)


if __name__ == "__main__":
    main()
