"""`histomark clusters`: show the k-means clusters that the samplers draw from."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from histomark.cohorts.matching import FileMatcher
from histomark.cohorts.slide_lists import resolve_slides
from histomark.encoders.feature_reader import SlideFeatures, find_feature_files, read_features
from histomark.encoders.feature_writer import stored_attributes
from histomark.mil.clustering import cluster_tiles
from histomark.reports.clusters import LONGEST_SIDE, cluster_colours, paint_alone, paint_over
from histomark.reports.page import image_source, write_page
from histomark.runtime.errors import InputError, SlideError, some
from histomark.runtime.files import atomic_path, write_csv
from histomark.runtime.fingerprints import file_stamps
from histomark.runtime.outputs import claim, clear
from histomark.runtime.paths import Paths, as_paths
from histomark.runtime.runner import SlideStatus
from histomark.runtime.spread import STALL_S, Spread
from histomark.slides.backend import Pixels
from histomark.slides.pixel_size import check_assumed
from histomark.slides.reader import open_slide
from histomark.slides.sources import SlideSource, slide_files
from histomark.workflows.slide_records import Made, SlideRecord

MAX_CLUSTERS = 1000
THUMBNAIL = (560, 360)
RESULTS = ("status.csv", "report.html", "maps")


def cluster_map(
    features: Paths,
    out: str | Path,
    *,
    slides: Paths | None = None,
    clusters: int = 50,
    assume_mpp: float | None = None,
    workers: int = 0,
    scheduler: str | None = None,
    shard: str | None = None,
    stall_s: float = STALL_S,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Draw each feature file's clusters, over the slide's overview if `slides` are given.

    Writes `maps/<slide>.png`, `maps/<slide>.csv` and `report.html` to `out`, and returns the
    rows of `status.csv`. A rerun skips the slides that are up to date. `workers`, `scheduler`,
    `shard` and `stall_s` are those of `runtime.spread.Spread`.
    """
    spread = Spread(workers, scheduler, shard, stall_s)
    if not 1 <= clusters <= MAX_CLUSTERS:
        raise InputError(f"--clusters {clusters}: choose a number from 1 to {MAX_CLUSTERS}.")
    check_assumed(assume_mpp)
    paths = as_paths(features)
    pairs = _pair(paths, resolve_slides(slides) if slides else [])
    out = Path(out)
    settings = {"clusters": clusters, "over_slides": bool(slides)}
    task = MapClusters(out / "maps", clusters, bool(slides), assume_mpp)

    def report(status: pd.DataFrame) -> None:
        is_ok = status["status"] == "ok"
        write_page(
            out / "report.html",
            "clusters.html",
            clusters=clusters,
            drawn=[task.record(name).read() for name in status["slide"][is_ok]],
            others=status[~is_ok].to_dict("records"),
        )

    with spread.start() as cohort:
        claim(out, "clusters", settings, results=RESULTS, overwrite=overwrite)
        clear(out, ["report.html"])
        earlier = {path.stem for path in out.glob("maps/*.json")} if overwrite else set()
        for name in earlier - {pair.name for pair in pairs}:
            task.record(name).remove()
        return cohort.run(task, pairs, out, description="Clustering", summarise=report)


@dataclass(frozen=True)
class Pair:
    """A feature file, and its slide if that was found."""

    name: str
    features: Path
    slide: SlideSource | None


@dataclass(frozen=True)
class MapClusters:
    """The task for one slide. It keeps its picture, table and record in `folder`."""

    folder: Path
    clusters: int
    over_slides: bool
    assume_mpp: float | None

    def __call__(self, pair: Pair) -> SlideStatus:
        if pair.slide and pair.slide.problem:
            self.record(pair.name).remove()
            raise SlideError(pair.slide.problem)
        stamps = file_stamps([pair.features, *(slide_files(pair.slide) if pair.slide else [])])
        options = self.clusters, self.over_slides, self.assume_mpp, pair.slide and pair.slide.mpp
        status = self.record(pair.name).refresh(partial(self._draw, pair), stamps, options)
        return replace(status, effort={})

    def record(self, name: str) -> SlideRecord:
        """A slide's record, with its `png` and its `csv`."""
        files = {kind: self.folder / f"{name}.{kind}" for kind in ("png", "csv")}
        return SlideRecord(name, self.folder / f"{name}.json", files)

    def _draw(self, pair: Pair) -> Made:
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
        image, files = Image.fromarray(picture), self.record(pair.name).files
        with atomic_path(files["png"]) as hidden:
            image.save(hidden, "png", compress_level=3)
        image.thumbnail(THUMBNAIL)
        places = (
            pd.DataFrame(found.positions, columns=["x_tiles", "y_tiles"])
            if found.coords is None
            else pd.DataFrame(found.coords, columns=["x", "y"])
        )
        write_csv(files["csv"], places.assign(cluster=labels + 1))
        details = {"clusters": int(labels.max()) + 1}
        status = SlideStatus(pair.name, "ok", len(labels), mpp, note, details)
        return Made(status, files, {"thumbnail": image_source(np.asarray(image))})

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
