"""`--bench-reuse` and `--bench-dry-run`, and what resuming, merging and comparing make of changed inputs."""

import asyncio
import json
import shutil

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.identity import InputChange
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.merge import merge_jobs
from pytest_benchflow.jobs.reuse import ReuseMatch, _one_for_trial
from tests.support.suite import commit_all
from tests.support.tasks import TEST, write_task

#: An agent that sends its prompt to the model once, and then solves the task.
AGENT = r"""#!/bin/bash
body='{"model": "m", "messages": [{"role": "user", "content": "'$(cat)'"}]}'
exec 3<>/dev/tcp/127.0.0.1/${BENCHFLOW_MODEL_URL##*:}
printf 'POST /v1/chat/completions HTTP/1.1\r\nhost: proxy\r\nconnection: close\r\n' >&3
printf 'authorization: Bearer %s\r\ncontent-length: %s\r\n\r\n%s' "$OPENAI_API_KEY" ${#body} "$body" >&3
[[ $(cat <&3) == "HTTP/1.1 200"* ]] && echo hello > /app/hello.txt
"""
SKILL = "---\nname: notes\ndescription: How to work.\n---\n"
USER = """
def pytest_bench_configure_rollout(rollout):
    rollout.user = lambda round, instruction, result: None if round else "{}"
"""


@pytest.fixture
def server():
    with bf.ScriptedServer({"default": "Done."}) as server:
        yield server


@pytest.fixture
def agent(live, server):
    """The options that run the agent on the server."""
    live.write("agent.sh", AGENT)
    return [
        "--agent=script:agent.sh",
        "--model=gpt-5",
        f"--bench-base-url={server.url}",
        "--bench-dialect=chat",
    ]


def prompts_sent(server):
    return [each.body["messages"][0]["content"] for each in server.requests]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_item_is_reused_regraded_continued_or_run_as_the_dry_run_says(live, agent, server):
    for name in ("same", "strict", "reworded", "cut", "old-name"):
        live.task(name, instruction=f"Do {name}.")
    live.run(*agent, "--bench-job=first", "--bench-concurrency=3").assert_outcomes(passed=5)
    (live.path / "jobs/first/cut__agent+gpt-5/result.json").unlink()
    live.task("same", instruction="Do same.", toml="[metadata]\ntags = ['new']", solve="true")
    live.task("strict", instruction="Do strict.", test=TEST.replace("= hello", "= Hello"))
    live.task("reworded", instruction="Do it anew.")
    (live.path / "tasks/old-name").rename(live.path / "tasks/new-name")
    live.write("tasks/../test_other.py", "def test_other(): assert False")
    first = files_of(live.path / "jobs/first")

    dry = live.run(*agent, "--bench-reuse=first", "--bench-dry-run")

    assert dry.ret == 0
    dry.stdout.fnmatch_lines(
        [
            "new-name::* would be reused",
            "same::* would be reused",
            "strict::* would be regraded: task.tests/ was sha256:*, and is now sha256:*",
            "cut::* would be continued: it was cut off",
            "reworded::* would be run: task.instruction was *",
            "*There would be 2 reused, 1 regraded, 1 continued, 1 run.",
            "That saves 600 tokens ($0.001*).",
            "Likely cost: $0.0003, 150 tokens, going by earlier rollouts.",
        ]
    )
    assert [path.name for path in (live.path / "jobs").iterdir() if path.is_dir()] == ["first"]

    words = ("tasks", "--bench-reuse=jobs/first", "--bench-job=second", "--junitxml=out.xml", "-n2")
    run = live.run(*agent, *words)

    run.assert_outcomes(passed=4, failed=1)
    assert prompts_sent(server)[5:] == ["Do it anew."]
    run.stdout.fnmatch_lines(
        [
            "From first: 2 reused, 1 regraded, 1 continued, 1 run. Saved 600 tokens ($0.001*).",
            "Regrading flipped 1 of the verdicts:",
            "  strict__agent+gpt-5: passed (1) -> failed (0), after a change to task.tests/",
        ]
    )
    origins = {name.partition(":")[0]: case.properties.get("origin") for name, case in live.junit().items()}
    assert origins == {
        "same": "reused",
        "new-name": "reused",
        "strict": "regraded",
        "cut": None,
        "reworded": None,
    }
    assert files_of(live.path / "jobs/first") == first
    assert bf.collect_metrics(live.path / "jobs/second").total_usage.total_tokens == 150

    # The new job stands alone, and resumes with nothing to do.
    shutil.rmtree(live.path / "jobs/first")
    live.run(*agent, "tasks", "--bench-resume", "--bench-job=second").assert_outcomes(passed=4, failed=1)
    assert len(server.requests) == 6


