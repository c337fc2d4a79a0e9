"""The picture of a slide's k-means clusters."""

import cv2
import numpy as np
import scipy
from numpy.typing import NDArray

from histomark.arrays import Pixels
from histomark.slides.frames import level0_to_overview
from histomark.slides.reader import Overview

LONGEST_SIDE = 1200
OPACITY = 0.6


def cluster_colours(features: NDArray[np.float32], labels: NDArray[np.int64]) -> Pixels:
    """A colour (clusters, 3) for each cluster. Those with like features get like colours."""
    import matplotlib as mpl

    centres = np.stack([features[labels == label].mean(0) for label in range(labels.max() + 1)])
    order = (
        scipy.cluster.hierarchy.leaves_list(
            scipy.cluster.hierarchy.linkage(centres, "ward", optimal_ordering=True)
        )
        if labels.any()
        else [0]
    )
    shades = np.linspace(0.05, 0.95, len(centres))[np.argsort(order)]
    return mpl.colormaps["turbo"](shades, bytes=True)[:, :3]


def paint_alone(positions: NDArray[np.float32], colours: Pixels) -> Pixels:
    """Tiles on white, from their top-left corners (N, 2) in tile widths and their colours."""
    corners = positions.astype(np.float64) - positions.min(0)
    zoom = LONGEST_SIDE / (corners.max() + 1)
    width, height = np.ceil(zoom * (corners.max(0) + 1)).astype(int).clip(1, LONGEST_SIDE)
    white = np.full((height, width, 3), 255, dtype=np.uint8)
    return _paint(white, zoom * corners, zoom * (corners + 1), colours)


def paint_over(
    overview: Overview, coords: NDArray[np.int64], side: float, colours: Pixels
) -> Pixels:
    """The overview, and beside it the same with tiles (level-0 corners and side) painted on."""
    first, last = (level0_to_overview(coords + shift, overview.scale) for shift in (0, side))
    painted = _paint(overview.pixels.copy(), first, last, colours)
    blended = cv2.addWeighted(painted, OPACITY, overview.pixels, 1 - OPACITY, 0)
    return np.hstack([overview.pixels, np.asarray(blended, dtype=np.uint8)])


def _paint(
    picture: Pixels, first: NDArray[np.float64], last: NDArray[np.float64], colours: Pixels
) -> Pixels:
    boxes = np.hstack([first, last]).round().clip(0).astype(int).tolist()
    for (left, top, right, bottom), colour in zip(boxes, colours, strict=True):
        picture[top : max(bottom, top + 1), left : max(right, left + 1)] = colour
    return picture
