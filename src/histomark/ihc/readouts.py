"""The readouts of quantitative continuous scoring (Kapil et al. 2024), from a cell table."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from histomark.arrays import Floats, Mask
from histomark.errors import SlideError
from histomark.ihc.settings import Scoring
from histomark.runtime.compiled import compiled

RADII_UM = (10, 25, 50, 75)
_NEST_UM, _NEST_CELLS = 20.0, 10


@dataclass(frozen=True)
class Proximity:
    """Arrays of (cells, radii), over the cells within each radius, the cell itself included.

    `highest` is their highest density. `weighted` sums density times 1 - distance / radius, which
    is the cell's cSPS, and `weights` sums those factors alone.
    """

    highest: Floats
    weighted: Floats
    weights: Floats


def proximity(xy_um: Floats, od: Floats, radii_um: tuple[float, ...] = RADII_UM) -> Proximity:
    """Search the whole slide at once. The radii must rise."""
    radii = np.array(radii_um, float)
    # Sorted by strip and then by x, a cell's neighbours are three runs that only move forward.
    strips = (xy_um[:, 1] // radii[-1]).astype(np.int64)
    order = np.lexsort((xy_um[:, 0], strips))
    x, y = np.ascontiguousarray(xy_um[order].T, float)
    sums = np.empty((3, len(od), len(radii)))
    _sweep(x, y, strips[order], od[order].astype(float), radii, order, sums)
    return Proximity(*sums)


@compiled()
def _sweep(
    x: Floats,
    y: Floats,
    strips: NDArray[np.int64],
    od: Floats,
    radii: Floats,
    rows: NDArray[np.int64],
    sums: Floats,
) -> None:
    starts, reach = np.zeros(3, np.int64), radii[-1]
    sums[0], sums[1], sums[2] = -np.inf, 0, 0
    for i in range(len(x)):
        row = rows[i]
        for run in range(3):
            strip, j = strips[i] + run - 1, starts[run]
            while j < len(x) and (
                strips[j] < strip or (strips[j] == strip and x[i] - x[j] > reach)
            ):
                j += 1
            starts[run] = j
            while j < len(x) and strips[j] == strip and x[j] - x[i] <= reach:
                distance = np.sqrt((x[j] - x[i]) ** 2 + (y[j] - y[i]) ** 2)
                k = len(radii) - 1
                while k >= 0 and distance <= radii[k]:
                    weight = 1 - distance / radii[k]
                    sums[0, row, k] = max(sums[0, row, k], od[j])
                    sums[1, row, k] += weight * od[j]
                    sums[2, row, k] += weight
                    k -= 1
                j += 1


def within_nests(points_um: Floats, tumour_um: Floats) -> NDArray[np.bool_]:
    """Which points have tumour cells within 20 um on every side: no half plane is free of them."""
    if not len(points_um) or not len(tumour_um):
        return np.zeros(len(points_um), np.bool_)
    distance, rows = scipy.spatial.KDTree(tumour_um).query(
        points_um, _NEST_CELLS, distance_upper_bound=_NEST_UM
    )
    near = np.isfinite(distance)
    offsets = tumour_um[np.where(near, rows, rows[:, :1] * near[:, :1])] - points_um[:, None]
    angles = np.sort(np.arctan2(offsets[..., 1], offsets[..., 0]), axis=1)
    return np.diff(angles, axis=1, append=angles[:, :1] + 2 * np.pi).max(axis=1) < np.pi


THRESHOLDS = (6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60, 70, 80, 90, 100, 110, 120)
PERCENTILES = tuple(range(5, 100, 5))


@dataclass(frozen=True)
class Areas:
    """The areas that densities refer to. NaN leaves those densities blank."""

    epithelium_mm2: float = math.nan
    stroma_mm2: float = math.nan


def tumour_cells(cells: pd.DataFrame, scoring: Scoring) -> pd.DataFrame:
    """The rows that are scored: tumour cells with a membrane in view.

    A cell with no stained ring keeps only the density by which its edge exceeds its cytoplasm.
    """
    if "membrane_od" not in cells:
        raise SlideError(
            "These cells have no membrane DAB, such as 'Membrane: DAB OD mean'. Export them as "
            "GeoJSON and give the slide too, so that their membranes are measured here."
        )
    if scoring.shared_walls == "both" and "membrane_band_od" in cells:
        cells = cells.assign(membrane_od=cells["membrane_band_od"])
    tumour = cells[(cells["cell_class"] == "tumour") & cells["membrane_od"].notna()]
    if scoring.shared_walls == "both" or not {"completeness", "cytoplasm_od"} <= set(tumour):
        return tumour
    edge, ring = tumour["membrane_od"], tumour["completeness"]
    above = (edge - tumour["cytoplasm_od"]).clip(lower=0)
    # An edge that is plainly brown, and yet no ridge, is uneven cytoplasm.
    above = above.where(above < scoring.faint_od, ring * tumour["stained_membrane_od"])
    return tumour.assign(membrane_od=edge.where(ring >= scoring.stained_ring, above))


def readouts(
    cells: pd.DataFrame, near: Proximity, areas: Areas, scoring: Scoring
) -> dict[str, float]:
    """Every readout of one slide. `near` is the proximity of its `tumour_cells`."""
    tumour = tumour_cells(cells, scoring)
    od = tumour["membrane_od"].to_numpy(float)
    cytoplasm = tumour["cytoplasm_od"].to_numpy(float) if "cytoplasm_od" in tumour else od * np.nan
    found = density_readouts("membrane_od", od, near, areas) | lymphocyte_densities(cells, areas)
    found |= _levels("cytoplasm_od", cytoplasm)
    found |= _levels("nmr", od / np.where(od + cytoplasm > 0, od + cytoplasm, np.nan))
    found["h_score"] = h_score(tumour, scoring) if len(od) else math.nan
    return found


def density_readouts(name: str, od: Floats, near: Proximity, areas: Areas) -> dict[str, float]:
    """Levels, positive shares and spatial scores of the tumour cells' densities."""
    found = _levels(name, od)
    positive = {t: int((od >= t).sum()) for t in THRESHOLDS}
    found |= {f"positive_pct_od{t}": _per(100 * n, len(od)) for t, n in positive.items()}
    found |= {f"positive_per_mm2_od{t}": _per(n, areas.epithelium_mm2) for t, n in positive.items()}
    for radius, highest in zip(RADII_UM, near.highest.T, strict=True):
        for t in THRESHOLDS:
            found[f"bsps_od{t}_r{radius}"] = _per(100 * int((highest >= t).sum()), len(od))
    for k, radius in enumerate(RADII_UM):
        found |= _levels(f"csps_r{radius}", near.weighted[:, k])
    for k, radius in enumerate(RADII_UM):
        found |= _levels(f"local_od_r{radius}", near.weighted[:, k] / near.weights[:, k])

    return found


