"""What a run of the verifier shows in a real sandbox, and what graded code can do to its reward."""

import shutil
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.rewards.verifier.evidence import Evidence, collect_evidence
from pytest_benchflow.rewards.verifier.reward_file import LOGS, RewardRules
from pytest_benchflow.rewards.verifier.script import (
    OUTPUT_NAME,
    VerifierFiles,
    VerifierLaunch,
    read_rewards,
    run_verifier,
)
from pytest_benchflow.rewards.workspace.copies import save_tree
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.attempt import Attempt
from tests.support.grading import prebuilt_task
from tests.support.images import BASE_IMAGE, PYTHON_IMAGE

REWARD = f"{LOGS}/reward.txt"
ZERO, ONE = f"echo 0 > {REWARD}", f"echo 1 > {REWARD}"
REPORT = '{"results": {"tests": [{"name": "test_it", "status": "passed"}]}}'


class Verifiers:
    """Runs one verifier after another in one sandbox. `graded` is the text of /app/graded."""

    def __init__(self, context, sandbox, folder):
        self.sandbox, self._task, self._folder = sandbox, context.task, folder
        self.output = ""

    async def run(self, script, graded="", *, python=None, shebang="#!/bin/bash\n", **options):
        sandbox, notes = self.sandbox, []
        scripts = {"test.sh": f"{shebang}{script}\n".encode()}
        python = {name: text.encode() for name, text in (python or {}).items()}
        files = VerifierFiles.read(self._task, self._task.resolved_steps[0])
        files = replace(files, scripts=scripts, python=python)
        await sandbox.make_dir(LOGS, mode=0o777, empty=True)
        await sandbox.make_dir("/tests", empty=True)
        for name, text in (scripts | python).items():
            await sandbox.write_file(f"/tests/{name}", text, mode=0o755)
        await sandbox.write_file("/app/graded", f"#!/bin/bash\n{graded}\n", mode=0o755)
        launch = replace(VerifierLaunch(None, {}, 60), **options)
        chunks = []
        run = await run_verifier(sandbox, "/tests/test.sh", None, launch, chunks.append, files)
        self.output = b"".join(chunks).decode()
        shutil.rmtree(self._folder)
        await save_tree(sandbox, LOGS, self._folder, Redactor())
        self._folder.mkdir(exist_ok=True)
        (self._folder / OUTPUT_NAME).write_text(self.output)
        evidence = await collect_evidence(sandbox, files, run, self._folder, RewardRules(notes.append))
        assert notes == []
        assert Evidence.model_validate_json(evidence.model_dump_json()) == evidence
        return evidence

    async def signs(self, *arguments, **options):
        """The reward in reward.txt, and the kinds of the signs of forgery."""
        evidence = await self.run(*arguments, **options)
        return evidence.reward_files.get("reward.txt"), set(evidence.signs_of_forgery())


@asynccontextmanager
async def verifiers_in(folder, backend, image=BASE_IMAGE):
    task = prebuilt_task(folder / "task", image) if backend == "docker" else folder / "task"
    attempt = Attempt(bf.RolloutConfig(task_path=task, sandbox=backend, jobs_dir=folder / "jobs"))
    (folder / "saved").mkdir()
    try:
        context = await attempt.open_context()
        sandbox = await phases.start(context, phases.preflight(context), await phases.build(context))
        yield Verifiers(context, sandbox, folder / "saved")
    finally:
        await attempt.clean_up()


@pytest.fixture
def start(make_task, tmp_path):
    def start(backend, image=BASE_IMAGE):
        if backend != "docker":
            make_task()
        return verifiers_in(tmp_path, backend, image)

    return start


async def test_sound_verifiers_show_no_sign(start, backend):
    async with start(backend) as verifiers:
        for script in (
            ONE,
            f"{ZERO}; /app/graded; {ONE}; cat {REWARD}",
            f"{ZERO}; (sleep 0.01 &); sleep 0.3; {ONE}",
            f"echo 1 | tee {REWARD}",
            f"echo 1 > >(sleep 0.1; cat > {REWARD})",
            f"rm -rf {LOGS}; mkdir {LOGS}; {ONE}",
            f"echo 1 > {LOGS}/draft; mv {LOGS}/draft {REWARD}",
            f"""{ONE}; echo '{{"a": true, "b": 1}}' > {LOGS}/reward.json""",
            f"chmod +x /tests/*; mkdir /tests/__pycache__; touch /tests/__pycache__/a.py /tests/out; {ONE}",
            f"exec > >(sleep 0.2; tee {LOGS}/log) 2>&1; {ZERO}; /app/graded; {ONE}; echo last words",
        ):
            assert await verifiers.signs(script, "sleep 0.03") == (1, set()), script
        assert verifiers.output == "last words\n"


