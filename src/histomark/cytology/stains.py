"""Stain vectors, the white point, and the density of each stain in a pixel.

A density is 100 times the base-10 optical density against the slide's own glass, along a unit
stain vector. QuPath's 0.62 is 62 here.
"""

from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from histomark.errors import InputError
from histomark.runtime.compiled import compiled
from histomark.slides.masks import grown

Colour = tuple[float, float, float]
Field = NDArray[Any]
"""A float32 image. OpenCV's annotations do not keep track of element types."""
Stain = Literal["he", "ihc"]

# Haematoxylin and DAB are from Ruifrok and Johnston (2001). All three are QuPath's defaults.
HAEMATOXYLIN = (0.650, 0.704, 0.286)
DAB = (0.268, 0.570, 0.776)
EOSIN = (0.216, 0.801, 0.558)

# Warmth is 1 for any mix of haematoxylin and DAB, 0 for grey or olive, and about 2 for blood.
# DAB counts in full between the middle two values, and fades to nothing at the outer two.
WARMTH = (0.2, 0.45, 1.4, 1.8)
_PURPLE_OD = 8.0  # the warmth that a purplish counterstain can add to faint DAB
_DARK_OD = 60.0  # beyond this DAB turns blacker, and no warmer
_BLACK_OD, _BLACK_WARMTH = 45.0, 0.5  # a pixel this dense and this cold is black
_FRINGE_UM, _FRINGE_OD, _BROWN_FRINGE = 3.0, 100.0, 0.42
_HALO_UM = 1.5
_HUE_BLUR_UM = 0.6  # JPEG keeps colour at half the resolution of brightness


@dataclass(frozen=True)
class Stains:
    """A slide's glass in RGB, and the RGB absorbance of haematoxylin and of DAB or eosin."""

    white: Colour = (245.0, 245.0, 245.0)
    haematoxylin: Colour = HAEMATOXYLIN
    second: Colour = DAB


def check_stain(stain: str) -> Stain:
    """The value of `--stain`."""
    name = stain.strip().lower().replace("&", "")
    if name not in ("he", "ihc"):
        raise InputError(f"--stain is '{stain}'. Give he or ihc.")
    return "he" if name == "he" else "ihc"


def default_stains(stain: Stain, white: Colour = Stains.white) -> Stains:
    """The published vectors for H&E or for haematoxylin with DAB."""
    return Stains(white, HAEMATOXYLIN, DAB if stain == "ihc" else EOSIN)


def optical_density(pixels: NDArray[np.uint8], white: Colour) -> Field:
    """Red, green and blue density. Pixels brighter than the glass are negative."""
    levels = np.arange(256).clip(min=1)[:, None]
    table = (100 * np.log10(np.array(white) / levels)).astype(np.float32)
    return cv2.LUT(pixels, table[:, None])


def unmix(pixels: NDArray[np.uint8], stains: Stains) -> tuple[Field, Field]:
    """The density of haematoxylin and of the second stain, by least squares, clipped at 0."""
    first, second, _ = _project(pixels, stains)
    return np.maximum(first, 0), np.maximum(second, 0)


def unmix_all(pixels: NDArray[np.uint8], stains: Stains, mpp: float) -> tuple[Field, Field, Field]:
    """Haematoxylin, DAB where the hue is that of the two stains, and DAB whatever its hue.

    Dust, shadows, carbon and red cells all unmix as DAB, and only their hue tells them from it.
    """
    haematoxylin, unchecked, warm = _project(pixels, stains)
    sigma = _HUE_BLUR_UM / mpp
    dab = _brown(unchecked, blur(unchecked, sigma), blur(warm, sigma))
    _settle_black(dab, unchecked, warm, mpp)
    return np.maximum(haematoxylin, 0, out=haematoxylin), dab, unchecked


def eosin_share(colours: NDArray[np.uint8], stains: Stains) -> float:
    """The share of (n, 3) colours that are clearly stained, and too red for DAB."""
    if not len(colours):
        return 0.0
    _, second, warm = _project(colours[:, None], stains)
    return float(np.mean((warm > 12) & (warm > 1.6 * second)))


def blur(field: Field, sigma_px: float) -> Field:
    """A Gaussian blur. A wide one is three box filters, whose cost does not grow with width."""
    if sigma_px < 5:
        side = 2 * int(2.5 * sigma_px + 0.5) + 1
        return cv2.GaussianBlur(field, (side, side), sigma_px)
    side = 2 * round(sigma_px - 0.5) + 1
    for _ in range(3):
        field = cv2.blur(field, (side, side))
    return field


def palest(pixels: NDArray[np.uint8], mpp: float) -> NDArray[np.uint8]:
    """The palest 0.5% of a picture's colours, as rows: its lumina and clefts, if it has any."""
    # Averaging takes out noise, and the bright fringes that sharpening adds.
    side = max(1, round(2 / mpp))
    colours = np.asarray(cv2.blur(pixels, (side, side)), np.uint8)[::side, ::side].reshape(-1, 3)
    brightness = colours.sum(axis=1)
    return colours[brightness >= np.quantile(brightness, 0.995)]


def _project(pixels: NDArray[np.uint8], stains: Stains) -> tuple[Field, ...]:
    """Both stains, and the second one again as if the picture also held a grey stain."""
    vectors = np.array([stains.haematoxylin, stains.second])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    beside_grey = np.cross(vectors[0], np.ones(3))
    matrix = np.vstack([np.linalg.pinv(vectors).T, beside_grey / (beside_grey @ vectors[1])])
    return tuple(cv2.split(cv2.transform(optical_density(pixels, stains.white), matrix)))


def _settle_black(dab: Field, unchecked: Field, warm: Field, mpp: float) -> None:
    """Tell very dense DAB from carbon. Both are black, and only DAB fades to brown at its edge."""
    black = (unchecked > _BLACK_OD) & (warm < _BLACK_WARMTH * unchecked)
    if not black.any():
        return
    fringe, sigma = (unchecked > 0) & (unchecked < _FRINGE_OD), _FRINGE_UM / mpp
    brown = blur((warm - np.float32(_BROWN_FRINGE) * unchecked) * fringe, sigma) > 0
    np.copyto(dab, unchecked, where=black & brown)
    dab[grown(black & ~brown, round(_HALO_UM / mpp))] = 0


@compiled(error_model="numpy")
def _brown(unchecked: Field, smooth: Field, warm: Field) -> Field:
    none, some, most, red = WARMTH
    dab = np.empty_like(unchecked)
    for y in range(dab.shape[0]):
        for x in range(dab.shape[1]):
            density = max(smooth[y, x], 1e-3)
            not_grey = (warm[y, x] / min(density, _DARK_OD) - none) / (some - none)
            not_red = (red - (warm[y, x] - _PURPLE_OD) / density) / (red - most)
            dab[y, x] = max(unchecked[y, x], 0.0) * max(min(not_grey, not_red, 1.0), 0.0)
    return dab
