"""`TaskRuntime.shell`, the shell that lasts, under a model's impolite commands."""

import asyncio
import itertools

import pytest

import pytest_benchflow as bf
from tests.support.rollouts import Lab
from tests.support.tasks import SOLVE, TEST

RESTARTED = "[The shell ended, and was restarted"
SET_STATE = "cd /etc; plain='a\nb'; export shared=c; unset HOME; greet() { echo hi; }"
SHOW_STATE = "echo \"$PWD $plain ${HOME-none}\"; sh -c 'echo $shared'"
STATE = "/etc a\nb none\nc\n"


@pytest.fixture
def each_lab(tmp_path, backend):
    return Lab(tmp_path, backend)


async def running(runtime):
    return sorted(" ".join(process.argv) for process in await runtime.sandbox.processes())


async def until_made(runtime, path):
    await runtime.bash(f"until [ -e {path} ]; do sleep 0.01; done")


async def test_the_state_lasts_through_impolite_commands(each_lab, make_task):
    async with bf.TaskRuntime(each_lab.config(make_task())) as runtime:
        await runtime.shell(f"{SET_STATE}; sleep 600 &")
        for command, code, stdout in [
            ("printf x; printf y >&2; (exit 7)", 7, "x"),
            ("echo $?", 0, "7\n"),
            ("echo 'open", 2, ""),
            ("if then", 2, ""),
            ("cat <<END\nopen", 0, "open\n"),
            ("cat; read line", 1, ""),
            (r"printf 'a\0\377'", 0, "a\0\ufffd"),
            ("exec >/dev/null 2>&1 </dev/zero", 0, ""),
            ("break", 0, ""),
            ("set -e", 0, ""),
            ("false; printf %032d%08d 0 0", 0, "0" * 40),
            ("set -xv; trap 'echo traced' DEBUG", 0, ""),
            ("trap - DEBUG; set +xv", 0, "traced\n"),
            (f": {'long' * 50_000}", 0, ""),
            ("sh -c 'kill 0'", 143, ""),
            ("printf() { :; }; greet; jobs -r | wc -l", 0, "hi\n1\n"),
        ]:
            result = await runtime.shell(command)
            assert (result.exit_code, result.stdout) == (code, stdout), command[:80]
            assert RESTARTED not in result.stderr
        huge = await runtime.shell("echo first; head -c 5000000 /dev/zero; echo last")
        assert huge.stdout.startswith("first\n") and huge.stdout.endswith("last\n")
        assert "bytes left out" in huge.stdout
        for run, command in itertools.product((runtime.shell, runtime.bash), ("echo \0", "echo \ud800")):
            refused = await run(command)
            assert (refused.exit_code, "NUL character, or text that" in refused.stderr) == (2, True)
        assert await runtime.shell(SHOW_STATE) == bf.ExecResult(0, STATE, "")
        assert (await runtime.bash("pwd")).stdout == "/app\n"


async def test_a_command_that_removes_the_folder_or_the_shell_is_still_graded(docker_lab, make_task):
    async with bf.TaskRuntime(docker_lab.config(make_task())) as runtime:
        await runtime.shell("rm -rf /app; exit")
        assert (await runtime.shell("mkdir /app && cd /app && pwd")).stdout == "/app\n"
        await runtime.shell("chmod 0 $(readlink -f /bin/bash /bin/sh); exit")
        assert (await runtime.shell("true")).exit_code == 127
        assert (await runtime.verify()).reward == 0


async def test_a_shell_that_ends_is_restarted_with_its_state(each_lab, make_task):
    async with bf.TaskRuntime(each_lab.config(make_task())) as runtime:
        await runtime.shell(f"{SET_STATE}; sleep 600 &")
        for command, code in [
            ("exit 3", 3),
            ("exec true", 0),
            ("kill -9 $$", 137),
            ("set -e; n=1; false; n=2", 1),
        ]:
            result = await runtime.shell(command)
            assert (result.exit_code, RESTARTED in result.stderr) == (code, True)
            assert await runtime.shell(f"{SHOW_STATE}; greet") == bf.ExecResult(0, f"{STATE}hi\n", "")
        await runtime.sandbox.kill([int((await runtime.shell("echo $$")).stdout)], descendants=False)
        result = await runtime.shell("false; echo $n")
        assert (result.stdout, RESTARTED in result.stderr) == ("1\n", True)
        assert await running(runtime) == ["bash", "sleep 600"]


