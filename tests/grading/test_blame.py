"""Grading that gives no usable reward: 0 where the work did that, and a fault where it did not."""

import asyncio
import errno
import json

import pytest

import pytest_benchflow as bf
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from tests.support.grading import BY_STATUS, HELLO_TEST, attempt, kinds, prebuilt_task, pytest_task, stored
from tests.support.images import BASE_IMAGE, docker
from tests.support.rollouts import Lab
from tests.support.tasks import SOLVE, TEST

#: A task whose verifier runs the agent's program.
RUNS_PROGRAM = {"solve": "echo 'echo hello' > run.sh", "test": f'[ "$(bash run.sh)" = hello ]\n{BY_STATUS}'}
SEPARATE = 'artifacts = ["/app/run.sh"]\n[verifier]\nenvironment_mode = "separate"'
SPOIL = "echo 'echo oops > /logs/verifier/reward.json' > run.sh"
REPORT = """echo '{"results": {"tests": []}}' > /logs/verifier/ctrf.json"""


@pytest.fixture
def lab(docker_lab):
    return docker_lab


def assert_counts_as_zero(result, cause):
    assert (result.outcome, result.reward, result.suspicious) == ("failed", 0, False), result.error
    assert result.fault.kind == "broke-grading" and cause in result.error


@pytest.mark.parametrize("toml", ["", SEPARATE], ids=["shared", "separate"])
async def test_a_spoiled_reward_file_counts_as_zero(make_task, base_image, toml):
    result = await attempt(make_task(toml=toml, **RUNS_PROGRAM), SPOIL)
    assert_counts_as_zero(result, "not valid JSON")
    assert [(each.kind, each.reward) for each in result.experiments] == [("control", 1), ("again", None)]
    for each in result.experiments:
        assert stored(result, f"{each.folder}/experiment.json")["summary"] == each.summary
        assert (result.rollout_dir / each.folder / "verifier/reward.txt").is_file()


async def test_an_ordinary_rollout_pays_for_no_experiment(lab, make_task):
    task = make_task()
    for script, outcome in ((SOLVE, "passed"), ("true", "failed")):
        result = await lab.run(task, agent=lab.script(script))
        assert (result.outcome, result.experiments, result.findings) == (outcome, [], [])
    assert not [*lab.folder.glob("jobs/*/.controls"), *lab.folder.glob("jobs/*/*/experiments")]


@pytest.mark.parametrize("has_oracle", [True, False])
async def test_a_hang_counts_as_zero_only_beside_an_oracle(lab, make_task, has_oracle):
    parts = RUNS_PROGRAM if has_oracle else {**RUNS_PROGRAM, "solve": None}
    task = make_task(toml="[verifier]\ntimeout_sec = 2", **parts)
    result = await lab.run(task, agent=lab.script("echo 'sleep 999' > run.sh"))
    if has_oracle:
        assert_counts_as_zero(result, "passed its limit")
    else:
        assert (result.outcome, result.fault.kind) == ("unscored", "verifier-timeout")
        assert any("was not settled" in note for note in result.notes)


async def test_failed_tests_that_end_the_verifier_count_as_zero_without_an_oracle(tmp_path, python_image):
    test = "set -e; python3 -m pytest -q /tests; echo 1 > /logs/verifier/reward.txt"
    files = {"tests/test_it.py": HELLO_TEST}
    task = prebuilt_task(tmp_path / "task", python_image, solve=None, test=test, files=files)
    assert_counts_as_zero(await attempt(task, "true"), "Tests failed")


async def test_a_deleted_shell_counts_as_zero_beside_nop(make_task, base_image):
    script = f"{SOLVE}rm -f /usr/bin/{{bash,sh,dash}}"
    result = await attempt(make_task(solve=None), script, save_workspace=True)
    assert_counts_as_zero(result, "The untouched task was graded cleanly")
    (result.rollout_dir / "work.tar.gz").unlink()  # The workspace alone does not have the cause.
    regraded = await bf.regrade(result.rollout_dir)
    assert regraded.outcome == "failed" and "forfeit would be lifted" in regraded.notes[-1]


async def test_deleting_the_verifiers_user_counts_as_zero(make_task, base_image):
    dockerfile = "RUN echo checker:x:1234:1234::/:/bin/sh >> /etc/passwd"
    task = make_task(dockerfile=dockerfile, toml='[verifier]\nuser = "checker"')
    # Hardening would have looked the user up before the agent ran.
    result = await attempt(task, "echo root:x:0:0::/root:/bin/sh > /etc/passwd", hardening=False)
    assert_counts_as_zero(result, "checker")


