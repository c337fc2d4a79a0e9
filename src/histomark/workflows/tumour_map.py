"""`segmenter map`: draw the tumour that the tile classifier finds."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from histomark.cohorts.slide_lists import resolve_slides
from histomark.recipes.tiles import TileSettings
from histomark.reports.tumour import TUMOUR_RGB, write_map
from histomark.runtime.errors import InputError
from histomark.runtime.outputs import claim
from histomark.runtime.paths import Paths
from histomark.runtime.runner import SlideStatus
from histomark.runtime.spread import STALL_S, Spread
from histomark.segmenters.tumour import (
    THRESHOLD,
    classifier_revision,
    load_classifier,
)
from histomark.slides.annotations import Annotation, write_geojson
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource
from histomark.tiling.tumour_survey import TumourSurvey


def tumour_map(
    segmenter: str | Path,
    slides: Paths,
    out: str | Path,
    *,
    threshold: float = THRESHOLD,
    assume_mpp: float | None = None,
    device: str = "auto",
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `<slide>.geojson` and `<slide>.jpg` with the tumour that a classifier finds.

    Returns their rows of `status.csv`. `workers`, `scheduler`, `shard` and `stall_s` are those of
    `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s, device)
    if not 0 < threshold < 1:
        raise InputError(f"The threshold is a probability between 0 and 1, not {threshold:g}.")
    check_assumed(assume_mpp)
    folder, out, sources = Path(segmenter), Path(out), resolve_slides(slides)
    with spread.start() as cohort:
        tiles = cohort.prepare(partial(_classified_tiles, folder, device))
        run = {"segmenter": classifier_revision(folder), "threshold": threshold}
        results = ["status.csv", "*.geojson", "*.jpg"]
        claim(out, "segmenter map", run, results=results, overwrite=overwrite)
        survey = TumourSurvey(out, tiles, folder, assume_mpp=assume_mpp, device=device)
        return cohort.run(MapTumour(survey, threshold), sources, out, description="Slides")


def _classified_tiles(folder: Path, device: str) -> TileSettings:
    return load_classifier(folder, device).info.tiles


@dataclass(frozen=True)
class MapTumour:
    """The task that draws one slide's tumour."""

    survey: TumourSurvey
    threshold: float

    def __call__(self, source: SlideSource) -> SlideStatus:
        status, survey = self.survey(source), self.survey
        record = survey.record(source.name)
        tumour, side = record["coords"][record["probability"] >= self.threshold], record["side"]
        # Corners are rounded, so a tile ends where the grid's next one starts.
        ends = np.rint((np.rint(tumour / side) + 1) * side)
        area = shapely.union_all(shapely.box(*tumour.T, *ends.T)).simplify(0)
        outlines = [
            Annotation(part, "Tumor", colour=TUMOUR_RGB) for part in shapely.get_parts(area)
        ]
        with open_slide(source, assume_mpp=survey.assume_mpp, icc=survey.tiles.icc) as slide:
            write_geojson(survey.out / f"{source.name}.geojson", outlines, slide.origin)
            write_map(survey.out / f"{source.name}.jpg", slide, tumour, float(side))
        mm2 = len(tumour) * (survey.tiles.size_um / 1000) ** 2
        return replace(status, details={"tumour_tiles": len(tumour), "tumour_mm2": round(mm2, 4)})
