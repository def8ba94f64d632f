"""`results --leaderboard`: the figure, and the rules that a stored job breaks."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest

from pytest_benchflow.core.config import Conditions
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.identity import Identity
from pytest_benchflow.core.result import BranchPoint, Fault, Origin, PublishedTask, write_result
from pytest_benchflow.jobs.leaderboard.rules import RULES
from tests.results.test_importers import ATIF, benchflow, trial, write
from tests.support.results import FROZEN_JOB, record, rollout, rollouts, store

DATASET = "org/set@sha256:" + "a" * 64
#: The conditions that belong to the agent, or that leave the task and a reward over 0 as they are.
ALLOWED = {
    *(
        "sandbox",
        "platform",
        "threshold",
        "hardening",
        "suspicious",
        "mutant_seed",
        "replay_strict",
        "replay_live",
    ),
    *(
        "base_url",
        "dialect",
        "effort",
        "agent_version",
        "agent_options",
        "agent_env",
        "sampling",
        "extra_body",
        "token_ids",
        "policy_step",
    ),
    *("max_cost", "max_tokens"),
}


def published(marks, n_tasks=None, **fields):
    hub = {"hub": "http://127.0.0.1", "task": "org/t", "task_digest": "sha256:b", "dataset": "org/set"}
    task = PublishedTask(**hub, n_tasks=n_tasks or len(marks.split()))
    return rollouts(marks, **{"dataset": DATASET, "published": task, **fields})


@pytest.fixture
def standings(cli, tmp_path):
    def standings(results=None, **more):
        if results is not None:
            store(tmp_path, results, **more)
            for result in results:
                if result.reward:
                    record(result, [Event(type="prompt", text="Go."), Event(type="message", text="Done.")])
        code, out, _ = cli("results", tmp_path, "--leaderboard", "--format=json")
        found = json.loads(out)["standings"]
        assert code == any(each["broken_rules"] for each in found)
        return found

    return standings


def broken(standing):
    return {each["rule"]: "; ".join(each["found"]) for each in standing["broken_rules"]}


def test_each_condition_is_either_allowed_or_against_a_rule():
    against = {name for rule in RULES for name in rule.settings}
    assert set(Conditions.model_fields) - against == ALLOWED


def test_the_figure_and_its_interval_are_those_of_a_published_row(standings):
    """Terminal-Bench 4.0 shows 11.21% ± 2.45 for one entry. These trials are one way to come to that."""
    marks = ["PPPPP"] * 3 + ["PPFFF"] * 4 + ["PPPPF"] + ["PFFFF"] * 10 + ["FFFFF"] * 48
    (only,) = standings(published(" ".join(marks)))
    assert (only["accuracy"], only["n_trials"], broken(only)) == (11.21, 330, {})
    assert (only["accuracy_ci95_half_width"], only["accuracy_stderr"]) == (2.45, 1.25)


def test_faults_and_missing_trials_count_as_zero(standings):
    *results, last = published("PPUEF PPPPP")
    (only,) = standings(results, missing=[last])
    assert (only["accuracy"], only["n_trials"], only["n_without_reward"]) == (60, 10, 3)
    assert broken(only) == {"finished": "1 of 10 trials have no result (t01__claude+5)"}


def test_partial_marked_and_forfeited_rewards(standings):
    results = published("FPFFF")
    results[0].reward = 0.2
    results[1].suspicious = results[2].suspicious = True
    results[2].fault = Fault(phase="verifier", kind="cheat", message="It cheated.")
    (only,) = standings(results)
    assert (only["accuracy"], only["n_doubted_passes"], broken(only)) == (40, 1, {})
    notes = " ".join(only["notes"])
    assert "the figure is 20.0%" in notes and "under 1: 1." in notes and "forfeit: 1." in notes


def test_each_agent_has_a_row_for_each_dataset_and_controls_have_none(standings):
    local = [rollout("mine", "F", model="a")]
    control = published("PPPPP", agent="oracle", control=True)
    found = standings([*published("PFFFF", model="a"), *published("PPFFF", model="b"), *local, *control])
    assert [(each["model"], each["dataset"], each["accuracy"], set(broken(each))) for each in found] == [
        ("a", None, 0, {"published-dataset", "five-trials"}),
        ("b", DATASET, 40, set()),
        ("a", DATASET, 20, set()),
    ]
    assert found[0]["accuracy_stderr"] is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"overrides": {"timeout_multiplier": 1.0, "threshold": 0.5, "max_cost": 3}}, {}),
        ({"overrides": {"timeout_multiplier": 2.0}}, {"timeouts": "timeout_multiplier=2"}),
        ({"overrides": {"gpus": 0, "build": True}}, {"resources": "gpus=0", "task-image": "build"}),
        ({"overrides": {"extra_instructions": ["secret"]}}, {"no-additions": "extra_instructions"}),
        ({"overrides": {"verifier_env": {"A": "1"}}}, {"task-verifier": "verifier_env"}),
        ({"overrides": {"replay": "calls"}}, {"fresh-trials": "replay"}),
        ({"identity": Identity(agent={"user": "x"}, grading={"rubric": "y"})},
         {"no-additions": "user", "task-verifier": "rubric"}),
        ({"sandbox": "local", "task_image": False}, {"task-image": "the local sandbox"}),
        ({"sandbox": "mine", "task_image": False}, {"task-image": "5 of 5 trials ran on another image"}),
        ({"origin": Origin(how="regraded", job="j", rollout="r", outcome="failed")},
         {"fresh-trials": "5 of 5 trials were regraded"}),
        ({"branch": BranchPoint(job="j", rollout="r", turn=2)}, {"fresh-trials": "5 of 5 trials are bra"}),
        ({"dataset": "terminal-bench@4.1", "published": None},
         {"published-dataset": "terminal-bench@4.1 is not a dataset that the hub pins"}),
        ({"n_tasks": 66}, {"every-task": "1 of 66 tasks"}),
    ],
)  # fmt: skip
def test_a_broken_rule_is_listed_with_what_broke_it(standings, fields, expected):
    found = broken(*standings(published("PFFFF", **fields)))
    assert found.keys() == expected.keys() and all(map(str.startswith, found.values(), expected.values()))


def test_a_regrade_counts_unless_it_followed_the_verifiers_fault(standings):
    results = published("PPFFF", attempt=2)
    standings(results)
    for result, mark in zip(results, "FU", strict=False):
        write_result(rollout(mark=mark), result.rollout_dir / "attempts/1")
    assert broken(*standings()) == {"fresh-trials": "1 of 5 trials were regraded (t00__claude+1)"}


def test_a_pass_needs_a_valid_trajectory(standings):
    results = published("PPPFF")
    standings(results)
    (results[0].rollout_dir / "trainer/atif.json").unlink()
    (results[1].rollout_dir / "trainer/atif.json").write_text("{}")
    write(results[2].rollout_dir / "trainer/atif.json", ATIF | {"steps": ATIF["steps"][:1]})
    assert broken(*standings())["trajectories"] == (
        "1 of 5 trials passed without one (t00__claude+1); "
        "1 of 5 trials passed with one that is not valid (t00__claude+2); "
        "1 of 5 trials passed with one that shows nothing of the agent (t00__claude+3)"
    )


def test_a_shard_is_not_the_whole_dataset(standings):
    found = broken(*standings(published("PPPFF", n_tasks=2), shard="1/2"))
    assert found == {"every-task": "1 of 2 tasks; only shard 1/2"}


def hub_trial(job, number, rewards, config=None, **more):
    config = {"task": {"name": "org/fix", "ref": "sha256:b"}, "timeout_multiplier": 1.0, **(config or {})}
    folder = trial(job, f"fix__{number}", rewards, config=config, source="org/set", **more)
    write(folder / "agent/trajectory.json", ATIF)


def test_harbors_trials_have_the_reward_that_its_uploader_sends(standings, tmp_path):
    write(tmp_path / "config.json", {"datasets": [{"name": "org/set", "ref": "sha256:a"}]})
    for number, is_valid in enumerate([True, False]):
        exception = {"exception_type": "Other", "policy": {"has_valid_reward": is_valid}}
        hub_trial(tmp_path, number, {"reward": 1}, exception_info=exception)
    hub_trial(tmp_path, 2, {"score": 0.5})
    hub_trial(tmp_path, 3, {"a": 1, "b": 1})
    hub_trial(tmp_path, 4, None, exception="VerifierTimeoutError")
    (only,) = standings()
    assert (only["accuracy"], only["n_without_reward"], broken(only)) == (40, 3, {})


def test_harbors_job_is_held_to_the_same_rules(standings, tmp_path):
    write(tmp_path / "config.json", {"datasets": [{"name": "org/set", "n_tasks": 1}]})
    write(tmp_path / "result.json", {"n_total_trials": 3})
    agent = {"max_timeout_sec": 9, "mcp_servers": [{"name": "x"}], "kwargs": {"reasoning_effort": "max"}}
    hub_trial(tmp_path, 0, {"reward": 1}, {"agent": agent, "environment": {"override_cpus": 8}})
    hub_trial(tmp_path, 1, {"reward": 1}, {"task": {"path": "fix"}, "source_trial": {"action": "regrade"}})
    assert broken(*standings()) == {
        "published-dataset": "1 of 1 tasks are not as published (org/fix)",
        "every-task": "the job's config has n_tasks",
        "five-trials": "1 of 1 tasks have fewer (org/fix has 2)",
        "finished": "1 of 3 trials have no result (not-started__3)",
        "timeouts": "agent.max_timeout_sec=9",
        "resources": "cpus=8",
        "no-additions": "mcp_servers",
        "fresh-trials": "source_trial",
        "one-agent": "the efforts default, max",
    }


def test_jobs_of_benchflow_and_of_earlier_releases_have_a_figure(standings, cli, tmp_path):
    benchflow(tmp_path, rewards={"reward": 1})
    (only,) = standings()
    assert (only["accuracy"], set(broken(only))) == (
        100,
        {"published-dataset", "five-trials", "trajectories"},
    )
    code, out, _ = cli("results", FROZEN_JOB, "--leaderboard")
    assert code == 1 and "The job does not say how many its dataset has." in out


def test_each_format_has_the_figure_and_the_rules(standings, cli, tmp_path):
    standings(published("PPFFF PFFF", agent="=a|<b>\x1b[2J"))
    table, markdown, rows, xml = (
        cli("results", tmp_path, "--leaderboard", f"--format={format}").out
        for format in ("table", "markdown", "csv", "junit")
    )
    for text in (table, markdown):
        assert "33.3% ± 34.3%" in text and "t01 has 4" in text and "cannot be checked here" in text
        assert "--bench-trials 5" in text and "\x1b" not in text
    assert r"=a\|\<b\>" in markdown
    (row,) = csv.DictReader(io.StringIO(rows))
    assert (row["agent"][:3], row["accuracy"], row["broken_rules"]) == ("'=a", "33.33", "five-trials")
    root = ElementTree.fromstring(xml)
    assert [case.get("name") for case in root.iterfind(".//testcase[failure]")] == ["five-trials"]
    assert root.find(".//property[@name='accuracy']").get("value") == "33.33"


def test_gates_still_apply_and_listings_are_refused(standings, cli, tmp_path):
    standings(published("PPFFF"))
    codes = [
        cli("results", tmp_path, "--leaderboard", word).code
        for word in ("--fail-under=0.4", "--fail-under=0.5", "--failures")
    ]
    assert codes == [0, 1, 2]
