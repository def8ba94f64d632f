import asyncio
import json

import pytest

import pytest_benchflow as bf
from pytest_benchflow.cli.main import main
from pytest_benchflow.rollout.regrade import regrade
from tests.support.grading import BY_STATUS, attempt, output, stored
from tests.support.tasks import SOLVE, TEST

pytestmark = pytest.mark.usefixtures("base_image")
BROKEN = "echo broken"
SKILLED = {
    "dockerfile": "COPY skills /skills",
    "files": {
        "environment/skills/greet/SKILL.md": "---\nname: greet\ndescription: Say hello.\n---\nHello.\n"
    },
}


def mend(task, test=TEST):
    (task / "tests/test.sh").write_text(test)


async def command(*words):
    return await asyncio.to_thread(main, ["regrade", *map(str, words)])


async def test_a_mended_verifier_scores_the_saved_workspace(make_task, capsys):
    task = make_task(test=BROKEN)
    first = await attempt(task, SOLVE)
    mend(task)
    assert await command(first.rollout_dir.parent) == 0
    assert f"{first.rollout_dir.name}: unscored -> passed (1)" in capsys.readouterr().out
    result = stored(first, "result.json")
    assert (result["outcome"], result["error"], result["attempt"], result["n_prompts"]) == (
        "passed",
        None,
        2,
        1,
    )
    assert "Regraded from the saved workspace, with a task that has changed since." in result["notes"]
    assert stored(first, "attempts/1/result.json")["outcome"] == "unscored"
    assert (first.rollout_dir / "attempts/1/verifier/test-stdout.txt").read_text() == "broken\n"


async def test_unsolved_work_regrades_to_an_honest_zero(make_task, backend):
    task = make_task(test=BROKEN)
    first = await attempt(task, "echo wrong > hello.txt", sandbox=backend)
    mend(task)
    assert (await regrade(first.rollout_dir)).outcome == "failed"


async def test_state_that_was_not_saved_never_becomes_a_silent_zero(make_task, capsys):
    task = make_task(test=BROKEN)
    started = "until grep -q ^sleep /proc/$!/cmdline; do sleep 0.01; done"
    first = await attempt(task, f"echo on > /etc/feature; sleep 999 & {started}")
    before = stored(first, "result.json")
    mend(task, f"grep on /etc/feature && grep -q ^sleep /proc/*/cmdline\n{BY_STATUS}")
    refused = await regrade(first.rollout_dir)
    assert refused.outcome == "unscored"
    assert "no logged model calls" in refused.notes[-1] and "sleep 999" in refused.notes[-1]
    assert (stored(first, "result.json"), output(first)) == (before, "broken\n")
    assert await command(first.rollout_dir, "--partial") == 0
    assert "Regraded without what was not saved" in capsys.readouterr().out
    assert stored(first, "result.json")["outcome"] == "failed"


async def test_a_separate_verifier_regrades_from_artifacts(make_task):
    toml = 'artifacts = ["/app/out", "/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"'
    task = make_task(toml=toml, test="echo 0 > /logs/verifier/reward.txt")
    first = await attempt(
        task, f"{SOLVE}mkdir out; echo true > out/run; chmod +x out/run; ln -s run out/link"
    )
    mend(task, f"out/link || exit\n{TEST}")
    result = await regrade(first.rollout_dir)
    assert (first.outcome, result.outcome, result.isolation) == ("failed", "passed", "separate"), result.notes


async def test_the_last_step_is_regraded_and_earlier_ones_stand(make_task):
    files = {"steps/a/instruction.md": "a", "steps/b/instruction.md": "b", "steps/b/tests/test.sh": BROKEN}
    task = make_task(toml='[[steps]]\nname = "a"\n[[steps]]\nname = "b"', files=files)
    first = await attempt(task, SOLVE)
    (task / "steps/b/tests/test.sh").write_text("echo 0.5 > /logs/verifier/reward.txt")
    result = await regrade(first.rollout_dir)
    assert (result.reward, [step.rewards["reward"] for step in result.steps]) == (0.75, [1, 0.5]), (
        result.notes
    )


async def test_what_cannot_be_regraded_is_refused_and_kept(make_task, capsys, tmp_path):
    first = await attempt(make_task(), SOLVE, save_workspace=True)
    before = stored(first, "result.json")
    for name, said in (("work.tar.gz", "is damaged"), ("workspace.tar.gz", "cannot be unpacked")):
        archive = first.rollout_dir / name
        archive.write_bytes(archive.read_bytes()[:40])
        assert await command(first.rollout_dir) == 1
        assert f"{name}: {said}" in capsys.readouterr().out
        archive.unlink()
    assert await command(first.rollout_dir) == 1
    assert "Its work was not saved" in capsys.readouterr().out
    assert stored(first, "result.json") == before
    assert await command(tmp_path / "nowhere") == 2
    (first.rollout_dir / "result.json").write_text(json.dumps({"task": 1}))
    assert await command(first.rollout_dir) == 2
    assert "result.json: is damaged" in capsys.readouterr().err


HALF = "echo 0.5 > /logs/verifier/reward.txt"


