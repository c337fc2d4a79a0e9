"""The report of `train`, `predict` and `evaluate`, drawn from the files that they saved."""

from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd

from histomark.encoders.table import saw_tcga
from histomark.mil.runs import Summary
from histomark.reports import curves
from histomark.reports.manuscript import forest_figure, listed, write_manuscript
from histomark.reports.methods import (
    enough_text,
    features_text,
    methods,
    recipe_text,
    write_model_card,
)
from histomark.reports.page import figures_together, interval, number, write_page
from histomark.reports.saved import HEADLINE_NAMES, Metrics, Saved
from histomark.reports.survival import kaplan_meier_figure
from histomark.runtime.files import read_csv
from histomark.stats.performance import CHANCE, HEADLINES

MOST_NAMED_SITES = 6


def findings(summary: Summary, metrics: Metrics, *, is_tcga: bool, sites: int) -> list[str]:
    """The sentences after the headline, the most damaging first."""
    sentences = []
    if count := summary.training_patients:
        sentences.append(
            f"An identifier or a slide is shared with the training cohort for {count} of these "
            "patients. If they trained the model, their results flatter it."
        )
    name = HEADLINES[summary.target.kind]
    if metrics and metrics[name]["value"] is None:
        sentences.append(
            "The outcome does not vary among these patients, so no ranking was scored."
        )
    elif metrics:
        if not _above(metrics[name], CHANCE[name]):
            sentences.append("This does not show that the model is better than chance.")
        if summary.command == "evaluate" and (metrics[name]["high"] or 1) < CHANCE[name]:
            sentences.append("The scores run against the outcome. If they should, add --reverse.")
        sentences += [_site(metrics, name, sites), _covariates(summary, metrics, name)]
        sentences += _hospitals(summary, metrics, name, sites)
    if changes := summary.changes:
        sentences.append(f"The recipe was changed: {listed(changes)}.")
    if summary.auxiliary:
        sentences.append(
            f"The model also learnt from the labels {listed(summary.auxiliary)}, which it does not "
            "need in order to predict. It may lean on how those look."
        )
    if summary.model_inputs:
        sentences.append(f"The model uses {', '.join(summary.model_inputs)} as well as the image.")
    if count := summary.doubted_patients:
        sentences.append(
            f"There is no call for {count} of these patients, who are unlike the training data or "
            "have too few tiles. Their scores should not be relied on."
        )
    sentences += _independence(summary, sites)
    saw = saw_tcga(summary.features.encoder or "") if summary.features else False
    if is_tcga and saw is not False:
        sentences.append(
            "The encoder was pretrained on TCGA slides, and this cohort is from TCGA."
            if saw
            else "This cohort is from TCGA, and the features do not say whether their encoder "
            "was pretrained on TCGA slides, as most open ones were."
        )
    return [*sentences, *summary.notes]


def _independence(summary: Summary, sites: int) -> list[str]:
    """What the model had and had not seen of these patients and their hospitals."""
    if summary.command == "evaluate":
        sentences = ["Whether these patients helped to make the scores cannot be checked here."]
        if summary.folds and sites > 1:
            apart = "keep hospitals apart" if summary.hold_out_sites else "share their hospitals"
            sentences.append(f"The table's {summary.folds} folds {apart}.")
        return sentences
    sentences, unseen = [], summary.unseen_sites
    if summary.command == "train":
        new = "them or their site" if summary.hold_out_sites else "them"
        sentences.append(f"Each patient was predicted by a model that had not seen {new}.")
        if not unseen:
            sentences.append("Performance on an independent cohort was not tested.")
    if unseen is None or (summary.command == "train" and not summary.test_patients):
        return sentences
    who = "the patients who were set aside" if summary.test_patients else "these patients"
    if not unseen:
        return [*sentences, f"The hospitals of {who} also gave the model training patients."]
    named = f" ({listed(unseen)})" if len(unseen) <= MOST_NAMED_SITES else ""
    every = summary.test_sites or sites
    which = f"{len(unseen)} of the {every} hospitals" if every > len(unseen) else "Every hospital"
    verb = "were" if 1 < len(unseen) < every else "was"
    return [*sentences, f"{which} of {who} {verb} unseen in training{named}."]


def _hospitals(summary: Summary, metrics: Metrics, name: str, sites: int) -> list[str]:
    mean, new = (metrics.get(f"{key}_{name}") for key in ("across_sites", "new_site"))
    if mean is None or new is None:
        return []
    pooled = f"{len(summary.pooled_sites)} of the {sites} hospitals"
    sentence = f"Pooled over {pooled}, {HEADLINE_NAMES[name]} is {interval(mean)}."
    if new["low"] is None:
        return [f"{sentence} The range to expect at a new hospital needs three or more."]
    hopeful = summary.command == "evaluate" and summary.folds > 0 and not summary.hold_out_sites
    if summary.command == "predict" and summary.unseen_sites is not None:
        hopeful = not set(summary.pooled_sites) <= set(summary.unseen_sites)
    return [
        f"{sentence} At a new hospital, expect {number(new['low'])} to {number(new['high'])}"
        + (", or less, since some of these hospitals trained the model." if hopeful else ".")
    ]


