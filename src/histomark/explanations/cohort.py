"""Match a run's model with slides, and give each slide its prediction and its tiles' evidence."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from histomark.arrays import Floats
from histomark.cohorts.cohort import Cohort
from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.slide_lists import resolve_slides
from histomark.cohorts.tcga import parse_barcode
from histomark.cohorts.values import meaning
from histomark.encoders.feature_reader import find_feature_files
from histomark.errors import InputError, SlideError, some
from histomark.explanations.evidence import (
    Margin,
    SlideBags,
    own_scores,
    tile_attention,
    tile_evidence,
)
from histomark.explanations.features import Entry, FeatureFinder, Located
from histomark.mil.aggregators import AGGREGATORS
from histomark.mil.bags import content_digest
from histomark.mil.columns import clinical_values
from histomark.mil.inputs import Inputs, check_features, cohort_for, extraction_for
from histomark.mil.model import WEIGHTS, Model, load_model, model_folder
from histomark.mil.runs import choose_run, score_table
from histomark.mil.targets import Target
from histomark.mil.trained import SlideFile, TrainedPatients
from histomark.options.declare import Paths, as_paths
from histomark.options.explanations import Explains
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.folder import RunFolder
from histomark.runtime.tasks import SlideStatus, SlideTask, Summarise, run_slides
from histomark.runtime.workers.pool import Spread
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import Slide, open_slide
from histomark.slides.sources import SlideSource, check_unique
from histomark.training.devices import pick_device

SAME_PREDICTION = 1e-3


@dataclass(frozen=True, eq=False)
class Patient:
    """`fold` held out a patient whom the run knows. `earlier` is the run's prediction.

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

    @property
    def files(self) -> list[Path]:
        """The slide's own files, or else its feature file."""
        return (
            self.entry.source.files if self.entry.source else [*filter(None, [self.entry.features])]
        )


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
    def evidence(self) -> Floats:
        """Each tile's signed evidence. The mean over the tiles is the slide's margin."""
        return tile_evidence(self.margin, self.bags)

    @cached_property
    def own_scores(self) -> Floats:
        """Each tile's score as a bag of one, from the image alone."""
        return own_scores(self.margin, self.bags)

    @cached_property
    def attention(self) -> Floats | None:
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
    aggregators: tuple[str, ...] = ()

    def on(self, device: torch.device) -> Model:
        """The model, with its weights frozen."""
        return _load(self, device)


@lru_cache(maxsize=2)  # the options are checked against a copy on the CPU
def _load(file: ModelFile, device: torch.device) -> Model:
    model = load_model(file.run, device, file.weights, file.aggregators)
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


POOLED = ".pooled"
"""The folder, inside the output, for the scores of slides that share a patient."""


