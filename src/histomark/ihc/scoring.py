"""From a slide's cells to its score: whose cells count, and when no score may be given."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import scipy

from histomark.ihc.marker import Row, SlideScore
from histomark.ihc.readouts import Areas, Proximity, proximity

TOO_FEW_CELLS = 100
SMALLEST_PIECE = 20  # tumour cells; fewer say nothing of a piece's staining
DISTANT_UM = 3000.0
UNOUTLINED = "no tumour outline, so in-situ and normal epithelium were counted"
_PLAIN_OD, _PLAIN_RATIO, _PLAIN_SHARE = 35.0, 1.5, 0.05

Pieces = dict[int, pd.DataFrame]


@dataclass(frozen=True)
class Method:
    """How a DAB marker sums up tumour cells.

    `summary` gives their row of the scores, with its flags. `level` gives their position in
    `levels`, by which pieces of tissue are compared.
    """

    compartment: str
    summary: Callable[[pd.DataFrame], tuple[Row, list[str]]]
    readouts: Callable[[Proximity], dict[str, float]]
    level: Callable[[pd.DataFrame], int]
    levels: Sequence[str]
    too_few: int = TOO_FEW_CELLS

    def score(
        self,
        cells: pd.DataFrame,
        tumour: pd.DataFrame,
        areas: Areas,
        outlined: bool,
        flags: Sequence[str],
        brief: bool,
    ) -> SlideScore:
        """Score the `tumour` rows of a cell table. The last three are as for a `Scorer`."""
        mapped = tumour.iloc[:0] if brief else tumour
        near = proximity(
            mapped[["x_um", "y_um"]].to_numpy(), mapped[f"{self.compartment}_od"].to_numpy()
        )
        found = {} if brief else self.readouts(near)
        summary, notes = self.summary(tumour)
        pieces = _pieces(tumour, SMALLEST_PIECE)
        refusal = _wrong_compartment(cells, self.compartment)
        conflict = self._conflict(
            pieces, _pieces(cells[["x_um", "y_um", "piece"]], TOO_FEW_CELLS + 1)
        )
        if conflict and outlined:
            notes.append(f"{conflict}: check that no control or other patient's core is outlined")
        elif conflict and not refusal:
            refusal = (
                f"no pooled score: {conflict}, as an on-slide control would be. Outline the "
                "patient's tumour and use --regions"
            )
        if refusal:
            summary, notes = dict.fromkeys(summary) | {"tumour_cells": len(tumour)}, [refusal]
        if refusal or len(tumour) <= self.too_few:
            found = dict.fromkeys(found, math.nan)
        rows = [
            {"piece": number, "x_um": part["x_um"].mean(), "y_um": part["y_um"].mean()}
            | self.summary(part)[0]
            for number, part in pieces.items()
            if not (brief or refusal.startswith("no score"))
        ]
        summary |= context(cells, areas, outlined, [*notes, *flags])
        return SlideScore(summary, found, rows, tumour, near, bool(refusal))

    def _conflict(self, pieces: Pieces, tissue: Pieces) -> str:
        """Name two pieces that cannot be taken for one tumour. Size never decides which is which.

        `pieces` has tumour cells, and `tissue` has all the cells of each piece that is no mere
        speck. Neighbouring fragments of a biopsy often differ by one step below 3+, and are pooled.
        """

        def distant(first: int, second: int) -> bool:
            both = {first, second} <= tissue.keys()
            return both and _gap_um(tissue[first], tissue[second]) > DISTANT_UM

        levels = {n: self.level(part) for n, part in pieces.items()} if len(pieces) > 1 else {}
        for low, high in combinations(sorted(levels, key=levels.__getitem__), 2):
            steps = levels[high] - levels[low]
            if steps > 1 or (steps and (self.levels[levels[high]] == "3+" or distant(low, high))):
                return (
                    f"piece {high} stains as {self.levels[levels[high]]} and is set apart from "
                    f"piece {low}, which stains as {self.levels[levels[low]]}"
                )
        # Where the patient's tissue shows no tumour, a control would otherwise be scored alone.
        for bare in sorted(tissue.keys() - pieces.keys()) if pieces else ():
            if all(_gap_um(tissue[bare], part) > DISTANT_UM for part in pieces.values()):
                return (
                    f"a piece of tissue shows under {SMALLEST_PIECE} tumour cells, and all the "
                    "tumour is set far apart from it"
                )
        return ""


def context(cells: pd.DataFrame, areas: Areas, outlined: bool, flags: Sequence[str]) -> Row:
    """The last columns of every marker's scores."""
    notes = flags if outlined else [*flags, UNOUTLINED]
    return {"cells": len(cells), **vars(areas), "flags": "; ".join(notes)}


def _wrong_compartment(cells: pd.DataFrame, compartment: str) -> str:
    """Say so if the stain plainly lies where this marker's does not."""
    if not {"nucleus_od", "stained_membrane_od", "completeness"} <= set(cells):
        return ""
    tumour = cells[cells["cell_class"] == "tumour"]
    nucleus, ring = (
        tumour["nucleus_od"],
        tumour["stained_membrane_od"] * (tumour["completeness"] >= 0.4),
    )
    outside = np.fmax(ring, np.fmax(tumour["cytoplasm_od"], tumour["membrane_od"]))
    counts = {
        "nucleus": (nucleus > np.maximum(_PLAIN_OD, _PLAIN_RATIO * outside)).sum(),
        "membrane": (ring > np.maximum(_PLAIN_OD, _PLAIN_RATIO * nucleus)).sum(),
    }
    own = counts.pop(compartment)
    ((other, count),) = counts.items()
    if count <= max(_PLAIN_SHARE * len(tumour), 3 * own, 4):
        return ""
    return (
        f"no score: the brown stain is in the {other}, and this marker's is in the "
        f"{compartment}. Check --marker"
    )


def _pieces(cells: pd.DataFrame, fewest: int) -> Pieces:
    return {int(n): part for n, part in cells.groupby("piece") if n > 0 and len(part) >= fewest}


def _gap_um(first: pd.DataFrame, second: pd.DataFrame) -> float:
    a, b = (part[["x_um", "y_um"]].to_numpy()[:: 1 + len(part) // 5000] for part in (first, second))
    return float(scipy.spatial.KDTree(a).query(b)[0].min())
