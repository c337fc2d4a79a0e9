"""Stromal TILs on H&E, after the International TILs Working Group (Salgado et al. 2015)."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import pandas as pd
import scipy
from pydantic import Field

from histomark.arrays import Floats, Mask
from histomark.ihc.marker import Marker, Row, SlideScore
from histomark.ihc.readouts import RADII_UM, Areas, in_epithelium, proximity
from histomark.ihc.scoring import TOO_FEW_CELLS, context
from histomark.ihc.settings import MarkerSettings

_GRID_UM = 10.0
_LEAST_STROMA_MM2 = 0.005


class TilsScoring(MarkerSettings):
    """With no outline, the tumour's stroma is that within `border_um` of a tumour cell."""

    border_um: float = Field(100.0, ge=10, le=1000)


def score_cells(
    cells: pd.DataFrame,
    areas: Areas,
    scoring: TilsScoring,
    *,
    outlined: bool = False,
    flags: Sequence[str] = (),
    brief: bool = False,
) -> SlideScore:
    """Score a cell table, as a `Scorer` does. Its `tumour` holds the lymphocytes too."""
    tumour, lymphocytes = (cells[cells["cell_class"] == name] for name in ("tumour", "lymphocyte"))
    inside, stroma_mm2 = in_epithelium(cells), areas.stroma_mm2
    stromal = lymphocytes[~inside]
    if not outlined and len(tumour):
        bed = scipy.spatial.KDTree(_places(tumour))
        stromal = stromal[bed.query(_places(stromal))[0] <= scoring.border_um]
        bed_mm2 = _bed_mm2(cells, bed, scoring.border_um)
        stroma_mm2 = min(stroma_mm2, bed_mm2 - areas.epithelium_mm2)

    notes = []
    if len(tumour) <= TOO_FEW_CELLS:
        notes.append(f"no score: {len(tumour)} tumour cells, and it takes over {TOO_FEW_CELLS}")
    elif not stroma_mm2 >= _LEAST_STROMA_MM2:
        notes.append("no score: the tumour shows too little stroma, or its area is unknown")
    stroma_mm2 = math.nan if notes else stroma_mm2
    filled_mm2 = stromal.reindex(columns=["cell_area_um2"]).iloc[:, 0].astype(float).sum() / 1e6
    found = {
        "stil_pct": min(100 * filled_mm2 / stroma_mm2, 100),
        "stil_per_mm2": len(stromal) / stroma_mm2,
        "itil_per_mm2": math.nan if notes else inside.sum() / areas.epithelium_mm2,
    }
    summary: Row = {
        "tumour_cells": len(tumour),
        **found,
        "lymphocytes": len(lymphocytes),
        "tumour_stroma_mm2": stroma_mm2,
    }
    both = pd.concat([tumour, lymphocytes])
    mapped = both.iloc[:0] if brief else both
    near = proximity(_places(mapped), (mapped["cell_class"] == "lymphocyte").to_numpy(float))
    for radius, touched in zip(RADII_UM, near.highest[: len(tumour)].T, strict=True):
        found[f"tumour_near_til_pct_r{radius}"] = (
            math.nan if notes or brief else 100 * touched.mean()
        )
    return SlideScore(
        summary | context(cells, areas, outlined, [*notes, *flags]), found, [], both, near
    )


def _places(cells: pd.DataFrame) -> Floats:
    return cells[["x_um", "y_um"]].to_numpy()


def _bed_mm2(cells: pd.DataFrame, bed: "scipy.spatial.KDTree", border_um: float) -> float:
    """The area within `border_um` of a tumour cell, less that far from any cell, such as glass."""
    low, high = _places(cells).min(axis=0), _places(cells).max(axis=0)
    shape = ((high - low) // _GRID_UM + 1).astype(int)[::-1]

    def within(points: Floats, reach_um: float) -> Mask:
        empty = np.ones(shape, np.uint8)
        empty[tuple(((points - low) // _GRID_UM).astype(int).T[::-1])] = 0
        return cv2.distanceTransform(empty, cv2.DIST_L2, 5) * _GRID_UM <= reach_um

    return float(
        (within(bed.data, border_um) & within(_places(cells), 40)).sum() * _GRID_UM**2 / 1e6
    )


MARKER = Marker(
    name="tils",
    guideline="Salgado et al. 2015",
    title="TILs",
    stain="he",
    compartment="",
    settings=TilsScoring,
    cell_columns=("x_um", "y_um", "cell_class", "piece", "in_epithelium", "cell_area_um2"),
    grade_names=(),
    grade=lambda _cells, _scoring: None,
    score=score_cells,
    leading=("tumour_cells", "stil_pct"),
    call="stil_pct",
    headings={
        "stil_pct": "Stromal TILs (%)",
        "stil_per_mm2": "Stromal, per mm²",
        "itil_per_mm2": "Intraepithelial, per mm²",
        "tumour_cells": "Tumour cells",
    },
    thresholds=(),
)
