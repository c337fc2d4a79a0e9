"""Match a run's model with slides, and share them out, for `explain` and `morphology`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch

from histomark.cohorts.cohort import Cohort, read_cohort
from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.slide_lists import resolve_slides
from histomark.cohorts.values import meaning
from histomark.encoders.feature_reader import find_feature_files
from histomark.mil.clinical import clinical_values
from histomark.mil.model import Model
from histomark.mil.model_file import WEIGHTS, model_folder
from histomark.mil.targets import Target
from histomark.runtime.errors import InputError, SlideError, some
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.ledger import Summarise
from histomark.runtime.outputs import claim
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.runner import SlideStatus
from histomark.runtime.spread import Spread
from histomark.slides.pixel_size import check_assumed
from histomark.slides.sources import SlideSource, check_unique
from histomark.workflows.explained_slides import Case, Explainer, ModelFile, Patient, Reading
from histomark.workflows.inputs import Inputs, check_features, extraction_for
from histomark.workflows.run_record import RunRecord, choose_run
from histomark.workflows.slide_features import Entry, FeatureFinder
from histomark.workflows.slide_records import Made, SlideRecord

POOLED = ".pooled"
"""The folder, inside the output, for the scores of slides that share a patient."""


class SlideTask(Protocol):
    """A command's work on one slide. It is picklable, and holds no network."""

    def load(self) -> None: ...

    def __call__(self, case: Case) -> SlideStatus: ...


class ExplainedCohort:
    """Checks its inputs when made, and opens no slide. `explainer` does, for each of `cases`.

    `slides` are slides, feature files, or both. `for_class` fixes the class that is explained,
    which is otherwise the positive one of two, or each patient's likeliest of more.
    """

    def __init__(
        self,
        run: str | Path,
        slides: Paths,
        out: str | Path,
        *,
        target: str | None = None,
        for_class: str | None = None,
        features: Paths | None = None,
        table: str | Path | None = None,
        where: Sequence[str] = (),
        slide_table: str | Path | None = None,
        patient_column: str | None = None,
        slide_column: str | None = None,
        weights: str | Path | None = None,
        tumour: str | Path | None = None,
        assume_mpp: float | None = None,
        regions: str | Path | None = None,
        device: str = "auto",
        overwrite: bool = False,
    ) -> None:
        check_assumed(assume_mpp)
        self.out, run = Path(out), choose_run(Path(run), target)
        if self.out.resolve() in (run.resolve(), model_folder(run).resolve().parent):
            raise InputError(
                f"{out} is the run, whose report would be replaced. Choose another -o."
            )
        file = ModelFile(run, _revision(run), weights)
        self.model = model = file.on(torch.device("cpu"))
        self.output = _output(model.target, for_class)
        self.record = RunRecord(run)
        sources, files = _find(slides, features, model)
        offered = [(source.name, source.path) for source in sources] or files
        if table is not None:
            self.cohort = read_cohort(
                table,
                columns=model.inputs,
                optional=model.target.columns,
                slide_table=slide_table,
                files=offered,
                patient_column=patient_column,
                slide_column=slide_column,
                where=where,
            ).match(offered)
        elif model.inputs:
            raise InputError(f"This model also needs {some(model.inputs)}. Give them with --table.")
        elif where or slide_table or patient_column or slide_column:
            raise InputError(
                "--where, --slide-table and the options that name columns need --table."
            )
        else:
            self.cohort = _as_in_run(Cohort.from_files(offered), self.record)
        entries = _entries(self.cohort, sources, files, self.record)
        self.cases = _cases(entries, self.cohort, model, self.record)

        folder = self.out / "features"
        task = extraction_for(model, folder, weights, tumour, assume_mpp, regions, device)
        if (regions or tumour) and (files or model.features.tool != "histomark"):
            raise InputError("--regions and --tumour apply to slides. For features, use `extract`.")
        if model.reads_pixels:
            spec = Inputs.spec(task, model.networks[0].backbone)
            check_features(model.features, spec, "The features of these slides")
        extracts = model.features.tool == "histomark" and not all(map(_has_features, entries))
        finder = FeatureFinder(task, self.out, overwrite)
        self.explainer = Explainer(file, self.output, finder, self.record.held_out(), extracts)
        self.identity: dict[str, Any] = {
            "model": file.revision,
            "class": self.output,
            "cohort": fingerprint(
                self.cohort.patients.to_csv(), self.cohort.slides[["slide", "patient"]].to_csv()
            ),
        }

    def process(
        self, task: SlideTask, spread: Spread, take_folder: Callable[[], None], summarise: Summarise
    ) -> pd.DataFrame:
        """Run the task on this shard's cases, and return their rows of `status.csv`.

        A prediction pools a patient's slides. Where there are several, each is first scored in a
        job of its own, whichever shard it is in, so that none can take another down with it.
        """
        cases, counts = self.cases, Counter(case.patient for case in self.cases)
        pooling = {c.patient for c in cases if counts[c.patient] > 1 and spread.takes(c.name)}
        if pooling:
            wanted = sorted((c for c in cases if c.patient in pooling), key=lambda c: c.name)
            read = _Read(self.explainer, self.out / POOLED)
            with replace(spread, shard=None).start() as run:
                run.prepare(task.load)
                take_folder()
                claim(read.folder, "pool", self.identity, overwrite=True)
                cases = _pooled(cases, run.run(read, wanted, read.folder, description="Pooling"))
        with spread.start() as run:
            run.prepare(task.load)
            take_folder()
            return run.run(task, cases, self.out, description="Slides", summarise=summarise)


