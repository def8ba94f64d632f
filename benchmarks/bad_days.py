"""Play each bad day of an endpoint to real agents, alone and through this checkout, and print a table.

Exits with 1 if any agent does worse through us, or if a fault is blamed on the wrong party.
Needs Linux and Docker. The cells mostly sleep, so many run at once.
"""

import argparse
import asyncio
import platform
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from agents_alone import AGENTS, run_alone
from bench import Bench

import pytest_benchflow as bf
from pytest_benchflow.agents.registry import find_agent
from pytest_benchflow.core.backend import Mount
from pytest_benchflow.core.consent import MODEL_FALLBACK
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.model_call import read_calls
from pytest_benchflow.models.scripted.server import SeenRequest

INSTRUCTION = "Write the word hello to /app/hello.txt."
#: How soon a rollout must end once the account is refused.
ACCOUNT_FAULT_SEC = 30
#: How long a rollout may run, with its waits, before it counts as hung.
HUNG_SEC = 900
#: Runs an agent, given the endpoint's URL and the time of its first request. Gives an outcome and a detail.
Run = Callable[[str, asyncio.Future[float]], Awaitable[tuple[str, str]]]


@dataclass(frozen=True)
class BadDay:
    """One row of the table: what the endpoint does from its second call on."""

    name: str
    #: For the scripted server. By default, the behaviour that has the row's name.
    behaviours: Sequence[str] | None = None
    #: A behaviour that only the calls for the model's second reply meet.
    second_reply: str | None = None
    #: `provider` and `account` faults must never be scored. What is due to the `work` must always be.
    cause: Literal["provider", "account", "work"] = "provider"
    #: The endpoint asks not to be called again. The agent may ignore that, but the proxy must not.
    final: bool = False
    #: Fewer than all where the others would only repeat another row.
    agents: Sequence[str] = tuple(AGENTS)
    #: The agent's time limit, and how long its last command takes.
    limit_sec: int = 400
    work_sec: int = 0
    tokens_per_minute: int | None = None
    allow: Sequence[str] = ()


#: The slowest come first, so that the others run while those sleep.
BAD_DAYS = [
    BadDay("endless-outage", ["outage:seconds=inf"]),
    BadDay("very-slow-reply", [], agents=["codex", "vibe"], second_reply="slow-reply:seconds=inf,delay=370"),
    BadDay("slow-reply", [], second_reply="slow-reply:seconds=inf"),
    BadDay("slow-stream", [], second_reply="slow-stream:seconds=inf"),
    BadDay("no-reply"),
    BadDay("stalled-stream"),
    BadDay("wrong-key", cause="account"),
    BadDay("no-credit", cause="account"),
    BadDay("usage-limit", cause="account"),
    BadDay("organization-spend-limit", cause="account"),
    BadDay("project-spend-limit", cause="account"),
    BadDay("subscription-limit", cause="account", agents=["claude", "codex"]),
    BadDay("server-error-final", final=True),
    BadDay("outage"),
    BadDay("tokens-per-minute", [], tokens_per_minute=20_000),
    BadDay("long-retry-after", ["rate-limit:seconds=90"]),
    BadDay("wait-near-the-limit", ["rate-limit:seconds=50"], limit_sec=70, work_sec=25),
    BadDay("no-reply-near-the-limit", ["no-reply"], limit_sec=60),
    BadDay("stall-near-the-limit", ["stalled-stream"], limit_sec=60),
    BadDay("overloaded"),
    BadDay("overloaded-briefly", ["overloaded:seconds=15"]),
    BadDay("overloaded-in-stream"),
    BadDay("overloaded-mid-stream"),
    BadDay("rate-limit"),
    BadDay("rate-limit-no-retry-after"),
    BadDay("rate-limit-in-stream"),
    BadDay("rate-limit-in-list", agents=["vibe"]),
    BadDay("gateway-timeout"),
    BadDay("connection-refused"),
    BadDay("server-error"),
    BadDay("server-error-final-once", ["server-error-final:times=1"]),
    BadDay("wrong-key-once", ["wrong-key:times=1"]),
    BadDay("usage-limit-once", ["usage-limit:times=1"]),
    BadDay("cut-stream"),
    BadDay("unfinished-stream"),
    BadDay("aborted-reply"),
    BadDay("no-content-type"),
    BadDay("overflow", cause="work"),
    BadDay("endless-overflow", ["overflow:seconds=inf"], cause="work"),
    BadDay("refusal", cause="work"),
    BadDay("refusal-once", ["refusal:times=1"], cause="work", allow=[MODEL_FALLBACK]),
    BadDay("output-blocked", cause="work"),
    BadDay("cyber-policy", cause="work", agents=["codex", "vibe"]),
    BadDay("bio-policy", cause="work", agents=["codex", "vibe"]),
    BadDay("misalignment-policy", cause="work", agents=["codex", "vibe"]),
]