class ExplainedCohort:
    """Checks its inputs when made, and opens no slide. `explainer` does, for each of `cases`.

    The class that is explained is the one asked for, or the positive one of two, or each patient's
    likeliest of more.
    """

    def __init__(self, o: Explains) -> None:
        check_assumed(o.assume_mpp)
        self.out, self.run = o.out, choose_run(o.run, o.target)
        file = ModelFile(self.run, _revision(self.run), o.weights, tuple(o.aggregator))
        self.model = model = file.on(torch.device("cpu"))
        # What this process was allowed to load, its workers may import.
        own = {network.settings.name for network in model.networks} - AGGREGATORS.keys()
        file = replace(file, aggregators=tuple(sorted(own)))
        self.output, self.record = _output(model.target, o.for_class), TrainedPatients(self.run)
        sources, files = _find(o.slides, o.features, model)
        offered = [(source.name, source.path) for source in sources] or files
        self.cohort = cohort_for(
            model, o, o.table, offered, columns=model.inputs, optional=model.target.columns
        )
        if o.table is None:
            self.cohort = _as_in_run(self.cohort, sources, self.record)
        entries = _entries(self.cohort, sources, files, self.record)
        self.cases = _cases(entries, self.cohort, model, self.record, listed=o.table is not None)

        task = extraction_for(model, self.out / "features", o)
        if (o.regions or o.tumour) and (files or model.features.tool != "histomark"):
            raise InputError("--regions and --tumour apply to slides. For features, use `extract`.")
        if model.reads_pixels:
            spec = Inputs.spec(task, model.networks[0].backbone)
            check_features(model.features, spec, "The features of these slides")
        extracts = model.features.tool == "histomark" and not all(map(_has_features, entries))
        finder = FeatureFinder(task, self.out, o.overwrite)
        self.explainer = Explainer(file, self.output, finder, self.record.held_out(), extracts)
        self.identity: dict[str, Any] = {"model": file.revision, "class": self.output}
        self.reads = [o.run, self.run, model_folder(self.run).resolve().parent, o.table, o.regions]
        self.reads += o.join

    def spread(self, o: Explains) -> Spread:
        """Each worker holds an encoder, and the largest of those take 9 GB while they load."""
        small = self.model.features.width <= 1024 and not self.model.reads_pixels
        return Spread.of(o, len(self.cases), worker_gb=4 if small else 12)

    def process(
        self,
        task: SlideTask[Case],
        load: Callable[[], object],
        folder: RunFolder,
        spread: Spread,
        summarise: Summarise,
    ) -> pd.DataFrame:
        """Run the task on this shard's cases, and return their rows of `status.csv`.

        A prediction pools a patient's slides. Where there are several, each is first scored in a
        job of its own, whichever shard it is in, so that none can take another down with it.
        """
        cases, counts = self.cases, Counter(case.patient for case in self.cases)
        pooling = {c.patient for c in cases if counts[c.patient] > 1 and spread.takes(c.name)}
        with spread.start(load) as workers, folder:
            if wanted := [case for case in cases if case.patient in pooling]:
                unsharded = replace(workers, spread=replace(spread, shard=None))
                with RunFolder(self.out / POOLED, "pool", self.identity, overwrite=True) as pool:
                    cases = _pooled(
                        cases, run_slides(_Read(self.explainer), wanted, pool, unsharded)
                    )
            return run_slides(task, cases, folder, workers, summarise)


@dataclass(frozen=True)
class _Read(SlideTask[Case]):
    """The task that scores one slide. The details of its status are those of its `Reading`."""

    explainer: Explainer

    def inputs(self, case: Case) -> object:
        return self.explainer.stamp(case)

    def __call__(self, case: Case) -> SlideStatus:
        details = asdict(self.explainer.read(case))
        return SlideStatus(case.name, "ok", details.pop("tiles"), details=details)


def _pooled(cases: Sequence[Case], status: pd.DataFrame) -> list[Case]:
    """The cases with their patients' readings. A slide that failed is not opened again."""
    rows = {row.slide: row for row in status.itertuples()}
    pools: dict[Patient, dict[str, Reading | None]] = defaultdict(dict)
    for case in cases:
        if row := rows.get(case.name):
            pools[case.patient][case.name] = _reading(row) if row.status == "ok" else None
    failed = {name: row.message for name, row in rows.items() if row.status == "failed"}
    return [replace(c, pool=pools[c.patient], problem=failed.get(c.name, c.problem)) for c in cases]


def _reading(row: Any) -> Reading:
    return Reading(None if pd.isna(row.fold) else int(row.fold), int(row.tiles), row.scores)


def _revision(run: Path) -> str:
    """Thresholds, blends and clinical terms are in the description, and not among the weights."""
    files = (model_folder(run) / name for name in ("model.json", WEIGHTS))
    return fingerprint([file_digest(file) for file in files if file.is_file()])


def _has_features(entry: Entry) -> bool:
    return bool(entry.features or (entry.earlier and entry.earlier.is_file()))


def _file_of(entry: Entry) -> SlideFile:
    """What shows whether the run has met the slide. Given features are what the model will read."""
    file = entry.features or entry.source
    assert file is not None
    return file


def _cases(
    entries: Iterable[Entry], cohort: Cohort, model: Model, record: TrainedPatients, *, listed: bool
) -> list[Case]:
    """A case for each entry, by name. The entries are in the order of the cohort's slides."""
    truths = _truth(model.target, cohort)
    inputs = clinical_values(cohort, model.inputs, model.folds[0].clinical)
    owned = defaultdict(list)
    for name, entry in zip(cohort.slides["patient"], entries, strict=True):
        owned[name].append(entry)
    cases = []
    for name, own in owned.items():
        slides, problem = [(entry.name, _file_of(entry)) for entry in own], ""
        try:
            fold, earlier = record.known(name, slides, listed=listed)
        except SlideError as error:
            fold, earlier, problem = None, {}, str(error)
        truth = truths.get(name, _earlier_truth(model.target, earlier))
        patient = Patient(name, fold, inputs.loc[[name]], truth, earlier)
        cases += [Case(entry, patient, problem=problem) for entry in own]
    return sorted(cases, key=lambda case: case.name)


