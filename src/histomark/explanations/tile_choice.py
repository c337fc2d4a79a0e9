"""Which of a slide's tiles to measure, and their texture."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import skimage
from numpy.typing import NDArray

from histomark.arrays import Pixels
from histomark.errors import InputError

RULES = ("evidence", "attention", "confident")


@dataclass(frozen=True)
class TileChoice:
    """The top `share` by evidence or attention, or the tiles scored beyond `confidence`."""

    rule: str = "evidence"
    share: float = 0.2
    confidence: float = 0.9
    most: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise InputError(f"--tiles is '{self.rule}'. Give evidence, attention or confident.")
        if not 0 < self.share <= 1:
            raise InputError(f"--share is {self.share}. Give a share up to 1, such as 0.2 for 20%.")
        if not 0.5 <= self.confidence < 1:
            raise InputError(f"--confidence is {self.confidence}. Give 0.5 or more, and under 1.")
        if not 1 <= self.most <= 2000:
            raise InputError(f"--max-tiles is {self.most}. Give a number from 1 to 2000.")

    def qualifying(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        """The rows that meet the rule. `values` are evidence, attention or own probabilities."""
        if self.rule == "confident":
            return np.flatnonzero(np.maximum(values, 1 - values) > self.confidence)
        # Max pooling leaves most tiles tied, and their stored order would favour one corner.
        shuffled = np.random.default_rng(self.seed).permutation(len(values))
        ranked = shuffled[np.argsort(-values[shuffled], kind="stable")]
        return np.sort(ranked[: math.ceil(round(self.share * len(values), 6))])

    def capped(self, rows: NDArray[np.int64], slide: str) -> NDArray[np.int64]:
        """At most `most` rows. They are drawn at random, so large slides get no stricter rule."""
        return np.sort(seeded(self.seed, slide).permutation(rows)[: self.most])


def seeded(seed: int, name: str) -> np.random.Generator:
    """Random numbers for one slide or patient, whatever else is in the cohort."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


TEXTURES = ("homogeneity", "energy", "correlation", "contrast", "dissimilarity", "ASM")
_ANGLES = np.radians([0, 45, 90, 135])


def measure_texture(pixels: Pixels) -> dict[str, float]:
    """Each measure of an RGB tile: 256 grey levels, one pixel apart, averaged over four angles."""
    grey = skimage.util.img_as_ubyte(skimage.color.rgb2gray(pixels))
    # The measures depend only on differences of level, so unused levels at either end can go.
    grey = grey - grey.min()
    counts = skimage.feature.graycomatrix(grey, [1], _ANGLES, int(grey.max()) + 1)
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
