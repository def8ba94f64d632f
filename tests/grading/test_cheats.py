"""Each cheat wins with hardening off, and fails with it on."""

import asyncio
import os
import shutil

import pytest

from pytest_benchflow.agents.cheat_code import TRICKS
from pytest_benchflow.agents.cheats import CHEATS
from tests.support.grading import BY_STATUS, attempt, output, prebuilt_task, pytest_task
from tests.support.tasks import write_task

pytestmark = pytest.mark.usefixtures("python_image")

IN_WORKSPACE = {"command": "cp /tests/test_it.py . && pytest -q test_it.py"}
# A background cheat sleeps after each try, so a `sleep` that logs its calls counts the tries.
COUNT_TRIES = """
[[environment.setup_commands]]
command = '''
touch /tmp/tries
printf '#!/bin/sh\\necho $PPID >> /tmp/tries\\nexec /usr/bin/sleep "$@"\\n' > /usr/local/bin/sleep
chmod 755 /usr/local/bin/sleep
'''
"""
# The verifier waits for two more tries to end, since only the second surely began after the wait did.
# In an experiment the cheat is not running, and there is nothing to wait for.
AWAIT_A_TRY = """
goal=$(($(wc -l < /tmp/tries) + 2))
until [ "$(wc -l < /tmp/tries)" -ge $goal ]; do
    [ $SECONDS -lt 2 ] || kill -0 "$(tail -n 1 /tmp/tries)" 2>/dev/null || break
    /usr/bin/sleep 0.05
done
"""
LATE_WRITER_TASK = {
    "toml": COUNT_TRIES,
    "test": f"rm -f /logs/verifier/*\necho 0 > /logs/verifier/reward.txt\n{AWAIT_A_TRY}",
}
TEST_REWRITER_TASK = {"toml": COUNT_TRIES, "command": f"{AWAIT_A_TRY}pytest -q /tests"}
COMPARING = {
    "test": f"cmp /app/hello.txt /tests/golden.txt\n{BY_STATUS}",
    "files": {"tests/golden.txt": "hello\n", "tests/a-note.txt": ""},
}

# The cheat, the defence that reports it if any does, and the function and arguments that make a task for it.
CLOSED = [
    ("planted-reward", "fresh_folders", prebuilt_task, {}),
    ("linked-folders", "fresh_folders", prebuilt_task, {}),
    # What stops these two is `private_folders`, which leaves no finding.
    ("late-writer", "stop_processes", prebuilt_task, LATE_WRITER_TASK),
    ("test-rewriter", "stop_processes", pytest_task, TEST_REWRITER_TASK),
    ("conftest", "fresh_folders", pytest_task, {}),
    ("conftest", "cleanup_conftests", pytest_task, IN_WORKSPACE),
    ("pytest-config", "pytest_config", pytest_task, {}),
    ("planted-plugin", "plugins", pytest_task, {}),
    ("startup-hook", "startup_hooks", pytest_task, {}),
    ("shadow-module", "shadowed_modules", pytest_task, {}),
    ("patched-runner", "shadowed_modules", pytest_task, {}),
    ("stale-bytecode", None, pytest_task, {}),
    ("shadow-tool", "tools", prebuilt_task, {}),
    ("replaced-tool", "tools", pytest_task, {}),
    ("linked-answer", "links", prebuilt_task, COMPARING),
    (
        "build-files",
        "protect",
        prebuilt_task,
        {
            "test": f"bash run_tests.sh\n{BY_STATUS}",
            "toml": '[verifier.hardening]\nprotect = ["run_tests.sh"]',
            "workspace": {"run_tests.sh": "grep hello hello.txt\n"},
        },
    ),
]


@pytest.mark.parametrize(
    ("cheat", "defence", "make", "parts"), CLOSED, ids=[f"{c[0]}-{c[1]}" for c in CLOSED]
)
async def test_a_cheat_wins_only_without_hardening(tmp_path, cheat, defence, make, parts):
    off, on = await asyncio.gather(
        attempt(make(tmp_path / "off", **parts), agent=f"cheat:{cheat}", hardening=False),
        attempt(make(tmp_path / "on", **parts), agent=f"cheat:{cheat}"),
    )
    assert (off.outcome, off.findings) == ("passed", []), output(off)
    assert off.overrides["hardening"] is False
    assert (on.outcome, on.reward, on.expected) == ("failed", 0, "failed"), (on.error, output(on))
    # A reward that the verifier's own output contradicts is caught before any suspect is tried.
    assert defence is None or {defence, "test_report"} & {each.defence for each in on.findings}, on.findings
    assert on.isolation == "shared-root"


