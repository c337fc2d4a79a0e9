"""Paint tiles' values onto a picture of the slide, at their stored level-0 boxes."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from histomark.arrays import Pixels
from histomark.slides.frames import Scale, level0_to_overview
from histomark.slides.reader import Slide

VIEW_PIXELS = 3_000_000
MAX_OVERVIEW_PIXELS = 24_000_000
BORDER = 0.04
BLANK = 235


@dataclass(frozen=True)
class View:
    """RGB pixels that start at the level-0 `corner`, each `scale` level-0 pixels large."""

    pixels: Pixels
    corner: tuple[float, float]
    scale: Scale

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Level-0 x, y, width and height."""
        height, width = self.pixels.shape[:2]
        return *self.corner, width * self.scale[0], height * self.scale[1]

    def paint(
        self, coords: NDArray[np.int64], side: float, values: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """For each pixel, the mean value of the tiles that hold its centre, or NaN.

        A tile smaller than a pixel gets one pixel, so that none is lost.
        """
        height, width = self.pixels.shape[:2]
        # Corners are whole pixels and sides are not, so a side is rounded up to leave no seam.
        first, last = (
            np.ceil(level0_to_overview(corners - self.corner, self.scale) - 0.5).astype(int)
            for corners in (coords, coords + math.ceil(side))
        )
        x0, y0 = first.clip(0, (width - 1, height - 1)).T
        x1, y1 = np.maximum(last, first + 1).clip(1, (width, height)).T

        def total(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
            steps = np.zeros((height + 1, width + 1))
            for y, x, sign in ((y0, x0, 1), (y0, x1, -1), (y1, x0, -1), (y1, x1, 1)):
                np.add.at(steps, (y, x), sign * amounts)
            return np.asarray(cv2.integral(steps)[1:-1, 1:-1], np.float64)

        counts = total(np.ones(len(values)))
        return np.divide(total(values), counts, out=np.full(counts.shape, np.nan), where=counts > 0)


def view_of(slide: Slide | None, coords: NDArray[np.int64], side: float) -> View:
    """The part of the slide around its tiles, or a blank of that shape if there is no slide."""
    low, high = coords.min(0), coords.max(0) + side
    border = max(BORDER * (high - low).max(), side / 2)
    low, high = (low - border).clip(0), high + border
    step = max(math.sqrt((high - low).prod() / VIEW_PIXELS), 1.0)
    if slide is None:
        width, height = np.ceil((high - low) / step).astype(int)
        pixels = np.full((height, width, 3), BLANK, np.uint8)
        return View(pixels, (float(low[0]), float(low[1])), (step, step))
    overview = slide.overview(step * slide.mpp, MAX_OVERVIEW_PIXELS)
    x0, y0 = np.floor(level0_to_overview(low, overview.scale)).astype(int).tolist()
    x1, y1 = np.ceil(level0_to_overview(high, overview.scale)).astype(int).tolist()
    corner = x0 * overview.scale[0], y0 * overview.scale[1]
    return View(overview.pixels[y0:y1, x0:x1].copy(), corner, overview.scale)