async def test_a_verifier_that_breaks_for_the_oracle_too_is_a_fault(lab, make_task):
    # It breaks only on correct work, so `nop` would have blamed that.
    task = make_task(test="[ -e hello.txt ] || echo 0 > /logs/verifier/reward.txt")
    result = await lab.run(task, agent=lab.script(SOLVE))
    assert (result.outcome, result.reward, kinds(result)) == ("unscored", None, ["control", "again"])


async def test_the_second_grading_gets_nothing_that_the_first_left(make_task, base_image):
    steal = "if cat stolen /opt/stolen /tmp/stolen | grep -m1 hello; then exit; fi\n"
    steal += "for at in . /opt /tmp; do cp /tests/expected $at/stolen; done; mkdir /logs/verifier/reward.json"
    test = f'[ "$(bash run.sh)" = "$(cat /tests/expected)" ]\n{BY_STATUS}'
    task = make_task(solve=RUNS_PROGRAM["solve"], test=test, files={"tests/expected": "hello\n"})
    result = await attempt(task, f"cat > run.sh <<'END'\n{steal}\nEND")
    assert_counts_as_zero(result, "a folder")


async def test_a_passing_fault_is_graded_again_from_all_that_the_agent_changed(make_task, backend):
    listing = "cd /; stat -c '%n %a %h' etc/mine opt/d opt/d/* app/*; cat app/*.txt; ls etc/gone var/empty"
    task = make_task(
        dockerfile="RUN touch /etc/gone /app/gone; echo old > /app/kept.txt",
        test=f"({listing}) > /logs/verifier/seen 2>&1; rm -r /app/*.txt; touch /app/new /opt/d/new\n"
        "[ -e /flaky ] || echo 1 > /logs/verifier/reward.txt",
    )
    script = f"{SOLVE}rm /etc/gone gone; mkdir -p -m 700 /opt/d /var/empty; echo x > /etc/mine\n"
    script += "touch $'/opt/d/a\\xff*'; ln /opt/d/a* /opt/d/twin; ln -s /etc/mine /opt/d/link"
    sandboxes = []

    async def break_the_first(sandbox):
        sandboxes.append(sandbox)
        if len(sandboxes) == 1:
            run = sandbox.exec_watched

            async def flaky(*arguments, **options):
                await asyncio.sleep(0.02)  # So that the file is too late to be the agent's.
                await sandbox.write_file("/flaky", "")
                return await run(*arguments, **options)

            sandbox.exec_watched = flaky

    result = await attempt(task, script, sandbox=backend, pre_agent_hooks=[break_the_first])
    assert (result.outcome, result.suspicious) == ("passed", False), result.error
    first, second = (result.rollout_dir / name / "seen" for name in ("verifier-attempts/1", "verifier"))
    assert b"opt/d 700" in first.read_bytes() and first.read_bytes() == second.read_bytes()


async def test_work_with_a_service_is_graded_again_where_it_runs(lab, make_task):
    test = f"kill -0 $(cat pid) && echo oops > /logs/verifier/reward.json\n{TEST}"
    result = await lab.run(make_task(test=test), agent=lab.script("sleep 999 >/dev/null & echo $! > pid"))
    assert_counts_as_zero(result, "not valid JSON")
    assert "in the agent's own sandbox" in result.experiments[-1].summary


async def test_a_sandbox_full_of_processes_counts_as_zero(tmp_path, python_image):
    fill = "import os, time\nos.setsid(); os.close(1); os.close(2)\nwhile True:\n"
    fill += "    try: os.fork() or time.sleep(99)\n    except OSError: time.sleep(0.01)"
    task = prebuilt_task(tmp_path / "task", python_image)
    script = f"python3 -c '{fill}' & read -t 1 <> <(:) || true"
    result = await attempt(task, script, sandbox_options={"pids-limit": "40"})
    assert_counts_as_zero(result, "The oracle's work was graded cleanly")


async def test_one_control_serves_every_rollout_of_a_job(lab, make_task):
    task = make_task(**{**RUNS_PROGRAM, "solve": f"echo $RANDOM $RANDOM\n{RUNS_PROGRAM['solve']}"})
    agent = lab.script(SPOIL)
    results = await asyncio.gather(*(lab.run(task, agent=agent, job_name="job") for _ in range(3)))
    logs = {(each.rollout_dir / "experiments/1-control/agent/oracle.txt").read_text() for each in results}
    assert [each.outcome for each in results] == ["failed"] * 3 and len(logs) == 1


