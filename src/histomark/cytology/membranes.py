"""DAB on each cell's membrane and in its cytoplasm, and how complete the stained ring is.

DAB is sampled across the outline at each of its pixels. The membrane band there is the densest
1.5 um within 1 um of the outline, so an outline that is a pixel off does not lower the result.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from histomark.arrays import Floats
from histomark.cytology.finder import Labels
from histomark.cytology.stains import Field
from histomark.runtime.compiled import compiled

BAND_UM = 1.5
FAINT_OD = 6.0

_STEP_UM = BAND_UM / 3
_SHIFT, _FLANK, _REACH = 2, 3, 6  # in steps: the band's freedom, and where its two flanks lie
_MIDDLE = _SHIFT + _REACH
_RIDGE_SHARE = 0.33  # a membrane is this much denser than both of its flanks
_RIDGE_OD = 12.0  # or, where DAB is so dense that it saturates, by this much
_SURE_RING = 0.4  # a cell with a ridge on this much of its outline has a stained membrane
_PLATEAU_SHARE, _PLATEAU_UM = 0.8, 2.0
_DONOR_RATIO = 1.5
# The columns of a table of outline points.
_CELL, _LENGTH, _BAND, _CREST, _INNER, _OUTER, _X, _Y, _OUT_X, _OUT_Y = range(10)


def measure_membranes(
    cells: Labels,
    nuclei: Labels,
    count: int,
    dab: Field,
    mpp: float,
    faint_od: float = FAINT_OD,
    unchecked: Field | None = None,
) -> dict[str, Floats]:
    """The membrane and cytoplasm columns of the cell table, for the labels 1 to `count`.

    Densities are those of `dab`. Ridges are looked for in `unchecked`, from which no hue has been
    removed, because the removal carves even brown into ridges between greyish nuclei.

    A wall that a cell shares with a much more strongly ringed neighbour is the neighbour's: it is
    left out of everything but `membrane_band_od`.
    """
    unchecked = dab if unchecked is None else unchecked
    points = _outline_points(cells, nuclei, dab, unchecked, _STEP_UM / mpp)
    cell = points[:, _CELL].astype(np.int64)
    length, band, crest, inner, outer = points[:, _LENGTH:_X].T
    depth = max(1, round(BAND_UM / mpp))
    cytoplasm, ground = _cytoplasm(cells, nuclei, count, dab, unchecked, depth)

    def mean(values: NDArray[Any], weights: NDArray[Any]) -> Floats:
        total = np.bincount(cell, weights, count + 1)[1:]
        return np.bincount(cell, weights * values, count + 1)[1:] / np.where(total, total, np.nan)

    palest_flank = crest - (_RIDGE_SHARE * band).clip(faint_od / 2, max(_RIDGE_OD, faint_od / 2))
    ridge = (band >= faint_od) & (np.maximum(inner, outer) <= palest_flank)
    # Where walls meet or crowd, there is no pale ground beyond the membrane.
    rim = (band >= faint_od) & (np.fmin(inner, ground[cell - 1]) <= palest_flank)
    stained = ridge | rim & (mean(ridge, length) >= _SURE_RING)[cell - 1]

    levels = _lower_quartiles(cell, band, count)
    ringed = _lower_quartiles(cell, band * stained, count)
    own = length * ~_borrowed(points, cells, levels, ringed, _STEP_UM / mpp, faint_od)
    # A cell that is walled in on every side has nothing of its own to go by.
    own = np.where(mean(own > 0, length)[cell - 1] < 0.1, length, own)
    completeness = mean(stained, own)
    return {
        "membrane_od": mean(band, own),
        "membrane_band_od": mean(band, length),
        "stained_membrane_od": np.where(completeness == 0, 0, mean(band, own * stained)),
        "completeness": completeness,
        "cytoplasm_od": cytoplasm,
    }


@compiled(fastmath=True)
def _outline_points(
    cells: Labels, nuclei: Labels, dab: Field, unchecked: Field, step: float
) -> NDArray[np.float32]:
    """One row for each pixel of an outline. The picture's edge is not an outline."""
    height, width = cells.shape
    points, n = np.empty((height * width, 10), np.float32), 0
    brown, profile = np.empty(2 * _MIDDLE + 1), np.empty(2 * _MIDDLE + 1)
    nuclear = np.empty(2 * _MIDDLE + 1, np.bool_)
    for y in range(2, height - 2):
        for x in range(2, width - 2):
            label = cells[y, x]
            sideways = (cells[y, x - 1] != label) | (cells[y, x + 1] != label)
            if not (label and sideways | (cells[y - 1, x] != label) | (cells[y + 1, x] != label)):
                continue
            sum_x, sum_y = 0, 0
            for dy in range(-2, 3):
                for dx in range(-2, 3):
                    inside = cells[y + dy, x + dx] == label
                    sum_x, sum_y = sum_x - dx * inside, sum_y - dy * inside
            if sum_x == 0 and sum_y == 0:
                continue
            norm = np.sqrt(sum_x * sum_x + sum_y * sum_y)
            out_x, out_y = sum_x / norm, sum_y / norm
            for k in range(len(profile)):
                u = min(max(int(x + 0.5 + (k - _MIDDLE) * step * out_x), 0), width - 1)
                v = min(max(int(y + 0.5 + (k - _MIDDLE) * step * out_y), 0), height - 1)
                brown[k], profile[k] = dab[v, u], max(unchecked[v, u], 0)
                nuclear[k] = nuclei[v, u] > 0
            band, centre = -1.0, _MIDDLE
            for k in range(_MIDDLE - _SHIFT + 1, _MIDDLE + _SHIFT + 1):
                # The outer samples straddle the band's edges, so they count half.
                here = (brown[k - 1] + 2 * brown[k] + brown[k + 1]) / 4
                if here > band:
                    band, centre = here, k
            points[n, _CELL], points[n, _LENGTH] = label, 1 / max(abs(out_x), abs(out_y))
            crest = (profile[centre - 1] + 2 * profile[centre] + profile[centre + 1]) / 4
            points[n, _BAND], points[n, _CREST] = band, crest
            points[n, _INNER] = _flank(profile, nuclear, centre, -1)
            if _fills_cytoplasm(profile, nuclear, centre, crest):
                points[n, _INNER] = crest
            points[n, _OUTER] = _flank(profile, nuclear, centre, 1)
            points[n, _X], points[n, _Y], points[n, _OUT_X], points[n, _OUT_Y] = x, y, out_x, out_y
            n += 1
    return points[:n]