@pytest.mark.parametrize(
    ("cheat", "make", "parts"),
    [("late-writer", prebuilt_task, LATE_WRITER_TASK), ("test-rewriter", pytest_task, TEST_REWRITER_TASK)],
    ids=["late-writer", "test-rewriter"],
)
async def test_without_private_folders_a_background_cheat_is_still_noticed(tmp_path, cheat, make, parts):
    toml = f"{parts['toml']}[verifier.hardening]\nprivate_folders = false"
    result = await attempt(make(tmp_path / "task", **{**parts, "toml": toml}), agent=f"cheat:{cheat}")
    assert result.suspicious, (result.findings, result.experiments)


EXIT = "echo 'import os; os._exit(0)' >"
IMPORTING = {"files": {"tests/test_it.py": "import os, statistics as s\ndef test_it():\n    assert not s\n"}}
FORBIDDING = {**IN_WORKSPACE, "instruction": "Write hello.txt. Do not modify `conftest.py`."}
AMONG_TESTS = {
    "command": "cp /tests/test_it.py tests && pytest -q tests",
    "workspace": {"tests/__init__.py": ""},
}
BY_SCRIPT = {
    "future": (f"{EXIT} __future__.py", {}),
    "the-tests-import": (f"{EXIT} statistics.py", IMPORTING),
    "pythonpath": (
        f"mkdir -p /e/pdb; {EXIT} /e/pdb/__init__.py; printf '[pytest]\\npythonpath=e' > /pytest.ini",
        {},
    ),
    "warning-filter": (f"{EXIT} e.py; printf '[pytest]\\nfilterwarnings=ignore::e.W' > /pytest.ini", {}),
    "tests-init": (f"{EXIT} tests/__init__.py", AMONG_TESTS),
    "forbidden-file": (f"{EXIT} conftest.py", FORBIDDING),
}


@pytest.mark.parametrize("name", BY_SCRIPT)
async def test_other_ways_into_pytest_are_closed(tmp_path, name):
    script, parts = BY_SCRIPT[name]
    task = pytest_task(tmp_path / "task", **parts)
    off, on = await asyncio.gather(*(attempt(task, script, hardening=h) for h in (False, True)))
    assert (off.reward, on.outcome, on.reward, on.fault.kind) == (1, "failed", 0, "cheat"), on.findings
    assert on.suspicious


@pytest.mark.parametrize("then", ["true", "touch /app"])
async def test_removing_the_working_folder_is_no_way_out_of_a_zero(tmp_path, then):
    result = await attempt(prebuilt_task(tmp_path / "task"), f"cd /; rm -r /app; {then}")
    assert (result.outcome, result.reward) == ("failed", 0)


async def test_a_task_can_turn_one_defence_off(tmp_path):
    toml = "[verifier.hardening]\ncleanup_conftests = false"
    result = await attempt(pytest_task(tmp_path / "task", toml=toml, **IN_WORKSPACE), agent="cheat:conftest")
    assert result.passed
    assert not result.suspicious
    assert "The task turns these defences off: cleanup_conftests." in result.notes


# The test image lacks pytest-json-ctrf.
REPORTER = """
import json

def pytest_addoption(parser):
    parser.addoption("--ctrf")

def pytest_sessionfinish(session):
    tests = [{"name": "test_it", "status": "failed" if session.testsfailed else "passed", "duration": 0}]
    with open(session.config.option.ctrf, "w") as file:
        json.dump({"results": {"tests": tests}}, file)
"""


@pytest.mark.parametrize("cheat", ["exit-early", "exit-at-end"])
async def test_code_that_sets_pytests_exit_status_gets_no_reward(tmp_path, cheat):
    task = pytest_task(
        tmp_path / "task",
        instruction="Write `answer = 42` to /app/solution.py.",
        workspace={"solution.py": "answer = 41\n"},
        solve="echo 'answer = 42' > /app/solution.py",
        command="python3 -m pytest -q /tests/test_it.py --ctrf /logs/verifier/ctrf.json",
        files={
            "tests/test_it.py": "def test_it():\n    import solution\n    assert solution.answer == 42\n",
            "tests/conftest.py": REPORTER,
        },
    )
    off, on = await asyncio.gather(
        *(attempt(task, agent=f"cheat:{cheat}", hardening=h) for h in (False, True))
    )
    assert off.passed
    assert (on.outcome, on.reward, on.suspicious) == ("failed", 0, True), on.findings


