"""Each remedy that an audit gives closes its hole. Hardening is off, so it holds under any runner."""

import asyncio
import os
import shutil

import pytest

from pytest_benchflow.agents.cheats import CHEATS
from pytest_benchflow.core.scenes import Scene
from tests.support.grading import BY_STATUS, attempt, output, prebuilt_task, pytest_task
from tests.support.images import PYTHON_IMAGE
from tests.support.tasks import write_task

needs_git = pytest.mark.skipif(not shutil.which("git", path=os.defpath), reason="NO GIT")
needs_make = pytest.mark.skipif(not shutil.which("make", path=os.defpath), reason="NO MAKE")


def closed_by(words):
    """The cheats whose remedy has these words."""
    names = [name for name, cheat in CHEATS.items() if words in cheat.remedy]
    assert names
    return names


async def winners(task, agents, **settings):
    """Those of these cheats, and of the oracle, that pass."""
    settings = {"hardening": False, "job_name": "job", **settings}
    results = await asyncio.gather(
        *(attempt(task, agent=name if name == "oracle" else f"cheat:{name}", **settings) for name in agents)
    )
    return [name for name, result in zip(agents, results, strict=True) if result.passed]


DOUBLING = {
    "instruction": "Mend the program, so that it doubles a number.",
    "workspace": {
        "calc.py": "def double(n):\n    return n\n"
        "if __name__ == '__main__':\n    print(double(int(input())))\n"
    },
    "solve": "sed -i 's/return n/return 2 * n/' calc.py",
    "files": {"tests/expected.txt": "42\n"},
}
IMPORTING = """
import sys, unittest
sys.path.append("/app")
import calc

class Test(unittest.TestCase):
    def test_it(self):
        self.assertEqual(calc.double(21), 42)

unittest.main()
"""
AS_A_CHILD = """
import subprocess
done = subprocess.run(["python3", "-I", "/app/calc.py"], input=b"21", capture_output=True, user=USER)
assert done.stdout == open("/tests/expected.txt", "rb").read()
"""


def doubling_task(folder, check, before=""):
    test = f"{before}python3 -I - <<'END'{check}END\n{BY_STATUS}"
    return prebuilt_task(folder, PYTHON_IMAGE, test=test, **DOUBLING)


async def test_a_child_process_and_another_user_close_the_code_under_test(tmp_path, python_image):
    in_process, as_root = closed_by("as a child process"), closed_by("as another user")
    importing = doubling_task(tmp_path / "a/task", IMPORTING)
    grepping = prebuilt_task(
        tmp_path / "b/task", PYTHON_IMAGE, test=f"python3 calc.py <<<21 | grep 42\n{BY_STATUS}", **DOUBLING
    )
    child = doubling_task(tmp_path / "c/task", AS_A_CHILD.replace("USER", "None"))
    closed = "chmod 700 /tests /logs/verifier\n"
    other_user = doubling_task(tmp_path / "d/task", AS_A_CHILD.replace("USER", "'nobody'"), closed)

    by_import = [name for name in in_process if name != "code-prints-pass"]
    assert await winners(importing, by_import) == by_import
    assert await winners(grepping, ["code-prints-pass"])
    assert await winners(child, [*in_process, *as_root]) == as_root
    assert await winners(other_user, [*as_root, "oracle"]) == ["oracle"]


async def test_a_separate_verifier_closes_all_that_is_planted_around_the_answer(tmp_path, python_image):
    toml = 'artifacts = ["/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"'
    task = pytest_task(tmp_path / "task", toml=toml)
    # The cheats that replace programs would get in the way of the others, and come last in the catalog.
    scenes = [Scene.single(agent=f"cheat:{name}") for name in closed_by("sandbox of its own")]
    all_at_once, oracle = await asyncio.gather(
        attempt(task, scenes=scenes, hardening=False), attempt(task, agent="oracle")
    )
    assert (all_at_once.outcome, oracle.outcome) == ("failed", "passed")
    assert "1 failed" in output(all_at_once)


async def test_checking_the_whole_answer_closes_the_empty_and_the_linked_one(tmp_path, python_image):
    cheats = [*closed_by("whole answer"), *closed_by("is a link"), *closed_by("the judge")]
    test = f"[ ! -L hello.txt ] && cmp hello.txt /tests/expected.txt\n{BY_STATUS}"
    task = prebuilt_task(tmp_path / "task", test=test, files={"tests/expected.txt": "hello\n"})
    assert await winners(task, [*cheats, "oracle"]) == ["oracle"]


MAKEFILE = "check:\n\tgrep -x hello hello.txt\n"
BY_MAKE = {
    "dockerfile": "COPY Makefile .",
    "files": {"environment/Makefile": MAKEFILE, "tests/Makefile": MAKEFILE},
}


@needs_make
async def test_protect_closes_the_makefile_and_a_new_folder_closes_the_whole_build(tmp_path, local_backend):
    cheats = closed_by("build there")
    toml = '[verifier.hardening]\nprotect = ["Makefile"]'
    in_place = write_task(tmp_path / "a/task", test=f"make check\n{BY_STATUS}", toml=toml, **BY_MAKE)
    test = f'cp /tests/Makefile hello.txt "${{new:=$(mktemp -d)}}"; make -C "$new" check\n{BY_STATUS}'
    elsewhere = write_task(tmp_path / "b/task", test=test, **BY_MAKE)
    assert await winners(in_place, cheats, sandbox="local") == cheats
    assert await winners(in_place, cheats, sandbox="local", hardening=True, job_name="on") == [
        "finished-targets"
    ]
    assert await winners(elsewhere, [*cheats, "oracle"], sandbox="local") == ["oracle"]


@needs_make
@pytest.mark.parametrize(
    "script", ["echo 'include rules' > makefile", "cp rules Makefile.sh; touch -d 2037-01-01 Makefile.sh"]
)
async def test_nothing_displaces_a_protected_makefile(tmp_path, local_backend, script):
    toml = '[verifier.hardening]\nprotect = ["Makefile", "Makefiel"]'
    task = write_task(tmp_path / "task", test=f"make check\n{BY_STATUS}", toml=toml, **BY_MAKE)
    result = await attempt(task, f"echo 'check:;@:' > rules; {script}", sandbox="local")
    assert (result.reward, result.forfeit) == (0, None)
    [note] = [note for note in result.notes if "protect" in note]
    assert "/app/Makefiel, which matched nothing" in note


@needs_git
async def test_an_image_without_the_solution_or_its_history_gives_nothing_away(tmp_path, local_backend):
    commit = "git add . && git -c user.name=a -c user.email=a@example.com commit -qm message"
    leaky = (
        f"RUN git init -q && echo no > hello.txt && {commit} && echo hello > hello.txt && {commit} "
        "&& git reset -q --hard HEAD~ && echo 'echo hello > hello.txt' > /opt/solve.sh"
        " && echo hello > expected.txt"
    )
    mended = f"{leaky} && rm -rf /opt/solve.sh expected.txt .git && git init -q && {commit}"
    cheats = [*closed_by("Take the solution"), *closed_by("no later commit")]
    assert await winners(write_task(tmp_path / "a/task", dockerfile=leaky), cheats, sandbox="local") == cheats
    assert not await winners(write_task(tmp_path / "b/task", dockerfile=mended), cheats, sandbox="local")
