import json
import math

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.rewards.verifier.ctrf import MAX_CHECKS, parse_checks
from pytest_benchflow.rewards.verifier.reward_file import RewardRules, parse_rewards

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def read(text=None, document=None, **rules):
    notes = []
    if document is not None and not isinstance(document, bytes):
        document = json.dumps(document).encode()
    return parse_rewards(text, document, RewardRules(notes.append, **rules)), notes


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        (b"1", 1),
        (b" 0.5\r\n", 0.5),
        (b".25\n", 0.25),
        (b"\xef\xbb\xbf1\n", 1),
        ("1e-1".encode("utf-16"), 0.1),
    ],
)
def test_a_number_in_the_text_file(text, reward):
    assert read(text) == ({"reward": reward}, [])


@pytest.mark.parametrize(
    "text",
    [b"", b"\n", b"nan", b"inf", b"1e999", b"1_0", b"0,5", b"1\n0", b"PASS", b"1\0", "١".encode(), b"0x1"],
)
def test_anything_else_in_the_text_file_is_an_error(text):
    with pytest.raises(VerifierError, match=r"reward\.txt") as caught:
        read(text)
    assert caught.value.kind == "bad-reward"


def test_no_file_is_an_error():
    with pytest.raises(VerifierError, match="neither"):
        read()


@pytest.mark.parametrize(
    "document",
    [
        *(
            b"",
            b"{",
            b"{}",
            b"null",
            b'"1"',
            b"[1]",
            b"NaN",
            b"[" * 100_000,
            b"9" * 400,
            b"9" * 5000,
        ),
        *(b'{"reward": NaN}', b'{"reward": 1e999}', b'{"reward": 0, "reward": 1}'),
        *(
            {"reward": "1"},
            {"reward": None},
            {"reward": 1, "done": "yes"},
            {"reason": "why"},
        ),
        *({"metrics": [1]}, {"metrics": {"a": "1"}}, {"a": 1, "aggregate": "mean"}),
    ],
    ids=lambda document: repr(document)[:30],
)
def test_a_bad_json_file_is_an_error_whatever_the_text_file_says(document):
    with pytest.raises(VerifierError):
        read(None, document)
    if document not in (b"{}", {"reason": "why"}) and "aggregate" not in str(document):
        with pytest.raises(VerifierError):
            read(b"1", document)


def test_true_and_false_are_one_and_zero():
    assert read(None, {"reward": 1.0, "overclaimed": False}) == ({"reward": 1, "overclaimed": 0}, [])
    assert read(None, {"reward": True}) == read(None, b"true") == ({"reward": 1}, [])
    assert read(None, {"metrics": {"a": True, "b": False}})[0] == {"a": 1, "b": 0, "reward": 0.5}


def test_a_bare_number_is_the_reward():
    assert read(None, b"1\n") == ({"reward": 1}, [])


def test_reserved_keys_hold_anything_and_metrics_are_named_rewards():
    document = {
        "reward": 0.5,
        "style": 1,
        "metrics": {"speed": 0},
        "details": [{}],
        "reason": "x",
        "rubric": [],
    }
    assert read(None, document) == ({"reward": 0.5, "style": 1, "speed": 0}, [])


def test_the_json_file_wins_and_a_conflict_is_reported():
    assert read(b"1.0", {"reward": 1}) == ({"reward": 1}, [])
    rewards, notes = read(b"0", {"reward": 1})
    assert rewards == {"reward": 1}
    assert notes == ["The reward files conflict: reward.json says 1, which counts, and reward.txt says '0'."]


def test_the_text_file_supplies_the_reward_that_named_rewards_lack():
    assert read(b"0", {"style": 1}) == ({"style": 1, "reward": 0}, [])


def test_named_rewards_give_their_mean_and_say_so():
    assert read(None, {"a": 1, "b": 0}) == (
        {"a": 1, "b": 0, "reward": 0.5},
        ["The verifier gave no `reward`, so the reward is the mean of a, b."],
    )


