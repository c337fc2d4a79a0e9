"""`predict`: apply a trained model to new slides or feature files."""

from dataclasses import asdict, replace

import pandas as pd

from histomark.cohorts.cohort import Cohort
from histomark.cohorts.labels.records import label_caveats
from histomark.commands.results import Result, gather, reported
from histomark.errors import InputError, some
from histomark.mil.evaluation import Questions
from histomark.mil.inputs import Inputs, check_features, check_positions, cohort_for, extraction_for
from histomark.mil.model import Model, load_model, model_folder
from histomark.mil.runs import RUN_FILES, run_files, run_names
from histomark.mil.trained import shared_patients, training_slides
from histomark.mil.validation import apply_model
from histomark.options.declare import command
from histomark.options.models import Predict
from histomark.runtime.fingerprints import file_digest
from histomark.runtime.folder import RunFolder
from histomark.runtime.workers.pool import Spread
from histomark.training.devices import pick_device


@command(Predict)
def predict(o: Predict) -> Result:
    device = pick_device(o.device)
    models = {
        name: load_model(o.run / name, device, o.weights, o.aggregator) for name in run_names(o.run)
    }
    first = next(iter(models.values()))
    new, questions = Inputs.for_model(o.inputs, first, o.out), Questions.asked(o, first.inputs)
    cohort, scored = _read(o, models, new, questions)
    models |= scored
    trained = {name: training_slides(o.run / name) for name in models}
    _overlap(o, trained, cohort.slides)

    task, backbone = extraction_for(first, o.out / "features", o), first.networks[0].backbone
    identity: dict[str, object] = {
        "model": [file_digest(model_folder(o.run / name) / "model.json") for name in models]
    }
    identity |= new.identity(cohort, task) | asdict(questions)
    identity |= {"event_value": o.event_value} if o.event_value else {}
    reads = [
        *new.tables,
        o.table,
        *o.join,
        o.slide_table,
        o.run,
        *(o.run / name for name in models),
    ]
    folder = RunFolder.of(o, identity, reads=reads, writes=run_files(models, RUN_FILES))
    folder.check()
    if new.sources:
        check_features(first.features, new.spec(task, backbone), "The features of these slides")
    elif o.regions or o.tumour:
        raise InputError("--regions and --tumour apply to slides. For features, use `extract`.")
    opened = new.open(cohort, task, backbone, overwrite=o.overwrite, spread=Spread.of(o))
    check_features(first.features, opened.spec, str(opened.bags.paths[0]))
    check_positions(first.recipe, opened)
    seen, finished = _overlap(o, trained, opened.slides), {}

    with folder:
        for name, model in models.items():
            slides = trained[name]
            notes = _notes(model, o.table is not None, name in scored, slides is not None)
            if o.table:
                notes += [*cohort.notes, *label_caveats([o.table, *o.join], model.target.name)]
            truth = model.target.truth(opened.cohort) if name in scored else None
            patients = model, opened, cohort.patients.index, truth, questions
            sites = () if slides is None else slides["site"]
            finished[name] = reported(
                apply_model(o.out / name, *patients, seen=seen[name], seen_sites=sites, notes=notes)
            )
        return gather(o.out, finished)


def _read(
    o: Predict, models: dict[str, Model], new: Inputs, questions: Questions
) -> tuple[Cohort, dict[str, Model]]:
    """The patients, and the models whose target the table has, set to the table's own coding."""
    if o.event_value and not any(model.target.event for model in models.values()):
        raise InputError(f"--event-value is for survival, which {o.run} does not predict.")
    targets = list({column: 0 for model in models.values() for column in model.target.columns})
    columns = {"columns": list(dict.fromkeys(questions.columns)), "optional": targets}
    first = next(iter(models.values()))
    cohort = cohort_for(first, o, o.table, new.files, site_column=o.site_column, **columns)
    questions.levels(cohort)
    scored = {
        name: replace(model, target=model.target.for_table(cohort, o.event_value))
        for name, model in models.items()
        if set(model.target.columns) <= set(cohort.patients)
    }
    for model in scored.values():
        model.target.truth(cohort)
    return cohort, scored


def _overlap(
    o: Predict, trained: dict[str, pd.DataFrame | None], slides: pd.DataFrame
) -> dict[str, list[str]]:
    """For each model, the patients who trained it. A table that has any is refused."""
    listed = o.table is not None
    refuse = listed and not o.allow_training_patients
    return {
        name: shared_patients(own, slides, listed=listed, refuse=refuse)
        for name, own in trained.items()
    }


def _notes(model: Model, has_table: bool, scored: bool, overlap_checked: bool) -> list[str]:
    notes = []
    if model.features.encoder is None and model.features.tool != "table":
        notes.append(
            "These feature files do not name their encoder, so only their width was checked "
            "against the model's."
        )
    if has_table and not scored:
        notes.append(f"The table lacks {some(model.target.columns)}, so nothing was scored.")
    if scored and not overlap_checked:
        notes.append(
            "The model came without its run, so overlap with the training patients was not checked."
        )
    return notes
