"""Scores, comparisons and gates."""

import pytest
from pytest import approx

from pytest_benchflow.core.result import Fork, Usage
from pytest_benchflow.jobs.compare import compare_results, paired_difference
from pytest_benchflow.jobs.gates import check_gates
from pytest_benchflow.jobs.statistics import summarise
from tests.support.results import planned, rollout, rollouts

ORACLE = {"agent": "oracle", "control": True}
NOP = {"agent": "nop", "control": True, "expected": "failed"}


def test_faults_lower_the_share_of_planned_and_never_the_score():
    results = rollouts("PP PF UE PP")
    (group,) = summarise(results[:-1], map(planned, results)).groups
    assert (group.passed, group.failed, group.unscored, group.errored, group.missing) == (4, 1, 1, 1, 1)
    assert (group.score, group.mean_reward, group.score_of_planned, group.tasks) == (0.8, 0.8, 0.5, 4)
    assert group.pass_at_k == approx({1: 2.5 / 3, 2: 1.0})
    assert (group.pass_hat_k[2], group.tasks_at_k) == (0.5, {1: 3, 2: 2})
    assert group.faults == {"no-reward": 1, "build": 1}


def test_nothing_scored_is_no_score():
    (group,) = summarise(rollouts("E U")).groups
    assert (group.score, group.interval, group.mean_reward, group.pass_at_k) == (None, None, None, {})


@pytest.mark.parametrize(
    "other",
    [
        {"agent": "codex"},
        {"model": "m"},
        {"variant": "v"},
        {"skill_mode": "with"},
        {"task_image": False},
        {"fork": Fork(id="f", parent="p")},
        ORACLE,
    ],
    ids=lambda other: next(iter(other)),
)
def test_arms_are_never_added_up(other):
    groups = summarise([*rollouts("F"), *rollouts("P", **other)]).groups
    assert sorted(group.score for group in groups) == [0, 1]
    assert len({group.label for group in groups}) == 2


def test_rollouts_that_never_had_an_image_count_in_their_agents_arm():
    results = [*rollouts("P P", task_image=False), rollout("broken", "E")]
    (group,) = summarise(results, map(planned, [*results, rollout("later")])).groups
    assert (group.arm.task_image, group.score_of_planned) == (False, 0.5)


def test_tasks_of_one_name_are_not_trials_of_one_task():
    results = [rollout("fix", mark, task_path=f"/{mark}/fix", task_digest=mark) for mark in "PF"]
    (group,) = summarise(results).groups
    assert (group.tasks, group.pass_at_k) == (2, {1: 0.5})


def test_one_unknown_price_makes_the_cost_unknown():
    priced, unpriced = (Usage(calls=1, input_tokens=5, cost_usd=cost) for cost in (0.25, None))
    assert summarise(rollouts("P F", usage=priced)).groups[0].usage.cost_usd == 0.5
    usage = summarise([rollout("a", usage=priced), rollout("b", usage=unpriced)]).groups[0].usage
    assert (usage.input_tokens, usage.cost_usd) == (10, None)


def test_a_difference_is_paired_and_leaves_faults_out():
    change = paired_difference(rollouts("FF PP PF PP"), rollouts("PP PP FF EE"))
    assert (change.tasks, change.improved, change.regressed) == (3, ["t00"], ["t02"])
    assert (change.a, change.b, change.difference) == approx((0.5, 2 / 3, 1 / 6))
    assert paired_difference(rollouts("P E"), rollouts("U P")) is None


def test_many_trials_of_few_tasks_are_not_much_evidence():
    assert not paired_difference(rollouts(("F" * 20 + " ") * 2), rollouts(("P" * 20 + " ") * 2)).significant
    assert paired_difference(rollouts("F " * 8), rollouts("P " * 8)).significant


def test_rewards_can_differ_where_scores_do_not():
    (pairing,) = compare_results(rollouts("F " * 9, reward=0.2), rollouts("F " * 9, reward=0.25)).pairings
    assert (pairing.score.significant, pairing.reward.significant) == (False, True)


def test_a_comparison_names_changed_conditions_and_tasks():
    after = rollouts("P P", agent="codex", overrides={"timeout_multiplier": 2}, task_image=False)
    after[1].task_digest = "sha256:2"
    (pairing,) = compare_results(rollouts("P P P"), after).pairings
    assert (pairing.changed_tasks, pairing.only_a) == (["t01"], ["t02"])
    assert pairing.conditions == {"task_image": ("True", "False"), "timeout_multiplier": ("unset", "2")}


def test_two_runners_digests_are_not_a_changed_task():
    (pairing,) = compare_results(
        rollouts("P"), rollouts("P", runner="harbor", task_digest="harbor:9")
    ).pairings
    assert (pairing.changed_tasks, list(pairing.conditions)) == ([], ["runner"])


@pytest.mark.parametrize(
    ("marks", "gates", "ok"),
    [
        ("P P", {}, True),
        ("P F", {}, False),
        ("", {"fail_under": 0}, False),
        ("P F", {"fail_under": 0.5}, True),
        ("P F F", {"fail_under": 0.5}, False),
        ("PPPPPPP FFF", {"fail_under": 0.7}, True),
        ("P P E", {"fail_under": 0.5}, False),
        ("P P U", {"fail_under": 0.5, "max_errors": 1}, True),
        ("P P U E", {"fail_under": 0.5, "max_errors": 1}, False),
        ("P E E", {"fail_under": 0.5, "max_errors": 2}, False),
        ("P E", {"max_errors": 1}, True),
        ("F E", {"max_errors": 1}, False),
        ("E E", {"fail_under": 0, "max_errors": 5}, False),
    ],
)
def test_gates(marks, gates, ok):
    assert check_gates(rollouts(marks), **gates).ok is ok


def test_the_mark_holds_for_each_agent():
    verdict = check_gates([*rollouts("P P P"), *rollouts("P F F", agent="codex")], fail_under=0.5)
    assert verdict.problems == ["codex passed 1 of 3 planned (33.3%), under the mark of 50.0%."]


@pytest.mark.parametrize(
    ("mark", "control", "ok"),
    [("P", ORACLE, True), ("F", NOP, True), ("F", ORACLE, False), ("P", NOP, False), ("U", NOP, False)],
)
def test_a_control_that_ends_unexpectedly_always_fails_the_run(mark, control, ok):
    assert check_gates([*rollouts("P"), *rollouts(mark, **control)], fail_under=0.5, max_errors=9).ok is ok


def test_an_unfinished_rollout_counts_as_a_fault():
    results = rollouts("P P P")
    assert "1 missing" in check_gates(results[:2], map(planned, results), fail_under=0.5).problems[0]


@pytest.mark.parametrize(
    ("now", "gates", "problem"),
    [
        (rollouts("P " * 9 + "F"), {}, None),
        (rollouts("P " * 9 + "F"), {"max_drop": 0.1}, None),
        (rollouts("P " * 8 + "F F"), {"max_drop": 0.1}, "fell more than 10.0%"),
        (rollouts("F " * 9 + "P"), {}, "more than noise"),
        (rollouts("F " * 9 + "P", model="newer"), {}, "more than noise"),
        ([*rollouts("P"), *rollouts("F", agent="codex")], {}, "no rollouts of codex"),
        ([rollout("elsewhere", "F")], {}, "no task that the baseline scored"),
    ],
)
def test_a_baseline(now, gates, problem):
    problems = check_gates(now, baseline=rollouts("P " * 10), **gates).problems
    if problem:
        assert problem in problems[0]
    else:
        assert problems == []
