"""Who runs what changes no score: `--bench-sandbox-user`, the owners of artifacts, and a strict umask."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pytest_benchflow as bf
from pytest_benchflow.rollout.setup import wait_for_clock
from tests.support.grading import attempt, output, prebuilt_task, stored
from tests.support.images import BASE_IMAGE
from tests.support.tasks import write_task

pytestmark = pytest.mark.usefixtures("base_image")

PASS = "echo 1 > /logs/verifier/reward.txt\n"
STRICT = "exec 2>&1; set -e\n"


def add_user(name, uid):
    return f"RUN echo {name}:x:{uid}:{uid}::/tmp:/bin/sh >> /etc/passwd; echo {name}:x:{uid}: >> /etc/group\n"


@pytest.fixture(scope="module")
def git_files():
    """This machine's git and its libraries, by their paths in an image."""
    git = shutil.which("git")
    if sys.platform != "linux" or os.path.realpath(git or "/") not in ("/usr/bin/git", "/usr/local/bin/git"):
        pytest.skip("The tiny image takes its git from a Linux host's /usr.")
    listing = subprocess.run(["ldd", git], capture_output=True, text=True).stdout
    libraries = {f"usr/lib/{name}": path for name, path in re.findall(r"\t(\S+) => (/\S+)", listing)}
    return {
        name: Path(path).read_bytes() for name, path in {os.path.realpath(git)[1:]: git, **libraries}.items()
    }


def with_git(git_files, folder="environment"):
    return {f"{folder}/git/{name}": content for name, content in git_files.items()}


GIT = "COPY git/ /\nRUN chmod 755 $(find /usr -name git -type f)\n"
REPOSITORY = (
    "RUN git config --global user.name root && git config --global user.email root@example.com"
    " && git init -q . && echo old > f && git add f && git commit -qm first\n"
)


async def test_git_works_for_both_in_a_workspace_under_root(tmp_path, git_files):
    dockerfile = (
        f"FROM {BASE_IMAGE}\n{GIT}WORKDIR /root/work\n{REPOSITORY}"
        "RUN git init -q 'ne\"st ed' && cp /usr/bin/id suid && chmod 4755 suid\n"
    )
    test = (
        f"{STRICT}git log -1 --format='%an %s'; env -i $(type -p git) -C ne*ed status -s\n"
        "git -C made status -s\n"
        f"GIT_CONFIG_NOSYSTEM=1 git checkout -q HEAD~ -- f; cat f; stat -c '%a %u' suid\n{PASS}"
        "grep -c 'directory = \"/root/work/ne' /etc/gitconfig"
    )
    task = write_task(tmp_path / "task", dockerfile=dockerfile, test=test, files=with_git(git_files))
    script = "[ $(id -un) = agent ]; cd /root/work; echo new > f; git commit -qam second; git init -q made"
    result = await attempt(task, script, sandbox_user="agent")
    assert (result.outcome, output(result)) == ("passed", "root second\nold\n4755 0\n1\n")
    assert not [each for each in result.findings if not each.subject.startswith("/root/work/")]


async def test_a_verifier_that_is_not_root_can_still_change_the_workspace(make_task):
    dockerfile = f"{add_user('dev', 1000)}RUN chown dev /app\nUSER dev\n"
    task = make_task(dockerfile=dockerfile, test=f"{STRICT}echo more >> sub/private; cat sub/private\n{PASS}")
    result = await attempt(task, "umask 077; mkdir sub; echo work > sub/private", sandbox_user="agent")
    assert (result.outcome, output(result)) == ("passed", "work\nmore\n")
    assert any("agent has the ids of dev" in note for note in result.notes)


async def test_what_hooks_scripts_and_verifiers_leave_in_the_workspace_is_the_users_too(tmp_path):
    files = {f"steps/{name}/instruction.md": "Work." for name in ("one", "two")}
    files["steps/one/workdir/setup.sh"] = "touch /etc/needs-root set-up"
    steps = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    task = prebuilt_task(tmp_path / "task", toml=steps, files=files, test=f"touch graded\n{PASS}")

    async def hook(sandbox):
        await sandbox.write_file("hooked", "")

    script = "for file in hooked set-up graded; do echo x >> $file; done; rm graded"
    result = await attempt(task, script, sandbox_user="agent", pre_agent_hooks=[hook])
    assert [step.rewards for step in result.steps] == [{"reward": 1}] * 2


