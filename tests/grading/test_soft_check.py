"""The check between a user's rounds."""

import errno
import json

from pytest_benchflow.core.users import FunctionUser
from pytest_benchflow.sandbox.records import SandboxFileError
from tests.support.agents import FAKES
from tests.support.grading import attempt
from tests.support.tasks import SOLVE, TEST

MESSY = f"""
cp /tests/secret copy; cp /tests/secret /tmp/copy; echo spoiled > notes; rm -rf kept
setsid sleep 998 >/dev/null 2>&1 &
[ -e conftest.py ] && echo planted
{TEST}"""
FIRST = """echo mine > notes; mkdir kept; echo deep > kept/file
touch conftest.py; echo 1 > /logs/verifier/reward.txt"""
LOOK = """echo $(ls /app /tests /tmp/copy /logs/verifier 2>/dev/null
cat notes kept/file; ps ax | grep -o 'sleep 99[8]'; kill -0 $(cat /tmp/job) && echo running)"""
ONCE_MORE = f"if [ -e hello.txt ]; then\n{TEST}\nexit; fi\n"


async def two_rounds(task, first, **settings):
    rounds = []

    def user(number, _, last):
        rounds.append(last)
        return [first, f"{LOOK}; echo hello > hello.txt", None][number]

    result = await attempt(task, 'eval "$(cat)" || true', user=FunctionUser(user), **settings)
    return result, rounds[1], rounds[2]


async def test_it_grades_the_work_as_it_is_and_leaves_no_trace(make_task, backend):
    task = make_task(test=MESSY, files={"tests/secret": "42"})
    result, first, second = await two_rounds(task, FIRST, sandbox=backend)
    assert (first.rewards, second.rewards, result.reward) == ({"reward": 0}, {"reward": 1}, 1)
    assert "planted" in first.verifier_output
    assert second.reply == "/app: conftest.py kept notes /logs/verifier: mine deep"


# It waits on pipes, so that when the check starts it has no child and still bears the name of its script.
JOB = """mkfifo /tmp/go /tmp/done
(read < /tmp/go; ls /tests > seen; echo > /tmp/done; read < /tmp/go) >/dev/null 2>&1 &
echo $! > /tmp/job"""
WAKE_JOB = f"cp /tests/secret copy; echo > /tmp/go; read < /tmp/done; wc -c < seen\n{TEST}"


async def test_a_running_job_keeps_its_work_and_never_sees_the_tests(make_task, backend):
    task = make_task(test=ONCE_MORE + WAKE_JOB, files={"tests/secret": "42"})
    result, first, second = await two_rounds(task, JOB, sandbox=backend)
    assert first.verifier_output.splitlines()[0] == "0"
    assert second.reply == "/app: seen /logs/verifier: running"
    assert any("/app/seen" in note and "were not taken back" in note for note in result.notes)


async def test_a_service_of_the_tasks_keeps_what_it_wrote(make_task, backend):
    toml = f"[[environment.setup_commands]]\ncommand = {json.dumps(JOB)}"
    task = make_task(toml=toml, test=ONCE_MORE + WAKE_JOB, files={"tests/secret": "42"})
    _, _, second = await two_rounds(task, "true", sandbox=backend)
    assert second.reply == "/app: seen /logs/verifier: running"


async def test_an_agent_that_only_waits_for_its_next_prompt_is_no_job(make_task, python_image):
    files = {"environment/puppet.py": (FAKES / "puppet.py").read_text(), "tests/secret": "42"}
    files["environment/Dockerfile"] = (
        f'FROM {python_image}\nWORKDIR /app\nCOPY puppet.py /opt/\nENTRYPOINT ["env"]'
    )
    turns = [
        [["run", "echo mine > notes"], ["say", "."]],
        [["run", f"[ $(cat *) = mine ] && {SOLVE}"], ["say", "."]],
    ]
    result = await attempt(
        make_task(test=MESSY, files=files),
        agent="acp:python3 /opt/puppet.py",
        user=lambda number, *_: json.dumps(turns[number]),
        max_user_rounds=2,
    )
    assert (result.reward, result.notes) == (1, [])


async def test_a_check_that_cannot_be_undone_ends_the_rollout(lab, make_task):
    def refuse_writes(sandbox):
        put_records = sandbox.put_records

        async def refusing(target, fill):
            if target == "/":  # Copies go back by their whole paths.
                raise SandboxFileError("/app/notes: No space left on device.", errno.ENOSPC)
            await put_records(target, fill)

        sandbox.put_records = refusing

    result = await lab.run(
        make_task(test=f"rm notes\n{TEST}"),
        agent=lab.script("echo mine > notes"),
        user=lambda *_: "Again.",
        pre_agent_hooks=[refuse_writes],
    )
    assert (result.outcome, result.n_prompts) == ("errored", 1)
    assert "could not be undone" in result.error


async def test_a_separate_verifier_leaves_the_agents_sandbox_up(make_task, backend):
    toml = 'artifacts = ["/app"]\n[verifier]\nenvironment_mode = "separate"'
    result, first, second = await two_rounds(make_task(toml=toml), "echo mine > notes", sandbox=backend)
    assert (first.rewards, result.reward) == ({"reward": 0}, 1)
    assert second.reply == "/app: notes /logs/verifier: mine"
