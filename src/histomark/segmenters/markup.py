"""What one annotator marked on one slide, as shapes in level-0 pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

Points = NDArray[np.float64]
Shapes = NDArray[np.object_]

NOTHING = shapely.Polygon()
MAX_CELL_UM2 = 2500.0


@dataclass(frozen=True)
class Marks:
    """The objects of one file, not yet joined into cells."""

    area: BaseGeometry
    epithelium: BaseGeometry = NOTHING
    points: Points = field(default_factory=lambda: np.empty((0, 2)))
    nuclei: Sequence[BaseGeometry] = ()
    outlines: Sequence[BaseGeometry] = ()


@dataclass(frozen=True)
class Markup:
    """The annotations for one task. Only `area` was annotated: elsewhere nothing is known.

    Each cell has a centre, and None in `nuclei` or `outlines` where that was not drawn.
    """

    area: BaseGeometry
    epithelium: BaseGeometry = NOTHING
    centres: Points = field(default_factory=lambda: np.empty((0, 2)))
    nuclei: Shapes = field(default_factory=lambda: np.empty(0, object))
    outlines: Shapes = field(default_factory=lambda: np.empty(0, object))

    def covers(self, points: Points) -> NDArray[np.bool_]:
        """Which level-0 points lie in the annotated area."""
        return shapely.intersects_xy(self.area, points)

    def near(self, bounds: tuple[float, float, float, float]) -> "Markup":
        """Only the cells whose centres lie in (left, top, right, bottom)."""
        kept = ((self.centres >= bounds[:2]) & (self.centres < bounds[2:])).all(axis=1)
        cells = {name: getattr(self, name)[kept] for name in ("centres", "nuclei", "outlines")}
        return replace(self, **cells)


def joined_cells(
    area: BaseGeometry,
    points: Points,
    nuclei: Sequence[BaseGeometry],
    outlines: Sequence[BaseGeometry],
) -> Markup:
    """Join the points, nuclei and outlines that belong to one cell.

    A cell's centre is that of its nucleus, or else its point, or else that of its outline.
    """
    drawn_nuclei, drawn_outlines = _shapes(nuclei), _shapes(outlines)
    clicked = np.unique(points.reshape(-1, 2), axis=0)
    repeats = shapely.STRtree(drawn_nuclei).query(shapely.points(clicked), "intersects")[0]
    centres = np.vstack([_centroids(drawn_nuclei), np.delete(clicked, repeats, axis=0)])

    middles = _centroids(drawn_outlines)
    cell, outline = shapely.STRtree(drawn_outlines).query(shapely.points(centres), "intersects")
    distance = np.hypot(*(centres[cell] - middles[outline]).T)
    owned: Shapes = np.full(len(centres), None)
    free = np.ones(len(drawn_outlines), bool)
    for pair in np.lexsort((distance, cell >= len(drawn_nuclei))):
        if free[outline[pair]] and owned[cell[pair]] is None:
            owned[cell[pair]], free[outline[pair]] = drawn_outlines[outline[pair]], False

    # A point beside the nucleus, in the same outline, is that cell once more.
    spare = cell[(cell >= len(drawn_nuclei)) & shapely.is_missing(owned[cell])]
    centres, owned = np.delete(centres, spare, axis=0), np.delete(owned, spare)
    centres = np.vstack([centres, middles[free]])
    no_nucleus = np.full(len(centres) - len(drawn_nuclei), None)
    return Markup(
        area,
        centres=centres,
        nuclei=np.concatenate([drawn_nuclei, no_nucleus]),
        outlines=np.concatenate([owned, drawn_outlines[free]]),
    )


def _shapes(shapes: Sequence[BaseGeometry]) -> Shapes:
    # An export may list an object twice: as a child of its field, and on its own.
    return np.array([*{shape.wkb: shape for shape in shapes}.values()], dtype=object)


def _centroids(shapes: Shapes) -> Points:
    return shapely.get_coordinates(shapely.centroid(shapes))
