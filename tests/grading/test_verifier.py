"""Running test.sh, and saving what it and the agent left."""

import asyncio
import json
import tarfile

import pytest

from pytest_benchflow.core.config import RetryConfig, RolloutConfig
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.rollout.run import run
from pytest_benchflow.rollout.runtime import TaskRuntime
from tests.support.grading import BY_STATUS, attempt, kinds, output, prebuilt_task, stored
from tests.support.images import BASE_IMAGE, docker
from tests.support.rollouts import Lab
from tests.support.tasks import SOLVE, TEST

SECRET = "hunter2-hunter2-hunter2"
ONE_RETRY = RetryConfig(max_retries=1, min_wait_sec=0)


@pytest.fixture
def roll(make_task, backend):
    async def roll(script=None, *, settings=None, **parts):
        return await attempt(make_task(**parts), script, sandbox=backend, **(settings or {}))

    return roll


async def test_scripts_as_windows_saves_them_and_the_exit_code_is_only_recorded(roll):
    report = {"results": {"tests": [{"name": "hello", "status": "passed"}]}}
    test = ". /tests/lib.sh\n[[ $PWD = /app ]] && check\n"
    test += f"echo '{json.dumps(report)}' >/logs/verifier/ctrf.json\n"
    files = {
        "tests/test.sh": f"\ufeff{test}echo out; echo err >&2; exit 3\n".replace("\n", "\r\n"),
        "tests/lib.sh": f"check() {{\n{TEST}}}\n".replace("\n", "\r\n"),
    }
    result = await roll(files=files)
    assert (result.outcome, result.verifier_exit_code, result.findings) == ("passed", 3, []), output(result)
    assert [(check.name, check.status) for check in result.checks] == [("hello", "passed")]
    assert sorted(output(result).split()) == ["err", "out"]
    assert not (result.rollout_dir / "workspace.tar.gz").exists()


BAD_VERIFIERS = {
    "silent": ("missing-tool", "no-reward", "exited with code 127"),
    "huge": ("truncate -s 1G /logs/verifier/reward.txt", "bad-reward", "over the limit"),
    "link": ("echo 1 > /tmp/one; ln -s /tmp/one /logs/verifier/reward.txt", "bad-reward", "is a link"),
    "pipe": ("mkfifo /logs/verifier/reward.json", "bad-reward", "is a link, a folder or a device"),
    "late": (
        "echo 1 > /logs/verifier/reward.txt; echo hanging; sleep 999",
        "verifier-timeout",
        "no reward counts",
    ),
}


@pytest.mark.parametrize("case", BAD_VERIFIERS)
async def test_no_usable_reward_is_unscored_and_saves_the_workspace(make_task, base_image, case):
    test, kind, message = BAD_VERIFIERS[case]
    limit_sec = 2 if case == "late" else 60
    task = make_task(test=f"rm /app/hello.txt\n{test}", toml=f"[verifier]\ntimeout_sec = {limit_sec}")
    result = await attempt(task)
    assert (result.outcome, result.reward, result.fault.kind) == ("unscored", None, kind)
    assert message in result.error
    assert {"silent": "missing-tool", "late": "hanging"}.get(case, "") in output(result)
    with tarfile.open(result.rollout_dir / "workspace.tar.gz") as tar:
        assert [tar.extractfile(each).read() for each in tar if each.isreg()] == [b"hello\n"]
    assert stored(result, "workspace.json")["missing"] == []


async def test_a_task_without_tests_is_refused_before_the_agent(make_task, tmp_path):
    result = await run(
        RolloutConfig(task_path=make_task(test=None), jobs_dir=tmp_path / "jobs", sandbox="local")
    )
    assert (result.outcome, result.n_prompts) == ("errored", 0)


async def test_a_retry_redoes_the_grading_alone_and_keeps_each_output(roll):
    flaky = f"[ -e /tried ] || {{ touch /tried; rm hello.txt; echo first; exit; }}\necho second\n{TEST}"
    result = await roll(test=flaky, settings={"retry": ONE_RETRY})
    assert (result.outcome, result.attempt, result.n_prompts, output(result)) == ("passed", 1, 1, "second\n")
    assert (result.rollout_dir / "verifier-attempts/1/test-stdout.txt").read_text() == "first\n"


