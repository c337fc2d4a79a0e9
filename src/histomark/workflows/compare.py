"""`compare`: runs on the same patients, side by side, with paired differences."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histomark.reports.comparison import FIGURES, verdicts, write_report
from histomark.runtime.errors import InputError
from histomark.runtime.files import write_csv, write_json
from histomark.runtime.fingerprints import file_digest
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import as_paths
from histomark.stats.intervals import Estimate
from histomark.stats.metrics import binary_metrics
from histomark.stats.paired import Floats, bootstrap_estimate, holm, interval_p, resample
from histomark.stats.performance import HEADLINES, headline, headline_difference, mean_estimate
from histomark.workflows.scored_runs import ScoredRun, read_runs

RESULTS = (
    *("metrics.csv", "differences.csv", "by_fold.csv", "scores.csv", "summary.json"),
    "report.html",
    *(f"figures/{name}.{kind}" for name in FIGURES for kind in ("svg", "csv")),
)
BOOTSTRAP_LIMITS = (200, 100_000)

MAIN_TESTS = {"binary": "delong", "survival": "jackknife"}  # as `headline_difference` makes them

Draws = dict[tuple[str, str], tuple[float, Floats]]  # (run, metric): its value and its resamples
Folds = dict[str, NDArray[np.bool_]]


@dataclass(frozen=True, eq=False)
class Comparison:
    """`metrics` has a row for each run and metric, and `differences` for each pair and test."""

    folder: Path
    metrics: pd.DataFrame
    differences: pd.DataFrame

    def __str__(self) -> str:
        return "\n".join(verdicts(self.differences))


def compare(
    runs: Iterable[str | Path],
    out: str | Path,
    *,
    to_first: bool = False,
    bootstraps: int = 2000,
    seed: int = 0,
    overwrite: bool = False,
) -> Comparison:
    """Compare every pair of runs or, with `to_first`, each run with the first.

    The runs must share their patients, labels and folds. A difference is the later run's figure
    less the earlier one's. P-values are adjusted over the pairs by Holm's method.
    """
    out, (fewest, most) = Path(out), BOOTSTRAP_LIMITS
    if not fewest <= bootstraps <= most or seed < 0:
        raise InputError(f"Give --bootstraps from {fewest} to {most:,}, and --seed from 0 up.")
    scored = read_runs(as_paths(runs))
    if (out / "predictions.csv").exists() or (out / "runs.csv").exists():
        raise InputError(f"{out} holds a run, whose report would be replaced. Choose another -o.")
    settings = {"to_first": to_first, "bootstraps": bootstraps, "seed": seed}
    digests = [[run.name, file_digest(run.folder / "predictions.csv")] for run in scored]
    claim(out, "compare", settings | {"runs": digests}, results=RESULTS, overwrite=overwrite)

    first = scored[0]
    folds = first.fold_members()
    # Folds of unlike prevalence shift each other's scores, which lowers a pooled figure.
    within = folds if any(run.summary.get("uneven_folds") for run in scored) else {}
    pairs = [(a, b) for a, b in combinations(scored, 2) if a is first or not to_first]
    differences = _differences(pairs, within, _draws(scored, bootstraps, seed))
    tables = [_run_tables(run, folds, within=bool(within)) for run in scored]
    table, by_fold = (pd.concat(parts, ignore_index=True) for parts in zip(*tables, strict=True))

    clear(out, RESULTS)
    write_csv(out / "metrics.csv", table)
    write_csv(out / "differences.csv", differences)
    write_csv(out / "by_fold.csv", by_fold)
    scores = [run.truth.join(run.scores).assign(run=run.name).reset_index() for run in scored]
    write_csv(out / "scores.csv", pd.concat(scores))
    write_json(out / "summary.json", settings | _summary(scored) | {"uneven_folds": bool(within)})
    write_report(out)
    return Comparison(out, table, differences)


def _headline_name(run: ScoredRun) -> str:
    return "macro_auroc" if run.kind == "multiclass" else HEADLINES[run.kind]


def _estimates(run: ScoredRun, rows: NDArray[np.bool_] | slice) -> dict[str, Estimate]:
    """Give these patients' figures as the run's own report does, the main one first."""
    truth, scores = (part[rows] for part in run.arrays)
    if run.kind != "binary":
        return {_headline_name(run): headline(run.kind, truth, scores)}
    found = binary_metrics(truth[:, 0], *run.scores.to_numpy(float)[rows].T)
    return {metric: found[metric] for metric in run.measures()}


def _run_tables(run: ScoredRun, folds: Folds, *, within: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give a run's rows of `metrics.csv` and of `by_fold.csv`."""
    estimates = _estimates(run, slice(None))
    per_fold = {fold: _estimates(run, rows) for fold, rows in folds.items()}
    by_fold = pd.DataFrame(
        [
            (run.name, metric, fold, int(rows.sum()), per_fold[fold][metric].value)
            for metric in estimates
            for fold, rows in folds.items()
        ],
        columns=["run", "metric", "fold", "patients", "value"],
    ).astype({"value": float})
    if within:
        name = _headline_name(run)
        mean = _fold_mean([found[name] for found in per_fold.values()], folds)
        estimates = {f"fold_mean_{name}": mean} | estimates
    rows = []
    for metric, estimate in estimates.items():
        values = by_fold.loc[by_fold["metric"] == metric.removeprefix("fold_mean_"), "value"]
        spread = {"fold_mean": values.mean(), "fold_sd": values.std(), "folds": values.count()}
        rows.append({"run": run.name, "metric": metric} | estimate.as_dict() | spread)
    return pd.DataFrame(rows), by_fold