def test_a_resumed_job_goes_on_reusing(live, agent, server):
    live.task("a"), live.task("b")
    live.run(*agent, "--bench-job=first")
    live.run(*agent, "--bench-job=second", "--bench-reuse=first", "--bench-include-task=a")
    live.run(*agent, "--bench-job=second", "--bench-resume").assert_outcomes(passed=2)
    assert len(server.requests) == 2
    assert "cannot reuse itself" in live.refusal(*agent, "--bench-resume", "--bench-reuse=second")
    assert "thrid holds no job.json" in live.refusal(*agent, "--bench-reuse=thrid")


def test_a_fault_while_regrading_is_an_error_that_a_resume_mends(live, agent, server, monkeypatch):
    live.task("a")
    live.run(*agent, "--bench-job=first")
    live.task("a", toml='[verifier.env]\nMIRROR = "${MIRROR}"')
    words = (*agent, "--bench-job=second", "--bench-reuse=first", "--bench-resume")
    live.run(*words).assert_outcomes(errors=1)
    [result] = live.results("second").values()
    assert (result["outcome"], result["reward"], result["agent"]) == ("errored", None, "agent")
    monkeypatch.setenv("MIRROR", "up")
    live.run(*words).assert_outcomes(passed=1)
    assert len(server.requests) == 1


def test_an_earlier_releases_rollouts_are_reused_or_continued_and_never_trusted_blindly(live, agent, server):
    for name in ("same", "strict", "reworded"):
        live.task(name, instruction=f"Do {name}.")
    live.run(*agent, "--bench-job=first", "--bench-concurrency=3")
    for file in [*live.path.glob("jobs/first/*/result.json"), *live.path.glob("jobs/first/*/config.json")]:
        file.write_text(
            json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "identity"})
        )
    live.task("strict", instruction="Do strict.", test=TEST.replace("= hello", "= Hello"))
    live.task("reworded", instruction="Do it anew.")
    live.run(*agent, "--bench-reuse=first", "--bench-concurrency=3").assert_outcomes(passed=2, failed=1)
    assert prompts_sent(server)[3:] == ["Do it anew."]
    other = live.run(*agent, "--bench-reuse=first", "--bench-dry-run", "--bench-sampling=temperature=0")
    other.stdout.fnmatch_lines(["same::* would be run: sampling.temperature was unset, and is now 0"])


def test_trials_are_taken_by_their_numbers_whatever_their_rewards(tmp_path):
    def match(name, trial, reward, second, changes=()):
        outcome = {1: "passed", 0: "failed", None: "errored"}[reward]
        fields = {"task": "t", "agent": "a", "sandbox": "local", "rollout_dir": tmp_path}
        result = RolloutResult(outcome=outcome, reward=reward, started_at=second, **fields)
        return ReuseMatch(tmp_path / name, trial, result, list(changes))

    regrade = [InputChange("grading", "task.tests/", "old", "new")]
    for low, high in ((0, 1), (1, 0)):
        matches = [match("a1", 1, low, 1), match("a2", 2, None, 2), match("a4", 4, low, 4, regrade)]
        matches += [match("b1", 1, high, 5), match("b2", 2, high, 6), match("copy of a4", 4, high, 4)]
        chosen = [_one_for_trial(matches, trial) for trial in range(1, 6)]
        assert [each and each.folder.name for each in chosen] == ["a1", "b2", "b1", "copy of a4", None]


def test_resume_names_a_changed_skill_and_a_hooks_user_and_takes_a_new_port_and_place(live, agent):
    live.task("a")
    live.write("skills/notes/SKILL.md", SKILL)
    live.write("conftest.py", USER.format("Go."))
    live.run(*agent, "--bench-job=j", "--bench-skills-dir=skills").assert_outcomes(passed=1)
    (live.path / "skills").rename(live.path / "moved")
    live.task("a", toml="# Tidied.")
    words = (*agent, "--bench-resume", "--bench-skills-dir=moved", "--bench-trials=2")

    live.write("moved/notes/SKILL.md", SKILL + "Always write 0.")
    assert "skill notes was sha256:" in live.refusal(*words)
    live.write("moved/notes/SKILL.md", SKILL)
    assert "max_tokens was unset, and is now 5" in live.refusal(*words, "--bench-max-tokens=5")
    live.write("conftest.py", USER.format("Give up."))
    refused = live.run(*words)
    assert (refused.ret, len(live.results())) == (4, 1)
    assert "user was sha256:" in refused.stderr.str()
    live.write("conftest.py", USER.format("Go."))
    with bf.ScriptedServer({"default": "Done."}) as another:
        live.run(*words, f"--bench-base-url={another.url}").assert_outcomes(passed=2)
        assert len(another.requests) == 1


