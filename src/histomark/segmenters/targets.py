"""The maps that a U-Net is taught to draw. NaN marks what the annotations leave unknown."""

import numpy as np
import scipy
import shapely
import skimage
from numpy.typing import NDArray

from histomark.segmenters.markup import Markup, Points
from histomark.segmenters.windows import Window

CENTRE_SIGMA_UM = 2.0
NUCLEUS_REACH_UM = 8.0
CELL_REACH_UM = 15.0

Map = NDArray[np.float32]


def draw_targets(task: str, markup: Markup, window: Window, mpp: float) -> Map:
    """The task's maps (height, width, channels) in a window that is read at `mpp`."""
    if task == "epithelium":
        maps = [window.mask(markup.epithelium).astype(np.float32)]
    else:
        reach = 2 * CELL_REACH_UM / mpp * window.scale
        left, top, right, bottom = window.bounds
        near = markup.near((left - reach, top - reach, right + reach, bottom + reach))
        distance_um = mpp * distances(near.centres, window)
        maps = [np.exp(-0.5 * (distance_um / CENTRE_SIGMA_UM) ** 2)]
        if task == "cells":
            maps += _compartments(near, window, mpp)
    targets = np.stack(maps, axis=-1).astype(np.float32)
    targets[~window.mask(markup.area)] = np.nan
    return targets


def _compartments(markup: Markup, window: Window, mpp: float) -> list[Map]:
    """Nucleus, membrane and cell. Each is unknown around the cells that lack such an outline."""
    nuclei, cells = window.labels(markup.nuclei), window.labels(markup.outlines)
    membrane = skimage.segmentation.find_boundaries(cells, connectivity=2, mode="thick")
    no_nucleus = markup.centres[shapely.is_missing(markup.nuclei)]
    no_outline = markup.centres[shapely.is_missing(markup.outlines)]
    maybe_nucleus = (mpp * distances(no_nucleus, window) < NUCLEUS_REACH_UM) & (nuclei == 0)
    maybe_cell = (mpp * distances(no_outline, window) < CELL_REACH_UM) & (cells == 0) & ~membrane
    return [
        np.where(unknown, np.nan, drawn).astype(np.float32)
        for drawn, unknown in (
            (nuclei > 0, maybe_nucleus),
            (membrane, maybe_cell),
            (cells > 0, maybe_cell),
        )
    ]


def distances(centres: Points, window: Window) -> Map:
    """From each pixel's middle to the nearest level-0 centre, in pixels."""
    shape = (window.height, window.width)
    if not len(centres):
        return np.full(shape, np.inf, np.float32)
    middles = np.moveaxis(np.indices(shape)[::-1], 0, -1) + 0.5
    return scipy.spatial.KDTree(window.local(centres)).query(middles)[0].astype(np.float32)