@dataclass
class Cell:
    """What came of one agent on one bad day, either alone or through us."""

    #: Alone: `solved`, `gave up` or `timed out`. Through us: the rollout's outcome, or `hung`.
    outcome: str = ""
    #: The agent's last words, or the rollout's error.
    detail: str = ""
    #: From the endpoint's first request to the end.
    seconds: float = 0
    #: For each request, the behaviour that it met, if any.
    met: list[str | None] = field(default_factory=list)
    #: Through us: how many calls the agent made. Any other request was the proxy's own retry.
    agent_calls: int = 0

    def __str__(self) -> str:
        return f"{self.outcome}, {self.seconds:.0f} s"


def problems(day: BadDay, alone: Cell, ours: Cell) -> list[str]:
    """How a pair of cells breaks the rule. Empty where it holds."""
    bad_calls_alone, bad_calls_ours = (sum(map(bool, cell.met)) for cell in (alone, ours))
    scored = ours.outcome in ("passed", "failed")
    checks = {
        "the behaviour was never met": not (bad_calls_alone and bad_calls_ours),
        "worse than alone": alone.outcome == "solved" and ours.outcome != "passed",
        "the rollout hung": ours.outcome == "hung",
        "a fault was scored as the agent's failure": day.cause != "work" and ours.outcome == "failed",
        "the agent's failure was left out of the score": day.cause == "work" and not scored,
        "a refused request was sent more often than alone": (
            day.cause == "work" and bad_calls_ours > bad_calls_alone
        ),
        "the proxy repeated a final call": day.final and len(ours.met) > ours.agent_calls,
        "a refused account was waited for": day.cause == "account" and ours.seconds > ACCOUNT_FAULT_SEC,
    }
    return [problem for problem, found in checks.items() if found]


def script_for(day: BadDay) -> list[dict[str, object]]:
    """A model that needs three calls, starts again when prompted again, and can sum up a conversation."""
    solve = {"shell": f"sleep {day.work_sec}; echo hello > /app/hello.txt", "behaviour": day.second_reply}
    return [
        {"replies": [{"shell": "ls /app"}, solve, "I wrote the file."]},
        {"match": "create a detailed summary", "replies": ["<summary>The file is yet to write.</summary>"]},
    ]


