"""A task's stored solutions: their items, who sees them, their faults, and `pin`."""

import json
import shutil
import subprocess

import pytest

from pytest_benchflow.cli.main import main
from pytest_benchflow.rollout.context_root import without_stored_solutions
from pytest_benchflow.tasks.digest import task_digest
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.solution_check import check_stored_solutions
from tests.support.folders import md_task, write_tree
from tests.support.suite import commit_all
from tests.support.tasks import SOLVE, TEST, write_task

STEPS = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n'
STEP_FILES = {f"steps/{name}/instruction.md": "Do it.\n" for name in ("one", "two")}


def solution(name, reward, script="true\n"):
    return {f"solutions/{name}/reward.txt": reward, f"solutions/{name}/solve.sh": script}


def test_controls_hold_each_solution_to_its_reward_and_a_resumed_job_follows_edits(live):
    task = live.task(
        "a",
        files={
            **solution(
                "other way é", "\ufeff1.0 # Right.\r\n", "\ufeff#!/bin/sh\r\necho hello > hello.txt\r\n"
            ),
            **solution("lucky", "0", SOLVE),
            **solution("typo", "none"),
            **solution("crash", "0", "echo oops; exit 3"),
            "solutions/unmarked/solve.sh": "",
        },
    )
    run = ("--bench-controls", "--junitxml=out.xml", "--bench-job=j", "-k", "not oracle")
    live.run(*run).assert_outcomes(passed=2, failed=1, errors=2, skipped=1)
    cases = live.junit()
    assert cases["a::solution-lucky"].message == "reward 1, where the task says that solution-lucky gets 0"
    assert cases["a::solution-lucky"].properties["expected"] == "failed"
    assert "typo/reward.txt:1: 'none' is not a reward" in cases["a::solution-typo"].text
    assert "exited with code 3" in cases["a::solution-crash"].text
    assert "has no reward.txt" in cases["a::solution-unmarked"].message

    write_tree(task, solution("lucky", "0") | solution("new", "0"))
    live.run(*run[:-1], "nop or lucky or new", "--bench-resume").assert_outcomes(passed=3)
    assert [live.results()[f"a__{name}"]["attempt"] for name in ("nop", "solution-lucky")] == [1, 2]


def test_a_step_without_a_script_gets_the_oracles_and_no_verifier_sees_the_folder(live):
    files = {
        **STEP_FILES,
        "solutions/late/reward.txt": "0.5",
        "solutions/late/steps/two/solve.sh": "rm hello.txt",
    }
    live.task("a", toml=STEPS, test=f"[ -e /solution ] && exit\n{TEST}", files=files)
    live.task("b")
    live.run("--agent", "solution:late").assert_outcomes(passed=1, skipped=1)
    result = live.results()["a__solution-late"]
    assert [step["rewards"]["reward"] for step in result["steps"]] == [1, 0]
    assert (result["control"], result["expected"], result["expected_reward"]) == (True, "failed", 0.5)
    assert "No task has solutions/lat" in live.refusal("--agent", "solution:lat")


def test_only_stored_solutions_are_left_out_of_the_digest_and_of_a_build(tmp_path):
    root = tmp_path / "root"
    task = write_task(root / "a", dockerfile="COPY . /src\n")
    other = write_task(root / "b", files={"solutions/notes.txt": "The task's own."})
    dockerfile, copy = task / "environment/Dockerfile", tmp_path / "copy"
    assert without_stored_solutions(root, dockerfile, copy, root / "jobs") == root
    before = [task_digest(task), task_digest(task, root), task_digest(other)]

    write_tree(task, solution("x", "0"))
    write_tree(other, solution("y", "broken"))
    assert [task_digest(task), task_digest(task, root), task_digest(other)] == before
    assert without_stored_solutions(root, dockerfile, copy, root / "jobs") == copy
    assert [path.name for path in copy.glob("*/solutions/*")] == ["notes.txt"]
    assert task_digest(task, copy) == before[1]

    (other / "solutions/notes.txt").write_text("Changed.")
    assert task_digest(other) != before[2]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        (solution("x", "0,5"), "reward.txt:1: '0,5' is not a reward"),
        (solution("x", "nan"), "'nan' is not a reward"),
        (solution("x", "# Wrong.\n"), "holds no reward"),
        (solution("x", "0\n1\n"), "reward.txt:2: holds more than a reward"),
        (solution("x", "0", "if true"), "bash cannot parse"),
        ({"solutions/x/reward.txt": "0"}, "x/solve.sh: is missing"),
        ({"solutions/x/solve.sh": ""}, "x/reward.txt: is missing"),
        ({**solution("x", "0"), "solutions/x/steps/tow/solve.sh": ""}, "Use one of: one, two"),
        ({"solutions/wrong.sh": ""}, "is never run"),
    ],
)
def test_check_names_what_is_wrong(tmp_path, files, problem):
    task = write_task(tmp_path, toml=STEPS, files=STEP_FILES | files)
    [found] = check_stored_solutions(load_task(task))
    assert problem in str(found)


def test_an_export_takes_them_along_and_links_the_path_that_they_name(tmp_path):
    shutil.rmtree(md_task(tmp_path / "a", files=solution("x", "0", "sh /oracle/helper.sh\n")) / "solution")
    assert main(["export", str(tmp_path / "a"), "-o", str(tmp_path / "b")]) == 0
    assert "ln -s /solution /oracle" in (tmp_path / "b/solutions/x/solve.sh").read_text()
    assert (tmp_path / "b/solutions/x/reward.txt").read_text() == "0"


