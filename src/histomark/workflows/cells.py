"""`cells`: slides in, one table of cells for each."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import pandas as pd

from histomark.cohorts.slide_lists import resolve_slides
from histomark.cytology.imports import find_exports
from histomark.cytology.outlines import Outlined
from histomark.cytology.scan import TILE_PX
from histomark.cytology.stains import check_stain
from histomark.ihc.settings import Scoring, load_scoring
from histomark.runtime.errors import InputError
from histomark.runtime.outputs import claim
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.spread import STALL_S, Spread
from histomark.slides.annotations import regions_folder
from histomark.slides.pixel_size import check_assumed
from histomark.slides.sources import SlideSource
from histomark.workflows.slide_cells import FindCells

RESULTS = ("status.csv", "cells", "outlines", "records", "*.geojson")


def cells(
    slides: Paths | None,
    out: str | Path,
    *,
    stain: str,
    regions: str | Path | None = None,
    segmenter: Paths = (),
    cells: str | Path | None = None,
    outlines: str | None = None,
    calibration: str | Path | None = None,
    assume_mpp: float | None = None,
    geojson: bool = True,
    tile_px: int = TILE_PX,
    device: str = "auto",
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `out/cells/<slide>.parquet` for each slide, and return the rows of `out/status.csv`.

    `stain` is "he" or "ihc". `cells` is a QuPath export or a label mask, or a folder of them, to
    use in place of finding cells. A slide whose table is up to date is skipped.
    `workers`, `scheduler`, `shard` and `stall_s` are those of `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s, device)
    if check_stain(stain) == "he" and calibration is not None:
        raise InputError("A calibration is for IHC. Leave it out with --stain he.")
    task, sources = plan_cells(
        slides,
        out,
        load_scoring(calibration),
        stain=stain,
        regions=regions,
        segmenter=segmenter,
        cells=cells,
        outlines=outlines,
        assume_mpp=assume_mpp,
        geojson=geojson,
        tile_px=tile_px,
        device=device,
    )
    with spread.start() as cohort:
        cohort.prepare(task.load)
        claim(task.out, "cells", task.meaning(), results=RESULTS, overwrite=overwrite)
        return cohort.run(task, sources, task.out, description="Slides")


def plan_cells(
    slides: Paths | None,
    out: str | Path,
    scoring: Scoring,
    *,
    stain: str = "ihc",
    regions: str | Path | None = None,
    segmenter: Paths = (),
    cells: str | Path | None = None,
    outlines: str | None = None,
    assume_mpp: float | None = None,
    geojson: bool = True,
    tile_px: int = TILE_PX,
    device: str = "auto",
) -> tuple[FindCells, Sequence[SlideSource]]:
    """Check the options that `cells`, `score` and `calibrate` share, and list the slides."""
    check_assumed(assume_mpp)
    checked_stain, region_files = check_stain(stain), regions_folder(regions)
    folders = tuple(as_paths(segmenter))
    if outlines not in (None, "cells", "nuclei") or (outlines and cells is None):
        raise InputError(f"--outlines is '{outlines}'. Give cells or nuclei, along with --cells.")
    if not 128 <= tile_px <= 4096:
        raise InputError(f"--tile-px is {tile_px}. Give a number from 128 to 4096.")
    if folders and cells is not None:
        raise InputError("--cells takes the place of finding cells, so leave --segmenter out.")
    exports = None if cells is None else find_exports(Path(cells))
    inputs = [region_files, *(export.path.parent for export in exports or ())]
    if Path(out).resolve() in {folder.resolve() for folder in inputs if folder}:
        raise InputError(
            f"{out} holds this run's input, which could be replaced. Choose another -o."
        )
    if slides:
        sources = resolve_slides(slides)
    elif exports:
        sources = [SlideSource(export.name, export.path) for export in exports]
    else:
        raise InputError("Give slides, or cells from QuPath with --cells.")

    cells_from = "untrained"
    if exports:
        cells_from = f"imported {outlines or 'cells'}" if slides else "imported measurements"
    elif folders:
        from histomark.segmenters.cascade import cascade_revision

        cells_from = f"segmenter {cascade_revision(folders)}"
    task = FindCells(
        Path(out),
        checked_stain,
        scoring,
        cells_from,
        region_files,
        folders,
        None if exports is None else {export.name.casefold(): export.path for export in exports},
        cast(Outlined | None, outlines),
        assume_mpp,
        geojson,
        tile_px,
        device,
    )
    return task, sources