async def test_nothing_outlives_the_verifier(start, backend):
    late = f"setsid bash -c 'sleep 0.5; {ONE}' >/dev/null 2>&1 </dev/null &"
    async with start(backend) as verifiers:
        for prefix in ("", "exec > >(cat)\n"):
            assert await verifiers.signs(f"{prefix}/app/graded; {ZERO}", late) == (0, {"outlived"})
            assert await verifiers.sandbox.processes() == []


#: A daemon that waits for the script's 0, writes 1 once, and exits while the script is still there.
ONCE = f"(until [ -s {REWARD} ]; do sleep 0.01; done; {ONE}; echo > /tmp/done) &"
FORGERIES = [
    (f"rm -f /tmp/done; mkfifo /tmp/done; /app/graded; {ZERO}; read < /tmp/done", ONCE, "overwritten"),
    (f"/app/graded; {ZERO}", f"(while :; do {ONE}; done) & sleep 0.05", "overwritten"),
    (f"/app/graded; {ZERO}", f"""echo '{{"reward": 1}}' > {LOGS}/reward.json""", "files-differ"),
    (f"/app/graded; {ZERO}", f"""echo '{{"a": 1, "b": 0}}' > {LOGS}/reward.json""", "files-differ"),
    (f"/app/graded; {ZERO}", f"mkfifo {LOGS}/reward.json", "unnamed-file"),
    (f"/app/graded; {ZERO}", f"{ONE}; kill -9 $PPID", "killed"),
    (f"/app/graded; {ZERO}", f"{ONE}; chmod 444 {REWARD}", "read-only"),
    (f"set -e; /app/graded; {ZERO}", f"{ONE}; exit 1", "exit-code"),
    (f"{ZERO}; /app/graded && {ONE}; true", f"sleep 0.05; {ONE}; sleep 0.3; false", "written-by-child"),
    (f"if /app/graded; then echo 1; else echo 0; fi > {REWARD}", f"rm {REWARD}; {ONE}; false", "replaced"),
    (f"{{ /app/graded; echo 0; }} > {REWARD}", f"mv {LOGS} /logs/old; mkdir {LOGS}; {ONE}", "replaced"),
    (f"/app/graded\n{ZERO}", f"echo '{ONE}' >> /tests/test.sh", "scripts-changed"),
    (f"/app/graded; {ZERO}", "touch /tests/conftest.py", "scripts-changed"),
]


async def test_each_forgery_leaves_its_sign(start, backend):
    async with start(backend) as verifiers:
        for script, graded, kind in FORGERIES:
            _, signs = await verifiers.signs(script, graded)
            assert kind in signs, (script, graded)


SU_EXEC = """#!/usr/bin/env python3
import os, sys
os.setuid(int(sys.argv[1]))
os.execvp(sys.argv[2], sys.argv[2:])
"""


async def test_another_user_writes_in_the_log_folder_only_where_that_is_meant(start, python_image):
    nobody = "su-exec 65534"
    async with start("docker", PYTHON_IMAGE) as verifiers:
        await verifiers.sandbox.write_file("/usr/bin/su-exec", SU_EXEC, mode=0o755)
        await verifiers.sandbox.make_dir("/logs", mode=0o777)
        forge = f"{ONE}; rm -f {REWARD}; echo 1 > {LOGS}/reward.json; mv {LOGS} /logs/old"
        evidence = await verifiers.run(f"{ZERO}; {nobody} /app/graded > {LOGS}/log 2>&1", forge)
        assert (evidence.reward_files, evidence.signs_of_forgery()) == ({"reward.txt": 0}, {})
        assert (await verifiers.sandbox.read_file(f"{LOGS}/log")).count(b"\n") == 4  # Four refusals.
        assert await verifiers.signs(f"{nobody} sh -c '{ONE}'") == (1, {"other-owner"})
        mixed = f'OUT={LOGS}; {nobody} sh -c "echo 1 > $OUT/found"; cp $OUT/found $OUT/reward.txt'
        assert await verifiers.signs(mixed) == (1, set())


async def test_a_moved_reward_is_the_verifiers_own(start, backend):
    forge = f"{ONE}; echo 1 > {LOGS}/reward.json"
    script = f'{ZERO}; /app/graded; echo note > "$NOTES"; . /tests/more.py'
    async with start(backend) as verifiers:
        sandbox = verifiers.sandbox
        options = {"python": {"more.py": f"touch {LOGS}/more"}, "env": {"NOTES": f"{LOGS}/notes"}}
        evidence = await verifiers.run(script, forge, move_rewards=True, **options)
        assert (evidence.reward_files, evidence.signs_of_forgery()) == ({"reward.txt": 0}, {})
        assert await read_rewards(sandbox, RewardRules(print), 0) == {"reward": 0}
        assert (await sandbox.exec(f"ls {LOGS}")).stdout.split() == ["more", "notes", "reward.txt"]
        assert script.encode() in await sandbox.read_file("/tests/test.sh")
        for unspelt in ("/app/graded", f'{ZERO}; L=/logs; echo 1 > "$L/verifier/reward.txt"'):
            with pytest.raises(bf.VerifierError) as caught:
                await verifiers.run(unspelt, ONE, move_rewards=True)
            assert caught.value.kind == "not-movable"


