"""The task that `cells`, `score` and `calibrate` run on each slide."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
import shapely

from histomark.cytology.export import write_cell_geojson
from histomark.cytology.finder import CellFinder
from histomark.cytology.imports import TABLES, read_measurements, read_outlines
from histomark.cytology.outlines import ImportedOutlines, Outlined
from histomark.cytology.scan import TILE_PX, Scan
from histomark.cytology.stains import Stain, default_stains
from histomark.cytology.survey import pieces_of_cells, survey_slide
from histomark.cytology.table import FORMAT_VERSION, Cells, read_cells, stream_cells, write_cells
from histomark.cytology.untrained import UntrainedFinder
from histomark.ihc.settings import Scoring
from histomark.runtime.cores import available_cores
from histomark.runtime.errors import SlideError
from histomark.runtime.fingerprints import file_digest, file_stamps
from histomark.runtime.runner import SlideStatus
from histomark.slides.annotations import read_regions, regions_file
from histomark.slides.reader import Slide, open_slide
from histomark.slides.shapes import MAX_COORDINATE
from histomark.slides.sources import SlideSource, slide_files
from histomark.workflows.slide_records import Made, SlideRecord

Record = dict[str, Any]

_FILES = ("cells", "outlines", "geojson")
_MOST_THREADS = 8  # each holds a tile, which takes about 250 MB
_SHARP_MPP = 0.6
_ALL_COUNTED = "no class marks the imported tumour cells, so all cells count as tumour"


@dataclass(frozen=True)
class FindCells:
    """The task for one slide. What it learnt is kept in `out/records/<slide>.json`.

    `exports` maps folded slide names to imported cells. With no slides, a source is its export.
    """

    out: Path
    stain: Stain
    scoring: Scoring
    cells_from: str = "untrained"
    regions: Path | None = None
    segmenters: tuple[Path, ...] = ()
    exports: Mapping[str, Path] | None = None
    outlines: Outlined | None = None
    assume_mpp: float | None = None
    geojson: bool = True
    tile_px: int = TILE_PX
    device: str = "auto"

    def meaning(self) -> dict[str, Any]:
        """The settings that two runs must share to fill one folder."""
        return {
            "stain": self.stain,
            "cells_from": self.cells_from,
            "regions": self.regions is not None,
            "scoring": self.scoring.model_dump() if self.stain == "ihc" else None,
        }

    def load(self) -> None:
        """Load the networks, if there are any, or say why they cannot be used."""
        _finder(self.stain, self.segmenters, self.device, self.cells_from)

    def path(self, kind: str, name: str) -> Path:
        """Where a slide's `cells`, `outlines`, `records` or `geojson` file is."""
        if kind == "geojson":
            return self.out / f"{name}.geojson"
        return self.out / kind / f"{name}.{'json' if kind == 'records' else 'parquet'}"

    def has_slide(self, source: SlideSource) -> bool:
        """Whether there are pixels, and not only imported measurements."""
        return self.exports is None or self.exports.get(source.name.casefold()) != source.path

    def __call__(self, source: SlideSource) -> SlideStatus:
        if source.problem:
            raise SlideError(source.problem)
        regions = None if self.regions is None else regions_file(self.regions, source.name)
        export = self._export(source)
        files = {kind: self.path(kind, source.name) for kind in _FILES}
        return SlideRecord(source.name, self.path("records", source.name), files).refresh(
            lambda: self._make(source, regions, export),
            [FORMAT_VERSION, type(self).__name__, self.meaning()],
            file_stamps([*slide_files(source), *([export] if export else [])]),
            [source.mpp, self.assume_mpp, self.geojson, self.tile_px],
            regions and file_digest(regions),
        )

    def finish(self, name: str, slide: Slide | None, record: Record) -> None:
        """What follows once a slide's cell table is written."""
        shown = ["x_um", "y_um", "cell_class", "membrane_od", "cytoplasm_od", "completeness"]
        self.export(name, read_cells(self.path("cells", name), shown), record)

    def export(self, name: str, table: pd.DataFrame, record: Record) -> None:
        """Write the slide's cells for QuPath, if that is wanted and their pixel size is known."""
        if self.geojson and record["mpp"]:
            batches = stream_cells(table, self.path("outlines", name))
            write_cell_geojson(self.path("geojson", name), batches, record["mpp"], record["origin"])

    def _make(self, source: SlideSource, regions: Path | None, export: Path | None) -> Made:
        if not self.has_slide(source):
            return self._process(source.name, None, regions, export)
        with open_slide(source, assume_mpp=self.assume_mpp) as slide:
            return self._process(source.name, slide, regions, export)

    def _process(
        self, name: str, slide: Slide | None, regions: Path | None, export: Path | None
    ) -> Made:
        record: Record = {
            "stain": self.stain,
            "cells_from": self.cells_from,
            "mpp": slide.mpp if slide else self.assume_mpp,
            "origin": slide.origin if slide else (0, 0),
            "flags": [],
        }
        if export and (slide is None or export.name.lower().endswith(TABLES)):
            self._import(name, export, regions, record)
        elif slide is not None:
            self._scan(slide, export, regions, record)
        found = "cells" in record
        if found:
            self.finish(name, slide, record)
        notes = [*(slide.warnings if slide else ()), *record["flags"]]
        where = " inside the regions" if regions else ""
        details = {key: record.get(key) for key in ("cells", "cells_per_mm2", "white_source")}
        status = SlideStatus(
            name,
            "ok" if found else "no_tissue",
            record.get("tiles", 0),
            record["mpp"],
            "; ".join(notes) if found else f"No tissue was found{where}.",
            details,
        )
        kinds = _FILES if self.geojson and record["mpp"] else ("cells", "outlines")
        return Made(status, kinds if found else (), record)

    def _scan(
        self, slide: Slide, export: Path | None, regions: Path | None, record: Record
    ) -> None:
        ihc = self.stain == "ihc"
        survey = survey_slide(
            slide,
            self.stain,
            self.scoring.stains if ihc else default_stains("he"),
            regions=regions,
            usual_white=self.scoring.usual_white,
        )
        finder: CellFinder | ImportedOutlines
        if export:
            finder = read_outlines(export, slide, self.stain, self.outlines)
            record["flags"] += [_ALL_COUNTED] * finder.all_counted
        else:
            finder = _finder(self.stain, self.segmenters, self.device, self.cells_from)
        scan = Scan(slide, survey, finder, self.stain, self.scoring.faint_od, self.tile_px)
        if not scan.tiles or not (export or survey.tissue.any()):
            return
        if survey.white_source == "palest tissue":
            record["flags"].append("no glass in view, so densities are against the palest tissue")
        if ihc and slide.mpp > _SHARP_MPP:
            record["flags"].append(f"pixels of {slide.mpp:.2f} µm blur membranes and weaken them")
        record |= {"stains": asdict(survey.stains), "white_source": survey.white_source}
        about = {key: value for key, value in record.items() if key != "flags"}
        record |= {"tiles": len(scan.tiles), "cells": 0, "epithelium_mm2": 0.0}

        def batches() -> Iterator[Cells]:
            # A network already uses every core.
            for tile in scan.run(1 if self.segmenters else min(available_cores(), _MOST_THREADS)):
                record["cells"] += len(tile.cells.table)
                record["epithelium_mm2"] += tile.epithelium_mm2
                yield tile.cells

        name = slide.name
        write_cells(self.path("cells", name), self.path("outlines", name), batches(), about)
        # Imported cells may cover only part of the tissue.
        tissue_mm2 = math.nan if export else survey.tissue_mm2
        record["stroma_mm2"] = max(tissue_mm2 - record["epithelium_mm2"], 0.0)
        record["cells_per_mm2"] = None if export else round(record["cells"] / tissue_mm2)
        record["outlined"] = survey.outlined

    def _import(self, name: str, export: Path, regions: Path | None, record: Record) -> None:
        mpp = record["mpp"]
        measured = read_measurements(export, self.stain, mpp)
        found, record["outlined"] = measured.cells, False
        if mpp:  # QuPath measures from the origin of the scanned bounds
            found.table[["x_um", "y_um"]] += [mpp * offset for offset in record["origin"]]
        if regions is not None:
            if mpp is None:
                raise SlideError("Regions are in pixels of unknown size. Add --assume-mpp.")
            region = read_regions(regions, record["origin"])
            points = found.table[["x_um", "y_um"]].to_numpy() / mpp
            found = found.select(shapely.contains_xy(region, points[:, 0], points[:, 1]))
            record["outlined"] = bool(region.area < MAX_COORDINATE**2)
        table = found.table
        table["piece"] = pieces_of_cells(table[["x_um", "y_um"]].to_numpy())
        record["cells_from"] = measured.source
        about = {key: record[key] for key in ("stain", "cells_from", "mpp", "origin")}
        write_cells(self.path("cells", name), self.path("outlines", name), [found], about)
        areas = table.reindex(columns=["cell_area_um2"])[table["cell_class"] == "tumour"]
        record["flags"] += [_ALL_COUNTED] * measured.all_counted
        record |= {
            "cells": len(table),
            "epithelium_mm2": float(areas["cell_area_um2"].sum(skipna=False)) / 1e6 or math.nan,
            "stroma_mm2": math.nan,
        }

    def _export(self, source: SlideSource) -> Path | None:
        if self.exports is None:
            return None
        if source.name.casefold() not in self.exports:
            raise SlideError(f"--cells has no file for this slide, such as {source.name}.geojson.")
        return self.exports[source.name.casefold()]


@lru_cache(maxsize=1)
def _finder(stain: Stain, folders: tuple[Path, ...], device: str, _revision: str) -> CellFinder:
    if not folders:
        return UntrainedFinder(stain)
    from histomark.segmenters.cascade import load_cascade

    return load_cascade(folders, UntrainedFinder(stain), device)
