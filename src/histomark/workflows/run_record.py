"""What a run says of its own patients: their slides, feature files, folds and predictions."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.values import header_key
from histomark.mil.model_file import model_folder
from histomark.runtime.errors import InputError, SlideError, some
from histomark.runtime.files import read_csv, read_json
from histomark.runtime.progress import log
from histomark.workflows.results import run_names


def choose_run(run: Path, target: str | None) -> Path:
    """The folder of the run's model for `target`. Of several repeats, it is the first."""
    folders: dict[str, list[Path]] = {}
    for name in run_names(run):
        if not (stored := model_folder(run / name) / "model.json").is_file():
            return run / name  # loading it says what is wrong
        try:
            folders.setdefault(read_json(stored)["target"]["name"], []).append(run / name)
        except (ValueError, KeyError, TypeError):
            return run / name
    fitting = [name for name in folders if target is None or header_key(name) == header_key(target)]
    if len(fitting) != 1:
        raise InputError(f"{run} predicts {some(folders)}. Choose one of these with --target.")
    first, *others = folders[fitting[0]]
    if others:
        log.info("Using %s. For another repeat, give its folder as the run.", first)
    return first


class RunRecord:
    """Names are matched in any letter case. A model without its run has an empty record."""

    def __init__(self, run: Path) -> None:
        folder = model_folder(run).resolve().parent
        self.exists = (folder / "slides.csv").is_file()
        self._slides: dict[tuple[str, Path], Any] = {}
        self._patients: dict[str, dict[str, str]] = {}
        self._folds: dict[str, int] = {}
        if self.exists:
            if not (folder / "folds.csv").is_file():
                raise InputError(f"{folder} has lost its folds.csv. Copy the whole run again.")
            folds = read_csv(folder / "folds.csv", ["fold"])
            self._folds = {row.patient.casefold(): int(row.fold) for row in folds.itertuples()}
        for part in (folder, folder / "test") if self.exists else ():
            if (part / "slides.csv").is_file():
                rows = read_csv(part / "slides.csv", ["tiles"]).itertuples()
                self._slides |= {(row.slide, Path(row.path)): row for row in rows}
            if (part / "predictions.csv").is_file():
                rows = read_csv(part / "predictions.csv").to_dict("records")
                self._patients |= {row["patient"].casefold(): row for row in rows}
        self._matcher = FileMatcher([], self._slides)

    def slides(self, name: str) -> list[Any]:
        """The rows of `slides.csv` that a slide of this name could be."""
        return [self._slides[file] for file in self._matcher.candidates(name)]

    def patient_of(self, slide: str) -> str | None:
        """The patient whom the run gave this slide to."""
        patients = {row.patient for row in self.slides(slide)}
        return patients.pop() if len(patients) == 1 else None

    def fold(self, patient: str, slides: Iterable[str]) -> int | None:
        """The fold (from 1) that held this patient and these slides out, or None for new ones."""
        names = {patient, *(row.patient for slide in slides for row in self.slides(slide))}
        folds = {self._folds[key] for key in map(str.casefold, names) if key in self._folds}
        if len(folds) > 1:
            raise SlideError(
                f"The run knows '{patient}' and their slides as {some(sorted(names))}, in "
                "different folds, so every fold model has seen some of them. Give the table that "
                "trained the model, or rename the slides if they are new."
            )
        return folds.pop() if folds else None

    def held_out(self) -> dict[str, list[int]]:
        """The folds that held out each training slide, by the digest of its content."""
        folds = defaultdict(set)
        for row in self._slides.values():
            if fold := self._folds.get(row.patient.casefold()):
                folds[row.digest].add(fold)
        return {digest: sorted(own) for digest, own in folds.items()}

    def prediction(self, patient: str) -> dict[str, str]:
        """The patient's row of `predictions.csv`, as text. It is empty for a new patient."""
        return self._patients.get(patient.casefold(), {})
