"""`morphology`: measure the tissue that a model relies on, and compare it between groups."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from PIL import Image

from histomark.arrays import Floats
from histomark.cytology.finder import CellFinder
from histomark.cytology.outlines import Outlined
from histomark.cytology.stains import default_stains
from histomark.cytology.survey import survey_slide
from histomark.errors import InputError, SlideError, some
from histomark.explanations.cohort import Case, ExplainedCohort, ExplainedSlide, Explainer
from histomark.explanations.comparison import Comparison, check_umap, compare_patients
from histomark.explanations.evidence import SlideBags, tile_attention
from histomark.explanations.tile_cells import (
    CellSource,
    Corners,
    OnPixels,
    find_cell_files,
    inside,
    read_cell_file,
    standard_columns,
)
from histomark.explanations.tile_choice import TEXTURES, TileChoice, measure_texture
from histomark.mil.bags import Bag
from histomark.mil.model import Model
from histomark.options.declare import command
from histomark.options.explanations import Morphology
from histomark.reports.morphology import Study, headline, outlined_tile, write_report
from histomark.reports.notebook import Shown
from histomark.runtime.files import atomic_path, read_csv, write_csv
from histomark.runtime.fingerprints import file_stamps, fingerprint
from histomark.runtime.folder import RunFolder
from histomark.runtime.progress import track
from histomark.runtime.records import Record
from histomark.runtime.tasks import SlideStatus, SlideTask
from histomark.segmenters.finders import finder_name, load_finder
from histomark.slides.reader import DamagedRegion, Slide
from histomark.stats.group_tests import FALSE_DISCOVERY_RATE

_WAITING = "Other shards have slides left. The last to end compares the patients."


@command(Morphology)
def morphology(o: Morphology) -> "MorphologyResult":
    choice, outlined = (
        TileChoice(o.tiles, o.share, o.confidence, o.max_tiles, o.seed),
        cast(Outlined | None, o.outlines),
    )
    if o.clusters == 1:
        raise InputError("--clusters is 1. Give 2 to 12, or 0 for none.")
    if o.cells and (
        o.cells.resolve().is_relative_to(o.out.resolve())
        or o.out.resolve().is_relative_to(o.cells.resolve())
    ):
        raise InputError(f"-o {o.out} and --cells {o.cells} overlap. Choose another -o.")
    if o.umap:
        check_umap()
    cell_files, explained = o.cells and find_cell_files(o.cells, outlined), ExplainedCohort(o)
    _check_model(explained, choice, o.by)
    names = [case.name for case in explained.cases]
    if cell_files and not any(name.casefold() in cell_files for name in names):
        raise InputError(
            f"No file in {o.cells} is named after a slide. It has {some(cell_files, 3)}, and the "
            f"slides are {some(names, 3)}."
        )
    cells_from = f"imported {outlined or 'cells'}" if cell_files else finder_name(o.segmenter)
    task = MeasureTiles(
        explained.explainer,
        o.out,
        choice,
        o.texture_mpp,
        cell_files or None,
        outlined,
        tuple(o.segmenter),
        cells_from,
    )
    analysis, cohort = o.pick("by", "per_cell", "clusters"), explained.cohort
    patients = fingerprint(cohort.patients.to_csv(), cohort.slides[["slide", "patient"]].to_csv())
    writes = ["status.csv", "report.html", "tests.csv", "patients.csv"]
    writes += [f"{kind}/{{slide}}.{suffix}" for kind, suffix in _SUFFIXES.items()]
    settings = explained.identity | task.meaning
    folder = RunFolder.of(
        o, settings, cohort=analysis | {"cohort": patients}, reads=explained.reads, writes=writes
    )
    result = MorphologyResult(o.out, pd.DataFrame(), pd.DataFrame(), pd.DataFrame(), _WAITING)

    def summarise(status: pd.DataFrame) -> None:
        nonlocal result
        result = compare_cohort(explained, task, status, umap=o.umap, **analysis)

    status = explained.process(task, task.load, folder, explained.spread(o), summarise)
    return replace(result, status=status)


def _check_model(explained: ExplainedCohort, choice: TileChoice, by: str) -> None:
    target = explained.model.target
    if any(case.entry.source is None for case in explained.cases):
        raise InputError("Cells are measured on pixels. Give the slides, and not only features.")
    if explained.output is None:
        raise InputError(
            f"'{target.name}' has the classes {some(target.classes, 10)}. Name the one to compare "
            "with the rest after --class."
        )
    if target.event and by == "truth":
        raise InputError("Survival gives no true groups. Add --by call to split by predicted risk.")
    if choice.rule == "attention" and not has_attention(explained.model):
        raise InputError("This model has no attention. Use --tiles evidence.")
    if choice.rule == "confident" and not target.classes:
        raise InputError(f"'{target.name}' has no classes to be sure of. Use --tiles evidence.")


FORMAT_VERSION = 1
WIDEST_UM = 512.0
"""Of a larger tile, only a central square of this side is measured."""

_SUFFIXES = {"tiles": "csv", "cells": "parquet", "previews": "jpg", "records": "json"}


def _path(out: Path, kind: str, slide: str) -> Path:
    return out / kind / f"{slide}.{_SUFFIXES[kind]}"


class _Predicted(Record):
    """`records/<slide>.json`: the prediction for a slide's patient."""

    score: float
    call: str | None
    fold: int | None