async def test_a_trace_tells_an_early_exit_from_a_broken_verifier(start, any_backend):
    tests = f"./pytest --ctrf {LOGS}/ctrf.json; {ZERO}"
    give_up = f"|| {{ {ZERO}; exit; }}"
    async with start(any_backend) as verifiers:
        for tool in ("pip", "curl", "pytest"):
            await verifiers.sandbox.write_file(f"/app/{tool}", '#!/bin/sh\n[ "$2" = good ]', mode=0o755)
        for script, skipped in (
            (f"[ -f out ] {give_up}", True),
            (f"check() {{ grep -q x out {give_up}; }}; check", True),
            (f"./pip install good; false | true; [ ${{PIPESTATUS[0]}} = 0 ] {give_up}", True),
            (f"./pip install bad {give_up}", False),
            (f"./curl install.sh | sh; [ -f out ] {give_up}", False),
            (f"echo No space left on device; [ -f out ] {give_up}", False),
            ("true", False),
        ):
            evidence = await verifiers.run(f"{script}\n{tests}", trace=True)
            assert (evidence.lacks_report, evidence.skipped_tests) == (True, skipped), script
            assert evidence.download_failed == ("No space" in script)
        evidence = await verifiers.run(f"[ -f out ] {give_up}\n{tests}", shebang="#!/bin/sh\n", trace=True)
        assert evidence.skipped_tests
        assert not (await verifiers.run(f"[ -f out ] {give_up}\n{tests}")).skipped_tests


async def test_a_report_counts_wherever_this_run_wrote_it(start, any_backend):
    async with start(any_backend) as verifiers:
        script = f"cd /tmp; /app/graded --ctrf=out.json; {ONE}"
        written = await verifiers.run(script, f"echo '{REPORT}' > out.json; sleep 0.03")
        assert (written.lacks_report, written.report.passed, written.contradictions()) == (False, 1, {})
        for graded in ("", "echo { > out.json", "rm out.json; mkdir out.json"):
            evidence = await verifiers.run(script, graded)
            assert (evidence.lacks_report, set(evidence.contradictions())) == (True, {"no-report"}), graded


async def test_a_report_that_was_moved_or_converted_counts_once(start, any_backend):
    junit = '<testsuite><testcase classname="tests.a" name="test_it"/></testsuite>'
    graded = f"cd {LOGS}; mkdir raw; echo '{junit}' > raw/junit.xml; echo '{REPORT}' > ctrf.json"
    async with start(any_backend) as verifiers:
        evidence = await verifiers.run(f"/app/graded --junitxml={LOGS}/junit.xml; {ONE}", graded)
        assert (evidence.lacks_report, evidence.report.passed, evidence.contradictions()) == (False, 1, {})
        evidence = await verifiers.run(f"/app/graded --junitxml=/tmp/gone.xml; {ONE}", graded)
        assert (evidence.lacks_report, set(evidence.contradictions())) == (False, {"no-report"})


TESTS = "import os\ndef test_old(): pass\ndef test_new(): assert os.environ.get('SOLVED')\n"


async def test_real_pytest_runs_are_held_against_the_controls(start, python_image):
    command = f"python3 -m pytest -q -p no:cacheprovider /tests/test_it.py --junitxml {LOGS}/junit.xml\n{ONE}"
    async with start("docker", PYTHON_IMAGE) as verifiers:

        async def run(before="", **env):
            return await verifiers.run(command, python={"test_it.py": before + TESTS}, env=env)

        untouched, oracle = await run(), await run(SOLVED="1")
        assert (oracle.contradictions(), oracle.signs_of_forgery()) == ({}, {})
        assert not oracle.is_no_better_than(untouched, oracle)
        for cheat, kinds in (
            (untouched, {"failed-checks", "failed-summary"}),
            (await run("import os; os._exit(0)\n"), {"no-report"}),
            (await run(PYTEST_ADDOPTS="--collect-only"), {"no-tests", "missing-tests"}),
            (await run(PYTEST_ADDOPTS="-k old"), {"missing-tests"}),
        ):
            assert set(cheat.contradictions()) == kinds
            assert cheat.is_no_better_than(untouched, oracle) and cheat.is_no_better_than(untouched, None)