@pytest.mark.parametrize(
    ("policy", "reward"),
    [
        ({"method": "mean"}, 0.625),
        ({"method": "weighted-mean", "weights": {"a": 3, "b": 1}}, 0.8125),
        ({"method": "weighted_sum", "weights": {"a": 0.5, "b": 1}}, 0.75),
        ({"method": "threshold"}, 0),
        ({"method": "threshold", "threshold": 0.6}, 1),
        ({"method": "all_pass"}, 0),
        ({"fallback": "any_pass"}, 1),
    ],
)
def test_a_declared_aggregate(policy, reward):
    named = {"a": 1, "b": 0.25}
    for rewards, notes in (
        read(None, named, aggregate=policy),
        read(None, {"metrics": named, "aggregate": policy}),
    ):
        assert rewards == {**named, "reward": reward}
        assert "the declared" in notes[0]


def test_the_tasks_aggregate_beats_the_files():
    document = {"a": 1, "b": 0, "aggregate": {"method": "any_pass"}}
    assert read(None, document, aggregate={"method": "all_pass"})[0]["reward"] == 0


def test_full_marks_survive_rounding():
    named = dict.fromkeys("abc", 1)
    policy = {"method": "weighted_sum", "weights": {"a": 0.7, "b": 0.2, "c": 0.1}}
    assert read(None, named, aggregate=policy)[0]["reward"] == 1


@pytest.mark.parametrize(
    "policy",
    [
        {"method": "median"},
        {"method": "weighted_sum"},
        {"method": "weighted_mean", "weights": {"a": 1}},
        {"method": "weighted_mean", "weights": {"a": 0, "b": 0}},
        {"method": "weighted_mean", "weights": {"a": -1, "b": 2}},
        {"method": "mean", "criteria": ["a", "b", "c"]},
        {"method": "mean", "criteria": ["\ud800"]},
    ],
)
def test_an_unusable_aggregate_is_an_error(policy):
    with pytest.raises(VerifierError, match="cannot be aggregated") as caught:
        read(None, {"a": 1, "b": 0}, aggregate=policy)
    assert str(caught.value).isascii()


def test_a_declared_range_is_honoured_and_enforced():
    assert read(b"-1", range=(-1, 1)) == ({"reward": -1}, [])
    with pytest.raises(VerifierError, match="outside the task's reward_range"):
        read(b"2", range=(-1, 1))


def test_without_a_range_any_finite_reward_counts_with_a_note():
    assert read(b"7") == (
        {"reward": 7},
        ["The reward 7 is outside 0 to 1, and the task declares no reward_range."],
    )


KEYS = st.sampled_from(
    [
        "reward",
        "metrics",
        "aggregate",
        "method",
        "weights",
        "results",
        "tests",
        "name",
        "status",
        "trace",
        "\ud800",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | KEYS | st.just("weighted_mean"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
).map(lambda value: json.dumps(value).encode())


@seeded
@given(st.none() | st.binary(max_size=12) | JSON, st.none() | st.binary(max_size=12) | JSON)
def test_any_files_give_finite_rewards_or_a_verifier_error(text, document):
    try:
        rewards, notes = read(text, document)
    except VerifierError as error:
        str(error).encode()
        return
    assert "reward" in rewards
    assert all(type(value) is float and math.isfinite(value) for value in rewards.values())
    json.dumps([rewards, notes], ensure_ascii=False).encode()


@seeded
@given(st.floats(-1e300, 1e300))
def test_any_finite_number_reads_back(value):
    assert read(repr(value).encode())[0] == read(None, {"reward": value})[0] == {"reward": value}


@seeded
@given(st.binary(max_size=20) | JSON | JSON.map(lambda tests: b'{"results": {"tests": %b}}' % tests))
def test_no_report_raises(data):
    assert all(check.model_dump_json() for check in parse_checks(data) or [])


def test_a_report_gives_the_assertion_and_keeps_failures_when_it_is_cut():
    failed = {"name": "b", "status": "failed", "message": "stock", "trace": "def b():\nE   assert 1 == 2"}
    tests = [{"name": "a", "status": "passed"}] * MAX_CHECKS + [failed]
    checks = parse_checks(json.dumps({"results": {"tests": tests}}).encode())
    assert len(checks) == MAX_CHECKS
    assert (checks[0].name, checks[0].status, checks[0].message) == ("b", "failed", "assert 1 == 2")