@dataclass(frozen=True)
class MeasureTiles(SlideTask[Case]):
    """The task for one slide. `cell_files` maps slide names, in lower case, to imported cells."""

    reports_effort = True

    explainer: Explainer
    out: Path
    choice: TileChoice
    texture_mpp: float
    cell_files: Mapping[str, Path] | None
    outlines: Outlined | None
    segmenters: tuple[Path, ...]
    cells_from: str

    @property
    def meaning(self) -> dict[str, Any]:
        """The settings that decide what is measured."""
        tiles = asdict(self.choice)
        return {"tiles": tiles, "texture_mpp": self.texture_mpp, "cells": self.cells_from}

    def load(self) -> None:
        """Load the networks, or say why they cannot be used."""
        self._finder()
        self.explainer.load()

    def inputs(self, case: Case) -> object:
        file = (self.cell_files or {}).get(case.name.casefold())
        return self.explainer.stamp(case), file_stamps([file] if file else []), self.outlines

    def _finder(self) -> CellFinder:
        return load_finder(
            "he", self.segmenters, self.explainer.finder.task.device, self.cells_from
        )

    def __call__(self, case: Case) -> SlideStatus:
        file = (self.cell_files or {}).get(case.name.casefold())
        if self.cell_files and not file:
            ending = next(iter(self.cell_files.values())).suffix
            raise SlideError(f"--cells has no file for this slide, such as {case.name}{ending}.")
        explained = self.explainer(case)
        values = self._tile_values(explained)
        qualifying = self.choice.qualifying(values)
        rows, notes = self.choice.capped(qualifying, case.name), list(explained.notes)
        measured = cells = 0
        if len(rows):
            with explained.open() as slide:
                measured, cells = self._measure(explained, slide, rows, values, file)
            if measured < len(rows):
                notes.append(f"Damaged tiles left out: {len(rows) - measured}.")
            if not cells:
                notes.append("No cell lies in the chosen tiles.")
        else:
            notes.append(f"No tile is scored beyond {self.choice.confidence:g}.")
        details = {"slide_tiles": len(values), "qualifying_tiles": len(qualifying), "cells": cells}
        mpp, call = explained.located.mpp, explained.prediction.get("forced_call")
        _Predicted(score=explained.score, call=call, fold=explained.fold).save(
            _path(self.out, "records", case.name)
        )
        return SlideStatus(case.name, "ok", measured, mpp, " ".join(notes), details)

    def _tile_values(self, explained: ExplainedSlide) -> Floats:
        if self.choice.rule != "attention":
            return explained.evidence if self.choice.rule == "evidence" else explained.own_scores
        assert explained.attention is not None
        return explained.attention

    def _measure(
        self,
        explained: ExplainedSlide,
        slide: Slide,
        rows: np.ndarray,
        values: Floats,
        file: Path | None,
    ) -> tuple[int, int]:
        """Save the tiles' texture, their cells and one picture. Returns how many of each."""
        survey = survey_slide(slide, "he", default_stains("he"))
        source: CellSource = (
            read_cell_file(file, slide, survey, self.outlines)
            if file
            else OnPixels(slide, survey, self._finder())
        )
        chosen, name = explained.located.tiles, explained.name
        paths = {kind: _path(self.out, kind, name) for kind in _SUFFIXES}
        unusual = np.abs(values - np.median(values[rows]))
        typical = None
        done: list[Corners] = []
        tiles, cells = [], []
        for row in track(rows.tolist(), name):
            box = _measured_box(chosen.coords[row], chosen.side, slide)
            (x, y), (width, height) = box[:2], box[2:] - box[:2]
            across, down = (
                max(2, round(n * slide.mpp / self.texture_mpp)) for n in (width, height)
            )
            try:
                pixels = slide.read(x, y, width, height, (across, down))
                found = source.within(box)
            except DamagedRegion:
                continue
            if typical is None or unusual[row] < typical[0]:
                typical = unusual[row], (pixels, found, box * slide.mpp)
            place = {"tile": row, "x": x, "y": y, "width": width, "height": height}
            texture = measure_texture(chosen.normalise(pixels[None])[0])
            tiles.append(place | {"tile_value": values[row]} | texture)
            # Tiles may overlap, and a cell belongs to the first that holds it.
            seen = inside(found.table[["x_um", "y_um"]].to_numpy() / slide.mpp, np.array(done))
            cells.append(standard_columns(found.table[~seen]).assign(tile=row))
            done.append(box)
        if typical is None:
            raise SlideError("Every chosen tile is damaged. Copy or scan the slide again.")
        with atomic_path(paths["previews"]) as hidden:
            Image.fromarray(outlined_tile(*typical[1])).save(hidden, "jpeg", quality=88)
        write_csv(paths["tiles"], pd.DataFrame(tiles))
        table = pd.concat([part for part in cells if len(part)] or cells[:1], ignore_index=True)
        table.attrs = {"format_version": FORMAT_VERSION}
        with atomic_path(paths["cells"]) as hidden:
            table.to_parquet(hidden)
        return len(tiles), len(table)


