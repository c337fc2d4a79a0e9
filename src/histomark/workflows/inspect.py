"""`histomark inspect`: check a cohort's slides before spending compute on them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from histomark.cohorts.slide_lists import resolve_slides
from histomark.reports.inspection import draw_thumbnail, write_report
from histomark.runtime.fingerprints import file_digest, file_stamps
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths
from histomark.runtime.runner import SlideStatus
from histomark.runtime.spread import STALL_S, Spread
from histomark.slides.annotations import regions_file, regions_folder
from histomark.slides.frames import level0_to_um
from histomark.slides.grid import check_tiling, plan_tiles
from histomark.slides.pixel_size import check_assumed
from histomark.slides.quality import measure_focus, quality_warnings
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource, slide_files
from histomark.workflows.slide_records import Made, SlideRecord


def inspect(
    slides: Paths,
    out: str | Path,
    *,
    assume_mpp: float | None = None,
    regions: str | Path | None = None,
    tile_um: float = 128.0,
    keep_fat: bool = True,
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Find each slide's pixel size, tissue, ink and blur, and count the tiles that it would give.

    Writes `status.csv` and `report.html` to `out`, and returns the rows of `status.csv`.
    A rerun skips the slides whose files and settings are unchanged. `workers`, `scheduler`,
    `shard` and `stall_s` are those of `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s)
    check_tiling(tile_um)
    check_assumed(assume_mpp)
    sources = resolve_slides(slides)
    out = Path(out)
    folder = regions_folder(regions)
    settings = {"tile_um": float(tile_um), "keep_fat": keep_fat, "regions": folder is not None}
    results = ["status.csv", "report.html", "slides/*.json"]
    task = InspectSlide(out / "slides", assume_mpp, folder, float(tile_um), keep_fat)

    def report(status: pd.DataFrame) -> None:
        rows = [
            {"slide": row.slide, "status": row.status, "message": row.message}
            if row.status == "failed"
            else task.shown(row.slide)
            for row in status.itertuples()
        ]
        write_report(out / "report.html", rows, tile_um=tile_um, keep_fat=keep_fat)

    with spread.start() as cohort:
        claim(out, "inspect", settings, results=results, overwrite=overwrite)
        clear(out, ["report.html"])
        return cohort.run(task, sources, out, description="Inspecting", summarise=report)


@dataclass(frozen=True)
class InspectSlide:
    """The task for one slide. It keeps its measures and thumbnail in a JSON file in `records`."""

    records: Path
    assume_mpp: float | None
    regions: Path | None
    tile_um: float
    keep_fat: bool

    def __call__(self, source: SlideSource) -> SlideStatus:
        regions = None if self.regions is None else regions_file(self.regions, source.name)
        inputs = file_stamps(slide_files(source)), source.mpp, regions and file_digest(regions)
        options = self.assume_mpp, self.tile_um, self.keep_fat
        make = partial(self._measure, source, regions)
        return replace(self._record(source.name).refresh(make, inputs, options), effort={})

    def shown(self, name: str) -> dict[str, object]:
        """A slide's status and thumbnail."""
        saved = self._record(name).read()
        return saved["status"] | {"thumbnail": saved["thumbnail"]}

    def _record(self, name: str) -> SlideRecord:
        return SlideRecord(name, self.records / f"{name}.json")

    def _measure(self, source: SlideSource, regions: Path | None) -> Made:
        with open_slide(source, assume_mpp=self.assume_mpp) as slide:
            overview = slide.overview()
            grid = plan_tiles(
                slide,
                tile_um=self.tile_um,
                keep_fat=self.keep_fat,
                regions=regions,
                overview=overview,
            )
            tissue = grid.tissue
            focus = measure_focus(slide, tissue)
            thumbnail = draw_thumbnail(slide, overview, grid, focus)
        notes = [grid.note, *slide.warnings, *quality_warnings(tissue, focus)]
        blurred = focus.blurred_share
        status = SlideStatus(
            source.name,
            "ok" if len(grid.coords) else "no_tissue",
            len(grid.coords),
            slide.mpp,
            " ".join(note for note in notes if note),
            details={
                "mpp_source": slide.mpp_source,
                "reader": slide.reader,
                "width_mm": round(level0_to_um(float(slide.width), slide.mpp) / 1000, 3),
                "height_mm": round(level0_to_um(float(slide.height), slide.mpp) / 1000, 3),
                "tissue_mm2": round(tissue.area_mm2, 4),
                "fat_mm2": round(tissue.fat_mm2, 4),
                "ink_mm2": round(tissue.ink_mm2, 4),
                "glass_rgb": " ".join(map(str, tissue.glass)) if tissue.glass_seen else None,
                "sharpness": None
                if blurred is None
                else round(float(np.median(focus.sharpness)), 3),
                "blurred_share": None if blurred is None else round(blurred, 3),
            },
        )
        return Made(status, facts={"thumbnail": thumbnail})