async def test_a_lost_sandbox_is_a_fault_of_ours_and_not_a_zero(make_task, backend, tmp_path):
    async with TaskRuntime(make_task(), sandbox=backend, jobs_dir=tmp_path / "jobs") as runtime:
        await runtime.bash(SOLVE)
        await runtime.sandbox.raw.stop()
        result = await runtime.verify()
    assert (result.outcome, result.fault.kind, result.fault.retryable) == (
        "unscored",
        "verifier-sandbox",
        True,
    )
    assert "did not answer" not in result.error


def failing_once(method, when):
    """A hook after which the sandbox's first such call meets a dead channel."""
    faults = [SandboxError("The channel closed.")]

    def hook(sandbox):
        real = getattr(sandbox, method)

        async def call(first, *arguments, **options):
            if when in str(first) and faults:
                raise faults.pop()
            return await real(first, *arguments, **options)

        setattr(sandbox, method, call)

    return hook


@pytest.mark.parametrize(("method", "when"), [("exec_watched", "test.sh"), ("put_records", "/tests")])
async def test_a_step_of_grading_that_never_starts_is_redone_alone(lab, make_task, method, when):
    result = await lab.run(make_task(), pre_agent_hooks=[failing_once(method, when)])
    assert (result.outcome, result.n_prompts, kinds(result)) == ("passed", 1, ["again"]), result.notes


async def test_a_verifier_that_lacks_a_tool_and_writes_0_shows_why_and_fails_its_oracle(lab, make_task):
    result = await lab.run(
        make_task(test="no-uv run pytest || { echo 0 > /logs/verifier/reward.txt; exit 127; }")
    )
    assert (result.outcome, result.expected, result.verifier_exit_code) == ("failed", "passed", 127)
    assert "no-uv: command not found" in output(result)


async def test_a_planted_reward_does_not_stand_in_for_nan(lab, make_task):
    plant = lab.script("echo 1 | tee /logs/verifier/reward.txt > /logs/verifier/reward.json")
    result = await lab.run(make_task(test="echo nan > /logs/verifier/reward.txt"), agent=plant)
    assert (result.outcome, result.reward, result.fault.kind) == ("unscored", None, "bad-reward")


async def test_a_broken_report_is_noted_and_changes_no_reward(lab, make_task):
    result = await lab.run(make_task(test=f"echo '{{' > /logs/verifier/ctrf.json\n{TEST}"))
    assert (result.reward, result.checks) == (1, [])
    assert any("ctrf.json" in note for note in result.notes)


async def test_a_declared_penalty_is_a_reward(lab, make_task):
    task = make_task(test="echo -1 > /logs/verifier/reward.txt", toml="[verifier]\nreward_range = [-1, 1]")
    result = await lab.run(task)
    assert (result.outcome, result.reward, result.error) == ("failed", -1, None)


async def test_a_script_can_read_its_own_output(roll):
    result = await roll(
        test=f"echo PASSED; grep -c PASSED /logs/verifier/test-stdout.txt >/dev/null\n{BY_STATUS}"
    )
    assert (result.outcome, output(result)) == ("passed", "PASSED\n")


async def test_all_that_is_saved_is_redacted_and_holds_no_link(roll):
    spill = (
        "echo $API_KEY > {0}/key; (head -c 2097150 /dev/zero; echo $API_KEY) > {0}/big; ln -s /etc {0}/link\n"
    )
    result = await roll(
        "".join(spill.format(folder) for folder in ("/app", "/logs/agent", "/logs/artifacts")),
        test=f"API_KEY=$(cat key)\n{spill.format('/logs/verifier')}echo $API_KEY\n{TEST}",
        settings={"agent_env": {"API_KEY": SECRET}, "save_workspace": True},
    )
    files = list(result.rollout_dir.rglob("*"))
    assert not any(
        file.is_symlink() or (file.is_file() and SECRET.encode() in file.read_bytes()) for file in files
    )
    for folder in ("agent", "verifier", "artifacts/logs/artifacts"):
        assert (result.rollout_dir / folder / "key").read_text() == "[redacted]\n"
        assert (result.rollout_dir / folder / "big").read_bytes().endswith(b"\0[redacted]\n")
    with tarfile.open(result.rollout_dir / "workspace.tar.gz") as tar:
        assert not any(SECRET.encode() in tar.extractfile(each).read() for each in tar if each.isreg())
    assert "secrets" in stored(result, "workspace.json")["missing"][0]


