"""One slide with its prediction and its tiles' evidence, in whichever process is given it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from histomark.explanations.evidence import Values, own_scores, tile_attention, tile_evidence
from histomark.explanations.margin import Margin
from histomark.explanations.slide_bags import SlideBags
from histomark.mil.bags import content_digest
from histomark.mil.model import Model
from histomark.mil.model_file import load_model
from histomark.runtime.errors import SlideError, some
from histomark.runtime.fingerprints import fingerprint
from histomark.slides.reader import Slide, open_slide
from histomark.training.devices import pick_device
from histomark.workflows.results import score_table
from histomark.workflows.slide_features import Entry, FeatureFinder, Located

SAME_PREDICTION = 1e-3


@dataclass(frozen=True, eq=False)
class Patient:
    """`fold` held out a patient whom the run knows by name. `earlier` is the run's prediction.

    `inputs` is their row of the model's clinical values. `truth` is a class, a number, or None.
    """

    name: str
    fold: int | None
    inputs: pd.DataFrame
    truth: str | float | None
    earlier: Mapping[str, str]


@dataclass(frozen=True)
class Reading:
    """A slide's `scores` (networks, outputs) from the model of `fold`, or from the ensemble."""

    fold: int | None
    tiles: int
    scores: list[list[float]]


@dataclass(frozen=True, eq=False)
class Case:
    """One slide's job. A `problem` that is known beforehand fails it.

    For a patient with several slides, `pool` has the reading of each, or None if it gave no tiles.
    """

    entry: Entry
    patient: Patient
    pool: Mapping[str, Reading | None] = field(default_factory=dict)
    problem: str = ""

    @property
    def name(self) -> str:
        """The slide's name."""
        return self.entry.name


@dataclass(frozen=True, eq=False)
class ExplainedSlide:
    """One slide. The values for its tiles are computed when first asked for.

    `located.tiles` has the stored level-0 boxes, in the order of every per-tile array. `fold` is
    the fold (from 1) whose model is used, or None for the ensemble. `prediction` is the patient's,
    under the columns of `predictions.csv`. `score` and `slide_score` are the explained output for
    the patient and for this slide alone.
    """

    name: str
    patient: Patient
    located: Located
    bags: SlideBags
    margin: Margin
    fold: int | None
    prediction: dict[str, Any]
    score: float
    slide_score: float
    notes: list[str]

    @property
    def model(self) -> Model:
        """The model that predicts this patient."""
        return self.bags.model

    @property
    def explained_class(self) -> str | None:
        """The class that positive evidence speaks for. None means a higher value or risk."""
        classes = self.model.target.classes
        return classes[self.margin.output] if classes else None

    @cached_property
    def evidence(self) -> Values:
        """Each tile's signed evidence. The mean over the tiles is the slide's margin."""
        return tile_evidence(self.margin, self.bags)

    @cached_property
    def own_scores(self) -> Values:
        """Each tile's score as a bag of one, from the image alone."""
        return own_scores(self.margin, self.bags)

    @cached_property
    def attention(self) -> Values | None:
        """Each tile's weight in pooling, where 1 is an even share, if the model has any."""
        return tile_attention(self.bags)

    def open(self) -> Slide:
        """The slide, at the pixel size and in the colour space that its tiles were read in."""
        assert self.located.source is not None
        return open_slide(self.located.source, icc=self.model.recipe.tiles.icc)


@dataclass(frozen=True)
class ModelFile:
    """Names a run's model, which each process loads once. `revision` digests its files."""

    run: Path
    revision: str
    weights: str | Path | None

    def on(self, device: torch.device) -> Model:
        """The model, with its weights frozen."""
        return _load(self, device)


@lru_cache(maxsize=2)  # the options are checked against a copy on the CPU
def _load(file: ModelFile, device: torch.device) -> Model:
    model = load_model(file.run, device, file.weights)
    for network in model.networks:
        network.requires_grad_(False)
    return model


