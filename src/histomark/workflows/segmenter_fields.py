"""One slide of `segmenter test`: finders against annotators, field by field."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from histomark.cytology.stains import unmix_all
from histomark.cytology.untrained import UntrainedFinder
from histomark.reports.segmenter import draw_overlay
from histomark.runtime.errors import SlideError, some
from histomark.runtime.files import read_json, write_json
from histomark.runtime.fingerprints import fingerprint
from histomark.runtime.runner import SlideStatus
from histomark.segmenters.cascade import Cascade, cascade_revision, load_cascade
from histomark.segmenters.comparison import SUMS, compare_views, found_view, marked_view
from histomark.segmenters.markup import Markup
from histomark.segmenters.markup_files import MarkupReader
from histomark.segmenters.windows import finder_windows
from histomark.slides.reader import Slide, open_slide
from histomark.slides.sources import SlideSource
from histomark.workflows.segmenter_inputs import (
    is_saved,
    slide_key,
    slide_stains,
)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class CompareSlide:
    """The task for one slide. It keeps its sums and a picture in a JSON file in `records`."""

    records: Path
    files: Mapping[str, Mapping[str, dict[str, Path]]]  # by slide, annotator and role
    reader: MarkupReader
    segmenters: tuple[Path, ...]
    untrained: UntrainedFinder
    device: str
    assume_mpp: float | None

    def __call__(self, source: SlideSource) -> SlideStatus:
        files, path = self.files[source.name], self.record_path(source.name)
        key = fingerprint(
            [FORMAT_VERSION, version("histomark"), self._revision, self.untrained, self.assume_mpp],
            {name: slide_key(source, own.values(), self.reader) for name, own in files.items()},
        )
        if not is_saved(path, key):
            with open_slide(source, assume_mpp=self.assume_mpp) as slide:
                markups = {name: self.reader.read(own, slide) for name, own in files.items()}
                record = {"format_version": FORMAT_VERSION, "fingerprint": key, "mpp": slide.mpp}
                write_json(path, record | self._compare(slide, markups))
        record = read_json(path)
        return SlideStatus(source.name, "ok", record["windows"], record["mpp"])

    def record_path(self, name: str) -> Path:
        """Where a slide's results are kept."""
        return self.records / f"{name}.json"

    @cached_property
    def _revision(self) -> str:
        return cascade_revision(self.segmenters)

    @cached_property
    def _cascade(self) -> Cascade:
        return load_cascade(self.segmenters, self.untrained, self.device, any_stain=True)

    def _compare(self, slide: Slide, markups: Mapping[str, Markup]) -> dict[str, Any]:
        task, cascade, stains = self.reader.task, self._cascade, slide_stains(slide, self.untrained)
        mpp = cascade.mpp
        finders = {"segmenter": cascade} if self.segmenters else {}
        finders["untrained"] = replace(cascade, segmenters={})
        pairs = [*product(finders, markups), *combinations(markups, 2)]
        area = shapely.intersection_all([markup.area for markup in markups.values()]).buffer(0)
        densities: list[list[float]] = []
        rows, picture, windows = [], "", 0
        for number, field in enumerate(shapely.get_parts(area) if area.area else (), start=1):
            sums = {pair: np.zeros(len(SUMS)) for pair in pairs}
            for core, window in finder_windows(
                field, slide, mpp, cascade.margin_um, cascade.grid_px
            ):
                pixels, windows = window.read(slide), windows + 1
                counted = window.mask((field & shapely.box(*core.bounds)).buffer(0))
                dab = unmix_all(pixels, stains, mpp)[1:] if self.untrained.stain == "ihc" else None
                views = {
                    name: found_view(task, finder.find(pixels, stains), dab, mpp)
                    for name, finder in finders.items()
                } | {name: marked_view(task, m, window, dab, mpp) for name, m in markups.items()}
                for pair in pairs:
                    part, both = compare_views(views[pair[0]], views[pair[1]], counted, mpp)
                    sums[pair] += [part[name] for name in SUMS]
                    densities += both.round(2).tolist() if pair == pairs[0] else []
                if not picture and counted.any():
                    picture = draw_overlay(pixels, counted, *(views[name] for name in pairs[0]))
            rows += [
                {"field": number, "rater": rater, "reference": reference}
                | dict(zip(SUMS, values, strict=True))
                for (rater, reference), values in sums.items()
            ]
        if not picture:
            raise SlideError(f"The annotators {some(markups)} have no annotated area in common.")
        return {"fields": rows, "densities": densities, "picture": picture, "windows": windows}