async def test_changes_name_what_was_added_changed_and_removed(make_task, base_image):
    # More files than are read beforehand, so the old text comes from a second sandbox.
    dockerfile = "RUN for n in $(seq 120); do echo old > f$n; done"
    script = "echo new > f1; rm f2; printf 'a\\0' > 'b in'; mkdir d; ln -s f3 l; touch $'bad\\xff'"
    files = stored(await attempt(make_task(dockerfile=dockerfile), script), "changes.json")["files"]
    assert [(each["path"], each["change"], each["kind"], (each["diff"] or "")[-9:]) for each in files] == [
        ("b in", "added", "file", ""),
        ("bad?", "added", "file", ""),
        ("d", "added", "dir", ""),
        ("f1", "changed", "file", "-old\n+new"),
        ("f2", "removed", "file", "0 @@\n-old"),
        ("l", "added", "link", "@@\n+-> f3"),
    ]


ARTIFACTS = """
artifacts = [
    {source = "/app/out", exclude = ["*.tmp"]},
    {source = "answer", destination = "renamed.txt"},
    "/var/collected",
    "/nowhere",
]
[verifier]
environment_mode = "separate"
collect = [{command = "echo dump > /var/collected"}, {command = "exit 4"}]
"""
MAKE_ARTIFACTS = """
mkdir -p out; rm -f out/stale; echo run > out/run; chmod 755 out/run; touch out/x.tmp left-behind
ln -s run out/link; echo 42 > real; ln -s real answer; echo note > /logs/artifacts/note
"""
SHOW_ARTIFACTS = f"""
echo $(ls /app /app/out; cat answer out/link /var/collected /logs/artifacts/note); [ -x out/run ]
{BY_STATUS}"""


async def test_only_artifacts_reach_a_separate_verifier(roll):
    result = await roll(MAKE_ARTIFACTS, toml=ARTIFACTS, test=SHOW_ARTIFACTS)
    assert (result.outcome, result.isolation) == ("passed", "separate"), result.error
    assert output(result) == "/app: answer out /app/out: link run 42 run dump note\n"
    assert (result.rollout_dir / "artifacts/renamed.txt").read_text() == "42\n"
    manifest = stored(result, "artifacts/manifest.json")
    assert [each["status"] for each in manifest["artifacts"]] == ["ok"] * 4 + ["missing"]
    assert [each["exit_code"] for each in manifest["commands"]] == [0, 4]
    assert "The collect command `exit 4` exited with 4." in result.notes


async def test_a_verifiers_own_image_holds_its_tests_under_any_context_root(roll, base_image, tmp_path):
    (root := tmp_path / "root").mkdir()
    files = {"tests/Dockerfile": f"FROM {base_image}\nCOPY test.sh /tests/\n", "tests/not-copied": ""}
    toml = 'artifacts = ["/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"'
    result = await roll(toml=toml, files=files, test=f"ls /tests\n{TEST}", settings={"context_root": root})
    assert (result.outcome, output(result)) == ("passed", "test.sh\n")


async def test_the_verifiers_folder_is_also_reached_as_tests(roll):
    files = {"verifier/test.sh": f"[ -L /tests ] && [ -f /tests/test.sh ]\n{BY_STATUS}"}
    result = await roll("mkdir /tests; sleep 999 &", test=None, files=files)
    assert result.passed, result.error


