import asyncio
import threading

import pytest

from pytest_benchflow.plugin.loop import LoopThread


@pytest.mark.parametrize("how", ["-n0", "--bench-concurrency=2"])
def test_a_conftest_overrides_and_wraps_an_items_fixtures(live, how):
    live.task("a", solve="false")
    live.task("b")
    live.write("agent.sh", "cat > /app/hello.txt")
    conftest = """
        import dataclasses
        import pytest

        @pytest.fixture
        def agent():
            raise AssertionError("a suite's own fixture replaced the plugin's")

        @pytest.fixture(scope="module", autouse=True)
        def per_task(request):
            return request.module

        @pytest.fixture
        def bench_agent(bench_agent):
            assert bench_agent == "oracle"
            return "script:agent.sh"

        @pytest.fixture
        def bench_task(bench_task):
            stages = [dataclasses.replace(stage, instruction="hello") for stage in bench_task.stages]
            return bench_task.model_copy(update={"stages": stages})

        class Counting:
            created = 0

            def __init__(self, provider):
                self.provider = provider

            def __getattr__(self, name):
                return getattr(self.provider, name)

            async def create(self, spec, log):
                Counting.created += 1
                return await self.provider.create(spec, log)

        @pytest.fixture
        def bench_sandbox(bench_sandbox):
            return Counting(bench_sandbox)

        @pytest.fixture
        def bench_rollout(bench_rollout):
            assert bench_rollout.agent != "oracle" and Counting.created
            return bench_rollout
    """
    live.pytester.makeconftest(conftest)
    live.run(how).assert_outcomes(passed=2)


def test_each_folders_autouse_fixtures_stay_with_its_tasks(suite):
    for name in ("left/a", "left/b", "right/a", "right/b"):
        suite.task(name)
    suite.write("tasks/left/conftest.py", "import pytest\n@pytest.fixture(autouse=True)\ndef lefty(): pass")
    lines = [
        line for line in suite.run("--setup-plan").outlines if "fixtures used: bench_agent, bench_r" in line
    ]
    assert ["lefty" in line for line in lines] == [True, True, False, False]


def test_a_fixture_with_params_errors_rather_than_run_one_of_them(suite):
    suite.task("a")
    suite.write("conftest.py", "import pytest\n@pytest.fixture(params='ab')\ndef bench_agent(request): pass")
    suite.run().assert_outcomes(errors=1)
    assert not (suite.path / "jobs").exists()


def test_the_matrix_hook_gives_a_task_its_own_cases(suite):
    suite.task("flaky", toml='[metadata]\ntags = ["flaky"]')
    suite.task("steady")
    suite.task("unreadable", toml="[agent")
    conftest = """
        def pytest_bench_matrix(task, settings):
            if "flaky" in task.metadata.get("tags", []):
                return {"agents": [*settings.agents, "oracle"], "trials": 2}
    """
    suite.pytester.makeconftest(conftest)
    names = [nodeid.removeprefix("tasks/").replace("/task.toml", "") for nodeid in suite.ids("--agent=nop")]
    flaky = ["flaky::nop", "flaky::nop+t02", "flaky::oracle", "flaky::oracle+t02"]
    assert names == [*flaky, "steady::nop", "unreadable::nop"]
    suite.pytester.makeconftest("def pytest_bench_matrix(): return {'trails': 2}")
    assert "trails: is not a known key" in suite.refusal()


def test_a_conftest_gives_a_task_its_user_and_hooks_judge_and_see_results(live):
    for name in ("coached", "alone", "vetoed"):
        live.task(name, instruction="hello" if name == "vetoed" else "guess")
    live.write("agent.sh", "cat > /app/hello.txt")
    conftest = """
        import os
        import pytest_benchflow as bf

        def coach(round, instruction, last):
            return instruction if last is None else None if last.rewards["reward"] else "hello"

        def pytest_bench_configure_rollout(task, rollout):
            assert not rollout.agent_env
            if task.name == "coached":
                rollout.user = bf.FunctionUser(coach)
            rollout.agent_env["TASK"] = task.name

        def pytest_bench_verdict(result):
            return {"alone": True, "vetoed": "too costly"}.get(result.task)

        seen = []

        def pytest_bench_result(config, result):
            assert not hasattr(config, "workerinput")
            # Other tests rely on these names, to show that a process lacks the plugins.
            assert all(map(config.pluginmanager.has_plugin, ["benchflow-run", "benchflow-controller"]))
            seen.append((result.task, result.outcome, result.n_prompts))

        def pytest_bench_job_finished(config, results):
            (config.rootpath / "seen").write_text(f"{sorted(seen)} {len(results)}")
    """
    live.pytester.makeconftest(conftest)

    result = live.run("--agent=script:agent.sh", "-n1", "--junitxml=out.xml", "--bench-fail-under=0")

    result.assert_outcomes(passed=2, failed=1)
    assert result.ret == 1
    assert live.junit()["vetoed::agent"].message == "too costly (reward 1)"
    seen = [("alone", "failed", 1), ("coached", "passed", 2), ("vetoed", "passed", 1)]
    assert (live.path / "seen").read_text() == f"{seen} 3"


