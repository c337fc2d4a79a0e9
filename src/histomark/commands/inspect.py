"""`histomark inspect`: check a cohort's slides before spending compute on them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from histomark.commands.arrays import split_arrays, with_cores
from histomark.commands.inputs import slide_inputs, slides_of
from histomark.options.declare import command
from histomark.options.slides import Inspect
from histomark.reports.inspection import draw_thumbnail, write_report
from histomark.reports.page import Thumbnail
from histomark.runtime.folder import RunFolder
from histomark.runtime.tasks import SlideStatus, SlideTask, run_slides
from histomark.runtime.workers.pool import Spread
from histomark.slides.annotations import regions_digest, regions_file, regions_folder
from histomark.slides.frames import level0_to_um
from histomark.slides.grid import check_tiling, plan_tiles
from histomark.slides.quality import measure_focus, quality_warnings
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource


@command(Inspect)
def inspect(o: Inspect) -> pd.DataFrame:
    check_tiling(o.tile_um)
    sources, regions = slides_of(o), regions_folder(o.regions)
    task = InspectSlide(o.out, o.assume_mpp, regions, o.tile_um, o.keep_fat)
    settings = o.pick("tile_um", "keep_fat") | {"regions": regions is not None}
    reads = [o.tma, *slide_inputs(o, sources)]
    writes = ("status.csv", "report.html", "slides/{slide}.json")

    def report(status: pd.DataFrame) -> None:
        read = [name for name in status["slide"] if task.thumbnail(name).exists()]
        pictures = {name: Thumbnail.load(task.thumbnail(name)).thumbnail for name in read}
        write_report(
            o.out / "report.html", status, pictures, tile_um=o.tile_um, keep_fat=o.keep_fat
        )

    with (
        Spread.of(o, len(sources), worker_gb=1.5).start() as workers,
        RunFolder.of(o, settings, reads=reads, writes=writes) as folder,
    ):
        slides = split_arrays(o, sources, folder, workers)
        return with_cores(run_slides(task, slides, folder, workers, report), o.out)


@dataclass(frozen=True)
class InspectSlide(SlideTask[SlideSource]):
    """Measures one slide, and keeps its thumbnail."""

    keeps_path = True

    out: Path
    assume_mpp: float | None
    regions: Path | None
    tile_um: float
    keep_fat: bool

    def inputs(self, source: SlideSource) -> object:
        return source.mpp, source.window, self.assume_mpp, regions_digest(self.regions, source.name)

    def thumbnail(self, name: str) -> Path:
        """Where a slide's picture is kept."""
        return self.out / "slides" / f"{name}.json"

    def __call__(self, source: SlideSource) -> SlideStatus:
        regions = regions_file(self.regions, source.name) if self.regions else None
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
        Thumbnail(thumbnail=thumbnail).save(self.thumbnail(source.name))
        return SlideStatus(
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