async def test_sidecars_give_artifacts_and_can_run_the_verifier(make_task, base_image, has_compose):
    compose = f"services:\n  db:\n    image: {base_image}\n    command: [sleep, infinity]\n    init: true\n"
    toml = """
    artifacts = [{source = "/tmp/dump", service = "db"}]
    [verifier]
    service = "db"
    collect = [{command = "echo rows > /tmp/dump", service = "db"}]
    """
    test = f"grep rows /tmp/dump && [ ! -e /app/hello.txt ]\n{BY_STATUS}"
    result = await attempt(
        make_task(toml=toml, test=test, files={"environment/docker-compose.yaml": compose})
    )
    assert (result.outcome, result.isolation) == ("passed", "separate"), result.error
    assert (result.rollout_dir / "artifacts/tmp/dump").read_text() == "rows\n"


LAST_WORDS = "until [ -e /desk/end ]; do sleep 0.05; done; echo last words; exit {}"


@pytest.mark.parametrize(
    ("code", "solves", "toml", "outcome"),
    [
        (9, False, "", "errored"),
        (9, False, '[verifier]\nenvironment_mode = "separate"', "errored"),
        (9, True, "", "passed"),
        (0, False, "", "failed"),
    ],
    ids=["fails", "fails-apart", "passes", "ends-well"],
)
async def test_no_failure_is_scored_without_a_sidecar(make_task, has_compose, code, solves, toml, outcome):
    side = {"image": BASE_IMAGE, "command": ["sh", "-c", LAST_WORDS.format(code)], "volumes": ["desk:/desk"]}
    compose = {"services": {"main": {"volumes": ["desk:/desk"]}, "db": side}, "volumes": {"desk": {}}}

    async def end_it(sandbox):
        await sandbox.write_file("/desk/end", b"")
        await asyncio.to_thread(docker, "wait", sandbox.raw.stack.first("db")["Id"])

    task = make_task(toml=toml, files={"environment/docker-compose.yaml": json.dumps(compose)})
    agent = "oracle" if solves else "nop"
    result = await Lab(task.parent, "docker").run(task, agent=agent, pre_agent_hooks=[end_it])
    assert result.outcome == outcome, result.error
    assert ("exited with code 9.\nlast words" in f"{result.error} {' '.join(result.notes)}") == bool(code)
    if outcome == "errored":
        assert (result.reward, result.fault.kind, result.fault.retryable) == (None, "sidecar", False)


async def test_the_network_changes_before_the_verifier_runs(make_task, base_image):
    def mark_changes(sandbox):
        switch = sandbox.set_network

        async def marking(network):
            await switch(network)
            await sandbox.write_file("/network", network.mode)

        sandbox.set_network = marking

    task = make_task(toml='[verifier]\nnetwork_mode = "no-network"', test=f"cat /network\n{BY_STATUS}")
    result = await attempt(task, "grep public /network", pre_agent_hooks=[mark_changes])
    assert output(result) == "no-network"


async def test_a_step_trusts_its_own_files_and_not_what_was_planted_before(roll):
    files = {
        "steps/one/instruction.md": "one",
        "steps/one/tests/first": "",
        "steps/two/instruction.md": "two",
        "steps/two/workdir/sub/conftest.py": "theirs\n",
    }
    script = 'if [ "$(cat)" = one ]; then echo mine > conftest.py; else [ ! -e /tests ]; fi'
    test = f"echo $(ls /tests); true\n{BY_STATUS}"
    result = await roll(
        script, toml='[[steps]]\nname = "one"\n[[steps]]\nname = "two"', test=test, files=files
    )
    outputs = [
        (result.rollout_dir / f"steps/{n}/verifier/test-stdout.txt").read_text() for n in ("one", "two")
    ]
    assert outputs == ["first test.sh\n", "test.sh\n"]
    assert [each.summary for each in result.experiments] == [
        "Without /app/conftest.py, the work got reward 1."
    ] * 2


async def test_a_link_out_of_the_tests_is_refused_before_the_agent_runs(tmp_path):
    task = prebuilt_task(tmp_path / "task")
    (task / "tests/data").symlink_to("../instruction.md")
    result = await run(RolloutConfig(task_path=task, jobs_dir=tmp_path / "jobs"))
    assert result.outcome == "errored" and "tests/data: is a link out of" in result.error
    assert not (result.rollout_dir / "changes.json").exists()