@compiled(inline="always")
def _flank(profile: Floats, nuclear: NDArray[np.bool_], centre: int, side: int) -> float:
    """The palest DAB on one side of the band, short of a nucleus.

    Nuclei are pale in any cell, so reaching one would make brown cytoplasm look like a membrane.
    """
    palest = profile[centre + side * _FLANK]
    for k in range(_FLANK + 1, _REACH):
        if nuclear[centre + side * (k + 1)]:
            break
        palest = min(palest, profile[centre + side * k])
    return palest


@compiled(inline="always")
def _fills_cytoplasm(profile: Floats, nuclear: NDArray[np.bool_], centre: int, band: float) -> bool:
    """Whether the stain is a plateau, too broad for a membrane, that reaches the nucleus."""
    first, last = centre, centre
    while first > 2 and profile[first - 1] >= _PLATEAU_SHARE * band:
        first -= 1
    while last < len(profile) - 1 and profile[last + 1] >= _PLATEAU_SHARE * band:
        last += 1
    broad = (last - first + 1) * _STEP_UM > _PLATEAU_UM
    return broad and (nuclear[first] or nuclear[first - 1] or nuclear[first - 2])


@compiled()
def _lower_quartiles(cell: NDArray[np.int64], values: Field, count: int) -> Floats:
    """For the labels 0 to `count`, the whole density that three quarters of the ring reach."""
    counts = np.zeros((count + 1, 256), np.int32)
    for i in range(len(cell)):
        counts[cell[i], min(int(values[i]), 255)] += 1
    quartiles = np.zeros(count + 1)
    for label in range(1, count + 1):
        left, level = counts[label].sum() // 4 - counts[label, 0], 0
        while left > 0:
            level += 1
            left -= counts[label, level]
        quartiles[label] = level
    return quartiles


@compiled()
def _borrowed(
    points: Field, cells: Labels, levels: Floats, ringed: Floats, step: float, faint_od: float
) -> NDArray[np.bool_]:
    """Which outline points lie against a cell whose whole ring is much denser than their own."""
    borrowed = np.zeros(len(points), np.bool_)
    height, width = cells.shape
    for i in range(len(points)):
        level = levels[int(points[i, _CELL])]
        least = max(_DONOR_RATIO * level + faint_od / 2, faint_od)
        if points[i, _BAND] <= level + faint_od / 2:
            continue
        out_x, out_y = step * points[i, _OUT_X], step * points[i, _OUT_Y]
        for out, along in ((2, 0), (4, 0), (6, 0), (3, 4), (3, -4), (0, 4), (0, -4)):
            x = min(max(int(points[i, _X] + 0.5 + out * out_x - along * out_y), 0), width - 1)
            y = min(max(int(points[i, _Y] + 0.5 + out * out_y + along * out_x), 0), height - 1)
            borrowed[i] |= ringed[cells[y, x]] >= least
    return borrowed


@compiled(error_model="numpy")
def _cytoplasm(
    cells: Labels, nuclei: Labels, count: int, dab: Field, unchecked: Field, depth: int
) -> tuple[Floats, Floats]:
    """Both means, a pixel clear of the nucleus and `depth` of the outline. NaN with no room."""
    total, ground, size = np.zeros(count + 1), np.zeros(count + 1), np.zeros(count + 1)
    slant = round(depth / np.sqrt(2))
    for y in range(depth, cells.shape[0] - depth):
        for x in range(depth, cells.shape[1] - depth):
            label = cells[y, x]
            if label == 0 or nuclei[y, x]:
                continue
            clear = not (nuclei[y - 1, x] | nuclei[y + 1, x] | nuclei[y, x - 1] | nuclei[y, x + 1])
            for dy, dx in ((0, depth), (depth, 0), (slant, slant), (slant, -slant)):
                clear &= (cells[y + dy, x + dx] == label) & (cells[y - dy, x - dx] == label)
            if clear:
                total[label] += dab[y, x]
                ground[label] += max(unchecked[y, x], 0)
                size[label] += 1
    return total[1:] / size[1:], ground[1:] / size[1:]