def has_attention(model: Model) -> bool:
    """Whether the model weighs tiles. That can hang on its settings, so a small bag is tried."""
    tiles = torch.randn(4, model.features.width, generator=torch.Generator().manual_seed(0))
    bag = Bag(tiles, torch.arange(8.0).reshape(4, 2))
    return tile_attention(SlideBags(model, dict.fromkeys(model.networks, bag))) is not None


def _measured_box(corner: np.ndarray, side: float, slide: Slide) -> Corners:
    """A tile's box, less what lies off the slide, which would count as smooth texture."""
    trim = math.ceil(max(0, side - WIDEST_UM / slide.mpp) / 2)
    box = np.concatenate([corner + trim, corner + side - trim]).astype(float)
    return box.clip(0, [slide.width, slide.height] * 2)


@dataclass(frozen=True, eq=False)
class MorphologyResult(Shown):
    """The rows of `tests.csv`, `patients.csv` and `status.csv`, and the finding in a sentence.

    `status` has a shard's own slides. The other tables are empty while other shards have any left.
    """

    folder: Path
    tests: pd.DataFrame
    patients: pd.DataFrame
    status: pd.DataFrame
    finding: str

    def __str__(self) -> str:
        return self.finding


def compare_cohort(
    explained: ExplainedCohort,
    task: MeasureTiles,
    status: pd.DataFrame,
    *,
    by: str,
    clusters: int,
    per_cell: bool,
    umap: bool,
) -> MorphologyResult:
    """Write `tests.csv`, `patients.csv` and the report, from the `status` of every slide."""
    out, choice, records = task.out, task.choice, _records(status, explained)
    by_tile = by == "call" and choice.rule == "confident"
    records["group"], groups = _groups(records, explained, by)
    patients = _patients(records, out, by_tile)
    slides_of = records[records["tiles"] > 0].groupby("patient")["slide"]

    def measured(row: Hashable) -> tuple[pd.DataFrame, pd.DataFrame]:
        patient, group = patients.loc[row, ["patient", "group"]]
        return _measurements(out, slides_of.get_group(patient), group if by_tile else None)

    found = compare_patients(
        patients, measured, clusters=clusters, per_cell=per_cell, seed=choice.seed
    )
    study = Study(
        target=explained.model.target.name,
        groups=groups,
        choice=choice,
        cells_from=task.cells_from,
        texture_mpp=task.texture_mpp,
        by_call=by == "call",
        per_cell=per_cell,
        umap=umap,
    )
    tests, summaries = _tests_table(found, study), _patients_table(patients, found, groups)
    write_csv(out / "tests.csv", tests)
    write_csv(out / "patients.csv", summaries)
    records["preview"] = [_path(out, "previews", name) for name in records["slide"]]
    write_report(out, study, found, tests, patients, records, status)
    return MorphologyResult(out, tests, summaries, status, headline(study, tests, patients))