START = "RUN mkdir -p gone/deep was-folder; touch gone/deep/a was-folder/b was-file run; seq 9 > numbers\n"
#: A verifier that passes anything, and prints the whole workspace.
LISTING = """find . -mindepth 1 -exec stat -c '%a %F %N' {} + | sort; find . -type f -exec md5sum {} + | sort
echo 1 > /logs/verifier/reward.txt
"""
ODD_WORK = r"""rm -r gone was-folder was-file; echo file > was-folder; mkdir -m 700 was-file empty
printf '\0\377' > was-file/binary; printf 'echo a\r\n' > crlf.sh; chmod 750 run; ln -s /etc/passwd link
for name in "it's \$(x)" $'new\nline' $'\377' -n README readme; do echo "$name" > "./$name"; done
echo '*' > .gitignore; echo '*' > .harborignore; echo out > /logs/artifacts/out
"""


def verifier_output(live, rollout):
    [log] = live.path.glob(f"jobs/{rollout}/verifier/test-stdout.txt")
    return log.read_bytes()


def run_agent(live, script, *options):
    live.run("--agent", f"script:{live.write('agent.sh', script)}", "--bench-job=first", *options)
    return str(live.path / "jobs/first/a__agent")


def test_a_pin_does_the_same_work_again_also_from_a_clone(live, capsys):
    live.task("a", dockerfile=START, test=f"cat /logs/artifacts/out; {LISTING}")
    rollout = run_agent(live, f"#!/bin/bash\n{ODD_WORK}")
    assert main(["pin", rollout, "--reward", "0", "--name", "odd"]) == 0
    assert "It gets reward 1, as the rollout did.\nIts item is red until" in capsys.readouterr().out
    assert main(["pin", rollout, "--reward", "0", "--name", "odd"]) == 2
    assert main(["pin", rollout, "--reward", "0", "--name", "../odd"]) == 2

    live.write("tasks/.gitignore", "binary\n")
    commit_all(live.path / "tasks")
    subprocess.run(["git", "clone", "-q", "tasks", "clone"], cwd=live.path, check=True)
    live.run("clone", "--agent", "solution:odd", "--bench-job=again").assert_outcomes(failed=1)
    assert verifier_output(live, "again/*") == verifier_output(live, "first/*")


def test_a_pin_falls_back_on_the_workspace_and_on_diffs_and_says_what_it_lacks(live, capsys, monkeypatch):
    task = live.task(
        "a", dockerfile=START, test="cat numbers new; test -e gone/deep/a; echo $? >/logs/verifier/reward.txt"
    )
    work = r"""printf '0\n1\n2\n3\n4\nx\n6\n7\n8\n9\ny' > numbers; printf '#!/bin/sh\r\n' > new; rm -r gone
    printf '\0' > binary; mkdir .git; echo "$MY_TOKEN host-secret-1" > .git/HEAD; echo x > /etc/outside"""
    rollout = run_agent(live, work, "--bench-save-workspace", "--bench-agent-env=MY_TOKEN=agent-secret-1")
    (live.path / rollout / "changes.tar.gz").unlink()
    monkeypatch.setenv("OTHER_TOKEN", "host-secret-1")
    assert main(["pin", rollout, "--reward=1", "--name=saved", "--include=.git", "--no-run"]) == 1
    said = capsys.readouterr().out
    assert "changes outside the workspace (/etc/outside)" in said
    assert "stands for a secret in /app/.git/HEAD" in said
    [head] = task.glob("solutions/saved/files/app/_git*/HEAD")
    assert head.read_text() == "[redacted] [redacted]\n"
    assert (task / "solutions/saved/files/app/binary").read_bytes() == b"\0"
    assert "\nrm -rf /app/gone\n" in (task / "solutions/saved/solve.sh").read_text()

    (live.path / rollout / "workspace.tar.gz").unlink()
    assert main(["pin", rollout, "--reward=1", "--name=diffs", "--no-run"]) == 1
    assert "The content of /app/binary was not stored" in capsys.readouterr().out
    live.run("--agent", "solution:diffs", "--bench-job=again").assert_outcomes(passed=1)
    assert verifier_output(live, "again/*") == verifier_output(live, "first/*")


def test_a_pin_keeps_steps_apart_and_notices_work_that_it_lost(live, capsys):
    test = f"[ -e /etc/outside ] || rm hello.txt\n{TEST}"
    task = live.task("a", toml=STEPS, test=test, files=STEP_FILES)
    rollout = run_agent(live, f"if [ -e hello.txt ]; then touch second; else {SOLVE} touch /etc/outside; fi")
    moved = shutil.move(task, live.path / "moved")
    assert main(["pin", rollout, "--reward=1"]) == 2
    assert "Give it with --task" in capsys.readouterr().err

    assert main(["pin", rollout, "--reward=1", "--name=x", "--task", str(moved)]) == 1
    said = capsys.readouterr().out
    assert "It gets reward 0, and the rollout got reward 1" in said
    assert "Changes outside /app" in said
    copies = {path.parts[-4]: path.name for path in moved.glob("solutions/x/steps/*/files/app/*")}
    assert copies == {"one": "hello.txt", "two": "second"}
    assert json.loads((live.path / rollout / "result.json").read_text())["task_digest"] == task_digest(moved)
