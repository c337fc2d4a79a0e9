"""How well a binary classifier does, with 95% intervals. Each array has one entry a patient.

Every interval is in closed form, so none depends on a seed. They describe the sampling of the
patients who were scored, and not the variation that training again would add.
"""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit, ndtr

from histomark.arrays import Floats
from histomark.stats.intervals import Z_95, Estimate, wilson

# DeLong's variance rests on the misranked patients. With fewer than this it is often too small.
FEW_MISRANKED = 5


def binary_metrics(
    truth: ArrayLike, probability: ArrayLike, call: ArrayLike
) -> dict[str, Estimate]:
    """Give AUROC, AUPRC, F1, accuracy, sensitivity, specificity, PPV and NPV.

    `call` is 1, 0, or NaN for a patient with no call, who counts in AUROC and AUPRC only.
    Proportions have Wilson intervals. F1 is 2J / (1 + J) for the proportion
    J = TP / (TP + FP + FN), so its interval is Wilson's for J, carried through that formula.
    """
    positive, _ = _checked(truth, probability)
    calls = np.asarray(call, dtype=float)
    if calls.shape != positive.shape or not np.isin(calls[~np.isnan(calls)], (0, 1)).all():
        raise ValueError("call must hold 1, 0 or NaN for each patient")
    tp, fp = np.sum((calls == 1) & positive), np.sum((calls == 1) & ~positive)
    fn, tn = np.sum((calls == 0) & positive), np.sum((calls == 0) & ~positive)
    jaccard = wilson(tp, tp + fp + fn)
    return {
        "auroc": auroc(truth, probability),
        "auprc": auprc(truth, probability),
        "f1": Estimate(*(2 * j / (1 + j) for j in (jaccard.value, jaccard.low, jaccard.high))),
        "accuracy": wilson(tp + tn, tp + fp + fn + tn),
        "sensitivity": wilson(tp, tp + fn),
        "specificity": wilson(tn, tn + fp),
        "ppv": wilson(tp, tp + fp),
        "npv": wilson(tn, tn + fn),
    }


def auroc(truth: ArrayLike, score: ArrayLike) -> Estimate:
    """Give the area under the ROC curve, where a tie counts half. It needs both classes.

    The interval is DeLong's, on the logit scale. That one shrinks to a point as the ranking
    becomes perfect. So when the smaller class times min(area, 1 - area) is under 5, or DeLong's
    variance is zero, the interval is widened to hold Newcombe's score interval as well, which
    depends only on the area and the sizes of the classes.
    """
    positive, scores = _checked(truth, score)
    if positive.all() or not positive.any():
        return Estimate()
    cases, controls = _placements(positive, scores)
    area = float(cases.mean())
    variance = _delong_variance(cases, controls)
    limits = [area]
    if variance > 0:
        half = Z_95 * math.sqrt(variance) / (area * (1 - area))
        limits += [expit(logit(area) - half), expit(logit(area) + half)]
    misranked = min(len(cases), len(controls)) * min(area, 1 - area)
    if misranked < FEW_MISRANKED or not variance > 0:
        sizes = len(cases), len(controls)
        limits += [_newcombe_low(area, *sizes), 1 - _newcombe_low(1 - area, *sizes)]
    return Estimate(area, float(min(limits)), float(max(limits)))


def auprc(truth: ArrayLike, score: ArrayLike) -> Estimate:
    """Give the area under the precision-recall curve as average precision. It needs both classes.

    Average precision is a mean over the positive patients of a figure between 0 and 1. The
    interval is Wilson's, with those patients as the trials and a continuity correction. It errs on
    the wide side when positives are common.
    """
    positive, scores = _checked(truth, score)
    if positive.all() or not positive.any():
        return Estimate()
    cases = np.sort(scores[positive])
    found = len(cases) - np.searchsorted(cases, cases)
    called = len(scores) - np.searchsorted(np.sort(scores), cases)
    total, count = float(np.sum(found / called)), len(cases)
    low, high = (wilson(min(max(total + half, 0), count), count) for half in (-0.5, 0.5))
    return Estimate(total / count, low.low, high.high)


def roc_points(truth: ArrayLike, score: ArrayLike) -> tuple[Floats, Floats]:
    """Give the ROC curve's false positive rates and sensitivities, less points on an even run."""
    counts = _called(truth, score)
    bends = np.ones(counts.shape[1], dtype=bool)
    bends[1:-1] = np.diff(counts, 2).any(axis=0)
    with np.errstate(invalid="ignore"):
        wrong, right = np.pad(counts[:, bends], ((0, 0), (1, 0))) / counts[:, -1:]
    return wrong, right


