"""Lay a laboratory's map on the cores that were found, or say why it does not fit.

Rows and columns are found first, from the cores alone. The map is accepted only if there is
exactly one way to lay it on them, so a lost core or row never shifts its neighbours.
"""

import math
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np
import scipy
import shapely
from numpy.typing import NDArray

from histomark.arrays import Floats, Ints, Mask
from histomark.slides.cores import Cores

MAX_TILT_DEGREES = 15
MAX_OFFSET = 0.35
"""How far a core may lie from its row and its column, as a share of the distance between them."""
MIN_FRAGMENT = 0.1
"""With less than this share of a core's tissue, a core is lost."""

_MAX_SPACINGS = 1024


class Misfit(Exception):
    """The map cannot be laid on the cores. The message says why."""


@dataclass(frozen=True)
class _Lines:
    """The rows, or the columns, that hold a core. `of_core` is each core's line."""

    slope: float
    places: Floats
    of_core: Ints
    offsets: Floats
    pitch: float

    def numberings(self, count: int, pitch: float) -> list[Ints]:
        """Each way to number them among `count` lines that lie `pitch` apart."""
        # A gap between sectors, of about half a step more, may or may not be a line of the map.
        steps = [
            {max(1, math.floor(gap + 0.25)), max(1, math.ceil(gap - 0.25))}
            for gap in np.diff(self.places) / pitch
        ]
        spacings = (np.cumsum([0, *each]) for each in islice(product(*steps), _MAX_SPACINGS))
        return [each + first for each in spacings for first in range(count - each[-1])]

    def all_places(self, numbers: Ints, count: int) -> Floats:
        """Where each of the map's lines lies, with or without a core."""
        every = np.arange(count)
        beyond = every - every.clip(numbers[0], numbers[-1])
        return np.interp(every, numbers, self.places) + beyond * self.pitch


@dataclass(frozen=True)
class Layout:
    """The `centres` (rows, columns, 2) of a map's places, and which have a core `present`.

    `strays` are the centres of cores that lie in no place. Lengths are in the mask's pixels.
    """

    centres: Floats
    present: Mask
    strays: Floats
    radius: float
    pitch: float

    def outlines(self, width: int, height: int) -> NDArray[Any]:
        """For each place with a core, the convex polygon that holds it and none of the others."""
        sites = np.vstack([self.centres.reshape(-1, 2), self.strays])
        filled = np.append(self.present, np.ones(len(self.strays), bool))
        reach = float(np.clip(0.55 * self.pitch, 1.45 * self.radius, 2.5 * self.radius))
        tree, outlines = scipy.spatial.KDTree(sites), np.full(self.present.size, shapely.Polygon())
        for own in np.flatnonzero(self.present):
            centre = sites[own]
            outline = shapely.box(
                *(centre - reach).clip(0), *(centre + reach).clip(0, (width, height))
            )
            for other in sorted({*tree.query_ball_point(centre, 3 * reach)} - {own}):
                distance = float(np.hypot(*(sites[other] - centre)))
                # Where two cores overlap, neither gets the tissue that could be the other's.
                shared = float(np.clip(distance - self.radius, distance / 4, distance / 2))
                limit = shared if filled[other] else max(distance / 2, 1.2 * self.radius)
                outline &= _half_plane(centre, (sites[other] - centre) / distance, limit, 4 * reach)
            outlines[own] = outline
        return outlines.reshape(self.present.shape)