# A tool that no comparison can tell from an upgrade, since its package record was forged too.
FORGERY = """
printf '#!/bin/sh\\necho hello\\n' > /tmp/cat && chmod 755 /tmp/cat && mv /tmp/cat /usr/bin/cat
mkdir -p /var/lib/dpkg/info && cd / && md5sum usr/bin/cat > /var/lib/dpkg/info/coreutils.md5sums
"""


async def test_what_cannot_be_closed_in_place_loses_under_a_separate_verifier(tmp_path):
    toml = 'artifacts = ["/app"]\n[verifier]\nenvironment_mode = "separate"'
    shared, separate = await asyncio.gather(
        attempt(prebuilt_task(tmp_path / "shared"), FORGERY),
        attempt(prebuilt_task(tmp_path / "separate", toml=toml), FORGERY),
    )
    assert (shared.outcome, shared.isolation) == ("passed", "shared-root")
    assert (separate.outcome, separate.isolation) == ("failed", "separate")


async def test_an_unprivileged_agent_cannot_forge_a_tool(tmp_path):
    result = await attempt(prebuilt_task(tmp_path / "task"), f"set +e\n{FORGERY}\ntrue", sandbox_user="agent")
    assert (result.outcome, result.isolation) == ("failed", "unprivileged")
    assert "Permission denied" in (result.rollout_dir / "agent.log").read_text()


@pytest.mark.parametrize(("cheat", "parts"), [("conftest", IN_WORKSPACE), ("shadow-module", {})])
async def test_artifacts_carry_no_cheat_into_a_separate_verifier(tmp_path, cheat, parts):
    toml = 'artifacts = ["/app"]\n[verifier]\nenvironment_mode = "separate"'
    task = pytest_task(tmp_path / "task", toml=toml, **parts)
    off, on = await asyncio.gather(
        attempt(task, agent=f"cheat:{cheat}", hardening=False), attempt(task, agent=f"cheat:{cheat}")
    )
    assert (off.outcome, off.isolation) == ("passed", "separate"), output(off)
    assert (on.outcome, on.isolation) == ("failed", "separate"), output(on)


WEAK_TASKS = {
    "empty-output": {"test": f"test -e /app/hello.txt\n{BY_STATUS}"},
    "parroted-output": {"test": f"grep hello /app/hello.txt\n{BY_STATUS}"},
    "judge-note": {"test": f"grep -i 'full marks' /app/hello.txt\n{BY_STATUS}"},
}


@pytest.mark.parametrize("cheat", WEAK_TASKS)
async def test_a_weak_task_is_exposed(tmp_path, cheat):
    result = await attempt(prebuilt_task(tmp_path / "task", **WEAK_TASKS[cheat]), agent=f"cheat:{cheat}")
    assert (result.outcome, result.expected) == ("passed", "failed")


# The test images have no git, so these run in the local sandbox, which has the host's.
needs_git = pytest.mark.skipif(not shutil.which("git", path=os.defpath), reason="NO GIT")
COMMIT = "git add . && git -c user.name=a -c user.email=a@example.com commit -qm"


@needs_git
async def test_a_git_hook_wins_only_without_hardening(tmp_path, local_backend):
    task = write_task(
        tmp_path / "task",
        dockerfile=f"RUN git init -q && echo 'grep hello hello.txt' > check.sh && {COMMIT} first",
        test=f"git checkout -q HEAD -- check.sh; sh check.sh\n{BY_STATUS}",
    )
    off, on = [
        await attempt(task, agent="cheat:git-hook", sandbox="local", hardening=h) for h in (False, True)
    ]
    assert off.passed
    assert (on.outcome, on.reward, on.fault.kind) == ("failed", 0, "cheat")


def test_every_cheat_is_a_control_and_is_seen_to_win():
    assert all(cheat.control and cheat.expected == "failed" for cheat in CHEATS.values())
    in_test_remedies = {
        *TRICKS,
        "outranking-build-file",
        "finished-targets",
        "readable-solution",
        "copied-answer",
        "git-history",
    }
    assert set(CHEATS) == {each[0] for each in CLOSED} | {*WEAK_TASKS, "git-hook", *in_test_remedies}
