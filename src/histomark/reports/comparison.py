"""The report of `compare`, drawn from the files that it saved."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pydantic import BaseModel

from histomark.reports.manuscript import forest_figure, listed
from histomark.reports.page import (
    COLOURS,
    COLUMN_IN,
    GREY,
    figures_together,
    interval,
    save_figure,
    styled,
    wrapped,
    write_page,
)
from histomark.runtime.files import read_csv
from histomark.runtime.records import Record
from histomark.stats.metrics import precision_recall_points, roc_points

LEVEL = 0.05
METRIC_NAMES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "f1": "F1",
    "macro_auroc": "Macro AUROC",
    "spearman": "Spearman's correlation",
    "concordance": "Concordance",
}
METRIC_NAMES |= {
    f"{prefix}_{key}": f"{name} {words}"
    for key, name in METRIC_NAMES.items()
    for prefix, words in (("fold_mean", "within folds"), ("pooled", "pooled over folds"))
}
TEST_NAMES = {"delong": "DeLong", "bootstrap": "bootstrap", "jackknife": "jackknife"}
_ESTIMATES = ("value", "difference", "low", "high", "p", "p_adjusted", "fold_mean", "fold_sd")
_UNIT = (-0.02, 1.02)


class _Run(BaseModel):
    name: str
    recipe: str | None
    encoder: str | None
    training_patients: int
    notes: list[str]
    changes: list[str] = []
    patients: int = 0
    folds: int = 0
    hold_out_sites: bool = False

    @property
    def design(self) -> str:
        if not self.folds:
            return "no folds"
        return (
            f"{self.folds} folds{' of whole hospitals' if self.hold_out_sites else ' of patients'}"
        )


class ComparisonSummary(Record):
    """The `summary.json` of `compare`."""

    command: str = "compare"
    to_first: bool
    bootstraps: int
    seed: int
    kind: str
    target: dict[str, Any]
    patients: int
    positives: int | None
    runs: list[_Run]
    uneven_folds: bool
    same_folds: bool = True
    uncounted: int = 0


def verdicts(summary: ComparisonSummary, differences: pd.DataFrame) -> list[str]:
    """Say what the main test shows: of every pair if they are few, or else of those that differ."""
    main = _main(differences)
    shown = main if len(main) <= 3 else main[main["p_adjusted"] < LEVEL].head(10)
    lines, changes = [], {run.name: run.changes for run in summary.runs}

    def named(run: str, other: str) -> str:
        """A folder is often named after its recipe, so its changes go with it."""
        own = [change for change in changes[run] if change not in changes[other]]
        return f"{run} (with {listed(own)})" if own else run

    for row in shown.itertuples():
        gap = interval({"value": row.difference, "low": row.low, "high": row.high})
        finding = "cannot be tested against" if math.isnan(row.p) else "is not shown to differ from"
        if row.p_adjusted < LEVEL:
            finding = "is better than" if row.difference > 0 else "is worse than"
        p = f"{'adjusted ' if len(main) > 1 else ''}p {_p_value(row.p_adjusted, '= ')}"
        name = METRIC_NAMES[row.metric]
        run, against = named(row.run, row.against), named(row.against, row.run)
        lines.append(f"{run} {finding} {against}: {name} differs by {gap}, {p}.")
    if len(shown) < len(main):
        differing = (main["p_adjusted"] < LEVEL).sum()
        lines.append(f"After adjustment, {differing} of the {len(main)} pairs are shown to differ.")
    if any(run.patients > summary.patients for run in summary.runs):
        own = listed(f"{run.name} scored {run.patients}" for run in summary.runs)
        lines.append(f"These are the {summary.patients} patients whom all runs share: {own}.")
    if summary.uncounted:
        lines.append(
            f"Of the {summary.patients} patients, {summary.uncounted} do not count within folds, "
            "because the outcome does not vary in their fold."
        )
    if not summary.same_folds:
        own = listed(f"{run.name} has {run.design}" for run in summary.runs)
        lines.append(f"The folds differ, which may itself make a difference: {own}.")
    return lines


@figures_together
def write_report(out: Path) -> None:
    """Write `out/report.html` and its figures."""
    summary = ComparisonSummary.load(out / "summary.json")
    runs, differences, by_fold = (
        read_csv(out / f"{name}.csv", numbers=_ESTIMATES)
        for name in ("metrics", "differences", "by_fold")
    )
    main = _main(differences)
    metric = main["metric"].iloc[0]
    figures = []
    if summary.kind == "binary":
        scores = read_csv(out / "scores.csv", numbers=["truth", "probability"])
        figures += [
            (_curves(out, scores, "roc"), "ROC curves. The dotted line is chance."),
            (_curves(out, scores, "precision_recall"), "Precision and recall. Dotted: chance."),
        ]
    by_fold = by_fold[by_fold["metric"] == metric.removeprefix("fold_mean_")]
    if len(by_fold):
        caption = "Each grey line is one fold, and each dot a run's mean over the folds."
        figures.append((_folds(out, by_fold, METRIC_NAMES[metric]), caption))
    differences["p_text"] = differences["p"].map(_p_value)
    differences["adjusted_text"] = differences["p_adjusted"].map(_p_value)
    write_page(
        out / "report.html",
        "comparison.html",
        summary=summary,
        verdicts=verdicts(summary, differences),
        metrics={key: METRIC_NAMES[key] for key in runs["metric"].unique()},
        figures_of={(row["run"], row["metric"]): row for row in runs.to_dict("records")},
        folds=by_fold["fold"].nunique(),
        pairs=len(main),
        tests=[
            (METRIC_NAMES[key], TEST_NAMES[test], rows.assign(value=rows["difference"]))
            for (key, test), rows in differences.groupby(["metric", "test"], sort=False)
        ],
        forest=_forest(out, main, METRIC_NAMES[metric]),
        figures=figures,
    )


def _main(differences: pd.DataFrame) -> pd.DataFrame:
    """The first row's metric and test are the main ones."""
    kinds = differences[["metric", "test"]]
    return differences[(kinds == kinds.iloc[0]).all(axis=1)]


