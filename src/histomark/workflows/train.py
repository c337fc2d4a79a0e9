"""`train`: cross-validate a recipe on a cohort, and save the model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from histomark.cohorts.cohort import Cohort, read_cohort
from histomark.cohorts.labels.records import label_caveats
from histomark.cohorts.values import header_key
from histomark.encoders.backbone import load_backbone
from histomark.mil.clinical import clinical_values
from histomark.mil.cross_validation import Learner
from histomark.mil.sampling import make_sampler
from histomark.mil.targets import Target, describe_target
from histomark.recipes.loading import Changes, load_recipe, parse_changes
from histomark.runtime.errors import InputError, some
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.progress import log
from histomark.slides.annotations import regions_folder
from histomark.tiling.extraction import Extraction
from histomark.training.devices import pick_device
from histomark.workflows.evaluation import Questions
from histomark.workflows.inputs import Inputs, column_names
from histomark.workflows.method import as_stored, check_positions, check_recipe, departures
from histomark.workflows.results import Result, folder_names, gather, output_patterns, run_names
from histomark.workflows.splitting import Splitting
from histomark.workflows.training_run import (
    OUTPUTS,
    TEST_OUTPUTS,
    clear_run,
    make_examples,
    train_one,
)

MAX_SEED = 2**31


def train(
    table: str | Path,
    out: str | Path,
    *,
    target: str | Sequence[str] = (),
    features: Paths | None = None,
    slides: Paths | None = None,
    recipe: str | Path = "auto",
    settings: Changes = (),
    task: str = "auto",
    positive: str | None = None,
    time: str | None = None,
    event: str | None = None,
    event_value: str | None = None,
    model_inputs: str | Sequence[str] = (),
    covariates: str | Sequence[str] = (),
    subgroup: str | Sequence[str] = (),
    coverage: float = 0.9,
    sensitivity: float = 0.95,
    folds: int = 5,
    seed: int = 0,
    hold_out_sites: bool = False,
    folds_from: str | Path | None = None,
    test_share: float = 0.0,
    test_where: str | None = None,
    repeats: int = 1,
    allow_identical_slides: bool = False,
    where: Sequence[str] = (),
    slide_table: str | Path | None = None,
    patient_column: str | None = None,
    slide_column: str | None = None,
    site_column: str | None = None,
    encoder: str | Path | None = None,
    weights: str | Path | None = None,
    tumour: str | Path | None = None,
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    device: str = "auto",
    workers: int = 0,
    overwrite: bool = False,
) -> Result:
    """Predict the column `target`, or survival, from stored `features` or from `slides`.

    Writes the held-out predictions, their metrics, the folds, a report and `model/` to `out`,
    or to a folder in it for each of several targets or repeats. The options are those of
    `histomark train`. An interrupted run goes on from its last epoch when it is run again.
    """
    out, slides = Path(out), as_paths(slides or ())
    _check_numbers(coverage, sensitivity, repeats, seed)
    options = {"encoder.name": encoder, "encoder.weights": weights, "tiles.tumour": tumour}
    given = {key: str(value) for key, value in options.items() if value is not None}
    inputs = _inputs(features, slides, bool(given or regions))
    method = load_recipe(recipe, parse_changes(settings) | given)
    from_pixels = bool(inputs.sources) and method.encoder.finetune
    check_recipe(method, from_pixels=from_pixels, survival=bool(event))
    published = Path(folds_from) if folds_from else None
    splitting = Splitting(
        folds, hold_out_sites, published, test_share, test_where, method.optimiser.inner_folds
    )
    joined, names = column_names(model_inputs), column_names(target, split=False)
    questions = Questions.asked(covariates, subgroup, joined)
    survival = _survival(names, time, event, event_value)
    names = [name for name in names if not survival or name != survival.name]
    outcomes = [*names, *(survival.columns if survival else [])]
    _check_columns(outcomes, list(questions.covariates))

    cohort = read_cohort(
        table,
        columns=list(dict.fromkeys([*outcomes, *questions.columns, *splitting.columns])),
        slide_table=slide_table,
        files=inputs.files,
        patient_column=patient_column,
        slide_column=slide_column,
        site_column=site_column,
        where=where,
    )
    targets = [describe_target(cohort, name, task.lower(), positive) for name in names]
    targets += [survival] if survival else []
    cohort = _labelled(cohort, targets, outcomes).match(inputs.files)
    runs = _plan(targets, seed, repeats)
    # Whatever the table can get wrong is found before any slide is read.
    planned = [splitting.split(cohort, goal, goal.truth(cohort), s) for goal, s in runs.values()]
    questions.levels(cohort)

    hardware = pick_device(device)
    task_of_slides = Extraction(
        out / "features", method.tiles, method.encoder, device, assume_mpp, regions_folder(regions)
    )
    backbone = load_backbone(method.encoder) if from_pixels else None
    identity = {
        "targets": [goal.model_dump() for goal in targets],
        "recipe": method.model_dump(exclude={"encoder": {"weights"}}),
        "folds": fingerprint([splits.folds.tolist() for splits, _ in planned]),
        "seed": seed,
        "model_inputs": joined,
        "coverage": coverage,
        "sensitivity": sensitivity,
    }
    identity |= inputs.identity(cohort, task_of_slides) | asdict(questions)
    written = [*OUTPUTS, *(TEST_OUTPUTS if test_share or test_where else ())]
    read = [table, slide_table, folds_from, *slides, encoder, weights, tumour]
    results = output_patterns(out, runs, written, read)
    if inputs.sources:
        identity["features"] = inputs.spec(task_of_slides, backbone).model_dump()
        claim(out, "train", identity, results=results, overwrite=overwrite)
    opened = inputs.open(cohort, task_of_slides, backbone, overwrite=overwrite, workers=workers)
    check_positions(method, opened)
    if not allow_identical_slides:
        opened.refuse_identical_slides()
    cohort, sampler = opened.cohort, make_sampler(opened.bags, method.bags)
    planned = [splitting.split(cohort, goal, goal.truth(cohort), s) for goal, s in runs.values()]
    claim(out, "train", identity, results=results, overwrite=overwrite)

    differences = [] if inputs.sources else departures(method, opened.spec)
    clinical = clinical_values(cohort, joined) if joined else None
    learner = Learner(as_stored(method, opened.spec), coverage, sensitivity, clinical)
    resume = out / "checkpoints" / fingerprint(identity, opened.stamp)
    earlier, finished = run_names(out), {}
    for (name, (goal, _)), split in zip(runs.items(), planned, strict=True):
        log.info("Training %s (%s) with the recipe %s", name or goal.name, goal.kind, method.name)
        examples = make_examples(opened, sampler, backbone, hardware, goal)
        resuming = replace(learner, checkpoints=resume / name)
        notes = [*differences, *label_caveats(Path(table), goal.name)]
        finished[name] = train_one(
            out / name, opened, examples, goal, resuming, split, questions, notes
        )
    _clear_checkpoints(out / "checkpoints")
    for replaced in {"", *earlier} - set(runs):
        clear_run(out / replaced)
    return gather(out, finished)


def _clear_checkpoints(folder: Path) -> None:
    """Remove those of every run, each under its digest, and none of the user's own files."""
    clear(folder, ["[0-9a-f]" * len(fingerprint())])
    with suppress(OSError):
        folder.rmdir()