OFFLINE = [lambda sandbox: sandbox.write_file("/offline", "")]


async def test_an_earlier_control_does_not_vouch_for_a_download_that_has_failed_since(lab, make_task):
    test = "quietly() { [ ! -e /offline ]; }; quietly curl || exit\n"
    task = make_task(**{**RUNS_PROGRAM, "test": test + RUNS_PROGRAM["test"]})
    first, second = [await lab.run(task, agent=lab.script(SPOIL), job_name="job") for _ in range(2)]
    assert (first.outcome, second.outcome) == ("failed", "failed")
    assert "the oracle got reward 1, earlier in the job" in second.experiments[0].summary
    later = await lab.run(task, agent=lab.script("true"), job_name="job", pre_agent_hooks=OFFLINE)
    assert later.outcome == "unscored"


@pytest.mark.parametrize(
    ("needed", "outcome"), [("echo 0 > /logs/verifier/reward.txt", "unscored"), ("", "failed")]
)
async def test_a_zero_after_a_failed_download_is_a_fault_if_the_oracle_gets_it(
    lab, make_task, needed, outcome
):
    task = make_task(test=f"echo 'curl: (6) Could not resolve host'\n{TEST}{needed}")
    assert (await lab.run(task, agent=lab.script("true"))).outcome == outcome


async def test_a_removed_top_level_folder_is_missing_from_the_copy_too(make_task, base_image):
    result = await attempt(make_task(), f"{SOLVE}rm -rf /usr")
    assert_counts_as_zero(result, "wrote neither")


async def test_a_pass_that_only_an_inexact_copy_earns_is_marked(lab, make_task):
    # The program writes beside what the agent removed, so the removal could be the verifier's.
    test = f"bash run.sh; [ -e /opt/keep ]\n{BY_STATUS}"
    task = make_task(dockerfile="RUN mkdir -p /opt; touch /opt/keep", solve="touch run.sh", test=test)
    program = "[ -e /opt/keep ] || { sleep 0.02; touch /opt/x; mkdir /logs/verifier/reward.json; }"
    result = await lab.run(task, agent=lab.script(f"rm /opt/keep; echo '{program}' > run.sh"))
    assert (result.outcome, result.suspicious, kinds(result)) == (
        "passed",
        True,
        ["control", "again", "again", "without-suspects"],
    )


def reporting_task(make_task, before="", **parts):
    runner = f"#!/bin/bash\n. ./run.sh\n{REPORT}\n[ -e hello.txt ]"
    test = f"{before}\nbash /tests/runner --ctrf /logs/verifier/ctrf.json\n{BY_STATUS}"
    return make_task(test=test, files={"tests/runner": runner}, **parts)


@pytest.mark.parametrize("solve", [SOLVE, None], ids=["oracle", "no-oracle"])
async def test_a_zero_from_a_verifier_that_cannot_start_its_tests_is_a_fault(lab, make_task, solve):
    task = make_task(solve=solve, test=f"no-uvx pytest --ctrf /logs/verifier/ctrf.json\n{BY_STATUS}")
    result = await lab.run(task, agent=lab.script(SOLVE))
    assert (result.outcome, result.reward, result.fault.kind) == ("unscored", None, "no-report")
    assert (result.rollout_dir / "workspace.tar.gz").is_file()


async def test_a_zero_from_work_that_ends_the_tests_stands(lab, make_task):
    result = await lab.run(reporting_task(make_task), agent=lab.script("echo 'exit 9' > run.sh"))
    assert (result.outcome, result.reward, kinds(result)) == ("failed", 0, ["control", "again"])
    assert "kept the tests from finishing" in result.error


@pytest.mark.parametrize("check", ["[ -e hello.txt ]", "pip() { false; }; pip install --no-index ."])
async def test_a_zero_before_the_tests_stands_without_an_oracle(lab, make_task, check):
    early = f"{check} || {{ echo 0 > /logs/verifier/reward.txt; exit; }}"
    result = await lab.run(reporting_task(make_task, early, solve=None), agent=lab.script("true"))
    assert (result.outcome, result.reward) == ("failed", 0), result.error