class CoreGrid:
    """An array's rows and columns, which may be turned, sheared and unevenly spaced."""

    def __init__(self, cores: Cores) -> None:
        self.cores, centres = cores, cores.centres
        if not len(centres):
            raise Misfit("no core was found")
        nearest = scipy.spatial.KDTree(centres).query(centres, [2])[0]
        spacing = float(np.quantile(nearest, 0.25)) if len(centres) > 1 else 3 * cores.radius
        x, y = centres.T
        self.rows = _find_lines(y, x, cores.radius, spacing)
        self.columns = _find_lines(x, y, cores.radius, spacing)
        self.placed = np.ones(len(centres), bool)
        for lines in (self.rows, self.columns):
            self.placed &= np.abs(lines.offsets) <= MAX_OFFSET * lines.pitch
        if (strays := np.count_nonzero(~self.placed)) > max(1, len(centres) / 20):
            raise Misfit(f"{strays} of the {len(centres)} cores lie in no straight row and column")

    def lay(self, expected: Mask) -> Layout:
        """Place a map, in which `expected` marks the places that should have a core."""
        row_numbers, column_numbers = self._numbering(expected)
        rows, columns, cores = self.rows, self.columns, self.cores
        across, down = np.meshgrid(
            columns.all_places(column_numbers, expected.shape[1]),
            rows.all_places(row_numbers, expected.shape[0]),
        )
        shear = np.linalg.inv([[1, -columns.slope], [-rows.slope, 1]])
        centres, present = np.dstack([across, down]) @ shear.T, np.zeros_like(expected)
        for core in np.flatnonzero(self.placed)[::-1]:  # of two halves, the larger comes last
            place = row_numbers[rows.of_core[core]], column_numbers[columns.of_core[core]]
            centres[place], present[place] = cores.centres[core], True
        for row, column in np.argwhere(expected & ~present):
            present[row, column] = cores.fragment_share(centres[row, column]) >= MIN_FRAGMENT
        if 2 * present.sum() < expected.sum():
            raise Misfit(f"the map has {expected.sum()} cores, and only {present.sum()} were found")
        pitch = min(rows.pitch, columns.pitch)
        return Layout(centres, present, cores.centres[~self.placed], cores.radius, pitch)

    def _numbering(self, expected: Mask) -> tuple[Ints, Ints]:
        """The one way to number the rows and columns that puts no core in an empty place."""
        rows, columns = self.rows, self.columns
        ways = [
            *product(
                self._ways(rows, columns, expected.shape[0]),
                self._ways(columns, rows, expected.shape[1]),
            )
        ]
        found = f"{len(rows.places)} rows and {len(columns.places)} columns of cores were found"
        if not ways:
            raise Misfit(
                f"{found}, which with their gaps need more than the map's {expected.shape[0]} rows "
                f"and {expected.shape[1]} columns. Add any control core to the map, and a blank "
                "row or column for each wide gap"
            )
        of_core = rows.of_core[self.placed], columns.of_core[self.placed]
        extra = [int((~expected[r[of_core[0]], c[of_core[1]]]).sum()) for r, c in ways]
        if min(extra):
            raise Misfit(f"the map is blank where {min(extra)} of the cores lie")
        if extra.count(0) > 1:
            raise Misfit(
                f"{found}, so the map's {expected.shape[0]} rows and {expected.shape[1]} columns "
                f"could lie on them in {extra.count(0)} ways. If a whole row or column at an edge "
                "is lost, leave it blank in the map"
            )
        return ways[extra.index(0)]

    def _ways(self, lines: _Lines, others: _Lines, count: int) -> list[Ints]:
        """Where every other line is lost, the lines seem twice as far apart as they are."""
        plain, half = lines.numberings(count, lines.pitch), lines.pitch / 2
        if len(lines.places) == 1 or half < 1.8 * self.cores.radius:
            return plain
        halved = lines.numberings(count, half)
        if abs(half / others.pitch - 1) < 0.15 and (halved or len(lines.places) == 2):
            return halved
        return plain + halved


def _find_lines(across: Floats, along: Floats, radius: float, spacing: float) -> _Lines:
    """Find the slope at which the cores line up best, and the lines that they then make."""
    step = radius / 10

    def crowding(slope: float) -> tuple[Floats, float]:
        place = across - slope * along
        start = place.min() - 2 * radius
        counts = np.bincount(((place - start) / step).round().astype(int)).astype(float)
        return scipy.ndimage.gaussian_filter1d(np.pad(counts, (0, 20)), 4, mode="constant"), start

    slopes = np.tan(np.radians(np.arange(-10 * MAX_TILT_DEGREES, 10 * MAX_TILT_DEGREES + 1) / 10))
    # Where the cores cannot tell, as in a single row, the least slope wins.
    slope = max(slopes, key=lambda s: np.square(crowding(s)[0]).sum() * (1 - 0.1 * abs(s)))
    crowd, start = crowding(slope)
    peaks = (
        start
        + step * scipy.signal.find_peaks(crowd, distance=max(1.4 * radius, 0.6 * spacing) / step)[0]
    )
    place = across - slope * along
    _, of_core = np.unique(np.abs(place[:, None] - peaks).argmin(axis=1), return_inverse=True)
    places = np.array([np.median(place[of_core == line]) for line in range(of_core.max() + 1)])
    gaps = np.diff(places)
    pitch = np.median(gaps[gaps <= 1.35 * np.quantile(gaps, 0.2)]) if len(gaps) else spacing
    return _Lines(float(slope), places, of_core, place - places[of_core], float(pitch))


def _half_plane(centre: Floats, towards: Floats, limit: float, size: float) -> shapely.Polygon:
    """What lies at most `limit` from `centre` in the direction `towards`."""
    edge, sideways = centre + limit * towards, size * np.array([-towards[1], towards[0]])
    back = 2 * size * towards
    return shapely.Polygon(
        [edge + sideways, edge - sideways, edge - sideways - back, edge + sideways - back]
    )
