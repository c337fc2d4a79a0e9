"""Cross-validate a model, or apply one to patients whom it never saw, and save the results."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from histomark.arrays import Mask
from histomark.cohorts.values import fold as folded
from histomark.encoders.backbone import Backbone
from histomark.mil.bags import FeatureBags
from histomark.mil.columns import clinical_values
from histomark.mil.evaluation import Questions, evaluate
from histomark.mil.fitting import Examples, Learner
from histomark.mil.inputs import Opened
from histomark.mil.model import Model, save_model
from histomark.mil.network import Network, group_means, score_slides
from histomark.mil.runs import SavedRun, Summary, save_results, score_table, with_context
from histomark.mil.sampling import Sampler, make_sampler
from histomark.mil.splits import NO_FOLD, Splits
from histomark.mil.targets import Target, Truth
from histomark.runtime.files import write_csv
from histomark.runtime.progress import track
from histomark.stats.familiarity import Familiarity, fit_familiarity
from histomark.stats.intervals import Estimate
from histomark.stats.performance import HEADLINES

CALLS = ["call", "forced_call", "ruled_out", "possible"]


def apply_model(
    out: Path,
    model: Model,
    opened: Opened,
    patients: pd.Index,
    truth: Truth | None,
    questions: Questions,
    *,
    seen: Collection[str] = (),
    seen_sites: Iterable[object] = (),
    notes: Sequence[str],
) -> SavedRun:
    """Predict `patients`. Those who are no longer in the opened cohort get a row and the reason.

    `truth` has a row for each patient of the opened cohort. `seen` trained the model, and
    `seen_sites` has the site of each training patient.
    """
    cohort, objective = opened.cohort, model.target.objective
    chosen = cohort.patients.index.isin(patients)
    slides = np.flatnonzero(cohort.slides["patient"].isin(patients))
    sampler = make_sampler(opened.bags, model.recipe.bags)
    # Slides of like size go together, which leaves little padding.
    order = np.argsort(np.take(opened.bags.sizes, slides), kind="stable")
    sized = track(slides[order].tolist(), "Predicting")
    by_slide = score_slides(model.networks, objective, sampler, sized)[:, order.argsort()]
    inputs = clinical_values(cohort, model.inputs, model.folds[0].clinical)[chosen]
    scores = torch.full((len(chosen), objective.outputs), torch.nan)
    scores[chosen] = model.combine(group_means(by_slide, opened.patient_of[slides]), inputs)

    table = score_table(model.target, scores[chosen].numpy(), model.decision, inputs.index)
    doubts = _doubts(model, opened, slides, inputs)
    table.loc[doubts["patient"].unique(), table.columns.intersection(CALLS)] = None
    table = with_context(table, cohort, model.target, truth, opened.slides)
    if truth is None:
        truth = np.full((len(table), len(model.target.columns)), np.nan)
    evaluation = evaluate(cohort, model.target, truth, scores.double().numpy(), table, questions)

    lost = cohort.left_out[cohort.left_out["slide"] != ""]
    partly = lost["patient"].isin(cohort.patients.index)
    lost = lost.assign(reason=lost["reason"].mask(partly, "a slide is left out: " + lost["reason"]))
    trained = pd.DataFrame({"patient": list(seen), "reason": "trained the model"})
    reasons = pd.concat([doubts, trained, lost]).drop_duplicates(["patient", "reason"])
    table = table.reindex(patients)
    flags = reasons.groupby("patient")["reason"].agg("; ".join)
    table["flags"] = flags.reindex(patients, fill_value="")
    summary = Summary.of(
        model,
        command="predict",
        training_patients=len(seen),
        doubted_patients=doubts["patient"].nunique(),
        unseen_sites=_unseen(cohort.patients[chosen], seen_sites),
        covariates=questions.covariates,
        notes=notes,
    )
    left_out = cohort.left_out
    return save_results(out, table, evaluation, left_out, summary, opened.slides, opened.failed)


def _unseen(patients: pd.DataFrame, seen_sites: Iterable[object]) -> list[str] | None:
    """The sites of these patients that are new, if every training patient's site is known."""
    seen = {folded(site) if isinstance(site, str) else "" for site in seen_sites}
    if "site" not in patients or not seen or "" in seen:
        return None
    return sorted({site for site in patients["site"].dropna() if folded(site) not in seen})


