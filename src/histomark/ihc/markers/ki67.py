"""Ki-67, with the bands of the International Ki67 Working Group (Nielsen et al. 2021)."""

import numpy as np
import pandas as pd
import scipy

from histomark.ihc.marker import Grades, Row
from histomark.ihc.nuclear import nuclear_marker

FEWEST_CELLS = 400
HOTSPOT_CELLS = 500
_SPOT_STEP_UM = 50.0


def hottest_spot(tumour: pd.DataFrame, grades: Grades) -> float:
    """The highest positive percentage among `HOTSPOT_CELLS` neighbouring tumour cells."""
    xy = tumour[["x_um", "y_um"]].to_numpy()
    squares = (xy // _SPOT_STEP_UM).astype(np.int64) @ (1, 2**31)
    middles, tree = xy[np.unique(squares, return_index=True)[1]], scipy.spatial.KDTree(xy)
    batches = np.array_split(middles, 1 + len(middles) // 2000)
    return 100 * max(
        (grades[tree.query(part, HOTSPOT_CELLS)[1]] > 0).mean(axis=1).max() for part in batches
    )


def _own(tumour: pd.DataFrame, grades: Grades, _: Row) -> tuple[Row, list[str]]:
    total, positive = len(grades), np.count_nonzero(grades)
    hotspot = float(hottest_spot(tumour, grades)) if total >= HOTSPOT_CELLS else None
    if total < FEWEST_CELLS:
        reason = f"no band: {total} tumour cells, and it takes {FEWEST_CELLS}"
        return {"hotspot_pct": None, "ki67_band": None}, [reason]
    band = (
        "low"
        if 20 * positive <= total
        else "high"
        if 10 * positive >= 3 * total
        else "intermediate"
    )
    return {"hotspot_pct": hotspot, "ki67_band": band}, []


MARKER = nuclear_marker(
    "ki67",
    "Ki-67",
    _own,
    {
        "positive_pct_low": "95% interval: from",
        "positive_pct_high": "to",
        "hotspot_pct": "Hottest spot (%)",
        "ki67_band": "Band",
    },
    guideline="Nielsen et al. 2021",
    too_few=FEWEST_CELLS - 1,
)
