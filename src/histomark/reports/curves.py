"""Figures of a model's predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from histomark.arrays import Floats
from histomark.reports.page import COLOURS, GREY, PAGE_IN, save_figure, styled, wrapped
from histomark.stats.intervals import wilson
from histomark.stats.metrics import precision_recall_points, roc_points
from histomark.stats.performance import CALIBRATION_BINS, net_benefit

UNIT = (-0.02, 1.02)


@styled
def roc_figure(out: Path, curves: dict[str, tuple[Floats, Floats]], name: str = "roc") -> str:
    """One ROC curve for each labelled (truth, score)."""
    figure = Figure()
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    points = []
    lines: list[Line2D] = []
    for label, (truth, score) in curves.items():
        x, y = roc_points(truth, score)
        lines += axes.plot(x, y, linestyle="-" if len(lines) < len(COLOURS) else "--")
        points.append(pd.DataFrame({"curve": label, "false_positive_rate": x, "sensitivity": y}))
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=UNIT, ylim=UNIT)
    if len(curves) > 1:
        figure.set_figheight(3.2 + 0.17 * -(-len(curves) // 2))
        labels = [wrapped(label, 20, 1) for label in curves]
        figure.legend(lines, labels, loc="outside lower center", ncols=2)
    return save_figure(figure, out, name, pd.concat(points))


@styled
def precision_recall_figure(out: Path, truth: Floats, score: Floats) -> str:
    """The precision-recall curve, over the share of positives."""
    recall, precision = precision_recall_points(truth, score)
    figure = Figure()
    axes = figure.subplots()
    axes.axhline(truth.mean(), color=GREY, linestyle=":", linewidth=1)
    axes.step(recall, precision, where="post")
    axes.set(xlabel="Recall (sensitivity)", ylabel="Precision (PPV)", xlim=UNIT, ylim=UNIT)
    numbers = pd.DataFrame({"recall": recall, "precision": precision})
    return save_figure(figure, out, "precision_recall", numbers)


@styled
def spread_figure(out: Path, groups: dict[str, Floats], label: str, threshold: float | None) -> str:
    """How each group's scores are spread. A `label` of "Probability" fixes the range."""
    span = (0, 1) if label == "Probability" else None
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), 20, span)
    figure = Figure()
    axes = figure.subplots()
    counts = {label: np.histogram(values, edges)[0] for label, values in groups.items()}
    bars = [
        axes.stairs(count, edges, fill=True, alpha=0.55, color=colour)
        for count, colour in zip(counts.values(), COLOURS, strict=False)
    ]
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
    axes.set(xlabel=label, ylabel="Patients")
    axes.locator_params(axis="y", integer=True)
    labels = [wrapped(name, 40, 2) for name in counts]
    figure.legend(bars, labels, loc="outside upper center")
    numbers = pd.DataFrame({"from": edges[:-1], "to": edges[1:]} | counts)
    return save_figure(figure, out, "scores", numbers)


@styled
def reliability_figure(
    out: Path, truth: Floats, probability: Floats, *, is_probability: bool = True
) -> str:
    """The share of positives in ten bins: of equal width, or for a mere score of equal size."""
    place = probability if is_probability else pd.Series(probability).rank(pct=True) - 1e-9
    bins = np.minimum(np.asarray(place) * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    column = "probability" if is_probability else "score"
    numbers = pd.DataFrame(
        {column: probability[own].mean(), "patients": own.sum()}
        | wilson(truth[own].sum(), own.sum()).as_dict()
        for own in bins == np.unique(bins)[:, None]
    )
    figure = Figure()
    axes = figure.subplots()
    axes.vlines(numbers[column], numbers["low"], numbers["high"], linewidth=1)
    axes.plot(numbers[column], numbers["value"], "o", markersize=4)
    axes.set(xlabel="Score", ylabel="Observed share", ylim=UNIT)
    if is_probability:
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
        axes.set(xlabel="Predicted probability", xlim=UNIT)
    return save_figure(figure, out, "reliability", numbers)


@styled
def decision_figure(out: Path, truth: Floats, probability: Floats) -> str:
    """The net benefit of acting on the model, on every patient, or on none, at each threshold."""
    thresholds = np.arange(1, 100) / 100
    policies = {"Model": probability, "Everyone": np.ones(len(truth)), "Nobody": 0 * truth}
    numbers = {name: net_benefit(truth, each, thresholds) for name, each in policies.items()}
    figure = Figure()
    axes = figure.subplots()
    for (name, benefit), colour in zip(numbers.items(), (COLOURS[0], GREY, "black"), strict=True):
        axes.plot(thresholds, benefit, color=colour, linewidth=1.2, label=name)
    axes.set(xlabel="Threshold probability", ylabel="Net benefit", xlim=UNIT)
    axes.set_ylim(-0.15 * truth.mean(), 1.05 * truth.mean())
    figure.legend(loc="outside upper center", ncols=3)
    table = pd.DataFrame({"threshold": thresholds} | numbers).rename(columns=str.lower)
    return save_figure(figure, out, "decision_curve", table)


@styled
def agreement_figure(
    out: Path, truth: Floats, prediction: Floats, name: str, score: str | None = None
) -> str:
    """Predicted against true values. Another tool's `score` may be in units of its own."""
    figure = Figure()
    axes = figure.subplots()
    if score is None:
        axes.axline((truth.mean(), truth.mean()), slope=1, color=GREY, linestyle=":", linewidth=1)
    axes.scatter(truth, prediction, s=12, alpha=0.5, linewidths=0)
    axes.set(xlabel=wrapped(f"True {name}", 40), ylabel=wrapped(score or f"Predicted {name}", 36))
    numbers = pd.DataFrame({"truth": truth, "prediction": prediction})
    return save_figure(figure, out, "agreement", numbers)


@styled
def confusion_figure(out: Path, counts: pd.DataFrame) -> str:
    """Patients by true class (rows) and call (columns), shaded by their share of the row."""
    figure = Figure(figsize=(PAGE_IN, 5) if len(counts) > 6 else None)
    axes = figure.subplots()
    shares = counts.div(counts.sum(axis=1).clip(lower=1), axis=0).to_numpy()
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts.to_numpy()):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=colour)
    names = [wrapped(name, 16, 2 if len(counts) < 5 else 1) for name in counts.index]
    axes.set_xticks(np.arange(len(counts)) + 0.5, names, rotation=45, ha="right")
    axes.set_yticks(np.arange(len(counts)) + 0.5, names)
    axes.invert_yaxis()
    axes.set(xlabel="Forced call", ylabel="Truth")
    return save_figure(figure, out, "confusion", counts.rename_axis("true class").reset_index())
