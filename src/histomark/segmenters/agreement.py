"""Finders against annotators: sums for each window, and from them Table 1 of the QCS paper."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy
import shapely
import skimage
from numpy.typing import NDArray

from histomark.arrays import Mask
from histomark.cytology.finder import LYMPHOCYTE, TUMOUR, FoundCells, Labels
from histomark.cytology.membranes import measure_membranes
from histomark.cytology.stains import Field
from histomark.runtime.records import Record
from histomark.segmenters.cascade import cell_centres
from histomark.segmenters.centres import MATCH_UM, centre_counts, values_at
from histomark.segmenters.markup import Markup, Points
from histomark.segmenters.targets import NUCLEUS_REACH_UM, distances
from histomark.segmenters.windows import Window
from histomark.stats.intervals import Estimate

Dab = tuple[Field, Field]
"""DAB density after the check of its hue, and before."""

SUMS = (
    *("matched", "extra", "missed", "shared_um2", "area_um2", "reference_area_um2"),
    *("outlines", "distance_um", "densities", "od", "reference_od"),
    *("od_squared", "reference_od_squared", "od_product"),
)
"""`extra` centres are the rater's alone, and `missed` ones the reference's alone."""


@dataclass(frozen=True)
class View:
    """What one rater sees in a window, in its pixels. What the task or rater lacks is None.

    `covered` is the epithelium, or the nuclei; `unsure` is where that was left open.
    In `cells`, label i + 1 belongs to centre i.
    """

    centres: Points | None = None
    covered: Mask | None = None
    unsure: Mask | bool = False
    cells: Labels | None = None
    membrane_od: NDArray[np.float64] | None = None


def found_view(task: str, found: FoundCells, dab: Dab | None, mpp: float) -> View:
    """A finder's cells as a view."""
    if task == "epithelium":
        tumour = np.append(False, found.classes == TUMOUR)[found.cells]
        return View(covered=tumour if found.epithelium is None else found.epithelium)
    centres = cell_centres(found)
    if task == "lymphocytes":
        own = found.lymphocytes
        return View(centres[found.classes == LYMPHOCYTE] if own is None else own)
    density = _density(found.cells, found.nuclei, len(centres), dab, mpp)
    return View(centres, found.nuclei > 0, cells=found.cells, membrane_od=density)


def marked_view(task: str, markup: Markup, window: Window, dab: Dab | None, mpp: float) -> View:
    """An annotator's markup as a view."""
    if task == "epithelium":
        return View(covered=window.mask(markup.epithelium))
    near = markup.near(window.bounds)
    centres = window.local(near.centres)
    if task == "lymphocytes":
        return View(centres)
    nuclei, cells = window.labels(near.nuclei), window.labels(near.outlines)
    bare = near.centres[shapely.is_missing(near.nuclei)]
    return View(
        centres,
        None if shapely.is_missing(markup.nuclei).all() else nuclei > 0,
        (mpp * distances(bare, window) < NUCLEUS_REACH_UM) & (nuclei == 0),
        cells if cells.any() else None,
        _density(cells, nuclei, len(centres), dab, mpp) if cells.any() else None,
    )


