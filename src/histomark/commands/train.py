"""`train`: cross-validate a recipe on a cohort, and save the model."""

from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from histomark.cohorts.cohort import Cohort, read_cohort
from histomark.cohorts.labels.records import label_caveats
from histomark.cohorts.values import header_key
from histomark.commands.results import Result, gather, reported
from histomark.encoders.backbone import load_backbone
from histomark.encoders.local import shared_name
from histomark.errors import InputError, some
from histomark.mil.auxiliary import restates_target
from histomark.mil.columns import clinical_values
from histomark.mil.evaluation import Questions, check_columns
from histomark.mil.fitting import Examples, Learner, parts_of
from histomark.mil.frozen import frozen_features
from histomark.mil.inputs import (
    Inputs,
    as_stored,
    check_own_aggregators,
    check_positions,
    check_recipe,
    departures,
)
from histomark.mil.runs import MODEL_FILES, RUN_FILES, folder_names, run_files
from histomark.mil.sampling import make_sampler
from histomark.mil.splits import Splits, Splitting
from histomark.mil.targets import Target, describe_target
from histomark.mil.tile_bags import TileBags
from histomark.mil.validation import make_examples, train_one
from histomark.options.declare import command
from histomark.options.models import Train
from histomark.recipes.loading import load_recipe, with_options
from histomark.recipes.settings import Recipe
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.folder import RunFolder
from histomark.runtime.progress import log
from histomark.runtime.workers.pool import Spread
from histomark.slides.annotations import regions_folder
from histomark.tiling.extraction import Extraction
from histomark.training.devices import pick_device

Runs = dict[str, tuple[Target, int]]
"""The target and the seed of each run, by its folder."""


@command(Train)
def train(o: Train) -> Result:
    inputs = _inputs(o)
    named = {"encoder.name": o.encoder, "encoder.weights": o.weights, "tiles.tumour": o.tumour}
    recipe = load_recipe(o.recipe, with_options(o.settings, named))
    from_pixels = bool(inputs.sources) and recipe.encoder.finetune
    check_recipe(recipe, from_pixels=from_pixels, survival=bool(o.event))
    options = o.pick("folds", "hold_out_sites", "folds_from", "test_share", "test_where")
    splitting = Splitting(**options, inner_folds=recipe.optimiser.inner_folds)
    questions = Questions.asked(o, o.model_inputs)
    cohort, runs = _read(o, inputs, questions, splitting)

    # Whatever the table or the folder can get wrong is found before any slide is read.
    planned = [
        splitting.split(cohort, goal, goal.truth(cohort), seed) for goal, seed in runs.values()
    ]
    questions.levels(cohort)
    for goal, _ in runs.values():
        _auxiliary(o, cohort, goal)
    device, regions = pick_device(o.device), regions_folder(o.regions)
    task = Extraction(
        o.out / "features", recipe.tiles, recipe.encoder, o.device, o.assume_mpp, regions
    )
    backbone = load_backbone(recipe.encoder) if from_pixels else None
    identity = inputs.identity(cohort, task) | asdict(questions)
    identity["folds"] = fingerprint([splits.folds.tolist() for splits, _ in planned])
    identity["features"] = inputs.spec(task, backbone).model_dump() if inputs.sources else None
    folder = _folder(o, recipe, runs, identity, inputs)
    folder.check()

    opened = inputs.open(cohort, task, backbone, overwrite=o.overwrite, spread=Spread.of(o))
    check_positions(recipe, opened)
    for outputs in {goal.objective.outputs for goal, _ in runs.values()}:
        check_own_aggregators(recipe, opened.spec.width, outputs)
    if not o.allow_identical_slides:
        opened.refuse_identical_slides()
    cohort, sampler = opened.cohort, make_sampler(opened.bags, recipe.bags)
    planned = [
        splitting.split(cohort, goal, goal.truth(cohort), seed) for goal, seed in runs.values()
    ]
    differences = [] if inputs.sources else departures(recipe, opened.spec)
    clinical = clinical_values(cohort, o.model_inputs) if o.model_inputs else None
    learner = Learner(as_stored(recipe, opened.spec), o.coverage, o.sensitivity, clinical)
    networks = [part.model_dump() for part in parts_of(recipe.aggregator)]
    checkpoints, finished = (
        o.out / "checkpoints" / fingerprint(folder.run.digest, opened.stamp, networks),
        {},
    )
    with folder:
        frozen = None
        if isinstance(opened.bags, TileBags) and backbone and recipe.optimiser.frozen_epochs:
            frozen = frozen_features(
                opened.bags, backbone, opened.spec, device, checkpoints / "features"
            )
        for (name, (goal, _)), split in zip(runs.items(), planned, strict=True):
            log.info(
                "Training %s (%s) with the recipe %s", name or goal.name, goal.kind, recipe.name
            )
            examples = make_examples(opened, sampler, backbone, device, goal, frozen)
            auxiliary = _auxiliary(o, cohort, goal)
            resuming = replace(learner, checkpoints=checkpoints / name, auxiliary=auxiliary)
            notes = [*differences, *cohort.notes, *label_caveats([o.table, *o.join], goal.name)]
            notes += _auxiliary_notes(auxiliary, examples, split[0])
            saved = train_one(
                o.out / name, opened, examples, goal, resuming, split, questions, notes
            )
            finished[name] = reported(saved)
        folder.clear("checkpoints/*")
        return gather(o.out, finished)