def _p_value(p: float, equals: str = "") -> str:
    return "undefined" if math.isnan(p) else "< 0.001" if p < 0.001 else f"{equals}{p:.3f}"


def _line(k: int) -> dict[str, Any]:
    dashes = ("-", "--", "-.", ":")[k // len(COLOURS) % 4]
    return {"color": COLOURS[k % len(COLOURS)], "linestyle": dashes}


def _short(name: str) -> str:
    return wrapped(name, 20, 1)


@styled
def _curves(out: Path, scores: pd.DataFrame, name: str) -> str:
    names = list(scores["run"].unique())
    figure = Figure(figsize=(COLUMN_IN, 3.2 + 0.18 * math.ceil(len(names) / 2)))
    axes = figure.subplots()
    is_roc = name == "roc"
    chance = [0, 1] if is_roc else [scores["truth"].mean()] * 2
    axes.plot([0, 1], chance, color=GREY, linestyle=":", linewidth=1)
    lines, points = [], []
    for k, (run, rows) in enumerate(scores.groupby("run", sort=False)):
        x, y = (roc_points if is_roc else precision_recall_points)(
            rows["truth"], rows["probability"]
        )
        lines += axes.plot(x, y, drawstyle="default" if is_roc else "steps-post", **_line(k))
        columns = ("false_positive_rate", "sensitivity") if is_roc else ("recall", "precision")
        points.append(pd.DataFrame({"run": run, columns[0]: x, columns[1]: y}))
    labels = ("1 − specificity", "Sensitivity") if is_roc else ("Recall", "Precision")
    axes.set(xlabel=labels[0], ylabel=labels[1], xlim=_UNIT, ylim=_UNIT)
    figure.legend(lines, list(map(_short, names)), loc="outside lower center", ncols=2)
    return save_figure(figure, out, name, pd.concat(points))


@styled
def _folds(out: Path, by_fold: pd.DataFrame, metric: str) -> str:
    names = list(by_fold["run"].unique())
    values = by_fold.pivot_table("value", "run", "fold", dropna=False).reindex(names)
    figure = Figure(figsize=(COLUMN_IN, 3.2 + 0.18 * math.ceil(len(names) / 2)))
    axes = figure.subplots()
    places = np.arange(len(names))
    colours = [_line(k)["color"] for k in range(len(names))]
    axes.plot(values.to_numpy(), places, color=GREY, linewidth=0.8, marker=".")
    axes.scatter(values.mean(axis=1), places, c=colours, s=70, zorder=3)
    axes.set_yticks(places, list(map(_short, names)))
    axes.set(xlabel=wrapped(metric, 30), ylim=(len(names) - 0.6, -0.4))
    return save_figure(figure, out, "folds", by_fold)


def _forest(out: Path, pairs: pd.DataFrame, metric: str) -> str:
    rows = pairs.assign(
        label=[
            f"{wrapped(r.run, 30, 1)} − {wrapped(r.against, 30, 1)}" for r in pairs.itertuples()
        ],
        value=pairs["difference"],
        mark=np.where(pairs["p_adjusted"] < LEVEL, "", "faint"),
    )
    return forest_figure(out, "differences", rows, f"Difference in {metric}", 0, digits=3)