def _site(metrics: Metrics, name: str, sites: int) -> str:
    if sites < 2:
        return "No effect of the hospital was tested: that needs patients of two or more sites."
    alone, label = metrics.get(f"site_{name}"), HEADLINE_NAMES[name]
    if not _defined(alone):
        return "There are too few patients to test for an effect of the hospital."
    within, added = metrics.get(f"within_site_{name}"), metrics.get(f"added_to_site_{name}")
    if _defined(within):
        beyond = _above(within, 0.5)
        detail = f"within sites the model's {label} is {interval(within)}"
    elif _defined(added):
        beyond, detail = _above(added, 0), f"the model adds {interval(added)} to that"
    else:
        beyond = _above(metrics[name], CHANCE[name])
        detail = "the model could not be compared with it"
    figures = f"The site alone gives {label} {interval(alone)}, and {detail}."
    if _above(alone, CHANCE[name]) and not beyond:
        return f"The site alone can explain this result: nothing more was shown. {figures}"
    return figures


def _covariates(summary: Summary, metrics: Metrics, name: str) -> str:
    if not summary.covariates:
        return "No comparison with subtype or other clinical facts was made (see --covariates)."
    columns, added = " and ".join(summary.covariates), metrics.get(f"added_to_covariate_{name}")
    if not _defined(added):
        return f"There are too few patients to compare the model with {columns} alone."
    alone = interval(metrics[f"covariate_{name}"])
    source = "image" if summary.features else "score"
    verdict = "holds" if _above(added, 0) else "was not shown to hold"
    return (
        f"With {columns} alone, {HEADLINE_NAMES[name]} is {alone}. "
        f"The {source} adds {interval(added)}, so it {verdict} information beyond that."
    )


def _defined(estimate: dict[str, Any] | None) -> TypeGuard[dict[str, Any]]:
    return estimate is not None and estimate["value"] is not None


def _above(estimate: dict[str, Any], chance: float) -> bool:
    """Whether the interval, as it is printed, lies above chance."""
    return estimate["low"] is not None and float(number(estimate["low"])) > chance


METRIC_NAMES = HEADLINE_NAMES | {
    "auprc": "AUPRC",
    "f1": "F1",
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "pearson": "Pearson's r",
    "r2": "R²",
    "mae": "mean absolute error",
    "rmse": "root mean square error",
    "brier": "Brier score",
    "calibration_error": "calibration error (ten bins)",
}
Figures = list[tuple[str, str]]


@figures_together
def write_report(run: Saved) -> None:
    """Write `report.html`, its figures, the methods, and for a trained model its card."""
    summary, out = run.summary, run.out
    is_tcga = bool(run.predictions["patient"].str.upper().str.startswith("TCGA").any())
    found = findings(summary, run.metrics, is_tcga=is_tcga, sites=len(run.sites))
    cohort = read_csv(out / "characteristics.csv")
    write_page(
        out / "report.html",
        "validation.html",
        run=run,
        summary=summary,
        target=summary.target,
        findings=found,
        metrics=run.metrics,
        headline=run.headline,
        names=METRIC_NAMES,
        strata=[(name, rows.to_dict("records")) for name, rows in _levels(run)],
        figures=_figures(run),
        forest=_forest(run),
        enough=enough_text(summary),
        recipe=recipe_text(summary),
        features=features_text(summary),
        manuscript=write_manuscript(out, methods(run), run.stages, cohort),
    )
    if summary.command == "train":
        write_model_card(run, found)


def _levels(run: Saved) -> list[tuple[str, pd.DataFrame]]:
    return list(run.strata.groupby("column", sort=False))


def _forest(run: Saved) -> str | None:
    """Each hospital's figure, where the model was not cross-validated across them."""
    summary, name = run.summary, run.headline
    rows = dict(_levels(run)).get("site")
    if rows is None or (summary.command == "train" and not summary.hold_out_sites):
        return None
    rows = rows.iloc[np.argsort(-rows["patients"].astype(int).to_numpy(), kind="stable")]
    state = "events" if summary.target.event else "positive"
    details = [
        f"n = {row.patients}" + (f", {row.positives} {state}" if row.positives else "")
        for row in rows.itertuples()
    ]
    marks = np.where(rows["level"].isin(summary.pooled_sites), "", "faint")
    lines = rows[["value", "low", "high"]].assign(label=rows["level"], detail=details, mark=marks)
    pooled = [
        {"label": label, "detail": "", "mark": mark} | run.metrics[key]
        for label, mark, key in (
            ("Random-effects summary", "summary", f"across_sites_{name}"),
            ("Range at a new hospital", "range", f"new_site_{name}"),
        )
        if run.metrics.get(key, {}).get("low") is not None
    ]
    table = pd.DataFrame([*lines.to_dict("records"), *pooled])
    label = HEADLINE_NAMES[name]
    label = f"{label[0].upper()}{label[1:]} (95% interval)"
    return forest_figure(run.out, "hospitals", table, label, CHANCE[name])


