"""Cross-validate one target with one seed, and save its model and results."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from histomark.encoders.backbone import Backbone
from histomark.mil.bags import FeatureBags
from histomark.mil.cross_validation import Learner
from histomark.mil.examples import Examples
from histomark.mil.model import Model
from histomark.mil.model_file import save_model
from histomark.mil.network import Network
from histomark.mil.sampling import Sampler
from histomark.mil.splits import NO_FOLD, Splits
from histomark.mil.targets import Target
from histomark.runtime.files import read_json, write_csv
from histomark.runtime.outputs import RECORD, clear
from histomark.stats.familiarity import Familiarity, fit_familiarity
from histomark.stats.intervals import Estimate
from histomark.stats.performance import HEADLINES
from histomark.workflows.application import apply_model
from histomark.workflows.evaluation import Questions, evaluate
from histomark.workflows.inputs import Opened
from histomark.workflows.results import RESULTS, Result, save_results, score_table, with_context
from histomark.workflows.splitting import Mask

OUTPUTS = (*RESULTS, "folds.csv", "model")
TEST_OUTPUTS = tuple(f"test/{name}" for name in RESULTS)


def clear_run(out: Path) -> None:
    """Remove an earlier run. A folder `test` that it did not write is someone else's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        had_test = read_json(out / "summary.json")["test_patients"]
        if had_test and not (out / "test" / RECORD).exists():
            clear(out, TEST_OUTPUTS)
    clear(out, OUTPUTS)


def make_examples(
    opened: Opened,
    sampler: Sampler,
    backbone: Backbone | None,
    device: torch.device,
    target: Target,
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
) -> Result:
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
    )

    scores = torch.full(by_fold.shape[1:], torch.nan)
    scores[trained] = by_fold[splits.folds[trained], trained]
    tables = [
        score_table(target, scores[own].numpy(), fold.decision, patients[own])
        for fold, own in zip(folds, splits.folds == np.arange(len(folds))[:, None], strict=True)
    ]
    table = with_context(pd.concat(tables), opened, target, truth)
    table.insert(table.columns.get_loc("slides"), "fold", splits.folds + 1)
    evaluation = evaluate(cohort, target, truth, scores, table, questions, (splits, by_fold))
    table = table.iloc[trained]

    unlabelled = np.isnan(truth[:, 0])
    listed = cohort.drop_patients(patients[unlabelled], f"no {' or '.join(target.columns)}")
    untested = (splits.folds == NO_FOLD) & ~set_aside
    listed = listed.drop_patients(patients[untested], "in none of the given folds")
    summary: dict[str, Any] = {
        "command": "train",
        "seed": splits.seed,
        "hold_out_sites": splits.sites is not None,
        "uneven_folds": not splits.stratified,
        "covariates": list(questions.covariates),
        "test_patients": int(set_aside.sum()),
        "notes": notes,
    }
    clear_run(out)
    save_model(model, out / "model")
    write_csv(out / "folds.csv", table["fold"].rename_axis("patient").reset_index())
    if set_aside.any():
        note = (
            "These patients were set aside from the training cohort, and are not an external one."
        )
        aside = replace(opened, cohort=replace(cohort, left_out=cohort.left_out.iloc[:0]))
        test = apply_model(
            out / "test",
            model,
            aside,
            patients[set_aside],
            truth,
            questions,
            summary={"notes": [note]},
        )
        name = HEADLINES[target.kind]
        evaluation.metrics[f"test_{name}"] = Estimate(**test.metrics[name])
    return save_results(out, model, opened, table, evaluation, listed.left_out, summary)


def _familiarity(opened: Opened, network: Network, slides: np.ndarray) -> Familiarity:
    patients = opened.cohort.patients.iloc[opened.patient_of[slides].numpy()]
    # With few sites, leaving one out leaves too little to describe the rest.
    by_site = (
        "site" in patients and patients["site"].notna().all() and patients["site"].nunique() >= 5
    )
    groups = pd.factorize(patients["site"] if by_site else patients.index)[0]
    means = opened.mean_features(network, slides).numpy()
    return fit_familiarity(means, np.take(opened.bags.sizes, slides), groups)
