"""The colour of a slide's empty glass, and optical density measured against it."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from histomark.slides.backend import Colour
from histomark.slides.masks import Bytes, Mask, disc, local_range, shrunk

OD = 160
"""Steps of a stored density to one base-10 optical density."""

_FLAT_RANGE = 4  # grey levels within 5 x 5 pixels
_DARKEST_GLASS = 110
_SAMPLE = 1_000_000


@dataclass(frozen=True)
class Glass:
    """The RGB colour of glass, and whether it was seen or had to be estimated from tissue.

    `noise` is the usual range of grey levels within 5 x 5 pixels of it.
    """

    colour: Colour
    seen: bool
    noise: float = 0.0


def find_glass(pixels: Bytes, scanned: Mask) -> Glass:
    """Take the brightest common colour among the featureless parts of an overview."""
    if not scanned.any():
        return Glass((255, 255, 255), seen=False)
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    roughness = local_range(grey, disc(2))
    grey = cv2.GaussianBlur(grey, (5, 5), 1)
    flat = (local_range(grey, disc(2)) <= _FLAT_RANGE) & (grey >= _DARKEST_GLASS)
    flat &= shrunk(scanned, 2)
    step = math.ceil(math.sqrt(grey.size / _SAMPLE))
    sample = np.s_[::step, ::step]
    pixels, grey, roughness = pixels[sample], grey[sample], roughness[sample]
    flat, scanned = flat[sample], scanned[sample]
    total = max(int(np.count_nonzero(scanned)), 1)
    # Smoothing flattens faint tissue as well as sensor noise, but noise covers all the glass.
    clean = flat & (roughness <= _FLAT_RANGE)
    if np.count_nonzero(flat) < 0.2 * total or np.count_nonzero(clean) > 0.01 * total:
        flat = clean

    found = [
        (colour, count / total)
        for colour, count in _common_colours(pixels[flat], grey[flat])
        # Smooth eosin is featureless too, but never one colour over so much of the image.
        if count >= max(12, (0.2 if _is_pink(colour) else 0.002) * total)
    ]
    if not found:
        # Glass is at least as bright as the palest tissue, in the channel that it absorbs least.
        level = int(np.percentile(pixels[scanned], 99.5, axis=0).max()) if scanned.any() else 255
        return Glass((max(level, 200),) * 3, seen=False)
    if min(found[0][0]) >= 254:
        # Some scanners paint what they skipped pure white, beside the real, darker glass.
        found = [(c, share) for c, share in found[1:] if share >= 0.02 and _is_plain(c)] or found
    colour = found[0][0]
    alike = flat & (np.abs(pixels - np.array(colour, dtype=np.int16)).mean(axis=2) <= 8)
    return Glass(colour, seen=True, noise=float(np.median(roughness[alike])) if alike.any() else 0)


def densities(pixels: Bytes, glass: Colour) -> list[Bytes]:
    """Red, green and blue optical density against the glass, as bytes: `OD` steps to a unit."""
    levels = np.arange(256).clip(min=1)
    tables = (OD * np.log10(max(white, 1) / levels) for white in glass)
    return [
        cv2.LUT(cv2.extractChannel(pixels, channel), table.round().clip(0, 255).astype(np.uint8))
        for channel, table in enumerate(tables)
    ]


def _common_colours(colours: Bytes, grey: Bytes) -> list[tuple[Colour, int]]:
    """The colour and pixel count at each peak of the grey histogram, brightest first."""
    counts = np.convolve(np.bincount(grey, minlength=256), [1, 2, 3, 2, 1], mode="same")
    peaks: list[tuple[Colour, int]] = []
    for level in range(255, 0, -1):
        if (
            counts[level] > 0.02 * counts.max()
            and counts[level] == counts[level - 3 : level + 4].max()
        ):
            near: NDArray[np.uint8] = colours[(grey >= level - 2) & (grey <= min(level + 2, 255))]
            red, green, blue = (round(value) for value in np.median(near, axis=0))
            peaks.append(((red, green, blue), len(near)))
    return peaks


def _is_pink(colour: Colour) -> bool:
    red, green, blue = colour
    return red - green > 12 and blue - green > 4


def _is_plain(colour: Colour) -> bool:
    """Grey or yellowed, as glass and old mountant are; not the blue or pink of a faint stain."""
    red, green, blue = colour
    return max(colour) - min(colour) <= 9 or (blue < green and abs(red - green) <= 10)
