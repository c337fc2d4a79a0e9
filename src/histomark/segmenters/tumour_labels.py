"""From the outlines that a pathologist drew to a label for each tile."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histomark.runtime.errors import SlideError, some
from histomark.segmenters.drawings import class_key
from histomark.slides.annotations import Annotation, read_annotations
from histomark.slides.frames import Origin, overview_mask
from histomark.slides.grid import tile_shares
from histomark.slides.shapes import MAX_COORDINATE
from histomark.slides.tissue import Tissue

_TUMOUR = re.compile(r"tumou?rs?", re.IGNORECASE)
_NOT_TUMOUR = re.compile(
    r"no[nt]?[ _-]?tumou?r|stroma|necrosis|immune cells|normal|benign|fat|other", re.IGNORECASE
)
_FIELD, _TISSUE = "region*", "tissue"


def read_outlines(
    path: Path, origin: Origin = (0, 0), tumour_classes: Sequence[str] = ()
) -> tuple[BaseGeometry, BaseGeometry]:
    """The level-0 area of tumour, and the area to ignore. All else is not tumour.

    Outlines of another class cut holes in a larger tumour outline. A file with no objects means
    that the slide has no tumour. Where there are `Region*` fields, what lies in no field and no
    outline is ignored. `Tissue` outlines say nothing about tumour.
    """
    objects = read_annotations(path, origin)
    areas = [a for a in objects if a.kind == "annotation" and a.geometry.area > 0]
    if objects and not areas:
        raise SlideError(f"{path} has no annotation with an area. Outline the tumour in it.")
    ignored = [area.geometry for area in areas if area.excluded]
    kept = [a for a in areas if not a.excluded and a.class_name.casefold() != _TISSUE]
    drawn = [area for area in kept if area.class_name.casefold() != _FIELD]
    if len(drawn) < len(kept):
        far = 2 * MAX_COORDINATE
        ignored.append(shapely.box(-far, -far, far, far) - _union([a.geometry for a in kept]))
    calls = _is_tumour(drawn, tumour_classes, path)
    others = [area.geometry for area, tumour in zip(drawn, calls, strict=True) if not tumour]
    tumours = [
        area.geometry.difference(_union([o for o in others if o.area < area.geometry.area]))
        for area, tumour in zip(drawn, calls, strict=True)
        if tumour
    ]
    return _union(tumours), _union(ignored)


def tumour_shares(
    outlines: tuple[BaseGeometry, BaseGeometry],
    tissue: Tissue,
    coords: NDArray[np.int64],
    side: float,
) -> NDArray[np.float64]:
    """The share of each tile's tissue that is tumour, or NaN where most of it is to be ignored."""
    tumour, ignored = (overview_mask(area, tissue.mask.shape, tissue.scale) for area in outlines)
    judged = tissue.mask & ~ignored
    inside, counted, whole = (
        tile_shares(mask, tissue.scale, coords, side)
        for mask in (judged & tumour, judged, tissue.mask)
    )
    return np.where(counted > whole / 2, inside / counted.clip(1e-9), np.nan)


def _is_tumour(drawn: list[Annotation], tumour_classes: Sequence[str], path: Path) -> list[bool]:
    names = [area.classes[0] if area.classes else "" for area in drawn]
    if not any(names):
        return [True] * len(drawn)
    if tumour_classes:
        wanted = set(map(class_key, tumour_classes))
        return [
            bool(wanted & set(map(class_key, (area.class_name, *area.classes[:1]))))
            for area in drawn
        ]
    unknown = {n for n in names if not _TUMOUR.fullmatch(n) and not _NOT_TUMOUR.fullmatch(n)}
    if unknown:
        raise SlideError(
            f"{path} has outlines that may or may not be tumour: "
            f"{some(sorted(name or 'no class' for name in unknown))}. Name each class that is "
            "tumour with --tumour-class."
        )
    return [bool(_TUMOUR.fullmatch(name)) for name in names]


def _union(shapes: list[BaseGeometry]) -> BaseGeometry:
    # A zero buffer drops the points and lines that a collection holds beside its areas.
    return shapely.union_all([shape.buffer(0) for shape in shapes])
