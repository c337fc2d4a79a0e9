"""The task that `cells`, `score` and `calibrate` run on each slide."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely

from histomark.cytology.export import MEASUREMENTS, write_cell_geojson
from histomark.cytology.finder import CellFinder
from histomark.cytology.imports import TABLES, read_measurements, read_outlines
from histomark.cytology.outlines import ImportedOutlines, Outlined
from histomark.cytology.scan import Scan
from histomark.cytology.stains import Stain, default_stains
from histomark.cytology.survey import pieces_of_cells, survey_slide
from histomark.cytology.table import (
    Cells,
    SlideCells,
    read_cells,
    stream_cells,
    write_cells,
)
from histomark.errors import SlideError
from histomark.ihc.settings import MarkerSettings
from histomark.options.cells import TILE_PX
from histomark.options.regions import chosen_classes
from histomark.runtime.cores import available_cores
from histomark.runtime.fingerprints import file_stamps
from histomark.runtime.memory import return_freed_blocks
from histomark.runtime.tasks import SlideStatus, SlideTask
from histomark.segmenters.finders import load_finder
from histomark.slides.annotations import read_regions, regions_digest, regions_file
from histomark.slides.frames import SEVERAL_SCENES, check_one_frame
from histomark.slides.reader import Slide, open_slide
from histomark.slides.shapes import MAX_COORDINATE
from histomark.slides.sources import SlideSource

_MOST_THREADS = 4  # each holds a tile, which takes about 250 MB
_SHARP_MPP = 0.6
_ALL_COUNTED = "no class marks the imported tumour cells, so all cells count as tumour"


@dataclass(frozen=True)
class FindCells(SlideTask[SlideSource]):
    """The task for one slide.

    `exports` maps folded slide names to imported cells. With no slides, a source is its export.
    """

    reports_effort = keeps_path = True

    out: Path
    stain: Stain
    scoring: MarkerSettings
    cells_from: str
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
            "regions": self.counted,
            "scoring": self.scoring.model_dump() if self.stain == "ihc" else None,
        }

    @property
    def counted(self) -> bool | list[str]:
        """Whether outlines choose the tissue: their classes, if the user named any."""
        return self.regions is not None and (sorted(chosen_classes(self.regions)) or True)

    @property
    def _measuring(self) -> str:
        """The settings that a cell's measurements depend on."""
        return repr([self.scoring.stains, self.scoring.usual_white, self.scoring.ring_od])

    def load(self) -> None:
        """Load the networks, if there are any, or say why they cannot be used."""
        if self.exports is None:
            load_finder(self.stain, self.segmenters, self.device, self.cells_from)

    def path(self, kind: str, name: str) -> Path:
        """Where a slide's `cells`, `outlines`, `records` or `geojson` file is."""
        if kind == "geojson":
            return self.out / f"{name}.geojson.gz"
        return self.out / kind / f"{name}.{'json' if kind == 'records' else 'parquet'}"

    def has_slide(self, source: SlideSource) -> bool:
        """Whether there are pixels, and not only imported measurements."""
        return self.exports is None or self.exports.get(source.name.casefold()) != source.path

    def inputs(self, source: SlideSource) -> object:
        export = self._export(source)
        return [
            [self.meaning(), source.mpp, self.assume_mpp, self.geojson, self.tile_px],
            [file_stamps([export] if export else []), regions_digest(self.regions, source.name)],
            source.window,
        ]

    def __call__(self, source: SlideSource) -> SlideStatus:
        if not self.has_slide(source):
            return self._process(source, None)
        with open_slide(source, assume_mpp=self.assume_mpp) as slide:
            return self._process(source, slide)

    def finish(self, name: str, slide: Slide | None, record: SlideCells) -> SlideCells:
        """What follows once a slide's cell table is written. Returns the record to keep."""
        shown = ["x_um", "y_um", "cell_class", *MEASUREMENTS]
        table = read_cells(self.path("cells", name), shown)
        self.export(name, stream_cells(table, self.path("outlines", name)), record)
        return record

    def export(self, name: str, batches: Iterator[Cells], record: SlideCells) -> None:
        """Write the slide's cells for QuPath, if that is wanted and their pixel size is known."""
        if self.geojson and record.mpp and record.origin != SEVERAL_SCENES:
            write_cell_geojson(
                self.path("geojson", name), batches, record.mpp, record.origin, self._measuring
            )

    def _process(self, source: SlideSource, slide: Slide | None) -> SlideStatus:
        name, export = source.name, self._export(source)
        regions = regions_file(self.regions, name) if self.regions else None
        mpp, origin = (slide.mpp, slide.origin) if slide else (self.assume_mpp, (0, 0))
        record = SlideCells(stain=self.stain, cells_from=self.cells_from, mpp=mpp, origin=origin)
        if export and (slide is None or export.name.lower().endswith(TABLES)):
            self._import(name, export, regions, record)
        elif slide is not None:
            self._scan(slide, export, regions, record)
        details = record.model_dump(include={"cells", "cells_per_mm2"}) | {
            "white_source": record.white_source
        }
        if record.cells is None:
            where = " inside the regions" if regions else ""
            return SlideStatus(name, "no_tissue", 0, mpp, f"No tissue was found{where}.", details)
        return_freed_blocks()
        self.finish(name, slide, record).save(self.path("records", name))
        notes = [*(slide.warnings if slide else ()), *record.flags]
        return SlideStatus(name, "ok", record.tiles, mpp, "; ".join(notes), details)

    def _scan(
        self, slide: Slide, export: Path | None, regions: Path | None, record: SlideCells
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
            finder = read_outlines(export, slide, self.stain, self.outlines, self._measuring)
            record.flags += [_ALL_COUNTED] * finder.all_counted
        else:
            finder = load_finder(self.stain, self.segmenters, self.device, self.cells_from)
        scan = Scan(slide, survey, finder, self.stain, self.scoring.ring_od, self.tile_px)
        if not scan.tiles or not (export or survey.tissue.any()):
            return
        if survey.white_source == "palest tissue":
            record.flags.append("no glass in view, so densities are against the palest tissue")
        if ihc and slide.mpp > _SHARP_MPP:
            record.flags.append(f"pixels of {slide.mpp:.2f} µm blur membranes and weaken them")
        record.stains, record.white_source = survey.stains, survey.white_source
        counts: list[tuple[int, float]] = []

        def batches() -> Iterator[Cells]:
            # One tile is measured while the network, which uses every core, looks at the next.
            for tile in scan.run(min(available_cores(), _MOST_THREADS)):
                counts.append((len(tile.cells.table), tile.epithelium_mm2))
                yield tile.cells

        name = slide.name
        write_cells(self.path("cells", name), self.path("outlines", name), batches(), record.about)
        record.tiles, record.cells = len(counts), sum(cells for cells, _ in counts)
        record.epithelium_mm2 = sum(area for _, area in counts)
        # Imported cells may cover only part of the tissue.
        tissue_mm2 = math.nan if export else survey.tissue_mm2
        record.stroma_mm2 = max(tissue_mm2 - record.epithelium_mm2, 0.0)
        record.cells_per_mm2 = None if export else round(record.cells / tissue_mm2)
        record.outlined = survey.outlined

    def _import(self, name: str, export: Path, regions: Path | None, record: SlideCells) -> None:
        check_one_frame(record.origin)
        mpp = record.mpp
        measured = read_measurements(export, self.stain, mpp)
        found, record.outlined = measured.cells, False
        if mpp:  # QuPath measures from the origin of the scanned bounds
            found.table[["x_um", "y_um"]] += [mpp * offset for offset in record.origin]
        if regions is not None:
            if mpp is None:
                raise SlideError("Regions are in pixels of unknown size. Add --assume-mpp.")
            region = read_regions(regions, record.origin, stroma=self.stain == "he")
            points = found.table[["x_um", "y_um"]].to_numpy() / mpp
            found = found.select(shapely.contains_xy(region, points[:, 0], points[:, 1]))
            record.outlined = bool(region.area < MAX_COORDINATE**2)
        table = found.table
        table["piece"] = pieces_of_cells(table[["x_um", "y_um"]].to_numpy())
        record.cells_from = measured.source
        write_cells(self.path("cells", name), self.path("outlines", name), [found], record.about)
        areas = table.reindex(columns=["cell_area_um2"])[table["cell_class"] == "tumour"]
        record.flags += [_ALL_COUNTED] * measured.all_counted
        record.cells = len(table)
        record.epithelium_mm2 = float(areas["cell_area_um2"].sum(skipna=False)) / 1e6 or None

    def _export(self, source: SlideSource) -> Path | None:
        if self.exports is None:
            return None
        if source.name.casefold() not in self.exports:
            raise SlideError(f"--cells has no file for this slide, such as {source.name}.geojson.")
        return self.exports[source.name.casefold()]