def _fold_mean(estimates: Sequence[Estimate], folds: Folds) -> Estimate:
    return mean_estimate(estimates, [int(rows.sum()) for rows in folds.values()])


def _draws(runs: Sequence[ScoredRun], bootstraps: int, seed: int) -> Draws:
    measures = {(run.name, key): how for run in runs for key, how in run.measures().items()}
    if not measures:
        return {}
    classes = runs[0].truth["truth"]
    resampled = resample(list(measures.values()), classes, bootstraps, seed)
    return {
        key: (float(measure(np.ones((1, len(classes))))[0]), values)
        for (key, measure), values in zip(measures.items(), resampled, strict=True)
    }


def _differences(
    pairs: Sequence[tuple[ScoredRun, ScoredRun]], within: Folds, draws: Draws
) -> pd.DataFrame:
    """Test each pair, the main test first: in the folds `within`, or else in all patients."""
    rows = []
    for base, run in pairs:
        arrays, name = (*run.arrays, base.arrays[1]), _headline_name(run)
        gaps = {name: headline_difference(run.kind, *arrays)}
        if within:
            parts = ([array[own] for array in arrays] for own in within.values())
            each = [headline_difference(run.kind, *part) for part in parts]
            gaps = {f"fold_mean_{name}": _fold_mean(each, within)} | gaps
        main = MAIN_TESTS.get(run.kind, "bootstrap")
        tests = {(metric, main): (gap, interval_p(gap)) for metric, gap in gaps.items()}
        for metric in run.measures():
            (value, drawn), (other, paired) = draws[run.name, metric], draws[base.name, metric]
            tests[metric, "bootstrap"] = bootstrap_estimate(value - other, drawn - paired)
        rows += [
            (run.name, base.name, metric, test, found.value, found.low, found.high, p)
            for (metric, test), (found, p) in tests.items()
        ]
    columns = ["run", "against", "metric", "test", "difference", "low", "high", "p"]
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(p_adjusted=table.groupby(["metric", "test"])["p"].transform(holm))


def _summary(runs: Sequence[ScoredRun]) -> dict[str, Any]:
    first = runs[0]
    return {
        "command": "compare",
        "kind": first.kind,
        "target": first.summary["target"],
        "patients": len(first.truth),
        "positives": int(first.truth.iloc[:, -1].sum())
        if first.kind in ("binary", "survival")
        else None,
        "runs": [
            {
                "name": run.name,
                "recipe": (run.summary.get("recipe") or {}).get("name"),
                "encoder": (run.summary.get("features") or {}).get("encoder"),
                "training_patients": run.summary.get("training_patients", 0),
                "notes": run.summary.get("notes", []),
            }
            for run in runs
        ],
    }
