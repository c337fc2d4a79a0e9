"""`segmenter map`: draw the tumour that the tile classifier finds."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from histomark.commands.inputs import slide_inputs, slides_of
from histomark.options.declare import command
from histomark.options.segmenters import TumourMap
from histomark.recipes.settings import TileSettings
from histomark.reports.tumour import TUMOUR_RGB, write_map
from histomark.runtime.folder import RunFolder
from histomark.runtime.tasks import SlideStatus, SlideTask, run_slides
from histomark.runtime.workers.pool import Spread
from histomark.segmenters.tumour import (
    classifier_revision,
    load_classifier,
)
from histomark.slides.annotations import Annotation, write_geojson
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource
from histomark.tiling.tumour_survey import TumourSurvey


@command(TumourMap)
def tumour_map(o: TumourMap) -> pd.DataFrame:
    sources, writes = (
        slides_of(o),
        ("status.csv", "{slide}.geojson", "{slide}.jpg", "tiles/{slide}.npz"),
    )
    with Spread.of(o, len(sources), worker_gb=2).start(
        partial(_classified_tiles, o.segmenter, o.device)
    ) as workers:
        survey = TumourSurvey(
            o.out, workers.loaded, o.segmenter, assume_mpp=o.assume_mpp, device=o.device
        )
        settings = {"segmenter": classifier_revision(o.segmenter), "threshold": o.threshold}
        with RunFolder.of(
            o, settings, reads=[o.segmenter, *slide_inputs(o, sources)], writes=writes
        ) as folder:
            return run_slides(MapTumour(survey, o.threshold), sources, folder, workers)


def _classified_tiles(folder: Path, device: str) -> TileSettings:
    return load_classifier(folder, device).info.tiles


@dataclass(frozen=True)
class MapTumour(SlideTask[SlideSource]):
    """The task that draws one slide's tumour."""

    survey: TumourSurvey
    threshold: float

    def inputs(self, source: SlideSource) -> object:
        return self.survey.inputs(source)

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
