"""Whole runs in Docker under strain: no finished result lost, no fault scored, and nothing left behind.

Each row counts the cases that held. What went wrong in the others is printed to stderr.
"""

import asyncio
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from xml.etree import ElementTree

from bench import ENV, ROOT, Bench, Row, call
from footprint import memory_row, run_recording_memory

PATIENCE_SEC = 120
LABEL = "pytest-benchflow.job"
MOMENTS = ("preflight", "build", "created", "started", "setup", "agent", "verifier", "teardown", "finished")
#: The options of a run, and which of its processes gets the signal.
TARGETS = {
    "the controller": ("-n1", "controller"),
    "a worker": ("-n1", "worker"),
    "all of an xdist run": ("-n1", "group"),
    "a run without xdist": ("-n0", "controller"),
}


class Broken(Exception):
    """A promise did not hold."""


def expect(held: object, promise: str) -> None:
    if not held:
        raise Broken(promise)


def eventually(condition: Callable[[], object], promise: str, patience: float = PATIENCE_SEC) -> None:
    deadline = time.monotonic() + patience
    while not condition():
        expect(time.monotonic() < deadline, promise)
        time.sleep(0.05)


def leftovers(cache: Path) -> list[list[str]]:
    """The kind, id and job of all that the engine holds for the runs that used this cache, but its mounts."""
    ours, found = {file.name for file in cache.glob("jobs/*")}, []
    for kind, listing, name in (("container", "-a", "ID"), ("network", "--no-trunc", "ID")):
        form = f'{kind} {{{{.{name}}}}} {{{{.Label "{LABEL}"}}}}'
        found += call("docker", kind, "ls", listing, "-f", f"label={LABEL}", "--format", form).splitlines()
    return [line.split() for line in found if line.split()[-1] in ours]