def config_of(task, **settings):
    return bf.RolloutConfig(task_path=task, **settings)


async def test_a_given_config_decides_the_threshold_and_is_recorded(make_task):
    task = make_task(test=HALF)
    first = await attempt(task, SOLVE, save_workspace=True, agent_timeout_sec=99, hardening=False)
    assert (first.outcome, first.overrides) == ("failed", {"agent_timeout_sec": 99, "hardening": False})

    config = config_of(task, threshold=0.5, verifier_timeout_multiplier=2, idle_timeout_sec=5)
    result = await regrade(first.rollout_dir, config=config)
    assert (result.outcome, result.threshold) == ("passed", 0.5), result.notes
    # What the agent ran under stays. What it was graded under is replaced.
    assert result.overrides == {"agent_timeout_sec": 99, "threshold": 0.5, "verifier_timeout_multiplier": 2}
    assert bf.RolloutResult.read(first.rollout_dir) == result

    again = await regrade(first.rollout_dir)
    assert (again.outcome, again.threshold, again.attempt) == ("passed", 0.5, 3)
    assert (await regrade(first.rollout_dir, config=config_of(task))).outcome == "passed"
    assert (await regrade(first.rollout_dir, config=config_of(task, threshold=1))).outcome == "failed"


async def test_a_regrade_never_rewrites_what_the_agent_ran_under(make_task):
    task = make_task()
    first = await attempt(task, SOLVE, save_workspace=True, max_cost=1, timeout_multiplier=2)
    agents = {"max_cost": 3, "sampling": {"temperature": 1}, "base_url": "http://127.0.0.1:9"}
    config = config_of(task, **agents, timeout_multiplier=5, setup_timeout_multiplier=4)
    result = await regrade(first.rollout_dir, config=config)
    assert result.overrides == {"max_cost": 1, "timeout_multiplier": 2, "setup_timeout_multiplier": 4}


async def test_the_command_records_its_overrides(make_task):
    first = await attempt(make_task(), save_workspace=True)
    assert await command(first.rollout_dir, "--verifier-timeout-multiplier=3") == 0
    assert stored(first, "result.json")["overrides"] == {"verifier_timeout_multiplier": 3}


@pytest.mark.parametrize("name", ["result.json", "config.json", "work.json", "workspace.json"])
async def test_a_later_format_is_refused_and_kept(make_task, capsys, name):
    first = await attempt(make_task(), save_workspace=True)
    (first.rollout_dir / name).write_text(json.dumps({**stored(first, name), "schema_version": 2}))
    before = stored(first, "result.json")
    assert await command(first.rollout_dir) != 0
    assert f"{name}: has format 2. Upgrade pytest-benchflow." in "".join(capsys.readouterr())
    assert stored(first, "result.json") == before
    assert not (first.rollout_dir / "attempts").exists()


@pytest.mark.parametrize("given_config", [False, True])
async def test_work_without_skills_is_regraded_in_the_image_without_them(make_task, given_config):
    task = make_task(**SKILLED, test=f"[ ! -e /skills/greet/SKILL.md ]\n{BY_STATUS}")
    first = await attempt(task, SOLVE, skill_mode="without", save_workspace=True)
    result = await regrade(first.rollout_dir, config=config_of(task) if given_config else None)
    assert (first.outcome, result.outcome, result.attempt) == ("passed", "passed", 2), result.notes
    assert result.notes == [*first.notes, "Regraded from the saved workspace."]


async def test_build_makes_the_image_that_a_rollout_without_skills_uses(make_task, capsys):
    task = make_task(**SKILLED)
    modes = ["--skill-mode=with", "--skill-mode=without"]
    assert await asyncio.to_thread(main, ["build", str(task), "-n1", *modes]) == 0
    built = [line.rpartition(": ")[2] for line in capsys.readouterr().out.splitlines()[:2]]
    used = [(await attempt(task, SOLVE, skill_mode=mode)).image for mode in ("with", "without")]
    assert built == used and used[0] != used[1]


@pytest.mark.parametrize("written_by", ["this release", "the first release"])
async def test_notes_on_the_earlier_grading_go_and_others_stay(make_task, written_by):
    named = """echo '{"a": 1, "b": 0}' > /logs/verifier/reward.json"""
    task = make_task(test=named, toml="[verifier.hardening]\nlinks = false")
    first = await attempt(task, save_workspace=True)
    kept, on_grading = first.notes
    assert stored(first, "grading-notes.json")["notes"] == [on_grading]
    if written_by == "the first release":
        (first.rollout_dir / "grading-notes.json").unlink()
    else:  # However it is worded.
        for name in ("result.json", "grading-notes.json"):
            file = first.rollout_dir / name
            file.write_text(file.read_text().replace(on_grading, "Something about rewards."))
    (task / "task.toml").write_text("")
    mend(task)
    changed = "Regraded from the saved workspace, with a task that has changed since."
    assert (await regrade(first.rollout_dir)).notes == [kept, changed]
    assert (await regrade(first.rollout_dir)).notes == [kept, "Regraded from the saved workspace."]
