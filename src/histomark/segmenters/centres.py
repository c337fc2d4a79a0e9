"""Cell centres: find them in a posterior map, and pair two sets of them."""

from collections.abc import Mapping

import cv2
import numpy as np
import scipy
from numpy.typing import NDArray

from histomark.segmenters.markup import Points
from histomark.slides.masks import disc, grown

MATCH_UM = 4.0
SMOOTHING_UM = 0.75
SPACING_UM = 2.5
SEED_RADIUS_UM = 1.0


def find_peaks(
    posterior: NDArray[np.float32], mpp: float, threshold: float
) -> tuple[Points, NDArray[np.float32]]:
    """Each peak from `threshold` up: its (x, y), with a pixel's middle at a half, and height."""
    smooth = cv2.GaussianBlur(posterior, (0, 0), SMOOTHING_UM / mpp)
    highest = cv2.dilate(smooth, disc(max(1, round(SPACING_UM / mpp))))
    tops, _ = scipy.ndimage.label((smooth == highest) & (smooth >= threshold), np.ones((3, 3)))
    rows, columns = np.nonzero(tops)
    first = np.unique(tops[rows, columns], return_index=True)[1]
    rows, columns = rows[first], columns[first]
    heights = np.asarray(smooth[rows, columns], np.float32)
    return np.column_stack([columns, rows]) + np.float64(0.5), heights


def find_centres(
    maps: Mapping[str, NDArray[np.float32]], mpp: float, threshold: float
) -> tuple[Points, NDArray[np.float32]]:
    """The peaks of a network's `centre` map, less those where it draws no nucleus and no cell.

    `maps` holds the taught maps alone. A network that was taught only centres keeps them all.
    """
    peaks, heights = find_peaks(maps["centre"], mpp, threshold)
    bodies = [maps[name] >= 0.5 for name in ("nucleus", "cell") if name in maps]
    if not bodies:
        return peaks, heights
    real = values_at(grown(np.logical_or.reduce(bodies), round(SEED_RADIUS_UM / mpp)), peaks)
    return peaks[real], heights[real]


def match_centres(first: Points, second: Points, radius: float) -> NDArray[np.intp]:
    """Index pairs (2, n) within `radius`: one to one, as many as can be, and then the closest."""
    if not len(first) or not len(second):
        return np.empty((2, 0), np.intp)
    close = scipy.spatial.KDTree(first).sparse_distance_matrix(
        scipy.spatial.KDTree(second), radius, output_type="ndarray"
    )
    # Each of `first` may also stay single, at a price above that of any rearrangement.
    single = np.arange(len(first))
    costs = np.concatenate([1 + close["v"] / radius, np.full(len(first), 3.0 + len(first))])
    places = np.concatenate([close["i"], single]), np.append(close["j"], single + len(second))
    pairs = np.array(
        scipy.sparse.csgraph.min_weight_full_bipartite_matching(
            scipy.sparse.csr_matrix((costs, places))
        )
    )
    return pairs[:, pairs[1] < len(second)].astype(np.intp)


def centre_counts(
    found: Points,
    marked: Points,
    radius: float,
    found_counts: NDArray[np.bool_],
    marked_counts: NDArray[np.bool_],
) -> tuple[NDArray[np.intp], int, int]:
    """The matched pairs, and the numbers of extra and of missed centres, in an annotated area.

    The last two arguments say which centres lie in the area. A pair that straddles its edge
    counts if its marked centre does, so the edge makes no errors of its own.
    """
    pairs = match_centres(found, marked, radius)
    extra = int(np.delete(found_counts, pairs[0]).sum())
    missed = int(np.delete(marked_counts, pairs[1]).sum())
    return pairs[:, marked_counts[pairs[1]]], extra, missed


def values_at(image: np.ndarray, points: Points) -> np.ndarray:
    """The pixels under (x, y) points. A point beyond the edge takes the edge's pixel."""
    columns, rows = points.astype(int).clip(0, np.array(image.shape[1::-1]) - 1).T
    return image[rows, columns]
