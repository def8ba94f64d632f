import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_benchflow.sandbox.registry import get_provider
from tests.support.suite import PATIENCE_SEC, wait_until
from tests.support.tasks import TEST

SEND_SIGNAL_PLUGIN = Path(__file__).parents[2] / "benchmarks/send_signal.py"
#: Notes who runs each rollout, and the label of its sandbox.
CONFTEST = """
import os

def pytest_bench_configure_rollout(task, rollout):
    def note(sandbox):
        with open(f"{task.name}.draft", "w") as file:
            print(os.getpid(), sandbox.spec.job_id, file=file)
        os.rename(f"{task.name}.draft", f"{task.name}.started")

    rollout.pre_agent_hooks.append(note)

def pytest_bench_result(result):
    open(f"{result.task}.reported", "w").close()
"""


def leftovers(suite, label):
    return asyncio.run(get_provider(suite.sandbox).list(label))


def gone(pid):
    try:
        os.kill(pid, 0)
        with suppress(OSError), open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
            return stat.read().rpartition(")")[2].split()[0] == "Z"
    except ProcessLookupError:
        return True
    return False


def start_stuck(suite, *words):
    """A run in which `done` has been reported and `stuck` is in its agent's turn."""
    suite.task("done", toml="[agent]\ntimeout_sec = 9000")
    suite.task("stuck", solve="echo working; sleep 600")
    suite.write("conftest.py", CONFTEST)
    process = suite.start("--bench-job=j", "--junitxml=out.xml", *words)
    log = suite.path / "jobs/j/stuck__oracle/agent.log"

    def ready():
        assert process.poll() is None, suite.output
        return (suite.path / "done.reported").exists() and log.exists() and "working" in log.read_text()

    wait_until(ready, "the agent")
    pid, label = (suite.path / "stuck.started").read_text().split()
    assert leftovers(suite, label)
    return process, int(pid), label


def run_and_signal(suite, monkeypatch, moment, name, target, *words):
    """Run `done` and then `victim`, at whose `moment` the signal is sent. Gives the exit code."""
    hang = "echo reached-$(echo {}); sleep 600\n"
    parts = {
        "build": {"dockerfile": f"RUN {hang.format('build')}"},
        "verifier": {"test": TEST + hang.format("verifier")},
        "teardown": {},
        "finished": {},
    }
    suite.task("done", toml="[agent]\ntimeout_sec = 9000")
    suite.task("victim", **parts.get(moment, {"solve": hang.format("agent")}))
    suite.write("conftest.py", CONFTEST)
    suite.write("send_signal.py", SEND_SIGNAL_PLUGIN.read_text())
    monkeypatch.setenv("SEND_SIGNAL", f"{moment} {name} {target}")
    code = suite.start("-psend_signal", "--bench-job=j", "--junitxml=out.xml", *words).wait(PATIENCE_SEC)
    assert (suite.path / "signalled").exists(), suite.output
    assert "Traceback" not in suite.output
    return code


#: A sample of the matrix in benchmarks/stress.py, with each way to run and each moment.
@pytest.mark.parametrize(
    ("how", "target", "name", "moment"),
    [
        ("-n0", "group", "SIGINT", "teardown"),
        ("-n0", "controller", "SIGTERM", "preflight"),
        ("--bench-concurrency=2", "group", "SIGTERM", "teardown"),
        ("-n1", "group", "SIGINT", "build"),
        ("-n1", "controller", "SIGINT", "agent"),
        ("-n1", "controller", "SIGTERM", "verifier"),
        ("-n1", "worker", "SIGINT", "setup"),
        ("-n1", "worker", "SIGTERM", "finished"),
    ],
)
def test_a_signal_stops_the_run_and_loses_nothing(live, monkeypatch, how, target, name, moment):
    code = run_and_signal(live, monkeypatch, moment, name, target, how)
    assert code == pytest.ExitCode.INTERRUPTED, live.output

    stored = {record["task"]: record["reward"] for record in live.results().values()}
    assert {name: case.kind for name, case in live.junit().items()} == {
        f"{task}::oracle": "pass" for task in stored
    }
    graded = moment in ("teardown", "finished")
    if "concurrency" in how:
        # The two ran side by side, and either may have been ahead.
        stored.setdefault("done", 1)
    assert stored == {"done": 1, **({"victim": 1} if graded else {})}
    notes = list(live.path.glob("*.started"))
    assert notes
    for note in notes:
        assert not leftovers(live, note.read_text().split()[1])
    if not graded:
        assert "1 did not finish. To go on, run again with: --bench-resume --bench-job=j" in live.output