class Table:
    """The runner of the table's cells, with the tasks and the jobs that they need in `folder`."""

    def __init__(self, folder: Path, image: str, at_once: int) -> None:
        self._folder = folder
        self._image = image
        self._running = asyncio.Semaphore(at_once)
        #: An agent's start takes the CPU, so only a few start together.
        self._starting = asyncio.Semaphore(3)

    async def compare(self, day: BadDay, agent: str) -> tuple[Cell, Cell]:
        """The agent's cells on one day: alone, and through us."""
        bundle = await _install(agent)
        task = self._write_task(day, agent)
        agent_calls: list[object] = []

        async def alone(url: str, first_request: asyncio.Future[float]) -> tuple[str, str]:
            async def time_limit() -> None:
                # It runs from the first request, so that a slow start on a busy machine is not in our favour.
                await asyncio.wait([first_request], timeout=HUNG_SEC)
                await asyncio.sleep(day.limit_sec)

            return await run_alone(agent, bundle, self._image, url, INSTRUCTION, time_limit())

        async def through_us(url: str, _: object) -> tuple[str, str]:
            config = bf.RolloutConfig(
                task_path=task,
                agent=agent,
                model=AGENTS[agent].model,
                base_url=url,
                sandbox="docker",
                jobs_dir=task.with_name("jobs"),
                allow=list(day.allow),
            )
            try:
                result = await asyncio.wait_for(bf.run(config), HUNG_SEC)
            except TimeoutError:
                return "hung", ""
            agent_calls.extend(read_calls(result.rollout_dir))
            return result.outcome, result.error or ""

        cells = await asyncio.gather(self._play(day, alone), self._play(day, through_us))
        cells[1].agent_calls = len(agent_calls)
        return cells

    async def _play(self, day: BadDay, run: Run) -> Cell:
        """Start a server that has the bad day, and run an agent against it."""
        cell = Cell()
        loop = asyncio.get_running_loop()
        first_request: asyncio.Future[float] = loop.create_future()

        def on_request(request: SeenRequest) -> None:
            if not cell.met:
                loop.call_soon_threadsafe(first_request.set_result, time.monotonic())
            cell.met.append(request.behaviour)

        server = bf.ScriptedServer(
            script_for(day),
            behaviours=[day.name] if day.behaviours is None else day.behaviours,
            tokens_per_minute=day.tokens_per_minute,
            on_request=on_request,
            keep=0,
        )
        async with self._running:
            with server:
                async with self._starting:
                    ending = asyncio.ensure_future(run(server.url, first_request))
                    await asyncio.wait([ending, first_request], return_when=asyncio.FIRST_COMPLETED)
                cell.outcome, cell.detail = await ending
        cell.seconds = time.monotonic() - first_request.result() if first_request.done() else 0
        return cell

    def _write_task(self, day: BadDay, agent: str) -> Path:
        files = {
            "task.toml": f"[agent]\ntimeout_sec = {day.limit_sec}\n"
            f'[environment]\ndocker_image = "{self._image}"\nworkdir = "/app"\n',
            "instruction.md": INSTRUCTION,
            "environment/Dockerfile": f"FROM {self._image}\n",
            "tests/test.sh": '#!/bin/bash\n[ "$(cat /app/hello.txt)" = hello ] && reward=1\n'
            "echo ${reward:-0} > /logs/verifier/reward.txt\n",
        }
        task = self._folder / day.name / agent / "task"
        for name, text in files.items():
            (task / name).parent.mkdir(parents=True, exist_ok=True)
            (task / name).write_text(text)
        return task


async def _install(agent: str) -> Mount:
    """The bundle that a rollout of the agent mounts, which holds its pinned binary."""
    return await find_agent(agent).bundle(platform.machine()).install(None, sys.stderr.buffer.write)


async def print_table(table: Table, days: Sequence[BadDay], agents: Sequence[str]) -> int:
    """Run the cells, and print the table and its problems. Returns how many problems there were."""
    found: list[str] = []

    async def compare(day: BadDay, agent: str) -> str:
        if agent not in day.agents:
            return " | "
        alone, ours = await table.compare(day, agent)
        broken = problems(day, alone, ours)
        report = (
            f"{day.name}, {agent}: {'; '.join(broken).upper() or 'ok'}\n"
            f"  alone: {alone}, {len(alone.met)} calls. {' '.join(alone.detail.split()):.300}\n"
            f"  through us: {ours}, {len(ours.met)} calls. {' '.join(ours.detail.split()):.300}"
        )
        print(report, file=sys.stderr, flush=True)
        found.extend(f"{day.name}, {agent}: {problem}" for problem in broken)
        return f"{alone} | **{ours}**" if broken else f"{alone} | {ours}"

    rows = await asyncio.gather(*(asyncio.gather(*(compare(day, agent) for agent in agents)) for day in days))
    print("| Row |", " | ".join(f"{agent} alone | through us" for agent in agents), "|")
    print("|---" * (1 + 2 * len(agents)) + "|")
    for day, cells in zip(days, rows, strict=True):
        print(f"| `{day.name}` |", " | ".join(cells), "|")
    print("", *sorted(found), f"{len(found)} problems." if found else "No problem.", sep="\n")
    return len(found)


def main() -> int:
    days = {day.name: day for day in BAD_DAYS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(days)}")
    parser.add_argument("--agent", action="append", choices=AGENTS, help="only this one (repeatable)")
    parser.add_argument(
        "--at-once", type=int, default=128, help="how many cells run together (default: %(default)s)"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the rollouts' files here")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(days):
        parser.error(f"no row is called {unknown.pop()}")
    if options.at_once < 1:
        parser.error("--at-once must be 1 or more")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        image = Bench(Path(scratch), Path(scratch), sys.executable).image
        table = Table((options.keep or Path(scratch)).absolute(), image, options.at_once)
        chosen = [days[name] for name in dict.fromkeys(options.rows or days)]
        try:
            return min(1, asyncio.run(print_table(table, chosen, options.agent or list(AGENTS))))
        except BenchError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