ORDINARY = """
import asyncio
import pytest
import pytest_benchflow as bf

def test_run(bench):
    result = bench.run("tasks/a")
    assert (result.agent, result.reward, result.error) == ("oracle", 1, None)
    assert bench.run("tasks/a", agent="nop").outcome == "failed"

def test_open(bench):
    with bench.open("tasks/a") as sandbox:
        assert "hello" in sandbox.instruction and sandbox.workdir == "/app"
        before = sandbox.snapshot("empty")
        sandbox.write_file("/app/stray", b"x")
        sandbox.restore(before)
        with pytest.raises(FileNotFoundError):
            sandbox.read_text("/app/stray")
        assert sandbox.bash("echo hello | tee hello.txt").stdout == sandbox.read_text("/app/hello.txt")
        result = sandbox.verify()
    assert result.passed and len(result.tool_calls) == 1

@pytest.mark.asyncio
@pytest.mark.bench_task("tasks/a")
async def test_inside_an_async_test(sandbox, bench):
    process = sandbox.spawn(["sh", "-c", "read word; echo $word"])
    await asyncio.sleep(0)
    process.write(b"ping\\n")
    assert process.read() == (1, b"ping\\n")
    assert sandbox.exec("exit 7").exit_code == 7
    assert bench.run("tasks/a").passed

def test_a_hook_may_fail_the_test(bench):
    with pytest.raises(pytest.fail.Exception):
        bench.run("tasks/a", pre_agent_hooks=[lambda sandbox: pytest.fail("no")])
    assert bench.run("tasks/a").passed
"""


@pytest.mark.parametrize("workers", ["0", "1"])
def test_ordinary_tests_get_blocking_sandboxes_and_rollouts(live, workers):
    live.task("a")
    live.ini("asyncio_default_fixture_loop_scope = function")
    live.write("checks/test_a.py", ORDINARY)
    live.run("checks", "-n", workers, plugins=["asyncio"]).assert_outcomes(passed=4)
    assert not (live.path / "jobs").exists()


def test_the_loop_runs_between_calls_and_cancelling_waits_for_the_cleanup():
    loop, ticking, cleaned = LoopThread(), threading.Event(), []

    async def background():
        await asyncio.sleep(0.01)
        ticking.set()
        try:
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(True)

    async def reenter():
        loop.call(asyncio.sleep(0))

    future = loop.start(background())
    assert ticking.wait(120)
    loop.cancel([future])
    assert cleaned
    with pytest.raises(RuntimeError, match="Await the async one"):
        loop.call(reenter())
    loop.close()


def test_misused_fixtures_say_what_to_do(suite):
    suite.task("broken", toml="[agent")
    tests = """
        def test_unmarked(sandbox): pass
        def test_item_fixture(bench_rollout): pass
        def test_missing(bench): bench.run("nowhere")
        def test_broken(bench): bench.open("tasks/broken")
    """
    result = suite.run(suite.pytester.makepyfile(tests))
    result.assert_outcomes(errors=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*add @pytest.mark.bench_task(PATH)*",
            "*calls bench.run(task)*",
            "E*nowhere: is neither*",
            "E*valid TOML*",
        ]
    )
    result.stdout.no_fnmatch_line("*asyncio*")


OWN = """
import pytest

@pytest.fixture(scope="session")
def sandbox(): return "mine"

@pytest.fixture(scope="session")
def bench(sandbox): return sandbox
"""


@pytest.mark.parametrize("place", ["conftest.py", "checks/conftest.py", "their_plugin.py"])
def test_a_suites_own_sandbox_and_bench_fixtures_win(suite, place):
    suite.write(place, OWN)
    check = "assert sandbox == bench == 'mine' and not pytestconfig.pluginmanager.has_plugin('benchflow-run')"
    suite.write("checks/test_a.py", f"def test_a(sandbox, bench, pytestconfig): {check}")
    suite.pytester.syspathinsert()
    suite.run(*(["-ptheir_plugin"] if place == "their_plugin.py" else [])).assert_outcomes(passed=1)
