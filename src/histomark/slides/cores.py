"""Find the cores of a tissue microarray in its mask of tissue, though they are torn or touch."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import scipy

from histomark.arrays import Floats, Mask
from histomark.slides.masks import Bytes, closed, disc, grown, pieces, touching

_RADIUS_PX = 12  # cores are looked for on a copy of the mask in which they are this large
_ROUND = 0.88  # of its enclosing circle, which no group of touching cores fills
_LEAST_FILL = 0.4
_LARGEST_RADII = 1.8


@dataclass(frozen=True)
class Cores:
    """The `centres` (N, 2) and the usual `radius` of cores, in the pixels of the mask.

    `fragments` is the tissue that is joined to none of them.
    """

    centres: Floats
    radius: float
    fragments: Mask

    def fragment_share(self, centre: Floats) -> float:
        """How much of a core at this place the fragments would fill."""
        reach = round(self.radius)
        left, top = np.round(centre - reach).astype(int)
        rows, columns = np.nonzero(disc(reach))
        rows, columns = rows + top, columns + left
        seen = (rows >= 0) & (columns >= 0)
        seen &= (rows < self.fragments.shape[0]) & (columns < self.fragments.shape[1])
        return float(self.fragments[rows[seen], columns[seen]].sum() / len(rows))


def find_cores(tissue: Mask, holes: Mask) -> Cores:
    """Every place where tissue fills at least two fifths of a disc of the cores' usual size.

    `holes` are the part of the tissue that is fat, or may be glass between cores that touch.
    """
    if not tissue.any():
        return Cores(np.empty((0, 2)), 1.0, tissue)
    tissue = closed(tissue, 2)
    depth = cv2.distanceTransform(np.pad(tissue & ~holes, 1).view(np.uint8), cv2.DIST_L2, 5)[
        1:-1, 1:-1
    ]
    radius = _usual_radius(tissue, depth)
    tissue = tissue & ~touching(tissue, depth > _LARGEST_RADII * radius)  # a control section
    zoom = min(1.0, _RADIUS_PX / radius)
    small = cv2.resize(
        np.where(holes, 0.6, 1).astype(np.float32) * tissue,
        None,
        fx=zoom,
        fy=zoom,
        interpolation=cv2.INTER_AREA,
    )
    centres = (_take_centres(small, zoom * radius) + 0.5) / zoom
    claimed = np.zeros(tissue.shape, np.uint8)
    for x, y in centres.astype(int).tolist():
        cv2.circle(claimed, (x, y), round(radius), (1,), cv2.FILLED)
    return Cores(centres, radius, tissue & ~touching(grown(tissue, 1), claimed > 0))


def _usual_radius(tissue: Mask, depth: Bytes) -> float:
    """A round piece gives its own radius, and any other that of the largest disc inside it."""
    labels, areas = pieces(tissue)
    radii = np.zeros(len(areas), np.float32)
    np.maximum.at(radii, labels[tissue], depth[tissue])
    outlines, _ = cv2.findContours(
        tissue.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    for outline in outlines:
        hull, around = cv2.contourArea(cv2.convexHull(outline)), cv2.minEnclosingCircle(outline)[1]
        if hull >= _ROUND * math.pi * around**2 > 0:
            x, y = outline.reshape(-1, 2)[0]
            radii[labels[y, x]] = math.sqrt(hull / math.pi) + 0.5
    # Debris has little say, and neither can one large section outvote the cores.
    weights = areas[1:].clip(max=np.sort(areas[1:])[-2:][0])
    return max(2.0, float(np.quantile(radii[1:], 0.65, weights=weights, method="inverted_cdf")))


def _take_centres(tissue: Bytes, radius: float) -> Floats:
    """Find the cores and erase them, the fullest first, so that no torn one leans on another."""
    inner = disc(round(radius)).astype(np.float32)
    ring = disc(round(1.3 * radius)).astype(np.float32)
    ring -= np.pad(inner, (len(ring) - len(inner)) // 2)
    near = np.ones((2 * round(2.2 * radius) + 1,) * 2, np.uint8)
    centres: list[list[int]] = []
    while True:
        filled, around = (
            cv2.filter2D(tissue, -1, kernel / kernel.sum(), borderType=cv2.BORDER_CONSTANT)
            for kernel in (inner, ring)
        )
        # A small core fits as well over a range of places. Smoothing picks the middle.
        fit = cv2.GaussianBlur(filled - around / 2, (0, 0), radius / 8)
        fit[filled < _LEAST_FILL] = -1
        peaks = np.argwhere((fit >= cv2.dilate(fit, near)) & (fit > -1))[:, ::-1]
        if not len(peaks):
            return np.array(centres, np.float64).reshape(-1, 2)
        tied = scipy.spatial.KDTree(peaks).query_pairs(2 * radius, output_type="ndarray")[:, 1]
        for centre in np.delete(peaks, tied, axis=0).tolist():
            cv2.circle(tissue, centre, round(1.1 * radius), (0,), cv2.FILLED)
            centres.append(centre)