def compare_views(
    rater: View, reference: View, counted: Mask, mpp: float
) -> tuple[dict[str, float], NDArray[np.float64]]:
    """The `SUMS` over the `counted` pixels, and the two densities (n, 2) of each matched cell."""
    sums, densities = dict.fromkeys(SUMS, 0.0), np.empty((0, 2))
    if rater.covered is not None and reference.covered is not None:
        judged = counted & ~np.logical_or(rater.unsure, reference.unsure)
        first, second = rater.covered[judged], reference.covered[judged]
        areas = (mpp**2 * float(mask.sum()) for mask in (first & second, first, second))
        sums |= zip(("shared_um2", "area_um2", "reference_area_um2"), areas, strict=True)
    if rater.centres is None or reference.centres is None:
        return sums, densities

    inside = (values_at(counted, centres) for centres in (rater.centres, reference.centres))
    pairs, extra, missed = centre_counts(rater.centres, reference.centres, MATCH_UM / mpp, *inside)
    sums |= {"matched": pairs.shape[1], "extra": extra, "missed": missed}
    if rater.cells is not None and reference.cells is not None:
        apart = surface_distances(rater.cells, reference.cells, pairs)
        sums |= {"outlines": int(np.isfinite(apart).sum()), "distance_um": mpp * np.nansum(apart)}
    if rater.membrane_od is not None and reference.membrane_od is not None:
        densities = np.column_stack([rater.membrane_od[pairs[0]], reference.membrane_od[pairs[1]]])
        densities = densities[np.isfinite(densities).all(axis=1)]
        x, y = densities.T
        moments = np.array([len(x), x.sum(), y.sum(), x @ x, y @ y, x @ y])
        sums |= zip(SUMS[-6:], moments, strict=True)
    return sums, densities


def surface_distances(
    first: Labels, second: Labels, pairs: NDArray[np.intp]
) -> NDArray[np.float64]:
    """The average symmetric surface distance, in pixels, of each pair (2, n) of cell indices.

    It is the mean, over the edge pixels of both cells, of the distance to the other's edge.
    NaN where either has no outline.
    """
    count, far = pairs.shape[1], 2.0 * sum(first.shape)
    edges = []
    for labels, indices in zip((first, second), pairs, strict=True):
        pair_of = np.full(max(labels.max(), indices.max(initial=0) + 1) + 1, -1)
        pair_of[indices + 1] = np.arange(count)
        rows, columns = np.nonzero(
            skimage.segmentation.find_boundaries(labels, mode="inner") & (pair_of[labels] >= 0)
        )
        pair = pair_of[labels[rows, columns]]
        # A third axis keeps each pair far from all the others, so one search serves them all.
        edges.append((pair, np.column_stack([rows, columns, far * pair])))
    total = np.zeros(count)
    for (pair, points), (_, others) in (edges, edges[::-1]):
        total += np.bincount(pair, scipy.spatial.KDTree(others).query(points)[0], count)
    sizes = np.array([np.bincount(pair, minlength=count) for pair, _ in edges])
    return np.where(sizes.all(axis=0), total / sizes.sum(axis=0).clip(1), np.nan)


def _density(
    cells: Labels, nuclei: Labels, count: int, dab: Dab | None, mpp: float
) -> NDArray[np.float64] | None:
    if dab is None:
        return None
    return measure_membranes(cells, nuclei, count, dab[0], mpp, unchecked=dab[1])["membrane_od"]


class ComparedSlide(Record):
    """A slide's `SUMS` by field and pair of raters, its matched cells' densities, and a picture."""

    fields: list[dict[str, Any]]
    densities: list[list[float]]
    picture: str
    windows: int


METHODS = ("segmenter", "untrained")
MIN_GROUPS = 3

Fields = Mapping[str, NDArray[np.float64]]
"""Each of the `SUMS`, with one value for each field."""


@dataclass(frozen=True)
class Measure:
    """One row of the table: its title, its formula and its range."""

    title: str
    formula: Callable[[Fields], float]
    limits: tuple[float, float] = (0, 1)


def _ratio(top: NDArray[np.float64], bottom: NDArray[np.float64]) -> float:
    return float(top.sum() / bottom.sum()) if bottom.sum() else math.nan


def _dice(f: Fields) -> float:
    return _ratio(2 * f["shared_um2"], f["area_um2"] + f["reference_area_um2"])


def _density_correlation(f: Fields) -> float:
    n, x, y, xx, yy, xy = (f[name].sum() for name in SUMS[-6:])
    spread = (n * xx - x * x) * (n * yy - y * y)
    return float((n * xy - x * y) / math.sqrt(spread)) if n > 2 and spread > 1e-9 else math.nan


