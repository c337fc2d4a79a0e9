"""The commands that train models, apply them and compare them."""

from dataclasses import KW_ONLY

from histomark.options import groups as g
from histomark.options.declare import (
    File,
    Files,
    MaybeName,
    MaybeTable,
    Name,
    Names,
    Settings,
    TableFile,
    Texts,
    option,
    required,
)
from histomark.options.slides import RECIPE


class Questioned(g.Writes):
    _: KW_ONLY
    covariates: Names = option(
        (), "Compare the model with a baseline made of these columns.", "Validation", metavar="A,B"
    )
    subgroup: Texts = option(
        (),
        "Report each level of a column, or bands of a number (COL:0,20).",
        "Validation",
        metavar="COL",
    )
    site_column: str | None = g.column("The column of hospitals, if not `site`.", "Table")
    event_value: str | None = option(
        None, "The value that means an event, where it is not obvious.", "Table", metavar="VALUE"
    )


class Validates(Questioned, g.OnWorkers, g.Encodes, g.PatientsWithSlides):
    pass


class NamesOutcomes(Questioned):
    _: KW_ONLY
    time: str | None = g.column("For survival: the time to the event or to the last follow-up.")
    event: str | None = g.column("For survival: whether the event happened.")
    positive: str | None = option(
        None, "The positive class, where it is not obvious.", "Table", metavar="VALUE"
    )


class Train(NamesOutcomes, Validates, g.Seeded, words="train"):
    """Cross-validate a model by patient, and save it with a report.

    An interrupted run goes on from its last epoch when it is run again.

    Writes:
        `model/`, `predictions.csv`, `metrics.json`, `folds.csv`, `methods.txt` and `report.html`.
        With several targets or repeats, each has a folder of these.

    Returns:
        An object with `folder`, `predictions`, `metrics` and `left_out`, and `runs` for several
        models.

    Example:
        >>> run = histomark.train("cohort.csv", "mine", target="atypia", features="features")
    """

    table: TableFile = required("A CSV, TSV or Excel table of patient, slide and the target.")
    out: File = g.out_folder()
    _: KW_ONLY
    target: Texts = option((), "The column to predict.", metavar="COL")
    features: Files = option(
        None, "The folder of feature files, or a table of features.", metavar="DIR"
    )
    slides: Files = option(None, "The folder of slides, in place of features.", metavar="DIR")
    recipe: Name = option("auto", RECIPE)
    settings: Settings = g.changes("Change a recipe setting, such as optimiser.epochs=5.")
    task: str = option(
        "auto",
        "The kind of target.",
        "Method",
        choices=("auto", "binary", "multiclass", "regression"),
    )
    model_inputs: Names = option(
        (), "Give the model these columns as well as the image.", "Method", metavar="A,B"
    )
    auxiliary: Names = option(
        (),
        "Learn from these further labels too. `predict` does not need them.",
        "Method",
        metavar="A,B",
    )
    coverage: float = option(
        0.9,
        "The share of patients whose call must include their true class. With 0, no call is "
        "uncertain.",
        "Method",
        low=0,
        below=1,
    )
    sensitivity: float = option(
        0.95, "The sensitivity that the rule-out threshold aims at.", "Method", low=0, below=1
    )
    folds: int = option(5, "The number of cross-validation folds.", "Validation")
    hold_out_sites: bool = option(
        False, "Keep all of a hospital's patients in one fold.", "Validation"
    )
    folds_from: MaybeTable = option(
        None, "Use published folds, or another run's.", "Validation", metavar="FILE"
    )
    test_share: float = option(
        0.0,
        "Set this share of patients aside, and cross-validate on the rest.",
        "Validation",
        low=0,
        high=0.5,
    )
    test_where: str | None = option(
        None, "Set these patients aside instead.", "Validation", metavar="COL=VALUE"
    )
    repeats: int = option(
        1, "Repeat everything with this many seeds in a row.", "Validation", low=1
    )
    allow_identical_slides: bool = option(
        False, "Accept copies of one slide under different patients.", "Validation"
    )
    encoder: MaybeName = option(None, "The encoder, when training from slides.", "Slides")


class Predict(Validates, g.LoadsModel, words="predict"):
    """Apply a trained model to new slides or feature files.

    Slides are read as the model's own were. Without a table each slide is one patient, except
    that TCGA barcodes are pooled.

    Writes:
        `predictions.csv` and `report.html`, and `metrics.json` if the table has the target.

    Returns:
        An object with `folder`, `predictions`, `metrics` and `left_out`, and `runs` for several
        models.

    Example:
        >>> new = histomark.predict("run", "new_slides", "predicted", table="new_cohort.csv")
    """

    run: File = required(g.RUN)
    inputs: Files = required("Slides or feature files, folders of them, or a table of features.")
    out: File = g.out_folder()
    _: KW_ONLY
    table: MaybeTable = option(
        None, "Pool the slides by this table's patients. If it has the target, score the model."
    )
    allow_training_patients: bool = option(
        False, "Accept patients whom the model was trained on.", "Validation"
    )


class Evaluate(NamesOutcomes, g.Patients, words="evaluate"):
    """Judge any tool's scores against a binary, continuous or survival outcome.

    Binary scores that all lie between 0 and 1 are taken as probabilities. A column `fold` marks
    cross-validated scores. `--where` chooses rows, so a table may hold several targets.

    Writes:
        `predictions.csv`, `metrics.json`, `methods.txt` and `report.html`, in a folder that
        `compare` takes.

    Returns:
        An object with `folder`, `predictions`, `metrics` and `left_out`.

    Example:
        >>> table = "predictions/predictions.csv"
        >>> judged = histomark.evaluate(table, "judged", score="probability", target="truth")
    """

    table: TableFile = required("A CSV, TSV or Excel table of patients and their scores.")
    out: File = g.out_folder()
    _: KW_ONLY
    score: str = option("score", "The column of scores.", metavar="COL")
    target: str | None = g.column("The column of true classes or values.")
    reverse: bool = option(
        False, "A low score means the positive class, a high value or an early event."
    )
    threshold: float | None = option(
        None, "The score from which a patient is positive. For probabilities, 0.5.", "Method"
    )
    task: str = option(
        "auto", "The kind of target.", "Method", choices=("auto", "binary", "regression")
    )
    join: Files = option(
        (), "Add this table's columns, matched by patient.", "Table", metavar="TABLE"
    )
    fold_column: str | None = g.column("The column of test folds, if not `fold`.", "Table")


class Compare(g.Writes, g.Seeded, words="compare"):
    """Compare runs on the same patients and folds, by paired tests.

    A difference is the later run's figure less the earlier one's. P-values are adjusted over the
    pairs by Holm's method. Beside a folder of `evaluate`, folds may differ, and the patients whom
    all runs share are compared.

    Writes:
        `metrics.csv`, `differences.csv`, `by_fold.csv`, `scores.csv` and `report.html`.

    Returns:
        An object with `folder`, `metrics` and `differences`.

    Example:
        >>> options = {"target": "atypia", "features": "features", "recipe": "linear"}
        >>> linear = histomark.train("cohort.csv", "linear", **options)
        >>> compared = histomark.compare(["run", "linear"], "compared")
    """

    runs: Files = required("Folders that `train`, `predict --table` or `evaluate` wrote.")
    out: File = g.out_folder()
    _: KW_ONLY
    to_first: bool = option(False, "Compare each run with the first, and not every pair.")
    bootstraps: int = option(
        2000, "Resamples of patients, for a binary target.", "Method", low=200, high=100_000
    )
