import math

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from histomark.stats.intervals import wilson
from histomark.stats.metrics import (
    auprc,
    auroc,
    binary_metrics,
    delong_difference,
    precision_recall_points,
    roc_points,
    youden_threshold,
)


def cohort(rng, positives, negatives, area=0.8):
    """Normal scores whose true AUROC is `area`."""
    truth = np.repeat([1, 0], [positives, negatives])
    return truth, rng.normal(size=len(truth)) + truth * stats.norm.ppf(area) * math.sqrt(2)


def wins(truth, score):
    return (np.sign(score[truth == 1, None] - score[truth == 0]) + 1) / 2


def pairwise_variance(matrix):
    return sum(matrix.mean(axis).var(ddof=1) / matrix.shape[1 - axis] for axis in (0, 1))


@pytest.mark.parametrize("seed", range(5))
def test_values_equal_scikit_learn_with_tied_scores(seed):
    truth, score = cohort(np.random.default_rng(seed), 25, 60)
    score = score.round(1)
    call = score > 0.5
    found = {name: e.value for name, e in binary_metrics(truth, score, call).items()}
    assert found == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(truth, score),
            "auprc": metrics.average_precision_score(truth, score),
            "f1": metrics.f1_score(truth, call),
            "accuracy": metrics.accuracy_score(truth, call),
            "sensitivity": metrics.recall_score(truth, call),
            "specificity": metrics.recall_score(truth, call, pos_label=0),
            "ppv": metrics.precision_score(truth, call),
            "npv": metrics.precision_score(truth, call, pos_label=0),
        }
    )