def _count_correlation(f: Fields) -> float:
    counts = f["matched"] + f["extra"], f["matched"] + f["missed"]
    if len(counts[0]) < 3 or not all(np.ptp(count) for count in counts):
        return math.nan
    return float(np.corrcoef(scipy.stats.rankdata(counts, axis=1))[0, 1])


_CENTRES = {
    "centre_f1": Measure(
        "Centre F1", lambda f: _ratio(2 * f["matched"], 2 * f["matched"] + f["extra"] + f["missed"])
    ),
    "precision": Measure("Precision", lambda f: _ratio(f["matched"], f["matched"] + f["extra"])),
    "recall": Measure("Recall", lambda f: _ratio(f["matched"], f["matched"] + f["missed"])),
    "count_spearman": Measure("Count per field, Spearman", _count_correlation, (-1, 1)),
}
MEASURES = {
    "epithelium": {"dice": Measure("Epithelium Dice", _dice)},
    "cells": _CENTRES
    | {
        "nucleus_dice": Measure("Nucleus Dice", _dice),
        "surface_distance_um": Measure(
            "Membrane surface distance, µm",
            lambda f: _ratio(f["distance_um"], f["outlines"]),
            (0, math.inf),
        ),
        "density_pearson": Measure("Membrane density, Pearson", _density_correlation, (-1, 1)),
    },
    "lymphocytes": _CENTRES,
}
"""Each task's measures. The first is its main one."""


def pair_table(task: str, fields: pd.DataFrame) -> pd.DataFrame:
    """Every measure by rater and reference. `fields` has those two, `group` and the `SUMS`."""
    rows = [
        {"rater": rater, "reference": reference, "fields": len(pair), "measure": name}
        | _estimate(measure, [pair]).as_dict()
        for (rater, reference), pair in fields.groupby(["rater", "reference"], sort=False)
        for name, measure in MEASURES[task].items()
    ]
    return pd.DataFrame(rows)


def summarise(task: str, fields: pd.DataFrame) -> dict[str, dict[str, dict[str, float]]]:
    """Each method's mean over the annotators, and the mean over the pairs of annotators.

    `gain` is the segmenter's figure less the untrained route's.
    """
    sides: dict[str, list[pd.DataFrame]] = {}
    for (rater, _), pair in fields.groupby(["rater", "reference"], sort=False):
        sides.setdefault(rater if rater in METHODS else "annotators", []).append(pair)
    summary = {
        side: {
            name: _estimate(measure, pairs).as_dict()
            for name, measure in MEASURES[task].items()
            # Between annotators, neither is the reference.
            if side in METHODS or name not in ("precision", "recall")
        }
        for side, pairs in sides.items()
    }
    if "segmenter" in sides:
        summary["gain"] = {
            name: _estimate(measure, sides["segmenter"], less=sides["untrained"]).as_dict()
            for name, measure in MEASURES[task].items()
        }
    return summary


def _estimate(
    measure: Measure, pairs: list[pd.DataFrame], less: list[pd.DataFrame] | None = None
) -> Estimate:
    """The mean over the pairs, with a jackknife t interval that leaves out one group at a time."""
    sides = [
        [{name: pair[name].to_numpy(float) for name in ("group", *SUMS)} for pair in side]
        for side in (pairs, less)
        if side
    ]

    def without(group: float) -> float:
        means = []
        for side in sides:
            kept = ({k: v[pair["group"] != group] for k, v in pair.items()} for pair in side)
            values = [value for value in map(measure.formula, kept) if not math.isnan(value)]
            means.append(sum(values) / len(values) if values else math.nan)
        return means[0] - sum(means[1:])

    value = without(math.nan)
    groups = np.unique(np.concatenate([pair["group"] for pair in sides[0]]))
    if len(groups) < MIN_GROUPS:
        return Estimate(value)
    error = math.sqrt((len(groups) - 1) * np.var([without(group) for group in groups]))
    half = scipy.stats.t.ppf(0.975, len(groups) - 1) * error
    low, high = np.clip([value - half, value + half], *((None, None) if less else measure.limits))
    return Estimate(value, float(low), float(high))