def test_merge_and_compare_go_by_content(live, agent):
    live.task("a"), live.task("b")
    for folder, text in (("one", SKILL), ("two", SKILL), ("edited", SKILL + "More.")):
        live.write(f"{folder}/notes/SKILL.md", text)
        task = "a" if folder == "one" else "b"
        with bf.ScriptedServer({"default": "Done."}) as server:
            options = (
                f"--bench-skills-dir={folder}",
                f"--bench-job={folder}",
                f"--bench-base-url={server.url}",
            )
            live.run(*agent, *options, f"tasks/{task}")
    one, two, edited = (live.path / "jobs" / name for name in ("one", "two", "edited"))

    assert len(merge_jobs([one, two], live.path / "jobs/both").results) == 2
    with pytest.raises(ConfigError, match=r"skill notes was sha256:\w+, and is now sha256:"):
        merge_jobs([one, edited], live.path / "mixed")
    [pairing] = bf.compare_jobs(two, edited).pairings
    assert (list(pairing.conditions), pairing.changed_tasks) == (["skill notes"], [])
    live.run(*agent, "--bench-resume", "--bench-job=both", "--bench-skills-dir=two").assert_outcomes(passed=2)


def test_a_large_resumed_job_starts_its_new_work_first(live):
    live.task("a")
    live.run("--bench-job=j")
    job = live.path / "jobs/j"
    record = json.loads((job / "job.json").read_text())
    for trial in range(2, 203):
        record["planned"].append(record["planned"][0] | {"rollout": f"t{trial}", "trial": trial})
        (job / f"t{trial}").mkdir()
        shutil.copy(job / "a__oracle/result.json", job / f"t{trial}")
    (job / "job.json").write_text(json.dumps(record))
    live.task("z", solve="true")

    run = live.run("--bench-resume", "--bench-trials=202", "-k", "not (z and +t)", "-x")

    run.assert_outcomes(passed=1, failed=1, deselected=201)
    assert "Resumed j: 202 from earlier runs, 1 run now." in run.outlines


def test_a_dry_run_keeps_the_last_failed_and_owns_up_to_an_unknown_cost(live):
    live.task("good"), live.task("bad", solve="true")
    live.run()
    dry = live.run("--lf", "--bench-dry-run", "-n1", "--junitxml=out.xml")
    assert not (live.path / "out.xml").exists()
    dry.stdout.fnmatch_lines(["bad::oracle would be run", "Likely cost: $0.0000, 0 tokens*"])
    assert live.ids("--lf") == ["tasks/bad/task.toml::oracle"]
    live.run("--bench-dry-run", "--agent=claude").stdout.fnmatch_lines(["Likely cost: unknown.* 2 of the*"])


def test_a_regrade_does_not_hide_an_edited_instruction_from_resume(live):
    live.task("a")
    live.run("--bench-job=j")
    live.task("a", instruction="Something else.")
    assert asyncio.run(bf.regrade(live.path / "jobs/j/a__oracle")).attempt == 2
    assert "task.instruction was" in live.refusal("--bench-resume")


def test_recording_a_reused_job_or_raising_its_cap_costs_nothing(live, agent, server):
    live.task("a")
    live.run(*agent, "--bench-job=first")
    live.run(*agent, "--bench-reuse=first", "--bench-record=recordings").assert_outcomes(passed=1)
    live.run(*agent, "--bench-reuse=first", "--bench-max-tokens=9999").assert_outcomes(passed=1)
    live.run(*agent, "--bench-replay=recordings").assert_outcomes(passed=1)
    assert len(server.requests) == 1


def test_a_copied_checkout_resumes_and_is_still_held_to_its_tasks(live, monkeypatch):
    live.write("one/pytest.ini", "[pytest]")
    task = write_task(live.path / "one/tasks/a")
    monkeypatch.chdir(live.path / "one")
    live.run("--bench-job=j")
    for copy in ("two", "three", "four"):
        shutil.copytree(live.path / "one", live.path / copy)
    (live.path / "three/tasks/a/instruction.md").write_text("Something else.")

    monkeypatch.chdir(live.path / "two")
    assert "Resumed j: 1 from earlier runs, 0 run now." in live.run("--bench-resume").outlines
    monkeypatch.chdir(live.path / "three")
    assert "task.instruction was" in live.refusal("--bench-resume")
    monkeypatch.chdir(live.path / "four")
    shared = live.run("--bench-resume", f"--bench-jobs-dir={task.parents[1] / 'jobs'}")
    assert "Resumed j: 1 from earlier runs, 0 run now." in shared.outlines


def test_a_skill_that_is_edited_during_a_run_is_named_beside_the_score(live):
    live.task("a")
    live.write("agent.sh", "true")
    live.write("skills/notes/SKILL.md", SKILL)
    live.write("conftest.py", "def pytest_bench_result(): open('skills/notes/SKILL.md', 'a').write('More.')")
    run = live.run("--agent=script:agent.sh", "--bench-skills-dir=skills", "--bench-trials=2")
    run.stdout.fnmatch_lines(["The score of agent* mixes versions of skill notes. *"])


def test_a_changed_setting_in_the_ini_file_keeps_every_task(suite):
    suite.task("a")
    commit_all(suite.path)
    suite.ini("# Nothing of ours.")
    assert suite.run("--bench-changed=main", "--collect-only").parseoutcomes()["deselected"] == 1
    suite.ini("bench_timeout_multiplier = 2")
    assert len(suite.ids("--bench-changed=main")) == 1