def _figures(run: Saved) -> Figures:
    out, summary = run.out, run.summary
    if len(run.scored):
        draw = {"binary": _binary, "multiclass": _classes, "regression": _values}
        return draw.get(summary.target.kind, _risks)(out, summary, run.scored)
    if summary.target.kind == "multiclass":
        return []
    (column,) = run.score_columns
    groups = {"All patients": run.predicted[column].to_numpy()}
    return [(curves.spread_figure(out, groups, column.title(), summary.threshold), "The scores.")]


def _binary(out: Path, summary: Summary, scored: pd.DataFrame) -> Figures:
    name, classes = summary.target.name, summary.target.classes
    column = "probability" if "probability" in scored else "score"
    pair = (scored["truth"] == classes[1]).to_numpy(float), scored[column].to_numpy()
    groups = {f"{name} = {level}": pair[1][pair[0] == code] for code, level in enumerate(classes)}
    figures = []
    if both := scored["truth"].nunique() == 2:
        figures += [
            (curves.roc_figure(out, {"model": pair}), "ROC curve. The dotted line is chance."),
            (curves.precision_recall_figure(out, *pair), "Precision and recall. Dotted: chance."),
        ]
    spread = curves.spread_figure(out, groups, column.title(), summary.threshold)
    dashes = " The dashed line is the threshold." * (summary.threshold is not None)
    figures.append((spread, f"Each class's scores.{dashes}"))
    if column == "score":
        share = curves.reliability_figure(out, *pair, is_probability=False)
        return [*figures, (share, "Positive patients by tenth of the score, with 95% intervals.")]
    caption = "Calibration, with 95% intervals. Dotted: perfect."
    figures.append((curves.reliability_figure(out, *pair), caption))
    caption = "Decision curve. The model helps at thresholds where it lies above both other lines."
    return figures + ([(curves.decision_figure(out, *pair), caption)] if both else [])


def _classes(out: Path, summary: Summary, scored: pd.DataFrame) -> Figures:
    classes = summary.target.classes
    counts = pd.crosstab(scored["truth"], scored["forced_call"])
    counts = counts.reindex(index=classes, columns=classes, fill_value=0)
    figures = [(curves.confusion_figure(out, counts), "Patients by true class and forced call.")]
    pairs = {
        name: ((scored["truth"] == name).to_numpy(float), scored[f"probability_{name}"].to_numpy())
        for name in classes
        if name in set(scored["truth"])
    }
    if len(pairs) > 1:
        figures.insert(0, (curves.roc_figure(out, pairs), "Each class against the rest."))
    return figures


def _values(out: Path, summary: Summary, scored: pd.DataFrame) -> Figures:
    pair = scored["truth"].to_numpy(), scored["prediction"].to_numpy()
    figure = curves.agreement_figure(out, *pair, summary.target.name, summary.score)
    if summary.score:
        return [(figure, "Each patient.")]
    return [(figure, "Each patient. The dotted line is perfect agreement.")]


def _risks(out: Path, summary: Summary, scored: pd.DataFrame) -> Figures:
    cut, why = 0, "a risk of 0, which is the training patients' mean"
    if summary.command == "evaluate":
        cut, why = scored["risk"].median(), "their median score"
    higher = scored["risk"] > cut
    sides = {"Lower risk": scored[~higher], "Higher risk": scored[higher]}
    groups = {label: (rows["time"], rows["event"]) for label, rows in sides.items()}
    figure = kaplan_meier_figure(out, "survival", groups, summary.target.name)
    return [(figure, f"Patients split at {why}.")]


def write_index(out: Path) -> None:
    """Write `out/report.html` from the folders that `runs.csv` names."""
    rows, values = [], []
    for run in read_csv(out / "runs.csv")["run"]:
        saved = Saved(out / run)
        target, metrics, name = saved.summary.target, saved.metrics, saved.headline
        found = {"held out": metrics.get(name), "test split": metrics.get(f"test_{name}")}
        rows.append({"run": run, "metric": HEADLINE_NAMES[name], "estimates": found})
        values += [(target.name, side, e["value"]) for side, e in found.items() if e]
    table = pd.DataFrame(values, columns=["target", "side", "value"]).astype({"value": float})
    repeats = table.groupby(["target", "side"], sort=False)["value"].agg(["count", "mean", "std"])
    write_page(
        out / "report.html",
        "run_index.html",
        rows=rows,
        sides=table["side"].unique(),
        repeats=repeats[repeats["count"] > 1].reset_index().to_dict("records"),
    )
