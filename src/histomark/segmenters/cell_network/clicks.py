"""Turn a laboratory's clicks and corrections into lessons for the cell network."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy
import shapely
from shapely.geometry.base import BaseGeometry

from histomark.arrays import Floats, Ints
from histomark.cytology.finder import LYMPHOCYTE, OTHER, TUMOUR
from histomark.cytology.stains import Colour, Stain
from histomark.errors import SlideError
from histomark.segmenters.cell_network.finder import CENTRE_THRESHOLD, MPP
from histomark.segmenters.cell_network.lessons import UNKNOWN, Lesson
from histomark.segmenters.cell_network.network import CellNetwork, Posteriors
from histomark.segmenters.centres import MATCH_UM, match_centres, values_at
from histomark.segmenters.markup import MAX_CELL_UM2, NOTHING, is_field, read_drawing
from histomark.segmenters.markup_files import is_drawing
from histomark.segmenters.windows import windows_over
from histomark.slides.annotations import read_annotations
from histomark.slides.classes import Meaning
from histomark.slides.reader import Slide

MOST_WINDOWS = 400
"""Larger areas are sampled. Every click is used."""
_SIDE_PX, _AROUND_PX = 256, 48
_SAME_CELL_UM, _SURE = 4.0, 0.85
_CLASSES: dict[Meaning | None, int] = {
    Meaning.TUMOUR: TUMOUR,
    Meaning.EPITHELIUM: TUMOUR,
    Meaning.LYMPHOCYTE: LYMPHOCYTE,
    Meaning.OTHER: OTHER,
}


@dataclass(frozen=True)
class Clicks:
    """What was marked on a slide, in level-0 pixels. Every cell in `complete` has a centre."""

    centres: Floats
    classes: Ints
    complete: BaseGeometry
    tumour: BaseGeometry
    not_tumour: BaseGeometry
    excluded: BaseGeometry


def read_clicks(files: Mapping[str, Path], slide: Slide, *, complete: bool) -> Clicks:
    """Read classed points, nuclei and areas. `files` are by role, as `view` names them."""
    limit, marks = MAX_CELL_UM2 / slide.mpp**2, dict[tuple[float, float], int]()
    fields = [shapely.box(0, 0, slide.width, slide.height)] * complete
    areas: list[tuple[BaseGeometry, bool]] = []
    excluded, no_more_lymphocytes = list[BaseGeometry](), list[BaseGeometry]()
    for role, path in files.items():
        if not is_drawing(path):
            raise SlideError(f"{path} is a mask. The cell network learns from GeoJSON or XML.")
        if role == "epithelium":
            tissue = read_drawing(path, slide, role, (), "nuclei", complete)
            areas += [(tissue.epithelium, True), (tissue.area - tissue.epithelium, False)]
            continue
        for drawn in read_annotations(path, slide.origin):
            shape, usual = drawn.geometry, LYMPHOCYTE if role == "lymphocytes" else UNKNOWN
            kind = _CLASSES.get(drawn.meaning, usual)
            if drawn.excluded:
                excluded.append(shape)
            elif is_field(drawn, limit):
                (no_more_lymphocytes if role == "lymphocytes" else fields).append(shape)
            elif shape.area > limit:
                if kind == UNKNOWN:
                    raise SlideError(
                        f"{path} has an area of the class '{drawn.class_name}'. Call it Tumor, "
                        "Stroma, Immune cells, Ignore* or Region*."
                    )
                areas.append((shape.buffer(0), kind == TUMOUR))
            else:
                for x, y in shapely.get_coordinates(shapely.centroid(shapely.get_parts(shape))):
                    marks[x, y] = max(kind, marks.get((x, y), UNKNOWN))
    whole, left_out, counted = (
        shapely.union_all([NOTHING, *(shape.buffer(0) for shape in shapes)])
        for shapes in (fields, excluded, no_more_lymphocytes)
    )
    tumour = stroma = NOTHING
    for shape, is_tumour in sorted(areas, key=lambda each: -each[0].area):  # the smaller wins
        tumour = tumour | shape if is_tumour else tumour - shape
        stroma = stroma - shape if is_tumour else stroma | shape
    centres, classes = np.reshape([*marks], (-1, 2)), np.array([*marks.values()], int)
    for kind, area in ((TUMOUR, tumour), (OTHER, stroma & counted)):
        classes[(classes == UNKNOWN) & shapely.intersects_xy(area, centres)] = kind
    kept = ~shapely.intersects_xy(left_out, centres)
    return Clicks(centres[kept], classes[kept], whole, tumour, stroma, left_out)


def click_lessons(
    clicks: Clicks, slide: Slide, stain: Stain, white: Colour, network: CellNetwork
) -> Iterator[tuple[Lesson, int]]:
    """The fields round the marks, each with the number of its first centres that were clicked.

    Where nothing was marked, the network's own cells stand in, so that it keeps what it knows.
    """
    near = shapely.buffer(shapely.points(clicks.centres), 20 / slide.mpp, quad_segs=1)
    marked = shapely.union_all([clicks.complete, clicks.tumour, clicks.not_tumour, *near])
    if (marked := marked - clicks.excluded).is_empty:
        return
    cores = list(windows_over(marked, slide, MPP, _SIDE_PX))
    points = shapely.MultiPoint(clicks.centres)
    for number, core in enumerate(cores):
        if number % (1 + len(cores) // MOST_WINDOWS) and not points.intersects(
            shapely.box(*core.bounds)
        ):
            continue
        window = core.padded(_AROUND_PX, slide)
        pixels, own = window.read(slide), window.local(clicks.centres)
        inside = ((own >= 0) & (own < (window.width, window.height))).all(axis=1)
        seen = Posteriors.of(network, pixels, white)
        found = seen.centres(CENTRE_THRESHOLD)
        free = scipy.spatial.KDTree(own[inside]).query(found)[0] > _SAME_CELL_UM / MPP
        found = found[free & ~values_at(window.mask(clicks.complete), found)]
        area = np.select(
            [window.mask(clicks.tumour), window.mask(clicks.not_tumour)], [1, 0], UNKNOWN
        )
        sure = values_at(seen.classes, found / 4).max(axis=1) > _SURE
        sure &= values_at(area, found) == UNKNOWN
        classes = np.append(
            clicks.classes[inside], np.where(sure, seen.classes_at(found).astype(int), UNKNOWN)
        )
        centres = np.vstack([own[inside], found])
        nuclei = seen.nuclei(centres, pixels.shape[:2]) > 0
        known = ~window.mask(clicks.excluded)
        yield (
            Lesson(pixels, white, stain, centres, classes, known, area, nuclei, trust=0.6),
            int(inside.sum()),
        )


def clicks_met(network: CellNetwork, lessons: list[tuple[Lesson, int]]) -> float | None:
    """The share of the clicked cells that the network finds, with their class if they have one."""
    met = 0
    for lesson, clicked in lessons:
        seen = Posteriors.of(network.eval(), lesson.pixels, lesson.white)
        found = seen.centres(CENTRE_THRESHOLD)
        ours, theirs = match_centres(found, lesson.centres[:clicked], MATCH_UM / MPP)[:2]
        wanted = lesson.classes[theirs]
        met += int(((wanted == UNKNOWN) | (wanted == seen.classes_at(found)[ours])).sum())
    total = sum(clicked for _, clicked in lessons)
    return met / total if total else None
