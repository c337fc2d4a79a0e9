"""The methods paragraph of a model's validation, and its model card, from what the run saved."""

import re
from collections.abc import Iterator, Sequence

from histomark.encoders.local import shared_name
from histomark.mil.runs import MODEL_CARD, Summary
from histomark.reports.manuscript import counted, listed, software
from histomark.reports.page import interval
from histomark.reports.saved import HEADLINE_NAMES, Saved
from histomark.runtime.files import write_text
from histomark.stats.meta import FEWEST

_PARTS = {
    "linear": "a ridge-penalised linear model of each slide's mean feature",
    "kernel": "a Gaussian-kernel model of the mean feature",
    "abmil": "attention-based multiple-instance learning (Ilse et al. 2018)",
}
_MEASURES = {
    "binary": "the area under the ROC curve (AUROC), with a 95% interval by DeLong's method on the "
    "logit scale (DeLong et al. 1988)",
    "multiclass": "the mean over classes of the one-against-rest area under the ROC curve (AUROC), "
    "with a 95% jackknife interval",
    "regression": "Spearman's correlation, with a 95% jackknife interval",
    "survival": "Harrell's concordance (Harrell et al. 1982), with a 95% jackknife interval",
}


def recipe_text(summary: Summary) -> str:
    """The recipe's name and description. A changed recipe is described by its changes."""
    if (recipe := summary.recipe) is None:
        return f"the scores in column {summary.score}"
    if summary.changes:
        return f"{recipe.name}, changed to {listed(summary.changes)}"
    return f"{recipe.name}: {recipe.description}" if recipe.description else recipe.name


def features_text(summary: Summary) -> str:
    """What a slide was turned into."""
    if (features := summary.features) is None:
        return ""
    if features.tool == "table":
        return f"{features.width} features from a table"
    encoder = shared_name(features.encoder) if features.encoder else "an unnamed encoder"
    text = f"{features.width} features from {encoder}{', fine-tuned' * summary.reads_pixels}"
    if features.tiles:
        return f"{text}, in tiles of {features.tiles.size_um:g} µm"
    return f"{text}, in tiles of {features.tiling}" if features.tiling else text


def target_text(summary: Summary) -> str:
    """The outcome, in the table's own words."""
    target = summary.target
    if target.kind == "binary":
        return f"{target.name} ({target.classes[1]} against {target.classes[0]})"
    if target.classes:
        return f"{target.name} ({listed(target.classes)})"
    return f"the time to {target.event} ({target.name})" if target.event else target.name


def methods(run: Saved) -> list[str]:
    """The sentences of the paragraph."""
    sentences = [*_patients(run), *_model(run.summary), *_validation(run.summary)]
    if run.metrics:
        sentences += [*_measures(run), *_calls(run), *_baselines(run)]
    return [*sentences, software(run.summary.software)]


def _patients(run: Saved) -> Iterator[str]:
    summary, considered = run.summary, run.stages[0].count
    slides = f" with {counted(run.slides, 'slide')}" if run.slides else ""
    what = {"train": "took part in cross-validation", "predict": "had a prediction"}
    yield (
        f"Of {counted(considered, 'patient')} considered, {len(run.predicted)}{slides} "
        f"{what.get(summary.command, 'had a score')}. The outcome was {target_text(summary)}."
    )
    if run.metrics:
        known = f"It was known for {counted(len(run.scored), 'patient')}"
        known += f" from {counted(len(run.sites), 'hospital')}" if run.sites else ""
        if summary.target.kind in ("binary", "survival"):
            state = "had an event" if summary.target.event else "were positive"
            known += f", of whom {run.positives(run.scored)} {state}"
        yield f"{known}."
    if summary.training_patients:
        yield f"The model had been trained on {summary.training_patients} of these patients."


def _model(summary: Summary) -> Iterator[str]:
    if summary.recipe is None:
        side = "lower" if summary.reverse else "higher"
        meaning = {"binary": "the positive class", "survival": "an earlier event"}
        yield (
            f"Scores were taken from the column {summary.score}, in which {side} values indicate "
            f"{meaning.get(summary.target.kind, 'a higher outcome')}."
        )
        return
    unit = "slide" if summary.one_vector else "tile"
    yield f"Each {unit} was described by {features_text(summary)}."
    names = [name.removesuffix("-0.1.0") for name, _ in summary.parts]
    names = names[: -1 if summary.model_inputs else None]
    parts = listed(_PARTS.get(name, f"the aggregator {name}") for name in names)
    changes = f", changed to {listed(summary.changes)}" if summary.changes else ""
    yield (
        f"The model (recipe {summary.recipe.name}{changes}) was "
        f"{'a weighted blend of ' * (len(names) > 1)}{parts}."
    )
    if summary.model_inputs:
        yield f"A ridge-penalised model of {listed(summary.model_inputs)} was blended with it."
    if summary.auxiliary:
        yield (
            f"In each fold, the training patients' outcome was predicted from "
            f"{listed(summary.auxiliary)} by a cross-fitted ridge-penalised model, and the image "
            f"model was fitted to a mixture of that prediction "
            f"({summary.recipe.optimiser.auxiliary_share:.0%}) and the outcome. These labels took "
            "no part in prediction."
        )
    yield "A patient's score was the mean over their slides."