def _records(status: pd.DataFrame, explained: ExplainedCohort) -> pd.DataFrame:
    """A row for each slide that was read, with its patient's truth, call and site."""
    out, done = explained.out, status[status["status"] == "ok"]
    if not done["tiles"].sum():
        raise InputError(
            f"No tile could be measured. {status['slide'][0]}: {status['message'][0]} "
            f"See {out / 'status.csv'}."
        )
    sites, rows = explained.cohort.patients.get("site", {}), []
    owners = {case.name: case.patient for case in explained.cases}
    for name, tiles in zip(done["slide"], done["tiles"], strict=True):
        record, patient = _Predicted.load(_path(out, "records", name)), owners[name]
        if pd.isna(site := sites.get(patient.name)):
            site = patient.earlier.get("site") or None
        own = {"patient": patient.name, "truth": patient.truth, "site": site}
        rows.append(
            own | {"slide": name, "tiles": tiles} | {"score": record.score, "call": record.call}
        )
    return pd.DataFrame(rows)


def _groups(
    records: pd.DataFrame, explained: ExplainedCohort, by: str
) -> tuple[pd.Series, tuple[str, str]]:
    """Each slide's group (0, 1 or NaN), and the names of the two groups."""
    target = explained.model.target
    if target.classes:
        assert explained.output is not None
        first, *more = (name for k, name in enumerate(target.classes) if k != explained.output)
        wanted, values = target.classes[explained.output], records[by]
        group = (values == wanted).astype(float).where(values.notna())
        return group, (f"not {wanted}" if more else first, wanted)
    values = records["truth" if by == "truth" else "score"].astype(float)
    middle = values.groupby(records["patient"]).first().dropna().median()
    group = (values > middle).astype(float).where(values.notna())
    return group, (f"up to {middle:.3g}", f"above {middle:.3g}")


def _patients(records: pd.DataFrame, out: Path, by_tile: bool) -> pd.DataFrame:
    """The patients who have tiles. When tiles are grouped singly, one may be in both groups."""
    rows = records[records["tiles"] > 0]
    if by_tile:
        calls = [sorted(set(_tile_calls(_read_tiles(out, name)))) for name in rows["slide"]]
        rows = rows.assign(group=calls).explode("group").astype({"group": float})
    once = rows.drop_duplicates(["patient", "group"] if by_tile else "patient", ignore_index=True)
    return once[["patient", "site", "group"]]


def _read_tiles(out: Path, slide: str) -> pd.DataFrame:
    return read_csv(_path(out, "tiles", slide), ["tile", "tile_value", *TEXTURES])


def _tile_calls(tiles: pd.DataFrame) -> pd.Series:
    return (tiles["tile_value"] > 0.5).astype(float)


def _measurements(
    out: Path, slides: pd.Series, call: float | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """These slides' tiles and cells, or only those of the tiles with this call."""
    all_tiles, all_cells = [], []
    for name in slides:
        tiles = _read_tiles(out, name)
        cells = pd.read_parquet(_path(out, "cells", name))
        if call is not None:
            tiles = tiles[_tile_calls(tiles) == call]
        all_tiles.append(tiles)
        all_cells.append(cells[cells["tile"].isin(tiles["tile"])])
    return pd.concat(all_tiles, ignore_index=True), pd.concat(all_cells, ignore_index=True)


def _tests_table(found: Comparison, study: Study) -> pd.DataFrame:
    tests = found.tests.reset_index()
    if study.descriptive:
        tests = tests.drop(columns="q_within_sites", errors="ignore").assign(q_value=np.nan)
    tests.insert(2, "unit", [study.unit(subject) for subject in tests["subject"]])
    tests.insert(3, "group_0", study.groups[0])
    tests.insert(4, "group_1", study.groups[1])
    differs = tests["q_value"] <= FALSE_DISCOVERY_RATE
    return tests.assign(differs=differs, descriptive=study.descriptive)


def _patients_table(
    patients: pd.DataFrame, found: Comparison, groups: tuple[str, str]
) -> pd.DataFrame:
    names = [f"{subject}: {measure}" for subject, measure in found.summaries.columns]
    named = patients.assign(group=patients["group"].map(dict(enumerate(groups))))
    return named.join(found.summaries.set_axis(names, axis=1))