def _doubts(model: Model, opened: Opened, slides: np.ndarray, inputs: pd.DataFrame) -> pd.DataFrame:
    """The patients who get no call, and why."""
    familiar = model.familiarity
    distances = familiar.cloud.distances(opened.mean_features(model.networks[0], slides).numpy())
    rows = []
    names = opened.cohort.slides[["patient", "slide"]].to_numpy()[slides]
    for slide, (patient, name), distance in zip(slides, names, distances, strict=True):
        if (tiles := opened.bags.sizes[slide]) < familiar.min_tiles:
            reason = f"too few tiles: {name} has {tiles}, and a call needs {familiar.min_tiles}"
            rows.append((patient, reason))
        if distance > familiar.limit:
            times = distance / familiar.limit
            reason = (
                f"unfamiliar: {name} is unlike the training slides ({times:.2f} times the limit)"
            )
            rows.append((patient, reason))
    for clinical in filter(None, [model.folds[0].clinical]):
        for number, column in enumerate(clinical.columns):
            values = inputs[column.name]
            by_fold = [
                f.clinical.columns[number].unfamiliar(values) for f in model.folds if f.clinical
            ]
            reason = f"unfamiliar: {column.name} is blank, or unlike the training patients' values"
            rows += [(patient, reason) for patient in values.index[np.all(by_fold, axis=0)]]
    return pd.DataFrame(rows, columns=["patient", "reason"])


def make_examples(
    opened: Opened,
    sampler: Sampler,
    backbone: Backbone | None,
    device: torch.device,
    target: Target,
    frozen: FeatureBags | None = None,
) -> Examples:
    """The opened cohort as the learners see it."""
    return Examples(
        sampler,
        opened.spec.width,
        opened.patient_of.numpy(),
        torch.from_numpy(target.truth(opened.cohort)).float(),
        target.objective,
        device,
        opened.bags.moments if isinstance(opened.bags, FeatureBags) else None,
        backbone,
        frozen,
    )


def train_one(
    out: Path,
    opened: Opened,
    examples: Examples,
    target: Target,
    learner: Learner,
    split: tuple[Splits, Mask],
    questions: Questions,
    notes: list[str],
) -> SavedRun:
    """Write the run to `out`. Patients who were set aside are predicted into `out/test`."""
    cohort, (splits, set_aside) = opened.cohort, split
    patients, truth = cohort.patients.index, target.truth(cohort)
    folds, by_fold = learner.cross_validate(examples, splits)
    trained = np.flatnonzero(splits.folds != NO_FOLD)
    familiarity = _familiarity(opened, folds[0].networks[0], examples.slides_of(trained))
    model = Model(
        target,
        learner.recipe,
        opened.spec,
        folds,
        familiarity,
        learner.coverage,
        learner.sensitivity,
        [] if learner.auxiliary is None else list(learner.auxiliary),
    )

    scores = torch.full(by_fold.shape[1:], torch.nan)
    scores[trained] = by_fold[splits.folds[trained], trained]
    tables = [
        score_table(target, scores[own].numpy(), fold.decision, patients[own])
        for fold, own in zip(folds, splits.folds == np.arange(len(folds))[:, None], strict=True)
    ]
    table = with_context(pd.concat(tables), cohort, target, truth, opened.slides)
    table.insert(table.columns.get_loc("slides"), "fold", splits.folds + 1)
    held_out, nested = scores.double().numpy(), by_fold.numpy()
    evaluation = evaluate(cohort, target, truth, held_out, table, questions, splits, nested)
    table = table.iloc[trained]

    unlabelled = np.isnan(truth[:, 0])
    listed = cohort.drop_patients(patients[unlabelled], f"no {' or '.join(target.columns)}")
    untested = (splits.folds == NO_FOLD) & ~set_aside
    listed = listed.drop_patients(patients[untested], "in none of the given folds")
    summary = Summary.of(
        model,
        command="train",
        seed=splits.seed,
        hold_out_sites=splits.sites is not None,
        uneven_folds=not splits.stratified,
        covariates=questions.covariates,
        test_patients=int(set_aside.sum()),
        test_sites=cohort.patients[set_aside].get("site", pd.Series()).nunique(),
        unseen_sites=_unseen(cohort.patients[set_aside], table.get("site", ())),
        notes=notes,
    )
    save_model(model, out / "model")
    write_csv(out / "folds.csv", table["fold"].rename_axis("patient").reset_index())
    if set_aside.any():
        aside = replace(opened, cohort=replace(cohort, left_out=cohort.left_out.iloc[:0]))
        test = apply_model(
            out / "test",
            model,
            aside,
            patients[set_aside],
            truth,
            questions,
            seen_sites=table.get("site", ()),
            notes=["These patients were set aside from the cohort that trained the model."],
        )
        name = HEADLINES[target.kind]
        evaluation.metrics[f"test_{name}"] = Estimate(**test.metrics[name])
    return save_results(
        out, table, evaluation, listed.left_out, summary, opened.slides, opened.failed
    )


def _familiarity(opened: Opened, network: Network, slides: np.ndarray) -> Familiarity:
    patients = opened.cohort.patients.iloc[opened.patient_of[slides].numpy()]
    # With few sites, leaving one out leaves too little to describe the rest.
    by_site = (
        "site" in patients and patients["site"].notna().all() and patients["site"].nunique() >= 5
    )
    groups = pd.factorize(patients["site"] if by_site else patients.index)[0]
    means = opened.mean_features(network, slides).numpy()
    return fit_familiarity(
        means, np.take(opened.bags.sizes, slides), pd.factorize(patients.index)[0], groups
    )
