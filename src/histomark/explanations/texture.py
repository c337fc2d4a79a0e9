"""A tile's grey-level co-occurrence texture (Haralick et al., 1973)."""

import numpy as np
from numpy.typing import NDArray
from skimage.color import rgb2gray
from skimage.feature import graycomatrix
from skimage.util import img_as_ubyte

from histomark.slides.backend import Pixels

TEXTURES = ("homogeneity", "energy", "correlation", "contrast", "dissimilarity", "ASM")
_ANGLES = np.radians([0, 45, 90, 135])


def measure_texture(pixels: Pixels) -> dict[str, float]:
    """Each measure of an RGB tile: 256 grey levels, one pixel apart, averaged over four angles."""
    grey = img_as_ubyte(rgb2gray(pixels))
    # The measures depend only on differences of level, so unused levels at either end can go.
    grey = grey - grey.min()
    counts = graycomatrix(grey, [1], _ANGLES, int(grey.max()) + 1)
    by_angle = [_measures(counts[:, :, 0, angle]) for angle in range(len(_ANGLES))]
    return dict(zip(TEXTURES, np.mean(by_angle, axis=0).tolist(), strict=True))


def _measures(counts: NDArray[np.uint32]) -> tuple[float, ...]:
    """`TEXTURES` as `graycoprops` gives them, which would pass over every empty cell six times."""
    counts = counts + counts.T
    first, second = np.nonzero(counts)
    share, gap = counts[first, second] / counts.sum(), np.abs(first - second)
    contrast, asm = share @ gap**2, share @ share
    variance = share @ (first - share @ first) ** 2
    correlation = 1 - contrast / (2 * variance) if variance else 1.0
    return share @ (1 / (1 + gap**2)), np.sqrt(asm), correlation, contrast, share @ gap, asm
