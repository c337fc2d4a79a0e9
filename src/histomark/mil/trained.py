"""Tell whether a model's run has met a slide or a patient.

A slide is known by its content and a patient by a table's identifier or a barcode. A file's name
is neither: two laboratories both have a `1.svs`.

Features that are extracted again differ in their last digits, and those of 0.1.0 have no digest of
their slide. Where only one side has that digest, a name and a number of tiles together stand in.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.tcga import parse_barcode
from histomark.errors import InputError, SlideError, some
from histomark.mil.bags import feature_file_content, origin_digest
from histomark.mil.model import model_folder
from histomark.mil.runs import Summary
from histomark.runtime.files import read_csv
from histomark.slides.sources import SlideSource

SlideFile = SlideSource | Path
"""A slide, or the path of its feature file."""


class TrainedPatients:
    """The slides and patients of a run. A model without its run has an empty record."""

    def __init__(self, run: Path) -> None:
        folder = model_folder(run).resolve().parent
        self.exists = (folder / "slides.csv").is_file()
        self._rows: list[Any] = []
        self._patients: dict[str, dict[str, str]] = {}
        self._folds: dict[str, int] = {}
        self._found: dict[tuple[str, SlideFile], list[Any]] = {}
        if self.exists:
            if not (folder / "folds.csv").is_file():
                raise InputError(f"{folder} has lost its folds.csv. Copy the whole run again.")
            folds = read_csv(folder / "folds.csv", ["fold"])
            self._folds = {row.patient.casefold(): int(row.fold) for row in folds.itertuples()}
        for part in (folder, folder / "test") if self.exists else ():
            if (part / "slides.csv").is_file():
                self._rows += _read_slides(part).itertuples()
            if (part / "predictions.csv").is_file():
                rows = read_csv(part / "predictions.csv").to_dict("records")
                self._patients |= {row["patient"].casefold(): row for row in rows}
        self._by_digest, self._by_size = defaultdict(list), defaultdict(list)
        for row in self._rows:
            self._by_size[row.slide, row.tiles, bool(row.slide_digest)].append(row)
            for digest in filter(None, (row.digest, row.slide_digest)):
                self._by_digest[digest].append(row)
        self._by_name = {(r.slide, Path(r.path)): r for r in self._rows if not r.slide_digest}
        self._matcher = FileMatcher([], self._by_name)

    def slides(self, name: str, file: SlideFile) -> list[Any]:
        """The rows of `slides.csv` that are this very slide, under any name."""
        if self._rows and (name, file) not in self._found:
            rows = self._by_digest.get(origin := origin_digest(file), [])
            if not rows and isinstance(file, Path):
                digest, tiles = feature_file_content(file)
                rows = self._by_digest.get(digest) or self._by_size[name, tiles, not origin]
            elif not rows:
                # Other tools' features do not say which file they came from, so only the name
                # can tie them to a slide. Neither did the runs of 0.1.0, but their features may.
                named = [self._by_name[key] for key in self._matcher.candidates(name)]
                rows = [row for row in named if origin_digest(Path(row.path)) in ("", origin)]
            self._found[name, file] = rows
        return self._found.get((name, file), [])

    def patient_of(self, name: str, file: SlideFile) -> str | None:
        """The patient whom the run gave this slide to."""
        patients = {row.patient for row in self.slides(name, file)}
        return patients.pop() if len(patients) == 1 else None

    def known(
        self, patient: str, slides: Iterable[tuple[str, SlideFile]], *, listed: bool
    ) -> tuple[int | None, dict[str, str]]:
        """The fold (from 1) that held this patient out, and their row of `predictions.csv`.

        A new patient has None and an empty row. `listed` says that a table named the patient.
        """
        names = {row.patient for slide in slides for row in self.slides(*slide)}
        names |= {patient} if listed or parse_barcode(patient) else set()
        keys = set(map(str.casefold, names))
        folds = {self._folds[key] for key in keys if key in self._folds}
        if len(folds) > 1:
            raise SlideError(
                f"The run knows '{patient}' and their slides as {some(sorted(names))}, in "
                "different folds, so every fold model has seen some of them. Give the table that "
                "trained the model, or another identifier if the patient is new."
            )
        own = patient.casefold()
        return next(iter(folds), None), self._patients.get(own, {}) if own in keys else {}

    def held_out(self) -> dict[str, list[int]]:
        """The folds that held out each training slide, by the digest of its content."""
        folds = defaultdict(set)
        for row in self._rows:
            if fold := self._folds.get(row.patient.casefold()):
                folds[row.digest].add(fold)
        return {digest: sorted(own) for digest, own in folds.items()}


def training_slides(run: Path) -> pd.DataFrame | None:
    """The slides that a run trained on, with their `site`. None for a model without its run."""
    folder = model_folder(run).resolve().parent
    summary = Summary.find(folder / "summary.json")
    if not (summary and summary.command == "train" and (folder / "slides.csv").is_file()):
        return None
    slides, saved = _read_slides(folder), folder / "predictions.csv"
    patients = read_csv(saved).set_index("patient") if saved.is_file() else {}
    return slides.assign(site=slides["patient"].map(patients["site"]) if "site" in patients else "")


def shared_patients(
    trained: pd.DataFrame | None, new: pd.DataFrame, *, listed: bool, refuse: bool
) -> list[str]:
    """The patients of the `new` slides who trained a model. `listed` is as in `known`."""
    if trained is None:
        return []
    named = listed | new["patient"].map(parse_barcode).notna().to_numpy()
    known = trained["patient"].str.casefold()
    shared = named & new["patient"].str.casefold().isin(known).to_numpy()
    for column in {"digest", "slide_digest"} & set(new):
        shared |= new[column].isin(set(trained[column]) - {""}).to_numpy()
    if "slide_digest" in new:
        alike = {(row.slide, row.tiles, bool(row.slide_digest)) for row in trained.itertuples()}
        shared |= [
            (row.slide, row.tiles, not row.slide_digest) in alike for row in new.itertuples()
        ]
    seen = sorted(set(new.loc[shared, "patient"]))
    if refuse and seen:
        raise InputError(
            f"{len(seen)} patients of the table ({some(seen)}) share an identifier or a slide "
            "with this model's training cohort, so their results would flatter it. Leave them "
            "out, give other identifiers to any who are others, or add --allow-training-patients."
        )
    return seen


def _read_slides(folder: Path) -> pd.DataFrame:
    slides = read_csv(folder / "slides.csv", ["tiles"])
    return slides if "slide_digest" in slides else slides.assign(slide_digest="")
