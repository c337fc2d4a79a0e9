"""`cells`, `score` and `calibrate`: from slides to cells, and on to a marker's scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.commands.arrays import core_table, split_arrays, with_cores
from histomark.commands.cell_task import FindCells
from histomark.commands.inputs import slide_inputs, slides_of
from histomark.cytology.export import MEASUREMENTS
from histomark.cytology.imports import find_exports
from histomark.cytology.stains import Stain, check_stain
from histomark.cytology.table import SlideCells, add_column, read_cells
from histomark.errors import InputError
from histomark.ihc.calibration import control_colours, known_scores, require_categories, thresholds
from histomark.ihc.marker import Marker, Row
from histomark.ihc.markers import find_marker
from histomark.ihc.pooling import pooled_score
from histomark.ihc.review import Corrector, changes_table, load_review, review_digest, review_folder
from histomark.ihc.settings import MarkerSettings, load_scoring
from histomark.options.cells import Calibrate, Cells, FindsCells, Score
from histomark.options.declare import command
from histomark.reports.manuscript import FILES as MANUSCRIPT_FILES
from histomark.reports.scoring import ScoredSlide, draw_slide, write_report
from histomark.runtime.files import write_bytes, write_csv, write_json
from histomark.runtime.folder import RunFolder
from histomark.runtime.tasks import run_slides
from histomark.runtime.workers.pool import Spread, Workers
from histomark.segmenters.finders import finder_name
from histomark.slides.annotations import regions_folder
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import Slide
from histomark.slides.sources import SlideSource

_CELL_FILES = (
    "status.csv",
    "{slide}.geojson.gz",
    "{slide}.geojson",  # from 0.1.0, and not to be left beside a newer result
    "cells/{slide}.parquet",
    "outlines/{slide}.parquet",
    "records/{slide}.json",
)
_SCORE_FILES = (
    *_CELL_FILES,
    *("scores.csv", "readouts.csv", "pieces.csv", "scoring.json", "report.html"),
    *MANUSCRIPT_FILES,
    *("patients.csv", "counted/{slide}.parquet", "changes.csv"),
    *("pages/{slide}.html", "figures/{slide}_membrane_od.*"),
)
_COUNTS = ("tumour_cells", "cells", "lymphocytes", "intensity", "allred_score", "corrections")


@command(Cells)
def cells(o: Cells) -> pd.DataFrame:
    if o.stain == "he" and o.calibration is not None:
        raise InputError("A calibration is for IHC. Leave it out with --stain he.")
    task, sources, reads = _plan(o, check_stain(o.stain), load_scoring(o.calibration))
    with (
        Spread.of(o, len(sources), worker_gb=3).start(task.load) as workers,
        RunFolder.of(o, task.meaning(), reads=reads, writes=_CELL_FILES) as folder,
    ):
        return run_slides(task, split_arrays(o, sources, folder, workers), folder, workers)


@command(Score)
def score(o: Score) -> pd.DataFrame:
    marker = find_marker(o.marker)
    plan, sources, reads = _plan(
        o, marker.stain, load_scoring(o.calibration, o.settings, marker.settings)
    )
    review = review_folder(o.review) if o.review else None
    task = ScoreSlide(**vars(plan), marker_name=marker.name, review=review, pools=bool(o.tma))
    with (
        Spread.of(o, len(sources), worker_gb=3).start(task.load) as workers,
        RunFolder.of(o, task.meaning(), reads=[*reads, review], writes=_SCORE_FILES) as folder,
    ):
        return task.run(split_arrays(o, sources, folder, workers), folder, workers)


@command(Calibrate)
def calibrate(o: Calibrate) -> pd.DataFrame:
    marker = find_marker(o.marker)
    if (controls := marker.controls) is None:
        raise InputError(
            f"{marker.title} are scored with no stain threshold, so there is nothing to calibrate."
        )
    slides = [o.controls, *([o.slides] if o.slides else [])]
    shared = o.pick("out", "regions", "region_class", "segmenter", "assume_mpp", "device")
    plan, sources, reads = _plan(Score(slides, **shared, geojson=False), "ihc", marker.settings())
    known = known_scores(o.controls, sources)
    settings = {
        "marker": marker.name,
        "cells_from": plan.cells_from,
        "regions": plan.counted,
    }
    writes = (*_SCORE_FILES, "calibration.json", "controls.csv")
    colours = control_colours(sources, known, plan.regions, o.assume_mpp)
    with (
        Spread.of(o).start(plan.load) as workers,
        RunFolder.of(o, settings, cohort={"controls": known}, reads=reads, writes=writes) as folder,
    ):
        scoring = load_scoring(None, colours, marker.settings)
        task = ScoreSlide(**vars(replace(plan, scoring=scoring)), marker_name=marker.name)
        require_categories(task.run(sources, folder, workers), controls.column)
        level, by_score = {}, defaultdict(list)
        for name, score in known.items():
            level[name] = controls.level(
                read_cells(task.path("cells", name), marker.cell_columns), scoring
            )
            by_score[score].append(level[name])
        scoring = load_scoring(None, colours | thresholds(by_score), marker.settings)
        scores = replace(task, scoring=scoring).run(sources, folder, workers)
        table = scores[["slide", "tumour_cells", controls.column]].assign(
            expected=[controls.values[known[name]] for name in scores["slide"]],
            level_od=scores["slide"].map(level).round(2),
        )
        table["agrees"] = table[controls.column] == table["expected"]
        write_csv(o.out / "controls.csv", table)
        if table["agrees"].all():
            scoring.save(o.out / "calibration.json")
    return table


def _plan(
    o: FindsCells, stain: Stain, scoring: MarkerSettings
) -> tuple[FindCells, list[SlideSource], list[Path | None]]:
    """The task that the options ask for, its slides, and all that it reads."""
    check_assumed(o.assume_mpp)
    regions, exports = regions_folder(o.regions), find_exports(o.cells) if o.cells else []
    if not (o.slides or exports):
        raise InputError("Give slides, or cells from QuPath with --cells.")
    if o.tma and exports:
        raise InputError("--tma finds each core's cells itself. Leave out --cells.")
    sources = slides_of(o) if o.slides else [SlideSource(each.name, each.path) for each in exports]
    cells_from = finder_name(o.segmenter)
    if exports:
        cells_from = f"imported {o.outlines or 'cells'}" if o.slides else "imported measurements"
    task = FindCells(
        stain=stain,
        scoring=scoring,
        cells_from=cells_from,
        regions=regions,
        segmenters=tuple(o.segmenter),
        exports={export.name.casefold(): export.path for export in exports} or None,
        **o.pick("out", "outlines", "assume_mpp", "geojson", "tile_px", "device"),
    )
    reads = [
        regions,
        o.tma,
        None if o.calibration == o.out / "scoring.json" else o.calibration,
        *slide_inputs(o, sources),
        *{each.path.parent for each in exports},
    ]
    return task, sources, reads


@dataclass(frozen=True)
class ScoreSlide(FindCells):
    """Finds a slide's cells, and adds its scores and pictures to its record."""

    settings_files = ("scoring.json",)

    marker_name: str = "her2"
    review: Path | None = None
    pools: bool = False

    @property
    def marker(self) -> Marker:
        """The marker that is scored."""
        return find_marker(self.marker_name)

    def meaning(self) -> dict[str, Any]:
        return super().meaning() | {
            "marker": self.marker_name,
            "scoring": self.scoring.model_dump(),
            **({"review": True} if self.review else {}),
        }

    def inputs(self, source: SlideSource) -> object:
        return [super().inputs(source), review_digest(self.review, source.name)]

    def finish(self, name: str, slide: Slide | None, record: SlideCells) -> ScoredSlide:
        marker, scoring = self.marker, self.scoring
        stored, outlines = self.path("cells", name), self.path("outlines", name)
        corrector = Corrector(stored, record, slide, marker, scoring, also=MEASUREMENTS)
        if self.review:
            corrected, scored = corrector.reviewed(load_review(self.review, name))
        else:
            scored = corrector.score(corrected := corrector.correct([]))
        if marker.compartment == "nucleus":
            nuclei = corrector.table["nucleus_od"].notna()
            add_column(
                stored,
                "positive",
                nuclei & np.asarray(marker.grade(corrector.table, scoring), bool),
            )
        table = corrected.cells.copy(deep=False)
        table["grade"] = ""
        if self.pools and not scored.refused and scored.summary["tumour_cells"] is not None:
            counted = table.filter(marker.cell_columns)
            counted.attrs = {"format_version": 1, "outlined": bool(corrected.outlined)}
            write_bytes(self.path("counted", name), counted.to_parquet(index=False))
        if (grades := marker.grade(scored.tumour, scoring)) is not None:
            table.loc[scored.tumour.index, "grade"] = np.array(marker.grade_names, object)[grades]
        self.export(name, corrected.batches(table, outlines), record)
        batches = corrected.batches(table, outlines)
        pictures = draw_slide(self.out, name, slide, scored, batches, marker, scoring)
        rows = {"summary": scored.summary, "readouts": scored.readouts, "pieces": scored.pieces}
        return ScoredSlide.model_validate(dict(record) | rows | {"pictures": pictures})

    def run(
        self, sources: Sequence[SlideSource], folder: RunFolder, workers: Workers
    ) -> pd.DataFrame:
        """Score the slides, write the folder's tables, and return these slides' scores."""
        return self._tables(run_slides(self, sources, folder, workers, self._summarise))[0]

    def _tables(self, status: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
        """These slides' rows of `scores.csv`, `readouts.csv` and `pieces.csv`."""
        scores, readouts, pieces = [], [], []
        for name, state, message in status[["slide", "status", "message"]].itertuples(index=False):
            slide = {"slide": name}
            if state != "ok":
                scores.append(slide | {"flags": f"{state}: {message}"})
                readouts.append(scores[-1])
                continue
            record = ScoredSlide.load(self.path("records", name))
            white = " ".join(f"{level:g}" for level in record.stains.white) if record.stains else ""
            scores.append(slide | record.summary | {"white_rgb": white})
            evidence = {key: record.summary[key] for key in ("tumour_cells", "flags")}
            readouts.append(slide | record.readouts | evidence)
            pieces += [slide | piece for piece in record.pieces]
        return (
            with_cores(self._scores("slide", scores), self.out),
            with_cores(pd.DataFrame(readouts).round(6), self.out),
            with_cores(
                pd.DataFrame(pieces, columns=None if pieces else ["slide", "piece"]).round(4),
                self.out,
            ),
        )

    def _scores(self, key: str, rows: list[Row]) -> pd.DataFrame:
        table, first = pd.DataFrame(rows), [key, *self.marker.leading]
        middle = [column for column in table if column not in (*first, "flags")]
        table = table.reindex(columns=[*first, *middle, "flags"]).round(4)
        counts = {column: "Int64" for column in _COUNTS if column in table}
        return table.astype(counts | {"flags": object})

    def _patients(self, scores: pd.DataFrame) -> list[Row]:
        """The rows of `patients.csv`."""
        rows = []
        for patient, cores in scores.groupby("patient") if "patient" in scores else ():
            paths = {name: self.path("counted", name) for name in cores["slide"]}
            counted = {name: pd.read_parquet(path) for name, path in paths.items() if path.exists()}
            rows.append(
                {"patient": patient} | pooled_score(self.marker, self.scoring, cores, counted)
            )
        return rows

    def _summarise(self, status: pd.DataFrame) -> None:
        tables = self._tables(status)
        if patients := self._patients(tables[0]):
            write_csv(self.out / "patients.csv", self._scores("patient", patients))
        if self.review:
            write_csv(self.out / "changes.csv", changes_table(self.review, status["slide"]))
        for name, table in zip(("scores", "readouts", "pieces"), tables, strict=True):
            write_csv(self.out / f"{name}.csv", table)
        locked = self.scoring.model_dump() | {
            "marker": self.marker_name,
            "cells_from": self.cells_from,
            "regions": self.counted,
        }
        write_json(self.out / "scoring.json", locked)
        records = {
            n: self.path("records", n) for n in status.loc[status["status"] == "ok", "slide"]
        }
        arrays = sorted(set(core_table(self.out)["array"]))
        write_report(self.out, self.marker, tables[0], records, locked, arrays)