def _read(
    o: Train, inputs: Inputs, questions: Questions, splitting: Splitting
) -> tuple[Cohort, Runs]:
    """The patients who have a target and a slide, and the runs to make."""
    survival = _survival(o.target, o.time, o.event, o.event_value)
    names = [name for name in o.target if not survival or name != survival.name]
    outcomes = [*names, *(survival.columns if survival else [])]
    check_columns(outcomes, list(questions.covariates))
    identifiers = filter(None, [o.site_column, o.patient_column, o.slide_column])
    inputs.refuse_as_features([*outcomes, *o.auxiliary, *identifiers])
    columns = [*outcomes, *questions.columns, *splitting.columns]
    columns += [name for name in o.auxiliary if header_key(name) not in map(header_key, outcomes)]
    cohort = read_cohort(
        o.table,
        columns=list(dict.fromkeys(columns)),
        files=inputs.files,
        **o.pick("slide_table", "join", "patient_column", "slide_column", "site_column", "where"),
    )
    targets = [describe_target(cohort, name, o.task, o.positive) for name in names]
    targets += [survival] if survival else []
    return _labelled(cohort, targets, outcomes).match(inputs.files), _plan(
        targets, o.seed, o.repeats
    )


def _auxiliary(o: Train, cohort: Cohort, goal: Target) -> pd.DataFrame | None:
    """The further labels for one target. Several targets may be each other's."""
    if not o.auxiliary:
        return None
    if goal.event:
        raise InputError("--auxiliary is for classes and numbers, not for survival. Leave it out.")
    read = {header_key(name): name for name in cohort.patients}
    keys = dict.fromkeys(map(header_key, o.auxiliary))
    if keys.keys() & {"site", header_key(o.site_column or "site")}:
        raise InputError("--auxiliary would teach the model to know the hospital. Leave that out.")
    names = [read[key] for key in keys if key != header_key(goal.name)]
    if not names:
        raise InputError(f"--auxiliary needs a label other than the target '{goal.name}'.")
    return clinical_values(cohort, names)


def _auxiliary_notes(labels: pd.DataFrame | None, examples: Examples, splits: Splits) -> list[str]:
    if labels is None:
        return []
    patients, inner, _ = splits.sides(0)
    targets = examples.targets[patients]
    if not restates_target(labels.iloc[patients], targets, inner, examples.objective):
        return []
    note = (
        f"The auxiliary labels {some(labels, 20)} give the target away, so they add nothing to it. "
        "Leave out any that the target was derived from."
    )
    log.warning("%s", note)
    return [note]


def _folder(
    o: Train, recipe: Recipe, runs: Runs, identity: dict[str, Any], inputs: Inputs
) -> RunFolder:
    settings = identity | o.pick("seed", "model_inputs", "coverage", "sensitivity")
    settings["targets"] = [*{goal.name: goal.model_dump() for goal, _ in runs.values()}.values()]
    settings |= o.pick("auxiliary") if o.auxiliary else {}
    # A folder from before these settings existed still holds the same run.
    later = {"frozen_epochs", "min_updates", "auxiliary_share"} - recipe.optimiser.model_fields_set
    settings["recipe"] = recipe.model_dump(exclude={"encoder": {"weights"}, "optimiser": later})
    settings["recipe"]["encoder"]["name"] = recipe.encoder.name and shared_name(recipe.encoder.name)
    tested = [f"test/{name}" for name in RUN_FILES if o.test_share or o.test_where]
    reads = [o.table, *o.join, o.slide_table, o.folds_from, o.encoder, o.weights, o.tumour]
    reads += inputs.tables
    return RunFolder.of(
        o, settings, reads=reads, writes=run_files(runs, [*RUN_FILES, *MODEL_FILES, *tested])
    )


def _inputs(o: Train) -> Inputs:
    if bool(o.features) == bool(o.slides):
        raise InputError("Give either --features or --slides.")
    if o.features and (o.encoder or o.weights or o.tumour or o.regions):
        raise InputError(
            "--encoder, --weights, --tumour and --regions apply to --slides. Stored features "
            "keep the settings that they were extracted with."
        )
    return Inputs.of_features_or_tables(o.features) if o.features else Inputs.of_slides(o.slides)


def _survival(
    names: list[str], time: str | None, event: str | None, event_value: str | None
) -> Target | None:
    """The survival target. A lone --target beside --event is its time."""
    time = time or (names[0] if event and len(names) == 1 else None)
    if time and event:
        return Target(name=time, kind="survival", event=event, event_value=event_value)
    if time or event or event_value or not names:
        raise InputError("Give --target COL, or for survival both --time COL and --event COL.")
    return None


def _labelled(cohort: Cohort, targets: list[Target], outcomes: list[str]) -> Cohort:
    """The cohort less the patients who have no target at all, whose slides need not be read."""
    patients = cohort.patients.index
    known = {p for goal in targets for p in patients[goal.truth(cohort)[:, 0] > -float("inf")]}
    return cohort.drop_patients(set(patients) - known, f"no {' or '.join(outcomes)}")


def _plan(targets: list[Target], seed: int, repeats: int) -> Runs:
    folders = folder_names([goal.name for goal in targets]) if len(targets) > 1 else [""]
    return {
        f"{folder}/{f'repeat-{repeat + 1}' * (repeats > 1)}".strip("/"): (goal, seed + repeat)
        for folder, goal in zip(folders, targets, strict=True)
        for repeat in range(repeats)
    }
