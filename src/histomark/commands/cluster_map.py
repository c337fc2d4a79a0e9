"""`histomark clusters`: show the k-means clusters that the samplers draw from."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from histomark.arrays import Pixels
from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.slide_lists import resolve_slides
from histomark.encoders.feature_reader import SlideFeatures, find_feature_files, read_features
from histomark.encoders.features import stored_attributes
from histomark.errors import InputError, SlideError, some
from histomark.mil.clustering import cluster_tiles
from histomark.options.declare import command
from histomark.options.slides import ClusterMap
from histomark.reports.clusters import LONGEST_SIDE, cluster_colours, paint_alone, paint_over
from histomark.reports.page import Thumbnail, image_source, write_pages
from histomark.runtime.files import atomic_path, write_csv
from histomark.runtime.folder import RunFolder
from histomark.runtime.tasks import SlideStatus, SlideTask, run_slides
from histomark.runtime.workers.pool import Spread
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource

THUMBNAIL = (560, 360)


@command(ClusterMap)
def cluster_map(o: ClusterMap) -> pd.DataFrame:
    check_assumed(o.assume_mpp)
    pairs = _pair(o.features, resolve_slides(o.slides) if o.slides else [])
    task = MapClusters(o.out / "maps", o.clusters, bool(o.slides), o.assume_mpp)
    settings = {"clusters": o.clusters, "over_slides": bool(o.slides)}
    writes = (
        "status.csv",
        "report.html",
        "maps/{slide}.png",
        "maps/{slide}.csv",
        "maps/{slide}.json",
    )

    def report(status: pd.DataFrame) -> None:
        is_ok = status["status"] == "ok"
        drawn = [
            (row, Thumbnail.load(task.path(row.slide, "json")))
            for row in status[is_ok].itertuples()
        ]
        others = status[~is_ok].to_dict("records")
        write_pages(
            o.out / "report.html",
            "clusters.html",
            drawn,
            clusters=o.clusters,
            drawn=drawn,
            others=others,
        )

    with (
        Spread.of(o, len(pairs), worker_gb=2).start() as workers,
        RunFolder.of(o, settings, writes=writes) as folder,
    ):
        return run_slides(task, pairs, folder, workers, report)


@dataclass(frozen=True)
class Pair:
    """A feature file, and its slide if that was found."""

    name: str
    features: Path
    slide: SlideSource | None

    @property
    def files(self) -> list[Path]:
        """The feature file, and those of the slide."""
        return [self.features, *(self.slide.files if self.slide else ())]

    @property
    def problem(self) -> str:
        """Why the slide cannot be opened, if that is known."""
        return self.slide.problem if self.slide else ""


@dataclass(frozen=True)
class MapClusters(SlideTask[Pair]):
    """The task for one slide. It keeps its picture, table and record in `folder`."""

    folder: Path
    clusters: int
    over_slides: bool
    assume_mpp: float | None

    def inputs(self, pair: Pair) -> object:
        return self.assume_mpp, pair.slide and pair.slide.mpp

    def path(self, name: str, kind: str) -> Path:
        """A slide's `png`, `csv` or `json` file."""
        return self.folder / f"{name}.{kind}"

    def __call__(self, pair: Pair) -> SlideStatus:
        found = read_features(pair.features)
        if found.positions is None:
            raise SlideError(
                f"{pair.features.name} has no tile coordinates, so there is no map to draw. Use "
                "an .h5 file with `coords`, such as `histomark extract` writes."
            )
        labels = cluster_tiles(found.features, self.clusters)
        colours = cluster_colours(found.features, labels)[labels]
        mpp, note = None, ""
        if pair.slide and found.coords is not None:
            picture, mpp = self._over_slide(pair, found, colours)
        else:
            picture = paint_alone(found.positions, colours)
            if pair.slide:
                note = "Drawn without the slide: these coordinates are not in its pixels."
            elif self.over_slides:
                note = "Drawn without the slide: none of the slides given has this name."
        image = Image.fromarray(picture)
        with atomic_path(self.path(pair.name, "png")) as hidden:
            image.save(hidden, "png", compress_level=3)
        image.thumbnail(THUMBNAIL)
        places = (
            pd.DataFrame(found.positions, columns=["x_tiles", "y_tiles"])
            if found.coords is None
            else pd.DataFrame(found.coords, columns=["x", "y"])
        )
        write_csv(self.path(pair.name, "csv"), places.assign(cluster=labels + 1))
        details = {"clusters": int(labels.max()) + 1}
        Thumbnail(thumbnail=image_source(np.asarray(image))).save(self.path(pair.name, "json"))
        return SlideStatus(pair.name, "ok", len(labels), mpp, note, details)

    def _over_slide(
        self, pair: Pair, found: SlideFeatures, colours: Pixels
    ) -> tuple[Pixels, float]:
        assert pair.slide is not None
        assert found.coords is not None
        assert found.side is not None
        stored = stored_attributes(pair.features)
        with open_slide(pair.slide, assume_mpp=self.assume_mpp or stored.get("slide_mpp")) as slide:
            size = (slide.width, slide.height)
            if tuple(stored.get("slide_size", size)) != size or (found.coords >= size).any():
                raise SlideError(
                    f"The tiles of {pair.features.name} do not fit {pair.slide.path.name} "
                    f"({size[0]} × {size[1]} pixels). Give the slide that they were taken from."
                )
            overview = slide.overview(slide.mpp * max(size) / LONGEST_SIDE)
            return paint_over(overview, found.coords, found.side, colours), slide.mpp


def _pair(paths: list[Path], sources: list[SlideSource]) -> list[Pair]:
    files = find_feature_files(paths)
    if not files:
        raise InputError(f"There is no feature file in {some(paths)}. Run `histomark extract`.")
    counts = Counter(name.casefold() for name, _ in files)
    if twins := [path for name, path in files if counts[name.casefold()] > 1]:
        raise InputError(f"Feature files share a name: {some(twins)}. Draw one folder at a time.")
    matcher = FileMatcher([source.name for source in sources], files)
    matches = {matcher.find(source.name): source for source in sources}
    if sources and not any(matches):
        raise InputError(
            f"No slide ({some((source.name for source in sources), 3)}) has the name of a feature "
            f"file ({some((name for name, _ in files), 3)}). Check --slides, or leave it out."
        )
    return [Pair(*file, matches.get(file)) for file in files]
