"""Tell a mask's objects apart, and trace their outlines."""

import cv2
import numpy as np
import scipy
import shapely
import skimage
from shapely.geometry.base import BaseGeometry

from histomark.arrays import Ints
from histomark.cytology.label_images import scattered

NECK_UM = 0.25
"""Touching objects are cut where their neck's half-width is this much less than theirs."""


def instances(mask: Ints, mpp: float) -> Ints:
    """Number a mask's objects from 1.

    An instance mask keeps its objects. A binary or class mask is cut at the necks between them.
    """
    pieces = skimage.measure.label(mask, connectivity=2)
    values, numbered = np.unique(mask, return_inverse=True)
    count = np.count_nonzero(values)
    # An overlap leaves a few instances in two pieces. A class is in many.
    if count > 1 and pieces.max() < 2 * count:
        kept = np.where(mask == 0, 0, numbered.reshape(mask.shape) + 1)
        # Numbers start again after 255 in 8 bits, and palettes repeat their colours.
        return np.where(scattered(mask, mpp), pieces + len(values), kept)
    inside = (pieces > 0) & (scipy.ndimage.grey_dilation(pieces, 3) == pieces)
    depth_um = mpp * cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 0)
    depth_um = scipy.ndimage.gaussian_filter(depth_um, 0.25 / mpp) * inside
    seeds = skimage.measure.label(skimage.morphology.h_maxima(depth_um, NECK_UM) & inside)
    cut = skimage.segmentation.watershed(-depth_um, seeds, mask=pieces > 0, connectivity=2)
    return np.where((cut == 0) & (pieces > 0), pieces + cut.max(), cut)


def traced(labels: Ints) -> dict[int, BaseGeometry]:
    """The exact outline of each label but 0, with a pixel's corner at whole numbers."""
    padded = np.pad(labels, ((0, 0), (1, 1)))
    rows, columns = np.nonzero(padded[:, 1:] != padded[:, :-1])
    value = padded[rows, columns + 1]
    starts = np.flatnonzero(value)
    starts = starts[np.argsort(value[starts], kind="stable")]
    runs = shapely.box(columns[starts], rows[starts], columns[starts + 1], rows[starts] + 1)
    names, first = np.unique(value[starts], return_index=True)
    groups = np.split(runs, first[1:]) if len(runs) else []
    return {int(n): shapely.union_all(g) for n, g in zip(names, groups, strict=True)}