def test_a_worker_killed_after_grading_loses_no_score(live, monkeypatch):
    code = run_and_signal(live, monkeypatch, "finished", "SIGKILL", "worker", "-n1")
    assert code == pytest.ExitCode.TESTS_FAILED
    case = live.junit()["victim::oracle"]
    assert (case.kind, case.properties["reward"]) == ("error", "1.0")
    assert "crashed" in case.message
    assert "100.0% (2/2)" in live.output


@pytest.mark.parametrize("how", ["-n0", "-n1", "--bench-concurrency=2"])
def test_a_signal_during_a_report_waits_for_its_end(live, how):
    live.task("a")
    conftest = "import os, signal\ndef pytest_bench_result(): os.kill(os.getpid(), signal.SIGTERM)"
    live.write("conftest.py", conftest)
    assert live.start(how, "--junitxml=out.xml").wait(PATIENCE_SEC) == pytest.ExitCode.INTERRUPTED
    assert live.junit()["a::oracle"].properties["outcome"] == "passed"


def test_a_killed_worker_costs_one_errored_item_and_its_sandbox_is_swept(live, backend):
    live.sandbox = backend
    live.task("then", toml="[agent]\ntimeout_sec = 60")
    process, worker, label = start_stuck(live, "-n1")

    os.kill(worker, signal.SIGKILL)

    assert process.wait(PATIENCE_SEC) == pytest.ExitCode.TESTS_FAILED, live.output
    assert not leftovers(live, label)
    cases = live.junit()
    assert [cases[f"{name}::oracle"].kind for name in ("done", "stuck", "then")] == ["pass", "error", "pass"]
    assert cases["stuck::oracle"].properties["outcome"] == "errored"
    assert cases["stuck::oracle"].properties["rollout_dir"].endswith("j/stuck__oracle")
    assert "reward" not in cases["stuck::oracle"].properties


def test_a_worker_stops_when_its_controller_is_killed(live):
    process, worker, label = start_stuck(live, "-n1")
    process.kill()
    wait_until(lambda: gone(worker), "the orphan")
    assert not leftovers(live, label)
    assert list(live.results()) == ["done__oracle"]


def test_a_killed_run_takes_its_docker_build_with_it():
    script = """
import asyncio, os, signal
from pytest_benchflow.sandbox.docker.commands import run

def die(pid):
    os.write(1, pid)
    os.kill(os.getpid(), signal.SIGKILL)

signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.run(run(["sh", "-c", "echo $$; exec sleep 600"], die))
"""
    pid = int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=False).stdout)
    wait_until(lambda: gone(pid), "the build")


def test_a_running_job_is_not_resumed_and_the_next_run_sweeps_after_a_kill(live, backend):
    live.sandbox = backend
    process, _, label = start_stuck(live)
    assert "still running" in live.refusal("--bench-resume")
    assert leftovers(live, label)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    live.run("tasks/done").assert_outcomes(passed=1)
    assert not leftovers(live, label)


def test_a_timeout_of_pytests_own_stops_the_rollout_and_the_run_goes_on(live):
    live.task("stuck", solve="sleep 600")
    live.task("then")
    arm = """
import signal

def pytest_collection_modifyitems(items):
    import pytest
    items[0].add_marker(pytest.mark.timeout(3000, method="signal"))

def pytest_bench_configure_rollout(task, rollout, noted=pytest_bench_configure_rollout):
    noted(task, rollout)
    if task.name == "stuck":
        rollout.pre_agent_hooks.append(lambda sandbox: signal.setitimer(signal.ITIMER_REAL, 0.2))
"""
    live.write("conftest.py", CONFTEST + arm)
    live.run_apart(plugins=["timeout"]).assert_outcomes(passed=1, errors=1)
    assert not leftovers(live, (live.path / "stuck.started").read_text().split()[1])
    assert list(live.results()) == ["then__oracle"]


