"""What an author uses between edits: `shell -c`, `--pdb`, and the hint about a task's roles."""

import os
import pty
import select
import shutil
import subprocess
import sys

from pytest_benchflow.sandbox.local.leftovers import list_leftovers
from tests.support.folders import md_task
from tests.support.suite import PATIENCE_SEC

ROLES = "agents:\n  roles:\n    coder: {agent: claude}\n"


def test_a_shell_command_has_our_streams_and_gives_its_exit_code(backend, make_task):
    command = "cat; bash /solution/solve.sh; bash /tests/test.sh; cat /logs/verifier/reward.txt >&2; exit 7"
    data = bytes(range(256)) * 8192
    shell = [sys.executable, "-m", "pytest_benchflow", "shell", make_task(), "--sandbox", backend]
    done = subprocess.run([*shell, "-c", command], input=data, capture_output=True, timeout=PATIENCE_SEC)
    assert done.returncode == 7, done.stderr
    assert done.stdout == data
    assert done.stderr.endswith(b"1\n")


def test_a_task_with_roles_says_how_to_run_them_unless_an_agent_was_named(suite):
    shutil.rmtree(md_task(suite.path / "pair", ROLES) / "solution")
    hint = "pinned by pair did not run, as no agent was named. Run them with --agent roles."
    result = suite.run("-q")
    result.assert_outcomes(skipped=1)
    assert hint in result.stdout.str()
    assert hint not in suite.run("--agent", "oracle").stdout.str()


def until_prompt(terminal):
    shown = b""
    while not shown.endswith(b"(Pdb) "):
        assert select.select([terminal], [], [], PATIENCE_SEC)[0], shown
        shown += os.read(terminal, 65536)
    return shown.decode()


def test_pdb_gives_the_result_and_the_live_sandbox_and_then_removes_it(suite, local_backend):
    suite.sandbox = "local"
    separate = 'artifacts = ["/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"\n'
    suite.task("a", toml="broken")
    suite.task("b", solve="echo bye > hello.txt", toml=separate)
    suite.task("c", solve="echo hallo > hello.txt")
    terminal, far_end = pty.openpty()
    command = [sys.executable, "-m", "pytest", *suite.arguments(["--pdb", "--color=no"])]
    with subprocess.Popen(command, stdin=far_end, stdout=far_end, stderr=far_end) as process:

        def ask(line):
            os.write(terminal, f"{line}\n".encode())
            return until_prompt(terminal)

        try:
            assert "`sandbox` is None" in until_prompt(terminal)
            assert "'errored'" in ask("result.outcome")
            assert "The verifier had one of its own" in ask("continue")
            assert "bye" in ask("sandbox.read_text('hello.txt')")
            first_job = ask("p sandbox.spec.job_id").split("'")[-2]
            assert "`sandbox` is its live sandbox" in ask("continue")
            assert len(list_leftovers(first_job)) == 1
            assert "hallo" in ask("print(sandbox.bash('ls /tests/test.sh && cat hello.txt').stdout)")
            assert ask("where").count(".py(") == 1
            os.write(terminal, b"quit\n")
            while process.poll() is None:
                if select.select([terminal], [], [], 0.1)[0]:
                    os.read(terminal, 65536)
        finally:
            process.kill()
            os.close(terminal)
            os.close(far_end)
    assert not list_leftovers(first_job)
