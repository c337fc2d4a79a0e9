"""The metrics of every kind of target, from truth (n, columns) and scores (n, outputs).

Truth is a class number, a value, or time and event. Scores are class probabilities, a value
or a risk. Bootstrap intervals resample patients with a fixed seed. A resample is a row of
weights, as in `paired`, so patients are sorted once and not once a resample.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from histomark.stats.intervals import Z_95, Estimate
from histomark.stats.metrics import auroc, delong_difference
from histomark.stats.paired import Measure, weighted_auroc, weighted_spearman
from histomark.stats.survival import concordance, concordance_difference

Floats = NDArray[np.floating]

RESAMPLES = 1000
CALIBRATION_BINS = 10
_WEIGHTS_AT_ONCE = 60_000  # small enough for the processor's cache
HEADLINES = {
    "binary": "auroc",
    "multiclass": "auroc",
    "regression": "spearman",
    "survival": "concordance",
}
CHANCE = {"auroc": 0.5, "spearman": 0.0, "concordance": 0.5}


def headline(kind: str, truth: Floats, scores: Floats) -> Estimate:
    """How well the scores rank the patients: AUROC, its mean over classes, Spearman's ρ, or C."""
    if kind == "binary":
        return auroc(truth[:, 0], scores[:, 1])
    if kind == "survival":
        return concordance(truth[:, 0], truth[:, 1], scores[:, 0])
    return _bootstrap(_ranking(kind, truth, scores), len(truth))


def headline_difference(kind: str, truth: Floats, a: Floats, b: Floats) -> Estimate:
    """The headline of `a` less that of `b`, with an interval for the same patients."""
    if kind == "binary":
        return delong_difference(truth[:, 0], a[:, 1], b[:, 1])[0]
    if kind == "survival":
        return concordance_difference(truth[:, 0], truth[:, 1], a[:, 0], b[:, 0])
    first, second = _ranking(kind, truth, a), _ranking(kind, truth, b)
    return _bootstrap(lambda weights: first(weights) - second(weights), len(truth))


def mean_estimate(estimates: Sequence[Estimate], sizes: Sequence[int]) -> Estimate:
    """The weighted mean of estimates from separate patients. Undefined ones take no part.

    Each side of the interval is combined from the same side of theirs, so it keeps their skew.
    """
    table = np.array([(e.value, e.value - e.low, e.high - e.value) for e in estimates])
    known = ~np.isnan(table[:, 0])
    if not known.any():
        return Estimate()
    weights = np.array(sizes)[known] / np.array(sizes)[known].sum()
    value = float(weights @ table[known, 0])
    below, above = np.sqrt(weights**2 @ table[known, 1:] ** 2).tolist()
    return Estimate(value, value - below, value + above)


def within_auroc(truth: Floats, score: Floats, groups: NDArray[np.integer]) -> Estimate:
    """AUROC over the pairs of a positive and a negative patient from one group.

    What the groups alone tell cannot raise it. Patients are resampled as Poisson counts.
    """
    counts = np.random.default_rng(0).poisson(size=(RESAMPLES + 1, len(truth))).astype(float)
    counts[0] = 1
    right, pairs = np.zeros(len(counts)), np.zeros(len(counts))
    for group in np.unique(groups):
        cases, controls = ((groups == group) & (truth == label) for label in (1, 0))
        ordered = (1 + np.sign(score[cases, None] - score[controls])) / 2
        right += ((counts[:, cases] @ ordered) * counts[:, controls]).sum(1)
        pairs += counts[:, cases].sum(1) * counts[:, controls].sum(1)
    with np.errstate(invalid="ignore"):
        return _percentiles(right / pairs)


def regression_metrics(truth: Floats, prediction: Floats) -> dict[str, Estimate]:
    """Pearson's r, the share of variance explained, and the mean absolute and RMS errors."""
    error, count = prediction - truth, len(truth)

    def covariance(weights: Floats, a: Floats, b: Floats) -> Floats:
        a, b = (values - (weights @ values / count)[:, None] for values in (a, b))
        return np.einsum("ij,ij,ij->i", weights, a, b) / count

    def pearson(weights: Floats) -> Floats:
        spreads = covariance(weights, truth, truth) * covariance(weights, prediction, prediction)
        return covariance(weights, truth, prediction) / np.sqrt(spreads)

    measures: dict[str, Measure] = {
        "pearson": pearson,
        "r2": lambda weights: 1 - weights @ error**2 / count / covariance(weights, truth, truth),
        "mae": lambda weights: weights @ np.abs(error) / count,
        "rmse": lambda weights: np.sqrt(weights @ error**2 / count),
    }
    return {name: _bootstrap(measure, count) for name, measure in measures.items()}


def brier(truth: Floats, probabilities: Floats) -> Estimate:
    """Half the squared distance to the true class, which for two classes is the usual score."""
    errors = ((probabilities - np.eye(probabilities.shape[1])[truth.astype(int)]) ** 2).sum(1) / 2
    return _bootstrap(lambda weights: weights @ errors / len(truth), len(truth))


def calibration_error(truth: Floats, probability: Floats) -> Estimate:
    """The mean gap between probability and observed share, over ten bins of equal width.

    The gap is never negative, so noise raises it and resampling raises it again. The interval
    is therefore centred on the value, with the bootstrap's standard error.
    """
    bins = np.minimum(probability * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    gaps = np.eye(CALIBRATION_BINS)[bins] * (truth - probability)[:, None]
    values = _resample(lambda weights: np.abs(weights @ gaps).sum(1) / len(truth), len(truth))
    value, half = float(values[0]), Z_95 * float(values[1:].std())
    return Estimate(value, max(value - half, 0), min(value + half, 1))


def _bootstrap(measure: Measure, patients: int) -> Estimate:
    return _percentiles(_resample(measure, patients)) if patients else Estimate()


def _resample(measure: Measure, patients: int) -> Floats:
    """The measure of the patients themselves, then of each resample."""
    rng, figures = np.random.default_rng(0), []
    step = max(1, _WEIGHTS_AT_ONCE // patients)
    for start in range(0, RESAMPLES + 1, step):
        drawn = rng.integers(patients, size=(min(step, RESAMPLES + 1 - start), patients))
        if start == 0:
            drawn[0] = np.arange(patients)
        drawn += patients * np.arange(len(drawn))[:, None]
        weights = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        with np.errstate(invalid="ignore", divide="ignore"):
            figures.append(measure(weights.astype(float)))
    return np.concatenate(figures)


def _percentiles(values: Floats) -> Estimate:
    defined = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]):
        return Estimate()
    low, high = np.quantile(defined, [0.025, 0.975]).tolist()
    # A handful of patients can give the same value in every resample, which is no certainty.
    return Estimate(float(values[0]), *((low, high) if high > low else (math.nan, math.nan)))


def _ranking(kind: str, truth: Floats, scores: Floats) -> Measure:
    if kind == "regression":
        return lambda weights: weighted_spearman(truth[:, 0], scores[:, 0], weights)
    present = np.unique(truth[:, 0]).astype(int)
    classes = [((truth[:, 0] == label).astype(float), scores[:, label]) for label in present]
    return lambda weights: np.mean([weighted_auroc(*one, weights) for one in classes], axis=0)