def test_the_thread_method_of_pytest_timeout_loses_no_result_and_the_job_resumes(live):
    live.task("done")
    live.task("stuck")
    fire = """
import threading

def pytest_bench_configure_rollout(task, rollout, noted=pytest_bench_configure_rollout):
    noted(task, rollout)
    if task.name == "stuck":
        timers = [each for each in threading.enumerate() if isinstance(each, threading.Timer)]
        (timer,) = [each for each in timers if not each.finished.is_set()]
        rollout.pre_agent_hooks.append(lambda sandbox: timer.function(*timer.args))
"""
    live.write("conftest.py", CONFTEST + fire)
    run = live.run_apart("--timeout=3000", "--timeout-method=thread", "--bench-job=j", plugins=["timeout"])
    assert run.ret == 1
    run.stdout.fnmatch_lines(["*+ Timeout +*"])
    finished = live.results()
    assert list(finished) == ["done__oracle"]

    live.write("conftest.py", "")
    live.run("--bench-resume").assert_outcomes(passed=2)
    assert live.results().items() >= finished.items()
    assert not leftovers(live, (live.path / "stuck.started").read_text().split()[1])


def test_one_worker_sweeps_after_dead_jobs_even_if_the_first_runs_nothing(live):
    for name in "abc":
        live.task(name)
    conftest = """
        import pytest

        @pytest.fixture
        def bench_sandbox(bench_sandbox, worker_id):
            if worker_id == "gw0":
                pytest.skip()

            async def noted(job_id=None, listed=bench_sandbox.list):
                with open("listed", "a") as file:
                    print(job_id, file=file)
                return await listed(job_id)

            bench_sandbox.list = noted
            return bench_sandbox
    """
    live.pytester.makeconftest(conftest)
    live.run("-n3").assert_outcomes(passed=2, skipped=1)
    assert (live.path / "listed").read_text().split().count("None") == 1


#: While `hold` exists, the rollout that it names waits before its agent starts.
HOLD = """
import asyncio
from pathlib import Path

def pytest_bench_configure_rollout(task, rollout):
    async def hold(sandbox):
        await asyncio.sleep(600)

    if Path("hold").exists() and Path("hold").read_text() == task.name:
        rollout.pre_agent_hooks.append(hold)
"""


def test_a_job_killed_at_random_moments_ends_like_an_unbroken_one(live):
    for number in range(6):
        live.task(f"t{number}", solve=f"sleep 0.1; echo {'hello' if number % 3 else 'bye'} > /app/hello.txt")
    live.write("conftest.py", HOLD)
    live.run("--bench-job=whole", "--bench-concurrency=4", "--junitxml=whole.xml")
    draw, again = random.Random(8), ("--bench-job=broken", "--bench-resume", "--junitxml=out.xml")
    finished = {}

    # One rollout is held, so that the run cannot end before the kill, however fast the machine is.
    for how, held in (("-n0", "t2"), ("--bench-concurrency=2", "t5")):
        live.write("hold", held)
        process = live.start(*again, how)

        def has_new_result(process=process, earlier=finished):
            assert process.poll() is None, live.output
            return len(live.results("broken")) > len(earlier)

        wait_until(has_new_result, "a new result")
        time.sleep(draw.uniform(0, 0.8))
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL, live.output
        assert live.results("broken").items() > finished.items()
        finished = live.results("broken")
        assert f"{held}__oracle" not in finished
    (live.path / "hold").unlink()
    live.run(*again, "--bench-concurrency=4")

    def gist(job):
        keys = ("outcome", "reward", "rewards", "error", "task_digest", "n_prompts")
        return {name: [record[key] for key in keys] for name, record in live.results(job).items()}

    assert gist("broken") == gist("whole")
    assert live.results("broken").items() >= finished.items()
    kinds = [
        {name: case.kind for name, case in live.junit(file).items()} for file in ("out.xml", "whole.xml")
    ]
    assert kinds[0] == kinds[1]
