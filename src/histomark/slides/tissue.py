"""Find tissue on a slide's overview, by its difference from that slide's own glass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from histomark.slides.backend import Colour
from histomark.slides.frames import Scale
from histomark.slides.glass import OD, densities, find_glass
from histomark.slides.ink import find_ink
from histomark.slides.masks import Bytes, Mask, closed, disc, grown, opened, pieces

if TYPE_CHECKING:
    from histomark.slides.reader import Overview

_BLACK_FILL = 16  # the brightest channel of painted black, after JPEG
_FAINTEST_OD = 0.008  # about 2% darker than glass
_STAIN_COLOUR_OD = 0.022  # difference between channels; shadows and vignetting are grey
_TEXTURE_LEVELS = 2
_EOSIN_OD = 0.03  # green over both red and blue
_EOSIN_TRACE_OD = 0.0035
_GAP_RADIUS_UM = 16
_SOLID_RADIUS_UM = 16
_LARGEST_FAT_CELL_UM2 = 30_000  # a circle 195 um across
_ROUND_SHARE_OF_BOX = 0.65  # a segment of a disc fills at least two thirds of its box
_OPEN_BORDER_SHARE = 0.25
_LARGEST_SPECK_UM2 = 3_000


@dataclass(frozen=True)
class Tissue:
    """Masks in overview pixels, and the glass that they were measured against.

    `fat` is fat and small holes such as gland lumina; it is part of `mask` unless fat was dropped.
    When `glass_seen` is false the image shows no empty glass, and `glass` is a neutral grey as
    bright as its palest tissue: a lower bound, too rough for measuring a stain's density.
    """

    mask: Mask
    fat: Mask
    ink: Mask
    glass: Colour
    glass_seen: bool
    scale: Scale
    mpp: float

    @property
    def area_mm2(self) -> float:
        """The area of `mask`."""
        return self.measure_mm2(self.mask)

    @property
    def fat_mm2(self) -> float:
        """The area of fat and small holes, whether kept or not."""
        return self.measure_mm2(self.fat)

    @property
    def ink_mm2(self) -> float:
        """The area of pen marks, on glass or over tissue."""
        return self.measure_mm2(self.ink)

    def measure_mm2(self, mask: Mask) -> float:
        """The area of any mask on this overview."""
        return int(np.count_nonzero(mask)) * (self.mpp / 1000) ** 2


def find_tissue(overview: Overview, *, keep_fat: bool = True) -> Tissue:
    """Outline the tissue on an overview of about 8 um a pixel, leaving out ink and black fill."""
    mpp = overview.mpp
    scanned = np.ascontiguousarray(overview.scanned & ~_black_fill(overview.pixels))
    glass = find_glass(overview.pixels, scanned)
    density = [channel * scanned for channel in densities(overview.pixels, glass.colour)]
    stained = _stained(overview.pixels, density, scanned, glass.noise)
    ink = find_ink(density, scanned & ~stained, mpp) & scanned
    usable = scanned & ~ink
    stained &= usable

    joined = closed(stained, _pixels(_GAP_RADIUS_UM, mpp))
    filled = _trim_halo(_fill_holes(joined, _LARGEST_FAT_CELL_UM2 / mpp**2), density[1])
    filled = _drop_specks(opened(filled & usable, 1), _LARGEST_SPECK_UM2 / mpp**2)
    solid = opened(closed(stained, 1), _pixels(_SOLID_RADIUS_UM, mpp))
    fat = opened(filled & ~solid, 1)
    mask = filled if keep_fat else filled & solid
    return Tissue(mask, fat, ink, glass.colour, glass.seen, overview.scale, mpp)


def _black_fill(pixels: Bytes) -> Mask:
    """Areas that the scanner painted black, with the pixels in which they blend with the scan."""
    black = cv2.inRange(pixels, (0, 0, 0), (_BLACK_FILL,) * 3) > 0
    return grown(opened(black, 2), 3)


def _stained(pixels: Bytes, density: list[Bytes], scanned: Mask, noise: float) -> Mask:
    """Pixels darker than glass that have either a stain's colour or the texture of tissue."""
    most = cv2.max(cv2.max(density[0], density[1]), density[2])
    dark = scanned & (most > _FAINTEST_OD * OD)
    red, green, blue = (cv2.GaussianBlur(channel, (5, 5), 1) for channel in density)
    spread = cv2.subtract(cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue))
    coloured = spread > _STAIN_COLOUR_OD * OD + noise / 5
    # The black hat answers to fine dark detail, and not to a step or a slope in the lighting.
    detail = cv2.morphologyEx(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.MORPH_BLACKHAT, disc(2))
    eosin = dark & (cv2.subtract(green, cv2.max(red, blue)) > _EOSIN_OD * OD)
    if np.count_nonzero(eosin) <= 0.2 * np.count_nonzero(dark & coloured):
        # Negative IHC can be grey, and very nearly smooth.
        return dark & (coloured | grown(detail > max(_TEXTURE_LEVELS, 2 * (noise - 1)), 1))

    # Eosin tints even the walls of fat cells, so here grey texture is dust or dried mountant.
    others = cv2.addWeighted(density[0], 0.5, density[2], 0.5, 0)
    tint = cv2.GaussianBlur(cv2.addWeighted(density[1], 8, others, -8, 128), (5, 5), 1)
    textured = grown(detail > 2 * max(_TEXTURE_LEVELS, noise), 1)
    return dark & (coloured | textured & (tint > 128 + 8 * _EOSIN_TRACE_OD * OD))


def _fill_holes(mask: Mask, largest: float) -> Mask:
    if not mask.any():
        return mask
    holes = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    labels, stats = np.asarray(holes[1], np.int32), holes[2]
    small = stats[:, cv2.CC_STAT_AREA] <= largest
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    cut = np.unique(border[(border > 0) & small[border]])
    if len(cut):
        for label in cut:
            x, y, width, height, _ = stats[label]
            box = np.s_[y : y + height, x : x + width]
            small[label] = _is_cut_cell(labels, label, box, largest)
        # Where open glass lines the border, a pocket at the border is more of it.
        if np.mean((border > 0) & ~small[border]) > _OPEN_BORDER_SHARE:
            small[cut] = False
    return mask | small[labels]


def _is_cut_cell(labels: Bytes, label: int, box: tuple[slice, ...], largest: float) -> bool:
    """Whether a hole at the image's border could be a part of a fat cell.

    A cell is round and goes on beyond the border. Glass around a section is long or concave.
    """
    hole = labels[box] == label
    sides = sum((s.start == 0) + (s.stop == n) for s, n in zip(box, labels.shape, strict=True))
    area = np.count_nonzero(hole)
    fits = max(area * 2**sides, math.pi * (max(hole.shape) / 2) ** 2) <= largest
    return bool(fits and area >= _ROUND_SHARE_OF_BOX * hole.size)


def _trim_halo(mask: Mask, density: Bytes) -> Mask:
    """Move the outline to where density rises, so that stain strength does not shift it."""
    # JPEG rings and bleeds colour for some pixels around dark tissue.
    for reach, fraction in ((4, 12), (2, 3)):
        faint = density < cv2.dilate(density, disc(reach)) // fraction
        for _ in range(2):
            mask = mask & ~(faint & grown(~mask, 1))
    return mask


def _drop_specks(mask: Mask, largest: float) -> Mask:
    labels, areas = pieces(mask)
    return mask & (areas > min(largest, mask.size / 4))[labels]


def _pixels(length_um: float, mpp: float) -> int:
    return max(1, round(length_um / mpp))