@dataclass(frozen=True)
class Explainer:
    """Explains cases. It opens no slide but the case's own, so a bad one harms no other.

    `output` is the one to explain, or None for each patient's likeliest class. `held_out` gives
    the folds that held out each training slide, by the digest of its content. `extracts` says
    that some slide has no stored features.
    """

    file: ModelFile
    output: int | None
    finder: FeatureFinder
    held_out: Mapping[str, Sequence[int]]
    extracts: bool

    @property
    def model(self) -> Model:
        """The ensemble of all folds."""
        return self.file.on(pick_device(self.finder.task.device))

    def load(self) -> None:
        """Load the networks that will be needed, or say why they cannot be used."""
        if not self.model.reads_pixels and self.extracts:
            self.finder.check(self.model)

    def stamp(self, case: Case) -> str:
        """A digest of all that the slide's values depend on. The truth is no part of that."""
        patient = case.patient
        return fingerprint(
            [self.file.revision, self.output, self.held_out, self.finder.stamp(case.entry)],
            [patient.name, patient.fold, patient.inputs.to_csv(), patient.earlier, case.problem],
            {name: reading and asdict(reading) for name, reading in case.pool.items()},
        )

    def read(self, case: Case) -> Reading:
        """The slide's scores, for its patient's other slides to be pooled with."""
        _, bags, fold = self._bags(case)
        return Reading(fold, len(bags), bags.predict().tolist())

    def __call__(self, case: Case) -> ExplainedSlide:
        """Raises SlideError with the cause, or NoTiles for a slide with no tissue."""
        located, bags, fold = self._bags(case)
        model, patient = bags.model, case.patient
        read = {name: reading for name, reading in case.pool.items() if reading}
        if case.name not in read:
            read[case.name] = Reading(fold, len(bags), bags.predict().tolist())
        by_slide = {name: self._scores(reading, fold) for name, reading in read.items()}
        scores = model.combine(torch.stack([*by_slide.values()]).mean(0), patient.inputs)
        table = score_table(model.target, scores.numpy(), model.decision, patient.inputs.index)
        prediction = table.iloc[0].to_dict()
        margin = Margin(model, int(scores.argmax()) if self.output is None else self.output)
        notes = _departure(prediction, patient.earlier, sum(r.tiles for r in read.values()))
        if lacking := [name for name in case.pool if name not in read]:
            notes.append(f"The patient's prediction lacks {some(lacking)}, which gave no tiles.")
        return ExplainedSlide(
            case.name,
            patient,
            located,
            bags,
            margin,
            fold,
            prediction,
            float(scores[0, margin.output]),
            float(model.combine(by_slide[case.name], patient.inputs)[0, margin.output]),
            [*notes, *located.notes, *([] if fold else _unfamiliar(bags))],
        )

    def _bags(self, case: Case) -> tuple[Located, SlideBags, int | None]:
        """The slide as the model sees it that was trained on none of the patient's slides."""
        if case.problem:
            raise SlideError(case.problem)
        model = self.model
        located, tiles = self.finder(case.entry, model)
        known = [case.patient.fold, *(reading.fold for reading in case.pool.values() if reading)]
        fold = _one_fold(known, self.held_out.get(content_digest(tiles, 0), ()))
        model = replace(model, folds=[model.folds[fold - 1]]) if fold else model
        return located, SlideBags(model, self.finder.features(tiles, model.networks)), fold

    def _scores(self, reading: Reading, fold: int | None) -> Tensor:
        """The scores (networks, 1, outputs) of the model of `fold`."""
        scores = torch.tensor(reading.scores)[:, None]
        if fold and not reading.fold:
            return scores.split([len(each.networks) for each in self.model.folds])[fold - 1]
        return scores


def _one_fold(of_patient: Iterable[int | None], of_content: Sequence[int]) -> int | None:
    """Training may have allowed copies in several folds. The patient's own then stands."""
    folds = {fold for fold in of_patient if fold}
    if folds.isdisjoint(of_content):
        folds.update(of_content)
    if len(folds) > 1:
        raise SlideError(
            "By their names or their content, this patient's slides are those of training "
            "patients in different folds, so every fold model has seen some of them. Give each "
            "slide to the patient whom it had in training."
        )
    return folds.pop() if folds else None


def _unfamiliar(bags: SlideBags) -> list[str]:
    """The doubts for which `predict` withholds its call."""
    familiar, doubts = bags.model.familiarity, []
    if len(bags) < familiar.min_tiles:
        doubts.append(f"Too few tiles: {len(bags)}, where a call needs {familiar.min_tiles}.")
    (distance,) = familiar.cloud.distances(bags.first.tiles.mean(0, keepdim=True).numpy())
    if distance > familiar.limit:
        times = distance / familiar.limit
        doubts.append(f"This slide is unlike the training slides ({times:.2f} times the limit).")
    return doubts


def _departure(prediction: dict[str, Any], earlier: Mapping[str, str], tiles: int) -> list[str]:
    """Say so if one of the run's own patients does not get the run's prediction."""
    for column, value in prediction.items():
        if isinstance(value, float) and earlier.get(column):
            stored = float(earlier[column])
            if abs(value - stored) > SAME_PREDICTION * max(1, abs(stored)):
                return [
                    f"The run gave this patient {column} = {stored:.3f}, and here it is "
                    f"{value:.3f}. Tiles read: {earlier['tiles']} then, and {tiles} now."
                ]
    return []