async def test_a_timeout_kills_its_own_command_and_nothing_else(each_lab, make_task):
    async with bf.TaskRuntime(each_lab.config(make_task())) as runtime:
        await runtime.shell(f"{SET_STATE}; sleep 600 &")
        for command, restarts in [
            ("(sleep 601 &); for n in 1 2; do sleep 602; touch /late; done; touch /late", False),
            ("while :; do :; done; touch /late", False),
            ('touch "/late$(sleep 603)"', True),
            ("slow() { sleep 604; touch /late; }; slow", True),
        ]:
            result = await runtime.shell(command, timeout_sec=0.5)
            assert (result.timed_out, result.exit_code, RESTARTED in result.stderr) == (True, 137, restarts)
            assert (await runtime.shell(f"{SHOW_STATE}; ls /late")).stdout == STATE
            assert await running(runtime) == ["bash", "sleep 600"]


async def test_calls_at_once_take_turns_and_one_can_be_cancelled(lab, make_task):
    async with bf.TaskRuntime(lab.config(make_task())) as runtime:
        slow = asyncio.create_task(
            runtime.shell("n=0; echo lost; touch /begun; sleep 600; n=9", timeout_sec=None)
        )
        later = asyncio.gather(*(runtime.shell("echo $((++n))") for _ in range(3)))
        await until_made(runtime, "/begun")
        slow.cancel()
        assert [result.stdout for result in await later] == ["1\n", "2\n", "3\n"]
        assert slow.cancelled()
        assert await running(runtime) == ["bash"]


async def test_a_job_that_keeps_writing_never_blocks(lab, make_task):
    """It writes more than a pipe holds, both between two calls and once the shell has ended."""
    flood = "head -c 3000000 /dev/zero"
    test = f"touch /graded; until [ -e /second ]; do sleep 0.01; done\n{TEST}"
    async with bf.TaskRuntime(lab.config(make_task(test=test), hardening=False)) as runtime:
        wait = "until [ -e /graded ]; do sleep 0.01; done"
        await runtime.shell(f"({flood}; touch /first; {wait}; {flood}; touch /second) &")
        await until_made(runtime, "/first")
        assert (await runtime.shell(f"{SOLVE}echo mine")).stdout.endswith("\0mine\n")
        assert (await runtime.verify()).reward == 1


async def test_grading_meets_what_it_would_after_bash(each_lab, make_task):
    task = make_task(test=f"ls -A /tmp | grep shell && exit\n{TEST}")
    seen = []
    for tool in ("bash", "shell"):
        async with bf.TaskRuntime(each_lab.config(task)) as runtime:
            await getattr(runtime, tool)(f"{SOLVE}sleep 600 &")
            result = await runtime.verify()
        calls = [(call.name, call.arguments) for call in result.tool_calls]
        seen.append((result.reward, result.suspicious, result.experiments, result.findings, calls))
    assert seen[0] == seen[1]
    assert seen[1][:3] == (1, False, [])
    assert [(finding.action, finding.subject) for finding in seen[1][3]] == [("kept", "sleep 600")]


async def test_the_state_of_the_tasks_user_lasts_into_the_next_step(docker_lab, make_task):
    files = {f"steps/{step}/instruction.md": step for step in "ab"}
    files |= {f"steps/{step}/tests/test.sh": "echo 1 > /logs/verifier/reward.txt" for step in "ab"}
    toml = '[agent]\nuser = "nobody"\n[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n'
    task = make_task(instruction=None, solve=None, test=None, toml=toml, files=files)
    async with bf.TaskRuntime(docker_lab.config(task)) as runtime:
        await runtime.shell(SET_STATE)
        assert await runtime.next_step()
        assert await runtime.shell(f"{SHOW_STATE}; greet; id -u") == bf.ExecResult(
            0, f"{STATE}hi\n65534\n", ""
        )
        result = await runtime.verify()
    assert (result.reward, result.suspicious, result.findings) == (1, False, [])


async def test_an_image_without_bash_gets_sh(docker_lab, make_task):
    async with bf.TaskRuntime(docker_lab.config(make_task())) as runtime:
        await runtime.bash("rm -f /bin/bash /usr/bin/bash")
        assert (await runtime.shell(f"{SET_STATE}; echo $0")).stdout == "sh\n"
        assert (await runtime.shell("echo 'open")).exit_code == 2
        assert (await runtime.shell("greet")).stdout == "hi\n"
        assert (await runtime.shell("sleep 600; cd /", timeout_sec=0.3)).timed_out
        assert await runtime.shell(SHOW_STATE) == bf.ExecResult(0, STATE, "")