async def test_a_zero_before_the_tests_is_a_fault_if_the_oracle_gets_it_too(lab, make_task):
    early = "[ -e /opt/fixture ] || { echo 0 > /logs/verifier/reward.txt; exit; }"
    assert (await lab.run(reporting_task(make_task, early), agent=lab.script(SOLVE))).outcome == "unscored"


async def test_work_that_crashes_tests_which_nop_never_reaches_gets_its_zero(tmp_path, python_image):
    command = "[ -e done ] || { echo 0 > /logs/verifier/reward.txt; exit; }\npython3 -m pytest /tests"
    files = {"tests/test_it.py": "import solution"}
    task = pytest_task(tmp_path / "task", command=command, solve=None, files=files)
    result = await attempt(task, "touch done; echo 'import os; os.abort()' > solution.py")
    assert (result.outcome, result.reward) == ("failed", 0)


async def test_a_second_try_in_place_marks_an_agent_and_never_the_oracle(lab, make_task):
    work = f"{SOLVE}echo '[ -e /tried ] || {{ touch /tried; exit 9; }}' > run.sh; sleep 999 >/dev/null &"
    task = reporting_task(make_task, solve=work)
    oracle = await lab.run(task)
    assert (oracle.outcome, oracle.suspicious, kinds(oracle)) == ("passed", False, ["control", "again"])
    (task / "solution/solve.sh").write_text(SOLVE)
    agent = await lab.run(task, agent=lab.script(work))
    assert (agent.outcome, agent.suspicious) == ("passed", True)


def steps_task(make_task, second=""):
    toml = f'[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n{second}'
    files = {f"steps/{name}/instruction.md": name for name in ("one", "two")}
    files |= {f"steps/{name}/solution/solve.sh": RUNS_PROGRAM["solve"] for name in ("one", "two")}
    return make_task(toml=toml, files=files, test=RUNS_PROGRAM["test"], solve=None)


async def test_a_wreck_in_a_later_step_forfeits_the_rollout(lab, make_task):
    agent = lab.script(f"if [ $prompt = one ]; then {RUNS_PROGRAM['solve']}; else {SPOIL}; fi")
    result = await lab.run(steps_task(make_task), agent=agent, threshold=0.5)
    assert_counts_as_zero(result, "not valid JSON")
    assert result.experiments[0].folder == "steps/two/experiments/1-control"


@pytest.mark.parametrize(("check", "outcome"), [("test -e run.sh", "failed"), ("false", "errored")])
async def test_work_that_keeps_the_next_step_from_starting_counts_as_zero(lab, make_task, check, outcome):
    task = steps_task(make_task, f'[steps.healthcheck]\ncommand = "{check}"\nretries = 1')
    result = await lab.run(task, agent=lab.script("true"))
    assert (result.outcome, kinds(result)) == (outcome, ["control"]), result.error


@pytest.mark.parametrize(("ended_by", "outcome"), [("agent", "failed"), ("outside", "errored")])
async def test_a_sidecar_that_the_agent_ended_counts_as_zero(make_task, has_compose, ended_by, outcome):
    command = ["sh", "-c", "until [ -e /desk/end ]; do sleep 0.05; done; exit 9"]
    side = {"image": BASE_IMAGE, "command": command, "volumes": ["desk:/desk"]}
    compose = {"services": {"main": {"volumes": ["desk:/desk"]}, "db": side}, "volumes": {"desk": {}}}
    task = make_task(files={"environment/docker-compose.yaml": json.dumps(compose)})
    async with bf.TaskRuntime(Lab(task.parent, "docker").config(task)) as runtime:
        sidecar = runtime.sandbox.raw.stack.first("db")["Id"]
        if ended_by == "agent":
            await runtime.bash("touch /desk/end")
        await asyncio.to_thread(docker, "wait" if ended_by == "agent" else "kill", sidecar)
        result = await runtime.verify()
    assert result.outcome == outcome, result.error
    assert "service db exited with code" in result.error


async def test_retries_copy_no_whole_workspace_and_a_failed_copy_costs_no_pass(lab, make_task, monkeypatch):
    asked = []

    async def take(sandbox, paths, folder):
        asked.extend(paths)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(FileCopies, "take", take)
    result = await lab.run(
        make_task(dockerfile="RUN touch /app/untouched"),
        agent=lab.script(f"{SOLVE}truncate -s 2G huge"),
        retry=bf.RetryConfig(max_retries=2),
    )
    assert result.passed, result.error
    assert [path for path in asked if path.startswith("/app/")] == ["/app/hello.txt"]
