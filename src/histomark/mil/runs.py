"""A run of `train`, `predict` or `evaluate`: its predictions, and the files that hold them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histomark.cohorts.cohort import Cohort
from histomark.cohorts.tcga import patient_of
from histomark.cohorts.values import header_key
from histomark.encoders.features import FeatureSpec
from histomark.errors import InputError, some
from histomark.mil.evaluation import Evaluation
from histomark.mil.naming import recipe_changes
from histomark.mil.targets import Target, Truth
from histomark.recipes.settings import Recipe
from histomark.runtime.files import read_csv, write_csv, write_json
from histomark.runtime.progress import log
from histomark.runtime.records import Record
from histomark.stats.decisions import Decision

if TYPE_CHECKING:
    from histomark.mil.model import Model

RESERVED_FOLDERS = ("features", "figures", "checkpoints", "model", "test")
RUN_FILES = (
    *("predictions.csv", "metrics.json", "strata.csv", "slides.csv", "left_out.csv"),
    *("summary.json", "runs.csv", "report.html", "methods.txt", "characteristics.csv"),
)
MODEL_CARD = "model/model_card.md"
MODEL_FILES = ("folds.csv", "model/model.json", "model/weights.safetensors", MODEL_CARD)


class Summary(Record):
    """`summary.json`: the model, or another tool's `score`, and how these patients were predicted.

    `unseen_sites` are the hospitals of these patients, or in `train` of those set aside, that gave
    the model no patient. It is None where that is not known.
    """

    what = "summary of a run"
    remedy = "Give a folder that `train`, `predict` or `evaluate` wrote."

    format_version: int = 2
    command: Literal["train", "predict", "evaluate"]
    target: Target
    recipe: Recipe | None = None
    features: FeatureSpec | None = None
    score: str | None = None
    reverse: bool = False
    reads_pixels: bool = False
    one_vector: bool = False
    model_inputs: list[str] = []
    auxiliary: list[str] = []
    parts: list[tuple[str, float]] = []
    threshold: float | None = None
    coverage: float | None = None
    sensitivity: float | None = None
    covariates: list[str] = []
    notes: list[str] = []
    seed: int | None = None
    folds: int = 0
    hold_out_sites: bool = False
    uneven_folds: bool = False
    uncounted_folds: list[int] = []
    pooled_sites: list[str] = []
    unseen_sites: list[str] | None = None
    test_patients: int = 0
    test_sites: int = 0
    training_patients: int = 0
    doubted_patients: int = 0
    software: dict[str, str] = {}

    @classmethod
    def of(cls, model: "Model", **facts: Any) -> Self:
        """The summary of a model's predictions."""
        parts = [part[0].settings.name for part in model.folds[0].parts]
        weights = np.mean([fold.stack.weights for fold in model.folds], axis=0)
        same = ("target", "recipe", "features", "reads_pixels", "coverage", "sensitivity")
        return cls(
            model_inputs=model.inputs,
            auxiliary=model.auxiliary,
            parts=list(zip([*parts, "clinical columns"], weights.tolist(), strict=False)),
            threshold=model.decision.threshold if model.decision else None,
            folds=len(model.folds),
            **{name: getattr(model, name) for name in same},
            **facts,
        )

    @property
    def changes(self) -> list[str]:
        """The settings in which the recipe is not what its name says."""
        with_tiles = bool(self.features and self.features.tiles)
        return recipe_changes(self.recipe, with_tiles=with_tiles) if self.recipe else []


@dataclass(frozen=True, eq=False)
class SavedRun:
    """One model's results in `folder`. `failed` counts the slides that could not be read."""

    folder: Path
    predictions: pd.DataFrame
    metrics: dict[str, dict[str, float]]
    left_out: pd.DataFrame
    failed: int


@dataclass(frozen=True)
class Losses:
    """`left_out.csv` as counts by reason, which name nobody. Each patient counts once.

    `slides` are those of patients who were kept, and `strays` the files and rows of no patient.
    """

    patients: Counter[str]
    slides: Counter[str]
    strays: Counter[str]

    @classmethod
    def of(cls, left_out: pd.DataFrame, kept: Iterable[str]) -> "Losses":
        """Count the rows, given the patients who still have a result."""
        last, slides, strays, staying = {}, Counter[str](), Counter[str](), set(kept)
        for patient, slide, said in left_out[["patient", "slide", "reason"]].to_numpy():
            reason = re.sub(r"(?<=no patient on )line \d+", "a line", said)
            if slide:
                reason = re.sub(rf"(?<![\w-]){re.escape(slide)}(\.\w+)+", "the file", reason)
            if not patient:
                strays[reason] += 1
            elif patient_of(patient) not in staying:
                last[patient_of(patient)] = reason
            elif slide:
                slides[reason] += 1
        return cls(Counter(last.values()), slides, strays)

    @property
    def kinds(self) -> list[tuple[str, Counter[str]]]:
        """Each kind that has any, with its name."""
        names = "Patients", "Slides of the other patients", "Files or rows of no patient"
        return [pair for pair in zip(names, vars(self).values(), strict=True) if pair[1]]