async def test_the_clock_has_passed_the_last_write_of_set_up(tmp_path):
    task = bf.load_task(prebuilt_task(tmp_path / "task"))
    passed = []

    async def hook(sandbox):
        for _ in range(20):
            await sandbox.write_file("/etc/last", "")
            await wait_for_clock(SimpleNamespace(task=task, config=config), sandbox, task.resolved_steps[0])
            passed.append(not await sandbox.scan(["/etc/last"], since_ns=await sandbox.clock_ns()))
        await sandbox.write_file("/etc/last", "")

    config = bf.RolloutConfig(
        task_path=task.path, jobs_dir=tmp_path, pre_agent_hooks=[hook], save_workspace=True
    )
    assert stored(await bf.run(config), "workspace.json")["missing"] == []
    assert passed == [True] * 20


def separate_task(folder, verifier_dockerfile, test, dockerfile, toml=""):
    files = {"tests/Dockerfile": f"FROM {BASE_IMAGE}\nCOPY test.sh /tests/\n{verifier_dockerfile}"}
    toml = f'artifacts = ["/app/a/b/key", "/app/out"]\n{toml}\n[verifier]\nenvironment_mode = "separate"\n'
    return write_task(folder, toml=toml, files=files, test=f"{STRICT}{test}\n{PASS}", dockerfile=dockerfile)


PRIVATE_WORK = "umask 077; mkdir -p a/b out/sub; echo k > a/b/key; echo f > out/sub/f; chmod 750 out/sub/f"
LOOK = "cd /app; cat a/b/key out/sub/f; stat -c '%U:%G %a' a/b a/b/key out out/sub/f"


@pytest.mark.parametrize(
    ("verifier", "owner"),
    [
        (f"{add_user('other', 1000)}{add_user('dev', 2000)}USER dev", "dev"),
        (f"{add_user('checker', 3000)}USER checker", "checker"),
    ],
    ids=["other-ids", "other-user"],
)
async def test_artifacts_keep_owner_and_mode_also_in_a_regrade(tmp_path, verifier, owner):
    dockerfile = f"{add_user('dev', 1000)}RUN chown dev /app\nUSER dev\n"
    task = separate_task(tmp_path / "task", verifier, LOOK, dockerfile)
    expected = "k\nf\n" + "".join(f"{owner}:{owner} {mode}\n" for mode in (755, 600, 700, 750))
    result = await attempt(task, f"{PRIVATE_WORK}; touch out/$'\\xff\\n*'")
    assert (result.outcome, output(result)) == ("passed", expected)
    again = await bf.regrade(result.rollout_dir)
    assert (again.outcome, again.attempt, output(again)) == ("passed", 2, expected)


@pytest.mark.parametrize("user", ["agent", "nobody"])
async def test_a_separate_verifier_gets_the_sandbox_users_files_as_roots(tmp_path, user):
    task = separate_task(tmp_path / "task", "", LOOK, "")
    result = await attempt(task, PRIVATE_WORK, sandbox_user=user)
    assert output(result) == "k\nf\n" + "".join(f"root:root {mode}\n" for mode in (755, 600, 700, 750))


def close_to_others(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(path.stat().st_mode & 0o700)
    return folder


@pytest.mark.parametrize("separate", [False, True])
async def test_a_private_checkout_works_for_users_other_than_root(tmp_path, separate):
    files = {
        "environment/data/given": "given\n",
        "solution/parts/answer": "answer\n",
        "tests/parts/expected": "given\nstep\nanswer\n",
        "steps/one/instruction.md": "Work.",
        "steps/one/workdir/sub/step": "step\n",
    }
    toml = 'artifacts = ["/app/out"]\n[agent]\nuser = "4321"\n[[steps]]\nname = "one"\n'
    if separate:
        files["tests/Dockerfile"] = f"FROM {BASE_IMAGE}\nCOPY . /tests\nUSER nobody\n"
        toml += '[verifier]\nenvironment_mode = "separate"\n'
    task = write_task(
        tmp_path / "task",
        toml=toml,
        dockerfile="COPY data /data\nRUN chmod 777 /app\nUSER nobody\n",
        solve="cp /solution/parts/answer .; cat /data/given sub/step answer > out",
        test=f"{STRICT}cmp /tests/parts/expected /app/out; [ ! -e sub ] || cat sub/step answer\n{PASS}",
        files=files,
    )
    result = await attempt(close_to_others(task))
    assert result.outcome == "passed", result.error