class Trial:
    """A job of three tasks that run in turn: `done`, then `victim`, which meets trouble, then `last`."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self.folder = bench, bench.tasks(3)
        self.cache, self.job = bench.scratch / "cache", self.folder / "jobs/j"
        #: A long sleep that no other process has in its command line.
        self.stall = f"sleep 900.{secrets.randbelow(10**9)}"
        self._sessions: list[subprocess.Popen] = []
        self._pristine: dict[Path, str] = {}
        names = ("a/done", "b/victim", "c/last")
        for task, name, limit in zip(sorted(self.folder.iterdir()), names, (900, 800, 700), strict=True):
            manifest = task / "task.toml"
            manifest.write_text(manifest.read_text().replace("timeout_sec = 60", f"timeout_sec = {limit}"))
            os.renames(task, self.folder / "tasks" / name)
        (self.folder / "pytest.ini").write_text("[pytest]\n")

    def edit(self, name: str, change: Callable[[str], str]) -> None:
        """Change a file of the victim's until `resume`."""
        file = self.folder / "tasks/b/victim" / name
        self._pristine.setdefault(file, file.read_text())
        file.write_text(change(file.read_text()))

    def hang(self, moment: str) -> None:
        """Make the victim announce a phase and stay in it. A build also prints its commands' text."""
        line = f"echo reached-$(echo {moment}); {self.stall}\n"
        if moment == "build":
            self.edit("task.toml", lambda text: text.replace("docker_image", "# docker_image"))
            self.edit("environment/Dockerfile", lambda text: f"{text}RUN {line}")
        elif moment == "verifier":
            # An unscored rollout is graded again only while its task is unchanged.
            self.edit("tests/test.sh", lambda text: f'{text}[ "$HANG" = no ] && exit\n{line}')
            self.edit("task.toml", lambda text: text + '[verifier.env]\nHANG = "${STRESS_HANG:-yes}"\n')
            self._pristine.clear()
        else:
            self.edit("solution/solve.sh", lambda text: text + line)

    def start(self, *words: object, **env: str) -> subprocess.Popen:
        argv = [self._bench.ours / "bin/pytest", "tasks", "--bench-job=j", "--junitxml=out.xml", *words]
        ours = {"PYTEST_BENCHFLOW_CACHE": str(self.cache), "PYTHONPATH": str(ROOT / "benchmarks")}
        with (self.folder / "output.txt").open("ab") as output:
            process = subprocess.Popen(
                list(map(str, argv)),
                cwd=self.folder,
                env=ENV | ours | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._sessions.append(process)
        return process

    def wait(self, process: subprocess.Popen) -> int:
        eventually(lambda: process.poll() is not None, "the run ends")
        eventually(lambda: not self._in_session(process), "its workers end")
        expect("Traceback" not in self.output and "INTERNALERROR" not in self.output, "no traceback")
        return process.returncode

    def wait_for(self, moment: str) -> None:
        log = self.job / "victim__oracle" / ("agent.log" if moment == "agent" else "verifier/test-stdout.txt")
        eventually(lambda: log.exists() and "reached-" in log.read_text(), f"the {moment} starts")

    @property
    def output(self) -> str:
        return (self.folder / "output.txt").read_text()

    def results(self) -> dict[str, dict]:
        return {
            (each := json.loads(file.read_text()))["task"]: each for file in self.job.glob("*/result.json")
        }

    def outcomes(self) -> dict[str, str]:
        return {task: result["outcome"] for task, result in self.results().items()}

    def junit(self) -> dict[str, str]:
        return junit_outcomes(self.folder / "out.xml")

    def expect_nothing_left(self) -> None:
        expect(not leftovers(self.cache), "no container or network is left")
        eventually(lambda: not self._strays(), "no process is left", 15)

    def resume(self) -> None:
        """The next run finishes the job, repeats nothing that was scored, and leaves nothing."""
        scored = {task: each for task, each in self.results().items() if each["reward"] is not None}
        expect(all(each["reward"] == 1 for each in scored.values()), "no fault is scored")
        expect("done" in scored, "the first result is kept")
        if "victim" not in scored:
            for file, text in self._pristine.items():
                file.write_text(text)
        expect(self.wait(self.start("--bench-resume", STRESS_HANG="no")) == 0, "the resumed run passes")
        expect(self.results().items() >= scored.items(), "no scored rollout runs again")
        whole = dict.fromkeys(("done", "victim", "last"), "passed")
        expect(self.outcomes() == self.junit() == whole, "the job and its JUnit file are whole")
        self.expect_nothing_left()

    def close(self) -> None:
        """So that one broken case does not break the next."""
        for pid in [*self._strays(), *(pid for each in self._sessions for pid in self._in_session(each))]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for kind, name, _ in leftovers(self.cache):
            call("docker", kind, "rm", "-f", name, ok=(0, 1))

    def _in_session(self, leader: subprocess.Popen) -> list[int]:
        fields = {pid: stat.rpartition(")")[2].split() for pid, stat in _processes("stat")}
        return [
            pid for pid, (state, _, _, sid, *_) in fields.items() if int(sid) == leader.pid and state != "Z"
        ]

    def _strays(self) -> list[int]:
        marks = (self.stall, f"{self.folder}/")
        return [pid for pid, line in _processes("cmdline") if any(mark in line for mark in marks)]


def _processes(file: str) -> Iterator[tuple[int, str]]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if text := (folder / file).read_text(errors="replace"):
                yield int(folder.name), text.replace("\0", " ")


def junit_outcomes(file: Path) -> dict[str, str]:
    """Each task's outcome, with a `?` where the case's colour is not that outcome's."""
    outcomes = {}
    for case in ElementTree.parse(file).iter("testcase"):
        given = {each.get("name"): each.get("value") for each in case.iter("property")}
        red = {"failed": ["failure"], "passed": []}.get(given.get("outcome"), ["error"])
        expect(given and given["task"] not in outcomes, "each JUnit case is one rollout's")
        agrees = [each.tag for each in case if each.tag in ("failure", "error")] == red
        outcomes[given["task"]] = given["outcome"] + "?" * (not agrees)
    return outcomes


def held(bench: Bench, work: str, cases: dict[str, Callable[[Trial], None]]) -> Row:
    count = 0
    for name, case in cases.items():
        trial = Trial(bench)
        try:
            case(trial)
            count += 1
        except Broken as promise:
            print(f"{work}, {name}: not true that {promise}.\n{trial.output[-3000:]}", file=sys.stderr)
        finally:
            trial.close()
    return Row(work, "held", {"ours": count}, f"of {len(cases)}", count == len(cases))


def _signalled(moment: str, name: str, how: str, target: str, trial: Trial) -> None:
    late = moment in ("teardown", "finished")
    if not late:
        trial.hang(moment if moment in ("build", "verifier") else "agent")
    code = trial.wait(trial.start(how, "-p", "send_signal", SEND_SIGNAL=f"{moment} {name} {target}"))
    expect((trial.folder / "signalled").exists(), "the moment came")
    stored = trial.outcomes()
    if not late or (name, moment) != ("SIGKILL", "teardown"):
        expect(("victim" in stored) == late, "a graded rollout has a result, and no other")
    if name != "SIGKILL":
        expect(code == 2, "the exit code is that of an interrupt")
        expect(trial.junit() == stored, "JUnit has all that finished")
    elif target == "worker":
        lost = {"victim": "passed?" if "victim" in stored else "errored"}
        expect(code == 1 and trial.junit() == stored | lost, "the lost item alone is an error")
        expect("last" in stored, "the run goes on")
    if name != "SIGKILL" or (target != "group" and how != "-n0"):
        trial.expect_nothing_left()
    trial.resume()


def signals(bench: Bench, options: Namespace) -> Iterator[Row]:
    # A shell's background jobs ignore SIGINT, and the runs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # With fewer than all moments for each row, the next row goes on where this one ended.
    in_turn = cycle(MOMENTS)
    for name, (whom, (how, target)) in product(("SIGINT", "SIGTERM", "SIGKILL"), TARGETS.items()):
        moments = islice(in_turn, options.moments)
        cases = {moment: partial(_signalled, moment, name, how, target) for moment in moments}
        yield held(bench, f"{name} to {whom}, at {', '.join(cases)}", cases)


def crowd(bench: Bench, options: Namespace) -> Iterator[Row]:
    jobs, report, cache = bench.fresh(), bench.fresh(), bench.scratch / "cache"
    tasks = bench.tasks(options.soak)
    notes = run_recording_memory(
        bench, tasks, jobs, "-n", options.workers, f"--junitxml={report}", PYTEST_BENCHFLOW_CACHE=str(cache)
    )
    stored = {file.parent.name: json.loads(file.read_text()) for file in jobs.glob("*/*/result.json")}
    outcomes = {each["task"]: each["outcome"] for each in stored.values() if each["reward"] == 1}
    whole = outcomes == junit_outcomes(report) == {task.name: "passed" for task in tasks.iterdir()}
    left = len(leftovers(cache))
    work = f"{options.soak:,} rollouts in Docker at -n {options.workers}"
    agreement = f"JUnit {'agrees' if whole else 'differs'}, {left} left behind"
    yield Row(work, "passed", {"ours": len(outcomes)}, agreement, whole and not left)
    controller = notes.pop("main")
    yield memory_row("Its largest worker", max(notes.values(), key=lambda figures: figures["peak"]))
    yield memory_row("Its controller", controller)


@contextmanager
def relayed_engine(socket: Path) -> Iterator[Callable[[], None]]:
    """Serve the engine at `socket`, and give a function that cuts each connection made through it."""
    engine = call("docker", "context", "inspect", "-f", "{{.Endpoints.docker.Host}}").strip()
    loop, writers = asyncio.new_event_loop(), set()

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
            writer.write_eof()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_unix_connection(engine.removeprefix("unix://"))
        writers.update((writer, far_writer))
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
        writer.close()
        far_writer.close()

    server = loop.run_until_complete(asyncio.start_unix_server(serve, socket))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield partial(loop.call_soon_threadsafe, lambda: [each.transport.abort() for each in writers])
    finally:
        loop.call_soon_threadsafe(server.close)


def _lost(trial: Trial, moment: str, blow: Callable[[], object], **env: str) -> None:
    trial.hang(moment)
    process = trial.start(**env)
    trial.wait_for(moment)
    blow()
    expect(trial.wait(process) == 1, "the run fails")
    stored = trial.results()
    expect(stored["victim"]["reward"] is None and stored["last"]["reward"] == 1, "the fault is not scored")
    expect(trial.junit() == trial.outcomes(), "JUnit agrees")
    trial.expect_nothing_left()
    trial.resume()


def _container_killed(moment: str, trial: Trial) -> None:
    _lost(trial, moment, lambda: call("docker", "kill", *(name for _, name, _ in leftovers(trial.cache))))


def _connection_cut(moment: str, trial: Trial) -> None:
    socket = trial.folder / "engine"
    with relayed_engine(socket) as cut:
        _lost(trial, moment, cut, DOCKER_HOST=f"unix://{socket}")


def _unruly(script: str, seconds: int, trial: Trial, *words: str) -> None:
    """The agent solves its task, then runs `script`."""
    trial.edit("solution/solve.sh", lambda text: text + script.format(stall=trial.stall))
    trial.edit("task.toml", lambda text: text.replace("= 800", f"= {seconds}"))
    code = trial.wait(trial.start("-p", "record_memory", *words, RECORD_MEMORY_DIR=str(trial.folder)))
    expect(code == 0, "its work is graded")
    expect(json.loads((trial.folder / "main.json").read_text())["peak"] < 128, "our memory is bounded")
    expect(sum(file.stat().st_size for file in trial.job.rglob("*")) < 2**27, "its logs are capped")
    trial.expect_nothing_left()
    trial.resume()


def _forks(trial: Trial) -> None:
    expect(call("docker", "info", "-f", "{{.PidsLimit}}").strip() == "true", "the engine can limit processes")
    script = "grow() {{ while :; do grow & {stall}; done; }}; grow"
    _unruly(script, 5, trial, "--bench-sandbox-option=pids-limit=200")


def _two_jobs(trial: Trial) -> None:
    trial.hang("agent")
    first = trial.start()
    trial.wait_for("agent")
    running = leftovers(trial.cache)
    second = trial.start("--bench-job=other", "--junitxml=other.xml", "-k", "not victim", "-n2")
    expect(trial.wait(second) == 0, "the second job passes")
    expect(running and leftovers(trial.cache) == running, "the first keeps its sandbox")
    first.terminate()
    trial.wait(first)
    trial.resume()


def mishaps(bench: Bench, options: Namespace) -> Iterator[Row]:
    """A full disk needs root, and is among the tests."""
    for work, case in (
        ("A container killed from outside", _container_killed),
        ("The connection to the engine cut", _connection_cut),
    ):
        yield held(bench, work, {moment: partial(case, moment) for moment in ("agent", "verifier")})
    agents = {
        "a gigabyte": partial(_unruly, "yes 0123456789 | head -c 1000000000", 600),
        "a gigabyte in one line": partial(_unruly, "head -c 1000000000 /dev/zero", 600),
        "no end": partial(_unruly, "trap '' INT TERM HUP; {stall}", 2),
        "endless forks": _forks,
    }
    yield held(bench, "An agent that prints a gigabyte, never exits or forks without end", agents)
    yield held(bench, "Two jobs at once", {"one cache": _two_jobs})