def _check_numbers(coverage: float, sensitivity: float, repeats: int, seed: int) -> None:
    for option, value in (("--coverage", coverage), ("--sensitivity", sensitivity)):
        if not 0 <= value < 1:
            raise InputError(f"{option} {value:g} is not a share below 1. For 90%, write 0.9.")
    if repeats < 1 or not 0 <= seed < MAX_SEED:
        raise InputError(f"--repeats must be 1 or more, and --seed from 0 to {MAX_SEED - 1}.")


def _inputs(features: Paths | None, slides: Paths | None, has_slide_options: bool) -> Inputs:
    if features and not slides:
        if has_slide_options:
            raise InputError(
                "--encoder, --weights, --tumour and --regions apply to --slides. Stored features "
                "keep the settings that they were extracted with."
            )
        return Inputs.of_features(features)
    if slides and not features:
        return Inputs.of_slides(slides)
    raise InputError("Give either --features or --slides.")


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


def _check_columns(outcomes: list[str], predictors: list[str]) -> None:
    keys = [header_key(name) for name in outcomes]
    if len(set(keys)) < len(keys):
        raise InputError(f"The outcomes {some(outcomes)} name one column twice.")
    if leaking := [name for name in predictors if header_key(name) in keys]:
        raise InputError(
            f"{some(leaking)} is an outcome, so it cannot also be a covariate or a model input."
        )


def _labelled(cohort: Cohort, targets: list[Target], outcomes: list[str]) -> Cohort:
    """The cohort less the patients who have no target at all, whose slides need not be read."""
    patients = cohort.patients.index
    known = {p for goal in targets for p in patients[goal.truth(cohort)[:, 0] > -float("inf")]}
    return cohort.drop_patients(set(patients) - known, f"no {' or '.join(outcomes)}")


def _plan(targets: list[Target], seed: int, repeats: int) -> dict[str, tuple[Target, int]]:
    """The target and the seed of each run, by its folder."""
    folders = folder_names([goal.name for goal in targets]) if len(targets) > 1 else [""]
    return {
        f"{folder}/{f'repeat-{repeat + 1}' * (repeats > 1)}".strip("/"): (goal, seed + repeat)
        for folder, goal in zip(folders, targets, strict=True)
        for repeat in range(repeats)
    }
