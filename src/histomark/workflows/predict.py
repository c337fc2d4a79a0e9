"""`predict`: apply a trained model to new slides or feature files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from histomark.cohorts.cohort import Cohort, read_cohort
from histomark.cohorts.labels.records import label_caveats
from histomark.mil.model import Model
from histomark.mil.model_file import load_model, model_folder
from histomark.runtime.errors import InputError, some
from histomark.runtime.files import read_csv, read_json
from histomark.runtime.fingerprints import file_digest
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths, as_paths
from histomark.training.devices import pick_device
from histomark.workflows.application import apply_model
from histomark.workflows.evaluation import Questions
from histomark.workflows.inputs import Inputs, check_features, extraction_for
from histomark.workflows.method import check_positions
from histomark.workflows.results import RESULTS, Result, gather, output_patterns, run_names


def predict(
    run: str | Path,
    inputs: Paths,
    out: str | Path,
    *,
    table: str | Path | None = None,
    covariates: str | Sequence[str] = (),
    subgroup: str | Sequence[str] = (),
    where: Sequence[str] = (),
    slide_table: str | Path | None = None,
    patient_column: str | None = None,
    slide_column: str | None = None,
    site_column: str | None = None,
    allow_training_patients: bool = False,
    weights: str | Path | None = None,
    tumour: str | Path | None = None,
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    device: str = "auto",
    workers: int = 0,
    overwrite: bool = False,
) -> Result:
    """Give each patient the prediction of the model in `run`, or of each of its models.

    `inputs` are slides, which are read as the model's own were, or feature files. `table`
    chooses the slides and pools them by patient. If it has the target, the model is also scored.
    Without a table each slide is one patient, except that TCGA barcodes are pooled.
    """
    run, inputs, out, hardware = Path(run), as_paths(inputs), Path(out), pick_device(device)
    models = {name: load_model(run / name, hardware, weights) for name in run_names(run)}
    first = next(iter(models.values()))
    new = Inputs.for_model(inputs, first, out)
    questions = Questions.asked(covariates, subgroup, first.inputs)
    if table is not None:
        cohort = read_cohort(
            table,
            columns=list(dict.fromkeys(questions.columns)),
            optional=list({c: 0 for model in models.values() for c in model.target.columns}),
            slide_table=slide_table,
            files=new.files,
            patient_column=patient_column,
            slide_column=slide_column,
            site_column=site_column,
            where=where,
        ).match(new.files)
    elif first.inputs:
        raise InputError(f"This model also needs {some(first.inputs)}. Give them with --table.")
    elif where or slide_table or patient_column or slide_column or site_column or questions.columns:
        raise InputError("--where, --slide-table and the options that name columns need --table.")
    else:
        cohort = Cohort.from_files(new.files)
    questions.levels(cohort)
    scored = {name for name, m in models.items() if set(m.target.columns) <= set(cohort.patients)}
    for name in scored:
        models[name].target.truth(cohort)
    trained = {name: training_slides(run / name) for name in models}
    refuse_overlap = table is not None and not allow_training_patients
    _shared_patients(trained, cohort.slides, refuse=refuse_overlap)

    task = extraction_for(first, out / "features", weights, tumour, assume_mpp, regions, device)
    backbone = first.networks[0].backbone
    folders = [model_folder(run / name) for name in models]
    identity = {"model": [file_digest(folder / "model.json") for folder in folders]}
    identity |= new.identity(cohort, task) | asdict(questions)
    read = [table, slide_table, *inputs, *(run / name / "slides.csv" for name in models)]
    results = output_patterns(out, models, RESULTS, read)
    if new.sources:
        check_features(first.features, new.spec(task, backbone), "The features of these slides")
        claim(out, "predict", identity, results=results, overwrite=overwrite)
    elif regions or tumour:
        raise InputError("--regions and --tumour apply to slides. For features, use `extract`.")
    opened = new.open(cohort, task, backbone, overwrite=overwrite, workers=workers)
    check_features(first.features, opened.spec, str(opened.bags.paths[0]))
    check_positions(first.recipe, opened)
    slides = opened.cohort.slides.assign(digest=opened.digests)
    seen = _shared_patients(trained, slides, refuse=refuse_overlap)
    claim(out, "predict", identity, results=results, overwrite=overwrite)

    clear(out, results)
    finished = {}
    for name, model in models.items():
        notes = _notes(model, table is not None, name in scored, trained[name] is not None)
        notes += label_caveats(Path(table), model.target.name) if table else []
        finished[name] = apply_model(
            out / name,
            model,
            opened,
            cohort.patients.index,
            model.target.truth(opened.cohort) if name in scored else None,
            questions,
            seen=seen[name],
            summary={"notes": notes},
        )
    return gather(out, finished)


def training_slides(run: Path) -> pd.DataFrame | None:
    """The slides that a run trained on, or None for a model folder that is on its own."""
    folder = model_folder(run).resolve().parent
    with suppress(OSError, ValueError, KeyError, TypeError):
        if read_json(folder / "summary.json")["command"] == "train":
            return read_csv(folder / "slides.csv")
    return None


def _shared_patients(
    trained: dict[str, pd.DataFrame | None], new: pd.DataFrame, *, refuse: bool
) -> dict[str, list[str]]:
    """For each model, the patients who share an identifier, a slide's name or its content."""
    seen = {}
    for name, slides in trained.items():
        shared = np.zeros(len(new), dtype=bool)
        for column in {"patient", "slide", "digest"} & set(new):
            known = () if slides is None else slides[column].str.casefold()
            shared |= new[column].str.casefold().isin(known).to_numpy()
        seen[name] = sorted(set(new.loc[shared, "patient"]))
        if refuse and seen[name]:
            raise InputError(
                f"{len(seen[name])} patients of the table ({some(seen[name])}) share an identifier "
                "or a slide with this model's training cohort, so their results would flatter it. "
                "Leave them out, rename any that are others, or add --allow-training-patients."
            )
    return seen


def _notes(model: Model, has_table: bool, scored: bool, overlap_checked: bool) -> list[str]:
    notes = []
    if model.features.encoder is None:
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