def _validation(summary: Summary) -> Iterator[str]:
    design = "with each hospital wholly in one fold" if summary.hold_out_sites else "by patient"
    if summary.command == "predict":
        yield f"The model, an ensemble of {summary.folds} fold models, was applied unchanged."
    elif summary.command == "evaluate" and summary.folds:
        yield f"The scores came from {summary.folds} folds of cross-validation, {design}."
    elif summary.command == "train":
        design += "" if summary.uneven_folds else " and stratified by outcome"
        yield (
            f"It was cross-validated in {summary.folds} folds, {design} (seed {summary.seed}). All "
            "tuning and calibration used inner folds of each fold's training patients."
        )
    if summary.test_patients:
        yield (
            f"A further {summary.test_patients} patients were set aside beforehand, to test the "
            "ensemble of the fold models."
        )
    if unseen := summary.unseen_sites:
        yield f"The model had seen no patient from {len(unseen)} of these patients' hospitals."


def _measures(run: Saved) -> Iterator[str]:
    summary = run.summary
    yield f"Discrimination was measured by {_MEASURES[summary.target.kind]}."
    if run.by_fold:
        yield (
            f"It was computed within folds and averaged by their sizes, over "
            f"{counted(len(run.counted), 'patient')}."
        )
    if summary.folds and summary.command != "predict":
        yield "Intervals were widened by √2, because the folds train on each other's test patients."
    if summary.target.kind == "binary" and "brier" in run.metrics:
        yield (
            "Probabilities were assessed by the Brier score, a calibration plot and a decision "
            "curve (Vickers and Elkin 2006)."
        )
    if summary.pooled_sites:
        scale = "Fisher's" if run.headline == "spearman" else "the logit"
        yield (
            f"The figures of {len(summary.pooled_sites)} hospitals with {enough_text(summary)} "
            f"were pooled on {scale} scale "
            "by a random-effects model (Paule and Mandel 1982; Knapp and Hartung 2003)"
        ) + (
            ", with a prediction interval (Higgins et al. 2009) that allows for the uncertain "
            "variance between hospitals."
            if len(summary.pooled_sites) > 2
            else "."
        )


def enough_text(summary: Summary) -> str:
    """What a hospital needs in order to be pooled."""
    if summary.target.classes:
        return f"at least {FEWEST} patients of each class"
    return (
        f"at least {FEWEST} events" if summary.target.event else f"at least {2 * FEWEST} patients"
    )


def _calls(run: Saved) -> Iterator[str]:
    summary = run.summary
    if summary.command == "evaluate" and summary.threshold is not None:
        given = summary.threshold
        if summary.reverse:
            given = ("probability" in run.predictions) - given
        side = "below" if summary.reverse else "above"
        yield f"A score at or {side} {given:g} was called positive."
    elif summary.threshold is not None:
        used = f"was {summary.threshold:.3f}"
        if summary.command == "train":
            used = f"averaged {summary.threshold:.3f} over the folds"
        yield (
            "The threshold for a positive call maximised sensitivity plus specificity in training "
            f"patients, and {used}."
        )
    if "coverage" in run.metrics and summary.coverage:
        yield (
            "A call was uncertain unless conformal prediction excluded every other class at "
            f"{100 * summary.coverage:g}% coverage."
        )
    if "accuracy" in run.metrics:
        yield "Proportions have Wilson intervals (Wilson 1927)."


def _baselines(run: Saved) -> Iterator[str]:
    asked = {"covariate": listed(run.summary.covariates), "site": "the hospital"}
    fitted = [text for label, text in asked.items() if f"{label}_{run.headline}" in run.metrics]
    if fitted:
        yield (
            f"Ridge-penalised baselines were cross-validated on {', and on '.join(fitted)}. A "
            "baseline below chance was counted as chance."
        )


def write_model_card(run: Saved, findings: Sequence[str]) -> None:
    """Describe the model for someone who gets its folder alone. It names no patient."""
    summary, name = run.summary, HEADLINE_NAMES[run.headline]
    figures = {
        f"{name}, cross-validated": run.headline,
        f"{name} in {summary.test_patients} patients set aside": f"test_{run.headline}",
        f"{name} to expect at a new hospital": f"new_site_{run.headline}",
        f"{name} of {listed(summary.covariates)} alone": f"covariate_{run.headline}",
        f"{name} of the hospital alone": f"site_{run.headline}",
        "Sensitivity": "sensitivity",
        "Specificity": "specificity",
        "Share of uncertain calls": "uncertain",
    }
    facts = {
        "Predicts": target_text(summary),
        "Needs": listed([features_text(summary), *summary.model_inputs]),
        "Recipe": recipe_text(summary),
    }
    facts |= {
        label: interval(run.metrics[key])
        for label, key in figures.items()
        if run.metrics.get(key, {}).get("low") is not None
    }
    lines = [
        f"# Model of {_plain(summary.target.name)}\n",
        "For research use, not for diagnosis. Figures are per patient, with 95% intervals.\n",
        "| | |\n|---|---|",
        *(f"| {_plain(label)} | {_plain(text)} |" for label, text in facts.items()),
        "\n## What was and was not shown\n",
        *(f"- {_plain(sentence)}" for sentence in findings),
        f"\n## How it was made\n\n{_plain(' '.join(methods(run)))}",
        "\n## Use\n\n    histomark predict THIS_FOLDER SLIDES_OR_FEATURES -o predictions\n",
        "Scores are calibrated for patients like the training ones. A slide that is unlike theirs",
        "gets no call. The folder holds no patient's name, slide or features.",
    ]
    write_text(run.out / MODEL_CARD, "\n".join(lines) + "\n")


def _plain(text: str) -> str:
    """Users' text, as Markdown that shows it as it is."""
    return re.sub(r"[\\`*\[\]|]", r"\\\g<0>", " ".join(text.split())).replace("<", "&lt;")
