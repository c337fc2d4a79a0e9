"""`histomark inspect`: check a cohort's slides before spending compute on them."""

from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomark.cohorts.slide_lists import resolve_slides
from histomark.reports.inspection import draw_thumbnail, write_report
from histomark.runtime.files import read_json, write_json
from histomark.runtime.fingerprints import file_digest, file_stamps, fingerprint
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

FORMAT_VERSION = 1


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
            else read_json(task.record_path(row.slide))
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
        key = fingerprint(
            FORMAT_VERSION,
            version("histomark"),
            file_stamps(slide_files(source)),
            source.mpp,
            regions and file_digest(regions),
            [self.assume_mpp, self.tile_um, self.keep_fat],
        )
        path = self.record_path(source.name)
        record = _saved(path)
        if record.get("fingerprint") != key:
            record = {"format_version": FORMAT_VERSION, "fingerprint": key}
            record |= self._measure(source, regions)
            write_json(path, record)
        return SlideStatus(**{field.name: record[field.name] for field in fields(SlideStatus)})

    def record_path(self, name: str) -> Path:
        """Where a slide's results are kept."""
        return self.records / f"{name}.json"

    def _measure(self, source: SlideSource, regions: Path | None) -> dict[str, Any]:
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
        return asdict(status) | {"thumbnail": thumbnail}


def _saved(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except (OSError, ValueError, TypeError):
        return {}
