"""Drawn HER2 tissue with known cells, and a trial in which benefit follows membrane density."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from histomark.cytology.stains import DAB, HAEMATOXYLIN, Colour, Field
from histomark.runtime.compiled import compiled
from histomark.runtime.progress import track
from histomark.synthetic.pyramid import write_slide

_STROMA_OD, _CYTOPLASM_OD = 5.0, 8.0  # of haematoxylin


@dataclass(frozen=True)
class DrawnIhc:
    """RGB pixels, and one row for each planted cell.

    `cells` has `x_um`, `y_um`, `cell_class`, `membrane_od` (the mean DAB along the outline),
    `cytoplasm_od` and `completeness`. In `labels` and `nuclei`, row i has the label i + 1.
    """

    pixels: NDArray[np.uint8]
    cells: pd.DataFrame
    labels: NDArray[np.int32]
    nuclei: NDArray[np.int32]


def draw_ihc(
    width: int,
    height: int,
    mpp: float,
    *,
    seed: int,
    membrane_od: float | tuple[float, float],
    nuclear_od: float = 0.0,
    positive_share: float = 1.0,
    other_od: float = 0.0,
    completeness: float = 1.0,
    cytoplasm_od: float = 0.0,
    touching: bool = True,
    scattered: bool = False,
    lymphocytes: float = 0.3,
    nucleus_od: float = 45.0,
    membrane_um: float = 2.0,
    glass: Colour = (244, 242, 245),
    border_um: float = 40.0,
    stain_vectors: tuple[Colour, Colour] = (HAEMATOXYLIN, DAB),
) -> DrawnIhc:
    """A block of tumour, crossed by bands of fibrous stroma, inside a border of glass.

    `positive_share` of the tumour cells have DAB of `membrane_od` (a number, or a range to draw
    from) on `completeness` of their ring, and of `nuclear_od` in their nucleus. The rest have
    `other_od` on their ring. Positive cells lie in patches unless `scattered`. Cells that are
    `touching` share their walls. `lymphocytes` is the share of stromal cells that are lymphocytes.
    """
    rng = np.random.default_rng(seed)
    spacing, radius = (15.0, 9.0) if touching else (19.0, 7.0)
    size = np.array([width, height]) * mpp
    sites, tumour = _sites(rng, size, border_um + radius + 2, spacing)
    count = len(sites)
    lymphocyte = ~tumour & (rng.random(count) < lymphocytes)

    waves = np.sin(sites @ rng.normal(0, 1 / 70, (2, 4)) + rng.uniform(0, 7, 4)).sum(axis=1)
    order = np.argsort(np.where(tumour, rng.random(count) if scattered else waves, np.inf))
    positive = np.zeros(count, bool)
    positive[order[: round(positive_share * tumour.sum())]] = True
    low, high = np.broadcast_to(membrane_od, 2)
    ring = np.where(positive, rng.uniform(low, high, count), other_od) * tumour

    cytoplasm = cytoplasm_od * tumour
    kinds = [tumour, lymphocyte]
    nucleus_um = np.select(kinds, [3.9, 2.5], 2.5) * rng.uniform(0.93, 1.07, count)
    stretch = np.select(kinds, [rng.uniform(1, 1.12, count), 1.0], 1.75)
    plan = np.column_stack(
        [
            sites / mpp,
            np.where(tumour, radius, nucleus_um * stretch + 1) / mpp,
            nucleus_um * stretch / mpp,
            nucleus_um / stretch / mpp,
            np.where(
                tumour | lymphocyte, rng.uniform(0, 2 * np.pi, count), rng.normal(0, 0.25, count)
            ),
            nucleus_od * np.select(kinds, [1.0, 1.7], 1.1) * rng.uniform(0.85, 1.15, count),
            ring,
            cytoplasm,
        ]
    )
    edge = round(border_um / mpp)
    stains = np.zeros((height, width, 2), np.float32)
    stains[edge : height - edge, edge : width - edge, 0] = _STROMA_OD
    noise = rng.standard_normal((height, width), np.float32)
    fibres = cv2.GaussianBlur(noise, (0, 0), 8 / mpp, sigmaY=0.6 / mpp)
    stains[..., 0] *= (1 + 0.8 * fibres / fibres.std()).clip(0)
    labels, nuclei = np.zeros((2, height, width), np.int32)
    if count:
        neighbours = scipy.spatial.KDTree(sites).query(sites, k=range(2, 9))[1]
        _paint(plan, neighbours, completeness, membrane_um / mpp / 2, stains, labels, nuclei)
    stains[..., 1] += nuclear_od * np.append(False, positive)[nuclei]
    stains[..., 0] *= 1 + 0.1 * rng.standard_normal((height, width), np.float32)

    vectors = np.array(stain_vectors) / np.linalg.norm(stain_vectors, axis=1, keepdims=True)
    light = cv2.exp(stains @ (-np.log(10) / 100 * vectors).astype(np.float32))
    light *= np.array(glass, np.float32)
    light += 0.7 * rng.standard_normal((height, width, 1), np.float32)
    cells = pd.DataFrame(
        {
            "x_um": sites[:, 0],
            "y_um": sites[:, 1],
            "cell_class": np.select(kinds, ["tumour", "lymphocyte"], "other"),
            "membrane_od": completeness * np.maximum(ring, cytoplasm)
            + (1 - completeness) * cytoplasm,
            "cytoplasm_od": cytoplasm,
            "completeness": completeness * (ring > 0),
        }
    )
    return DrawnIhc(light.round().clip(0, 255).astype(np.uint8), cells, labels, nuclei)


def _sites(
    rng: np.random.Generator, size_um: NDArray[np.float64], edge_um: float, spacing_um: float
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Centres on a jittered hexagonal lattice, and which of them lie outside the stroma."""
    x, y = np.meshgrid(
        np.arange(edge_um, size_um[0] - edge_um - spacing_um / 2, spacing_um),
        np.arange(edge_um, size_um[1] - edge_um, spacing_um * 0.866),
    )
    x[1::2] += spacing_um / 2
    sites = np.column_stack([x.ravel(), y.ravel()]) + rng.uniform(-1, 1, (x.size, 2))
    across = (sites[:, 1] + 20 * np.sin(sites[:, 0] / 60 + rng.uniform(0, 7))) % 220
    tumour = across < 170
    kept = tumour | (rng.random(len(sites)) < 0.7)
    return sites[kept], tumour[kept]