@pytest.mark.parametrize(("successes", "trials"), [(0, 7), (3, 7), (7, 7), (81, 263)])
def test_wilson_equals_scipy(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    found = wilson(successes, trials)
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_auroc_interval_is_logit_delong_from_all_pairs():
    truth, score = cohort(np.random.default_rng(1), 70, 90)
    score = score.round(1)
    area, variance = wins(truth, score).mean(), pairwise_variance(wins(truth, score))
    half = stats.norm.ppf(0.975) * math.sqrt(variance) / (area * (1 - area))
    limits = stats.logistic.cdf(stats.logistic.ppf(area) + np.array([-half, half]))
    found = auroc(truth, score)
    assert (found.low, found.high) == pytest.approx(tuple(limits))


def test_a_perfect_small_cohort_keeps_wide_intervals():
    truth = np.repeat([0, 1], 6)
    for estimate in binary_metrics(truth, np.arange(12), truth).values():
        assert estimate.value == estimate.high == 1
        assert 0.5 < estimate.low < 0.8
    one_swap = [0, 1, 2, 3, 4, 6, 5, 7, 8, 9, 10, 11]
    assert auroc(truth, one_swap).low < auroc(truth, np.arange(12)).low


@pytest.mark.parametrize("score", [[0.5] * 4, [3, 2, 1, 0]])
def test_constant_or_reversed_scores_keep_an_interval(score):
    found = auroc([0, 0, 1, 1], score)
    assert found.high - found.low > 0.4


def test_undefined_figures_are_nan():
    found = binary_metrics([0, 0, 0], [0.1, 0.2, 0.3], [0, 0, 0])
    undefined = {name for name, e in found.items() if np.isnan(list(e.as_dict().values())).all()}
    assert undefined == {"auroc", "auprc", "f1", "sensitivity", "ppv"}


def test_a_patient_with_no_call_counts_only_in_the_curves():
    found = binary_metrics([1, 1, 0, 0], [0.9, 0.1, 0.3, 0.2], [1, np.nan, 0, 0])
    assert (found["auroc"].value, found["sensitivity"].value) == (0.5, 1)
    assert found["accuracy"] == wilson(3, 3)


@pytest.mark.parametrize(
    ("truth", "score"), [([0, np.nan], [0, 1]), ([1, 2], [0, 1]), ([0, 1], [0, np.nan])]
)
def test_unknown_truth_or_score_is_never_counted(truth, score):
    with pytest.raises(ValueError, match="each patient"):
        auroc(truth, score)


@pytest.mark.parametrize(
    ("positives", "negatives", "area"),
    [(8, 8, 0.95), (10, 60, 0.7), (26, 32, 0.97), (40, 300, 0.8), (150, 150, 0.85)],
)
def test_intervals_cover_the_truth(positives, negatives, area):
    rng = np.random.default_rng(0)
    shift = stats.norm.ppf(area) * math.sqrt(2)
    recall = (np.arange(20_000) + 0.5) / 20_000
    false_alarms = negatives * stats.norm.sf(stats.norm.isf(recall) + shift)
    sensitivity = stats.norm.cdf(shift / 2)
    hits, errors = positives * sensitivity, (positives + negatives) * (1 - sensitivity)
    true = {
        "auroc": area,
        "auprc": np.mean(positives * recall / (positives * recall + false_alarms)),
        "f1": 2 * hits / (2 * hits + errors),
    }
    covered = dict.fromkeys(true, 0)
    for _ in range(500):
        truth, score = cohort(rng, positives, negatives, area)
        found = binary_metrics(truth, score, score > shift / 2)
        for name, value in true.items():
            covered[name] += (found[name].low <= value <= found[name].high) / 500
    assert min(covered.values()) >= 0.925, covered


def test_average_precision_of_constant_scores_is_the_prevalence():
    assert auprc([1, 0, 0, 0], [0.3] * 4).value == 0.25


def test_paired_difference_equals_the_form_over_all_pairs():
    rng = np.random.default_rng(2)
    truth, a = cohort(rng, 40, 50)
    b = (a + rng.normal(size=90)).round(1)
    gain = wins(truth, a) - wins(truth, b)
    error = math.sqrt(pairwise_variance(gain))
    found, p = delong_difference(truth, a, b)
    assert found.value == pytest.approx(gain.mean())
    assert (found.low, found.high) == pytest.approx(stats.norm.interval(0.95, gain.mean(), error))
    assert p == pytest.approx(2 * stats.norm.sf(abs(gain.mean()) / error))
    assert delong_difference(truth, a, 2 * a)[1] == 1


def test_paired_test_keeps_its_level():
    rng = np.random.default_rng(3)
    rejected = 0
    for _ in range(600):
        truth, shared = cohort(rng, 50, 80)
        rejected += delong_difference(truth, *(shared + rng.normal(size=(2, 130))))[1] < 0.05
    assert 0.025 < rejected / 600 < 0.075


@pytest.mark.parametrize("seed", range(5))
def test_threshold_reaches_the_best_point_of_the_roc_curve(seed):
    truth, score = cohort(np.random.default_rng(seed), 15, 85)
    score = score.round(1)
    false_rate, true_rate, _ = metrics.roc_curve(truth, score)
    call = score >= youden_threshold(truth, score)
    reached = call[truth == 1].mean() - call[truth == 0].mean()
    assert reached == pytest.approx(max(true_rate - false_rate))


def test_threshold_lies_between_the_classes():
    assert youden_threshold([0, 0, 1, 1], [0.1, 0.2, 0.4, 0.9]) == pytest.approx(0.3)
    assert youden_threshold([0, 1], [0.5, np.nextafter(0.5, 1)]) > 0.5


@pytest.mark.parametrize("digits", [-1, 0, 1, 8])
def test_the_curves_equal_those_of_scikit_learn(digits):
    truth, score = cohort(np.random.default_rng(0), 30, 70)[:2]
    score = score.round(digits)
    np.testing.assert_allclose(roc_points(truth, score), metrics.roc_curve(truth, score)[:2])
    precision, recall, _ = metrics.precision_recall_curve(truth, score)
    np.testing.assert_allclose(precision_recall_points(truth, score), (recall, precision))