@dataclass(frozen=True)
class _Read:
    """The task that scores one slide. The details of its status are those of its `Reading`."""

    explainer: Explainer
    folder: Path

    def __call__(self, case: Case) -> SlideStatus:
        def make() -> Made:
            details = asdict(self.explainer.read(case))
            return Made(SlideStatus(case.name, "ok", details.pop("tiles"), details=details))

        record = SlideRecord(case.name, self.folder / "records" / f"{case.name}.json")
        return record.refresh(make, self.explainer.stamp(case))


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


def _cases(entries: Iterable[Entry], cohort: Cohort, model: Model, record: RunRecord) -> list[Case]:
    """A case for each entry, which is in the order of the cohort's slides."""
    truths = _truth(model.target, cohort)
    inputs = clinical_values(cohort, model.inputs, model.folds[0].clinical)
    owned = defaultdict(list)
    for name, entry in zip(cohort.slides["patient"], entries, strict=True):
        owned[name].append(entry)
    cases = []
    for name, own in owned.items():
        try:
            fold, problem = record.fold(name, [entry.name for entry in own]), ""
        except SlideError as error:
            fold, problem = None, str(error)
        earlier = record.prediction(name)
        truth = truths.get(name, _earlier_truth(model.target, earlier))
        patient = Patient(name, fold, inputs.loc[[name]], truth, earlier)
        cases += [Case(entry, patient, problem=problem) for entry in own]
    return cases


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


def _as_in_run(cohort: Cohort, record: RunRecord) -> Cohort:
    """Give the run's own slides back to their patients."""
    slides = cohort.slides
    owners = [record.patient_of(row.slide) or row.patient for row in slides.itertuples()]
    slides = slides.assign(patient=owners).sort_values(["patient", "slide"], ignore_index=True)
    patients = pd.DataFrame(index=pd.Index(slides["patient"].unique(), name="patient"))
    return replace(cohort, slides=slides, patients=patients)


def _entries(
    cohort: Cohort, sources: list[SlideSource], files: list[tuple[str, Path]], record: RunRecord
) -> list[Entry]:
    by_path, names = {s.path: s for s in sources}, {path: name for name, path in files}
    matcher, entries = FileMatcher([], files), []
    for row in cohort.slides.itertuples():
        if not sources:
            entries.append(Entry(names[row.path], None, row.path))
            continue
        source = replace(by_path[row.path], mpp=row.mpp) if row.mpp > 0 else by_path[row.path]
        given, earlier = matcher.find(source.name), record.slides(source.name)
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
        for patient, value in zip(cohort.patients.index, target.truth(cohort)[:, 0], strict=True)
    }


def _earlier_truth(target: Target, earlier: Mapping[str, str]) -> str | float | None:
    if not earlier.get("truth"):
        return None
    return str(earlier["truth"]) if target.classes else float(earlier["truth"])