def lymphocyte_densities(cells: pd.DataFrame, areas: Areas) -> dict[str, float]:
    """Lymphocytes for each mm² of stroma, and of epithelium."""
    inside = in_epithelium(cells)
    # The area of stroma is unknown exactly when it is unknown how much of the slide was searched.
    searched = math.nan if math.isnan(areas.stroma_mm2) else areas.epithelium_mm2
    return {
        "stil_per_mm2": _per(int((~inside).sum()), areas.stroma_mm2),
        "itil_per_mm2": _per(int(inside.sum()), searched),
    }


def in_epithelium(cells: pd.DataFrame) -> Mask:
    """Which of the table's lymphocytes lie in epithelium."""
    lymphocytes, tumour = (cells[cells["cell_class"] == name] for name in ("lymphocyte", "tumour"))
    if "in_epithelium" in cells:
        return lymphocytes["in_epithelium"].to_numpy(bool)
    return within_nests(*(part[["x_um", "y_um"]].to_numpy() for part in (lymphocytes, tumour)))


def _levels(name: str, values: Floats) -> dict[str, float]:
    known = values[~np.isnan(values)]
    names = [f"{name}_q{percent:02}" for percent in PERCENTILES] + [f"{name}_mean"]
    if not len(known):
        return dict.fromkeys(names, math.nan)
    return dict(zip(names, [*np.percentile(known, PERCENTILES), known.mean()], strict=True))


def _per(count: int, whole: float) -> float:
    return count / whole if whole > 0 else math.nan


def h_score(cells: pd.DataFrame, scoring: Scoring) -> float:
    """The percentage of faint cells, twice that of moderate ones and thrice that of intense ones.

    Where completeness is known, only a membrane counts, and brown cytoplasm does not.
    """
    density = cells["membrane_od"]
    if "completeness" in cells:
        density = cells["stained_membrane_od"].where(
            cells["completeness"] >= scoring.stained_ring, 0
        )
    steps = np.digitize(density, [scoring.faint_od, scoring.weak_od, scoring.intense_od])
    return 100 * float(steps.mean())
