"""Each estimator against scipy, statsmodels or plain enumeration."""

import itertools
import random
from statistics import fmean

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from pytest_benchflow.jobs import estimators as est
from pytest_benchflow.jobs.estimators import TaskTrials


@pytest.mark.parametrize("df", [1, 2, 3, 4, 9, 30, 88, 2001])
def test_t_critical_values(df):
    assert est.t_critical(df) == approx(stats.t.ppf(0.975, df), rel=1e-9)


@pytest.mark.parametrize(("passed", "tasks"), [(0, 1), (1, 1), (0, 10), (3, 10), (10, 10), (40, 89)])
@pytest.mark.parametrize("repeats", [1, 5])
def test_trials_that_always_agree_give_wilsons_interval_for_the_tasks(passed, tasks, repeats):
    tallies = [TaskTrials(repeats * (task < passed), repeats) for task in range(tasks)]
    assert est.score_interval(tallies) == approx(proportion_confint(passed, tasks, method="wilson"))


def test_the_variance_is_the_cluster_robust_one_and_sets_the_interval():
    rng = random.Random(1)
    tallies = [TaskTrials(rng.randint(0, size), size) for size in rng.choices(range(2, 8), k=30)]
    passes = [float(trial < tally.passed) for tally in tallies for trial in range(tally.scored)]
    groups = [task for task, tally in enumerate(tallies) for _ in range(tally.scored)]
    fit = OLS(passes, np.ones(len(passes))).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert est.clustered_variance(tallies) == approx(fit.bse[0] ** 2)
    rate = fmean(passes)
    size = rate * (1 - rate) / fit.bse[0] ** 2 * (stats.norm.ppf(0.975) / stats.t.ppf(0.975, 29)) ** 2
    assert 30 < size < len(passes)
    assert est.score_interval(tallies) == approx(proportion_confint(rate * size, size, method="wilson"))


@pytest.mark.parametrize(("tasks", "a", "b"), [(5, 0.3, 0.3), (20, 0.3, 0.3), (20, 5, 5), (40, 0.1, 0.9)])
def test_the_interval_covers_the_true_score(tasks, a, b):
    rng = np.random.default_rng(0)
    draws = rng.binomial(5, rng.beta(a, b, size=(1500, tasks))).tolist()
    intervals = [est.score_interval([TaskTrials(passed, 5) for passed in draw]) for draw in draws]
    assert 0.925 < fmean(low <= a / (a + b) <= high for low, high in intervals) < 0.995


@pytest.mark.parametrize(("passed", "k"), list(itertools.product(range(6), range(1, 6))))
def test_pass_at_k_is_the_mean_over_all_draws(passed, k):
    draws = list(itertools.combinations([trial < passed for trial in range(5)], k))
    assert est.pass_at_k(TaskTrials(passed, 5), k) == approx(fmean(map(any, draws)))
    assert est.pass_hat_k(TaskTrials(passed, 5), k) == approx(fmean(map(all, draws)))


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (1, 0), (5, 0), (6, 0), (7, 7), (3, 12), (600, 520)])
def test_single_trials_give_mcnemars_exact_test(gained, lost):
    expected = mcnemar([[9, gained], [lost, 9]], exact=True).pvalue
    assert est.sign_flip_p([1.0] * gained + [-1.0] * lost + [0.0] * 18) == approx(expected)


@pytest.mark.parametrize("seed", range(4))
def test_repeated_trials_give_the_exact_permutation_test(seed):
    rng = random.Random(seed)
    differences = [rng.randint(-2, 3) / rng.choice([3, 5]) for _ in range(11)]
    exact = stats.permutation_test([differences], np.mean, permutation_type="samples", n_resamples=np.inf)
    assert est.sign_flip_p(differences) == approx(exact.pvalue)


def test_many_unequal_differences_come_close_to_the_permutation_test():
    differences = np.random.default_rng(3).normal(0.1, 0.5, 80)
    sampled = stats.permutation_test([differences], np.mean, permutation_type="samples", rng=0)
    assert est.sign_flip_p(differences.tolist()) == approx(sampled.pvalue, abs=0.015)


def test_the_difference_interval_is_students_with_two_added_tasks():
    differences = [0.2, 0.0, -0.4, 0.6, 0.2, 0.0, 0.4]
    expected = stats.ttest_1samp([*differences, 0.6, -0.6], 0).confidence_interval()
    assert est.difference_interval(differences) == approx(tuple(expected))


def test_tasks_that_all_agree_still_leave_doubt():
    low, high = est.difference_interval([0.0] * 10)
    assert low < -0.2 and high > 0.2