@compiled()
def _paint(
    plan: NDArray[np.float64],
    neighbours: NDArray[np.int64],
    completeness: float,
    half_width: float,
    stains: Field,
    labels: NDArray[np.int32],
    nuclei: NDArray[np.int32],
) -> None:
    for cell in range(len(plan)):
        cx, cy, radius, long, short, angle, nucleus_od, ring_od, cytoplasm_od = plan[cell]
        reach = radius + half_width + 2
        cos, sin = np.cos(angle), np.sin(angle)
        near = plan[neighbours[cell][neighbours[cell] < len(plan)]]
        towards_x, towards_y = near[:, 0] - cx, near[:, 1] - cy
        gaps = np.hypot(towards_x, towards_y)
        for y in range(max(0, int(cy - reach)), min(len(labels), int(cy + reach) + 1)):
            for x in range(max(0, int(cx - reach)), min(labels.shape[1], int(cx + reach) + 1)):
                dx, dy = x + 0.5 - cx, y + 0.5 - cy
                distance = np.sqrt(dx * dx + dy * dy)
                depth = radius - distance
                for k in range(len(gaps)):
                    along = (dx * towards_x[k] + dy * towards_y[k]) / gaps[k]
                    depth = min(depth, gaps[k] / 2 - along)
                u, v = dx * cos + dy * sin, dy * cos - dx * sin
                wall = min(max(half_width - abs(depth) + 0.5, 0.0), 1.0)
                if u < distance * np.cos(np.pi * completeness):
                    wall = 0.0
                dab = ring_od * wall
                if depth > 0:
                    inside = (1 - np.sqrt((u / long) ** 2 + (v / short) ** 2)) * short
                    nucleus = min(max(inside + 0.5, 0.0), 1.0)
                    labels[y, x] = cell + 1
                    nuclei[y, x] = (cell + 1) * (inside > 0)
                    stains[y, x, 0] = _CYTOPLASM_OD + nucleus * (nucleus_od - _CYTOPLASM_OD)
                    dab = max(dab, cytoplasm_od * (1 - nucleus))
                stains[y, x, 1] = max(stains[y, x, 1], dab)


MPP = 0.5
PLANTED_CUT_OD = 30.0
MEDIAN_MONTHS = (4.0, 15.0)  # below the cut, and at or above it
# Weibull times with one shape keep hazards proportional: here, in a ratio of about 7.
SHAPE = 1.5


def draw_trial(folder: Path, patients: int, *, seed: int, side_um: int = 320) -> pd.DataFrame:
    """Write one HER2 slide for each patient, and return their outcomes.

    The columns are `patient`, `slide`, `ihc` (a category), `pfs_months`, `progressed`, `response`
    (RECIST), `change` (of tumour size, in percent) and `planted_od`.
    """
    rng = np.random.default_rng(seed)
    density = rng.permutation(np.geomspace(8, 100, patients)).round(1)
    names = [f"T{number + 1:03}" for number in range(patients)]
    side = round(side_um / MPP)
    for name, od in zip(track(names, "Drawing slides"), density, strict=True):
        drawn = draw_ihc(
            side,
            side,
            MPP,
            seed=int(rng.integers(2**32)),
            membrane_od=(0.75 * od, 1.25 * od),
            positive_share=rng.uniform(0.7, 1.0),
            other_od=0.3 * od,
            cytoplasm_od=rng.uniform(0, 4),
            lymphocytes=rng.uniform(0.1, 0.8),
        )
        write_slide(folder / f"{name}-HER2.svs", drawn.pixels, MPP, quality=90)
    perceived = density * rng.lognormal(0, 0.3, patients)
    listed = {
        "patient": names,
        "slide": [f"{name}-HER2" for name in names],
        "ihc": np.array(["0", "1+", "2+", "3+"])[np.digitize(perceived, [10, 22, 60])],
    }
    return pd.DataFrame(listed).join(_outcomes(density, rng)).assign(planted_od=density)


def _outcomes(density: NDArray[np.float64], rng: np.random.Generator) -> pd.DataFrame:
    benefit = density >= PLANTED_CUT_OD
    scale = np.take(MEDIAN_MONTHS, benefit) / np.log(2) ** (1 / SHAPE)
    progression, follow_up = (
        scale * rng.weibull(SHAPE, len(density)),
        rng.uniform(12, 36, len(density)),
    )
    change = rng.normal(np.where(benefit, -50, 0), 28).clip(-100).round()
    change[rng.random(len(density)) < 0.05] = np.nan
    response = np.select(
        [change == -100, change <= -30, change < 20, change >= 20], ["CR", "PR", "SD", "PD"], "NE"
    )
    return pd.DataFrame(
        {
            "pfs_months": np.minimum(progression, follow_up).round(1),
            "progressed": np.where(progression <= follow_up, "yes", "no"),
            "response": response,
            "change": change,
        }
    )
