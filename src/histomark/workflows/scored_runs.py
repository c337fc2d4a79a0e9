"""The saved predictions of runs, and the check that they were made for the same patients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histomark.runtime.errors import InputError, some
from histomark.runtime.files import read_csv, read_json
from histomark.stats import paired
from histomark.stats.paired import Floats

_MEANT = "Give folders that `train`, or `predict --table` with labels, wrote."


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """A run's patients who have both a label and a prediction, sorted by identifier.

    `truth` holds class numbers, values, or `time` and `event`. `scores` holds the predictions, and
    for a binary target `call` as 1, 0 or NaN. `folds` is empty text where there are none.
    """

    name: str
    folder: Path
    summary: dict[str, Any]
    kind: str
    truth: pd.DataFrame
    scores: pd.DataFrame
    folds: pd.Series

    @property
    def arrays(self) -> tuple[Floats, Floats]:
        """The truth and the scores, as `stats.performance` takes them."""
        scores = self.scores.to_numpy(float)
        if self.kind == "binary":
            scores = np.column_stack([1 - scores[:, 0], scores[:, 0]])
        return self.truth.to_numpy(float), scores

    def measures(self) -> dict[str, paired.Measure]:
        """Give the figures of a binary target that are also compared by bootstrap."""
        if self.kind != "binary":
            return {}
        (truth,), (probability, call) = self.truth.to_numpy(float).T, self.scores.to_numpy(float).T
        return {
            "auroc": partial(paired.weighted_auroc, truth, probability),
            "auprc": partial(paired.weighted_auprc, truth, probability),
            "f1": partial(paired.weighted_f1, truth, call),
        }

    def fold_members(self) -> dict[str, NDArray[np.bool_]]:
        """Give the patients of each fold, if there are several."""
        names = sorted(self.folds.unique(), key=lambda name: name.zfill(6))
        return {name: (self.folds == name).to_numpy() for name in names} if names[1:] else {}


def read_runs(folders: Sequence[Path]) -> list[ScoredRun]:
    """Read runs, and refuse them unless their patients, labels and folds are the same."""
    places = [folder.resolve() for folder in folders]
    if len(places) < 2 or len(set(places)) < len(places):
        raise InputError(f"A comparison needs two or more runs, each given once. {_MEANT}")
    depth = next(
        k for k in range(1, 10_000) if len({place.parts[-k:] for place in places}) == len(places)
    )
    names = ["/".join(place.parts[-depth:]) for place in places]
    runs = [_read_run(name, folder) for name, folder in zip(names, folders, strict=True)]
    for other in runs[1:]:
        _check_paired(runs[0], other)
    return runs


def _read_run(name: str, folder: Path) -> ScoredRun:
    if not (folder / "predictions.csv").is_file() or not (folder / "summary.json").is_file():
        found = [*folder.glob("*/predictions.csv"), *folder.glob("*/repeat-*/predictions.csv")]
        inner = sorted(path.parent for path in found)
        remedy = f"Give one of the runs inside it: {some(inner)}." if inner else _MEANT
        raise InputError(f"{folder} has no predictions.csv and summary.json. {remedy}")
    try:
        summary = read_json(folder / "summary.json")
        kind = summary["target"]["kind"]
        table = read_csv(folder / "predictions.csv").set_index("patient").sort_index()
        if not {"truth", "event"} & set(table):
            raise InputError(f"{folder} has predictions, but no labels to score them. {_MEANT}")
        truth, scores = _columns(table, kind, summary["target"].get("classes") or ())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The results in {folder} cannot be read ({error}). {_MEANT}") from None
    if table.index.has_duplicates:
        twice = some(table.index[table.index.duplicated()].unique())
        raise InputError(f"{folder} lists {twice} more than once in predictions.csv. {_MEANT}")
    known = pd.concat([truth, scores.drop(columns="call", errors="ignore")], axis=1).notna()
    kept = known.all(axis=1)
    if len(truth[kept].drop_duplicates()) < 2:
        raise InputError(f"The scored patients of {folder} all have one label, or there are none.")
    folds = table["fold"] if "fold" in table else pd.Series("", index=table.index)
    return ScoredRun(name, folder, summary, kind, truth[kept], scores[kept], folds[kept])


def _columns(
    table: pd.DataFrame, kind: str, classes: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    def numbers(*names: str) -> pd.DataFrame:
        return table[list(names)].replace("", "nan").astype(float)

    if kind == "regression":
        return numbers("truth"), numbers("prediction")
    if kind == "survival":
        return numbers("time", "event"), numbers("risk")
    codes = {name: float(code) for code, name in enumerate(classes)}
    truth = table["truth"].map(codes).astype(float).to_frame()
    if kind == "multiclass":
        return truth, numbers(*(f"probability_{name}" for name in classes))
    calls = table["forced_call"]  # unlike `call`, it is never uncertain
    return truth, numbers("probability").assign(call=calls.map(codes).astype(float))


def _check_paired(first: ScoredRun, other: ScoredRun) -> None:
    both = f"{first.folder} and {other.folder}"
    if first.kind != other.kind:
        raise InputError(f"{both} have a {first.kind} and a {other.kind} target. Give one kind.")
    ours, theirs = first.truth.index, other.truth.index
    if not ours.equals(theirs):
        raise InputError(
            f"{both} scored different patients: {len(ours)} and {len(theirs)}, with "
            f"{some(ours.symmetric_difference(theirs))} in only one. A difference could then come "
            "from the patients. Run both on one table; left_out.csv says who was dropped."
        )
    same = np.isclose(first.truth, other.truth, rtol=1e-6, atol=0).all(axis=1)
    if not same.all():
        raise InputError(
            f"{both} give {(~same).sum()} patient(s) different labels ({some(ours[~same])}). "
            "Use the same target, with the same positive class, in both."
        )
    if _groups(first.folds) != _groups(other.folds):
        remedy = (
            f"Train again with the same --folds and --seed, or with --folds-from {first.folder}."
            if first.folds.any() and other.folds.any()
            else "Compare runs of `train` with each other, and runs of `predict` with each other."
        )
        raise InputError(f"{both} have different folds, so they are not paired. {remedy}")


def _groups(folds: pd.Series) -> set[frozenset[str]]:
    """Folds are the same if they group the patients alike, however they are numbered."""
    return {frozenset(patients) for patients in folds.groupby(folds).groups.values()}