def score_table(
    target: Target, scores: NDArray[np.floating], decision: Decision | None, patients: pd.Index
) -> pd.DataFrame:
    """The scores (patients, outputs) under their column names, with the calls for classes."""
    scores = scores.astype(float)
    if decision is None:
        return pd.DataFrame({"risk" if target.event else "prediction": scores[:, 0]}, patients)
    classes = np.array(target.classes, dtype=object)
    forced, possible = classes[decision.forced(scores)], decision.possible(scores)
    calls = {"call": np.where(possible.sum(1) > 1, "uncertain", forced), "forced_call": forced}
    if decision.rule_out is not None:
        ruled_out = np.where(scores[:, 1] < decision.rule_out, "yes", "no")
        return pd.DataFrame(
            {"probability": scores[:, 1], **calls, "ruled_out": ruled_out}, patients
        )
    columns = {f"probability_{name}": scores[:, k] for k, name in enumerate(classes)}
    sets = [" | ".join(classes[row]) for row in possible]
    return pd.DataFrame({**columns, **calls, "possible": sets}, patients)


def with_context(
    table: pd.DataFrame,
    cohort: Cohort,
    target: Target,
    truth: Truth | None,
    slides: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Add each patient's truth and site, and from `slides` their numbers of slides and tiles."""
    table = table.reindex(cohort.patients.index)
    if truth is not None and target.event:
        table["time"], table["event"] = truth[:, 0], pd.array(truth[:, 1], "Int64")
    elif truth is not None:
        values = pd.Series(truth[:, 0], table.index)
        table["truth"] = values.map(dict(enumerate(target.classes))) if target.classes else values
    if slides is not None:
        tiles = slides.groupby("patient")["tiles"]
        table["slides"], table["tiles"] = tiles.size().astype("Int64"), tiles.sum().astype("Int64")
    if "site" in cohort.patients:
        table["site"] = cohort.patients["site"]
    return table


def save_results(
    out: Path,
    predictions: pd.DataFrame,
    evaluation: Evaluation,
    left_out: pd.DataFrame,
    summary: Summary,
    slides: pd.DataFrame | None = None,
    failed: int = 0,
) -> SavedRun:
    """Write the tables of the patients in `predictions`. `slides` are all that were read."""
    if slides is not None:
        write_csv(out / "slides.csv", slides[slides["patient"].isin(predictions.index)])
    predictions = predictions.rename_axis("patient").reset_index()
    write_csv(out / "predictions.csv", predictions)
    write_csv(out / "left_out.csv", left_out)
    metrics = {name: estimate.as_dict() for name, estimate in evaluation.metrics.items()}
    if metrics:
        write_json(out / "metrics.json", metrics)
        write_csv(out / "strata.csv", evaluation.strata.convert_dtypes())
    if evaluation.characteristics is not None:
        write_csv(out / "characteristics.csv", evaluation.characteristics)
    found = {key: getattr(evaluation, key) for key in ("uncounted_folds", "pooled_sites")}
    used = ("histomark", "numpy", "scipy", "scikit-learn", "torch")
    found["software"] = {name: version(name) for name in used}
    found["one_vector"] = slides is not None and bool((slides["tiles"] == 1).all())
    summary.model_copy(update=found).save(out / "summary.json")
    return SavedRun(out, predictions, metrics, left_out, failed)


def run_names(run: Path) -> list[str]:
    """The folders of a run's models: its targets and repeats, or "" for the run itself."""
    if not (run / "runs.csv").is_file():
        return [""]
    names = read_csv(run / "runs.csv")["run"]
    return ["/".join(folder_names([part])[0] for part in name.split("/")) for name in names]


def folder_names(names: Sequence[str]) -> list[str]:
    """Distinct folder names for users' column names, which may hold anything."""
    taken: list[str] = []
    for name in names:
        safe = re.sub(r"[^\w+-]+", "_", name)[:100]
        while safe.casefold() in {*RESERVED_FOLDERS, *map(str.casefold, taken)}:
            safe += "_"
        taken.append(safe)
    return taken


def choose_run(run: Path, target: str | None) -> Path:
    """The folder of the run's model for `target`. Of several repeats, it is the first."""
    from histomark.mil.model import ModelRecord  # `evaluate` uses this module without torch

    folders: dict[str, list[Path]] = {}
    for name in run_names(run):
        folders.setdefault(ModelRecord.of_run(run / name).target.name, []).append(run / name)
    fitting = [name for name in folders if target is None or header_key(name) == header_key(target)]
    if len(fitting) != 1:
        raise InputError(f"{run} predicts {some(folders)}. Choose one of these with --target.")
    first, *others = folders[fitting[0]]
    if others:
        log.info("Using %s. For another repeat, give its folder as the run.", first)
    return first


def run_files(runs: Iterable[str], files: Sequence[str]) -> list[str]:
    """These `files` in the folder of each run, and in the folder around them."""
    return [f"{folder}/{file}".lstrip("/") for folder in {"", *runs} for file in files]