def precision_recall_points(truth: ArrayLike, score: ArrayLike) -> tuple[Floats, Floats]:
    """Give the recall and the precision at each threshold, from the lowest."""
    wrong, right = _called(truth, score)[:, ::-1]
    recall = right / right[0] if right[0] else np.ones(len(right))
    return np.append(recall, 0.0), np.append(right / (right + wrong), 1.0)


def _called(truth: ArrayLike, score: ArrayLike) -> Floats:
    """The negatives and the positives (2, scores) at or above each score, from the highest."""
    positive, scores = _checked(truth, score)
    places = np.unique(-scores, return_inverse=True)[1]
    return np.cumsum([np.bincount(places, side) for side in (~positive, positive)], axis=1)


def delong_difference(truth: ArrayLike, a: ArrayLike, b: ArrayLike) -> tuple[Estimate, float]:
    """Give AUROC(a) - AUROC(b) on the same patients, and DeLong's two-sided p-value.

    Scores that rank the patients alike give p = 1. The interval and p are NaN where the
    variance cannot be estimated, as with one patient in a class.
    """
    positive, first = _checked(truth, a)
    _, second = _checked(truth, b)
    if positive.all() or not positive.any():
        return Estimate(), math.nan
    cases, controls = (
        one - other
        for one, other in zip(
            _placements(positive, first), _placements(positive, second), strict=True
        )
    )
    difference, variance = float(cases.mean()), _delong_variance(cases, controls)
    if variance == 0 and difference == 0:
        return Estimate(0.0, 0.0, 0.0), 1.0
    if not variance > 0:
        return Estimate(difference), math.nan
    error = math.sqrt(variance)
    low, high = max(difference - Z_95 * error, -1.0), min(difference + Z_95 * error, 1.0)
    return Estimate(difference, low, high), float(2 * ndtr(-abs(difference) / error))


def youden_threshold(truth: ArrayLike, probability: ArrayLike) -> float:
    """Give the threshold with the most sensitivity plus specificity. Positive is at or above it.

    It lies midway between two neighbouring scores. Of equally good thresholds, the one where
    sensitivity and specificity are closest wins. If all scores are equal, it is that score.
    """
    positive, scores = _checked(truth, probability)
    cases, controls = np.sort(scores[positive]), np.sort(scores[~positive])
    if not len(cases) or not len(controls):
        raise ValueError("a threshold needs patients of both classes")
    levels = np.unique(scores)
    if len(levels) == 1:
        return float(levels[0])
    # Both rates are scaled to whole numbers, so that ties are exact.
    sensitivity = (len(cases) - np.searchsorted(cases, levels[1:])) * len(controls)
    specificity = np.searchsorted(controls, levels[1:]) * len(cases)
    best = np.lexsort((abs(sensitivity - specificity), -(sensitivity + specificity)))[0]
    below, above = levels[best], levels[best + 1]
    return float(max((below + above) / 2, np.nextafter(below, above)))


def _checked(truth: ArrayLike, score: ArrayLike) -> tuple[NDArray[np.bool_], Floats]:
    labels, scores = np.asarray(truth, dtype=float), np.asarray(score, dtype=float)
    if labels.ndim != 1 or labels.shape != scores.shape:
        raise ValueError(f"truth has shape {labels.shape}, but the scores have {scores.shape}")
    if not np.isin(labels, (0, 1)).all() or not np.isfinite(scores).all():
        raise ValueError("each patient needs a truth of 0 or 1, and a finite score")
    return labels == 1, scores


def _placements(positive: NDArray[np.bool_], scores: Floats) -> tuple[Floats, Floats]:
    """For each positive and each negative, give the share of the other class ranked rightly."""

    def share_below(these: Floats, others: Floats) -> Floats:
        others = np.sort(others)
        below = np.searchsorted(others, these, "left") + np.searchsorted(others, these, "right")
        return below / (2 * len(others))

    cases, controls = scores[positive], scores[~positive]
    return share_below(cases, controls), share_below(-controls, -cases)


def _delong_variance(cases: Floats, controls: Floats) -> float:
    if min(len(cases), len(controls)) < 2:
        return math.nan
    return float(cases.var(ddof=1) / len(cases) + controls.var(ddof=1) / len(controls))


def _newcombe_low(area: float, cases: int, controls: int) -> float:
    """Find the true area that lies 1.96 of its own Hanley-McNeil standard errors below `area`."""

    def excess(true: float) -> float:
        shape = (1 - true) / (2 - true) + true / (1 + true)
        variance = true * (1 - true) * (1 + ((cases + controls) / 2 - 1) * shape)
        return area - true - Z_95 * math.sqrt(variance / (cases * controls))

    # An area of 1 is itself a root, so the search stops just short of it.
    return float(scipy.optimize.brentq(excess, 0, min(area, 1 - 1e-12))) if area > 0 else 0.0
