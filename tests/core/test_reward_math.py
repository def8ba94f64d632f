"""Rewards are combined and compared as the decimals that they stand for."""

from fractions import Fraction

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.reward_math import mean_reward, reaches, weighted_mean
from pytest_benchflow.rewards.rubrics.rubric_file import Criterion, ScoringConfig


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 100), st.integers(1, 30)), min_size=1, max_size=20))
def test_a_mean_reaches_its_exact_value_and_no_more(parts):
    exact = float(Fraction(sum(score * weight for score, weight in parts), 100 * sum(w for _, w in parts)))
    mean = weighted_mean([score / 100 for score, _ in parts], [weight / 10 for _, weight in parts])
    assert reaches(mean, exact) and not reaches(mean, exact + 1e-10)


def test_what_is_stored_is_the_short_decimal():
    assert [mean_reward([each] * 3) for each in (0.7, 0.1, 1 / 3, 700.7)] == [0.7, 0.1, 1 / 3, 700.7]
    assert str(weighted_mean([0.3, 0.1, 0.2], [1, -1, -1])) == "0.0"


@pytest.mark.parametrize(("reward", "mark"), [(0.6999, 0.7), (0.9999999999, 1), (0, 1e-20), (-1e-20, 0)])
def test_a_lower_reward_does_not_reach(reward, mark):
    assert not reaches(reward, mark)


def test_a_judges_rubric():
    assert ScoringConfig(aggregation="threshold", threshold=1 / 3).combine([1, 0, 0], [1, 1, 1]) == 1
    half = Criterion("Good.", type="numeric", min=0.1, max=0.5).normalize(0.3)
    assert (half, ScoringConfig(aggregation="all_pass").combine([half], [1])) == (0.5, 1)


@pytest.mark.parametrize(
    ("written", "outcome", "reward"),
    [("0.7", "passed", 0.7), ("0.6999999999999998", "passed", 0.7), ("0.6999", "failed", 0.2333)],
)
async def test_three_steps(lab, make_task, written, outcome, reward):
    task = make_task(
        toml="".join(f'[[steps]]\nname = "{name}"\nmin_reward = 0.7\n' for name in "abc"),
        files={f"steps/{name}/instruction.md": "Work." for name in "abc"},
        test=f"echo {written} > /logs/verifier/reward.txt",
    )
    result = await lab.run(task, threshold=0.7)
    assert (result.outcome, result.reward) == (outcome, reward)
