"""`histomark segmenter propose`: turn clicked cell centres into outlines to correct in QuPath."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from histomark.cohorts.slide_lists import resolve_slides
from histomark.cytology.stains import check_stain
from histomark.cytology.untrained import UntrainedFinder
from histomark.runtime.errors import InputError, SlideError, some
from histomark.runtime.files import atomic_path, read_json, write_json
from histomark.runtime.fingerprints import file_digest, fingerprint
from histomark.runtime.outputs import claim
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.progress import log
from histomark.runtime.runner import SlideStatus
from histomark.runtime.spread import STALL_S, Spread
from histomark.segmenters.cascade import Cascade, cascade_revision, load_cascade
from histomark.segmenters.label_masks import traced
from histomark.segmenters.markup import Markup
from histomark.segmenters.markup_files import MarkupReader, is_drawing
from histomark.segmenters.windows import finder_windows
from histomark.slides.annotations import Annotation, read_annotations, write_geojson
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import Slide, open_slide
from histomark.slides.sources import SlideSource
from histomark.workflows.segmenter_inputs import is_saved, slide_key, slide_stains

FORMAT_VERSION = 1
SIMPLIFY_PX = 0.75
"""Outlines lose their pixel steps, which leaves few enough corners to drag by hand."""

_READER = MarkupReader("cells", complete=True)


def segmenter_propose(
    slides: Paths,
    centres: str | Path,
    out: str | Path,
    *,
    segmenters: Paths = (),
    stain: str = "ihc",
    assume_mpp: float | None = None,
    device: str = "auto",
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Grow a cell and a nucleus from each point in the folder `centres`.

    Writes `<slide>.geojson` to `out`: all that was drawn, and the new outlines. Returns the rows
    of `status.csv`. A proposal that was edited since is replaced only with `overwrite`.
    `workers`, `scheduler`, `shard` and `stall_s` are those of `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s, device)
    out, folders = Path(out), tuple(as_paths(segmenters))
    check_assumed(assume_mpp)
    sources = resolve_slides(as_paths(slides))
    files = _READER.files(Path(centres), sources)
    if out.resolve() == Path(centres).resolve():
        raise InputError(f"{out} holds the clicked centres. Choose another -o.")
    if bare := [source.name for source in sources if source.name not in files]:
        log.warning("No centres, so left out: %s", some(bare))
    finder, revision = UntrainedFinder(check_stain(stain)), cascade_revision(folders)
    task = ProposeSlide(out, files, folders, revision, finder, device, assume_mpp, overwrite)
    settings = {"stain": finder.stain, "segmenters": revision, "assume_mpp": assume_mpp}
    wanted = [source for source in sources if source.name in files]
    with spread.start() as cohort:
        cohort.prepare(task.load)
        claim(out, "segmenter propose", settings, results=["*.geojson"], overwrite=overwrite)
        return cohort.run(task, wanted, out, description="Outlining")


@dataclass(frozen=True)
class ProposeSlide:
    """The task for one slide."""

    out: Path
    files: Mapping[str, dict[str, Path]]
    segmenters: tuple[Path, ...]
    revision: str
    untrained: UntrainedFinder
    device: str
    assume_mpp: float | None
    overwrite: bool

    @property
    def cascade(self) -> Cascade:
        """The finder that grows the outlines."""
        return _cascade(self.segmenters, self.untrained, self.device, self.revision)

    def load(self) -> None:
        """Load the segmenters, or say why they cannot be used."""
        if others := self.cascade.segmenters.keys() - {"cells"}:
            raise InputError(f"Outlines come from a segmenter for cells, not for {some(others)}.")

    def __call__(self, source: SlideSource) -> SlideStatus:
        files = self.files[source.name]
        target = self.out / f"{source.name}.geojson"
        note = self.out / "slides" / f"{source.name}.json"
        key = fingerprint(
            [FORMAT_VERSION, version("histomark"), self.revision, self.untrained, self.assume_mpp],
            slide_key(source, files.values(), _READER),
        )
        untouched = target.exists() and is_saved(note, file_digest(target), "digest")
        if target.exists() and not untouched and not self.overwrite:
            raise SlideError(
                f"{target} was changed after it was proposed, so it is kept. Move it to your "
                "annotations, or add --overwrite to replace it."
            )
        if not (untouched and is_saved(note, key)):
            with open_slide(source, assume_mpp=self.assume_mpp) as slide:
                markup = _READER.read(files, slide)
                proposed = [*self._outlines(slide, markup)]
                if not proposed:
                    raise SlideError(
                        f"{some(files.values())} has no cell left to outline on the slide, inside "
                        "its fields. Click each cell's centre with QuPath's points tool."
                    )
                paths = [path for path in files.values() if is_drawing(path)]
                drawn = [a for path in paths for a in read_annotations(path, slide.origin)]
            cells = sum(shape.class_name == "Cell" for shape in proposed)
            record = {"format_version": FORMAT_VERSION, "fingerprint": key, "mpp": slide.mpp}
            # The note goes first, or after a kill the proposal would pass for an edited one.
            with atomic_path(target) as hidden:
                write_geojson(hidden, [*drawn, *proposed], slide.origin)
                digest = file_digest(hidden)
                if not is_saved(note, digest, "digest"):
                    target.unlink(missing_ok=True)
                write_json(note, record | {"digest": digest, "cells": cells})
        saved = read_json(note)
        return SlideStatus(source.name, "ok", mpp=saved["mpp"], details={"cells": saved["cells"]})

    def _outlines(self, slide: Slide, markup: Markup) -> Iterator[Annotation]:
        cascade, stains = self.cascade, slide_stains(slide, self.untrained)
        todo = markup.centres[shapely.is_missing(markup.outlines) & markup.covers(markup.centres)]
        if not len(todo):
            return
        area = shapely.multipoints(todo).buffer(cascade.mpp / slide.mpp, quad_segs=1)
        grid = cascade.mpp, cascade.margin_um, cascade.grid_px
        for core, window in finder_windows(area, slide, *grid):
            near, pixels = markup.near(window.bounds), window.read(slide)
            # A double click lands on one pixel, and makes one cell.
            seeds, kept = np.unique(window.local(near.centres) // 1, axis=0, return_index=True)
            found = cascade.outline(pixels, stains, seeds + 0.5)
            place = seeds + np.array([window.x - core.x, window.y - core.y])
            own = ((place >= 0) & (place < (core.width, core.height))).all(axis=1)
            own &= shapely.is_missing(near.outlines[kept]) & markup.covers(near.centres[kept])
            bare = own & shapely.is_missing(near.nuclei[kept])
            for name, labels, wanted in (
                ("Cell", found.cells, own),
                ("Nucleus", found.nuclei, bare),
            ):
                for shape in traced(labels * np.append(False, wanted)[labels]).values():
                    largest = max(shapely.get_parts(shape), key=lambda part: part.area)
                    smooth = shapely.Polygon(largest.exterior).simplify(SIMPLIFY_PX)
                    yield Annotation(shapely.transform(smooth, window.level0), name)


@lru_cache(maxsize=1)
def _cascade(
    folders: tuple[Path, ...], untrained: UntrainedFinder, device: str, _revision: str
) -> Cascade:
    return load_cascade(folders, untrained, device)
