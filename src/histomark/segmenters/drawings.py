"""What the objects that were drawn in a viewer mean for a task."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histomark.cytology.label_images import WIDEST_CELL_UM
from histomark.runtime.errors import SlideError, some
from histomark.segmenters.markup import MAX_CELL_UM2, NOTHING, Marks
from histomark.slides.annotations import Annotation, read_annotations
from histomark.slides.reader import Slide

_FIELD = re.compile(r"(region|roi|field|annotated)[\s\d*_-]*")
_NUCLEUS = re.compile(r"nucle(us|i)")
_OUTLINE = re.compile(r"cells?|membranes?")
_LYMPHOCYTE = re.compile(r"lymphocytes?|[si]?tils?|immune( cells?)?")
_TISSUE = re.compile(r"epithelium|necrosis|fat|background|glass")
_EPITHELIUM = re.compile(r"epitheli(um|al)|(invasive )?(tumou?r|carcinoma)")
_NOT_EPITHELIUM = re.compile(
    r"stroma|necrosis|immune cells|lymphocytes|other|fat|adipose|background|glass|art[ei]facts?"
    r"|folds?|blur|no[nt][ _-]?epitheli(um|al)"
)


def read_drawing(
    path: Path, slide: Slide, task: str, classes: Sequence[str], unnamed: str, complete: bool
) -> Marks:
    """A file's objects. `unnamed` is what an outline is when its class does not say.

    With `complete`, a file that marks no field covers the whole slide.
    """
    limit = MAX_CELL_UM2 / slide.mpp**2
    drawn = read_annotations(path, slide.origin)
    excluded = _union(a for a in drawn if a.excluded)
    drawn = [a for a in drawn if not a.excluded and a.kind not in ("tile", "tmaCore")]
    fields = [a for a in drawn if _is_field(a, limit)]
    objects = [a for a in drawn if not _is_field(a, limit)]
    if task == "epithelium":
        marks = _tissue(path, objects, classes)
    else:
        single = [part for a in objects for part in _unmerged(a, limit, WIDEST_CELL_UM / slide.mpp)]
        marks = _cells(_cell_objects(single, limit), task, classes, unnamed)
    area = marks.area
    if fields:
        area = _union(fields)
    elif complete:
        area = shapely.box(0, 0, slide.width, slide.height)
    elif area.is_empty:
        raise SlideError(
            f"{path} does not say where its annotation is complete. Outline each finished "
            "field and give it the class Region*, or add --complete if the whole image is done."
        )
    return replace(marks, area=area - excluded)


def class_key(name: str) -> str:
    """A class name as it is compared: in any letter case, and with either spelling of tumour."""
    return unicodedata.normalize("NFC", name).casefold().strip().replace("tumour", "tumor")


def _tissue(path: Path, objects: list[Annotation], classes: Sequence[str]) -> Marks:
    areas = [
        a
        for a in objects
        if a.kind == "annotation" and a.geometry.area > 0 and not _is(a, _NUCLEUS, _OUTLINE)
    ]
    unnamed = not any(a.classes for a in areas)
    unclear = {
        a.class_name or "no class"
        for a in areas
        if not (a.classes if classes else _is(a, _EPITHELIUM, _NOT_EPITHELIUM))
    }
    if unclear and not unnamed:
        raise SlideError(
            f"{path} has areas with {some(sorted(unclear))}, which may or may not be "
            "epithelium. Give every area a class, and list the epithelial ones with --classes."
        )
    # The smaller area wins, since nests are drawn over stroma and stroma over nests.
    epithelium, other = NOTHING, False
    for area in sorted(areas, key=lambda a: -a.geometry.area):
        if unnamed or _counts(area, classes, _EPITHELIUM):
            epithelium |= area.geometry.buffer(0)
        else:
            epithelium, other = epithelium - area.geometry.buffer(0), True
    return Marks(_union(areas) if other else NOTHING, epithelium)


def _cells(small: list[Annotation], task: str, classes: Sequence[str], unnamed: str) -> Marks:
    if task == "lymphocytes" and unnamed != "lymphocytes":
        bare = all(not a.classes and a.geometry.area == 0 for a in small)
        small = [a for a in small if bare or _counts(a, classes, _LYMPHOCYTE)]
    elif classes:
        small = [a for a in small if _counts(a, classes, _LYMPHOCYTE)]
    points, nuclei, outlines = [np.empty((0, 2))], [], []
    for drawn in small:
        if drawn.geometry.geom_type in ("Point", "MultiPoint"):
            points.append(shapely.get_coordinates(drawn.geometry))
        elif drawn.geometry.area == 0:
            continue
        elif drawn.kind == "cell":
            outlines.append(drawn.geometry.buffer(0))
            nuclei += [drawn.nucleus.buffer(0)] if drawn.nucleus and drawn.nucleus.area else []
        elif not _is(drawn, _NUCLEUS) and (_is(drawn, _OUTLINE) or unnamed == "cells"):
            outlines.append(drawn.geometry.buffer(0))
        else:
            nuclei.append(drawn.geometry.buffer(0))
    return Marks(NOTHING, points=np.vstack(points), nuclei=nuclei, outlines=outlines)


def _counts(drawn: Annotation, classes: Sequence[str], default: re.Pattern[str]) -> bool:
    if not classes:
        return _is(drawn, default)
    names = {class_key(name) for name in (drawn.class_name, *drawn.classes)}
    return not names.isdisjoint(map(class_key, classes))


def _unmerged(drawn: Annotation, limit: float, widest: float) -> list[Annotation]:
    """Part the cells that one object holds, as after QuPath's merge or its import of a mask."""
    if drawn.geometry.geom_type == "MultiPolygon" and drawn.kind != "cell":
        left, top, right, bottom = drawn.geometry.bounds
        parts = shapely.get_parts(drawn.geometry)
        if max(right - left, bottom - top) > widest and shapely.area(parts).max() <= limit:
            return [replace(drawn, geometry=part) for part in parts]
    return [drawn]


def _cell_objects(objects: list[Annotation], limit: float) -> list[Annotation]:
    """Leave out tissue: areas too large for a cell, and small ones that hold a few whole cells."""
    small = [a for a in objects if a.geometry.area <= limit]
    cells = [a.geometry for a in small if a.kind != "annotation" or a.geometry.area == 0]
    tree = shapely.STRtree(shapely.centroid(shapely.get_parts(np.array(cells, object))))

    def is_tissue(drawn: Annotation) -> bool:
        if drawn.kind != "annotation" or drawn.geometry.area == 0 or _is(drawn, _NUCLEUS, _OUTLINE):
            return False
        named = _is(drawn, _EPITHELIUM, _NOT_EPITHELIUM)
        return named and (_is(drawn, _TISSUE) or len(tree.query(drawn.geometry, "contains")) > 1)

    return [a for a in small if not is_tissue(a)]


def _is_field(drawn: Annotation, cell_limit: float) -> bool:
    shape = drawn.geometry
    if drawn.kind != "annotation" or shape.area == 0:
        return False
    if drawn.classes:
        return _is(drawn, _FIELD)
    rectangle = shape.area > max(cell_limit, 0.999 * shape.envelope.area)
    return rectangle or (shape.area > cell_limit and bool(_FIELD.fullmatch(class_key(drawn.name))))


def _is(drawn: Annotation, *patterns: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(class_key(name)) for name in drawn.classes for pattern in patterns)


def _union(drawn: Iterable[Annotation]) -> BaseGeometry:
    return shapely.union_all([NOTHING, *(a.geometry.buffer(0) for a in drawn)])