def _output(target: Target, for_class: str | None) -> int | None:
    """The output to explain, or None for each patient's likeliest class."""
    if for_class is None:
        return None if target.kind == "multiclass" else target.objective.outputs - 1
    known = [meaning(name) for name in target.classes]
    if meaning(for_class) not in known:
        has = f"the classes {some(target.classes, 10)}" if known else "no classes"
        raise InputError(f"--class {for_class}: the target '{target.name}' has {has}.")
    return known.index(meaning(for_class))


def _find(
    inputs: Paths, features: Paths | None, model: Model
) -> tuple[list[SlideSource], list[tuple[str, Path]]]:
    """The slides and the feature files. A folder that holds both counts as one of slides."""
    slides: list[Path] = []
    stored = as_paths(features or [])
    for path in as_paths(inputs):
        only_features = bool(find_feature_files([path]))
        if only_features and path.is_dir():
            with suppress(InputError):
                only_features = not resolve_slides([path])
        (stored if only_features else slides).append(path)
    files = Inputs.of_features(stored).files if stored else []
    if model.reads_pixels and files:
        raise InputError("This model has its own encoder, so it needs slides, and no features.")
    return resolve_slides(slides) if slides or not files else [], files


def _as_in_run(cohort: Cohort, sources: list[SlideSource], record: TrainedPatients) -> Cohort:
    """Give the run's own slides back to their patients. A new slide's name makes it no one's."""
    slides, by_path = cohort.slides, {source.path: source for source in sources}
    known = [record.patient_of(s.slide, by_path.get(s.path, s.path)) for s in slides.itertuples()]
    taken = {patient for patient in known if patient and not parse_barcode(patient)}
    owners = [
        patient or (f"{own} (new)" if own in taken else own)
        for patient, own in zip(known, slides["patient"], strict=True)
    ]
    slides = slides.assign(patient=owners).sort_values(["patient", "slide"], ignore_index=True)
    patients = pd.DataFrame(index=pd.Index(slides["patient"].unique(), name="patient"))
    return replace(cohort, slides=slides, patients=patients)


def _entries(
    cohort: Cohort,
    sources: list[SlideSource],
    files: list[tuple[str, Path]],
    record: TrainedPatients,
) -> list[Entry]:
    by_path, names = {s.path: s for s in sources}, {path: name for name, path in files}
    matcher, entries = FileMatcher([], files), []
    for row in cohort.slides.itertuples():
        if not sources:
            entries.append(Entry(names[row.path], None, row.path))
            continue
        source = replace(by_path[row.path], mpp=row.mpp) if row.mpp > 0 else by_path[row.path]
        given, earlier = matcher.find(source.name), record.slides(source.name, source)
        own = Path(earlier[0].path) if len(earlier) == 1 else None
        entries.append(Entry(source.name, source, given and given[1], own))
    paths = cohort.slides["path"]
    if dotted := [path for e, path in zip(entries, paths, strict=True) if not e.name.strip(".")]:
        raise InputError(f"{some(dotted)}: dots alone cannot name a slide's results. Rename it.")
    check_unique(SlideSource(entry.name, path) for entry, path in zip(entries, paths, strict=True))
    return entries


def _truth(target: Target, cohort: Cohort) -> dict[str, str | float | None]:
    """Each patient's class or value, if the table has the target."""
    if target.event or target.name not in cohort.patients:
        return {}
    return {
        patient: None
        if np.isnan(value)
        else target.classes[int(value)]
        if target.classes
        else value
        for patient, value in zip(cohort.patients.index, target.first_part(cohort), strict=True)
    }


def _earlier_truth(target: Target, earlier: Mapping[str, str]) -> str | float | None:
    if not earlier.get("truth"):
        return None
    return str(earlier["truth"]) if target.classes else float(earlier["truth"])
